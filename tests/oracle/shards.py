"""Runs programs through fusepass, and yields what the judge objects to."""

import warnings
from functools import cache

import torch

import fusepass
from fusepass.engine.rewriting import rewrite_module
from fusepass.options import Options
from fusepass.rules.context import Surroundings
from oracle import losses, stock
from oracle.judge import Judge, collect
from oracle.programs import backward
from oracle.rows import Loss


class BothNumerics:
    """A Dynamo backend that rewrites one trace both ways, since tracing takes most of the time."""

    def __init__(self):
        self.numerics, self.rules, self.misses = "stable", set(), []

    def __call__(self, gm, inputs):
        variants = {}
        for numerics in ("stable", "strict"):
            outcome = rewrite_module(gm, Options(numerics), Surroundings(runs_kernels=True))
            self.rules |= {rewrite.rule for rewrite in outcome.findings.rewrites}
            self.misses += outcome.findings.misses if numerics == "stable" else []
            variants[numerics] = torch.fx.GraphModule(gm, gm.graph).forward
            outcome.undo()
        return lambda *args: variants[self.numerics](*args)


def as_graphs(program, backend=None):
    """The rewritten graph runs eagerly, in both numerics. A loss names its own numerics."""
    backend = backend or BothNumerics()
    if isinstance(program, Loss):
        yield from (f"{program}\n{found}" for found in losses.as_graph(program, backend.rules))
        return
    judge = Judge(program)
    compiled = torch.compile(judge.fn, backend=backend.__call__, dynamic=program.seed % 8 == 0)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for backend.numerics in ("stable", "strict"):
            got = judge.run(compiled, program.arguments())
            for breach in judge.breaches(got, backend.numerics == "strict", misses=backend.misses):
                yield f"{program}\n{backend.numerics}: {breach} {sorted(backend.rules)}"


def _observed(functions, programs, compile):
    """For each program: its results as they are after the backward, and all else that one sees."""

    # Not a loop, since a graph break in one would leave every program to be compiled alone.
    calls = ", ".join(f"f{i}(*arguments[{i}])" for i in range(len(functions)))
    together = eval(f"lambda arguments: [{calls}]", {f"f{i}": f for i, f in enumerate(functions)})

    arguments = [program.arguments() for program in programs]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        outputs = compile(together)(arguments)
    tensors = [[*given, *returned] for given, returned in zip(arguments, outputs, strict=True)]
    before = [[t.detach().clone() for t in own] for own in tensors]
    backward([out for returned in outputs for out in returned])
    for given, returned, own, copies in zip(arguments, outputs, tensors, before, strict=True):
        storages = [t.untyped_storage().data_ptr() for t in own]
        yield (
            collect(returned, given),
            {
                "what the backward overwrote": [
                    i
                    for i, (t, copy) in enumerate(zip(own, copies, strict=True))
                    if not ((t == copy) | (t.isnan() & copy.isnan())).all()
                ],
                "aliasing": [storages.index(storage) for storage in storages],
                "strides": [
                    [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1] for t in own
                ],
                "requires_grad": [t.requires_grad for t in own],
            },
        )


def through_inductor(programs, backend=fusepass.backend):
    """Many programs in one graph, since each run of the C++ compiler takes seconds."""
    torch.compiler.reset()
    judges = [Judge(program) for program in programs]
    functions = [judge.fn for judge in judges]
    eager = _observed(functions, programs, lambda fn: fn)
    ours = list(_observed(functions, programs, lambda fn: torch.compile(fn, backend=backend)))
    for judge, (got, seen), (_, expected) in zip(judges, ours, eager, strict=True):

        @cache
        def theirs(judge=judge):
            torch.compiler.reset()
            return next(_observed([judge.fn], [judge.program], torch.compile))

        for breach in judge.breaches(got, theirs=lambda theirs=theirs: theirs()[0]):
            yield f"{judge.program}\nInductor: {breach}"
        for fact, want in expected.items():
            if seen[fact] == want:
                continue
            objection = f"{fact} is {seen[fact]}, not {want}"
            if seen[fact] != theirs()[1][fact]:
                yield f"{judge.program}\nInductor: {objection}"
            elif not stock.excuses(objection, judge.program.source):
                yield f"{judge.program}\nInductor: {objection} (so does stock Inductor)"
