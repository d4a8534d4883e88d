"""Tells where a tangent of 0 may meet an infinite slope behind a value of a row program."""

from fusepass.graph.bounds import is_positive
from fusepass.graph.normal import affine
from fusepass.graph.table import Op
from fusepass.graph.values import Value


def _at_risk(value: Value, sets: set[Value]) -> list[Value]:
    """A NaN in one of two sets reaches the gradient through their product, whatever the masks."""
    behind = value.cone(lambda each: each.hazards.zero_grad_may_become_nan and each not in sets)
    return [x for x in behind if x.differentiable and x not in sets]


def has_a_pole_or_an_edge(value: Value, sets: set[Value]) -> bool:
    return any(x.is_singular and x.op is not Op.EXP for x in _at_risk(value, sets))


def has_a_risk(value: Value, sets: set[Value]) -> bool:
    if not sets or not value.hazards.zero_grad_may_become_nan:
        return value.hazards.zero_grad_may_become_nan
    return any(x.is_singular for x in _at_risk(value, sets))


def may_meet_a_pole(xlogy: Value) -> bool:
    """Whether its logarithm may be infinite or NaN, other than where its first operand is 0."""
    x, y = (arg.core for arg in xlogy.args)
    y = y.args[1].core if y.op is Op.GATE else y
    if not y.bounds.low >= 0:
        return True
    return not (xlogy.op is Op.XLOG1PY or is_positive(y) or _grows_with(y, x.behind(Op.DETACH)))


def _grows_with(y: Value, x: Value) -> bool:
    """Whether y is a positive multiple of x, plus terms that are not negative."""
    multiples = {part and part.behind(Op.DETACH): amount for part, amount in affine(y).items()}
    signs = (
        amount >= 0 and (part is None or part.bounds.low >= 0) for part, amount in multiples.items()
    )
    return multiples.get(x, 0) > 0 and all(signs)
