"""fusepass.locate: run a step uncompiled, and name the line where its NaN or inf was born."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fusepass._torch import dynamo
from fusepass.diagnostics import state
from fusepass.diagnostics.explain import Function, check_arguments
from fusepass.engine.rewriting import rewrite_module
from fusepass.engine.settings import split_options
from fusepass.nonfinite import wording
from fusepass.nonfinite.search import find_cause
from fusepass.nonfinite.tape import Tape, function_site, has_nan_or_inf, is_readable
from fusepass.patterns import CONVENTION, REPAIR
from fusepass.reporting.findings import Origin, Rewrite
from fusepass.rules.context import Surroundings


def locate(fn: Function) -> Callable[..., Origin | None]:
    """locate(fn)(*args, **kwargs) runs the forward and the backward, and returns None if the
    results and gradients are finite. Tensors, gradients and random state are left as they were.
    """
    check_arguments("fusepass.locate", fn, None)
    fn = dynamo.uncompiled(fn)

    def run(*args: Any, **kwargs: Any) -> Origin | None:
        with torch.compiler.set_stance("force_eager"):
            origin = _search(fn, args, kwargs)
        if origin and (repairs := _repairs(fn, args, kwargs, origin)):
            return replace(origin, hint=_advice(repairs))
        return origin

    return run


def _advice(repairs: list[Rewrite]) -> str:
    rules = list(dict.fromkeys(each.rule for each in repairs))[:3]
    hint = f'torch.compile(..., backend="fusepass") repairs this, by {" and ".join(rules)}'
    if any(CONVENTION in each.summary for each in repairs):
        return f"{hint}. The slope at the edge then counts as 0. {CONVENTION}"
    return hint


def _tensors_in(result: Any) -> list[Tensor]:
    """Looks inside containers and the user's own classes, but skips a module's weights."""
    found = (x for _, x in state.reachable({"": result}) if is_readable(x))
    return [x for x in found if not isinstance(x, torch.nn.Parameter)]


def _backward(results: list[Tensor]) -> None:
    """Starts from the scalar results if there are any, else from every finite element."""
    roots = [x for x in results if x.requires_grad and x.grad_fn]
    roots = [x for x in roots if x.numel() == 1] or roots
    generator = torch.Generator().manual_seed(0)  # with all ones, a softmax has no gradient
    weights = []
    for x in roots:
        weight = torch.rand(x.shape, generator=generator).to(x) + 0.5 if x.numel() > 1 else 1
        weights.append(torch.ones_like(x) * weight * x.isfinite())
    try:
        torch.autograd.backward(roots, weights)
    except RuntimeError as error:
        if "a second time" not in str(error):  # the function has run its own backward
            raise


def _search(fn: Function, args: Any, kwargs: Any) -> Origin | None:
    with state.preserved(fn, args, kwargs) as leaves:
        args, kwargs, cut = state.detached_arguments(args, kwargs)
        tape, given = Tape(), state.named_arguments(fn, args, kwargs)
        names = {name: x for name, x in state.reachable(given | {"": fn}) if is_readable(x)}
        with tape.recording():
            results = _tensors_in(fn(*args, **kwargs))
        causes = (find_cause(tape, x, x.numel() == 1) for x in results)
        cause = next(filter(None, causes), None)
        if cause is None:
            with tape:
                _backward(results)
            gradients = (x.grad for x in (*leaves.values(), *cut.values()) if x.grad is not None)
            cause = next(filter(None, (find_cause(tape, x, True) for x in gradients)), None)
        return wording.origin_of(cause, names, function_site("input", fn)) if cause else None


def _repairs(fn: Function, args: Any, kwargs: Any, origin: Origin) -> list[Rewrite]:
    """The repairs that fusepass would make, provided that they make the whole step finite."""
    found: list[Rewrite] = []

    def rewrite(module: GraphModule, _: Any) -> Any:
        around = Surroundings(torch.is_grad_enabled())
        rewrites = rewrite_module(module, split_options(None)[0], around).findings.rewrites
        found.extend(each for each in rewrites if each.effect == REPAIR)
        return module.forward

    with suppress(Exception), state.preserved(fn, args, kwargs) as leaves, dynamo.side_compile():
        args, kwargs, cut = state.detached_arguments(args, kwargs)
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            results = _tensors_in(torch.compile(fn, backend=rewrite)(*args, **kwargs))
        _backward(results)
        gradients = [x.grad for x in (*leaves.values(), *cut.values())]
        own = [each for each in found if (each.file, each.line) == (origin.file, origin.line)]
        if not any(map(has_nan_or_inf, [*results, *gradients])):
            return own or found
    return []
