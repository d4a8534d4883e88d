"""The torch.compile backend: rewrite Dynamo's graph, then hand it to Inductor."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch.fx import GraphModule

from fusepass._torch import dynamo, inductor, mask_capture
from fusepass.context import Surroundings, warn_once
from fusepass.diagnostics import dumps, recording
from fusepass.diagnostics.report import GraphBreak
from fusepass.diagnostics.splits import Ends
from fusepass.findings import Findings
from fusepass.graph import source
from fusepass.inductor_lowerings import inductor_config, stock_config
from fusepass.options import Options, is_disabled_by_environment, split_options
from fusepass.rewriting import rewrite_module


class Backend:
    """Called by Dynamo once for each graph. Pass it as `torch.compile(fn, backend=...)`."""

    def __init__(self, recorder: recording.Recorder | None = None) -> None:
        self._recorder = recorder
        self._used_cuda_graphs = False

    @property
    def prepared(self) -> "Backend":
        """Dynamo's hooks must be in place before it traces, and an import patches nothing. So they
        go in when torch looks the backend up: through the entry point, or by asking its name.
        """
        if not is_disabled_by_environment():
            mask_capture.MASK_CAPTURE.install()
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
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        ours, rest = split_options(options)
        patches = inductor.checked_options(mode, rest)
        self._used_cuda_graphs |= inductor.uses_cuda_graphs(patches)
        if ours.disable:
            return inductor.compile_graph(gm, inputs, patches)
        source.attribute_to_caller(gm.graph, dynamo.frame_identity())
        recorders = self.prepared._recorders(ours)
        record = recording.describe(gm) if recorders else recording.GraphRecord()
        ends = Ends.of(gm, record.graph_break) if recorders else None
        compiled = _compile(gm, inputs, ours, patches, record, recorders)
        for recorder in recorders:
            compiled = recorder.add(record, ends, compiled) if ends else compiled
        return compiled

    def _recorders(self, options: Options) -> list[recording.Recorder]:
        recorders = [self._recorder] if self._recorder else list(recording.listeners)
        return [*recorders, dumps.dumper_for(options.dump_dir)] if options.dump_dir else recorders

    def captures_masks(self, options: Mapping[str, Any] | None) -> bool:
        ours = _usable(options)
        return ours is not None and "mask" not in ours.exclude

    def note_graph_break(
        self, place: tuple[str, int, str] | None, options: Mapping[str, Any] | None
    ) -> None:
        if place and (ours := _usable(options)):
            for recorder in self._recorders(ours):
                recorder.add_graph_break(GraphBreak(*place))

    def reset(self) -> None:
        """Called by torch.compiler.reset()."""
        if self._used_cuda_graphs:
            inductor.reset_cuda_graphs()

    def __repr__(self) -> str:
        return "fusepass.backend"


def _usable(options: Mapping[str, Any] | None) -> Options | None:
    try:
        ours = split_options(options)[0]
    except (TypeError, ValueError):
        return None  # raised to the user when the backend is called
    return None if ours.disable else ours


def _compile(
    gm: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    patches: dict[str, Any],
    record: recording.GraphRecord,
    recorders: list[recording.Recorder],
) -> Callable[..., Any]:
    outcome = rewrite_module(gm, options, Surroundings(torch.is_grad_enabled()))
    on_code = record.add_code if any(recorder.wants_code for recorder in recorders) else None

    stock = stock_config(patches)

    def fall_back(error: Exception) -> dict[str, Any]:
        problem = f"{type(error).__name__}: {error}".partition("\n")[0]
        warn_once("compile", f"left a graph to stock Inductor, as ours failed with {problem}")
        return stock

    def hand_over(findings: Findings, config: dict[str, Any]) -> Callable[..., Any]:
        try:
            mask_capture.release_leftovers(gm)
        except RestartAnalysis:
            # The next trace breaks the graph at these masks, and never sees why.
            for recorder, miss in product(recorders, findings.misses):
                if miss.family == "mask":
                    recorder.add_miss(miss)
            raise
        record.findings, record.kernels = findings, []
        record.after = recording.as_text(gm) if recorders else ""
        return inductor.compile_graph(gm, inputs, config, on_code, fall_back)

    try:
        return hand_over(outcome.findings, inductor_config(options, patches))
    except RestartAnalysis:
        raise
    except Exception as error:
        outcome.undo()
        compiled = hand_over(Findings(misses=outcome.findings.misses), stock)
        fall_back(error)
        return compiled


backend = Backend()
