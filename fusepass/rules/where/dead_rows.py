"""How the mask of the elements that reach a result travels back through layers.

A mask keeps size 1 along every dim on which it does not depend, so those of a whole transformer
are as small as its padding mask. Each is emitted at the cursor, long before the operations that
it describes, and so may be made only of plain data and of sizes.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.bounds import is_mask
from fusepass.graph.calls import Call, parse
from fusepass.graph.editor import Refusal, inverse
from fusepass.graph.names import by_position, example_of, first_argument, name_of, op_of, tensor_of
from fusepass.graph.table import Op
from fusepass.graph.view import View
from fusepass.rules.where import liveness
from fusepass.rules.where.liveness import Live

TAKE_A_LIKENESS = (Op.EXPAND, Op.RESHAPE, Op.CAST)  # of a tensor that may not exist yet
_MAKES_MASKS = {"arange", "tril", "triu", "repeat_interleave", "eye", "pad", "roll"}
_ATTENTION = "query key value attn_mask dropout_p is_causal scale enable_gqa".split()
_MULTI_HEAD = """query key value embed_dim_to_check num_heads in_proj_weight in_proj_bias bias_k
    bias_v add_zero_attn dropout_p out_proj_weight out_proj_bias training key_padding_mask
    need_weights attn_mask""".split()
_LOWEST_LOGIT = -1e4  # beside ordinary ones, its probability is 0


@dataclass(frozen=True)
class Edge:
    """The mask on one operand. None is all of it."""

    mask: Live | None
    is_product: bool = False  # what it discards is multiplied by 0, which a NaN survives


def arguments(node: Node) -> dict[str, Any]:
    names = _MULTI_HEAD if op_of(node) is Op.MULTI_HEAD_ATTENTION_FORWARD else _ATTENTION
    return dict(zip(names, node.args, strict=False)) | node.kwargs


class Carrier:
    def __init__(self, view: View) -> None:
        self.view, self.insert = view, view.insert
        self._is_data: dict[Node, bool] = {}
        self._early: dict[Node, Node] = {}

    def is_data(self, node: Node) -> bool:
        """Whether the node can be computed from the graph's inputs by cheap, pure operations."""
        pending = [node]
        while node not in self._is_data:
            sources = self._computed_from(pending[-1])
            unknown = [n for n in sources or () if n not in self._is_data]
            if unknown:
                pending.append(unknown[0])
            else:
                is_data = sources is not None and all(self._is_data[n] for n in sources)
                self._is_data[pending.pop()] = is_data
        return self._is_data[node]

    def _computed_from(self, node: Node) -> list[Node] | None:
        """What it takes to compute the node again, or None if that is costly or impossible."""
        effects, example = self.view.effects, example_of(node)
        if isinstance(example, (int, torch.SymInt)):
            return None if fakes.data_dependent_symbols(example) else []
        if effects.is_written_after(node, 0) or effects.obstacle(node):
            return None
        if node.op == "placeholder":
            return []
        if not (parse(node) or op_of(node) is Op.QUERY or name_of(node) in _MAKES_MASKS):
            return None
        if self.view[node].op is Op.CONST:
            return []
        return [first_argument(node)] if op_of(node) in TAKE_A_LIKENESS else node.all_input_nodes

    def early(self, node: Node) -> Any:
        """A node of plain data, at the cursor."""
        view, example = self.view, example_of(node)
        if node < view.cursor:
            return node
        if isinstance(example, (int, torch.SymInt)):
            return view.size_from_inputs(example)
        if node not in self._early:
            if view[node].op is Op.CONST:
                self._early[node] = self.filled(example.shape, view[node].number, example)
            elif op_of(node) in TAKE_A_LIKENESS:
                source = self.insert(
                    "to", self.early(first_argument(node)), example.device, example.dtype
                )
                sizes = list(map(view.size_from_inputs, example.shape))
                self._early[node] = self.insert(
                    "expand" if op_of(node) is Op.EXPAND else "reshape", source, sizes
                )
            elif node.op in ("placeholder", "get_attr"):
                raise Refusal("a mask is read only after the layers that it would protect")
            else:
                sources = {n: self.early(n) for n in node.all_input_nodes}
                with fakes.mode_of(example):
                    self._early[node] = view.repeat(node, sources, crosses_autocast=True)
        return self._early[node]

    def forget_after(self, cursor: Node) -> None:
        self._early = {node: copy for node, copy in self._early.items() if copy < cursor}

    def filled(self, shape: Any, number: float, like: torch.Tensor, dtype: Any = None) -> Node:
        sizes = list(map(self.view.size_from_inputs, shape))
        with fakes.mode_of(like):
            return self.insert(
                torch.full, sizes, number, dtype=dtype or like.dtype, device=like.device
            )

    def _ranked(self, mask: Node, rank: int) -> Node:
        for _ in range(rank - example_of(mask).ndim):
            mask = self.insert("unsqueeze", mask, 0)
        return mask

    def any(self, mask: Node, *dims: int) -> Node:
        for dim in dims:
            shape = example_of(mask).shape
            if len(shape) >= -dim and not fakes.known(shape[dim] == 1):
                mask = self.insert("any", mask, dim, keepdim=True)
        return mask

    def _reshaped(self, mask: Node, have: Any, want: Any) -> Node:
        """Strides of 0 tell which dims it still does not depend on."""
        have, want = (list(map(self.view.size_from_inputs, shape)) for shape in (have, want))
        mask = self.insert("reshape", self.insert("expand", mask, have), want)
        for dim, stride in enumerate(example_of(mask).stride()):
            if fakes.known(stride == 0):
                mask = self.insert("narrow", mask, dim, 0, 1)
        return mask

    def edge(self, node: Node, mask: Live | None, operand: Node) -> Edge:
        """From the mask on a node's result."""
        call, x = parse(node), example_of(operand)

        def then(build: Callable[[Node], Node], given: Live | None = mask) -> Live | None:
            return given and Live((given,), lambda _, m: liveness.folded(self.view, build(m), x))

        if call is None:
            return self._through_a_layer(node, mask, operand, then)
        op, dims, result = call.op, call.params.get("dims") or (), tensor_of(node)
        if operand not in call.operands and "item" not in call.params:
            return Edge(None)
        if op in table.POINTWISE or op is Op.EXPAND:
            own, is_product = self._kept_by(node, call, operand)
            return Edge(then(lambda m: m, _both(mask, own)), is_product)
        if call.params.get("loss") in table.CLASSIFICATIONS and operand is call.operands[0]:
            return Edge(self._counted(call))
        if op is Op.TUPLE or "item" in call.params:  # the parts of a projection
            return Edge(mask if op is Op.TUPLE else self._of_a_part(node, call, mask))
        if result is None or fakes.data_dependent_symbols(result):
            return Edge(None)
        if op is Op.SLICE or (op is Op.INDEX and name_of(node) == "getitem"):
            return Edge(self._sliced(node, mask if op is Op.SLICE else None, operand))
        if op is Op.GATHER and all(
            fakes.known(x.size(d) == result.size(d)) for d in range(-x.ndim, 0) if d not in dims
        ):
            return Edge(then(lambda m: self.any(m, *dims)))
        if op is Op.STACK:
            return Edge(then(lambda m: self.insert("any", self._ranked(m, result.ndim), dims[0])))
        if op is Op.RESHAPE:
            return Edge(then(lambda m: self._reshaped(m, result.shape, x.shape)))
        if op is Op.PERMUTE:
            order = inverse(call.params["order"])
            return Edge(then(lambda m: self.insert("permute", self._ranked(m, x.ndim), order)))
        if (
            op in table.ROWWISE
            or op is Op.CAT
            or (op in table.REDUCTIONS and call.params["keepdim"])
        ):
            return Edge(then(lambda m: self.any(m, *dims)))
        if op in table.REDUCTIONS:
            kept = [1 if d in dims else n for d, n in enumerate(x.shape, -x.ndim)]
            return Edge(then(lambda m: self._reshaped(m, result.shape, kept)))
        return Edge(None)

    def _kept_by(self, node: Node, call: Call, operand: Node) -> tuple[Live | None, bool]:
        if call.operands.count(operand) > 1:
            return None, False
        if call.op is Op.WHERE and operand is not call.operands[0]:
            mask, test = (
                call.operands[0],
                operator.ne if operand is call.operands[1] else operator.eq,
            )
        elif call.op is Op.MUL:
            mask, test = call.operands[call.operands[0] is operand], operator.ne
        else:
            return None, False
        if not isinstance(mask, Node) or tensor_of(mask) is None or not self.is_data(mask):
            return None, False
        if not is_mask(self.view[mask]):
            return None, False
        return Live((), lambda _: self.insert(test, self.early(mask), 0)), call.op is Op.MUL

    def _counted(self, loss: Call) -> Live | None:
        (x, labels), ignored = loss.operands[:2], loss.params["options"].get("ignore_index", -100)
        if example_of(labels).is_floating_point() or not self.is_data(labels):
            return None
        dim = min(1, example_of(x).ndim - 1)
        return Live(
            (),
            lambda _: self.insert(
                "unsqueeze", self.insert(operator.ne, self.early(labels), ignored), dim
            ),
        )

    def _of_a_part(self, node: Node, call: Call, mask: Live | None) -> Live | None:
        whole, part = example_of(call.operands[0]), tensor_of(node)
        if mask is None or call.op is not Op.SLICE or part is None or part.ndim != whole.ndim:
            return None
        cut = [d for d in range(-whole.ndim, 0) if not fakes.known(whole.size(d) == part.size(d))]
        return Live((mask,), lambda _, m: self.any(m, *cut))

    def _sliced(self, node: Node, mask: Live | None, operand: Node) -> Live | None:
        """The same index, applied to a mask with one element for each row."""
        x, result, index = example_of(operand), example_of(node), node.args[-1]
        items: list[Any] = list(index) if isinstance(index, tuple) else [index]
        if (
            name_of(node) != "getitem"
            or None in items
            or not all(map(self.is_data, node.all_input_nodes[1:]))
        ):
            return None
        if any(getattr(tensor_of(item), "dtype", None) == torch.bool for item in items):
            return None
        if Ellipsis in items:
            items[items.index(Ellipsis) : items.index(Ellipsis) + 1] = [slice(None)] * (
                x.ndim + 1 - len(items)
            )
        items += [slice(None)] * (x.ndim - len(items))
        if mask is None and all(item == slice(None) for item in items[:-1]):
            return None

        def build(_: View, *given: Node) -> Node:
            nowhere = self.filled([*x.shape[:-1], 1], False, x, torch.bool)
            rows = torch.fx.node.map_arg(tuple(items[:-1]), self.early)
            if not given:
                self.insert(operator.setitem, nowhere, rows, True)
                return nowhere
            live = given[0]
            has_columns = isinstance(items[-1], slice)
            live = self._ranked(live, result.ndim)
            live = self.any(live, -1) if has_columns else self.insert("unsqueeze", live, -1)
            self.insert("copy_", self.insert(operator.getitem, nowhere, rows), live)
            return nowhere

        return Live((mask,) if mask else (), build)

    def _through_a_layer(self, node: Node, mask: Live | None, operand: Node, then: Any) -> Edge:
        op, rank = op_of(node), example_of(operand).ndim
        args, kwargs = by_position(node)
        is_first = args[:1] == (operand,) and operand not in (*args[1:], *kwargs.values())
        if op is Op.RANDOM and name_of(node) == "dropout":
            return Edge(mask)
        if is_first and op in (Op.LINEAR, Op.LAYER_NORM):
            count = (
                len(args[1] if args[1:] else kwargs["normalized_shape"])
                if op is Op.LAYER_NORM
                else 1
            )
            return Edge(then(lambda m: self.any(m, *range(-count, 0))))
        if name_of(node) == "addmm" and args[1] is operand and args.count(operand) == 1:
            return Edge(then(lambda m: self.any(m, -1)))
        if name_of(node) == "einsum" and len(args) == 3 and isinstance(args[0], str):
            edges = [
                self._through_einsum(node, mask, i, then) for i in (0, 1) if args[i + 1] is operand
            ]
            masks = [edge.mask for edge in edges if edge.mask]
            return Edge(
                liveness.union(masks) if len(masks) == len(edges) else None,
                any(e.is_product for e in edges),
            )
        if op is Op.MATMUL and min(example_of(n).ndim for n in node.all_input_nodes) >= 2:
            if is_first or args[0] is operand:
                return Edge(then(lambda m: self.any(m, -1)) if is_first else None)
            present = self.present(args[0])
            if present is None:
                return Edge(then(lambda m: self.any(m, -2)))
            return Edge(self._keys(mask, present, then), is_product=True)
        if op in (Op.SCALED_DOT_PRODUCT_ATTENTION, Op.MULTI_HEAD_ATTENTION_FORWARD) and rank >= 3:
            return self._through_attention(node, mask, operand, then)
        return Edge(None)

    def _through_einsum(self, node: Node, mask: Live | None, position: int, then: Any) -> Edge:
        equation: Any = node.args[0]
        names = equation.replace(" ", "").replace("->", ",").split(",")
        is_simple = len(names) == 3 and all(n.isalpha() and len(set(n)) == len(n) for n in names)
        if not is_simple:
            return Edge(None)
        own, letters = names[position], sorted(set("".join(names)))
        order = [*(c for c in letters if c not in own), *own]

        def aligned(given: Live | None, name: str) -> Live | None:
            def build(_: View, m: Node) -> Node:
                full = [*(c for c in order if c not in name), *name]
                return self.insert(
                    "permute", self._ranked(m, len(order)), list(map(full.index, order))
                )

            return given and Live((given,), build)

        present = self.present(node.args[2 - position])
        both = _both(aligned(mask, names[2]), aligned(present, names[1 - position]))
        return Edge(then(lambda m: m, both), is_product=present is not None)

    def _keys(self, queries: Live | None, present: Live, then: Any) -> Live | None:
        """Those that a live query attends to, as rows."""
        rows = queries and Live((queries,), lambda _, m: self.any(m, -1))

        def build(pairs: Node) -> Node:
            return self.insert("transpose", self._ranked(self.any(pairs, -2), 2), -1, -2)

        return then(build, _both(rows, present))

    def _through_attention(self, node: Node, mask: Live | None, operand: Node, then: Any) -> Edge:
        given, masks = arguments(node), []
        roles = {name for name, value in given.items() if value is operand}
        if not roles <= {"query", "key", "value"} or given.get("enable_gqa"):
            return Edge(None)
        if "query" in roles:
            masks.append(then(lambda m: self.any(m, -1)))
        if roles - {"query"}:
            is_multi_head = op_of(node) is Op.MULTI_HEAD_ATTENTION_FORWARD
            present = self.allowed(
                given.get("key_padding_mask" if is_multi_head else "attn_mask"), not is_multi_head
            )
            if present is None:
                return Edge(None)
            if is_multi_head:  # from batch x keys to keys x batch x 1
                masks.append(
                    then(lambda m: self.insert("unsqueeze", self.insert("t", m), -1), present)
                )
            else:
                masks.append(self._keys(mask, present, then))
        return Edge(None if None in masks else liveness.union(masks), roles != {"query"})

    def allowed(self, mask: object, means_keep: bool) -> Live | None:
        """From a boolean or an additive attention mask. A row of low scores is still a softmax."""
        if not isinstance(mask, Node) or tensor_of(mask) is None or not self.is_data(mask):
            return None

        def build(_: View) -> Node:
            given = self.early(mask)
            if example_of(mask).dtype == torch.bool:
                return given if means_keep else self.insert(operator.invert, given)
            is_low = self.insert(operator.le, given, _LOWEST_LOGIT)
            all_low = self.insert("all", is_low, -1, keepdim=True)
            counts = self.insert(operator.and_, all_low, self.insert(operator.ne, given, -math.inf))
            return self.insert(operator.or_, self.insert(operator.invert, is_low), counts)

        return Live((), build) if example_of(mask).ndim else None

    def present(self, probabilities: Any) -> Live | None:
        """The entries that a mask in front of the softmax has not made 0."""
        found = self.attention_mask(probabilities)
        return found and self.allowed(*found)

    def attention_mask(self, node: Any) -> tuple[Node, bool] | None:
        while name_of(node) == "dropout" or op_of(node) is Op.CAST:
            node = first_argument(node)
        call = parse(node)
        if call is None or call.op is not Op.SOFTMAX or call.params["dims"] != (-1,):
            return None
        scores = parse(call.operands[0])
        while scores and scores.op is Op.CAST:
            scores = parse(scores.operands[0])
        if scores and scores.op is Op.WHERE:
            fills = [self.view.read(n, node).number == -math.inf for n in scores.operands[1:]]
            return (scores.operands[0], fills[1]) if any(fills) else None
        if scores and scores.op is Op.ADD:
            biases = [n for n in scores.operands if tensor_of(n) is not None and self.is_data(n)]
            return next(
                (
                    (n, True)
                    for n in biases
                    if example_of(n).is_floating_point() and not self.view[n].differentiable
                ),
                None,
            )
        return None


def _both(a: Live | None, b: Live | None) -> Live | None:
    if a is None or b is None:
        return a or b
    return Live((a, b), lambda editor, x, y: editor.insert(operator.and_, x, y))
