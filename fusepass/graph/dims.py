"""Which dims of an operand line up with which dims of the result, as the table's `reads` says.

Each dim of an operand gets a label, as in an einsum. A negative label is the dim of the result,
counted from the end, that has the same coordinate. A label of 0 or more names a dim along which the
result may read any element.
"""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.calls import call_of, is_basic_index, parse, reader_of, spatial_rank
from fusepass.graph.editor import inverse
from fusepass.graph.names import (
    attention_arguments,
    by_position,
    example_of,
    name_of,
    named_arguments,
    op_of,
    tensor_of,
)
from fusepass.graph.table import Op, Reads

Labels = tuple[int, ...]
_EQUATIONS = {
    Op.LINEAR: "...k,ok->...o",
    Op.MATMUL: "...ik,...kj->...ij",
    Op.ADDMM: "j,ik,kj->ij",
    Op.SCALED_DOT_PRODUCT_ATTENTION: "...qd,...kd,...ke->...qe",
    Op.MULTI_HEAD_ATTENTION_FORWARD: "qbd,kbd,kbd->qbe",
}
# For the slices and lookups that take one `dim`, its position among the arguments.
_DIM_POSITION = dict.fromkeys(["select", "narrow", "slice", "index_select", "unbind"], 1)
_DIM_POSITION |= dict.fromkeys(["split", "chunk", "split_with_sizes", "tensor_split"], 2)


def reads_of(node: Node) -> Reads:
    call = parse(node)
    if call is None and op_of(node) in table.MODELLED:  # its arguments were not understood
        return Reads.ALL
    return (call.op if call else op_of(node)).traits.reads


def operands_of(node: Node) -> Sequence[Any]:
    """The arguments that `reads` is about."""
    if call := parse(node):
        return call.operands
    op, (args, _) = op_of(node), by_position(node)
    if op in table.ATTENTIONS:
        return [attention_arguments(node)[name] for name in ("query", "key", "value")]
    if op is Op.EINSUM:
        return args[1] if isinstance(args[-1], (list, tuple)) and len(args) == 2 else args[1:]
    return args[: _EQUATIONS[op].count(",") + 1 if op in _EQUATIONS else 1]


def labels_of(node: Node, index: int) -> Labels | None:
    """Those of the node's operand at `index`. None if we cannot say."""
    operand, result, reads = tensor_of(operands_of(node)[index]), tensor_of(node), reads_of(node)
    if operand is None or reads is Reads.ALL:
        return None
    if reads is Reads.SAME_POSITION:
        return tuple(range(-operand.ndim, 0))
    if reads is Reads.CONTRACTED:
        return _by_equation(node, index, operand.ndim)
    if result is None:
        return None
    labels = _LABELLERS.get(reads, _along_dims)(node, operand.shape, result.shape)
    if labels is None or (reads is Reads.ALL_CLASSES and index > 0):
        return labels and tuple(range(operand.ndim))
    # A dim that the call cuts short, as gather and x[:3] may, does not line up.
    return tuple(
        label if label < 0 and fakes.known(result.size(label) == operand.size(dim)) else dim
        for dim, label in enumerate(labels)
    )


def operand_dim(node: Node, dim: int) -> int | None:
    """The dim of the first operand that is this dim of the result. Both count from the end."""
    labels = labels_of(node, 0) or ()
    return labels.index(dim) - len(labels) if dim in labels else None


Shape = Sequence[fakes.Size]


def _except(dims: Container[int], rank: int, result_rank: int) -> Labels:
    """For a call that keeps the other dims, in order, and either keeps or drops `dims`."""
    others = [dim for dim in range(-rank, 0) if dim not in dims]
    targets = others if result_rank == rank else range(-result_rank, 0)
    labels = dict(zip(others, targets, strict=False))
    return tuple(labels.get(dim, dim + rank) for dim in range(-rank, 0))


def _along_dims(node: Node, shape: Shape, result: Shape) -> Labels | None:
    call, op = parse(node), op_of(node)
    if op is Op.STACK and call:
        return tuple(d for d in range(-len(result), 0) if d not in (call.params["dims"] or ()))
    if op is Op.LAST_DIMS_NORM:
        count = len(named_arguments(node, "input normalized_shape")["normalized_shape"])
    elif op is Op.CONVOLVE:
        count = spatial_rank(name_of(node) or "") + 1  # the channels too
    else:
        return _except(call.params["dims"] or (), len(shape), len(result)) if call else None
    return _except(range(-count, 0), len(shape), len(result))


def _of_a_loss(node: Node, shape: Shape, result: Shape) -> Labels:
    classes = min(1, len(shape) - 1) - len(shape)
    return _except([classes], len(shape), len(result)) if result else tuple(range(len(shape)))


def _of_a_reshape(node: Node, shape: Shape, result: Shape) -> Labels:
    def label(dim: int) -> int:
        for target in () if fakes.known(shape[dim] == 1) else range(len(result)):
            after, result_after = math.prod(shape[dim + 1 :]), math.prod(result[target + 1 :])
            if fakes.known(shape[dim] == result[target]) and fakes.known(after == result_after):
                return target - len(result)
        return dim

    return tuple(map(label, range(len(shape))))


def _of_a_permutation(node: Node, shape: Shape, result: Shape) -> Labels:
    return tuple(dim - len(shape) for dim in inverse(call_of(node).params["order"]))


def _of_a_selection(node: Node, shape: Shape, result: Shape) -> Labels | None:
    reader, rank = reader_of(node), len(shape)
    name, (args, kwargs) = name_of(reader), by_position(reader)
    if name == "gather":
        return _along_dims(node, shape, result)
    if name == "getitem":
        return _of_an_index(items_of_index(args[1], rank), rank, len(result))
    if name == "diagonal":  # the diagonal becomes the last dim
        given = named_arguments(node, "input offset dim1 dim2")
        dims = [given.get("dim1", 0), given.get("dim2", 1)]
    elif name in _DIM_POSITION:
        dims = list(args[_DIM_POSITION[name] :][:1]) or [kwargs.get("dim", 0)]
    else:
        return None
    if rank == 0 or not all(isinstance(dim, int) for dim in dims):
        return None
    return _except([dim % rank - rank for dim in dims], rank, len(result))


def items_of_index(index: Any, rank: int) -> list[Any] | None:
    """An item for each dim that is indexed, and None for each that is added.

    There is no such list for a boolean index, which may stand for several dims or for none.
    """
    items = list(index) if isinstance(index, tuple) else [index]
    leaves = tree_leaves([item for item in items if not is_basic_index(item)])
    is_boolean = (
        isinstance(x, bool) or getattr(tensor_of(x), "dtype", 0) in _MASKS for x in leaves
    )
    if any(is_boolean) or isinstance(index, list):
        return None
    missing = rank - sum(item is not None and item is not Ellipsis for item in items)
    position = items.index(Ellipsis) if Ellipsis in items else len(items)
    return [*items[:position], *[slice(None)] * missing, *items[position + 1 :]]


_MASKS = (torch.bool, torch.uint8)


def _of_an_index(items: list[Any] | None, rank: int, result_rank: int) -> Labels | None:
    """Slices line up from the right as far as the last tensor in the index. They do from the left
    too, unless the tensors are apart, which moves their dims to the front.
    """
    if items is None:
        return None
    is_a_tensor = [not is_basic_index(item) for item in items]
    tensors = [position for position, is_one in enumerate(is_a_tensor) if is_one]
    labels = list(range(rank))

    def follow(run: Sequence[Any], dim: int, target: int, step: int) -> None:
        for item in run:
            if isinstance(item, slice) and example_of(item.step) in (None, 1):
                labels[dim] = target
            dim += 0 if item is None else step
            target += step if item is None or isinstance(item, slice) else 0

    follow(items[tensors[-1] + 1 :][::-1] if tensors else items[::-1], -1, -1, -1)
    if tensors and all(is_a_tensor[tensors[0] : tensors[-1]]):
        follow(items[: tensors[0]], 0, -result_rank, 1)
    return tuple(labels)


_LABELLERS: dict[Reads, Callable[[Node, Shape, Shape], Labels | None]] = {
    Reads.ALL_CLASSES: _of_a_loss,
    Reads.RESHAPED: _of_a_reshape,
    Reads.PERMUTED: _of_a_permutation,
    Reads.SLICED: _of_a_selection,
    Reads.LOOKED_UP: _of_a_selection,
}


def _by_equation(node: Node, index: int, rank: int) -> Labels | None:
    op = op_of(node)
    equation = _EQUATIONS.get(op) or node.args[0]
    if not isinstance(equation, str) or (op in table.ATTENTIONS and rank < 3):
        return None
    if op is Op.SCALED_DOT_PRODUCT_ATTENTION and attention_arguments(node).get("enable_gqa"):
        return None
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:  # the result has the letters that occur once, in alphabetical order
        once = sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1)
        result = "..." + "".join(once)
    terms, operands = inputs.split(","), map(example_of, operands_of(node))
    # A matmul or a linear layer with a vector has fewer dims than its equation.
    if any(x.ndim < len(term.strip(".")) for term, x in zip(terms, operands, strict=False)):
        return None
    return labels_for(terms[index], rank, result)


def labels_for(term: str, rank: int, result: str) -> Labels | None:
    """From an operand's and the result's letters. Only a leading "..." is understood."""
    own, named = term.removeprefix("..."), result.removeprefix("...")
    if "." in own + named or len(set(own)) < len(own) or (own == term and rank != len(own)):
        return None
    if rank > len(own) and named == result:  # the leading dims are summed over
        return None
    leading = range(len(own) - rank - len(named), -len(named))
    return *leading, *(named.index(c) - len(named) if c in named else ord(c) for c in own)
