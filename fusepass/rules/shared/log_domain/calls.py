"""Reads scatters and matrix products, which are opaque to the view."""

import math
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.dims import Labels, labels_of, operands_of
from fusepass.graph.names import by_position, example_of, name_of, named_arguments, op_of, tensor_of
from fusepass.graph.table import Op
from fusepass.graph.values import Value

# A product is taken term by term if it has this few terms in all, or for each element it touches.
_MOST_TERMS, _MOST_TERMS_AN_ELEMENT = 2**20, 16
_SUMMED = 0  # the label of a vector product's inner dim


@dataclass(frozen=True)
class Scatter:
    """base, with the elements of source reduced into it at index along dim."""

    node: Node
    base: Value
    source: Value
    dim: int
    index: Node
    reduce: str
    includes_base: bool

    @property
    def indexes_slices(self) -> bool:
        return name_of(self.node) == "index_add"


@dataclass(frozen=True)
class Contraction:
    """A product of operands, summed over the dims whose labels are not negative."""

    node: Node
    operands: tuple[Value, ...]
    labels: tuple[Labels, ...]
    along_diagonals: Labels = ()  # the dims that a diagonal matrix scales

    @property
    def summed(self) -> list[int]:
        return sorted({label for labels in self.labels for label in labels if label >= 0})

    @property
    def terms(self) -> int:
        sizes: dict[int, int] = {}
        for operand, labels in zip(self.operands, self.labels, strict=True):
            for label, size in zip(labels, operand.shape or (), strict=True):
                sizes[label] = max(sizes.get(label, 1), fakes.size_hint(size))
        return math.prod(sizes.values())

    @property
    def has_few_terms(self) -> bool:
        is_static = all(isinstance(size, int) for x in self.operands for size in x.shape or ())
        return is_static and self.terms <= _MOST_TERMS

    @property
    def is_small(self) -> bool:
        """Whether we can afford an exponential for each term."""
        shapes = [example_of(self.node).shape, *(x.shape or () for x in self.operands)]
        largest = max(math.prod(map(fakes.size_hint, shape)) for shape in shapes)
        return self.has_few_terms or self.terms <= largest * _MOST_TERMS_AN_ELEMENT


def _plain_call(value: Value) -> Node | None:
    node = value.producer if value.op is Op.OPAQUE and value.shape is not None else None
    if node is None or node in value.view.effects.writers or value.view.effects.obstacle(node):
        return None
    return node if value.dtype is not None and value.dtype.is_floating_point else None


def scatter_of(value: Value) -> Scatter | None:
    node = _plain_call(value)
    if node is None or op_of(node) is not Op.SCATTER_ADD:
        return None
    given = named_arguments(node, "input dim index src reduce")
    base, dim, index = given.get("input"), given.get("dim"), given.get("index")
    source = given.get("src", given.get("source"))
    tensors = [example_of(x) for x in (base, index, source) if tensor_of(x) is not None]
    if len(tensors) < 3 or not isinstance(dim, int) or given.get("alpha", 1) != 1:
        return None
    assert isinstance(index, Node)
    # A scatter reads only as much of its source as its index covers.
    is_whole = name_of(node) == "index_add" or fakes.same_sizes(tensors[1].shape, tensors[2].shape)
    if not is_whole or not all(x.ndim for x in tensors):
        return None
    read, reduce = value.view.read, given.get("reduce", "sum")
    includes_base = bool(given.get("include_self", True))
    return Scatter(node, read(base, node), read(source, node), dim, index, reduce, includes_base)


def contraction_of(value: Value) -> Contraction | None:
    node = _plain_call(value)
    found = _labelled_operands(node) if node else None
    if node is None or found is None:
        return None
    operands = [value.view.read(operand, node) for operand in found[0]]
    labels, scaled = found[1], []
    for position, operand in enumerate(operands):
        vector = _diagonal_of(operand)
        if vector and min(labels[position]) < 0 <= max(labels[position]):
            # A diagonal matrix only scales, so its summed dim is its other one.
            kept, summed = sorted(labels[position])
            others = labels[:position] + labels[position + 1 :]
            if not any(kept in each for each in others):
                labels = [tuple(kept if x == summed else x for x in each) for each in labels]
                operands[position], labels[position] = vector, (kept,)
                scaled.append(kept)
    return Contraction(node, tuple(operands), tuple(labels), tuple(scaled))


def _labelled_operands(node: Node) -> tuple[list[Any], list[Labels]] | None:
    op, name, (args, kwargs) = op_of(node), name_of(node), by_position(node)
    if op is Op.EINSUM and not isinstance(args[0], str):
        return None
    if kwargs or name not in table.SUMS_OF_PRODUCTS:
        return None
    operands = list(operands_of(node)) if op is Op.EINSUM else [x for x in args if x is not None]
    tensors = [example_of(x) for x in operands if tensor_of(x) is not None]
    if len(tensors) < len(operands) or (op is not Op.EINSUM and len(operands) != 2):
        return None
    if not all(fakes.known(size > 0) for x in tensors for size in x.shape):
        return None
    if name == "outer":
        return operands, [(-2,), (-1,)]
    if op not in (Op.EINSUM, Op.LINEAR) and any(x.ndim == 1 for x in tensors):
        left, right = (x.ndim for x in tensors)
        columns = (*range(1 - right, -1), _SUMMED, -1) if right > 1 else (_SUMMED,)
        return operands, [(*range(1 - left, 0), _SUMMED), columns]
    labels = [labels_of(node, index) for index in range(len(operands))]
    known = [each for each in labels if each is not None]
    return (operands, known) if len(known) == len(labels) else None


def _diagonal_of(matrix: Value) -> Value | None:
    """The vector, if the matrix is torch.diag of one."""
    node = _plain_call(matrix)
    if node is None or name_of(node) not in ("diag", "diag_embed") or len(matrix.shape or ()) != 2:
        return None
    if len(node.args) != 1 or node.kwargs:
        return None
    vector = matrix.view.read(node.all_input_nodes[0], node)
    is_alike = len(vector.shape or ()) == 1 and vector.differentiable == matrix.differentiable
    return vector if is_alike else None


def triangle_of(value: Value) -> Node | None:
    """The call, if it is tril or triu."""
    node = _plain_call(value)
    return node if node is not None and name_of(node) in ("tril", "triu") else None
