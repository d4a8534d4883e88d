"""Functions that leave the format long before their logarithm does.

Each rule keeps the user's own formula where its intermediates are of ordinary size, and takes the
logarithms from here elsewhere.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch

from fusepass.graph.maths import absolute, detach, eq, exp, log, log1p, logsigmoid, sqrt, where
from fusepass.graph.names import first_argument, name_of
from fusepass.graph.normal import affine, is_constant, is_square_root, product, terms
from fusepass.graph.origins import is_ours
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.patterns import REPAIR, A, X, rule
from fusepass.rules.logexp.elementary import logs
from fusepass.rules.shared import formulas
from fusepass.rules.shared.log_domain.rescaling import log_probabilities, logarithm
from fusepass.rules.shared.log_domain.survey import Part, form_of
from fusepass.rules.shared.log_domain.weights import has_exact_zeros

_POWERS = {Op.SQRT: 0.5, Op.RSQRT: -0.5, Op.ABS: 1}
_LOG2, _ROOT2 = math.log(2), math.sqrt(2)
Sign = Value | float  # 1, -1, or NaN for a root of a negative number


@dataclass(frozen=True)
class Magnitude:
    log: Callable[[], Value]  # emits the logarithm of the absolute value
    is_special: bool = True  # False if the rules for exponentials know it too
    # It comes from the operands, since a value that has underflowed or cancelled to 0 shows none.
    sign: Callable[[], Sign] = lambda: 1.0


@dataclass(frozen=True)
class _Factors:
    powers: list[tuple[int, Value]]
    log_of_constants: float = 0
    sign_of_constants: float = 1


def _sign_where(is_negative: Value) -> Value:
    return where(is_negative, -1.0, 1.0)


def _log_erfcx(x: Value) -> Value:
    """Autograd's second derivative loses digits as x^2 grows, so it takes float64."""
    precision, device = x.view.precision, getattr(x.example, "device", None)
    if not (x.view.any_order and precision and device and device.type in ("cpu", "cuda")):
        return log(x.apply("erfcx", x))
    return x.apply("to", log(x.apply("erfcx", x.apply("to", x, torch.float64))), precision)


def _log_ndtr(x: Value) -> Value:
    """Autograd's slope for log_ndtr is a difference of two large numbers in the lower tail."""
    is_low = x < -1
    low = where(is_low, x, -1.0)
    tail = _log_erfcx(low * -(1 / _ROOT2)) - low * low * 0.5 - _LOG2
    return where(is_low, tail, log1p(Op.ERFC(where(is_low, 0.0, x) * (1 / _ROOT2)) * -0.5))


def _log_cosh(x: Value) -> Value:
    size = where(x < 0, -x, x) if x.view.any_order else absolute(x)  # abs loses the curvature at 0
    return size + log1p(exp(size * -2)) - _LOG2


def _log_sinh(x: Value) -> Value:
    return absolute(x) + formulas.log1mexp(absolute(x) * -2) - _LOG2


# For a distribution function F of one of these shapes: F(x) = offset + height * cdf(scale * x).
_CDFS: dict[Op, tuple[Callable[[Value], Value], float, float, float]] = {
    Op.SIGMOID: (logsigmoid, 0, 1, 1),
    Op.TANH: (logsigmoid, -1, 2, 2),
    Op.NDTR: (_log_ndtr, 0, 1, 1),
    Op.ERF: (_log_ndtr, -1, 2, _ROOT2),
    Op.ERFC: (_log_ndtr, 0, 2, -_ROOT2),
}


def _of_a_distribution(value: Value) -> Magnitude | None:
    """A tail of a distribution function, or the difference of two of its values."""
    parts = affine(value)
    constant, calls = parts.pop(None), [(v, c) for v, c in parts.items() if v]
    ops = {v.op for v, _ in calls}
    if len(calls) > 2 or len(ops) != 1 or ops.isdisjoint(_CDFS):
        return None
    (first, amount), (log_cdf, offset, height, scale) = calls[0], _CDFS[calls[0][0].op]
    size = math.log(abs(amount) * height)

    def difference() -> Value:
        a, b = (v.args[0] * scale for v, _ in calls)
        is_upper = a + b > 0  # the lower tail has the digits
        a, b = (log_cdf(where(is_upper, -x, x)) for x in (a, b))
        in_a_tail = where(a > b, a, b) + formulas.log1mexp(-absolute(a - b)) + size
        if not offset:
            return in_a_tail
        # Near 0 an odd function has digits that a distribution function near 1/2 lacks.
        is_central = reduce(operator.and_, (absolute(v) < 0.5 for v, _ in calls))
        as_written = log(absolute(where(is_central, value, 1.0)))
        return where(is_central, as_written, formulas.only_where(~is_central, in_a_tail))

    def sign_of_difference() -> Value:
        a, b = (v.args[0] for v, _ in calls)
        return _sign_where(a < b if amount * scale > 0 else a > b)

    if len(calls) == 2:
        is_a_slice = constant == 0 and calls[1][1] == -amount
        return Magnitude(difference, sign=sign_of_difference) if is_a_slice else None
    side = {0: 1, -amount * height: -1}.get(constant + amount * offset)
    if side is None:
        return None
    is_special = first.op is not Op.SIGMOID
    return Magnitude(
        lambda: log_cdf(first.args[0] * (scale * side)) + size,
        is_special,
        lambda: math.copysign(1, amount * side),
    )


def _squared(value: Value) -> Value | None:
    value = value.core
    is_power = value.op is Op.POW and value.args[1].number == 2
    is_a_product = value.op is Op.MUL and value.args[0] is value.args[1]
    return value.args[0].core if is_power or is_a_product else None


def _log_of_the_others(p: Value) -> Value:
    """log(1 - p) for a softmax. At most one of a row is large."""
    is_large = p > 0.75
    others = where(is_large, -math.inf, log_probabilities(p))
    total = Op.LOGSUMEXP(others, list(p.dims), keepdim=True)
    return where(is_large, total, log1p(-where(is_large, 0.0, p)))


def _is_a_determinant(value: Value) -> bool:
    node = value.producer
    if node is None or value.shape is None or node.kwargs.get("out") is not None:
        return False
    return name_of(node) in ("det", "linalg_det")


def _slogdet(determinant: Value, part: int) -> Value:
    """The sign, or the logarithm of the absolute value."""
    view, node = determinant.view, determinant.producer
    assert node is not None
    matrix = view.clone_if_overwritten_later(view.unchanged(first_argument(node), node))
    if not view.effects.mode[node].grad_enabled:
        matrix = view.insert("detach", matrix)
    both = view.insert(torch.ops.aten.linalg_slogdet.default, matrix)
    return view[view.insert(operator.getitem, both, part)]


def magnitude(value: Value) -> Magnitude | None:
    value = value.core
    op, x = value.op, (value.args or (value,))[0]
    if found := _of_a_distribution(value):
        return found
    simple: dict[Op, Callable[[], Value]] = {
        Op.COSH: lambda: _log_cosh(x),
        Op.I0: lambda: absolute(x) + log(x.apply("i0e", x)),
        Op.EXP: lambda: x * 1.0,
    }
    if op in simple:
        return Magnitude(simple[op], op is not Op.EXP)
    if op is Op.SINH:
        return Magnitude(lambda: _log_sinh(x), sign=lambda: _sign_where(x < 0))
    if op is Op.SOFTPLUS and value.node and len(value.node.args) + len(value.node.kwargs) == 1:
        return Magnitude(lambda: where(x < -40, x, log(Op.SOFTPLUS(where(x < -40, 0.0, x)))))
    parts = affine(value) if op in (Op.ADD, Op.SUB) else {}
    if len(parts) == 2 and (constant := parts.pop(None)) > 0:
        ((term, amount),) = parts.items()
        assert term is not None
        if amount == -constant and (t := _squared(term)) and t.op is Op.TANH:
            return Magnitude(lambda: _log_cosh(t.args[0]) * -2 + math.log(constant))
        if amount == -constant and term.op is Op.SOFTMAX and len(term.dims) == 1:
            return Magnitude(lambda: _log_of_the_others(term) + math.log(constant))
        if amount > 0 and term.op in (Op.COSH, Op.I0):
            odds = math.log(constant / amount)
            return Magnitude(lambda: math.log(constant) - logsigmoid(odds - _log_of(term)))
    if _is_a_determinant(value):
        return Magnitude(lambda: _slogdet(value, 1), sign=lambda: detach(_slogdet(value, 0)))
    if op is Op.CUMSUM and x.core.op is Op.EXP and form_of(value):
        return Magnitude(lambda: logarithm(value))
    if op in (Op.PROD, Op.CUMPROD) and value.shape is not None and x.bounds.low >= 0:
        rest = (value.dims[0],) if op is Op.CUMPROD else (list(value.dims), value.params["keepdim"])
        summed = Op.SUM if op is Op.PROD else Op.CUMSUM

        def sign_of_product() -> Sign:
            """No factor is negative, but one may be undefined."""
            sign = _sign_of(x)
            return sign if sign == 1 else summed(x.apply("ones_like", x) * sign - 1, *rest) + 1

        return Magnitude(lambda: summed(_log_of(x), *rest), sign=sign_of_product)
    power = value.args[1].number if op is Op.POW else _POWERS.get(op)
    if power and (inner := magnitude(x)):
        exponent = 2 if op is Op.ABS else power
        return Magnitude(
            lambda: inner.log() * power, inner.is_special, lambda: _raised(inner.sign(), exponent)
        )
    return None


def _raised(sign: Sign, power: float) -> Sign:
    if power % 1 == 0:
        return sign if power % 2 else sign * sign
    if isinstance(sign, Value):
        return where(sign > 0, 1.0, math.nan)
    return 1.0 if sign > 0 else math.nan


def _sign_of(value: Value) -> Sign:
    if known := magnitude(value):
        return known.sign()
    return 1.0 if value.bounds.low >= 0 else _sign_where(value < 0)


def _log_of(value: Value) -> Value:
    if known := magnitude(value):
        return known.log()
    form = form_of(value)
    if form and form.parts == Part.EXP | Part.ADDITION and form.overflows and not form.is_signed:
        return logarithm(value)
    size = absolute(value)
    if not value.view.any_order or not value.differentiable:
        return log(size)
    # The second derivative squares the operand, which may leave the format.
    unit = where((size > 1e-30) & (size < math.inf), detach(size), 1.0)
    return log(size / unit) + log(unit)


def _factors(value: Value) -> _Factors | None:
    if magnitude(value):
        return _Factors([(1, value.core)])
    parts = product(value)
    found, sign = [(1, f) for f in (*parts.factors, *parts.constants)], parts.sign
    for divisor in map(product, parts.divisors):
        found += [(-1, f) for f in (*divisor.factors, *divisor.constants)]
        found += [(1, f) for f in divisor.divisors]
        sign *= divisor.sign
    numbers = [(power, f.number) for power, f in found if is_constant(f)]
    if not all(n and math.isfinite(n) for _, n in numbers):
        return None
    return _Factors(
        [pair for pair in found if not is_constant(pair[1])],
        sum(power * math.log(abs(n)) for power, n in numbers),
        sign * math.prod(math.copysign(1, n) for _, n in numbers),
    )


def _total_sign(factors: list[tuple[int, Value]], constant: float) -> Sign:
    return reduce(operator.mul, (_sign_of(f) for _, f in factors), constant)


def _total(factors: list[tuple[int, Value]], constant: float) -> Value:
    return reduce(operator.add, (_log_of(f) * power for power, f in factors)) + constant


def _is_far(values: list[Value], low: float, high: float, size: Value) -> Value:
    """A true 0 or infinity stays with the user's formula. A small sinh has all its digits."""
    tests = [absolute(v) > high for v in values]
    tests += [absolute(v) < low for v in values if v.op is not Op.SINH]
    return reduce(operator.or_, tests) & (absolute(size) < math.inf)


@rule("logexp.log_of_special", REPAIR, *logs(A), log1p(X), example="log(cosh(x))")
def log_of_special(root: Value, a: Value | None = None, x: Value | None = None) -> Value | None:
    """The logarithm of cosh, sinh, 1 - tanh^2, erfc, a tail or a slice of a distribution, 1 -
    softmax, softplus, a product, a determinant or a cumulative sum of exponentials stays finite
    where its argument leaves the format.
    """
    if a is None:
        assert x is not None
        inner = x.behind(Op.NEG)
        is_squared_tanh = (base := _squared(inner)) is not None and base.op is Op.TANH
        if inner.op not in (*_CDFS, Op.SOFTMAX) and not is_squared_tanh:
            return None
        a = 1 - inner if x.core.op is Op.NEG else 1 + x
    found = _factors(a)
    known = [(f, m) for _, f in found.powers if (m := magnitude(f))] if found else []
    if not found or not any(m.is_special for _, m in known):
        return None
    sign = _total_sign(found.powers, found.sign_of_constants)
    if not isinstance(sign, Value) and sign != 1:
        return None
    total = _total(found.powers, found.log_of_constants)
    is_far = _is_far([f for f, _ in known], 1 / 16, 1e4, total)
    if isinstance(sign, Value):
        is_far = is_far & (sign > 0)
    near = root.apply(root.op, formulas.filled_at_infinity(is_far, 1.0, root.args[0]))
    scale = 1 / formulas.NATS.get(root.op, 1)
    return where(is_far, formulas.only_where(is_far, total * scale), near)


@rule(
    "logexp.ratio_of_special", REPAIR, Op.MUL, Op.DIV, is_late=True, example="exp(-x * x) / erfc(x)"
)
def ratio_of_special(root: Value) -> Value | None:
    """A product or ratio of exponentials and their like, such as sinh(x) / cosh(x), stays finite
    where only its factors leave the format.
    """
    found = None if is_ours(root.view.cursor) else _factors(root)
    known = [(p, f) for p, f in found.powers if magnitude(f)] if found else []
    known = [(p, f) for p, f in known if not (f.node and is_ours(f.node))]  # Ours are in range.
    grows = any(p < 0 or f.bounds.high == math.inf for p, f in known)
    has_a_sign = any(f.bounds.low < 0 and f.op is not Op.SINH for _, f in known)
    if not found or len(set(known)) < 2 or not grows or has_a_sign:
        return None
    total = _total(known, found.log_of_constants)
    sign = _total_sign(known, found.sign_of_constants)
    if not isinstance(sign, Value) and math.isnan(sign):
        return None
    near, far, factors = root.apply(root.op, *root.args), exp(total) * sign, [f for _, f in known]
    if any(power < 0 for power, _ in found.powers):  # The slope of a quotient squares its divisor.
        is_far = _is_far(factors, 1e-18, 1e18, total)
    else:  # A product has more digits than the sum of its exponents, so it serves while it can.
        is_far = _is_far([*factors, detach(near)], 1.2e-38, 3.4e38, total)
    for power, f in found.powers:
        if (power, f) not in known:
            far = far * f if power > 0 else far / f
            if not has_exact_zeros(f):  # It may have left the format itself.
                is_far = is_far & ~eq(f, 0) & ~eq(absolute(f), math.inf)
    return where(is_far, formulas.only_where(is_far, far), formulas.only_where(~is_far, near))


@rule(
    "logexp.inverses",
    REPAIR,
    Op.LOGIT(Op.SIGMOID(X)),
    log(Op.SIGMOID(X) / (1 - Op.SIGMOID(X))),
    log1p(Op.EXPM1(X)),
    Op.ATANH(Op.TANH(X)),
    example="logit(sigmoid(x))",
)
def inverses(x: Value, root: Value) -> Value | None:
    """logit(sigmoid(x)), atanh(tanh(x)) and log1p(expm1(x)) are x, even where the inner function
    saturates.
    """
    if root.params.get("eps") is not None or not (x.may_be_nonfinite or x.differentiable):
        return None
    return x * where(eq(x, x), 1.0, detach(x))  # the slope at NaN stays NaN


@rule("logexp.hyperbola", REPAIR, Op.ADD, Op.SUB, example="x + sqrt(x * x + 1)")
def hyperbola(root: Value) -> Value | None:
    """x + sqrt(x * x + c) does not cancel for a large negative x, or overflow for a huge one."""
    signed = terms(root, most=1)
    for (sign, x), (other, length) in (signed, signed[::-1]):
        inner = terms(length.args[0], most=1) if is_square_root(length) and other > 0 else []
        c = next((t.number for s, t in inner if s > 0 and (t.number or 0) > 0), None)
        if c and any(s > 0 and _squared(t) is x for s, t in inner):
            y = x * float(sign)
            size = where(y < 0, -y, y)
            modest = where(size > 1e18, 0.0, size)
            larger = size + where(size > 1e18, size, sqrt(modest * modest + c))
            return where(y < 0, c / larger, larger) * where(eq(y, -math.inf), math.nan, 1.0)
    return None
