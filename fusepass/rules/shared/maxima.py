"""Recognises a reduction that is lined up with its rows again, and a shift by a maximum."""

from fusepass._torch import fakes
from fusepass.graph.table import Op
from fusepass.graph.values import Value


def broadcasts_back(reduced: Value, reduction: Value) -> bool:
    """Whether `reduced` lines the reduction's result up with the rows that it came from."""
    reduced, source = reduced.behind(Op.EXPAND), reduction.args[0]
    if reduced.shape is None or source.shape is None:
        inserted = reduced.params.get("inserted")
        return reduction.params["keepdim"] if inserted is None else (inserted,) == reduction.dims
    rank = len(source.shape)
    wanted = [1 if d - rank in reduction.dims else n for d, n in enumerate(source.shape)]
    return fakes.same_sizes([1] * (rank - len(reduced.shape)) + list(reduced.shape), wanted)


def subtracted_maximum(x: Value, op: Op = Op.AMAX) -> Value | None:
    """The reduction, if x is some z minus the maximum of each of its rows."""
    if x.core.op is not Op.SUB:
        return None
    z, shift = x.core.args
    shift = shift.behind(Op.EXPAND, Op.DETACH)
    found = shift.behind(Op.RESHAPE, Op.DETACH)
    is_own = found.op is op and found.args[0].behind(Op.DETACH) is z.behind(Op.DETACH)
    return found if is_own and broadcasts_back(shift, found) else None


def unshifted(x: Value, dims: tuple[int, ...]) -> Value | None:
    """z, if x is z minus the maximum of z along exactly these dims."""
    found = subtracted_maximum(x)
    return x.core.args[0] if found and found.dims == dims else None
