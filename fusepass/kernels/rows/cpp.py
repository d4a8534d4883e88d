"""A schedule as C++ with OpenMP. Each kernel returns 0, or 1 plus a row whose label is bad."""

import math
from collections.abc import Callable

import torch

from fusepass import kernels
from fusepass.kernels.rows.printing import Scope, filled
from fusepass.rows.expressions import TRUE, Expr, Fn, node, ordered
from fusepass.rows.ordinary import shortcut_for
from fusepass.rows.program import Schedule, Shape, corrected

_TYPES = {torch.float32: "float", torch.bfloat16: "BFloat16", torch.float16: "Half"}
_TYPES |= {torch.bool: "uint8_t", torch.int64: "int64_t"}
_EACH = "each(begin, end, [&](int64_t i, auto part) __attribute__((always_inline)) {"
_AHEAD = 512  # elements


def _number(x: float) -> str:
    return "kNaN" if math.isnan(x) else f"{x!r}f".replace("inff", "kInf")


def _spell(x: Expr, args: list[str]) -> str:
    if x.number is None:
        return filled(x.fn.value.cpp, x, args)
    return f"Ints{{}} - {int(x.number)}" if x.is_boolean else f"all({_number(x.number)})"


def _begin(schedule: Schedule, phase: str, loop: list[str], others: list[tuple[str, str]]) -> Scope:
    """Opens the loop over rows, with a pointer to this row of every tensor."""
    scope = Scope(_spell, "const auto {} = {};")
    scope.lines += [
        "namespace fusepass::lanes {",
        f'extern "C" int64_t row_{phase}(const Arguments& a) {{',
    ]
    scope.lines += ["  int64_t failed = 0;", *loop]
    inputs = [(f"in{i}", f"const {_TYPES[x.dtype]}") for i, x in enumerate(schedule.program.inputs)]
    for index, (name, kind) in enumerate([*inputs, *others]):
        row = "omp_get_thread_num()" if name.startswith("column") else "r"
        scope.write(f"{kind}* const {name} = a.tensors[{index}].row<{kind}>({row});")
    for i, x in enumerate(schedule.program.inputs):
        if x.shape is Shape.LABEL:
            scope.write(f"if (*in{i} < 0 || *in{i} >= a.n) {{ failed = r + 1; continue; }}")
            scope.write(f"const int32_t label{i} = *in{i};")
    return scope


def _end(scope: Scope) -> str:
    return kernels.row_header() + "\n".join([*scope.lines, "  }", "  return failed;", "}", "}", ""])


def _skip_if_discarded(scope: Scope, schedule: Schedule, statements: list[str]) -> None:
    if schedule.program.live is not TRUE:
        scope.write(f"if (!{scope[schedule.program.live]}[0]) {{")
        scope.inner().write(*statements, "continue;")
        scope.write("}")


def _streams(schedule: Schedule, roots: list[Expr]) -> list[str]:
    """The wide inputs to prefetch, since the hardware's prefetcher stops at every page."""
    loads = (x for x in ordered(roots, lambda x: not x.is_wide) if x.fn is Fn.LOAD)
    return [f"in{x.slot}" for x in loads if schedule.program.inputs[x.slot].shape is Shape.WIDE]


def forward(schedule: Schedule) -> str:
    results, saved = schedule.program.results, schedule.stored
    loop = [
        "  const int threads = a.parts() == 1 ? a.workers() : 1;",
        "  const int64_t chunk = a.rows_a_task();",
        "#pragma omp parallel for schedule(dynamic, chunk) reduction(max : failed)"
        " num_threads(threads) if (threads > 1)",
        "  for (int64_t r = 0; r < a.rows; ++r) {",
    ]
    outputs = [f"out{i}" for i in range(len(results))]
    scope = _begin(schedule, "forward", loop, [(name, "float") for name in (*outputs, "saved")])
    clear = [f"*{name} = 0;" for name in outputs] + [f"saved[{i}] = 0;" for i in range(len(saved))]
    _skip_if_discarded(scope, schedule, clear)
    for index, reductions in enumerate(schedule.passes):
        summands = [x.args[0] for x in reductions]
        # The first pass waits for memory. Later ones find the row in the cache.
        _pass(scope, f"s{index}", reductions, _streams(schedule, summands) if index == 0 else [])
    targets = [*outputs, *(f"(saved + {i})" for i in range(len(saved)))]
    for name, x in zip(targets, [*results, *saved], strict=True):
        scope.write(f"*{name} = {scope[x]}[0];")
    return _end(scope)


def _pass(scope: Scope, name: str, reductions: list[Expr], streams: list[str]) -> None:
    """Prints one pass over the row: a state with a slot for each reduction, and three lambdas.

    `raise` corrects the sums for new maxima, `block` takes in one block of the row, and `merge`
    joins the states of two threads that share a row.
    """
    at = {x: f"at[{i}]" for i, x in enumerate(reductions)}
    maxima = {x: i for i, x in enumerate(reductions) if x.fn is Fn.SHIFT_MAX}
    sums = {x: f"sum{i}" for i, x in enumerate(reductions) if x.fn is not Fn.SHIFT_MAX}
    scope.hoist([x.args[0] for x in reductions], reductions[0].stage)
    state = f"State{name}"
    first = {Fn.SHIFT_MAX: "all(-kLargest)", Fn.MAX: "all(-kInf)"}
    scope.write(f"struct {state} {{ Floats at[{len(reductions)}]; }};")

    scope.write(f"auto raise_{name} = [&]({state}& s, const {state}& to) {{")
    inner = scope.inner()
    inner.names |= {x: f"s.{at[x]}" for x in reductions}
    inner.names |= {node(Fn.MAX_DELTA, x): f"(s.{at[x]} - to.{at[x]})" for x in maxima}
    new = {x: inner[corrected(x)] for x in sums if x.fn is Fn.RUNNING}
    new |= {x: f"to.{at[x]}" for x in maxima}
    inner.write(*(f"s.{at[x]} = {value};" for x, value in new.items()))
    scope.write("};")

    scope.write(f"auto block_{name} = [&]({state}& s, int64_t begin, int64_t end) {{")
    block = scope.inner()
    kept = {x.args[0]: f"block{i}[uint64_t(i - begin) / kCount]" for x, i in maxima.items()}
    if maxima:
        block.write(*(f"Floats block{i}[kBlock / kCount];" for i in maxima.values()), _EACH)
        inner = block.inner()
        for x, element in kept.items():
            inner.write(f"{element} = inside(part, {inner[x]}, -kInf);")
        block.write("});", f"{state} to = s;")
        for x, i in maxima.items():
            block.write(f"const Floats top{i} = top_of(block{i}, end - begin, s.{at[x]});")
            block.write(f"to.{at[x]} = top{i};")
            block.names[x] = f"top{i}"
        block.write(f"raise_{name}(s, to);")
    block.write(*(f"Floats {own} = {first.get(x.fn, 'Floats{}')};" for x, own in sums.items()))
    block.write(_EACH)
    inner = block.inner()
    inner.names |= kept
    inner.write(*(f"prefetch<0>({stream}, i + kBlock);" for stream in streams))

    def accumulate(scope: Scope, summands: list[str]) -> None:
        for (x, own), summand in zip(sums.items(), summands, strict=True):
            neutral = "-kInf" if x.fn is Fn.MAX else "0"
            scope.write(_combined(x, own, f"inside(part, {summand}, {neutral})"))

    _use(inner, [x.args[0] for x in sums], accumulate)
    block.write("});")
    for x, own in sums.items():
        across_lanes = "largest" if x.fn is Fn.MAX else "total"
        block.write(_combined(x, f"s.{at[x]}", f"{across_lanes}({own})"))
    scope.write("};")

    scope.write(f"auto merge_{name} = [&]({state}& s, {state} later) {{")
    inner = scope.inner()
    inner.write(f"{state} to = s;")
    inner.write(*(_combined(x, f"to.{at[x]}", f"later.{at[x]}") for x in maxima))
    inner.write(f"raise_{name}(s, to), raise_{name}(later, to);")
    inner.write(*(_combined(x, f"s.{at[x]}", f"later.{at[x]}") for x in sums))
    scope.write("};")

    start = ", ".join(first.get(x.fn, "Floats{}") for x in reductions)
    scope.write(f"const auto {name} = pass(a, {state}{{{{{start}}}}}, block_{name}, merge_{name});")
    scope.names |= {x: f"{name}.{at[x]}" for x in reductions}


def _use(scope: Scope, roots: list[Expr], use: Callable[[Scope, list[str]], None]) -> None:
    """Ends the body of a loop. It computes all the roots before they are used, since a store may
    be in place.
    """
    if shortcut := shortcut_for(roots):
        scope.write(f"if (__builtin_expect(!any(~{scope[shortcut.applies]}), 1)) {{")
        short = scope.inner()
        use(short, [short[x] for x in shortcut.values])
        short.write("return;")
        scope.write("}")
    use(scope, [scope[x] for x in roots])


def _combined(reduction: Expr, own: str, other: str) -> str:
    is_sum = reduction.fn in (Fn.SUM, Fn.RUNNING)
    return f"{own} += {other};" if is_sum else f"{own} = larger({own}, {other});"


def backward(schedule: Schedule) -> str:
    inputs, gradients = schedule.program.inputs, schedule.gradients
    loop = [
        "  const int64_t parts = a.parts();",
        "  const int64_t chunk = a.rows_a_task();",
        "#pragma omp parallel for schedule(static, chunk)"
        " num_threads(a.workers()) if (a.workers() > 1)",
        "  for (int64_t task = 0; task < a.rows * parts; ++task) {",
        "    const int64_t r = task / parts;",
        "    const int64_t begin = a.start(task % parts), end = a.start(task % parts + 1);",
    ]
    names = {i: f"{inputs[i].shape.value}{i}" for i in gradients}
    others = [
        ("saved", "const float"),
        *((f"tangent{i}", "const float") for i in schedule.tangents),
    ]
    others += [(name, _TYPES[inputs[i].dtype]) for i, name in names.items()]
    scope = _begin(schedule, "backward", loop, others)
    by_shape = {shape: [i for i in gradients if inputs[i].shape is shape] for shape in Shape}
    clear = [
        f"std::memset({names[i]} + begin, 0, (end - begin) * sizeof(*{names[i]}));"
        for i in by_shape[Shape.WIDE]
    ]
    clear += [f"if (!begin) *{names[i]} = 0;" for i in by_shape[Shape.ROW]]
    _skip_if_discarded(scope, schedule, clear)
    for index, x in enumerate(schedule.saved):
        scope.write(f"const Floats saved{index} = all(saved[{index}]);")
        scope.names[x] = f"saved{index}"
    scope.hoist(gradients.values(), math.inf)
    scope.write(
        *(f"if (!begin) *{names[i]} = {scope[gradients[i]]}[0];" for i in by_shape[Shape.ROW])
    )
    if along := by_shape[Shape.WIDE] + by_shape[Shape.COLUMN]:
        scope.write(_EACH)
        inner = scope.inner()
        streams = _streams(schedule, [gradients[i] for i in along])
        inner.write(*(f"prefetch<0>({stream}, i + {2 * _AHEAD});" for stream in streams))
        inner.write(*(f"prefetch<1>({names[i]}, i + {_AHEAD});" for i in by_shape[Shape.WIDE]))

        def store(scope: Scope, values: list[str]) -> None:
            for i, value in zip(along, values, strict=True):
                is_summed = inputs[i].shape is Shape.COLUMN
                earlier = f"load({names[i]} + i, part) + " if is_summed else ""
                scope.write(f"store({names[i]} + i, {earlier}{value}, part);")

        _use(inner, [gradients[i] for i in along], store)
        scope.write("});")
    return _end(scope)
