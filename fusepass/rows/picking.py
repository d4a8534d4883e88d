"""Computes part of a matrix of scores or masks, such as its diagonal, from the vectors alone."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.calls import parse
from fusepass.graph.maths import detach
from fusepass.graph.names import example_of, name_of
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.graph.view import View
from fusepass.rows import pairs

Indices = tuple[Node, Node]  # of rows and of columns, which broadcast to the part
# The view gives these one canonical form, which need not be that of the user's call.
_CANONICAL = {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.EQ, Op.GT, Op.GE, Op.NOT, Op.AND, Op.OR}
_CANONICAL |= {Op.WHERE, Op.DETACH}


class NotPointwise(Exception):
    """An element depends on more than its own row's and column's vectors, or we cannot say."""


class Picker:
    """`behind` gives the stand-in of a value, if it has one."""

    def __init__(
        self, view: View, behind: Callable[[Value], Value | None], products: dict[Value, Node]
    ) -> None:
        self.view, self.behind, self.products = view, behind, products
        self.new_products: dict[Value, Node] = {}
        self.matrices: set[Node] = set()
        self._rows: Node | None = None  # the index for the rows of the part
        self._known: dict[tuple[Value, Indices], Value] = {}

    def part(self, selection: Value, node: Node) -> Value:
        """The same selection from tensors of positions says which elements are wanted."""
        view, matrix, call = self.view, selection.args[0], parse(node)
        if call is None or len(matrix.shape or ()) != 2:
            raise NotPointwise
        source, rank = call.operands[0], len(selection.shape or ())
        if rank == 2 and name_of(node) == "getitem" and not _keeps_both_dims(node):
            raise NotPointwise
        self._check(matrix, set())
        indices = []
        for dim in (0, 1):
            own = view.insert(
                torch.arange, view.size(source, dim), device=example_of(source).device
            )
            grid = view.insert("expand", view.insert("unsqueeze", own, 1 - dim), view.sizes(source))
            found = view.repeat(node, {source: grid})
            indices.append(view.insert("narrow", found, 1 - dim, 0, 1) if rank == 2 else found)
        self._rows = indices[0]
        found_part = self._at(matrix, (indices[0], indices[1]))
        if not fakes.same_sizes(found_part.shape or (), selection.shape or ()):
            found_part = view[view.insert("expand", view.holder(found_part), view.sizes(node))]
        return found_part

    def _check(self, value: Value, seen: set[Value]) -> None:
        """This emits every stand-in first, since those outlast an edit that is undone."""
        if value in seen or value in self.products or not _varies_both_ways(value):
            return
        seen.add(value)
        if other := self.behind(value):
            return self._check(other, seen)
        if value.op not in (*table.POINTWISE, Op.PERMUTE, Op.EXPAND) or len(seen) > 64:
            raise NotPointwise
        for operand in value.args:
            self._check(operand, seen)

    def _at(self, value: Value, indices: Indices) -> Value:
        if (value, indices) not in self._known:
            found = self._computed(value, indices)
            if value.dtype and found.dtype != value.dtype:  # A stand-in may be in float32.
                found = found.apply("to", found, value.dtype)
            is_cut = found.differentiable and not value.differentiable
            self._known[value, indices] = detach(found) if is_cut else found
        return self._known[value, indices]

    def _computed(self, value: Value, indices: Indices) -> Value:
        view = self.view
        if value in self.products:
            return self._product(value, indices)
        if not _varies_both_ways(value):
            return self._of_a_vector(value, indices)
        if other := self.behind(value):
            return self._at(other, indices)
        if value.op is Op.PERMUTE:
            return self._at(value.args[0], indices[::-1] if value.params["order"][0] else indices)
        operands = [self._at(operand, indices) for operand in value.args]
        if value.op is Op.EXPAND:
            return operands[0]
        if value.op is Op.CAST:
            return view[view.insert("to", view.holder(operands[0]), value.dtype)]
        if value.op in _CANONICAL:
            return value.apply(value.op, *operands)
        call = parse(value.node) if value.node else None
        if value.node is None or call is None or call.op is not value.op:
            raise NotPointwise
        pairs_of = zip(call.operands, operands, strict=True)
        given: dict[Node, Any] = {n: view.holder(x) for n, x in pairs_of if isinstance(n, Node)}
        return view[view.repeat(value.node, given, crosses_autocast=True)]

    def _of_a_vector(self, value: Value, indices: Indices) -> Value:
        view, shape = self.view, value.shape
        if not shape:
            return value
        flat = view.insert("flatten", view.clone_if_overwritten_later(view.holder(value)))
        if value.op is Op.CONST or all(fakes.known(size == 1) for size in shape):
            return view[view.insert(operator.getitem, flat, slice(1))]
        is_for_rows = fakes.known(shape[-1] == 1)
        return view[self._indexed(flat, indices[0 if is_for_rows else 1])]

    def _indexed(self, source: Node, index: Node) -> Node:
        """An index may repeat, and its backward would add up a half's gradient in that half."""
        insert, example = self.view.insert, example_of(source)
        if example.dtype not in table.HALVES or not example.requires_grad:
            return insert(operator.getitem, source, index)
        return insert("to", insert(operator.getitem, insert("float", source), index), example.dtype)

    def _product(self, value: Value, indices: Indices) -> Value:
        view, node = self.view, value.node
        assert node is not None
        self.matrices.add(self.products[value])
        rows, columns = (
            self._indexed(view.insert("to", x, value.dtype), view.insert("flatten", i))
            for x, i in zip(pairs.sets_of(view, node), indices, strict=True)
        )
        if example_of(indices[0]).ndim == 1:
            terms = view.insert(operator.mul, *(view.insert("float", x) for x in (rows, columns)))
            return view[view.insert("to", view.insert("sum", terms, 1), value.dtype)]
        if view.effects.mode[node].autocast != view.effects.mode[view.cursor].autocast:
            raise NotPointwise
        # Under a transpose, the part's own rows are the product's columns.
        is_transposed = indices[0] is not self._rows
        sets = (columns, rows) if is_transposed else (rows, columns)
        found = view[pairs.linear_of_cast(view, *sets)]
        self.new_products[found] = self.products[value]
        return found


def _varies_both_ways(value: Value) -> bool:
    shape = value.shape or ()
    is_a_matrix = len(shape) == 2 and not any(fakes.known(size == 1) for size in shape)
    return is_a_matrix and value.op is not Op.CONST


def _keeps_both_dims(index: Node) -> bool:
    items = index.args[1] if isinstance(index.args[1], tuple) else (index.args[1],)
    return all(isinstance(item, slice) or item is Ellipsis for item in items)
