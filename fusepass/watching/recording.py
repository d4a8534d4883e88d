"""Runs a call of the user's, and adds it to the history."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import autograd, dtensors, ranks, storages
from fusepass.deferred.states import hollow_state
from fusepass.graph import source
from fusepass.log import headline, logger, warn_once
from fusepass.nonfinite.watch import NonFiniteError
from fusepass.reporting.places import in_library
from fusepass.watching.entries import Entry, Given, Operand, current_stack, places_of
from fusepass.watching.functions import OPAQUE, Facts, found_in, replaced_in, written_by
from fusepass.watching.history import History

_DEVICES = ("cpu", "cuda")
_GRAD_MODES, _NEAR = torch.autograd.grad_mode.__file__, 8  # frames
_TAKE_DATA = ("tensor", "as_tensor", "asarray")


class _NeverFatal:
    """A fault in the watch's own work must not end the run that it watches."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, NonFiniteError | Warning):
            return False
        logger.debug("the watch failed", exc_info=error)
        warn_once("watch", f"the watch may miss a NaN, as it failed with {headline(error)}")
        return True


NEVER_FATAL = _NeverFatal()


class Recorder:
    def __init__(self) -> None:
        self.history = History()
        self.breaks = 0
        # A reentrant checkpoint runs its forward in a block without gradients, which a replay
        # needs. This counts the blocks that have been entered in one, and is None elsewhere.
        self.grad_blocks: int | None = None

    @property
    def is_grad_enabled(self) -> bool:
        return torch.is_grad_enabled() or (self.grad_blocks is not None and self.grad_blocks <= 1)

    def note_grad_mode(self) -> None:
        """Torch sets the mode in the same way when it enters a block and when it leaves one."""
        if self.grad_blocks is not None:
            names = {
                code.co_name
                for code, _ in current_stack()[:_NEAR]
                if code.co_filename == _GRAD_MODES
            }
            self.grad_blocks += 1 if "__enter__" in names else -1 if "__exit__" in names else 0

    def call(
        self,
        function: Callable[..., Any],
        facts: Facts,
        args: Any,
        kwargs: Any,
        run: Callable[..., Any] | None = None,
        overwrites: list[Any] | None = None,
    ) -> Any:
        """`function` is what a replay calls. Something else may be to `run` now, which
        `overwrites` those arguments.
        """
        if not autograd.runs_for_real():
            return (run or function)(*args, **kwargs)
        entry, operands, written = None, list[Tensor](), list[Tensor]()
        with storages.without_functions(), NEVER_FATAL:
            operands = found_in(args[:1] if facts.name == "__deepcopy__" else (args, kwargs))
            written = found_in(overwrites or written_by(facts, args, kwargs))
            entry = self._entry(function, facts, args, kwargs, operands, written)
        result = (run or function)(*args, **kwargs)
        with storages.without_functions(), NEVER_FATAL:
            if entry is not None and ((returned := found_in(result)) or written):
                entry.returned, entry.is_a_tuple = len(returned), not isinstance(result, Tensor)
                entry.is_deferred |= any(map(_is_deferred, returned))
                if not operands and run is None:  # The defaults may have changed by a replay.
                    entry.kwargs |= {"device": returned[0].device, "dtype": returned[0].dtype}
                if kwargs.get("max_norm") is not None and isinstance(entry.args[1], Given):
                    # The embedding has rescaled its table, which would change nothing again.
                    entry.args[1].version = autograd.version_of(args[1])
                self.history.add(entry, operands, returned, written)
                # Without gradients, `to_local` hands this tensor out by no call that we see.
                for x in () if torch.is_grad_enabled() else filter(dtensors.is_dtensor, returned):
                    self.call(type(x).to_local, Facts(""), (x,), {})
        return result

    def release(self, facts: Facts, args: Any, kwargs: Any) -> None:
        """Before a call such as `numpy`, or an assignment to one of a tensor's attributes."""
        history = self.history
        if facts.name == "data":
            history.preserve(args[0])
            history.note_writer(args[1], "an assignment to .data", current_stack())
            history.note_assigned(args[0], args[1])
        for x in () if facts.name == "grad" else found_in((args, kwargs)):
            history.release(x)
        # A collective writes without raising the version counter, so no alias would notice.
        for x in found_in(written_by(facts, args, kwargs)):
            history.release_aliases(x)

    def _entry(
        self,
        function: Callable[..., Any],
        facts: Facts,
        args: Any,
        kwargs: Any,
        operands: list[Tensor],
        written: list[Tensor],
    ) -> Entry | None:
        """None if the call cannot be repeated. Its results are then kept by their values."""
        is_a_number = bool(args) and isinstance(args[0], (int, float))
        if facts.name in _TAKE_DATA and not (operands or is_a_number):
            return None
        if facts.name in _TAKE_DATA and args and isinstance(args[0], list | tuple):
            is_flat = all(isinstance(x, Tensor | int | float) for x in args[0])
            if not is_flat or any(x.numel() != 1 for x in operands):
                return None
            function, facts = _stacked, Facts("")  # Torch would read them as Python numbers.
        if facts.name == "__deepcopy__":  # Its memo would give the first copy again.
            function, args = _copy_of, args[:1]
        history, stack = self.history, current_stack()
        grad_enabled = self.is_grad_enabled
        targets: dict[int, Operand | None] = {}
        for x in written:
            passes_gradient = grad_enabled and any(y.requires_grad for y in operands)
            if facts.name == "register_hook":
                # A library's hook may depend on that library's own backward.
                is_the_user_s = not in_library(source.innermost(places_of(stack))[0])
                is_the_user_s &= not any(map(ranks.is_torch_s_own, args[1:]))
                targets[id(x)] = history.operand(x) if x.grad_fn and is_the_user_s else None
            else:
                targets[id(x)] = history.before_writing(x, passes_gradient)
                history.note_writer(x, facts.name, stack)
        if None in targets.values():
            return None

        def operand(x: Tensor) -> Operand:
            return targets.get(id(x)) or history.operand(x)

        def kept(x: Any) -> Any:
            return operand(x) if isinstance(x, Tensor) else x.copy()

        numpy = sys.modules.get("numpy")
        kinds = (Tensor, numpy.ndarray) if numpy else Tensor
        args, kwargs = replaced_in((args, kwargs), kinds, kept)
        devices = _DEVICES if autograd.is_any_autocast_enabled() else ()
        autocast = {d: torch.get_autocast_dtype(d) for d in devices if torch.is_autocast_enabled(d)}
        overwritten = list(map(operand, written))
        entry = Entry(
            function, facts, args, kwargs, overwritten, stack, grad_enabled, autocast, self.breaks
        )
        entry.random = _random_states(kwargs.get("generator")) if facts.is_random else None
        entry.settings = ranks.settings() if any(map(dtensors.is_dtensor, operands)) else None
        entry.is_opaque = facts is OPAQUE
        entry.is_deferred = any(map(_is_deferred, operands))
        return entry


def _stacked(numbers: list[Any], requires_grad: bool = False, **given: Any) -> Tensor:
    like = torch.tensor(numbers, dtype=given.get("dtype"), device=given.get("device"))
    each = [torch.as_tensor(x).detach().reshape(()).to(like) for x in numbers]
    return torch.stack(each).requires_grad_(requires_grad)


def _copy_of(x: Tensor) -> Tensor:
    return x.detach().clone().requires_grad_(x.requires_grad)


def _is_deferred(x: Tensor) -> bool:
    return type(x) is not Tensor and hollow_state(x) is not None


def _random_states(generator: torch.Generator | None) -> dict[Any, Tensor]:
    if generator is not None:
        return {generator: generator.get_state()}
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with storages.without_subclass_dispatch():
        return {-1: torch.get_rng_state(), **{gpu: torch.cuda.get_rng_state(gpu) for gpu in gpus}}
