"""What the contract promises of NaNs: a discarded one is repaired, and a live one stays visible."""

import re
from functools import cached_property

import torch

from oracle import arithmetics

# A value that is tested keeps its NaN, and a mask is not carried past sorting or a hook.
_BARRIERS = r"isnan|isinf|isfinite|nan_to_num|nansum|[<=] torch\.(inf|tensor)|sort|topk|kth|hook"
# An argmax reads every row of its logits, so none of them is discarded.
_BARRIERS += "|argmax"
# A slice that is then overwritten through its base is no longer the value that was sliced.
_BARRIERS += r"|sums\[0\]; sums\.detach\(\)\.mul_"
# Nor is a mask carried from a fused loss to a per-row result that it reads.
_BARRIERS += r"|row\d+(\.abs\(\))?\[\.\.\., None\]"


def is_gradient(name):
    return name.startswith("d")


def are_finite(results):
    return all(x.isfinite().all() for x in results.values())


def _outputs(results):
    return {name: x for name, x in results.items() if name.startswith("output")}


def _computed(results):
    """Without the inputs, which keep what was planted in them."""
    return {name: x for name, x in results.items() if name.startswith(("output", "d"))}


def _agree(a, b):
    return all(torch.allclose(a[name], b[name], rtol=1e-6, atol=1e-12) for name in a)


class Promises:
    def __init__(self, tape):
        self.tape, self.eager = tape, tape.results

    def _replay(self, *args, **kwargs):
        """If a selection changes its size, the replay knows nothing, and gives infinities."""
        try:
            return self.tape.replay(*args, **kwargs)
        except (RuntimeError, IndexError):
            return {name: torch.full(x.shape, torch.inf) for name, x in self.eager.items()}

    @cached_property
    def real(self):
        return self._replay(arithmetics.real)

    @cached_property
    def has_a_live_nan(self):
        """Whether an output that is differentiated is really NaN."""
        return any(
            x.requires_grad and (x.isnan() & self.real[name].isnan()).any()
            for name, x in _outputs(self.eager).items()
            if x.isnan().any()
        )

    def lost_nans(self, got):
        """GradScaler looks only at gradients, so a live NaN must reach them."""
        for name, eager in self.eager.items():
            if is_gradient(name) and name in got and got[name].isfinite().all():
                if eager.isnan().any() and self.has_a_live_nan:
                    if (self.real[name].isnan() & eager.isnan()).any():
                        yield f"the loss is really NaN, and {name} is finite"

    @cached_property
    def discards_all_that_is_not_finite(self):
        """No result depends on the inputs' NaNs and infinities, and nothing else is singular."""
        if are_finite({k: x for k, x in self.tape.given.items() if x.ndim}):
            return False

        def replaced(number):
            return lambda x: x.nan_to_num(number, number, number) if x.ndim else x

        spoiled = _computed(self._replay(arithmetics.real, replaced(torch.nan)))
        # An infinity may choose its own branch, as a NaN or an ordinary number would not.
        if not are_finite(spoiled) or not are_finite(_outputs(self.real)):
            return False
        twins = [_computed(self._replay(_in_range, replaced(n))) for n in (0.375, -1.25, 5.5)]
        return all(map(are_finite, twins)) and all(_agree(twin, twins[0]) for twin in twins[1:])

    @cached_property
    def has_a_limit_at_absent_logits(self):
        """The results settle as each -inf of the inputs is approached, and nothing else is odd."""
        if not any((x == -torch.inf).any() for x in self.tape.given.values() if x.ndim):
            return False
        limit = _computed(self._replay(arithmetics.limit))
        near = _computed(self._replay(moved=afar))
        return are_finite(limit) and are_finite(near) and _agree(limit, near)

    def missing_repairs(self, got, source, misses, takes_limits=False):
        if re.search(_BARRIERS, source) or any(not m.rule.startswith("rows.") for m in misses):
            return  # the contract withholds a repair here, or the report says that it is withheld
        if re.search(
            r"(?s)(linear|@).*predicate\d+ = (student|teacher|logits|probability)", source
        ):
            return  # a mask that is computed from a layer's result is not carried through a layer
        broken = [name for name, x in _computed(got).items() if not x.isfinite().all()]
        if broken and self.discards_all_that_is_not_finite:
            yield f"a repair is missing: {broken[0]} is not finite, for a value that is discarded"
        elif broken and takes_limits and self.has_a_limit_at_absent_logits:
            yield f"a repair is missing: {broken[0]} is not finite, for a logit of -inf"


def afar(x):
    """Each -inf at a distance of its own, at which float64 still has a probability for it."""
    distance = 120 + 30 * torch.rand(x.shape, generator=torch.Generator().manual_seed(x.numel()))
    return torch.where(x == -torch.inf, -distance.double(), x)


def _in_range(call, *args):
    """In the dtypes of eager, so that an overflow shows."""
    result = call(*args)
    return result.to(call.dtype) if isinstance(result, torch.Tensor) else result
