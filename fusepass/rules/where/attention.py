"""Recognises the masks of attention, so that a key which no live query attends to is not live."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fusepass.graph.calls import is_number, parse, parsed_op
from fusepass.graph.dims import Labels, labels_for, labels_of, operands_of
from fusepass.graph.liveness import Live, Liveness, long_dims
from fusepass.graph.names import attention_arguments, example_of, first_argument, op_of, tensor_of
from fusepass.graph.normal import is_constant
from fusepass.graph.table import Op
from fusepass.graph.values import Value

_FAR_BELOW = -5e3  # a score that is this far below the highest of its row has a probability of 0
_PRODUCTS = (Op.MATMUL, Op.EINSUM)
_RESCALING = (Op.MUL, Op.DIV, Op.TANH, Op.CAST, Op.RESHAPE, Op.PERMUTE)


@dataclass
class Bias:
    """What the scores of an attention would be if every product of a query and a key were 0."""

    masks: list[Node]  # the data that it is made from
    build: Callable[[], Node]
    is_complete: bool = True  # False if the scores may have other masks, so that only -inf counts


def bias_before_softmax(liveness: Liveness, probabilities: Any) -> Bias | None:
    while op_of(probabilities) in (Op.DROPOUT, Op.CAST):
        probabilities = first_argument(probabilities)
    view, call = liveness.view, parse(probabilities)
    if call is None or call.op is not Op.SOFTMAX or call.params["dims"] != (-1,):
        return None

    def follow(node: Node) -> Callable[[], Node]:
        op, example = parsed_op(node), tensor_of(node)
        if example is None or (liveness.can_read(node) and not view[node].differentiable):
            bias.masks += [node] if long_dims(node) else []
            return lambda: liveness.read(node, probabilities)
        if op is Op.CAST:
            source = follow(operands_of(node)[0])
            return lambda: view.insert("to", source(), example.dtype)
        is_scaled = op in (Op.MUL, Op.DIV) and is_number(operands_of(node)[1])
        has_a_known_condition = op is not Op.WHERE or liveness.can_read(operands_of(node)[0])
        is_followed = is_scaled or op in (Op.ADD, Op.SUB, Op.WHERE)
        if is_followed and has_a_known_condition and not view.effects.is_ever_written(node):
            parts = {n: follow(n) for n in node.all_input_nodes}
            return lambda: view.repeat(node, {n: build() for n, build in parts.items()}, True)
        bias.is_complete &= _is_a_bare_product(view[node])
        return lambda: view.filled(node, [1], 0, example.dtype)

    bias = Bias([], lambda: scores())
    scores = follow(call.operands[0])
    return bias if bias.masks else None


def _is_a_bare_product(scores: Value) -> bool:
    """Anything but a scaled or soft-capped product of queries and keys may hold a mask."""
    leaves = (x for x in scores.cone(lambda x: x.op in _RESCALING) if x.op not in _RESCALING)
    return all(is_constant(x) or (x.producer and op_of(x.producer) in _PRODUCTS) for x in leaves)


def _bias_of(liveness: Liveness, node: Node, index: int) -> tuple[Bias | None, Labels | None]:
    """What hides parts of a contraction's operand, with the labels of its dims."""
    op, operands = op_of(node), operands_of(node)
    if op in _PRODUCTS and len(operands) == 2:
        return bias_before_softmax(liveness, operands[1 - index]), labels_of(node, 1 - index)
    is_multi_head = op is Op.MULTI_HEAD_ATTENTION_FORWARD
    if index == 0 or not (is_multi_head or op is Op.SCALED_DOT_PRODUCT_ATTENTION):
        return None, None
    given = attention_arguments(node)
    mask: Any = given.get("key_padding_mask" if is_multi_head else "attn_mask")
    if not long_dims(mask) or not liveness.can_read(mask):
        return None, None

    def build() -> Node:
        if example_of(mask).dtype != torch.bool:
            return liveness.read(mask, node)
        for_true_and_false = (-math.inf, 0.0) if is_multi_head else (0.0, -math.inf)
        return liveness.insert(torch.where, liveness.read(mask, node), *for_true_and_false)

    if is_multi_head:
        return Bias([mask], build, given.get("attn_mask") is None), labels_for("bk", 2, "qbe")
    labels = labels_for("...qk", example_of(node).ndim, "...qe")
    return Bias([mask], build, not given.get("is_causal")), labels


def attended(liveness: Liveness, live: Live | None, node: Node, index: int) -> Live | None:
    """The keys or values that a live query attends to. None if the node is no masked attention."""
    (bias, labels), insert = _bias_of(liveness, node, index), liveness.insert
    if bias is None or labels is None or (own := labels_of(node, index)) is None:
        return None
    common = tuple(dict.fromkeys((*labels, *own)))

    def build(queries: Node | None = None) -> Node:
        scores = bias.build()
        is_hidden = insert(operator.eq, scores, -math.inf)
        if bias.is_complete:  # a row in which every score is low is still a softmax
            gap = insert(operator.sub, scores, insert("amax", scores, -1, keepdim=True))
            is_hidden = insert(operator.or_, is_hidden, insert(operator.le, gap, _FAR_BELOW))
        pairs = liveness.aligned(insert(operator.invert, is_hidden), labels, common)
        if queries is not None:
            pairs = insert(operator.and_, pairs, liveness.aligned(queries, None, common))
        return liveness.aligned(pairs, common, own)

    varying = {labels[dim] for mask in bias.masks for dim in long_dims(mask)}
    varying |= live.varies if live else set()
    varies = frozenset(dim for dim in range(-len(own), 0) if own[dim] in varying)
    return liveness.folded(Live((live,) if live else (), build, varies), operands_of(node)[index])
