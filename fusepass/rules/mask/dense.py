"""Boolean indexing becomes dense arithmetic under a select.

x[m] has a data-dependent number of rows. Its dense form is x with the masked dims flattened: the
same rank, and every row. Row-wise work is repeated on that as written, and the mask is applied
where rows are summed or written back. Every input is gated, so unselected rows send no gradient.
"""

import operator
from typing import Any

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.calls import Call, call_of, parse, reader_of
from fusepass.graph.names import example_of, name_of, op_of, tensor_of
from fusepass.graph.origins import Origin, with_origin
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import HALVES, Op
from fusepass.graph.view import View
from fusepass.patterns import EXACT, Rule
from fusepass.rules import rows
from fusepass.rules.context import Context, Edit
from fusepass.rules.mask.selections import Role, Selection, find_selections, scatter_of

ASSIGN = Rule(
    "mask.assign",
    EXACT,
    "A masked assignment is one dense kernel, with no nonzero, no graph break and no host sync.",
    example="out[mask] = log(x[mask])",
)
REDUCE = Rule(
    "mask.reduce",
    EXACT,
    "A masked sum, mean or count is one dense kernel, with no nonzero, graph break or host sync.",
    example="log(x[mask]).sum()",
)
RULES = (ASSIGN, REDUCE)
_RULE_OF = {Role.SCATTER: ASSIGN, Role.REDUCE: REDUCE, Role.USES_COUNT: REDUCE}


def densify_masks(context: Context) -> None:
    if not any(op_of(n) in (Op.INDEX, Op.COMPACT) for n in context.graph.nodes):
        return
    view = context.view
    for node in context.graph.nodes:
        call = parse(node) if example_of(node) is None and context.allows(REDUCE) else None
        if call and call.op is Op.COMPACT:
            hint = "use torch.compile, torch.export or fusepass.jit.compile, which know the shapes"
            refusal = Refusal("a mask is made dense only if ranks are known", hint)
            context.missed(REDUCE, node, refusal)
    lengths = map(rows.row_length, context.graph.nodes) if rows.is_possible(context) else ()
    widths = frozenset(fakes.size_hint(length) for length in lengths if length is not None)
    for selection in find_selections(view, widths):
        rules = {_RULE_OF[role] for role in selection.roles.values() if role in _RULE_OF}
        rule = ASSIGN if ASSIGN in rules else REDUCE
        if not all(map(context.allows, rules or RULES)):
            continue
        if selection.refusal:
            context.missed(rule, *selection.refusal)
            continue
        with context.edit(rule, next(iter(selection.roles))) as edit:
            _Densifier(view, selection).replace(edit)


class _Densifier:
    def __init__(self, view: View, selection: Selection) -> None:
        self.view, self.selection, self.insert = view, selection, view.insert
        self.dense: dict[Node, Any] = {}
        self.rows: Node | None = None

    def replace(self, edit: Edit) -> None:
        view, roles = self.view, self.selection.roles
        sinks: dict[Node, Node] = {}
        emitters = {Role.GATHER: self._gather, Role.ROWWISE: self._rowwise, Role.COUNT: self._count}
        emitters |= {Role.SCATTER: self._scatter, Role.REDUCE: self._reduce}
        emitters[Role.USES_COUNT] = self._use_count
        for node, role in roles.items():
            view.cursor = node
            if role in _RULE_OF:
                sinks[node] = emitters[role](node)
            elif role in emitters:
                self.dense[node] = emitters[role](node)
        for node, new in sinks.items():
            view.cursor = node
            is_in_place = node in view.effects.writers
            view.replace(node, self.insert("copy_", node.args[0], new) if is_in_place else new)
        for node, new in sinks.items():
            edit.report(new, _RULE_OF[roles[node]], node)
        edit.commit()
        for node in reversed(roles):
            view.erase(node)

    def _mask(self, like: Node) -> Node:
        assert self.rows is not None
        mask = self.rows
        for _ in range(example_of(like).ndim - 1):
            mask = self.insert("unsqueeze", mask, -1)
        return mask

    def _gated(self, node: Node, like: Node) -> Node:
        if not self.view.effects.mode[self.view.cursor].grad_enabled:
            return node
        if not self.view[node].differentiable:
            return self.view.clone_if_overwritten_later(node)
        return self.view.gate(self._mask(like), node, Origin.STANDS_FOR_DISCARD)

    def _select(self, dense: Node, otherwise: Any) -> Node:
        select = self.insert(torch.where, self._mask(dense), dense, otherwise)
        return with_origin(Origin.ALREADY_GUARDED, select)

    def _flattened(self, node: Node, rank: int) -> Node:
        return self.insert("flatten", node, 0, rank - 1) if rank > 1 else node

    def _gather(self, node: Node) -> Node:
        call = call_of(node)
        x, mask = call.operands[0], call.params["mask"]
        if call.params["broadcasts"]:
            mask = self.insert("expand_as", mask, x)
        if self.rows is None:
            self.rows = self._flattened(self.view.clone_if_overwritten_later(mask), _rank(mask))
        x = self.view.clone_if_overwritten_later(x)
        return self._gated(self._flattened(x, _rank(mask)), node)

    def _dense_inputs(self, node: Node, call: Call | None) -> dict[Node, Any]:
        """Dense forms for compact inputs, and gates for the tensors broadcast against them."""
        inputs = {n: self.dense[n] for n in reader_of(node).all_input_nodes if n in self.dense}
        for operand in call.operands if call and call.op in table.POINTWISE else ():
            is_shared = isinstance(operand, Node) and operand not in inputs
            if is_shared and tensor_of(operand) is not None and self.view[operand].differentiable:
                inputs[operand] = self._gated(operand, node)
        return inputs

    def _rowwise(self, node: Node) -> Node:
        call, name = parse(node), name_of(node)
        if call and call.op is Op.RESHAPE:
            dense = self.dense[call.operands[0]]
            shape = [self.view.size(dense, 0), *example_of(node).shape[1:]]
            return self.insert("reshape", dense, shape)
        inputs = self._dense_inputs(node, call)
        if call and "loss" in call.params:
            return self._unreduced_loss(call, inputs)
        is_lookup = name == "embedding" or (call is not None and call.op is Op.INDEX)
        if is_lookup or name == "gather":
            # An unselected index, such as the label -100, may be out of range.
            index = call.params["index"] if call and name == "gather" else next(iter(inputs))
            inputs = {} if is_lookup else inputs
            inputs[index] = self.insert(torch.where, self._mask(index), self.dense[index], 0)
        result = self.view.cast_like(self.view.repeat(node, inputs), node)
        return self._gated(result, node) if is_lookup else result

    def _unreduced_loss(self, call: Call, inputs: dict[Node, Any]) -> Node:
        name, options = str(call.params["loss"]), dict(call.params["options"])
        x, target = (inputs.get(n, n) for n in call.operands[:2])
        if _has_labels(call):
            ignored = options.get("ignore_index", -100)
            target = self.insert("long", target)
            target = self.insert(torch.where, self._mask(target), target, ignored)
            options["reduction"] = call.params["reduction"]
        elif name == "binary_cross_entropy":  # it rejects values outside [0, 1]
            x, target = (self.insert(torch.where, self._mask(n), n, 0.5) for n in (x, target))
        options = {"reduction": "none"} | {k: inputs.get(v, v) for k, v in options.items()}
        return self.insert(getattr(torch.nn.functional, name), x, target, **options)

    def _selected(self) -> Node:
        return self.insert("sum", self.rows)

    def _reduce(self, node: Node) -> Node:
        call = call_of(node)
        if call.op is Op.LOSS:
            dense = self._unreduced_loss(call, self._dense_inputs(node, call))
            if _has_labels(call):
                return self.view.conform(dense, node)  # ignore_index has done the masking
            how, keepdim = call.params["reduction"], False
            dims = tuple(range(-_rank(dense), 0))
        else:
            dense = self.dense[call.operands[0]]
            how, dims, keepdim = str(call.op), call.params["dims"] or (), call.params["keepdim"]
        neutral = 1 if how == "all" else 0
        fill = bool(neutral) if example_of(dense).dtype == torch.bool else neutral
        masked = self._select(dense, fill)
        if how in ("any", "all"):
            return self.view.conform(self.insert(how, masked, list(dims), keepdim), node)
        dtype = example_of(node).dtype
        wide = torch.float32 if dtype in HALVES else dtype
        result = self.insert("sum", masked, list(dims), keepdim, dtype=wide)
        if how != "sum":
            count = self._selected()
            if how == "mean" and len(dims) > 1:
                count = self.insert(operator.mul, count, self.view.count(dense, dims[1:]))
            result = self.insert(operator.truediv, result, count)
            if self.view.any_order:  # A mean of nothing is NaN, and has no derivative of any order.
                result = self.view.gate(self.insert(operator.ne, count, 0), result)
        return self.view.conform(result, node)

    def _scatter(self, node: Node) -> Node:
        found = scatter_of(node)
        assert found is not None
        target, mask, source = found
        rank = _rank(target) if "masked_scatter" in str(name_of(node)) else _rank(mask)
        dense, flat = self.dense[source], self._flattened(target, rank)
        result = self._select(dense, flat)
        result = self.insert("reshape_as", result, target) if rank > 1 else result
        return result if node in self.view.effects.writers else self.view.conform(result, node)

    def _count(self, node: Node) -> Node:
        """A Python number that depends on the count becomes a 0-dim tensor."""
        name = name_of(node)
        if name in ("size", "sym_size", "len", "getitem"):
            return self._selected()
        if op_of(node) is Op.QUERY:
            dense = self.dense[node.all_input_nodes[0]]
            width = self.view.count(dense, tuple(range(1, _rank(dense))))
            return self.insert(operator.mul, self._selected(), width)
        args: list[Any] = [self.dense.get(a, a) if isinstance(a, Node) else a for a in node.args]
        if isinstance(example_of(node), torch.SymFloat):
            args = [self.insert("double", a) if tensor_of(a) is not None else a for a in args]
        if name in ("sym_max", "sym_min"):
            count, bound = args if tensor_of(args[0]) is not None else args[::-1]
            return self.insert("clamp_min" if name == "sym_max" else "clamp_max", count, bound)
        return args[0] if name == "sym_float" else self.insert(node.target, *args)

    def _use_count(self, node: Node) -> Node:
        dtype = example_of(node).dtype
        wide = torch.float32 if dtype in HALVES else dtype
        inputs = {
            n: self.insert("to", self.dense.get(n, n), wide)
            for n in node.all_input_nodes
            if tensor_of(self.dense.get(n, n)) is not None
        }
        return self.view.conform(self.view.repeat(node, inputs), node)


def _has_labels(loss: Call) -> bool:
    is_integer = not example_of(loss.operands[1]).is_floating_point()
    return is_integer and loss.params["loss"] in table.CLASSIFICATIONS


def _rank(node: Node) -> int:
    return int(example_of(node).ndim)
