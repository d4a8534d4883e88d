"""The same rules for exported programs and FX graph modules, and packaging for C++."""

import os
from typing import Any, TypeVar

from torch.export import ExportedProgram
from torch.fx import GraphModule

from fusepass._torch import inductor
from fusepass._torch.modules import copy_graphs
from fusepass.codegen.config import inductor_config
from fusepass.engine.rewriting import rewrite_module
from fusepass.engine.settings import rewriting_options, split_options
from fusepass.frontends import exported
from fusepass.options import Given
from fusepass.reporting.report import findings_report
from fusepass.rules.context import Surroundings

Program = TypeVar("Program", ExportedProgram, GraphModule)


def rewrite(program: Program, options: Given = None) -> Program:
    """A new program with the idioms rewritten. It shares its parameters with the original, which
    is not modified. Its `fusepass_report` attribute is the Report.
    """
    if not isinstance(program, (ExportedProgram, GraphModule)):
        raise TypeError(
            "fusepass.rewrite: program must be a torch.export.ExportedProgram or a "
            f"torch.fx.GraphModule, got {type(program).__name__}"
        )
    settings = rewriting_options("fusepass.rewrite", options)
    source = program.graph_module if isinstance(program, ExportedProgram) else program
    module = copy_graphs(source)
    exported.adopt_export_metadata(module)
    # A program does not record which inputs need a gradient, so assume that all do.
    outcome = rewrite_module(module, settings, Surroundings(assume_gradients=True))
    result: Any = module
    if isinstance(program, ExportedProgram):
        exported.to_aten(module)
        result = exported.with_module(program, module)
    result.fusepass_report = findings_report(outcome.findings)
    return result


def aoti_package(
    program: ExportedProgram, path: str | os.PathLike[str] | None = None, options: Given = None
) -> str:
    """Rewrite the program, compile it with AOTInductor and our kernels, and return the path of the
    .pt2 package, which needs neither fusepass nor Python. `options` are those of torch.compile.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            "fusepass.aoti_package: program must be a torch.export.ExportedProgram, "
            f"got {type(program).__name__}"
        )
    ours, rest = split_options(options)
    patches = inductor_config(ours, inductor.checked_options(None, rest))
    rewritten = rewrite(program, {k: v for k, v in (options or {}).items() if k not in rest})
    return inductor.package(rewritten, None if path is None else os.fspath(path), patches)
