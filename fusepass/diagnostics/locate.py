"""fusepass.locate: run a step uncompiled, and name the line where its NaN or inf was born."""

import inspect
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
from fusepass.engine import uncompiled
from fusepass.engine.rewriting import rewrite_module
from fusepass.engine.settings import split_options
from fusepass.graph import source
from fusepass.nonfinite import optimizers, refusals, wording
from fusepass.nonfinite.search import BadInput, find_cause
from fusepass.nonfinite.tape import Site, Tape, function_site, has_nan_or_inf, is_readable
from fusepass.patterns import REPAIR
from fusepass.reporting.findings import Origin, Rewrite
from fusepass.rules.context import Surroundings

_OPTIMIZER = inspect.getfile(torch.optim.Optimizer)
_COMPILING = 'torch.compile(..., backend="fusepass")'
_WITHOUT_KERNELS = 'torch.compile(..., backend="fusepass", options={"fusepass.kernels": False})'


def locate(fn: Function) -> Callable[..., Origin | None]:
    """locate(fn)(*args, **kwargs) runs the forward and the backward, and returns None if the
    results and gradients are finite. Tensors, gradients and random state are left as they were.
    """
    check_arguments("fusepass.locate", fn, None)
    fn = dynamo.uncompiled(fn)

    def run(*args: Any, **kwargs: Any) -> Origin | None:
        tape = Tape()
        with torch.compiler.set_stance("force_eager"):
            origin = _search(tape, fn, args, kwargs)
        any_order = tape.holds_a_gradient
        if origin and origin.phase != "optimizer":
            if repairs := _repairs(fn, args, kwargs, any_order):
                how = _WITHOUT_KERNELS if any_order else _COMPILING
                return replace(origin, hint=wording.advice(repairs, origin, how, any_order))
        return origin

    return run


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


def _search(tape: Tape, fn: Function, args: Any, kwargs: Any) -> Origin | None:
    with state.preserved(fn, args, kwargs) as leaves:
        args, kwargs, cut = state.detached_arguments(args, kwargs)
        given = state.named_arguments(fn, args, kwargs)
        names = {name: x for name, x in state.reachable(given | {"": fn}) if is_readable(x)}
        try:
            with tape.recording():
                results = _tensors_in(fn(*args, **kwargs))
        except Exception as error:
            results = refusals.refused_tensors(error) if refusals.may_be_about_nan(error) else []
            if not any(find_cause(tape, x) for x in results):
                raise
        causes = (find_cause(tape, x, x.numel() == 1) for x in results)
        cause = next(filter(None, causes), None)
        if cause is None:
            with tape:
                _backward(results)
            gradients = (x.grad for x in (*leaves.values(), *cut.values()) if x.grad is not None)
            cause = next(filter(None, (find_cause(tape, x, True) for x in gradients)), None)
        if cause:
            return wording.origin_of(cause, names, function_site("input", fn))
        return _in_what_it_wrote(tape, dict(state.reachable(given | {"": fn})), names)


def _in_what_it_wrote(
    tape: Tape, reached: dict[str, Any], names: dict[str, Tensor]
) -> Origin | None:
    """A step may give finite results, and yet spoil a parameter or a running statistic."""
    modules = (x for x in reached.values() if isinstance(x, torch.nn.Module))
    buffers = {id(buffer) for module in modules for buffer in module.buffers(recurse=False)}
    for name, x in reached.items():
        if not is_readable(x) or not (id(x) in buffers or (x.is_leaf and x.requires_grad)):
            continue
        writer, cause = tape.last_writer(x), find_cause(tape, x)
        was_bad = isinstance(cause, BadInput) and cause.saved.view.is_set_to(x.detach())
        if writer is None or cause is None or was_bad:
            continue
        origin = wording.origin_of(cause, names, writer.site)
        if id(x) in buffers:
            return wording.of_a_statistic(origin, name, writer.site.stack)
        for optimizer in (y for y in reached.values() if isinstance(y, torch.optim.Optimizer)):
            is_its_own = any(x is y for y in optimizers.parameters_of(optimizer))
            if is_its_own and not isinstance(cause, BadInput) and _is_in_a_step(cause.record.site):
                return optimizers.origin_in(optimizer, x, name, cause.record.site)
        return origin
    return None


def _is_in_a_step(site: Site) -> bool:
    """Whether an optimizer's own code made the call, and not a closure that it was given."""
    files = [file for file, _ in site.stack]
    inside = files[files.index(_OPTIMIZER) :] if _OPTIMIZER in files else []
    return bool(inside) and all(map(source.is_machinery, inside))


def _repairs(fn: Function, args: Any, kwargs: Any, any_order: bool) -> list[Rewrite]:
    """The repairs that fusepass would make, provided that they make the whole step finite."""
    found: list[Rewrite] = []

    def rewrite(module: GraphModule, _: Any) -> Any:
        around = Surroundings(torch.is_grad_enabled(), any_order=any_order)
        rewrites = rewrite_module(module, split_options(None)[0], around).findings.rewrites
        found.extend(each for each in rewrites if each.effect == REPAIR)
        return uncompiled.runnable(module)

    with suppress(Exception), state.preserved(fn, args, kwargs) as leaves, dynamo.side_compile():
        args, kwargs, cut = state.detached_arguments(args, kwargs)
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            results = _tensors_in(torch.compile(fn, backend=rewrite)(*args, **kwargs))
        _backward(results)
        gradients = [x.grad for x in (*leaves.values(), *cut.values())]
        if not any(map(has_nan_or_inf, [*results, *gradients, *leaves.values()])):
            return found
    return []
