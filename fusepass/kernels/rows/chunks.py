"""Runs output layers and their row program over chunks of rows."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fusepass._torch import fakes
from fusepass.kernels.rows import aten, choosing, launching, matmuls, sharded
from fusepass.kernels.rows.launching import Launcher
from fusepass.rows.expressions import TRUE
from fusepass.rows.plan import Chunk, Plan, chunks_lower_the_peak, row_count, slices

_ALIGNMENT = 128  # rows: the tile of a GPU's matmul
# By site, the settings of its latest forward, under which a backward recomputes the logits.
_roundings: dict[str, matmuls.Rounding] = {}


class _ChunkLoop:
    """Chooses the rows and the size of a chunk, and computes each chunk's logits in turn."""

    def __init__(self, plan: Plan, launch: Launcher, tensors: list[Tensor], phases: list[str]):
        # Ranks that share rows exchange numbers in each chunk of a forward, so they must all choose
        # the same chunks: whatever their own columns and masks, and whatever their checks found.
        shard, has_gradients = plan.shard, "backward" in phases
        is_cut_as_with_gradients = bool(shard and plan.program.early_tangents and plan.needed)
        self.plan, self.launch, self.tensors = plan, launch, tensors
        self.schedule, self.rows = plan.schedule, row_count(tensors)
        self.chosen: Tensor | None = None  # on a CPU, the rows that are not discarded
        self.live: Tensor | None = None  # a mask instead, as a GPU would wait for their number
        if plan.program.live is not TRUE and plan.program.settings.guards:
            live = aten.live_rows(plan.schedule, tensors)
            if fakes.is_on_cpu(live):
                live = sharded.live_anywhere(live, shard) if shard and "forward" in phases else live
                self.chosen = live.nonzero()[:, 0]
            else:
                self.live = live
        self.count = self.rows if self.chosen is None else len(self.chosen)
        weights = {head.weight: tensors[head.weight] for head in plan.heads.values()}
        words = shard.widest if shard else plan.row_length(tensors)
        row_bytes = [words * w.element_size() for w in weights.values()]
        halves = [w for i, w in weights.items() if i in plan.needed and w.element_size() == 2]
        half_bytes = sum(words * w.size(1) * w.element_size() for w in halves)
        is_one_chunk = (has_gradients or is_cut_as_with_gradients) and not chunks_lower_the_peak(
            self.count * sum(row_bytes), half_bytes, plan.chunk_bytes
        )
        most = max(1, plan.chunk_bytes // max(row_bytes))
        self.forward_step = rows_per_chunk(self.count, most)
        self.step = max(1, self.count) if is_one_chunk else self.forward_step
        # They are chosen before anything is allocated, so that a timing does not raise the peak.
        self.products: dict[int, choosing.Products] = {}
        for i, head in plan.heads.items():
            weight, needed = tensors[head.weight], plan.needed if has_gradients else ()
            total = torch.float32 if self.step < self.count else weight.dtype
            self.products[i] = choosing.products_for(
                weight, self.count, most, i in needed, total if head.weight in needed else None
            )

    def results(self) -> list[Tensor]:
        return [x.zero_() for x in self.schedule.empty_results(self.tensors[0])]

    def totals(self) -> dict[int, Tensor]:
        fresh = self.plan.empty_gradients(self.tensors, sums_chunks=self.step < self.count)
        zeros = (launching.on_huge_pages(self.schedule, x).zero_() for x in fresh)
        return dict(zip(self.plan.needed, zeros, strict=True))

    def finished(self, totals: dict[int, Tensor]) -> list[Tensor]:
        return [totals.pop(i).to(self.tensors[i].dtype) for i in self.plan.needed]

    def chunks(
        self, recomputes: bool = False
    ) -> Iterator[tuple[Chunk, list[Tensor], dict[int, Tensor]]]:
        """Yields a chunk's rows, the program's inputs for them, and each head's hidden states."""
        heads, tensors = self.plan.heads, self.tensors
        # torch.mm may round by its number of rows, and a logit must equal its saved maximum.
        step = self.forward_step if recomputes and fakes.is_on_cpu(tensors[0]) else self.step
        site, rounding = self.plan.program.settings.site, matmuls.rounding_for(tensors[0])
        rounding = _roundings[site] = _roundings.get(site, rounding) if recomputes else rounding
        buffers = {
            i: launching.on_huge_pages(
                self.schedule, matmuls.logits_buffer(tensors[head.weight], self.step)
            )
            for i, head in heads.items()
        }
        for part in slices(self.count, self.step):
            rows = part if self.chosen is None else self.chosen[part]
            inputs = self.plan.at_rows(tensors, rows)[: len(self.plan.program.inputs)]
            hidden = {i: inputs[i] for i in heads}
            for i, (_, weight, bias) in heads.items():
                if self.live is not None:  # a NaN in a discarded row must not reach the weights
                    hidden[i] = hidden[i].where(self.live[rows, None], 0)
                inputs[i] = buffers[i][: len(hidden[i])]
                offsets = None if bias is None else tensors[bias]
                write = self.products[i].write_logits
                with matmuls.with_rounding(tensors[0], rounding):
                    for own in slices(len(hidden[i]), step):
                        write(inputs[i][own], hidden[i][own], tensors[weight], offsets)
            yield rows, inputs, hidden
            inputs.clear()  # so that the buffers are freed when the loop ends

    def add_gradients(
        self,
        totals: dict[int, Tensor],
        rows: Chunk,
        inputs: list[Tensor],
        hidden: dict[int, Tensor],
        given: list[Tensor],
    ) -> None:
        """The gradient of a head's logits is written over them."""
        schedule, heads = self.schedule, self.plan.heads
        targets = [
            inputs[i] if i in heads else inputs[i].new_empty(inputs[i].shape)
            for i in schedule.wanted
        ]
        found = launching.backward(self.launch, schedule, inputs, given, targets)
        for i, gradient in zip(schedule.wanted, found, strict=True):
            if head := heads.get(i):
                if head.weight in totals:
                    used = hidden[i]
                    # A NaN in a row that the loss discards later must not reach the weights either.
                    if schedule.program.settings.guards:
                        used = used.where(schedule.reached_rows(given[0], given[1:])[:, None], 0)
                    self.products[i].add_weight_gradient(totals[head.weight], gradient, used)
                if head.bias is not None and head.bias in totals:
                    matmuls.add_bias_gradient(totals[head.bias], gradient)
                if i in totals:
                    own = self.products[i].hidden_gradient(gradient, self.tensors[head.weight])
                    totals[i].view(self.rows, -1)[rows] = own
            else:
                self.plan.add_chunk(i, totals[i], rows, gradient)


def rows_per_chunk(rows: int, most: int) -> int:
    """As few chunks as fit, of about one size."""
    even = math.ceil(rows / math.ceil(rows / most)) if rows else 1
    aligned = math.ceil(even / _ALIGNMENT) * _ALIGNMENT
    return min(aligned, max(rows, 1)) if aligned <= most else even


def _store(results: list[Tensor], rows: Chunk, found: list[Tensor]) -> None:
    for result, part in zip(results, found, strict=True):
        result[rows] = part


def forward(plan: Plan, launch: Launcher, tensors: list[Tensor]) -> list[Tensor]:
    loop = _ChunkLoop(plan, launch, tensors, ["forward"])
    results = loop.results()
    for rows, inputs, _ in loop.chunks():
        _store(results, rows, launching.forward(launch, plan.schedule, inputs))
    return results


def backward(
    plan: Plan, launch: Launcher, tensors: list[Tensor], given: list[Tensor]
) -> list[Tensor]:
    """`given` is what the forward stored, and then the tangents."""
    loop = _ChunkLoop(plan, launch, tensors, ["backward"])
    totals = loop.totals()
    for rows, inputs, hidden in loop.chunks(recomputes=True):
        loop.add_gradients(totals, rows, inputs, hidden, [x[rows] for x in given])
    return loop.finished(totals)


def both(plan: Plan, launch: Launcher, tensors: list[Tensor]) -> list[Tensor]:
    """What the forward gives, and then the gradients for the early tangents."""
    loop = _ChunkLoop(plan, launch, tensors, ["forward", "backward"])
    results, totals = loop.results(), loop.totals()
    for rows, inputs, hidden in loop.chunks():
        found = launching.forward(launch, plan.schedule, inputs)
        _store(results, rows, found)
        tangents = plan.schedule.early_tangents(found[-1]).unbind(1)
        loop.add_gradients(totals, rows, inputs, hidden, [found[-1], *tangents])
    return results + loop.finished(totals)
