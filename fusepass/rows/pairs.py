"""Finds the matrices of scores between two sets of vectors, which need never exist whole.

Such a matrix is the logits of a head whose weight is an activation. A reduction down its columns
is one along the rows of the transposed product, so each direction is a head of its own.
"""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch.fx import Node

from fusepass._torch import autograd, fakes, storages
from fusepass.graph import table
from fusepass.graph.calls import parse
from fusepass.graph.downstream import elements_read_by
from fusepass.graph.names import example_of, is_state, name_of, named_arguments, op_of, tensor_of
from fusepass.graph.origins import is_on_a_mesh
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.graph.view import View
from fusepass.graph.walking import walk
from fusepass.rows.layers import chunk_bytes, layer_of
from fusepass.rows.precision import FLOATS
from fusepass.rules.context import Context
from fusepass.rules.rows import HEAD, SHORTEST_ROW, has_kernels

_BY_PRODUCTS = (None, "use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist")


def score_matrices(context: Context) -> list[Node]:
    """The large ones that only pointwise maths and reductions read."""
    if not context.allows(HEAD) or context.options.chunk_mb == 0:
        return []
    found = []
    for node in filter(gives_scores, context.graph.nodes):
        scores, effects = example_of(node), context.view.effects
        sizes = list(map(fakes.size_hint, scores.shape))
        is_large = sizes[0] * sizes[1] * scores.itemsize > chunk_bytes(
            context.options, scores.device
        )
        is_plain = not effects.obstacle(node) and node not in effects.watched
        is_plain &= not is_on_a_mesh(node)
        is_plain &= not fakes.data_dependent_symbols(scores) and has_kernels(scores)
        # Autocast would narrow the product that stands in for a distance.
        autocasts = effects.mode[node].autocast or autograd.is_any_autocast_enabled()
        is_plain &= is_a_product(node) or not autocasts
        is_plain &= name_of(node) != "cosine_similarity" or _has_exact_products(scores)
        is_wide = min(sizes) >= SHORTEST_ROW
        is_a_pair = is_large and is_plain and is_wide and not _feeds_a_layer(node)
        if is_a_pair and fits_float32(sum(scores.shape)):
            found.append(node)
    return found


def _has_exact_products(like: torch.Tensor) -> bool:
    """Eager takes cosines by no product, so a lowered matmul precision must not reach them."""
    precision = autograd.matmul_settings(fakes.is_on_cpu(like)).fp32_precision
    return like.dtype != torch.float32 or precision in ("none", "ieee")


def fits_float32(length: fakes.Size) -> bool:
    """Whether it holds each position. A dynamic length is guarded, unless the data sets it."""
    fits = length <= 1 << 24
    return fakes.known(fits) if fakes.data_dependent_symbols(length) else bool(fits)


def is_a_product(node: Node) -> bool:
    return op_of(node) in (Op.MATMUL, Op.EINSUM, Op.LINEAR)


def gives_scores(node: Node) -> bool:
    scores = tensor_of(node)
    if scores is None or scores.ndim != 2 or scores.dtype not in FLOATS or "out" in node.kwargs:
        return False
    if op_of(node) in (Op.MATMUL, Op.EINSUM):
        layer = layer_of(node)
        return layer is not None and not _is_a_parameter(layer.weight)
    if name_of(node) == "cdist":
        given = named_arguments(node, "input other p compute_mode")
        is_euclidean = given.get("p", 2) == 2 and given.get("compute_mode") in _BY_PRODUCTS
        return is_euclidean and scores.dtype == torch.float32
    return name_of(node) == "cosine_similarity" and sets_of_a_cosine(node) is not None


def sets_of_a_cosine(node: Node) -> tuple[Node, Node] | None:
    """The rows' set and the columns', for cosine_similarity(a[:, None], b[None], dim=-1)."""
    given = named_arguments(node, "input other dim eps")
    sets = [given["input"], given["other"]]
    shapes = [(1, *example_of(each).shape)[-3:] for each in sets]
    if any(len(shape) != 3 for shape in shapes) or given.get("dim", 1) not in (2, -1):
        return None
    is_alike = example_of(sets[0]).dtype == example_of(sets[1]).dtype
    if not is_alike or not fakes.known(shapes[0][2] == shapes[1][2]):
        return None
    for rows, columns in ((0, 1), (1, 0)):
        if fakes.known(shapes[rows][1] == 1) and fakes.known(shapes[columns][0] == 1):
            return sets[rows], sets[columns]
    return None


def _is_a_parameter(node: Node) -> bool:
    while (call := parse(node)) and call.op in (Op.PERMUTE, Op.CAST):
        node = call.operands[0]
    return is_state(node)


def readers(node: Node) -> list[Node]:
    return [user for user in node.users if node in elements_read_by(user)]


def is_floating(node: Node) -> bool:
    """A tuple of results counts too."""
    return bool(getattr(tensor_of(node), "is_floating_point", lambda: True)())


def is_as_large(node: Node, scores: Node) -> bool:
    count = getattr(tensor_of(node), "numel", int)()
    return 4 * fakes.size_hint(count) >= fakes.size_hint(example_of(scores).numel())


def readers_of_whole(scores: Node) -> list[Node]:
    """The calls that read the matrix, or what is computed from it at about its size."""

    def wide_readers(node: Node) -> list[Node]:
        return [n for n in readers(node) if op_of(n) not in table.LAYERS and is_as_large(n, scores)]

    return [user for node in walk([scores], wide_readers, None) for user in readers(node)]


def _feeds_a_layer(scores: Node) -> bool:
    """As those of attention, and the activations of a hidden layer, do."""
    return any(op_of(node) in table.LAYERS for node in readers_of_whole(scores))


def returns_to_full_size(small: Node, scores: Node) -> bool:
    """Whether something as large as the matrix is computed from this node."""
    return any(is_as_large(node, scores) for node in walk(readers(small), readers, None))


def sets_of(view: View, product: Node) -> tuple[Node, Node]:
    """At the cursor: the vectors of the rows, and those of the columns, one in each row."""
    layer = layer_of(product)
    assert layer is not None
    rows, columns = (view.unchanged(n, product) for n in (layer.hidden, layer.weight))
    return rows, view.insert(torch.t, columns) if layer.is_transposed else columns


def copy_along(product: Value, dim: int) -> Node:
    """A copy for one head to take in, whose rows run along this dim of the product."""
    view, node = product.view, product.node
    assert node is not None
    cursor, view.cursor = view.cursor, node
    try:
        sets = sets_of(view, node)
        dtype = example_of(node).dtype
        rows, columns = (view.insert("to", each, dtype) for each in sets[:: 1 if dim == -1 else -1])
        return linear_of_cast(view, rows, columns)
    finally:
        view.cursor = cursor


def linear_of_cast(view: View, rows: Node, columns: Node) -> Node:
    """The sets have the product's dtype, which the caller's autocast need not be the one to set."""
    with storages.without_autocast():
        return view.insert(F.linear, rows, columns)


def operands_of_products(products: Collection[Value]) -> set[Value]:
    """The sets themselves, behind their views."""
    nodes = (x.node for x in products if x.node is not None)
    view = next((x.view for x in products), None)
    return {
        view[source].behind(*table.REARRANGEMENTS)
        for node in nodes
        for source in node.all_input_nodes
        if view is not None
    }
