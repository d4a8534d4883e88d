"""The windows of convolutions and pooling, and which input elements they cover."""

import operator
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch.fx import Node

from fusepass.graph.calls import spatial_rank
from fusepass.graph.editor import Editor
from fusepass.graph.names import example_of, name_of, named_arguments

_PARAMETERS = {
    "con": "input weight bias stride padding dilation",
    "max": "input kernel_size stride padding dilation",
    "avg": "input kernel_size stride padding",
}


class Window(NamedTuple):
    size: list[int]
    stride: list[int]
    padding: list[int]  # before the first element
    dilation: list[int]


def window_of(node: Node) -> Window | None:
    """None if any part of it is known only at run time."""
    name = name_of(node) or ""
    given, rank = named_arguments(node, _PARAMETERS[name[:3]]), spatial_rank(name)

    def for_each_dim(number: Any) -> list[Any]:
        numbers = list(number) if isinstance(number, (list, tuple)) else [number]
        return numbers * rank if len(numbers) == 1 else numbers

    is_pooling = "kernel_size" in given
    kernel = given["kernel_size"] if is_pooling else example_of(given["weight"]).shape[2:]
    size = for_each_dim(kernel)
    stride = for_each_dim(given.get("stride") or (size if is_pooling else 1))
    dilation, padding = for_each_dim(given.get("dilation", 1)), given.get("padding", 0)
    if not all(isinstance(n, int) for n in (*size, *stride, *dilation)):
        return None
    if padding == "same":
        padding = [d * (k - 1) // 2 for d, k in zip(dilation, size, strict=True)]
    padding = for_each_dim(0 if padding == "valid" else padding)
    is_static = all(isinstance(n, int) for n in padding)
    return Window(size, stride, padding, dilation) if is_static else None


def covered(editor: Editor, mask: Node, window: Window, node: Node, operand: Node) -> Node:
    """The operand's elements that lie in the window of a live result. A transposed convolution with
    a kernel of ones counts such windows.
    """
    insert, rank = editor.insert, len(window.size)
    leading, lengths = editor.sizes(mask)[:-rank], editor.sizes(node)[-rank:]
    full = insert("expand", insert("float", mask), leading + lengths)
    planes = insert("reshape", full, [-1, 1, *lengths])
    ones = insert("new_ones", planes, [1, 1, *window.size])
    transposed = getattr(F, f"conv_transpose{rank}d")
    counts = insert(transposed, planes, ones, stride=window.stride, dilation=window.dilation)
    # Up to a stride of elements at the end of each dim lie in no window at all.
    counts = insert(F.pad, counts, [n for stride in reversed(window.stride) for n in (0, stride)])
    sizes = editor.sizes(operand)[-rank:]
    for dim in range(-rank, 0):
        counts = insert("narrow", counts, dim, window.padding[dim], sizes[dim])
    return insert("reshape", insert(operator.gt, counts, 0.5), leading + sizes)
