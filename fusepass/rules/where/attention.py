"""Recognises the masks of attention, so that a key which no live query attends to is not live."""

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from fusepass.graph import table
from fusepass.graph.calls import parse
from fusepass.graph.dims import Labels, labels_for, labels_of, operands_of
from fusepass.graph.liveness import Live, Liveness, long_dims
from fusepass.graph.names import attention_arguments, example_of, first_argument, op_of, tensor_of
from fusepass.graph.table import Op

_LOWEST_LOGIT = -1e4  # beside ordinary ones, its probability is 0


def mask_before_softmax(liveness: Liveness, probabilities: Any) -> tuple[Node, bool] | None:
    """A boolean or an additive mask that is data, and whether True in it means "attend"."""
    while op_of(probabilities) in (Op.DROPOUT, Op.CAST):
        probabilities = first_argument(probabilities)
    view, call = liveness.view, parse(probabilities)
    if call is None or call.op is not Op.SOFTMAX or call.params["dims"] != (-1,):
        return None
    scores = parse(call.operands[0])
    while scores and scores.op is Op.CAST:
        scores = parse(scores.operands[0])
    if scores and scores.op is Op.WHERE and liveness.can_read(scores.operands[0]):
        is_fill = [view.read(n, probabilities).number == -math.inf for n in scores.operands[1:]]
        return (scores.operands[0], is_fill[1]) if any(is_fill) else None
    for bias in scores.operands if scores and scores.op is Op.ADD else ():
        if tensor_of(bias) is not None and liveness.can_read(bias):
            if example_of(bias).is_floating_point() and not view[bias].differentiable:
                return bias, True
    return None


def _mask_of(liveness: Liveness, node: Node, index: int) -> tuple[Any, bool, Labels | None] | None:
    """The mask that hides parts of a contraction's operand, what True means, and its labels."""
    op, operands = op_of(node), operands_of(node)
    if op is Op.MULTI_HEAD_ATTENTION_FORWARD and index > 0:
        return attention_arguments(node).get("key_padding_mask"), False, labels_for("bk", 2, "qbe")
    if op is Op.SCALED_DOT_PRODUCT_ATTENTION and index > 0:
        labels = labels_for("...qk", example_of(node).ndim, "...qe")
        return attention_arguments(node).get("attn_mask"), True, labels
    if op in table.ATTENTIONS or len(operands) != 2 or op not in (Op.MATMUL, Op.EINSUM):
        return None
    found = mask_before_softmax(liveness, operands[1 - index])
    return found and (*found, labels_of(node, 1 - index))


def attended(liveness: Liveness, live: Live | None, node: Node, index: int) -> Live | None:
    """The keys or values that a live query attends to. None if the node is no masked attention."""
    found, insert = _mask_of(liveness, node, index), liveness.insert
    own = found and labels_of(node, index)
    if found is None or own is None:
        return None
    mask, true_attends, labels = found
    if labels is None or not long_dims(mask) or not liveness.can_read(mask):
        return None
    common = tuple(dict.fromkeys((*labels, *own)))

    def build(queries: Node | None = None) -> Node:
        pairs = liveness.read(mask, node)
        if example_of(mask).dtype != torch.bool:
            pairs = _is_not_hidden(liveness, pairs)
        elif not true_attends:
            pairs = insert(operator.invert, pairs)
        pairs = liveness.aligned(pairs, labels, common)
        if queries is not None:
            pairs = insert(operator.and_, pairs, liveness.aligned(queries, None, common))
        return liveness.aligned(pairs, common, own)

    varying = {labels[dim] for dim in long_dims(mask)} | (live.varies if live else set())
    varies = frozenset(dim for dim in range(-len(own), 0) if own[dim] in varying)
    return liveness.folded(Live((live,) if live else (), build, varies), operands_of(node)[index])


def _is_not_hidden(liveness: Liveness, bias: Node) -> Node:
    """A row in which every score is low, but finite, is still a softmax."""
    insert = liveness.insert
    is_low = insert(operator.le, bias, _LOWEST_LOGIT)
    all_low = insert("all", is_low, -1, keepdim=True)
    still_counts = insert(operator.and_, all_low, insert(operator.ne, bias, -math.inf))
    return insert(operator.or_, insert(operator.invert, is_low), still_counts)
