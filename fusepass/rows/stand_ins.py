"""Other spellings of a value, in the operations that a row program knows.

A stand-in is emitted beside its value while programs are planned. What no program comes to read is
removed as unused.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.calls import is_number, parsed_op
from fusepass.graph.maths import amax, clamp, detach, eq, exp, sqrt, where
from fusepass.graph.names import example_of, name_of, named_arguments, tensor_of
from fusepass.graph.origins import Origin
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.graph.view import View
from fusepass.rows import pairs, ranking
from fusepass.rows.picking import NotPointwise, Picker
from fusepass.rules.context import Context

Emit = Callable[[], Value]


class StandIns:
    """`matrices` are the score matrices that are to be kept from existing."""

    def __init__(self, context: Context, matrices: list[Node]) -> None:
        self.context, self.view, self.matrices = context, context.view, matrices
        # Each product that a head may take in, with the matrix of which it is a copy or a part.
        self.products = {self.view[n]: n for n in matrices if pairs.is_a_product(n)}
        self.picked_from: set[Node] = set()  # the matrices of which a part is computed again
        self._known: dict[Value, Value | None] = {}
        self._normalisers: dict[Value, Value] = {}  # of each softmax that has a stand-in

    def formula(self, composite: Value) -> Value:
        assert composite.node is not None
        found = self._emitted(
            composite, composite.node, partial(self.view.expansion, composite.node)
        )
        assert found is not None
        return found

    def wide(self, value: Value) -> Value | None:
        """For a matrix that must not be made whole."""
        if not self.matrices or len(value.shape or ()) != 2:
            return None
        if value.op in table.COMPARISONS:
            return self._comparison(value)
        node = value.producer
        if node is None or node in self.view.effects.writers:
            return None
        if value.op in (Op.SOFTMAX, Op.LOG_SOFTMAX):
            is_builtin = "composite" not in value.params and len(value.dims) == 1
            return self._emitted(value, node, partial(self._softmax, value)) if is_builtin else None
        if value.op is Op.SLICE or name_of(node) in ("repeat", "tile"):
            return self._picked(value, node)
        spell = _SPELLINGS.get(name_of(node) or "") if value.op is Op.OPAQUE else None
        if spell is None or (spell in (_distances, _cosines) and node not in self.matrices):
            return None
        found = self._emitted(value, node, partial(spell, self.view, node))
        if found and node in self.matrices:
            cone = found.cone(lambda _: True)
            self.products |= {x: node for x in cone if x.node and pairs.is_a_product(x.node)}
        return found

    def outside(self, node: Node, lengths: set[str]) -> Value | None:
        """For a node that stays in the graph, such as a pick that no program gives as written."""
        value = self.view[node]
        is_picked_again = value.op in (Op.SLICE, Op.INDEX) and parsed_op(node) is value.op
        is_first = value.producer is node
        if tensor_of(node) is None or not (is_first or (value.producer and is_picked_again)):
            return None
        if top := is_first and ranking.top_of(self.view, node, lengths):
            return self._emitted(value, node, top)
        is_a_trace = name_of(node) == "trace"
        if not is_a_trace and (not value.args or len(value.args[0].shape or ()) != 2):
            return None
        scores = next((n for n in self.matrices if node in pairs.readers_of_whole(n)), None)
        if scores is None:
            return None
        if is_a_trace:
            return self._emitted(value, node, partial(_trace, self.view, node))
        if value.op is Op.LOSS and value.params["loss"] in table.POINTWISE - {Op.KL_DIV}:
            return self._emitted(value, node, partial(_reduced_loss, value))
        if value.op not in (Op.SLICE, Op.INDEX) or len(value.shape or ()) != 1:
            return None
        effects, returned = self.view.effects, self.view.graph.output_node().all_input_nodes
        is_returned = effects.storage(node) in map(effects.storage, returned)
        if effects.is_ever_written(node) or (value.op is Op.SLICE and is_returned):
            return None  # A diagonal is a view of its matrix, and a stand-in is not.
        if not is_first:
            return value  # The earlier pick gets the stand-in.
        # A pick inside the program rounds as the rest of its row does, so that comes first.
        by_label = _is_main_diagonal(value, node)
        is_in_a_row = by_label or ranking.picks_by_label(value)
        if pairs.returns_to_full_size(node, scores) or not is_in_a_row:
            if found := self._picked(value, node):
                return found
        return self._emitted(value, node, partial(_diagonal, value)) if by_label else None

    def unstored_masks(self) -> dict[Node, Node]:
        """Inductor would store a mask that is scattered into, and need not store its stand-in."""
        view, found = self.view, dict[Node, Node]()
        for node in [node for node in view.graph.nodes if name_of(node) == "scatter"]:
            if not view[node].is_altered and (other := self.wide(view[node])):
                view.cursor = node
                found[node] = view.holder(other)
        return found

    def split_softmaxes(self, live: set[Node]) -> set[Node]:
        """Those whose sums are taken apart from their elements."""
        used = (x for x, total in self._normalisers.items() if not live.isdisjoint(total.holders))
        return {node for softmax in used for node in softmax.holders}

    def _emitted(self, value: Value, node: Node, emit: Emit) -> Value | None:
        view = self.view
        if value not in self._known:
            cursor, precision = view.cursor, view.precision
            with view.transaction() as changes:
                view.move_to(node)
                view.precision = torch.float32
                try:
                    self._known[value], changes.is_committed = emit(), True
                except NotPointwise:
                    self._known[value] = None
                finally:
                    view.cursor, view.precision = cursor, precision
            if changes.is_committed:
                self.context.adopt(changes.inserted, node)
        return self._known[value]

    def _softmax(self, value: Value) -> Value:
        """For a program that runs the other way, to which its two statistics are operands."""
        x, dims = value.args[0], list(value.dims)
        shifted = x - amax(detach(x), dims, keepdim=True)
        normaliser = self._normalisers[value] = Op.LOGSUMEXP(shifted, dims, keepdim=True)
        logs = shifted - normaliser
        return logs if value.op is Op.LOG_SOFTMAX else exp(logs)

    def _comparison(self, value: Value) -> Value | None:
        """Of a label for each row with one for each column."""
        sides = [
            x for x in value.args if x.shape is not None and x.holders and x.op is not Op.CONST
        ]
        if len(sides) != 2 or any(
            fakes.same_sizes(x.shape or (), value.shape or ()) for x in sides
        ):
            return None
        has_integers = not any(x.dtype and x.dtype.is_floating_point for x in sides)
        if not has_integers and value.node is not None:
            return None
        # The view reads a != b as the negation of an a == b that has no node.
        place = value.node or max(min(x.holders) for x in sides).next
        while place.op == "placeholder":
            place = place.next
        operands = partial(_ranks, *sides) if has_integers else lambda: sides
        found = self._emitted(value, place, lambda: value.op(*operands()))
        return None if found is value else found

    def _picked(self, value: Value, node: Node) -> Value | None:
        def emit() -> Value:
            picker = Picker(self.view, self._behind, self.products)
            found = picker.part(value, node)
            if picker.matrices and self.context.options.strict:
                raise NotPointwise  # Eager's gradients get the NaN of a vector that is left out.
            self.products |= picker.new_products
            self.picked_from |= picker.matrices
            return found

        return self._emitted(value, node, emit) if value.args else None

    def _behind(self, value: Value) -> Value | None:
        if value.op in table.ROWWISE:
            return None
        is_a_formula = "composite" in value.params and value.op is not Op.CAST
        return self.formula(value) if is_a_formula else self.wide(value)


def _ranks(a: Value, b: Value) -> list[Value]:
    """Small numbers that compare as these integers do, which float32 may not hold."""
    view = a.view
    sides = [view.insert("contiguous", view.insert("long", view.holder(x))) for x in (a, b)]
    both = view.insert(torch.cat, [view.insert("flatten", side) for side in sides])
    order = view.insert(operator.getitem, view.insert("sort", both), 0)
    return [view[view.insert("float", view.insert(torch.searchsorted, order, x))] for x in sides]


def _positions(view: View, like: Node, dim: int) -> Value:
    """Those along a dim of a matrix, as floats that broadcast to it."""
    found = view.insert(torch.arange, view.size(like, dim), device=example_of(like).device)
    return view[view.insert("unsqueeze", view.insert("float", found), 1 - dim)]


def _check_indexable(node: Node) -> None:
    if not all(map(pairs.fits_float32, example_of(node).shape)):
        raise NotPointwise


def _eye(view: View, node: Node) -> Value:
    _check_indexable(node)
    if node.kwargs.get("requires_grad"):
        raise NotPointwise
    found, dtype = eq(_positions(view, node, 0), _positions(view, node, 1)), example_of(node).dtype
    return found if dtype == torch.bool else found.apply("float", found)


def _kept(keeps: Value, x: Value, fill: Any) -> Value:
    if x.dtype == torch.bool:
        return ~keeps | x if fill else keeps & x
    return where(keeps, x, fill, origin=Origin.STANDS_FOR_DISCARD)


def _triangle(view: View, node: Node) -> Value:
    _check_indexable(node)
    given = named_arguments(node, "input diagonal")
    offset = given.get("diagonal", 0)
    if not is_number(offset):
        raise NotPointwise
    edge, columns = _positions(view, node, 0) + offset, _positions(view, node, 1)
    keeps = columns >= edge if name_of(node) == "triu" else columns <= edge
    return _kept(keeps, view.read(given["input"], node), 0)


def _scattered(view: View, node: Node) -> Value:
    """A number that is written at one label in each row."""
    _check_indexable(node)
    given = named_arguments(node, "input dim index value")
    if len(given) != 4 or not is_number(given.get("value")) or given["dim"] not in (1, -1):
        raise NotPointwise
    if not example_of(node).is_floating_point() and given["value"] not in (0, 1):
        raise NotPointwise  # The tensor would hold another number.
    labels = view.read(given["index"], node)
    if not fakes.same_sizes(labels.shape or (), (example_of(node).size(0), 1)):
        raise NotPointwise
    # The lookup refuses a label that is out of range, as the scatter would.
    columns = _positions(view, node, 1)
    own = columns.apply("gather", columns.apply("t", columns), 0, labels)
    return _kept(~eq(columns, own), view.read(given["input"], node), given["value"])


def _distances(view: View, node: Node) -> Value:
    """As eager takes them, by one product. The slope at a distance of 0 is 0 there too."""
    given = named_arguments(node, "input other")
    a, b = (view.clone_if_overwritten_later(given[name]) for name in ("input", "other"))
    norms = [view.insert("sum", view.insert(operator.mul, x, x), 1, keepdim=True) for x in (a, b)]
    ones = [view.insert(torch.ones_like, norm) for norm in norms]
    rows = view.insert(torch.cat, [view.insert(operator.mul, a, -2), norms[0], ones[0]], 1)
    columns = view.insert(torch.cat, [b, ones[1], norms[1]], 1)
    squares = view[view.insert(F.linear, rows, columns)]
    is_zero = squares <= 0
    return where(is_zero, 0.0, sqrt(where(is_zero, 1.0, squares)))


def _cosines(view: View, node: Node) -> Value:
    sets, epsilon = (
        pairs.sets_of_a_cosine(node),
        named_arguments(node, "a b dim eps").get("eps", 1e-8),
    )
    if sets is None or not is_number(epsilon):
        raise NotPointwise

    def unit(vectors: Node) -> Node:
        flat = view[view.insert("flatten", view.clone_if_overwritten_later(vectors), 0, -2)]
        norm = flat.apply("norm", flat * 1.0, dim=1, keepdim=True)
        # Eager raises a small norm to the epsilon without telling autograd.
        norm = norm + detach(where(norm < epsilon, clamp(norm, epsilon) - norm, 0.0))
        return view.cast_like(view.holder(flat / norm), node)

    return view[view.insert(F.linear, *map(unit, sets))]


_SPELLINGS = {"eye": _eye, "triu": _triangle, "tril": _triangle, "scatter": _scattered}
_SPELLINGS |= {"cdist": _distances, "cosine_similarity": _cosines}


def _reduced_loss(loss: Value) -> Value:
    view, options = loss.view, loss.params["options"]
    if loss.params["reduction"] not in ("sum", "mean"):
        raise NotPointwise
    given = {k: view.holder(x) if isinstance(x, Value) else x for k, x in options.items()}
    function, operands = getattr(F, str(loss.params["loss"])), map(view.holder, loss.args[:2])
    each = view.insert(function, *operands, reduction="none", **given)
    return view[view.insert(loss.params["reduction"], each)]


def _trace(view: View, node: Node) -> Value:
    diagonal = view.insert("diagonal", node.all_input_nodes[0])
    return view[view.insert("sum", diagonal, dtype=example_of(node).dtype)]


def _is_main_diagonal(value: Value, node: Node) -> bool:
    offset = named_arguments(node, "input offset").get("offset", node.kwargs.get("diagonal", 0))
    rows, columns = value.args[0].shape or ()
    return name_of(node) in ("diag", "diagonal") and offset == 0 and fakes.known(rows == columns)


def _diagonal(value: Value) -> Value:
    """A pick from each row, or from each column if a softmax runs down those."""
    view, matrix = value.view, value.args[0]
    behind = matrix.cone(lambda each: each.op in table.POINTWISE)
    dim = next((x.dims[0] for x in behind if x.op in (Op.SOFTMAX, Op.LOG_SOFTMAX)), -1)
    source = view.holder(matrix)
    own = view.insert(torch.arange, view.size(source, 0), device=example_of(source).device)
    picked = view.insert("gather", source, dim, view.insert("unsqueeze", own, dim))
    return view[view.insert("squeeze", picked, dim)]
