"""Runs a generated loss through fusepass, and gives what the judge objects to."""

import warnings

import torch
from helpers import Rewriter

from fusepass import log
from oracle import stock
from oracle.loss_judge import LossJudge

CHUNK_MB = 0.004  # a few rows


def _options(loss):
    return {"fusepass.numerics": loss.numerics, "fusepass.chunk_mb": CHUNK_MB}


def _objections(loss, misses, **settings):
    log._warned.clear()
    with (
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        judge = LossJudge(loss)
        compiled = torch.compile(judge.fn, dynamic=loss.is_dynamic, **settings)
        try:
            got = judge.run(compiled, loss.arguments())
        except Exception as error:
            return [f"raised {' '.join(repr(error).split()):.300}"]
        found = [f"warned {w.message!s:.300}" for w in caught if "fusepass:" in str(w.message)]
        return found + list(judge.breaches(got, loss.numerics == "strict", misses))


def as_graph(loss, rules):
    """The rewritten graph runs eagerly. `rules` gains those that fired."""
    record = Rewriter(_options(loss))
    found = _objections(loss, record.misses, backend=record.__call__)
    rules |= record.rules
    return found


def through_inductor(loss, rules):
    """The real backend. A run of the rewritten graph tells which repairs it reports as withheld."""
    record = Rewriter(_options(loss))
    _objections(loss, record.misses, backend=record.__call__)
    rules |= record.rules
    found = _objections(loss, record.misses, backend="fusepass", options=_options(loss))
    theirs = set(map(_without_numbers, through(loss, "inductor"))) if found else ()
    return [
        objection + (" (so does stock Inductor)" if is_shared else "")
        for objection in found
        for is_shared in [_without_numbers(objection) in theirs]
        if not (is_shared and stock.excuses(objection, loss.source))
    ]


def through(loss, backend):
    """Another backend, of which no repair is expected. With a sound one, this tests the judge."""
    found = _objections(loss, (), backend=backend)
    return [objection for objection in found if "a repair is missing" not in objection]


def _without_numbers(objection):
    place, _, problem = objection.partition(" = ")
    return place.partition("[")[0], problem.partition(" ")[2].partition(";")[0]
