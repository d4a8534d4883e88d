"""Masks of the elements whose gradient is selected, and how they travel against the data flow.

Masks are recipes. Nodes are emitted only for those that end up guarding something.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.calls import Call
from fusepass.graph.editor import ORIGIN, Editor, inverse
from fusepass.graph.names import example_of, tensor_of
from fusepass.graph.table import Op
from fusepass.graph.values import Value

Literal = tuple[Value, bool]  # a condition, and the outcome that selects


@dataclass(eq=False)
class Live:
    """A mask that broadcasts to its node's shape. None in place of one means all elements."""

    parts: tuple["Live", ...]
    build: Callable[..., Node]  # given the editor and the parts' nodes
    literal: Literal | None = None  # set if this is `parts[0] and literal`, or the literal alone

    @property
    def base(self) -> "Live | None":
        return self.parts[0] if self.parts else None


def narrowed(
    base: Live | None, literal: Literal, select: Node, condition: Node, invert: bool
) -> Live:
    def build(editor: Editor, *outer: Node) -> Node:
        editor.unchanged(condition, select)
        mask = editor.insert(operator.invert, condition) if invert else condition
        return editor.insert(operator.and_, outer[0], mask) if outer else mask

    return Live((base,) if base else (), build, literal)


def union(masks: list[Live]) -> Live | None:
    """Both outcomes of one condition cancel, which keeps chains of selects independent."""
    seen: dict[object, Live] = {}
    pending = list(masks)
    while pending:
        mask = pending.pop()
        if mask.literal is None:
            seen[mask] = mask
            continue
        condition, outcome = mask.literal
        if seen.pop((mask.base, condition, not outcome), None) is None:
            seen[mask.base, condition, outcome] = mask
        elif mask.base is None:
            return None
        else:
            pending.append(mask.base)
    parts = tuple(seen.values())
    if len(parts) == 1:
        return parts[0]
    return Live(parts, lambda e, *nodes: reduce(lambda a, b: e.insert(operator.or_, a, b), nodes))


def materialise(editor: Editor, mask: Live, built: dict[Live, Node]) -> Node:
    stack = [mask]
    while stack:
        top = stack[-1]
        if missing := [part for part in top.parts if part not in built]:
            stack += missing
            continue
        if top not in built:
            built[top] = top.build(editor, *(built[part] for part in top.parts))
        stack.pop()
    return built[mask]


def can_carry(node: Node, call: Call) -> bool:
    """Whether a mask on the node's result determines one on its operands."""
    if call.op in table.POINTWISE or call.op is Op.RESHAPE:
        return True
    if call.op in table.REDUCTIONS | table.ROWWISE:
        return tensor_of(node) is not None or call.params["dims"] is not None
    if call.op is Op.LOSS:
        return call.params["reduction"] == "none" and tensor_of(node) is not None
    if call.op is Op.EXPAND and node.meta.get(ORIGIN):  # it only restores a shape that is unknown
        return True
    is_movement = call.op in table.JOINS or call.op in table.REARRANGEMENTS
    return is_movement and tensor_of(node) is not None


def at_operation(mask: Live, node: Node, call: Call, index: int) -> Live:
    """The mask in the shape in which the operation reads operand `index`, broadcasting aside."""
    if call.op in table.POINTWISE or call.op is Op.EXPAND:
        return mask
    return Live((mask,), lambda editor, m: _carry(editor, m, node, call, index))


def at_operand(mask: Live, node: Node, call: Call, index: int) -> Live:
    """The mask on the operand itself: an element is live if any of its broadcast copies is."""
    result, operand = tensor_of(node), tensor_of(call.operands[index])
    is_broadcast = call.op in table.POINTWISE or call.op is Op.EXPAND
    if not is_broadcast or result is None or operand is None:
        return mask
    if fakes.same_sizes(result.shape, operand.shape):
        return mask

    return Live((mask,), lambda editor, m: folded(editor, m, operand))


def folded(editor: Editor, mask: Node, operand: torch.Tensor) -> Node:
    """A mask that broadcasts to the operand, from one that the operand was broadcast to."""
    shape = example_of(mask).shape
    for dim in range(-1, -len(shape) - 1, -1):
        is_spread = -dim > operand.ndim or fakes.known(operand.size(dim) == 1)
        if is_spread and not fakes.known(shape[dim] == 1):
            mask = editor.insert("any", mask, dim, keepdim=True)
    for _ in range(len(shape) - operand.ndim):
        mask = editor.insert("squeeze", mask, 0)
    return mask


def read_by(editor: Editor, mask: Node | None, node: Node, call: Call) -> Node:
    """The elements of its operand that a slice or a lookup puts under the mask, or reads at all."""
    insert, operand = editor.insert, call.operands[0]
    if call.op is Op.SLICE:
        nowhere = insert(torch.zeros_like, operand, dtype=torch.bool)
        insert("copy_" if mask else "fill_", editor.repeat(node, {operand: nowhere}), mask or True)
        return nowhere
    # The same lookup in a table of positions says where each element came from.
    counts = insert("flatten", insert(torch.zeros_like, operand, dtype=torch.int64))
    size = insert("size", counts, 0)
    device = example_of(operand).device
    with fakes.mode_of(example_of(operand)):
        positions = insert("reshape_as", insert(torch.arange, size, device=device), operand)
    sources = insert("flatten", editor.repeat(node, {operand: positions}))
    if mask is None:
        hit = insert("scatter", insert("bool", counts), 0, sources, True)
        return insert("reshape_as", hit, operand)
    counts = insert("scatter_add", counts, 0, sources, insert("flatten", insert("long", mask)))
    return insert("reshape_as", insert(operator.gt, counts, 0), operand)


def _carry(editor: Editor, mask: Node, node: Node, call: Call, index: int) -> Node:
    insert, op, operand = editor.insert, call.op, call.operands[index]
    full = insert("expand_as", mask, node)
    dims: tuple[int, ...] = call.params.get("dims") or ()
    if op is Op.RESHAPE:
        return insert("reshape_as", full, operand)
    if op is Op.PERMUTE:
        return insert("permute", full, inverse(call.params["order"]))
    if op is Op.FLIP:
        return insert("flip", full, list(dims))
    if op is Op.STACK:
        return insert("select", full, dims[0], index)
    if op is Op.CAT:
        sizes = [editor.size(part, dims[0]) for part in call.operands]
        return insert(operator.getitem, insert("split", full, sizes, dims[0]), index)
    if op in (Op.SLICE, Op.INDEX, Op.GATHER):
        return read_by(editor, full, node, call)
    if op is Op.LOSS:
        rank, own = tensor_of(operand).ndim, tensor_of(node).ndim  # type: ignore[union-attr]
        return insert("unsqueeze", full, min(1, own)) if rank > own else insert("any", full)
    if op in (Op.CUMSUM, Op.CUMPROD, Op.LOGCUMSUMEXP) and dims:
        later = insert("cumsum", insert("flip", full, list(dims)), dims[0])
        return insert(operator.gt, insert("flip", later, list(dims)), 0)
    if op in table.ROWWISE:
        rows = full
        for dim in dims:
            rows = insert("any", rows, dim, keepdim=True)
        if op not in (Op.SOFTMAX, Op.LOG_SOFTMAX):
            return rows
        # A logit of -inf has no part in the other results of its row.
        present = insert(operator.ne, editor.unchanged(operand, node), -math.inf)
        rows = insert(operator.and_, rows, present)
        return rows if op is Op.SOFTMAX else insert(operator.or_, rows, full)
    if not call.params["keepdim"]:
        for dim in sorted(dims, key=lambda d: (d < 0, abs(d))):
            full = insert("unsqueeze", full, dim)
    return full
