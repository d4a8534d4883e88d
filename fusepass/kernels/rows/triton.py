"""A schedule as Triton: one program for each row forward, and one for each block backward."""

import math

from fusepass.kernels.rows.printing import LARGEST, Scope, filled
from fusepass.rows.expressions import TRUE, Expr, Fn, node
from fusepass.rows.program import Schedule, Shape, corrected

_IMPORTS = (
    "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
)
LOG2_OF_E = 1.4426950408889634
_NUMBERS = ("inner", "outer", "step", "reach")


def _number(x: float) -> str:
    literal = repr(x) if math.isfinite(x) else f'float("{x}")'
    return f"tl.full([], {literal}, tl.float32)"


def _spell(x: Expr, args: list[str]) -> str:
    if x.number is None:
        return filled(x.fn.value.triton, x, args)
    return f"{_number(x.number)} != 0" if x.is_boolean else _number(x.number)


def _exponential() -> str:
    """exp(x / 2) squared, since a GPU's exp2 flushes subnormals to 0 and a product does not."""
    body = f"    root = tl.exp2(x * {LOG2_OF_E / 2!r})\n    return root * root\n"
    return f"@triton.jit\ndef exponential(x):\n{body}"


def tensors_of(schedule: Schedule, phase: str) -> dict[str, bool]:
    """A kernel's tensors in order, and whether each has columns."""
    inputs = schedule.program.inputs
    found = {f"in{i}": x.has_columns for i, x in enumerate(inputs)}
    if phase == "forward":
        outputs = (f"out{i}" for i in range(len(schedule.program.results)))
        return found | dict.fromkeys([*outputs, "saved"], False)
    found |= dict.fromkeys(["saved", *(f"tangent{i}" for i in schedule.tangents)], False)
    return found | {f"gradient{i}": inputs[i].has_columns for i in schedule.wanted}


def _begin(schedule: Schedule, phase: str, row: str) -> Scope:
    """Row r of a tensor with columns starts at r // inner * outer + r % inner * step, and may be
    read up to its reach. These are counted in units, which are more than 1 if all rows are aligned.

    Triton would compile anew whenever a number became 1 or a multiple of 16, or a pointer lost its
    alignment, and so for new token counts. We switch that off, and the units tell it the alignment.
    """
    program, tensors = schedule.program, tensors_of(schedule, phase)
    numbers = {t: _NUMBERS if has_columns else ("step",) for t, has_columns in tensors.items()}
    parameters = [
        parameter
        for t, own in numbers.items()
        for parameter in (t, *(f"{t}_{name}: tl.int64" for name in own))
    ]
    units = [f"{t}_unit: tl.constexpr" for t, has_columns in tensors.items() if has_columns]
    varying = [parameter.partition(":")[0] for parameter in parameters]
    scope = Scope(_spell, "{} = {}")
    scope.lines += [_IMPORTS, "", _exponential(), "", f"@triton.jit(do_not_specialize={varying})"]
    scope.lines += [f"def row_{phase}({', '.join(parameters + units)}, n, BLOCK: tl.constexpr):"]
    scope.write(f"r = ({row}).to(tl.int64)")
    for t, has_columns in tensors.items():
        if not has_columns:
            scope.write(f"{t} += r * {t}_step")
            continue
        scope.write(
            f"{t} += (r // {t}_inner * {t}_outer + r % {t}_inner * {t}_step) * {t}_unit",
            f"{t}_reach = {t}_reach.to(tl.int32) * {t}_unit",
            f"if {t}_unit > 1:",
            f"    {t} = tl.multiple_of({t}, 16)",
        )
    for i, x in enumerate(program.inputs):
        if x.shape is Shape.LABEL:
            scope.write(
                f"given{i} = tl.load(in{i})", f"is_valid{i} = (given{i} >= 0) & (given{i} < n)"
            )
            scope.write(f'tl.device_assert(is_valid{i}, "fusepass: a label is out of bounds")')
            scope.write(f"label{i} = tl.where(is_valid{i}, given{i}, 0).to(tl.int32)")
    scope.write(f"live = {scope[program.live]}")
    return scope


def _if_live(schedule: Schedule, value: str) -> str:
    return value if schedule.program.live is TRUE else f"tl.where(live, {value}, 0.0)"


def forward(schedule: Schedule) -> str:
    outputs = [f"out{i}" for i in range(len(schedule.program.results))]
    scope = _begin(schedule, "forward", "tl.program_id(0)")
    scope.write("end = tl.where(live, n, 0)")
    for index, reductions in enumerate(schedule.passes):
        _pass(scope, f"s{index}", reductions)
    targets = [*outputs, *(f"saved + {i}" for i in range(len(schedule.stored)))]
    for target, x in zip(targets, [*schedule.program.results, *schedule.stored], strict=True):
        scope.write(f"tl.store({target}, {_if_live(schedule, scope[x])})")
    return "\n".join([*scope.lines, ""])


def _pass(scope: Scope, name: str, reductions: list[Expr]) -> None:
    scope.hoist([x.args[0] for x in reductions], reductions[0].stage)
    own = {x: f"{name}_{i}" for i, x in enumerate(reductions)}
    first = {Fn.SHIFT_MAX: -LARGEST, Fn.MAX: -math.inf}
    scope.write(*(f"{own[x]} = {_number(first.get(x.fn, 0))}" for x in reductions))
    scope.names |= own
    scope.write("for start in range(0, end, BLOCK):")
    block = scope.inner()
    block.write("i = start + tl.arange(0, BLOCK)", "inside = i < n")

    def largest(x: Expr) -> str:
        element = block[x.args[0]]
        numbers = f'tl.where(inside & ({element} == {element}), {element}, float("-inf"))'
        return f"tl.maximum({own[x]}, tl.max({numbers}))"

    maxima = [x for x in reductions if x.fn is Fn.SHIFT_MAX]
    for x in maxima:
        block.write(f"{own[x]}_new = tl.minimum({largest(x)}, {_number(LARGEST)})")
    block.names |= {node(Fn.MAX_DELTA, x): f"({own[x]} - {own[x]}_new)" for x in maxima}
    earlier = {x: block[corrected(x)] for x in reductions if x.fn is Fn.RUNNING}
    block.write(*(f"{own[x]} = {own[x]}_new" for x in maxima))
    updates = {
        x: largest(x)
        if x.fn is Fn.MAX
        else f"{earlier.get(x, own[x])} + tl.sum(tl.where(inside, {block[x.args[0]]}, 0.0))"
        for x in reductions
        if x not in maxima
    }
    block.write(*(f"{own[x]} = {update}" for x, update in updates.items()))


def backward(schedule: Schedule) -> str:
    inputs, gradients = schedule.program.inputs, schedule.gradients
    names = {i: f"gradient{i}" for i in gradients}
    scope = _begin(schedule, "backward", "tl.program_id(0) // tl.cdiv(n, BLOCK)")
    scope.write("start = tl.program_id(0) % tl.cdiv(n, BLOCK) * BLOCK")
    scope.write("i = start + tl.arange(0, BLOCK)", "inside = i < n")
    for index, x in enumerate(schedule.saved):
        scope.write(f"saved{index} = tl.load(saved + {index})")
        scope.names[x] = f"saved{index}"
    values = {i: _if_live(schedule, scope[x]) for i, x in gradients.items()}
    for i, value in values.items():
        stores = {
            Shape.WIDE: f"tl.store({names[i]} + i, {value}, i < {names[i]}_reach)",
            Shape.COLUMN: f'tl.atomic_add({names[i]} + i, {value}, inside, sem="relaxed")',
            Shape.ROW: f"tl.store({names[i]}, {value}, start == 0)",
        }
        scope.write(stores[inputs[i].shape])
    return "\n".join([*scope.lines, ""])
