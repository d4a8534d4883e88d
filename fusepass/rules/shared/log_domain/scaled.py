"""A number of any size, and its pointwise arithmetic."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum

import torch

from fusepass._torch import fakes
from fusepass.graph.maths import absolute, clamp, detach, eq, exp, log, ne, where
from fusepass.graph.names import tensor_of
from fusepass.graph.normal import positive_zero
from fusepass.graph.origins import Origin
from fusepass.graph.table import INF, Op
from fusepass.graph.values import Value, gate
from fusepass.graph.view import View
from fusepass.rules.shared.formulas import as_logits

Number = Value | float
_NARROW = 4  # rests with this spread are multiplied as they are
_FILL = 1e20  # Only a mask gives numbers as large as this.
WIDE = 24  # and beyond this one, the size of a rest counts towards a sum's shift


class Zero(Enum):
    """What a rest of 0 makes of an exponential that overflows beside it."""

    EXACT = 0  # it is 0, unless the exponent itself is huge
    WEIGHT = 1  # it is 0, as the weight needs no gradient
    UNSURE = 2  # the 0 may be an underflow, so a product or quotient keeps eager's NaN


@dataclass(frozen=True)
class Scaled:
    """rest * exp(exponent + shift) / divisor, where each part broadcasts to the whole.

    The exponent is the user's own, and is never rounded by a shift that we add to it later. The
    shift is a whole number with no gradient, so shifts add exactly. The rest holds the sign, and
    any 0, NaN or infinity that a weight or a sum gives, so those spread as they do in eager.
    """

    exponent: Number = 0.0
    shift: Number = 0.0
    rest: Number = 1.0
    spread: float = 0  # bounds the logarithm of the rest, in size
    zero: Zero = Zero.EXACT
    zero_has_slope: bool = False  # A weight of 0 may be trained, and a difference may cancel.
    # Only a quotient has one. Dividing last keeps a term's share of its sum at 1 or less.
    divisor: Number = 1.0

    @property
    def tensors(self) -> list[Value]:
        parts = self.exponent, self.shift, self.rest, self.divisor
        return [part for part in parts if isinstance(part, Value)]

    @property
    def is_bare(self) -> bool:
        """Whether it is exp(exponent) and no more."""
        return (self.shift, self.rest, self.divisor) == (0, 1, 1)

    def mapped(self, change: Callable[[Value], Value]) -> "Scaled":
        parts = {name: getattr(self, name) for name in ("exponent", "shift", "rest", "divisor")}
        changed = {name: change(x) for name, x in parts.items() if isinstance(x, Value)}
        return replace(self, **changed)  # type: ignore[arg-type]


def detached(x: Scaled) -> Scaled:
    return x.mapped(lambda part: detach(part) if part.differentiable else part)


def with_positive_zero(x: Scaled) -> Scaled:
    return replace(x, rest=positive_zero(x.rest)) if isinstance(x.rest, Value) else x


def log_of_largest(view: View) -> float:
    return math.log(torch.finfo(view.precision or torch.float32).max)


def largest_exact_shift(view: View) -> float:
    return 2 / torch.finfo(view.precision or torch.float32).eps


def as_tensor(view: View, number: Number) -> Value:
    if isinstance(number, Value):
        return number
    if tensor_of(view.cursor) is None:
        return view[view.insert("new_full", view.cursor.all_input_nodes[0], [], number)]
    return view[view.filled(view.cursor, [], number, view.precision)]


def widened(value: Value) -> Value:
    precision = value.view.precision
    is_wide = value.dtype is None or precision is None or value.dtype == precision
    return value if is_wide else value.apply("to", value, precision)


def full_size(part: Number, like: Value) -> Value:
    """With the shape of the expression, which a weight or a constant may have set."""
    part = as_tensor(like.view, part)
    if like.shape is None or part.shape is None:
        return like.apply("expand_as", part, like)
    if fakes.same_sizes(part.shape, like.shape):
        return part
    if all(isinstance(size, int) for size in like.shape):
        return like.apply("expand", part, list(like.shape))
    if like.node is not None and like.node >= like.view.cursor:  # It is not computed yet.
        return like.apply("expand", part, like.view.sizes(like.node))
    return like.apply("expand_as", part, like)


def plus(a: Number, b: Number) -> Number:
    return a if b == 0 else b if a == 0 else a + b


def minus(a: Number, b: Number) -> Number:
    return a if b == 0 else -b if a == 0 else a - b


def times(a: Number, b: Number) -> Number:
    return a if b == 1 else b if a == 1 else a * b


def over(a: Number, b: Number) -> Number:
    if isinstance(b, Value):
        return b.view.emit(Op.DIV, a, b, origin=Origin.DIVIDES_A_FACTOR)
    return a if b == 1 else a / b


def rounded(x: Value) -> Value:
    return x.apply("floor", x + 0.5)


def constant(number: float) -> Scaled:
    if number == 0:
        return Scaled(-INF)
    size = math.log(abs(number))
    shift = float(round(size)) if abs(size) > _NARROW else 0.0
    half = math.exp(-shift / 2)
    return Scaled(0.0, shift, number * half * half, abs(size - shift))


def normalised(x: Scaled, narrow: float = _NARROW, keeps_underflow: bool = False) -> Scaled:
    """With a rest that is near 1, unless it is 0, infinite or NaN."""
    if x.spread <= narrow:
        return x
    if not isinstance(x.rest, Value):
        size = float(round(math.log(abs(x.rest))))
        return replace(x, shift=plus(x.shift, size), rest=x.rest * math.exp(-size), spread=0.5)
    limit = math.floor(log_of_largest(x.rest.view)) - 1
    sizes = rounded(log(absolute(detach(x.rest))))
    is_usable = absolute(sizes) < INF
    if isinstance(x.shift, Value):  # A huge shift would absorb the size.
        is_usable = is_usable & (absolute(x.shift) < largest_exact_shift(x.rest.view) / 2)
    if keeps_underflow and (is_lost := may_have_underflowed(x)) is not None:
        is_usable = is_usable & ~is_lost
    sizes = where(is_usable, clamp(sizes, -limit, limit), 0.0)
    return replace(x, shift=plus(x.shift, sizes), rest=x.rest * exp(-sizes), spread=0.5)


def undivided(x: Scaled) -> Scaled:
    if x.divisor == 1:
        return x
    # The divisor takes the shift along, so that a huge one does not absorb its size.
    below = normalised(Scaled(shift=minus(0.0, x.shift), rest=x.divisor, spread=INF), 0)
    above = replace(x, shift=minus(0.0, below.shift), divisor=1.0)
    above = above if below.rest == 1 else normalised(above)
    return replace(above, rest=over(above.rest, below.rest), spread=above.spread + below.spread)


def zeros_of(*parts: Scaled) -> tuple[Zero, bool]:
    """A 0 is a weight's only if no other part can have made it, as 1 / inf does."""
    kinds = {x.zero for x in parts if isinstance(x.rest, Value) or x.zero is Zero.UNSURE}
    agreed = Zero.WEIGHT if kinds == {Zero.WEIGHT} else Zero.EXACT
    return Zero.UNSURE if Zero.UNSURE in kinds else agreed, any(x.zero_has_slope for x in parts)


def may_have_underflowed(x: Scaled) -> Value | None:
    """Where an unsure rest is 0, or is subnormal and so has few digits."""
    if x.zero is not Zero.UNSURE or not isinstance(x.rest, Value):
        return None
    return absolute(x.rest) < torch.finfo(x.rest.view.precision or torch.float32).tiny


def _unknown_where(exponent: Number, unsure: Scaled, other: Scaled, sign: int) -> Number:
    """NaN where an underflow meets a factor that overflows, or a divisor that underflows."""
    if (is_lost := may_have_underflowed(unsure)) is None:
        return exponent
    view = is_lost.view
    size, limit = magnitude(replace(other, spread=INF), view) * sign, log_of_largest(view)
    is_out = size > (limit if sign > 0 else 1.1 * limit)
    if (own := plus(unsure.exponent, unsure.shift)) != 0:
        is_out = is_out & (size + own > limit / 4)  # or what is lost stays negligible
    return plus(exponent, where(is_lost & is_out, math.nan, 0.0))


def _added_shifts(a: Number, b: Number) -> tuple[Number, Number]:
    """Their sum, and a factor for what that leaves out. The shift of a sum may be a mask's fill,
    which absorbs that of a weight.
    """
    total = plus(a, b)
    of_sums = sum(isinstance(x, Value) and x.bounds.high == INF for x in (a, b))
    if a == 0 or b == 0 or of_sums != 1 or not isinstance(total, Value):
        return total, 1.0
    of_b = total - a
    lost = (a - (total - of_b)) + (b - of_b)
    return total, exp(where(absolute(lost) < log_of_largest(total.view), lost, 0.0))


def product(a: Scaled, b: Scaled) -> Scaled:
    a, b = undivided(a), undivided(b)
    exponent = _unknown_where(plus(a.exponent, b.exponent), a, b, 1)
    exponent = _unknown_where(exponent, b, a, 1)
    if isinstance(a.rest, Value) and isinstance(b.rest, Value):
        a, b = (normalised(x, keeps_underflow=True) for x in (a, b))
    else:  # A constant near 1 does not take a tensor out of range.
        a, b = (x if isinstance(x.rest, Value) else normalised(x, 0.5) for x in (a, b))
    shift, factor = _added_shifts(a.shift, b.shift)
    rest = times(times(a.rest, b.rest), factor)
    return Scaled(exponent, shift, rest, a.spread + b.spread, *zeros_of(a, b))


def _overflows_by_a_subnormal(a: Scaled, b: Scaled, divisor: Value) -> Value:
    """Such a divisor has few digits, and a later ratio would bring that error back into range."""
    view, size = divisor.view, absolute(detach(divisor))
    is_subnormal = (size > 0) & (size < torch.finfo(view.precision or torch.float32).tiny)
    found = magnitude(replace(a, spread=INF), view) - scale_of(b, view) - log(size)
    return is_subnormal & (found > log_of_largest(view))


def quotient(a: Scaled, b: Scaled) -> Scaled:
    a, b = undivided(a), normalised(undivided(b), WIDE, keeps_underflow=True)
    exponent = _unknown_where(minus(a.exponent, b.exponent), a, b, -1)
    # Dividing by an infinite weight gives a 0, and that infinity may be an overflow.
    if b.zero is Zero.UNSURE and isinstance(b.rest, Value):
        exponent = _unknown_where(exponent, Scaled(rest=1 / detach(b.rest), zero=b.zero), a, 1)
        exponent = plus(exponent, where(_overflows_by_a_subnormal(a, b, b.rest), math.nan, 0.0))
    # A divisor makes a 0 by being infinite, and that 0 is no weight's.
    zero = zeros_of(a, replace(b, zero=Zero.EXACT) if b.zero is Zero.WEIGHT else b)[0]
    shift, factor = _added_shifts(a.shift, minus(0.0, b.shift))
    return Scaled(exponent, shift, a.rest, a.spread, zero, a.zero_has_slope, over(b.rest, factor))


def _unsigned_where_absent(x: Scaled) -> Scaled:
    """A negative factor of 0 gives -0, which has a root and a logarithm."""
    if not isinstance(x.exponent, Value) or (not isinstance(x.rest, Value) and x.rest > 0):
        return x
    rest = as_tensor(x.exponent.view, x.rest)
    return replace(x, rest=where(eq(x.exponent, -INF) & (rest < 0), -rest, rest))


def power(x: Scaled, exponent: float) -> Scaled:
    was_wide, x = x.spread > WIDE, normalised(undivided(x), _NARROW / abs(exponent))
    if was_wide and abs(exponent) > 2:  # One step does not bring a subnormal weight near 1.
        x = normalised(x, 0)
    rest = _unsigned_where_absent(x).rest if exponent % 1 else x.rest
    if isinstance(rest, Value):
        if exponent > 1 and not rest.view.any_order:  # Its slope of 0 at 0 may meet an overflow.
            rest = gate(ne(rest, 0), rest)
        rest = rest.apply("pow", rest, exponent)
    else:
        rest = rest**exponent if rest > 0 or exponent % 1 == 0 else math.nan
    zero = Zero.EXACT if exponent < 0 and x.zero is Zero.WEIGHT else x.zero
    parts = (part if part == 0 else times(part, exponent) for part in (x.exponent, x.shift))
    return Scaled(next(parts), next(parts), rest, x.spread * abs(exponent), zero, x.zero_has_slope)


def masked(x: Scaled, live: Value) -> Scaled:
    """0 where it is not live, even from a NaN, and with no gradient there."""
    x, origin = undivided(x), Origin.STANDS_FOR_DISCARD
    exponent = where(live, as_tensor(live.view, x.exponent), -INF, origin=origin)
    if isinstance(x.rest, Value):
        sign = where(x.rest < 0, -1.0, 1.0)
        x = replace(x, rest=where(live, x.rest, sign, origin=origin))
    return replace(x, exponent=exponent)


def selected(condition: Value, a: Scaled, b: Scaled) -> Scaled:
    a, b, origin = undivided(a), undivided(b), Origin.STANDS_FOR_DISCARD

    def part(first: Number, second: Number) -> Number:
        if first == second:
            return first
        sides = (as_tensor(condition.view, side) for side in (first, second))
        return where(condition, *sides, origin=origin)

    parts = part(a.exponent, b.exponent), part(a.shift, b.shift), part(a.rest, b.rest)
    return Scaled(*parts, max(a.spread, b.spread), *zeros_of(a, b))


def scale_of(x: Scaled, view: View) -> Value:
    """The logarithm of what its rest is multiplied by, with no gradient."""
    return detach(as_tensor(view, plus(x.exponent, x.shift)))


def scale_of_underflows(x: Scaled, view: View) -> Value:
    is_lost = may_have_underflowed(x)
    return as_tensor(view, -INF) if is_lost is None else where(is_lost, scale_of(x, view), -INF)


def magnitude(x: Scaled, view: View) -> Value:
    """About the logarithm of its size, with no gradient."""
    size = scale_of(x, view)
    if not isinstance(x.rest, Value):
        return size
    if x.spread > WIDE:
        limit = 0.9 * log_of_largest(view)
        size = size + clamp(log(absolute(detach(x.rest))), -limit, limit)
    return where(eq(x.rest, 0), -INF, size)


def _relative_exponent(x: Scaled, shift: Number, view: View) -> Value:
    """Such that a rest of 0 does not meet an overflow."""
    own = as_logits(x.exponent) if isinstance(x.exponent, Value) else x.exponent
    exponent = as_tensor(view, plus(own, minus(x.shift, shift)))
    if not isinstance(x.rest, Value):
        return exponent
    is_lost = eq(x.rest, 0) & (exponent > log_of_largest(view) - 1e-3)
    if x.zero is not Zero.WEIGHT:
        # A sum that is too small for an exact shift is 0 too, and must not pass for a true 0.
        is_lost = is_lost & (exponent < largest_exact_shift(view) / 2)
    return where(is_lost, -INF, exponent)


def relative(x: Scaled, shift: Number, view: View) -> Value:
    """x / exp(shift), for an x with no divisor that is not much larger than that."""
    exponent = _relative_exponent(x, shift, view)
    if not isinstance(x.rest, Value) or x.spread <= WIDE or x.rest.bounds.is_mask:
        return as_tensor(view, times(x.rest, exp(exponent)))
    size = absolute(x.rest)
    # A mask's fill may be both the exponent and the weight, and then the slope is inf * 0.
    exponent = gate(~((exponent < -_FILL) & (size > _FILL)), exponent)
    # Where the exponential only offsets an extreme weight, its gradient would square that weight.
    is_tiny = (size > 0) & (size < 1e-15) & (exponent > 20)
    is_offset = is_tiny | ((size > 1e15) & (exponent < -20))
    # No more is moved to the weight than the exponent has, or a small gradient would underflow.
    moved = where(is_offset, clamp(rounded(detach(exponent)), -60, 60), 0.0)
    return x.rest * exp(moved) * exp(exponent - moved)


def as_number(x: Scaled, view: View) -> Value:
    """An ordinary tensor, which overflows or underflows only if the number itself does."""
    exponent = _relative_exponent(x, 0.0, view)
    if (x.rest, x.divisor) == (1, 1):
        return exp(exponent)
    limit, size = math.floor(0.8 * log_of_largest(view)), detach(exponent)
    excess = clamp(size - clamp(size, -limit, limit), -limit, limit)
    if isinstance(
        x.divisor, Value
    ):  # A sum that was not shifted needs its terms as eager has them.
        excess = where((absolute(x.divisor) < math.exp(-limit)) & (excess < 0), 0.0, excess)
    return as_tensor(view, over(times(x.rest, exp(exponent - excess)), x.divisor)) * exp(excess)


def logarithm(x: Scaled, view: View) -> Value:
    may_be_far = x.spread > WIDE or x.zero is Zero.UNSURE  # An unsure divisor may be subnormal.
    x = undivided(x) if may_be_far else replace(x, rest=over(x.rest, x.divisor))
    if view.any_order and x.spread > WIDE:  # The second derivative squares the rest.
        x = normalised(x)
    size, rest = plus(x.exponent, x.shift), _unsigned_where_absent(x).rest
    return as_tensor(view, size if rest == 1 else plus(size, log(as_tensor(view, rest))))
