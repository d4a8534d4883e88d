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
from fusepass.graph.calls import parse, reader_of
from fusepass.graph.dims import operands_of
from fusepass.graph.discards import discard_of, masking_of
from fusepass.graph.downstream import elements_read_by
from fusepass.graph.hoisting import Hoister
from fusepass.graph.liveness import Live, Liveness
from fusepass.graph.names import attention_arguments, example_of, is_state, op_of, tensor_of
from fusepass.graph.origins import Origin, with_origin
from fusepass.graph.table import Op
from fusepass.graph.walking import walk
from fusepass.patterns import REPAIR, Rule
from fusepass.rules.context import Context, Edit
from fusepass.rules.where.attention import attended, bias_before_softmax

PADDING = Rule(
    "where.padded_rows",
    REPAIR,
    "A row that a mask, a slice or ignore_index later discards adds nothing to the gradient of a "
    "layer's weights, even if it holds a NaN or inf.",
    example="F.linear(x, y)[mask[0]].sum()",
)


@dataclass(frozen=True)
class _Use:
    """One user of a node, and what the node's elements meet from there on."""

    user: Node
    mask: Live | None
    meets_a_product: bool = False  # which discards by multiplying by 0, and so keeps a NaN
    meets_a_layer: bool = False
    meets_a_trained_layer: bool = False

    @property
    def needs_cleaning(self) -> bool:
        is_harmful = self.meets_a_trained_layer or (self.meets_a_layer and self.meets_a_product)
        return self.mask is not None and is_harmful


def clean_padded_rows(context: Context) -> None:
    if context.allows(PADDING) and any(op_of(n) in table.LAYERS for n in context.graph.nodes):
        _Cleaner(context).run()


class _Cleaner:
    def __init__(self, context: Context) -> None:
        self.context, self.view, effects = context, context.view, context.view.effects
        given = {
            n for n in context.graph.find_nodes(op="placeholder") if not effects.is_ever_written(n)
        }
        hoister = Hoister(self.view, given.__contains__)
        self.liveness = Liveness(self.view, hoister)

    def run(self) -> None:
        sources = [node for node in self.context.graph.nodes if self._may_give_nan(node)]
        tainted = set(walk(sources, lambda node: node.users, None))
        uses: dict[Node, list[_Use]] = defaultdict(list)
        for node in sorted(tainted, reverse=True):
            is_pure = parse(node) is not None or op_of(node) in table.LAYERS
            if uses[node] or not (is_pure or _is_an_item_of_attention(node)):
                for operand in tainted.intersection(elements_read_by(node)):
                    uses[operand].append(self._use(node, uses[node], operand))
        for node in sources:
            if op_of(node) is Op.MULTI_HEAD_ATTENTION_FORWARD:
                with self.context.edit(PADDING, node) as edit:
                    self._keep_empty_rows_finite(edit, uses[node])
                continue
            # A copy that is cleaned under no_grad has no gradient, so each mode gets its own.
            by_grad_mode = defaultdict(list)
            # Beside a layer, a product also discards what bypasses it, such as the norm of a row.
            has_a_layer = any(use.needs_cleaning for use in uses[node])
            for use in uses[node]:
                if use.needs_cleaning or (has_a_layer and use.mask and use.meets_a_product):
                    mode = self.view.effects.mode[use.user]
                    key = mode.grad_enabled, mode.is_inference, use.needs_cleaning
                    by_grad_mode[key].append(use)
            for harmful in by_grad_mode.values():
                with self.context.edit(PADDING, node) as edit:
                    self._clean(edit, harmful)

    def _may_give_nan(self, node: Node) -> bool:
        value, tensor = self.view[node], tensor_of(node)
        if op_of(node) is Op.MULTI_HEAD_ATTENTION_FORWARD:
            return attention_arguments(node).get("key_padding_mask") is not None
        if tensor is None or not tensor.is_floating_point() or tensor.ndim < 2:
            return False
        if node.op == "placeholder":
            return value.may_be_nonfinite and not is_state(node)
        if value.op is Op.SOFTMAX and (bias := bias_before_softmax(self.liveness, node)):
            # Only a row of -inf gives NaN. An added mask may hold one, and a finite fill cannot.
            is_added = any(example_of(mask).is_floating_point() for mask in bias.masks)
            may_be_infinite = is_added or value.may_be_nonfinite
            return may_be_infinite and any(map(_may_mask_a_query, bias.masks))
        return value.is_singular and self.view.computes(node)

    def _use(self, node: Node, later: list[_Use], operand: Node) -> _Use:
        effects, is_a_product = self.view.effects, False
        mask = self.liveness.either([use.mask for use in later])
        is_observed = effects.is_ever_written(operand) or {operand, node} & effects.watched
        if _is_an_item_of_attention(node):
            mask = mask if node.args[1] == 0 else None
        elif is_observed or effects.obstacle(operand) or node in effects.writers:
            return _Use(node, None)
        else:
            mask, is_a_product = self._on_operand(mask, node, operand)
        is_a_layer = op_of(node) in table.LAYERS
        is_trained = is_a_layer and self.view[node].differentiable
        return _Use(
            node,
            mask,
            is_a_product or any(use.meets_a_product for use in later),
            is_a_layer or any(use.meets_a_layer for use in later),
            is_trained or any(use.meets_a_trained_layer for use in later),
        )

    def _on_operand(self, mask: Live | None, node: Node, operand: Node) -> tuple[Live | None, bool]:
        """The operand's mask, and whether the node discards the rest by multiplying it by 0."""
        view, liveness, call = self.view, self.liveness, parse(node)
        if reader_of(node) is not node:  # an item's mask is already one on the tuple's operand
            return liveness.on_operand(mask, node, 0), False
        if call and call.op is Op.TUPLE:
            return mask, False
        indices = [i for i, each in enumerate(operands_of(node)) if each is operand]
        if tensor_of(operand) is None or len(indices) != elements_read_by(node).count(operand):
            return None, False
        masking = masking_of(view, node, operand)
        if masking and liveness.can_read(masking.mask):
            kept = liveness.both(mask, masking.live(liveness))
            return liveness.on_operand(kept, node, indices[0]), masking.is_product
        keys = {i: attended(liveness, mask, node, i) for i in indices}
        found = liveness.either([keys[i] or liveness.on_operand(mask, node, i) for i in indices])
        # A layer that reads all along the only dims on which a mask varies reads everything.
        if mask and mask.varies and found and not found.varies:
            found = None
        discard = discard_of(liveness, node, operand)
        return liveness.both(found, discard.kept if discard else None), any(keys.values())

    def _live(self, uses: list[_Use]) -> Node:
        mask = self.liveness.either([use.mask for use in uses])
        assert mask is not None
        return self.liveness.emit(mask)

    def _clean(self, edit: Edit, uses: list[_Use]) -> None:
        view, insert, node = self.view, self.view.insert, edit.node
        if any(use.meets_a_product for use in uses):
            self.context.check_unobserved(PADDING, node)
        view.cursor = min(use.user for use in uses)
        kept = insert(operator.or_, self._live(uses), insert("isfinite", node))
        clean = insert(torch.where, kept, node, 1.0)  # most maths is finite at 1
        clean = view.conform(with_origin(Origin.STANDS_FOR_DISCARD, clean), node)
        view.redirect(node, clean, [use.user for use in uses])
        edit.report(old=view.cursor)

    def _keep_empty_rows_finite(self, edit: Edit, uses: list[_Use]) -> None:
        """A query with no key is NaN if the weights are asked for, as they are by default. Without
        them it attends to nothing, so the NaN is put back wherever that query is live.
        """
        view, insert, node = self.view, self.view.insert, edit.node
        given = attention_arguments(node)
        has_extras = given.get("add_zero_attn") or given.get("bias_k") is not None
        has_a_mask_for_each_head = getattr(tensor_of(given.get("attn_mask")), "ndim", 0) > 2
        if example_of(given["query"]).ndim != 3 or has_extras or has_a_mask_for_each_head:
            return
        can_drop_weights = given.get("need_weights", True) and len(node.args) <= 15
        if not can_drop_weights or not uses or any(use.mask is None for use in uses):
            return

        def hidden(mask: Node) -> Node:
            is_boolean = example_of(mask).dtype == torch.bool
            return mask if is_boolean else insert(operator.eq, mask, -math.inf)

        pairs = hidden(given["key_padding_mask"])
        if given.get("attn_mask") is not None:
            pairs = insert(operator.or_, pairs, insert("unsqueeze", hidden(given["attn_mask"]), 1))
        is_lost = insert(operator.and_, insert("all", pairs, -1, keepdim=True), self._live(uses))
        for result in (use.user for use in uses):
            view.cursor, users = result.next, list(result.users)
            factor = insert("type_as", insert(torch.where, is_lost, math.nan, 1.0), result)
            view.redirect(result, insert(operator.mul, result, factor), users)
        edit.report()
        node.update_kwarg("need_weights", False)
        for unused in [user for user in node.users if not user.users]:
            view.erase(unused)


def _is_an_item_of_attention(node: Node) -> bool:
    """Its first is the output, and its second the weights."""
    is_an_item = node.target is operator.getitem
    return is_an_item and op_of(node.all_input_nodes[0]) is Op.MULTI_HEAD_ATTENTION_FORWARD


def _may_mask_a_query(mask: Node) -> bool:
    """A causal mask is a constant of the model, and leaves each query its own key."""
    tensors = (n for n in walk([mask], elements_read_by, None) if tensor_of(n) is not None)
    is_from_the_caller = any(n.op == "placeholder" and not is_state(n) for n in tensors)
    return is_from_the_caller and example_of(mask).ndim >= 2
