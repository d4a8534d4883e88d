"""Lifts the composites for which a kernel has a better form than their body."""

from typing import TYPE_CHECKING

from fusepass.graph.bounds import is_mask
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.rows import calculus, vanishing
from fusepass.rows.expressions import ONE
from fusepass.rows.frames import Lifted
from fusepass.rows.precision import may_show_the_sign_of_zero

if TYPE_CHECKING:
    from fusepass.rows.lifting import Lifter


def lifted(lifter: "Lifter", value: Value, dim: int) -> Lifted | None:
    """None leaves the lifter to read the composite's body."""
    if value.op is Op.LOG_OF_MIXED_PROBABILITY:
        # Its two branches differ only in rounding, and the second has the cheaper slope.
        chosen, logs = (
            lifter.wide(x, dim) for x in (lifter.stand_ins.formula(value), value.args[1])
        )
        return Lifted(calculus.pointwise(chosen.traced.expr, (logs.traced, ONE)), chosen.frame)
    if value.op is Op.WEIGHT_OF_VANISHING_LOG:
        # It needs no gate if the program makes its slope, the logarithm, 0 wherever it is 0.
        logs_vanish = all(lifted(lifter, x.core, dim) for x in value.params["logs"])
        found = lifter.operands_of([value.args[0]], value, dim) if logs_vanish else None
        return found and Lifted(found[0][0], found[1])
    # The forms below give +0 for a weight of 0 times a negative logarithm.
    if value.op not in (Op.KL_DIV, Op.VANISHING_LOG) or may_show_the_sign_of_zero(value):
        return None
    if value.op is Op.KL_DIV:
        return kl_div(lifter, value, value, dim, vanishes=True)
    found = lifter.operands_of([value.args[0], *value.params["weights"]], value, dim)
    if found is None:
        return None
    (logarithm, *weights), frame = found
    pairs = list(zip(value.params["weights"], weights, strict=True))
    row_masks = [(v, x) for v, x in pairs if lifter.guards and is_mask(v) and not x.is_wide]
    finite = vanishing.without_poles(logarithm, [x for v, x in pairs if (v, x) not in row_masks])
    return Lifted(lifter.masked(value, finite, row_masks), frame) if finite else None


def kl_div(lifter: "Lifter", loss: Value, like: Value, dim: int, vanishes: bool) -> Lifted | None:
    """The elements of kl_div. With `vanishes`, 0 * log(0) is 0 in them."""
    found = lifter.operands_of(list(loss.args), like, dim)
    if found is None:
        return None
    (lq, target), frame = (x.as_number() for x in found[0]), found[1]
    if loss.params["options"].get("log_target"):
        p = lifter.exp(target)
        ratio = vanishing.without_poles(target - lq, [p]) if vanishes else target - lq
        elements = ratio and p * ratio
    else:
        softmaxes = lifter.softmaxes.values()
        elements = vanishing.kl_div_of_probabilities(lq, target, softmaxes, vanishes)
    return Lifted(elements, frame) if elements else None
