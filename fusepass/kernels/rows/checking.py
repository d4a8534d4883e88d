"""The first-call check: compares a row program or a head with its twin, on a few rows of a call.

The twin is the calls that the program replaced. It runs in its own dtypes and in float64, and the
distance between the two sets the tolerance. Where it is not finite a repair may rightly differ, so
nothing is compared there.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fusepass.kernels.rows import aten, replaced
from fusepass.kernels.rows.replaced import Arithmetic
from fusepass.rows import expressions as ex
from fusepass.rows.plan import Plan, row_count
from fusepass.rows.program import Shape, support

# Gets a plan, its tensors and the tangents, and gives the results and then the gradients.
Run = Callable[[Plan, list[Tensor], list[Tensor]], list[Tensor]]
_RELATIVE = 1e-5  # of a tensor's norm: what two float32 sums over a long row may differ by
# A matmul over a vocabulary may add its terms one at a time, and was 2e-4 off over 50,257 words.
_MATMUL_RELATIVE = 3e-3
_OWN_ERRORS = 4  # we may be this many times as far from float64 as the twin itself is
_NOISES, _JITTERS = 8, 3  # or this many times the worst of so many runs with simulated rounding
_NUDGES, _NUDGE = 2, 2.0**-12  # how often, and by what fraction, logits are moved off a kink
_KEPT_WIDTH = 8  # of a head's hidden states
_NO_TANGENT = 1e-30  # tangents that add up to less than this are all 0 or `calculus.LIVE_ZERO`
_TAIL_RELATIVE, _HALF_TAIL_RELATIVE = 1e-3, 0.1


class NothingToCompare(Exception):
    """Every row that was tried is discarded, or is not finite in the twin."""


@dataclass(frozen=True)
class Sample:
    """A few rows of a call, with random tangents and what the twin makes of them."""

    twin: Graph
    plan: Plan
    rows: Tensor
    tensors: list[Tensor]
    tangents: list[Tensor]

    def by_twin(self, how: Arithmetic) -> list[Tensor]:
        return replaced.evaluate(self.twin, self.plan, self.tensors, self.tangents, how)


def sample_of(twin: Graph, plan: Plan, tensors: list[Tensor]) -> Sample:
    """The first, the middle and the last of the rows that count, one that is discarded, and for
    each result one in which no mask removes it.
    """
    live = aten.live_rows(plan.schedule, tensors).cpu()
    counted, discarded = live.nonzero()[:, 0].tolist(), (~live).nonzero()[:1, 0].tolist()
    if not counted:
        raise NothingToCompare
    masks = [ex.as_number(support(result)) for result in plan.program.results]
    unmasked = [int(x[:, 0].argmax()) for x in aten.evaluated(plan.schedule, masks, tensors, {})]
    chosen = sorted({counted[0], counted[len(counted) // 2], counted[-1], *discarded, *unmasked})
    rows = torch.tensor(chosen, dtype=torch.int64, device=tensors[0].device)
    plan, few = replace(plan, is_a_sample=True), _narrowed(plan, plan.at_rows(tensors, rows))
    if plan.program.shard:  # This rank's columns stand for whole rows, so it needs no other rank.
        length = plan.row_length(few)
        few = [x % length if plan.shape(i) is Shape.LABEL else x for i, x in enumerate(few)]
    results = replaced.evaluate(twin, plan, few, [], Arithmetic())
    is_finite = torch.stack(results).isfinite().all(0).cpu()
    for i, x in enumerate(few) if not plan.program.settings.guards else ():
        if plan.shape(i) is Shape.WIDE:  # Eager's own slopes at NaN differ between its loops.
            is_finite &= ~x.isnan().any(-1).cpu()
    if not (is_finite & live[chosen]).any():
        raise NothingToCompare
    kept = is_finite.nonzero()[:, 0].to(rows.device)
    rows, few = rows[kept], plan.at_rows(few, kept)
    noise = _noise(len(plan.schedule.tangents), len(rows), seed=0).to(rows.device)
    tangents = list((noise + noise.sign()).float())
    if plan.heads:  # two rows to a chunk, so that the sums across chunks are checked too
        plan = replace(plan, chunk_bytes=2 * plan.row_length(few) * few[0].element_size())
    return Sample(twin, plan, rows, few, tangents)


def _noise(*shape: int, seed: int) -> Tensor:
    """Between -1 and 1, and not from the user's random stream."""
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu") * 2 - 1


def _narrowed(plan: Plan, tensors: list[Tensor]) -> list[Tensor]:
    """The same logits from a narrow layer, since a real weight's gradient in float64 would not fit.
    It keeps the first few hidden units. Each row gets one more unit, which is 1 in that row alone,
    and whose weights are what all the dropped units add to that row's logits.
    """
    tensors = list(tensors)
    for i, head in plan.heads.items():
        hidden, weight = tensors[i], tensors[head.weight]
        if hidden.size(1) > _KEPT_WIDTH + len(hidden):
            rest = weight[:, _KEPT_WIDTH:] @ hidden[:, _KEPT_WIDTH:].t()
            own = torch.eye(len(hidden), dtype=hidden.dtype, device=hidden.device)
            tensors[i] = torch.cat([hidden[:, :_KEPT_WIDTH], own], 1)
            tensors[head.weight] = torch.cat([weight[:, :_KEPT_WIDTH], rest.nan_to_num(0, 0, 0)], 1)
    return tensors


def mismatch(sample: Sample, run: Run, whole_results: list[Tensor]) -> str | None:
    """How the kernels differ from the twin, if they do. `whole_results` are the real call's.

    An element within a rounding error of a kink or a threshold may fall on either side. So a
    difference counts only if it is still there when the logits are moved a little.
    """
    found = run(sample.plan, sample.tensors, sample.tangents)
    if problem := _difference(sample, found):
        others = (_difference(s, run(s.plan, s.tensors, s.tangents)) for s in _nudged(sample))
        return problem if all(others) else None
    return _difference(replace(sample, tangents=[]), [x[sample.rows] for x in whole_results])


def _nudged(sample: Sample) -> Iterator[Sample]:
    for seed in range(1, 1 + _NUDGES):
        tensors = list(sample.tensors)
        for i, x in enumerate(tensors):
            if sample.plan.shape(i) is Shape.WIDE and x.is_floating_point():
                size = max(_NUDGE, 2 * torch.finfo(x.dtype).eps)
                moved = (x * (1 + size * _noise(*x.shape, seed=seed).to(x.device))).to(x.dtype)
                tensors[i] = moved.where(moved.isfinite(), x)
        yield replace(sample, tensors=tensors)


def _difference(sample: Sample, found: list[Tensor]) -> str | None:
    if not found:
        return None
    tests: dict[Node, Tensor] = {}

    def remember_tests(node: Node | None, x: Tensor, *_: object) -> Tensor:
        if node is not None and x.dtype == torch.bool:
            tests[node] = x
        return x

    own, exact = sample.by_twin(Arithmetic(False, remember_tests)), sample.by_twin(Arithmetic(True))
    jittered: list[list[Tensor]] = []
    for index, ours in enumerate(found):
        known = own[index].isfinite() & exact[index].isfinite()
        truth, limits = exact[index][known], torch.finfo(ours.dtype)

        def distance(x: Tensor, known: Tensor = known, truth: Tensor = truth) -> float:
            return float((x[known] - truth).norm().nan_to_num(torch.inf, torch.inf))

        size, error = float(truth.norm()), distance(ours)
        is_a_result = index < len(sample.plan.program.results)
        relative = _MATMUL_RELATIVE if sample.plan.heads and not is_a_result else _RELATIVE
        allowed = (relative + 2 * limits.eps) * size + limits.tiny * len(truth) ** 0.5
        allowed += _OWN_ERRORS * distance(own[index])
        if error > allowed:  # a result that cancels has fewer digits than eager happened to get
            jittered = jittered or [sample.by_twin(_jitter(s, tests)) for s in range(_JITTERS)]
            allowed += _NOISES * max(distance(each[index]) for each in jittered)
        if error > allowed:
            what = "a value" if is_a_result else "a gradient"
            return f"{what} of size {size:.3g} was off by {error:.3g}"
    return None


def _jitter(seed: int, tests: dict[Node, Tensor]) -> Arithmetic:
    """Float64, in which each step is moved as rounding might move it: in each element, and in whole
    rows as the rounding of a normaliser does. Comparisons keep the outcomes of eager.
    """
    steps = iter(range(1000 * seed, 1 << 30, 2))

    def adjust(node: Node | None, x: Tensor, dtype: torch.dtype | None, args: Any) -> Tensor:
        if node in tests:
            return tests[node]
        if dtype is None or not dtype.is_floating_point or not x.ndim:
            return x
        step = next(steps)
        noise = _noise(*x.shape, seed=step) + _noise(*x.shape[:-1], 1, seed=step + 1)
        noise = torch.finfo(dtype).eps * noise.to(x.device)
        if node is None or node.target not in ("softmax", "log_softmax"):
            return x * (1 + noise)
        # A softmax's backward is a difference, which is rounded to the size of its terms. The extra
        # term below is 0 in the forward, and adds noise of that size to the gradient.
        own_slope = x.detach() if node.target == "softmax" else 1
        return x * (1 + noise) + noise * own_slope * (args[0] - args[0].detach()).nan_to_num(0)

    return Arithmetic(True, adjust)


def tail_mismatch(
    plan: Plan, tensors: list[Tensor], stored: Tensor, tangents: list[Tensor], scale: Tensor
) -> str | None:
    """Compares the tangents for which a head took its gradients in the forward with those that the
    graph's own backward has now brought. `scale` is the tangent of the loss.
    """
    early, passes = plan.schedule.early_tangents(stored), plan.schedule.passes_gradient(stored)
    assumed, real = early.double() * scale, torch.stack(tangents, 1).double()
    known = passes & real.isfinite() & scale.isfinite() & (scale != 0)
    size = float(
        torch.maximum(real[known].abs().sum(), assumed[known].abs().nan_to_num(0, 0).sum())
    )
    if size < _NO_TANGENT:
        raise NothingToCompare
    error = float((assumed - real)[known].abs().sum())
    program = plan.program
    is_half, inputs = program.settings.has_half_tail, tensors[: len(program.inputs)]
    relative = _HALF_TAIL_RELATIVE if is_half else _TAIL_RELATIVE
    # A row's slopes may cancel, and leave only the rounding of its weight.
    weights = torch.stack(inputs[-program.settings.tail_weights :]).nan_to_num(0, 0, 0) * scale
    rounding = _NOISES * torch.finfo(torch.bfloat16 if is_half else torch.float32).eps
    if error <= relative * size + rounding * float(weights.abs().sum()):
        return None
    return f"the rows' weights in the loss, {size:.3g} in all, were off by {error:.3g}"


def can_wait_for(tensors: list[Tensor]) -> bool:
    """The check reads numbers back, which a CUDA graph cannot record."""
    is_recording = tensors[0].is_cuda and torch.cuda.is_current_stream_capturing()
    return not is_recording and row_count(tensors) > 0
