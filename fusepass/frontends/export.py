"""The same rules for exported programs and FX graph modules, and packaging for C++."""

import copy
import os
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from fusepass._torch import fakes, inductor, schemas
from fusepass._torch.modules import copy_graphs, graph_modules
from fusepass.codegen.config import inductor_config
from fusepass.engine.rewriting import rewrite_module
from fusepass.engine.settings import rewriting_options, split_options
from fusepass.graph.editor import function_of
from fusepass.options import Given, Options
from fusepass.reporting.report import findings_report
from fusepass.rules.context import Surroundings

Program = TypeVar("Program", ExportedProgram, GraphModule)
# The ATen operator for each method that rules insert and that does not return one tensor.
_QUERIES = {
    "size": torch.ops.aten.sym_size.int,
    "numel": torch.ops.aten.sym_numel.default,
    "split": torch.ops.aten.split_with_sizes.default,
}


def rewrite(program: Program, options: Given = None) -> Program:
    """A new program with the idioms rewritten. It shares its parameters with the original, which
    is not modified. Its `fusepass_report` attribute is the Report.
    """
    if not isinstance(program, (ExportedProgram, GraphModule)):
        raise TypeError(
            "fusepass.rewrite: program must be a torch.export.ExportedProgram or a "
            f"torch.fx.GraphModule, got {type(program).__name__}"
        )
    return _rewritten(program, rewriting_options("fusepass.rewrite", options), any_order=True)


def _rewritten(program: Program, settings: Options, any_order: bool) -> Program:
    source = program.graph_module if isinstance(program, ExportedProgram) else program
    module = copy_graphs(source)
    _adopt_export_metadata(module)
    # A program does not record which inputs need a gradient, so assume that all do.
    around = Surroundings(assume_gradients=True, any_order=any_order)
    outcome = rewrite_module(module, settings, around)
    result: Any = module
    if isinstance(program, ExportedProgram):
        _to_aten(module)
        result = _with_module(program, module)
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
    rewritten = _rewritten(program, replace(ours, kernels=True), any_order=False)
    return inductor.package(rewritten, None if path is None else os.fspath(path), patches)


def _adopt_export_metadata(module: GraphModule) -> None:
    """Export records a snapshot of each result. Dynamo records the tensor itself, so that an
    in-place operation has the same example as its target; do likewise.
    """
    for graph_module in graph_modules(module):
        for node in graph_module.graph.nodes:
            example = node.meta.get("val", node.meta.get("example_value"))
            is_operator = isinstance(node.target, torch._ops.OpOverload)
            written = schemas.written_arguments(node.target) if is_operator else []
            if written and written[0][0] == 0 and isinstance(example, torch.Tensor):
                example = node.args[0].meta.get("example_value", example)
            if example is not None:
                node.meta["example_value"] = example


def _to_aten(module: GraphModule) -> None:
    """Give each inserted Python-level call the ATen operators that export would have traced."""
    for graph_module in graph_modules(module):
        graph = graph_module.graph
        for node in list(graph.nodes):
            example = node.meta.pop("example_value", None)
            if node.op in ("call_function", "call_method") and "val" not in node.meta:
                node.meta["val"] = example
                is_python = not isinstance(node.target, torch._ops.OpOverload)
                if node.target in _QUERIES:
                    node.op, node.target = "call_function", _QUERIES[node.target]
                elif is_python and _holds_tensors(example) and not _is_tuple_item(node):
                    _retrace(node)
        graph_module.recompile()


def _holds_tensors(example: Any) -> bool:
    first = example[0] if isinstance(example, (tuple, list)) and example else example
    return isinstance(first, torch.Tensor)


def _is_tuple_item(node: Node) -> bool:
    source = node.args[0] if node.args else None
    return isinstance(source, Node) and isinstance(source.meta.get("val"), (tuple, list))


def _retrace(node: Node) -> None:
    inputs = node.all_input_nodes

    def call(*examples: Any) -> Any:
        given = dict(zip(inputs, examples, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), given.get)
        return function_of(node.target)(*args, **kwargs)

    examples = [source.meta["val"] for source in inputs]
    with fakes.mode_of(node.meta["val"]):
        traced = make_fx(call, pre_dispatch=True)(*examples)
    placeholders = traced.graph.find_nodes(op="placeholder")
    copies = dict(zip(placeholders, inputs, strict=True))
    with node.graph.inserting_before(node):
        result: Any = node.graph.graph_copy(traced.graph, copies)
    for copied in set(copies.values()) - set(inputs):
        copied.meta = node.meta | {"val": copied.meta["val"]}
    if not isinstance(result, Node):  # Our items of a tuple take theirs from the traced call's own.
        whole = result[0].args[0]
        for item in result:
            node.graph.erase_node(item)
        whole.meta["val"], result = node.meta["val"], whole
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)


def _with_module(program: ExportedProgram, module: GraphModule) -> ExportedProgram:
    """The program around a rewritten copy of its graph module."""
    signature = copy.deepcopy(program.graph_signature)
    outputs = module.graph.output_node().args[0]
    for spec, output in zip(signature.output_specs, outputs, strict=True):  # type: ignore[arg-type]
        if isinstance(output, Node):
            spec.arg.name = output.name
    return program._update(module, signature)
