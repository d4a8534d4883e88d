"""Which elements of an operand are live, given which elements of the result are.

A mask is planned first, and emitted only if it ends up guarding something. It keeps size 1 along
each dim on which it does not depend, so those of a whole transformer are as small as its padding
mask. It may call an element live that is not, but never the other way round.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph import windows
from fusepass.graph.calls import call_of, reader_of
from fusepass.graph.dims import Labels, labels_of, operands_of, reads_of
from fusepass.graph.hoisting import Hoister
from fusepass.graph.names import example_of, named_arguments, tensor_of
from fusepass.graph.table import Op, Reads
from fusepass.graph.values import Value
from fusepass.graph.view import View

Outcome = tuple[Value, bool]  # a condition, and the one of its outcomes that selects
_SELECTIONS = (Reads.SLICED, Reads.LOOKED_UP)


@dataclass(eq=False)
class Live:
    """The plan for a mask that broadcasts to its node. None in place of one means all elements."""

    parts: tuple["Live", ...]
    build: Callable[..., Node]  # given the nodes of the parts
    varies: frozenset[int]  # the dims along which it may, counted from the end
    outcome: Outcome | None = None  # set if this is `parts[0] & outcome`, or the outcome alone

    @property
    def base(self) -> "Live | None":
        return self.parts[0] if self.parts else None


def long_dims(node: Node) -> frozenset[int]:
    shape = getattr(tensor_of(node), "shape", ())
    return frozenset(d for d in range(-len(shape), 0) if not fakes.known(shape[d] == 1))


class Liveness:
    """Masks are emitted at the view's cursor. With a hoister, the cursor may come long before the
    operations that a mask describes, and so masks are made only of data and of sizes.
    """

    def __init__(self, view: View, hoister: Hoister | None = None) -> None:
        self.view, self.insert, self.hoister = view, view.insert, hoister
        self._built: dict[Live, Node] = {}

    def can_read(self, *nodes: Any) -> bool:
        inputs = (node for node in nodes if isinstance(node, Node))
        return self.hoister is None or all(map(self.hoister.is_data, inputs))

    def read(self, node: Any, reader: Node) -> Any:
        """What `reader` sees of an argument, at the cursor."""
        if not isinstance(node, Node):
            return node
        return self.hoister.hoist(node) if self.hoister else self.view.unchanged(node, reader)

    def repeat_on(self, node: Node, operand: Node, stand_in: Node) -> Node:
        """The node's call on a mask, or on positions, in place of its operand."""
        reader = reader_of(node)
        others = {n: self.read(n, reader) for n in reader.all_input_nodes if n is not operand}
        return self.view.repeat(node, others | {operand: stand_in}, crosses_autocast=True)

    def emit(self, mask: Live) -> Node:
        pending, is_built = [mask], lambda each: self.view.is_available(self._built.get(each))
        while pending:
            if is_built(last := pending[-1]):
                pending.pop()
            elif missing := [part for part in last.parts if not is_built(part)]:
                pending += missing
            else:
                self._built[last] = last.build(*(self._built[part] for part in last.parts))
        return self._built[mask]

    def both(self, a: Live | None, b: Live | None) -> Live | None:
        if a is None or b is None:
            return a or b
        return Live((a, b), lambda *masks: self.insert(operator.and_, *masks), a.varies | b.varies)

    def either(self, masks: Sequence[Live | None]) -> Live | None:
        """Both outcomes of one condition cancel, which keeps chains of selects independent."""
        seen: dict[object, Live] = {}
        pending = list(masks)
        while pending:
            if (mask := pending.pop()) is None:
                return None
            if mask.outcome is None:
                seen[mask] = mask
                continue
            condition, selects = mask.outcome
            if seen.pop((mask.base, condition, not selects), None) is None:
                seen[mask.base, condition, selects] = mask
            else:
                pending.append(mask.base)
        parts = tuple(seen.values())
        if len(parts) < 2:
            return next(iter(parts), None)
        varies = frozenset().union(*(part.varies for part in parts))
        return Live(parts, lambda *nodes: reduce(partial(self.insert, operator.or_), nodes), varies)

    def on_operand(self, mask: Live | None, node: Node, index: int) -> Live | None:
        """The elements of an operand that the live elements of the node's result read."""
        reads, operand = reads_of(node), operands_of(node)[index]
        if reads is Reads.SAME_POSITION:
            return mask and self.folded(mask, operand)
        labels = labels_of(node, index)
        if reads in _SELECTIONS and self._follows_selection(mask, node, labels):
            return self._selected(mask, node, labels)
        if mask is None or reads is Reads.ALL:
            return None
        if self.hoister and (labels is None or fakes.data_dependent_symbols(example_of(node))):
            return None
        varies = frozenset(d for d, label in _by_dim(labels) if label in mask.varies)
        # The exact mask is the coarse one unless the mask varies along a dim that does not line up.
        may_differ = labels is None or not mask.varies <= set(labels)
        if reads in _EXACT and (may_differ or reads is Reads.PRESENT_ALONG_DIMS):
            if build := _EXACT[reads](self, node, index):
                moved = frozenset(d for d, label in _by_dim(labels) if label >= 0)
                return Live((mask,), build, (varies | moved) & long_dims(operand))
        coarse = Live((mask,), lambda m: self.coarse(m, node, labels), varies)
        return self.folded(coarse, operand) if reads is Reads.CONTRACTED else coarse

    def folded(self, mask: Live, operand: Node) -> Live:
        """An element is live if any of its broadcast copies is."""
        tensor = tensor_of(operand)
        if tensor is None:
            return mask

        def build(node: Node) -> Node:
            for dim in long_dims(node) - long_dims(operand):
                node = self.insert("any", node, dim, keepdim=True)
            for _ in range(example_of(node).ndim - tensor.ndim):
                node = self.insert("squeeze", node, 0)
            return node

        return Live((mask,), build, mask.varies & long_dims(operand))

    def aligned(self, mask: Node, have: Labels | None, want: Labels) -> Node:
        """From dims labelled `have`, which are a result's by default, to dims labelled `want`."""
        rank = example_of(mask).ndim
        labels = dict(_by_dim(have or tuple(range(-rank, 0))))
        kept = {labels[dim]: dim for dim in long_dims(mask) if labels[dim] in want}
        for dim in long_dims(mask) - set(kept.values()):
            mask = self.insert("any", mask, dim, keepdim=True)
        if rank <= len(want) and all(want[dim] == label for label, dim in kept.items()):
            return mask
        sizes = [self.view.size(mask, kept[label]) if label in kept else 1 for label in want]
        order = [kept[label] for label in want if label in kept]
        if order != sorted(order):
            dropped = [dim for dim in range(-rank, 0) if dim not in order]
            mask = self.insert("permute", mask, dropped + order)
        return self.insert("reshape", mask, sizes)

    def ranked(self, mask: Node, node: Node) -> Node:
        """With as many dims as the node."""
        if tensor_of(node) is None or tensor_of(mask) is None:
            return self.insert("expand_as", mask, node)
        for _ in range(example_of(node).ndim - example_of(mask).ndim):
            mask = self.insert("unsqueeze", mask, 0)
        return mask

    def coarse(self, mask: Node, node: Node, labels: Labels | None) -> Node:
        """All that lies along the dims which do not line up counts as read."""
        if labels is not None:
            return self.aligned(mask, None, labels)
        # The ranks are unknown, as in TorchScript, so this goes by the call's own `dims`.
        mask, params = self.ranked(mask, node), call_of(node).params
        for dim in sorted(params["dims"] or (), key=lambda d: (d < 0, abs(d))):
            if "keepdim" not in params:
                mask = self.insert("any", mask, dim, keepdim=True)
            elif not params["keepdim"]:
                mask = self.insert("unsqueeze", mask, dim)
        return mask

    def _follows_selection(self, mask: Live | None, node: Node, labels: Labels | None) -> bool:
        """A hoisted mask is kept small, so a selection within each row is mostly not followed."""
        if self.hoister is None:
            return True
        indices = [n for n in reader_of(node).all_input_nodes if n is not operands_of(node)[0]]
        # An index with no dims is read as a number, which a hoisted copy of it cannot give.
        is_static = all(getattr(tensor_of(n), "ndim", 1) > 0 for n in indices)
        is_static &= not fakes.data_dependent_symbols(example_of(node))
        if not labels or not is_static or not self.can_read(*indices):
            return False
        if any(label >= 0 for label in labels[:-1]):
            return True
        return reads_of(node) is Reads.SLICED and (mask is None or not mask.varies <= set(labels))

    def _selected(self, mask: Live | None, node: Node, labels: Labels | None) -> Live:
        operand, varies = operands_of(node)[0], mask.varies if mask else frozenset()
        # The answer is the same along these dims, unless gather's index says otherwise.
        uniform = {d: label for d, label in _by_dim(labels) if label < 0 and label not in varies}
        uniform = {} if call_of(node).op is Op.GATHER else uniform
        is_a_lookup, short = reads_of(node) is Reads.LOOKED_UP, set(uniform)
        if is_a_lookup and self.hoister and labels and labels[-1] >= 0:
            short.add(-1)  # whole rows will do, and the mask stays small

        def build(live: Node | None = None) -> Node:
            sizes = [1 if d in short else size for d, size in _by_dim(self.view.sizes(operand))]
            for label in set(uniform.values()) & long_dims(live) if live else ():
                live = self.insert("any", live, label, keepdim=True)
            blank = self.view.filled(operand, sizes, False, torch.bool)
            if is_a_lookup:
                return self._looked_up(live, node, blank, set(uniform.values()))
            part = self.repeat_on(node, operand, blank)
            self.insert("copy_" if live else "fill_", part, live or True)
            return blank

        return Live((mask,) if mask else (), build, long_dims(operand) - short)

    def _looked_up(self, live: Node | None, node: Node, blank: Node, uniform: set[int]) -> Node:
        """The same lookup in a tensor of positions says where each element came from."""
        view, insert, operand = self.view, self.insert, operands_of(node)[0]
        found = insert("flatten", blank)
        positions = insert(torch.arange, view.size(found, 0), device=example_of(blank).device)
        positions = insert("expand", insert("reshape_as", positions, blank), view.sizes(operand))
        sources = self.repeat_on(node, operand, positions)
        for dim in uniform:  # one element will do, if there is one
            first = (..., slice(1), *[slice(None)] * (-1 - dim))
            sources = insert(operator.getitem, sources, first)
        if live is None:
            found = insert("scatter", found, 0, insert("flatten", sources), True)
        else:
            hits = insert("flatten", insert("long", insert("expand_as", live, sources)))
            counts = insert(
                "scatter_add", insert("long", found), 0, insert("flatten", sources), hits
            )
            found = insert(operator.gt, counts, 0)
        return insert("reshape_as", found, blank)


def _by_dim(items: Sequence[Any] | None) -> list[tuple[int, Any]]:
    """Each item with its dim, counted from the end."""
    return list(enumerate(items or (), -len(items or ())))


# Each of the functions below plans the exact mask for one kind of `Reads`. It returns None if that
# needs what cannot be read at the cursor.
Build = Callable[[Node], Node]


def _reshaped(liveness: Liveness, node: Node, index: int) -> Build:
    insert, sizes, operand = liveness.insert, liveness.view.sizes, call_of(node).operands[0]

    def build(mask: Node) -> Node:
        if tensor_of(node) is None:
            return insert("reshape_as", insert("expand_as", mask, node), operand)
        mask = insert("reshape", insert("expand", mask, sizes(node)), sizes(operand))
        example = example_of(mask)
        for dim, stride in enumerate(example.stride()):
            if fakes.known(stride == 0) and fakes.known(example.size(dim) > 1):
                mask = insert("narrow", mask, dim, 0, 1)
        return mask

    return build


def _present(liveness: Liveness, node: Node, index: int) -> Build | None:
    """A logit of -inf has no part in the other results of its row."""
    insert, call = liveness.insert, call_of(node)

    def build(mask: Node) -> Node:
        present = insert(operator.ne, liveness.read(call.operands[0], node), -math.inf)
        rows = insert(operator.and_, liveness.coarse(mask, node, labels_of(node, 0)), present)
        return rows if call.op is Op.SOFTMAX else insert(operator.or_, rows, mask)

    return None if liveness.hoister else build


def _earlier(liveness: Liveness, node: Node, index: int) -> Build:
    insert, dims = liveness.insert, list(call_of(node).params["dims"] or ())

    def build(mask: Node) -> Node:
        later = insert("cumsum", insert("flip", liveness.ranked(mask, node), dims), dims[0])
        return insert(operator.gt, insert("flip", later, dims), 0)

    return build


def _flipped(liveness: Liveness, node: Node, index: int) -> Build:
    dims = list(call_of(node).params["dims"] or ())
    return lambda mask: liveness.insert("flip", liveness.ranked(mask, node), dims)


def _rolled(liveness: Liveness, node: Node, index: int) -> Build | None:
    insert, given = liveness.insert, named_arguments(node, "input shifts dims")
    shifts = given["shifts"] if isinstance(given["shifts"], (list, tuple)) else [given["shifts"]]

    def build(mask: Node) -> Node:
        known = (liveness.read(shift, node) for shift in shifts)
        back = [insert(operator.neg, n) if isinstance(n, Node) else -n for n in known]
        if given.get("dims") not in (None, [], ()):
            return insert("roll", liveness.ranked(mask, node), back, given["dims"])
        # With no dims, the flattened tensor is rolled.
        return insert("roll", insert("expand", mask, liveness.view.sizes(node)), back)

    return build if liveness.can_read(*shifts) else None


def _sorted(liveness: Liveness, node: Node, index: int) -> Build | None:
    insert, call = liveness.insert, call_of(node)

    def build(mask: Node) -> Node:
        order = insert(operator.getitem, reader_of(node), 1)
        full = insert("expand_as", mask, order)
        return insert("scatter", full, (call.params["dims"] or ())[0], order, full)

    return None if liveness.hoister else build


def _joined(liveness: Liveness, node: Node, index: int) -> Build:
    insert, call = liveness.insert, call_of(node)
    (dim,) = call.params["dims"] or ()

    def build(mask: Node) -> Node:
        if dim not in long_dims(mask):
            return liveness.coarse(mask, node, labels_of(node, index))
        if call.op is Op.STACK:
            return insert("select", mask, dim, index)
        sizes = [liveness.view.size(part, dim) for part in call.operands]
        return insert(operator.getitem, insert("split", mask, sizes, dim), index)

    return build


def _in_windows(liveness: Liveness, node: Node, index: int) -> Build | None:
    window, operand = windows.window_of(node), operands_of(node)[0]
    if window is None:
        return None
    spatial = range(-len(window.size), 0)
    labels = (*(labels_of(node, 0) or ())[: spatial[0]], *spatial)

    def build(mask: Node) -> Node:
        mask = liveness.ranked(liveness.aligned(mask, None, labels), node)
        return windows.covered(liveness.view, mask, window, node, operand)

    return build


_EXACT: dict[Reads, Callable[[Liveness, Node, int], Build | None]] = {
    Reads.RESHAPED: _reshaped,
    Reads.PRESENT_ALONG_DIMS: _present,
    Reads.EARLIER_ALONG_DIMS: _earlier,
    Reads.FLIPPED: _flipped,
    Reads.ROLLED: _rolled,
    Reads.SORTED: _sorted,
    Reads.JOINED: _joined,
    Reads.WINDOW: _in_windows,
}
