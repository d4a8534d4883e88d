"""Translates the graph's values into the expressions of a row program.

A value is *wide* if it has an element for each column of a row, and *per-row* if it has one number
for each row. Lifting starts at a result and works back through its operands. Whatever it cannot
translate stays in the graph, and becomes an `Operand` of the program.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.bounds import is_mask
from fusepass.graph.calls import parse
from fusepass.graph.origins import has_sharded_rows
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.rows import (
    agreement,
    calculus,
    composites,
    pairs,
    pointwise,
    precision,
    ranking,
    risks,
)
from fusepass.rows import expressions as ex
from fusepass.rows.calculus import Softmax, Traced, constant
from fusepass.rows.expressions import ONE, TRUE, Expr, Fn, call, equal, node
from fusepass.rows.frames import Frame, Lifted, RowLayout, source_dim, with_size_one
from fusepass.rows.precision import FLOATS
from fusepass.rows.program import Shape
from fusepass.rows.stand_ins import StandIns
from fusepass.rules.shared import formulas
from fusepass.rules.where.edges import edge_rule_for

Values = tuple[Value, ...]
Build = Callable[[RowLayout], Node]
_LIFTED_AS_WHAT_THEY_COMPUTE = (Op.SOFTMAX, Op.LOG_SOFTMAX, Op.LOGSUMEXP, Op.CAST, Op.RANKED)
ROW_REDUCTIONS: tuple[Op, ...] = (Op.SUM, Op.MEAN, Op.AMAX, Op.AMIN, Op.LOGSUMEXP, Op.GATHER)
ROW_REDUCTIONS += (Op.ARGMAX, Op.ARGMIN, Op.RANKED)
# What lies deeper than this is computed outside the program, and becomes one of its inputs.
_DEEPEST, _DEEPEST_PER_ROW = 48, 20


@dataclass(frozen=True)
class Operand:
    """An input of a program. `build` emits it in the form that the kernel takes."""

    shape: Shape
    traced: Traced
    values: Values  # what it is made from
    build: Build


class Misaligned(Exception):
    """Two operands come from their logits through different slices."""


def row_dim(value: Value) -> int | None:
    """The one dim that a reduction or a softmax runs along."""
    dims = value.params.get("dims") or ()
    return dims[0] if len(dims) == 1 else None


class Lifter:
    """With `guards`, what is discarded or absent sends no gradient back: a repair."""

    def __init__(self, stand_ins: StandIns, guards: bool, sees_through_slices: bool) -> None:
        self.context, self.stand_ins = stand_ins.context, stand_ins
        self.guards, self.sees_through_slices = guards, sees_through_slices
        self.operands: list[Operand] = []
        self.operand_values: set[Value] = set()  # what they are made from
        self.softmaxes: dict[Traced, Softmax] = {}
        self.softmax_values: dict[Expr, list[Value]] = {}  # by the maximum that shifts them
        self.inputs: set[tuple[Value, int]] = set()  # wide values that are computed outside
        # For each pick or loss by label, the label and the mask of the rows that count.
        self.labels: dict[Value, Expr] = {}
        self.counted: dict[Value, Expr] = {}
        self.with_flat_edges: dict[Expr, Value] = {}  # the results whose slope `edges` changes
        # A twin reads the bodies of composites too, and has torch's own slopes for them.
        self.is_for_a_twin = False
        self._known: dict[object, Lifted] = {}
        self._rows: dict[object, Lifted | None] = {}
        self._depth = 0
        self._need_guards: set[Expr] = set()  # per-row operands with a risk behind them

    def stand_in(self, value: Value, dim: int) -> Value | None:
        """What is lifted in the place of a wide value."""
        if is_formula(value):
            return self.stand_ins.formula(value)
        is_along_the_row = value.op in table.ROWWISE and row_dim(value) == dim
        return None if is_along_the_row else self.stand_ins.wide(value)

    def is_input(self, value: Value) -> bool:
        return any(each.shape is Shape.WIDE and value in each.values for each in self.operands)

    def _operand(self, key: object, shape: Shape, values: Values, build: Build) -> Traced:
        if (shape, key) not in self._known:
            fn = {Shape.ROW: Fn.ROW, Shape.LABEL: Fn.LABEL}.get(shape, Fn.LOAD)
            needs = any(value.differentiable for value in values)
            traced = Traced(node(fn, slot=len(self.operands)), fn is Fn.LOAD, is_input=needs)
            self.operands.append(Operand(shape, traced, values, build))
            self.operand_values.update(value.core for value in values)
            self._known[shape, key] = Lifted(traced)
        return self._known[shape, key].traced

    def per_row(
        self, values: Values, frame: Frame, build: Build, role: object, shape: Shape = Shape.ROW
    ) -> Traced:
        """`build` gives an element for each row of the frame. Other rows of the logits get 0."""
        dtype = torch.int64 if shape is Shape.LABEL else torch.float32

        def flat(rows: RowLayout) -> Node:
            return rows.scattered(rows.insert("to", build(rows), dtype), frame, 0)

        return self._operand((values, frame, role), shape, values, flat)

    def label(self, labels: Value, frame: Frame) -> Expr:
        def build(rows: RowLayout) -> Node:
            return rows.view.holder(labels)

        return self.per_row((labels,), frame, build, None, Shape.LABEL).expr

    def per_column(self, value: Value) -> Traced:
        def build(rows: RowLayout) -> Node:
            flat = rows.insert("flatten", rows.view.holder(value))
            return rows.insert("contiguous", rows.insert("float", flat))

        return self._operand(value, Shape.COLUMN, (value,), build)

    def _as_input(self, value: Value, dim: int, like: Value | None = None) -> Lifted:
        """A wide input, or one that is broadcast to the shape of `like`."""
        example, shape = value.example, (like or value).shape or ()
        if example is None or example.dtype == torch.float64:
            raise Refusal("it is computed in float64")
        if like is None and value in self.stand_ins.products:
            traced = self._operand(
                (value, dim), Shape.WIDE, (value,), lambda _: pairs.copy_along(value, dim)
            )
            return Lifted(traced, Frame.of(shape, dim))
        is_dense = example.ndim >= -dim and fakes.known(example.stride(dim) == 1)
        if not is_dense:
            raise Refusal("the elements of a row do not lie next to each other in memory")

        def build(_: RowLayout) -> Node:
            view = value.view
            found = view.clone_if_overwritten_later(view.holder(value))
            if example.dtype not in (*FLOATS, torch.bool):
                found = view.insert("float", found)
            if like is not None and like.node is not None:
                found = view.insert("expand", found, view.sizes(like.node))
            return found if dim == -1 else view.insert("movedim", found, dim, -1)

        traced = self._operand((value, dim, like and str(shape)), Shape.WIDE, (value,), build)
        return Lifted(traced, Frame.of(shape, dim))

    def wide(self, value: Value, dim: int) -> Lifted:
        """A value whose `dim` is the row."""
        if (value, dim) not in self._known:
            self._depth += 1
            try:
                found = self._wide(value, dim) if self._depth < _DEEPEST else None
            finally:
                self._depth -= 1
            if found is None:
                self.inputs.add((value, dim))
            else:
                found = replace(found, traced=calculus.along_the_row(found.traced))
            self._known[value, dim] = _like(value, found or self._as_input(value, dim))
        return self._known[value, dim]

    def _wide(self, value: Value, dim: int) -> Lifted | None:
        op, args = value.op, value.args
        if value.dtype == torch.float64:
            raise Refusal("it is computed in float64")
        if is_formula(value) and (found := composites.lifted(self, value, dim)):
            return found
        if other := self.stand_in(value, dim):
            return self.wide(other, dim)
        if op in (Op.SOFTMAX, Op.LOG_SOFTMAX) and row_dim(value) == dim:
            x = self.wide(args[0], dim)
            softmax = self.softmax(x, value)
            self.softmax_values.setdefault(softmax.exponential.args[0].args[1], []).append(value)
            return replace(x, traced=softmax.probabilities if op is Op.SOFTMAX else softmax.logs)
        if op in (Op.RESHAPE, Op.PERMUTE, Op.SLICE):
            return self._viewed(value, dim)
        if op is Op.OPAQUE and precision.is_one_hot(value) and dim == -1:
            return self._one_hot(value)
        if op in (Op.LOGSUMEXP, Op.SUM, Op.MEAN) and args[0].core.op is Op.STACK:
            return self._across_a_stack(value, dim)
        if op in table.POINTWISE or op is Op.EXPAND:
            return self._pointwise(value, dim)
        return None

    def softmax(self, x: Lifted, user: Value) -> Softmax:
        if formulas.keeps_masked_rows(user):
            raise Refusal("its own spelling treats a fully masked row otherwise than torch.softmax")
        if x.traced not in self.softmaxes:
            self.softmaxes[x.traced] = Softmax(x.traced.as_number(), self.guards)
        return self.softmaxes[x.traced]

    def _viewed(self, value: Value, dim: int) -> Lifted | None:
        inner = source_dim(value, dim)
        if inner is None:
            return None
        order = [d for d in value.params.get("order", ()) if d - len(value.shape or ()) != inner]
        is_a_step = value.op is Op.SLICE or order != sorted(order)
        if is_a_step and not self.sees_through_slices:
            return None
        # Moving the per-row tensors instead would gather them from all ranks.
        if is_a_step and value.node and has_sharded_rows(value.node, dim):
            return None
        x = self.wide(value.args[0], inner)
        assert x.frame is not None
        # The rows that a slice leaves out are never read. With no guards, a NaN in one must still
        # reach the gradient if it met a slope before the slice.
        if value.op is Op.SLICE and not self.guards and calculus.has_slopes(x.traced):
            return None
        return replace(x, frame=x.frame.after(value, inner)) if is_a_step else x

    def _one_hot(self, value: Value) -> Lifted | None:
        source = value.node.args[0] if value.node and value.node.args else None
        if not isinstance(source, Node) or value.node is None:
            return None
        frame = Frame.of(value.shape or (), -1)
        label = self.labels[value] = self.label(value.view.read(source, value.node), frame)
        return Lifted(constant(ex.as_number(node(Fn.IS_LABEL, label))), frame)

    def _across_a_stack(self, value: Value, dim: int) -> Lifted | None:
        stack = value.args[0].core
        if value.dims != stack.dims or value.params["keepdim"]:
            return None
        parts = [self.wide(part, dim) for part in stack.args]
        traced = [part.traced.as_number() for part in parts]
        if value.op is Op.LOGSUMEXP:
            result = reduce(lambda a, b: calculus.log_add_exp(a, b, self.guards), traced)
        else:
            result = reduce(Traced.__add__, traced)
            result = result / constant(len(parts)) if value.op is Op.MEAN else result
        return Lifted(result, _common(parts))

    def operands_of(
        self, values: list[Value], like: Value, dim: int
    ) -> tuple[list[Traced], Frame] | None:
        """A pointwise result's operands, each broadcast in its own way. None if none is wide."""
        shape = like.shape or ()
        lifted = {v: self.wide(v, dim) for v in values if not _is_number(v) and fits(v, shape)}
        inside = {v: self.row_inside(v, shape, dim) for v in values if v not in lifted}
        frame = _common([*lifted.values(), *filter(None, inside.values())])
        if self.stand_ins.matrices and len(shape) == 2:
            frame = frame or Frame.of(shape, dim)  # as for a mask that is made from two vectors
        elif not lifted:
            return None
        if frame is None:
            return None
        found = (lifted.get(v) or inside[v] or self.narrow(v, like, dim, frame) for v in values)
        return [each.traced for each in found], frame

    def narrow(self, value: Value, like: Value, dim: int, frame: Frame) -> Lifted:
        """An operand that is broadcast, and is computed outside the program."""
        if _is_number(value):
            return Lifted(constant(value.number or 0))
        if like.node is None:  # as for the a == b that the view sees inside a != b
            like = next(a.behind(Op.DETACH) for a in like.args if fits(a, like.shape or ()))
        shape = value.shape or ()
        is_shared = fakes.known(math.prod(shape) == 1)
        sets = pairs.operands_of_products(self.stand_ins.products)
        if self.guards and not is_shared and risks.has_a_pole_or_an_edge(value, sets):
            raise Refusal(
                "no mask in it could reach the singular operation behind a trained factor"
            )
        if len(shape) >= -dim and not fakes.known(shape[dim] == 1):
            is_deterministic = value.differentiable and torch.are_deterministic_algorithms_enabled()
            if fakes.known(math.prod(shape) == shape[dim]) and not is_deterministic:
                return Lifted(self.per_column(value))
            found = self._as_input(value, dim, like)
            _common([found, Lifted(found.traced, frame)])
            return found

        def build(rows: RowLayout) -> Node:
            source = rows.view.holder(value)
            if value.example is None:
                one = rows.insert("new_ones", rows.logits, [], dtype=torch.float32)
                source = rows.insert("mul", one, source)
            elif like.example is not None and value.example.device != like.example.device:
                source = rows.insert("to", source, like.example.device)
            source = rows.view.clone_if_overwritten_later(source)
            return rows.insert("expand", source, rows.shape(like, dim))

        traced = self.per_row((value,), frame, build, (str(like.shape), dim))
        if not is_shared and risks.has_a_risk(value, sets):
            self._need_guards.add(traced.expr)
        return Lifted(traced)

    def row_inside(self, value: Value, shape: tuple[fakes.Size, ...], dim: int) -> Lifted | None:
        """A per-row operand that comes from a reduction over rows of this shape."""
        own = [1] * (len(shape) - len(value.shape or ())) + list(value.shape or ())
        is_per_row = value.shape and fakes.same_sizes(own, with_size_one(shape, dim))
        return self._row(value, shape[dim], _DEEPEST_PER_ROW) if is_per_row else None

    def _row(self, value: Value, length: fakes.Size, depth: int) -> Lifted | None:
        key = value, str(length), depth
        if key not in self._rows:
            self._rows[key] = self._new_row(value, length, depth)
        return self._rows[key]

    def _new_row(self, value: Value, length: fakes.Size, depth: int) -> Lifted | None:
        if is_formula(value):
            return self._row(self.stand_ins.formula(value), length, depth)
        if value.op in ROW_REDUCTIONS:
            dim, shape = row_dim(value), value.args[0].shape or ()
            return self.reduced(value, dim) if dim and fakes.known(shape[dim] == length) else None
        if depth == 0 or (value.op not in table.POINTWISE and value.op is not Op.RESHAPE):
            return None
        if value.op is Op.RESHAPE:
            return self._row(value.args[0], length, depth - 1)
        same = [a for a in value.args if a.shape and fits(a, value.shape or ())]
        inside = {a: found for a in same if (found := self._row(a, length, depth - 1))}
        frame = _common(list(inside.values()))
        if frame is None or any(a not in inside and not _is_number(a) for a in value.args):
            return None
        operands = [
            inside[a].traced if a in inside else constant(a.number or 0) for a in value.args
        ]
        result = self._applied(value, operands) if precision.can_hold(value) else None
        return _like(value, Lifted(result, frame)) if result else None

    def reduced(self, value: Value, dim: int) -> Lifted | None:
        """A reduction's result for each row, whatever other dims it goes on to reduce."""
        source = value.args[0]
        if value.op is Op.GATHER:
            shape = with_size_one(source.shape or (), dim)
            if not fakes.same_sizes(value.shape or (), shape):
                return None
        elif value.op is Op.SUM and value.dtype not in (*FLOATS, torch.int64):
            return None  # it wraps around, or is a logical or
        x = self.wide(source, dim)
        assert x.frame is not None
        elements, guards = x.traced.as_number(), self.guards
        if ranking.is_ranked(value):
            ranked = ranking.lifted(value, elements, guards)
            return _like(value, Lifted(ranked, x.frame)) if ranked else None
        if value.op is Op.GATHER:
            self.labels[value] = self.label(value.params["index"], x.frame)
            result = calculus.pick(elements, self.labels[value], guards)
        elif value.op is Op.LOGSUMEXP:
            result = self.softmax(x, value).log_total
        elif value.op is Op.AMAX:
            result = calculus.largest(elements, guards)
        elif value.op is Op.AMIN:
            result = -calculus.largest(-elements, guards)
        else:
            result = calculus.total(elements)
            result = result / constant(ex.LENGTH) if value.op is Op.MEAN else result
        return _like(value, Lifted(result, x.frame))

    def _pointwise(self, value: Value, dim: int) -> Lifted | None:
        if not precision.can_hold(value):
            return None
        if value.op is Op.KL_DIV:
            return composites.kl_div(self, value, value, dim, vanishes=False)
        found = self.operands_of(list(value.args), value, dim)
        is_a_test = value.op in table.PREDICATES
        if is_a_test and agreement.compares_two_copies(value, self.operand_values):
            return None
        result = found and self._applied(value, found[0])
        return Lifted(result, found[1]) if found and result else None

    def _applied(self, value: Value, args: list[Traced]) -> Traced | None:
        precision.check_its_epsilon(value)
        args = [precision.as_read_by(value, *pair) for pair in zip(value.args, args, strict=True)]
        op, a, b = value.op, args[0], args[-1]
        if op is Op.CAST:
            return precision.as_cast_by(value, a)
        if op in precision.UNCHANGED:
            return a
        if op is Op.MUL:
            return self.masked(value, a * b, list(zip(value.args, args, strict=True)))
        if op in _ARITHMETIC:
            return _ARITHMETIC[op](*args)
        if op in _PREDICATES:
            return constant(_PREDICATES[op](*(arg.expr for arg in args)))
        if op in (Op.WHERE, Op.GATE):
            otherwise = b if op is Op.WHERE else b.detached()
            return calculus.select(a.expr, args[1], otherwise, self.guards)
        if op is Op.EXP:
            return self.exp(a)
        if op is Op.LOG:
            return calculus.log(a)
        if op is Op.LOGADDEXP and value.params["spelled"] == "logaddexp":
            return calculus.log_add_exp(a, b, self.guards)
        return self._by_autograd(value, args)

    def exp(self, x: Traced) -> Traced:
        for softmax in self.softmaxes.values():
            if x.expr is softmax.logs.expr and (x is softmax.logs or not x.is_differentiable):
                p = softmax.probabilities
                return p if x is softmax.logs else p.detached()
        result = call(Fn.EXP, x.expr)
        return calculus.pointwise(result, (x, result))

    def masked(self, value: Value, result: Traced, factors: list[tuple[Value, Traced]]) -> Traced:
        """A product, from which a bool or integer factor of 0 removes even a NaN."""
        if not self.guards or not self.context.tested.isdisjoint(value.holders):
            return result
        # Behind an unmaskable operation the gradient would stay NaN, unless whole rows are cleaned.
        only_rows = any(factor.hazards.passed_unmaskable_op for factor, _ in factors)
        masks = [x.expr for f, x in factors if is_mask(f) and not (x.is_wide and only_rows)]
        live = ex.every(map(ex.as_boolean, masks))
        if live is TRUE:
            return result
        if not self._need_guards.isdisjoint(ex.ordered([result.expr])):
            raise Refusal("a mask in it would hide a NaN that a factor outside it still sends back")
        masked = calculus.select(live, result, constant(0), True)
        if not precision.may_show_the_sign_of_zero(value):
            return masked
        signed = ex.where(live | ex.is_finite(result.expr), result.expr, 0)
        return calculus.pointwise(signed, (masked, ONE))

    def _by_autograd(self, value: Value, args: list[Traced]) -> Traced | None:
        found = parse(value.node) if value.node else None
        if value.node is None or found is None or found.op is not value.op:
            return None
        keeps_zeros = value.op in pointwise.KEEP_ZERO_TANGENTS and args[0].is_differentiable
        if keeps_zeros and not self.is_for_a_twin and risks.may_meet_a_pole(value):
            return None
        given = {n: x for n, x in zip(found.operands, args, strict=True) if isinstance(n, Node)}
        live = ex.every(~equal(args[0].expr, point) for point in self.edges(value))
        try:
            result = pointwise.applied(value.node, given, value.differentiable, self.guards, live)
        except pointwise.Unsupported:
            return None
        if live is not TRUE:
            self.with_flat_edges[result.expr] = value
        return result

    def edges(self, value: Value) -> tuple[float, ...]:
        """The points of its first operand at which an infinite slope counts as 0."""
        has_an_edge = value.differentiable and value.op.traits.steep_at and value.is_singular
        if not (self.guards and has_an_edge and self.context.allows(edge_rule_for(value))):
            return ()
        if value.op is Op.POW and not 0 < (value.args[1].number or 0) < 1:
            return ()
        return value.op.traits.steep_at


_ARITHMETIC: dict[Op, Callable[..., Traced]] = {
    Op.ADD: Traced.__add__,
    Op.SUB: Traced.__sub__,
    Op.NEG: Traced.__neg__,
    Op.DIV: Traced.__truediv__,
}
_PREDICATES: dict[Op, Callable[..., Expr]] = {
    Op.EQ: equal,
    Op.GT: Expr.__gt__,
    Op.GE: lambda a, b: call(Fn.LE, b, a),
    Op.NOT: Expr.__invert__,
    Op.AND: Expr.__and__,
    Op.OR: Expr.__or__,
}


def is_formula(value: Value) -> bool:
    """Whether it is a composite that does not compute a softmax, its like, or its own operand."""
    return "composite" in value.params and value.op not in _LIFTED_AS_WHAT_THEY_COMPUTE


def _like(value: Value, lifted: Lifted) -> Lifted:
    """With the value's stop-gradient, if it has one, and as 0 or 1 if it is a bool."""
    x = lifted.traced
    if value.dtype == torch.bool and x.expr.fn is not Fn.LOAD:
        return replace(lifted, traced=Traced(ex.as_boolean(x.expr), x.is_wide))
    is_cut = lifted.traced.is_differentiable and not value.differentiable
    return replace(lifted, traced=lifted.traced.detached()) if is_cut else lifted


def _common(parts: list[Lifted]) -> Frame | None:
    frames = {part.frame for part in parts if part.frame}
    if len(frames) > 1:
        raise Misaligned
    return next(iter(frames), None)


def _is_number(value: Value) -> bool:
    return value.op is Op.CONST


def fits(value: Value, shape: tuple[fakes.Size, ...]) -> bool:
    return fakes.same_sizes(value.shape or (), shape)
