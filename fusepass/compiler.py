"""The torch.compile backend: rewrite Dynamo's graph, then hand it to Inductor."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch.fx import GraphModule

from fusepass._torch import inductor, mask_capture
from fusepass.context import Surroundings, warn_once
from fusepass.diagnostics import dumps, recording
from fusepass.diagnostics.splits import Ends
from fusepass.findings import Findings
from fusepass.inductor_lowerings import inductor_config
from fusepass.options import Options, split_options
from fusepass.rewriting import rewrite_module

mask_capture.install()


class Backend:
    """Called by Dynamo once for each graph. Pass it as `torch.compile(fn, backend=...)`."""

    __name__ = "fusepass"

    def __init__(self, recorder: recording.Recorder | None = None) -> None:
        self._recorder = recorder
        self._used_cuda_graphs = False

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
        recorders = [self._recorder] if self._recorder else list(recording.listeners)
        if ours.dump_dir:
            recorders.append(dumps.dumper_for(ours.dump_dir))
        record = recording.describe(gm) if recorders else recording.GraphRecord()
        ends = Ends.of(gm, record.graph_break) if recorders else None
        compiled = _compile(gm, inputs, ours, inductor_config(ours, patches), record, recorders)
        for recorder in recorders:
            compiled = recorder.add(record, ends, compiled) if ends else compiled
        return compiled

    def captures_masks(self, options: Mapping[str, Any] | None) -> bool:
        try:
            return "mask" not in split_options(options)[0].exclude
        except (TypeError, ValueError):
            return False  # raised to the user when the backend is called

    def reset(self) -> None:
        """Called by torch.compiler.reset()."""
        if self._used_cuda_graphs:
            inductor.reset_cuda_graphs()

    def __repr__(self) -> str:
        return "fusepass.backend"


def _compile(
    gm: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    config: dict[str, Any],
    record: recording.GraphRecord,
    recorders: list[recording.Recorder],
) -> Callable[..., Any]:
    outcome = rewrite_module(gm, options, Surroundings(torch.is_grad_enabled()))
    on_code = record.add_code if any(recorder.wants_code for recorder in recorders) else None

    def hand_over(findings: Findings) -> Callable[..., Any]:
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
        return inductor.compile_graph(gm, inputs, config, on_code)

    try:
        return hand_over(outcome.findings)
    except RestartAnalysis:
        raise
    except Exception as error:
        if not outcome.originals:
            raise
        outcome.undo()
        compiled = hand_over(Findings(misses=outcome.findings.misses))
        problem = f"{type(error).__name__}: {error}".partition("\n")[0]
        warn_once("compile", f"compiled a graph unchanged, as its rewrite failed with {problem}")
        return compiled


backend = Backend()
