"""Makes one row program, with its gradients and its twin, of results that have been lifted."""

import math

import torch
from torch.fx import Graph, Node

from fusepass._torch import fakes
from fusepass.graph.refusals import Refusal
from fusepass.rows import calculus
from fusepass.rows import expressions as ex
from fusepass.rows.expressions import TRUE, Expr, Fn
from fusepass.rows.lifting import Lifter, Misaligned, Operand
from fusepass.rows.program import RowProgram, Settings, Shape, support
from fusepass.rows.results import Result
from fusepass.rows.twin import Twin

_LARGEST_PROGRAM = 1500  # operations
_SLOTS = (Fn.LOAD, Fn.ROW, Fn.LABEL, Fn.AT)


def slots_of(lifter: Lifter, roots: list[Expr]) -> list[int]:
    """The lifter's operands that these read, the wide ones first."""
    slots = dict.fromkeys(x.slot for x in ex.ordered(roots) if x.fn in _SLOTS)
    return sorted(slots, key=lambda slot: lifter.operands[slot].shape is not Shape.WIDE)


def program_of(
    lifter: Lifter, results: list[Result], traced: list[calculus.Traced], kept: list[Expr | None]
) -> tuple[RowProgram, list[Operand], Graph | None]:
    """(the program but for its inputs' dtypes, those inputs, its twin if it is checked)"""
    guards, options = lifter.guards, lifter.context.options
    gradients = calculus.gradients(traced, guards)
    values = [ex.as_number(each.expr) for each in traced]
    passes = [each.passes_gradient for each in traced]
    if guards:
        live = ex.some(map(support, values))
    else:
        live = ex.some(ex.as_boolean(rows or TRUE) for rows in kept)
    twin, lifter.is_for_a_twin = Twin(lifter), True
    repeated = _repeated_in(twin, results, kept) if options.check else []
    roots = [*values, *passes, *gradients.values()]
    slots = slots_of(lifter, [*roots, live, *(x.expr for x in gradients)])
    others = [slot for slot in dict.fromkeys(twin.slots) if slot not in slots]
    if any(
        o.shape is Shape.WIDE and o.traced.is_input
        for o in map(lifter.operands.__getitem__, others)
    ):
        raise Refusal("the calls that it would be checked against need more than it reads")
    slots += others
    operands = [lifter.operands[slot] for slot in slots]
    position = {slot: index for index, slot in enumerate(slots)}

    def renumbered(roots: list[Expr]) -> list[Expr]:
        new: dict[Expr, Expr] = {}
        for x in ex.ordered(roots):
            slot = position[x.slot] if x.fn in _SLOTS else x.slot
            new[x] = x.with_args((new[arg] for arg in x.args), slot)
        return [new[root] for root in roots]

    # A row that is read is live, so its kernel need not ask again.
    certain = dict.fromkeys(ex.parts(Fn.AND, live), TRUE)
    certain |= {c.args[0]: ex.FALSE for c in certain if c.fn is Fn.NOT}
    roots = renumbered(ex.substituted(roots, certain.get))
    if len(ex.ordered(roots)) > _LARGEST_PROGRAM:
        raise Refusal("it does too much for one kernel")
    count = len(results)
    by_input = dict(zip(gradients, roots[2 * count :], strict=True))
    program = RowProgram(
        inputs=(),
        results=tuple(roots[:count]),
        gradients=tuple(by_input.get(operand.traced) for operand in operands),
        passes_gradient=tuple(roots[count : 2 * count]),
        live=renumbered([live])[0],
        settings=Settings("", options.check, guards, options.huge_pages),
    )
    return program, operands, twin.finished(repeated, position) if options.check else None


def _repeated_in(twin: Twin, results: list[Result], kept: list[Expr | None]) -> list[Node]:
    try:
        each = [twin.kept(r.repeated_in(twin), k) for r, k in zip(results, kept, strict=True)]
    except Misaligned:
        raise Refusal("its operands do not have the same rows") from None
    return [
        x if result.traced.is_differentiable else twin.call(None, "detach", x)
        for result, x in zip(results, each, strict=True)
    ]


def check_sizes(program: RowProgram, inputs: list[torch.Tensor]) -> None:
    """A kernel trusts these, and would read past the end of an input that is too short."""
    *leading, length = map(fakes.size_hint, inputs[0].shape)
    rows = math.prod(leading)
    counts = {Shape.WIDE: rows * length, Shape.COLUMN: length, Shape.ROW: rows, Shape.LABEL: rows}
    for kind, x in zip(program.inputs, inputs, strict=True):
        if fakes.size_hint(x.numel()) != counts[kind.shape]:
            raise Refusal("its operands do not have the same rows")
