"""Records the ATen calls of a forward and its backward, to repeat them in another arithmetic.

A replay is in float64, yet it knows the dtype that each call had. So constants keep the value that
their tensor gave them, and a rounding error can be as large as that dtype's own.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

F64 = torch.float64
_COMPARE = {"eq", "ne", "lt", "le", "gt", "ge"}
_FILL = {"full", "full_like", "new_full", "scalar_tensor", "fill", "masked_fill", "clamp"}
_IN_PLACE = ("add_", "sub_", "mul_", "div_")


@dataclass(frozen=True)
class Slot:
    key: tuple


@dataclass(frozen=True)
class Call:
    func: object
    name: str
    args: list
    kwargs: dict
    results: list
    dtype: torch.dtype | None  # of the first result, in eager
    is_backward: bool
    masks: list[bool]  # which arguments are bools or integers, or casts of them
    saved: list[bool]  # which arguments were known in the forward

    def __call__(self, *args):
        return self.func(*args, **self.kwargs)


def _slot(x):
    return Slot((x.data_ptr(), x.shape, x.stride(), x.dtype))


def _storage(x):
    return x.untyped_storage().data_ptr()


def _tensors(x):
    if isinstance(x, list | tuple):
        return [tensor for each in x for tensor in _tensors(each)]
    return [x] if isinstance(x, Tensor) else []


def _mapped(fn, kind, x):
    if isinstance(x, list | tuple):
        return [_mapped(fn, kind, each) for each in x]
    return fn(x) if isinstance(x, kind) else x


def _wide(dtype):
    return F64 if dtype.is_floating_point else dtype


class Tape(TorchDispatchMode):
    """Set `is_backward` when the backward begins, and `results` to the tensors that matter."""

    def __init__(self):
        super().__init__()
        self.calls, self.results, self.is_backward = [], {}, False
        self.given = {}  # the tensors that came from outside, as they were at first
        self._alive, self._masks, self._saved, self._epsilons = {}, set(), set(), {}

    def _read(self, x):
        slot = _slot(x)
        if slot not in self._alive:
            self._alive[slot], self.given[slot] = x, x.detach().clone()
        if not self.is_backward:
            self._saved.add(slot)
        return slot

    def _is_mask(self, x):
        return isinstance(x, Tensor) and (not x.is_floating_point() or _slot(x) in self._masks)

    def epsilon(self, x):
        """That of the narrowest dtype that has flowed into the tensor, its own included."""
        own = torch.finfo(x.dtype).eps if x.is_floating_point() else 0
        return max(own, self._epsilons.get(_storage(x), 0))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        slots, masks = _mapped(self._read, Tensor, args), [self._is_mask(x) for x in args]
        saved = [isinstance(slot, Slot) and slot in self._saved for slot in slots]
        result = func(*args, **kwargs)
        made = _tensors(result)
        if not made:
            return result
        epsilon = max(map(self.epsilon, _tensors(args) + made))
        for x in made:
            self._alive.setdefault(_slot(x), x)
            self._epsilons[_storage(x)] = epsilon
            is_copy = name == "_to_copy" or func.is_view
            if not self.is_backward or (is_copy and saved[0]):
                self._saved.add(_slot(x))
            if is_copy and masks[0]:
                self._masks.add(_slot(x))
        slots = _with_own_constants(name.rstrip("_"), slots, args, made[0].dtype)
        slots = _mapped(_wide, torch.dtype, slots)
        kwargs = {key: _mapped(_wide, torch.dtype, value) for key, value in kwargs.items()}
        results = [_slot(x) for x in made]
        self.calls.append(
            Call(func, name, slots, kwargs, results, made[0].dtype, self.is_backward, masks, saved)
        )
        return result

    def replay(self, arithmetic=lambda call, *args: call(*args), moved=lambda x: x):
        """The results by name. `moved` may change each floating input."""
        values = {
            slot: moved(x.to(F64, copy=True)) if x.is_floating_point() else x.clone()
            for slot, x in self.given.items()
        }
        for call in self.calls:
            args = _mapped(values.__getitem__, Slot, call.args)
            if call.name in _IN_PLACE:
                name = call.name[:-1]
                pure = Call(**vars(call) | {"func": getattr(torch.ops.aten, name), "name": name})
                made = [args[0].copy_(arithmetic(pure, *args))]
            elif call.func.is_view or call.func._schema.is_mutable:
                made = _tensors(call(*args))
            else:
                made = [x.to(_wide(x.dtype)) for x in _tensors(arithmetic(call, *args))]
            values.update(zip(call.results, made, strict=True))
        return {name: values.get(_slot(x), x).double() for name, x in self.results.items()}


def _with_own_constants(name, slots, args, dtype):
    """A number that is compared with a tensor, or stored in one, is rounded to its dtype."""
    dtype = args[0].dtype if name in _COMPARE else dtype
    if not dtype.is_floating_point:
        return slots
    if name == "nan_to_num":
        defaults = 0.0, torch.finfo(dtype).max, torch.finfo(dtype).min
        given = zip([*slots[1:], None, None, None], defaults, strict=False)
        slots = [slots[0], *(default if x is None else x for x, default in given)]
    elif name not in _COMPARE | _FILL:
        return slots
    return [torch.tensor(x, dtype=F64).to(dtype).item() if type(x) is float else x for x in slots]
