"""The torch.compile backend: rewrite Dynamo's graph, then hand it to Inductor."""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch.fx import Graph, GraphModule

from fusepass import inductor_lowerings
from fusepass._torch import autograd, double_backward, dynamo, inductor
from fusepass._torch.modules import copy_graphs
from fusepass.codegen.config import PATCHES as CODEGEN_PATCHES
from fusepass.codegen.config import inductor_config, stock_config
from fusepass.codegen.listing import kernels_in
from fusepass.deferred import entering, outputs, sites
from fusepass.deferred.lines import AtTheirLines
from fusepass.engine import ddp, mask_capture, uncompiled
from fusepass.engine.rewriting import Outcome, rewrite_module
from fusepass.engine.settings import split_options
from fusepass.graph import source
from fusepass.graph.names import op_of
from fusepass.graph.table import COMPARISONS, LAYERS
from fusepass.listeners import Compiled, Finish, Listener, listeners_for
from fusepass.log import headline, warn_once
from fusepass.nonfinite.watch import Watch
from fusepass.options import Given, Options, is_disabled_by_environment
from fusepass.reporting.findings import Findings, GraphBreak, GraphRecord
from fusepass.rows.sites import SITES
from fusepass.rules.context import Surroundings
from fusepass.sharding.wholes import has_dtensors

# Every patch of torch. Each is installed when its feature is first needed.
PATCHES = (
    mask_capture.MASK_CAPTURE,
    *CODEGEN_PATCHES,
    dynamo.SIDE_COMPILES,
    entering.DEFERRED_INPUTS,
    uncompiled.OWN_FUNCTIONS,
    ddp.WHOLE_GRAPHS,
)
_NO_COMPILER = (
    "found no working C++ compiler, so graphs that need one are repaired and run uncompiled. "
    "Install one for the speed, or set FUSEPASS_KERNELS=0 to choose this"
)
_DOUBLE_BACKWARD = (
    'fusepass: for derivatives of any order, compile with options={"fusepass.kernels": False}, or '
    "set FUSEPASS_KERNELS=0. The repairs still apply."
)


class Backend:
    """Called by Dynamo once for each graph. Pass it as `torch.compile(fn, backend=...)`."""

    def __init__(self, listener: Listener | None = None) -> None:
        self._listener = listener
        self._used_cuda_graphs = False

    @property
    def prepared(self) -> "Backend":
        """This backend, with its Dynamo patches installed. They must precede tracing, and importing
        fusepass patches nothing. So the entry point and `__name__`, which torch reads, use this.
        """
        if not is_disabled_by_environment():
            mask_capture.MASK_CAPTURE.install()
            uncompiled.OWN_FUNCTIONS.install()
            ddp.WHOLE_GRAPHS.install()
        return self

    @property
    def __name__(self) -> str:
        self.prepared  # noqa: B018
        return "fusepass"

    def __call__(
        self,
        gm: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Given = None,
        name: str | None = None,
    ) -> Compiled:
        ours, rest = split_options(options)
        patches = inductor.checked_options(mode, rest)
        self._used_cuda_graphs |= inductor.uses_cuda_graphs(patches)
        if ours.disable:
            # Whoever turned kernels off may need a second derivative, which Inductor lacks.
            if not ours.kernels:
                return uncompiled.runnable(gm)
            return _in_inductor(gm, inputs, patches)
        if ours.kernels and inductor.lacks_compiler_for(gm, patches):
            warn_once("no compiler", _NO_COMPILER)
            # The other ranks may have a compiler, and all must rewrite DTensors alike.
            ours = replace(ours, kernels=has_dtensors(gm))
        source.attribute_to_caller(gm.graph, dynamo.frame_identity())
        listeners = listeners_for(ours, self.prepared._listener)
        compiled = _deferring(gm, inputs, ours, patches, listeners)
        compiled = compiled or _observed(gm, inputs, ours, patches, listeners)
        dynamo.guard_whole_sizes_of_dtensors()
        is_a_piece = dynamo.is_a_piece_for_ddp(gm)
        return entering.with_ordinary_inputs(compiled) if is_a_piece else compiled

    def run_on_deferred(self, gm: GraphModule, options: Given) -> Compiled | None:
        """For a graph that is given deferred logits. If it is only a loss, it is repaired and not
        compiled, so that its reductions become heads as those of uncompiled code do.
        """
        ours = _options_if_enabled(options)
        has_layers = any(op_of(node) in LAYERS for node in gm.graph.nodes) or any(gm.children())
        if ours is None or has_layers or not sites.is_allowed(ours):
            return None
        source.attribute_to_caller(gm.graph, dynamo.frame_identity())
        listeners = listeners_for(ours, self._listener)
        record, finishes = _begin(gm, ours, listeners)
        as_written, compares = copy_graphs(gm), any(op_of(n) in COMPARISONS for n in gm.graph.nodes)
        record.findings = rewrite_module(gm, ours, Surroundings(torch.is_grad_enabled())).findings
        record.after = _as_text(gm) if listeners else ""

        def run(*inputs: Any) -> Any:
            # A rule rounds in its own way, and an element may be compared with itself.
            is_exact = compares and entering.may_hold_elements(inputs)
            return AtTheirLines(as_written if is_exact else gm).run(*inputs)

        return reduce(lambda run, finish: finish(run), finishes, run)

    def captures_masks(self, options: Given) -> bool:
        ours = _options_if_enabled(options)
        return ours is not None and "mask" not in ours.exclude

    def keeps_functions(self, options: Given) -> bool:
        """Whether an autograd.Function must stay out of the graph."""
        with suppress(TypeError, ValueError):  # raised to the user when the backend is called
            return not split_options(options)[0].kernels
        return False

    def note_graph_break(self, place: tuple[str, int, str] | None, options: Given) -> None:
        if place and (ours := _options_if_enabled(options)):
            for listener in listeners_for(ours, self._listener):
                listener.add_graph_break(GraphBreak(*place))

    def reset(self) -> None:
        """Called by torch.compiler.reset()."""
        if self._used_cuda_graphs:
            inductor.reset_cuda_graphs()

    def __repr__(self) -> str:
        return "fusepass.backend"


def _options_if_enabled(options: Given) -> Options | None:
    try:
        ours = split_options(options)[0]
    except (TypeError, ValueError):
        return None  # raised to the user when the backend is called
    return None if ours.disable else ours


def _deferring(
    gm: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    patches: dict[str, Any],
    listeners: list[Listener],
) -> Compiled | None:
    """None if the graph returns no logits that are worth deferring."""
    # Only Dynamo's own callers are known to cope with a deferred tensor.
    split = outputs.split_of(gm, options) if dynamo.current_translator() else None
    if split is None:
        return None
    original, gm.graph = gm.graph, split.graph
    try:
        compiled = _observed(gm, inputs, options, patches, listeners, split.check_it_saves)
    except outputs.NeededWhole as why:
        gm.graph = original
        for listener in listeners:
            listener.add_miss(why.miss)
        return None
    return split.around(compiled, sites.Site(options, listeners))


def _begin(
    gm: GraphModule, options: Options, listeners: list[Listener]
) -> tuple[GraphRecord, list[Finish]]:
    place = dynamo.graph_break(gm)
    record = GraphRecord(
        dynamo.frame_name(), dynamo.frame_identity(), GraphBreak(*place) if place else None
    )
    record.options = options
    record.before = _as_text(gm) if listeners else ""
    return record, [listener.begin(gm, record) for listener in listeners]


def _observed(
    gm: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    patches: dict[str, Any],
    listeners: list[Listener],
    check: Callable[[Graph], None] = lambda _: None,
) -> Compiled:
    """Compiles a graph under the eyes of the listeners and the watch. `check` may reject it."""
    record, finishes = _begin(gm, options, listeners)
    reports = [each.add_origin for each in listeners]
    runs_kernels = options.kernels and inductor.can_call_list_operators(patches)
    around = Surroundings(torch.is_grad_enabled(), runs_kernels=runs_kernels)
    watch = Watch(gm, options, bool(record.graph_break), reports) if options.watch else None
    patches = patches | (watch.inductor_options if watch else {})
    outcome = rewrite_module(gm, options, around)
    check(gm.graph)
    if options.kernels:
        with double_backward.noted(_DOUBLE_BACKWARD):
            compiled = _compile(gm, inputs, options, patches, record, listeners, outcome, watch)
    else:
        _settle(gm, outcome.findings, record, listeners, watch)
        dynamo.compile_again_for_forward_mode()
        compiled = uncompiled.runnable(gm)
    compiled = watch.around(compiled) if watch else compiled
    return reduce(lambda run, finish: finish(run), finishes, compiled)


def _settle(
    gm: GraphModule,
    findings: Findings,
    record: GraphRecord,
    listeners: list[Listener],
    watch: Watch | None,
) -> None:
    """Records the graph that is to run, unless Dynamo must trace it again."""
    try:
        mask_capture.release_leftovers(gm)
    except RestartAnalysis:
        # Dynamo traces again and breaks the graph at these masks, so say why now.
        for listener, miss in product(listeners, findings.misses):
            if miss.family == "mask":
                listener.add_miss(miss)
        raise
    if watch:
        watch.set_program(gm)
    record.findings, record.kernels = findings, []
    record.after = _as_text(gm) if listeners else ""


def _compile(
    gm: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    patches: dict[str, Any],
    record: GraphRecord,
    listeners: list[Listener],
    outcome: Outcome,
    watch: Watch | None,
) -> Compiled:
    inductor_lowerings.register()
    for listener, (site, place) in product(listeners, outcome.sites):
        SITES[site].report_to(listener, place)

    stock = stock_config(patches)

    def add_code(phase: str, module: GraphModule, module_source: str) -> None:
        record.kernels += kernels_in(module_source, phase)
        record.kernels += inductor_lowerings.row_kernels_in(module, phase)

    def fall_back(problem: str) -> dict[str, Any]:
        warn_once("compile", f"left a graph to stock Inductor, as ours failed with {problem}")
        return stock

    def send_to_inductor(findings: Findings, config: dict[str, Any]) -> Compiled:
        _settle(gm, findings, record, listeners, watch)
        on_code = add_code if any(listener.wants_code for listener in listeners) else None
        return _in_inductor(gm, inputs, config, on_code, lambda e: fall_back(headline(e)))

    problems: list[str] = []
    ours = _attempt(
        lambda: send_to_inductor(outcome.findings, inductor_config(options, patches)), problems
    )
    if ours:
        return ours
    # Inductor may have failed on this rank alone, which must still make the others' collectives.
    if outcome.changes_dtensors and (
        traced := _attempt(lambda: inductor.traced_only(gm, inputs), [])
    ):
        warn_once(
            "compile", f"runs a graph on DTensors uncompiled, as Inductor failed with {problems[0]}"
        )
        return traced
    outcome.undo()
    compiled = send_to_inductor(Findings(misses=outcome.findings.misses), stock)
    fall_back(problems[0])
    return compiled


def _in_inductor(gm: GraphModule, inputs: Sequence[Any], *settings: Any) -> Compiled:
    def compile_piece(piece: GraphModule, examples: Sequence[Any]) -> Any:
        return inductor.compile_graph(piece, examples, *settings)

    compiled: Compiled = ddp.compile_in_pieces(gm, inputs, compile_piece)
    return compiled


def _attempt(compile_it: Callable[[], Compiled], problems: list[str]) -> Compiled | None:
    with autograd.modes_restored():
        try:
            return compile_it()
        except RestartAnalysis:
            raise
        except Exception as error:
            problems.append(headline(error))
        gc.collect()  # A block that the failed trace never left restores its modes once freed.
    return None


def _as_text(module: GraphModule) -> str:
    return str(module.print_readable(print_output=False))


backend = Backend()
