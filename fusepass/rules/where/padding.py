"""Keeps a NaN in a padded row out of the layers that the row goes through before it is discarded.

A weight's gradient sums over rows, and 0 times NaN is NaN, so no gate on a gradient can help. The
NaN is replaced where it arises, in the rows that reach no result. Finite elements never change.
"""

import math
import operator
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch.fx import Node

from fusepass.graph import table
from fusepass.graph.bounds import is_singular
from fusepass.graph.calls import parse
from fusepass.graph.editor import DISCARDING, ORIGIN
from fusepass.graph.names import example_of, is_state, op_of, tensor_of
from fusepass.graph.table import Op
from fusepass.patterns import REPAIR, Rule
from fusepass.rules.context import Context
from fusepass.rules.where import liveness
from fusepass.rules.where.dead_rows import TAKE_A_LIKENESS, Carrier, arguments
from fusepass.rules.where.liveness import Live

PADDING = Rule(
    "where.padded_rows",
    REPAIR,
    "A row that a mask, a slice or ignore_index later discards adds nothing to the gradient of a "
    "layer's weights, even if it holds a NaN or inf.",
    example="F.linear(x, y)[mask[0]].sum()",
)


@dataclass(frozen=True)
class _Use:
    user: Node
    mask: Live | None
    is_product: bool = False
    meets_a_layer: bool = False
    meets_a_gradient: bool = False

    @property
    def matters(self) -> bool:
        return (
            self.mask is not None
            and self.meets_a_layer
            and (self.meets_a_gradient or self.is_product)
        )


def clean_padded_rows(context: Context) -> None:
    if context.allows(PADDING) and any(op_of(n) in table.LAYERS for n in context.graph.nodes):
        context.downstream  # noqa: B018 - computed before this pass adds tests of its own
        _Pass(context).run()


class _Pass:
    def __init__(self, context: Context) -> None:
        self.context, self.view = context, context.view()
        self.carrier, self.built = Carrier(self.view), dict[Live, Node]()

    def run(self) -> None:
        nodes, tainted = list(self.context.graph.nodes), set[Node]()
        sources = {node for node in nodes if self._is_a_source(node)}
        for node in nodes:
            if node in sources or not tainted.isdisjoint(node.all_input_nodes):
                tainted.add(node)
        uses: dict[Node, list[_Use]] = defaultdict(list)
        for node in reversed(nodes):
            if node in tainted and op_of(node) not in (Op.QUERY, Op.CONST):
                for operand in filter(tainted.__contains__, node.all_input_nodes):
                    uses[operand] += self._use(node, uses[node], operand)
        for node in filter(sources.__contains__, nodes):
            with self.context.attempt(PADDING, node):
                if op_of(node) is Op.MULTI_HEAD_ATTENTION_FORWARD:
                    self._keep_empty_rows_finite(node, uses[node])
                else:
                    self._clean(node, [use for use in uses[node] if use.matters])

    def _is_a_source(self, node: Node) -> bool:
        value, tensor = self.view[node], tensor_of(node)
        if op_of(node) is Op.MULTI_HEAD_ATTENTION_FORWARD:
            return arguments(node).get("key_padding_mask") is not None
        if tensor is None or not tensor.is_floating_point() or tensor.ndim < 2:
            return False
        if node.op == "placeholder":
            return bool(value.bounds.doubt) and not is_state(node)
        if value.op is Op.SOFTMAX and (found := self.carrier.attention_mask(node)):
            return self.carrier.is_data(found[0]) and _may_mask_a_query(found[0])
        return is_singular(value) and self.view.computes(node)

    def _use(self, node: Node, later: list[_Use], operand: Node) -> list[_Use]:
        effects, call = self.view.effects, parse(node)
        if op_of(node) in TAKE_A_LIKENESS and call and operand not in call.operands:
            return []
        is_attention = op_of(operand) is Op.MULTI_HEAD_ATTENTION_FORWARD
        is_pure = call is not None or is_attention or op_of(node) in table.LAYERS
        if not later and is_pure and node not in effects.writers:
            return []
        masks = [use.mask for use in later]
        mask = liveness.union(masks) if masks and None not in masks else None  # type: ignore[arg-type]
        is_plain = tensor_of(operand) is not None or (call is not None and "item" in call.params)
        is_observed = effects.is_written_after(operand, 0) or operand in effects.watched
        if is_attention and node.args[1:] == (0,):
            is_product = False
        elif not is_plain or is_observed or effects.obstacle(operand) or node in effects.watched:
            return [_Use(node, None)]
        else:
            edge = self.carrier.edge(node, mask, operand)
            mask, is_product = edge.mask, edge.is_product
        is_layer = op_of(node) in table.LAYERS
        return [
            _Use(
                node,
                mask,
                is_product or any(use.is_product for use in later),
                is_layer or any(use.meets_a_layer for use in later),
                (is_layer and self.view[node].differentiable)
                or any(use.meets_a_gradient for use in later),
            )
        ]

    def _live(self, uses: list[_Use]) -> Node:
        mask = liveness.union([use.mask for use in uses if use.mask])
        assert mask is not None
        return liveness.materialise(self.view, mask, self.built)

    def _clean(self, node: Node, uses: list[_Use]) -> None:
        if not uses:
            return
        if any(use.is_product for use in uses):
            self.context.check_unobserved(PADDING, node)
        view, insert = self.view, self.view.insert
        view.cursor, first_new = min(use.user for use in uses), len(view.inserted)
        self._forget_what_comes_later()
        kept = insert(operator.or_, self._live(uses), insert("isfinite", node))
        clean = insert(torch.where, kept, node, 1.0)  # most maths is finite at 1
        clean.meta[ORIGIN] = DISCARDING
        clean = view.conform(clean, node)
        for use in uses:
            use.user.replace_input_with(node, clean)
        self.context.rewrote(
            PADDING, view.cursor, clean, view.inserted[first_new:], is_spelled=False
        )

    def _forget_what_comes_later(self) -> None:
        self.built = {mask: n for mask, n in self.built.items() if n < self.view.cursor}
        self.carrier.forget_after(self.view.cursor)

    def _keep_empty_rows_finite(self, node: Node, uses: list[_Use]) -> None:
        """A query with no key is NaN if the weights are asked for, as they are by default. Without
        them it attends to nothing, so the NaN is put back wherever that query is live.
        """
        given, view, insert = arguments(node), self.view, self.view.insert
        is_simple = example_of(given["query"]).ndim == 3 and not given.get("add_zero_attn")
        has_extras = (
            given.get("bias_k") is not None
            or example_of(given.get("attn_mask")) is not None
            and example_of(given["attn_mask"]).ndim > 2
        )
        if not uses or any(use.mask is None for use in uses) or not is_simple or has_extras:
            return
        if not given.get("need_weights", True) or len(node.args) > 15:
            return
        view.cursor, first_new = node, len(view.inserted)
        self._forget_what_comes_later()

        def hidden(mask: Node) -> Node:
            return (
                mask
                if example_of(mask).dtype == torch.bool
                else insert(operator.eq, mask, -math.inf)
            )

        pairs = hidden(given["key_padding_mask"])
        if given.get("attn_mask") is not None:
            pairs = insert(operator.or_, pairs, insert("unsqueeze", hidden(given["attn_mask"]), 1))
        is_lost = insert(operator.and_, insert("all", pairs, -1, keepdim=True), self._live(uses))
        node.update_kwarg("need_weights", False)
        for result in (use.user for use in uses):
            view.cursor, users = result.next, list(result.users)
            spoiled = insert(
                operator.mul,
                result,
                insert("type_as", insert(torch.where, is_lost, math.nan, 1.0), result),
            )
            for user in users:
                user.replace_input_with(result, spoiled)
        for unused in [user for user in node.users if not user.users]:
            self.context.graph.erase_node(unused)
        self.context.rewrote(PADDING, node, spoiled, view.inserted[first_new:], is_spelled=False)


def _may_mask_a_query(mask: Node) -> bool:
    """A causal mask is a constant of the model, and leaves each query its own key."""
    shape, cone = example_of(mask).shape, [mask]
    for node in cone:
        if op_of(node) not in (Op.QUERY, Op.CONST):
            cone += [n for n in node.all_input_nodes if n not in cone and tensor_of(n) is not None]
    is_given = any(n.op == "placeholder" and not is_state(n) for n in cone)
    return is_given and len(shape) >= 2
