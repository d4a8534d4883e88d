"""The same rules for TorchScript. Its machinery is imported on first use, as it is deprecated."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fusepass.compiler import backend
from fusepass.engine.rewriting import rewrite_module
from fusepass.engine.settings import rewriting_options, split_options
from fusepass.log import warn_once
from fusepass.options import Given
from fusepass.reporting.findings import Findings
from fusepass.reporting.report import findings_report
from fusepass.rules.context import Surroundings

__all__ = ["compile", "rewrite"]


def _check(caller: str, scripted: Any) -> None:
    if not hasattr(torch.jit, "script"):
        raise RuntimeError(
            f"{caller}: torch {torch.__version__} has removed torch.jit.script, save and load; "
            "use fusepass.rewrite on an exported program, or torch 2.14"
        )
    if not isinstance(scripted, (torch.jit.ScriptModule, torch.jit.ScriptFunction)):
        raise TypeError(
            f"{caller}: scripted must be a torch.jit.ScriptModule or torch.jit.ScriptFunction, "
            f"got {type(scripted).__name__}; use torch.jit.script or torch.jit.trace first"
        )


def rewrite(scripted: Any, options: Given = None) -> Any:
    """A copy of a scripted, traced or loaded module or function, with the idioms rewritten in
    plain ATen operations. Its `fusepass_report` attribute is the Report.
    """
    _check("fusepass.jit.rewrite", scripted)
    settings = rewriting_options("fusepass.jit.rewrite", options)
    from fusepass.frontends import torchscript

    findings = Findings()

    def rewrite_block(module: torch.fx.GraphModule, around: Surroundings) -> bool:
        found = rewrite_module(module, settings, around).findings
        findings.rewrites += found.rewrites
        findings.misses += found.misses
        return bool(found.rewrites)

    result = torchscript.rewritten_copy(scripted, rewrite_block, findings.misses)
    vars(result)["fusepass_report"] = findings_report(findings)
    return result


def compile(scripted: Any, options: Given = None) -> Callable[..., Any]:
    """A callable that runs a ScriptModule or ScriptFunction on fusepass's fused kernels.

    It shares the module's parameters, so it can be trained. `options` are those of torch.compile.
    """
    _check("fusepass.jit.compile", scripted)
    split_options(options)
    from fusepass.frontends import script_to_python

    try:
        return script_to_python.through_python(
            scripted, partial(torch.compile, backend=backend, options=dict(options or {}))
        )
    except script_to_python.Unsupported as construct:
        warn_once(str(construct), f"left a scripted program uncompiled, because of {construct}")
        return scripted
