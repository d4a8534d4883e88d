"""The usual cure for a kind of NaN that no rule repairs.

Each kind is recognised by the operation that failed and by what made or reads its operands. Where
that evidence is missing there is no cure, and the operation's general hint stands.
"""

import math
from collections.abc import Sequence

import torch

from fusepass.graph import source
from fusepass.nonfinite.lineage import Step
from fusepass.nonfinite.tape import Record
from fusepass.reporting.places import in_library, short

_COPIES = {"to_copy", "clone", "neg"}
_SCALINGS, _SHIFTS = {"mul", "div"}, {"add", "sub", "rsub"}
_INVERSES = {"atanh": "tanh", "logit": "sigmoid", "erfinv": "erf"}
_POLE_AT_ZERO = {"rsqrt", "reciprocal", "log", "log2", "log10", "pow"}
_LARGEST, _SMALLEST = {"amax", "max"}, {"amin", "min"}
CARTESIAN = (
    "this angle is read only by sines and cosines, and it is the angle that has no slope at the "
    "pole: write them in Cartesian coordinates, as cos(acos(z)) is z, and on a unit sphere "
    "sin(acos(z)) * cos(atan2(y, x)) is x. Compiling gives the angle a slope of 0 there, which "
    "makes the gradient finite but not right"
)


def cure_for(record: Record, numbers: Sequence[float]) -> str | None:
    """`numbers` are the failing element's operands, if the operation is pointwise."""
    if record.is_backward:
        if (forward := record.forward) is None or record.site.is_in_a_backward:
            return None
        return _of_a_spectrum(forward, record.step) or _of_an_angle(forward, numbers)
    step = record.step
    if not numbers or not step.sources or not all(map(math.isfinite, numbers)):
        return None
    if step.name in _INVERSES:
        return _of_an_inverse(step, numbers[0])
    divides = step.name == "div" and len(step.sources) == 2 and numbers[1] == 0
    if not divides and not (step.name in _POLE_AT_ZERO and numbers[0] == 0):
        return None
    zero = step.sources[1 if divides else 0]
    is_a_quotient = divides or step.name == "reciprocal"
    return _of_a_lost_epsilon(zero) or (_of_a_scale(zero) if is_a_quotient else None)


def _is_scaled(step: Step) -> bool:
    """By a Python number other than 0, so that the result is 0 only where the operand is."""
    is_by_a_number = step.name in _SCALINGS and len(step.sources) == 1 and all(step.numbers)
    return step.name in _COPIES or is_by_a_number


def _at(step: Step) -> str:
    own = [place for place in step.stack if not in_library(place[0])]
    file, line = source.innermost(own or list(step.stack))
    return f" at {short(file)}:{line}" if line else ""


def _of_an_inverse(step: Step, operand: float) -> str | None:
    def is_affine(each: Step) -> bool:
        return each.name in (*_COPIES, *_SCALINGS, *_SHIFTS)

    squash = _INVERSES[step.name]
    found = next((each for each in step.sources[0].behind(is_affine) if each.name == squash), None)
    if found is None or operand not in ((0, 1) if squash == "sigmoid" else (-1, 1)):
        return None
    hint = (
        f"this undoes the {squash}{_at(found)}, which rounds to its limit: keep the value from "
        f"before the {squash}, and use that"
    )
    if any("distributions" in file for file, _ in step.stack):
        hint += ". Transforms with cache_size=1 do so for a distribution's own samples"
    return hint


def _of_a_lost_epsilon(zero: Step) -> str | None:
    for step in zero.behind(lambda each: _is_scaled(each) or each.name == "sqrt"):
        guards = step.name in ("add", "clamp", "clamp_min") and len(step.sources) == 1
        if guards and step.numbers and step.dtype and step.dtype.is_floating_point:
            epsilon, dtype = step.numbers[0], str(step.dtype).removeprefix("torch.")
            if epsilon > 0 and torch.tensor(epsilon, dtype=step.dtype, device="cpu") == 0:
                wider = "float32" if step.dtype.itemsize < 4 else "float64"
                return (
                    f"the epsilon {epsilon:g}{_at(step)} rounds to 0 in {dtype}: compute this in "
                    f"{wider}, or use an epsilon of {torch.finfo(step.dtype).tiny:.0e} or more"
                )
    return None


def _of_a_scale(zero: Step) -> str | None:
    *_, scale = zero.behind(_is_scaled)
    names = [each.name for each in scale.sources]
    if scale.name in _LARGEST and names == ["abs"]:
        what = "the largest magnitude in a block, which is 0 for a block of zeros"
    elif scale.name == "sub" and len(names) == 2 and names[0] in _LARGEST and names[1] in _SMALLEST:
        what = "the range of a block, which is 0 for a block of equal values"
    else:
        return None
    return f"the divisor is {what}: give that a scale of 1, with torch.where(scale > 0, scale, 1)"


def _of_a_spectrum(forward: Step, failed: Step) -> str | None:
    values = forward.spectrum
    if values is None or failed.name != "div" or not values.isfinite().all():
        return None
    kind = "singular values" if "svd" in forward.name else "eigenvalues"
    if (values[..., None] == values[..., None, :]).sum() > values.numel():
        return (
            f"two {kind} are equal, and the vectors' gradient divides by their difference: use "
            "only the values, compute a polar factor or a matrix root by Newton's iteration, or "
            "part the values with a little noise"
        )
    if "svd" in forward.name and not values.all():
        return (
            "a singular value is 0, and the vectors' gradient divides by it: use only the values, "
            "or give the matrix full rank with a little noise"
        )
    return None


def _of_an_angle(angle: Step, numbers: Sequence[float]) -> str | None:
    """sin(acos(z)) alone really is steep. It is smooth only beside an azimuth."""
    if angle.name not in ("acos", "asin", "atan2") or not all(map(math.isfinite, numbers)):
        return None
    readers = {each.name for each in angle.ahead(_is_scaled)}
    if not readers or not readers <= {"sin", "cos"}:
        return None
    if angle.name == "acos" and readers == {"cos"} and all(map(_is_whole, _multiples(angle))):
        return CARTESIAN

    def is_a_coordinate(step: Step) -> bool:
        return step.name in (*_COPIES, "div", "clamp")

    coordinates = (each for operand in angle.sources for each in operand.behind(is_a_coordinate))
    others = {each.name for coordinate in coordinates for each in coordinate.ahead(is_a_coordinate)}
    return CARTESIAN if "atan2" in others and others & {"acos", "asin"} else None


def _multiples(angle: Step) -> list[Step]:
    return [each for each in angle.readers if each.name in _SCALINGS]


def _is_whole(scaling: Step) -> bool:
    """cos(n * acos(z)) is a polynomial in z only for a whole n."""
    is_last = not _multiples(scaling)
    return is_last and scaling.name == "mul" and all(n % 1 == 0 for n in scaling.numbers)
