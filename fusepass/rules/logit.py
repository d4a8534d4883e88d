"""log(p / (1 - p)). The user's own clamp stays, so each spelling keeps its gradient at a bound."""

import math

import torch

from fusepass.graph.bounds import is_positive
from fusepass.graph.maths import absolute, detach, log, log1p, ne, where
from fusepass.graph.normal import positive_zero
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import Op
from fusepass.graph.values import Value, gate
from fusepass.patterns import EXACT, REPAIR, A, B, X, rule
from fusepass.rules.shared.formulas import with_no_slope

HINT = "clamp the probability instead, as fusepass.logit(p, eps) does"


def _log_odds(p: Value) -> Value:
    """The operator's slope is NaN outside [0, 1], where that of the formula is finite."""
    margin = torch.finfo(p.dtype).eps if p.dtype and p.dtype.is_floating_point else 1
    is_inside = is_positive(p) and p.bounds.high <= 1 - margin
    is_safe = p.dtype and (is_inside or not p.differentiable)
    return p.apply("fusepass.logit", p) if is_safe else log(p / (1 - p))


def _flat_at_infinity(p: Value) -> Value:
    """The log-odds. The slope of these spellings is 0 there, and that of the ratio is NaN."""
    if not p.differentiable or (-math.inf < p.bounds.low and p.bounds.high < math.inf):
        return _log_odds(p)
    live = ne(absolute(p), math.inf)
    return with_no_slope(_log_odds(gate(live, p)), live, p)


def _clamped(value: Value) -> Value | None:
    """v, if the value is v raised to a lower bound."""
    if value.op is Op.CLAMP and value.args[2].op is Op.CONST and value.args[2].number is None:
        return value.args[0].core
    if value.op is Op.MAXIMUM:
        return next((v.core for v in value.args if v.op not in (Op.CONST, Op.SCALAR)), None)
    return None


def _are_complements(a: Value, b: Value) -> bool:
    p, q = _clamped(a), _clamped(b)
    return bool(p and q and q.op is Op.SUB and q.args[0].number == 1 and q.args[1].core is p)


@rule("logit.ratio", EXACT, log(X / (1 - X)), hint=HINT, example="log(x / (1 - x))")
def ratio(x: Value) -> Value:
    """log(p / (1 - p)), clamped or not, is one division and one inline logarithm."""
    return _log_odds(x)


@rule(
    "logit.difference",
    REPAIR,
    log(X) - log(1 - X),
    log(X) - log1p(-X),
    hint=HINT,
    example="log(x) - log(1 - x)",
)
def difference(x: Value) -> Value:
    """log(p) - log(1 - p) takes one logarithm. Its infinite slope at 0 and 1 may become NaN."""
    return _flat_at_infinity(x)


@rule("logit.reciprocal", REPAIR, log(1 / X - 1), hint=HINT, example="log(1 / x - 1)")
def reciprocal(x: Value) -> Value:
    """The gradient of log(1 / p - 1) is finite below p = 5e-20, and keeps its digits near 1."""
    result = positive_zero(-_flat_at_infinity(x))
    if is_positive(x):
        return result
    return result + where(1 / detach(x) < 0, math.nan, 0.0)  # -0 is outside the domain too


@rule(
    "logit.two_clamps",
    EXACT,
    log(A / B),
    example="log(x.clamp(min=1e-5) / (1 - x).clamp(min=1e-5))",
)
def two_clamps(a: Value, b: Value) -> Value | None:
    """A ratio of clamped p and clamped 1 - p is one division and one inline logarithm.

    It is not logit(p, eps): inside a clamp its gradient is about 1, not 0.
    """
    return log(a / b) if _are_complements(a, b) else None


@rule("logit.builtin", EXACT, Op.LOGIT, example="logit(x)")
def builtin(root: Value) -> Value | None:
    """torch.logit runs on the inline logarithm, with no clamp beyond the one asked for."""
    x, eps = root.args[0], root.params["eps"]
    if isinstance(eps, Value):
        raise Refusal("eps is not a constant of the graph, as happens under dynamic=True")
    if x.dtype is None or eps is not None and (not isinstance(eps, float) or not 0 <= eps <= 0.5):
        return None
    return x.apply("fusepass.logit", x, eps)
