"""Arithmetics to replay a tape in. Each takes a call and its float64 arguments."""

import torch
from torch import Tensor, where

INF = torch.inf
_EPSILON, _LARGEST = torch.finfo(torch.float32).eps, torch.finfo(torch.float32).max
_SUMS = ("sum", "mean", "cumsum", "mm", "bmm", "addmm")
_ROW_FUNCTIONS = ("_softmax", "_log_softmax", "logsumexp")
_SELECTIONS = """where clone neg abs sgn sign clamp clamp_min clamp_max maximum minimum masked_fill
    relu threshold_backward nan_to_num""".split()


def _floats(fn, args):
    return [fn(x) if isinstance(x, Tensor) and x.is_floating_point() else x for x in args]


def _key(x):
    return (x.data_ptr(), x.shape, x.stride()) if isinstance(x, Tensor) else None


class Rounding:
    """Moves each inexact result as rounding to its own dtype might.

    Every other seed also rounds some results for real, since a compiler keeps only some of the
    roundings of halves, and since that is how a value leaves its range. It may even keep them in
    one term of a sum and not in the other.
    """

    def __init__(self, seed):
        self.generator, self.is_real = torch.Generator().manual_seed(seed), seed % 2 == 1
        self.unrounded = {}  # for each result, itself and what it is if no half is rounded

    def noise(self, shape, epsilon=4 * _EPSILON):
        return torch.empty(shape, dtype=torch.float64).uniform_(
            -epsilon, epsilon, generator=self.generator
        )

    def __call__(self, call, *args):
        name, dtype = call.name, call.dtype
        if name == "hardtanh_backward" and self.is_real:  # as in eager's scalar tail
            return where(args[1].isnan(), args[0], call(*args))
        is_fused = name.endswith("_backward_data") or name in ("sigmoid_backward", "tanh_backward")
        rounds = torch.Tag.pointwise in call.func.tags if hasattr(call.func, "tags") else True
        rounds |= is_fused or name in (*_SUMS, *_ROW_FUNCTIONS, "_to_copy", "nll_loss_forward")
        rounds |= name.startswith(
            ("binary_cross", "log_sigmoid", "linalg", "_linalg", "var", "std")
        )
        if not rounds or name in _SELECTIONS or not dtype.is_floating_point:
            return call(*args)
        is_of_a_half = dtype.itemsize == 2 or any(_key(x) in self.unrounded for x in args)
        unrounded = _floats(lambda x: self.unrounded.get(_key(x), (x, x))[1], args)
        if name in ("add", "sub") and dtype.itemsize > 2 and not call.is_backward:
            args = _floats(self._rounded_or_not, args)
        if is_fused:
            args = _floats(lambda x: x * (1 + self.noise(x.shape)), args)
        made = call(*args)
        x, *rest = made if isinstance(made, tuple) else [made]
        x = x.double()
        if name == "add" and call.is_backward:
            # Each path is rounded apart before they meet, and so is its sum over the row.
            errors = self.noise(x.shape, _EPSILON) + self.noise(
                (*x.shape[:-1], 1)[: x.ndim], _EPSILON
            )
            x = x + (call(*_floats(torch.abs, args)) * errors).nan_to_num(0, 0, 0)
        is_exact = x.to(dtype) == x
        moved = x + self._hidden_error(call, args, x).nan_to_num(0, 0, 0)
        if self.is_real and self.noise(()) > 0:
            moved = moved.to(dtype).double()
        else:
            moved = moved * (1 + self.noise(x.shape, max(4 * _EPSILON, torch.finfo(dtype).eps)))
        # A row function that gives 0 or 1 has swallowed something smaller, and only looks exact.
        x = moved if name in _ROW_FUNCTIONS else where(is_exact, x, moved)
        if self.is_real and is_of_a_half and not (rest or call.is_backward):
            self.unrounded[_key(x)] = x, call(*unrounded).double()
        return (x, *rest) if rest else x

    def _rounded_or_not(self, x):
        return self.unrounded[_key(x)][1] if _key(x) in self.unrounded and self.noise(()) > 0 else x

    def _hidden_error(self, call, args, x):
        """What the float32 steps inside one call add."""
        if call.name in _SUMS:
            return call(*_floats(torch.abs, args)) * self.noise(x.shape, _EPSILON)
        if call.name == "logsumexp" or call.name.startswith("binary_cross"):
            return self.noise(x.shape)
        if call.name not in _ROW_FUNCTIONS:
            return torch.zeros(())
        shared = self.noise(x.sum(args[1], keepdim=True).shape)
        if call.name == "_log_softmax":
            return shared
        return x * (shared + x.log() * self.noise(x.shape, _EPSILON))


def _is_zero(x):
    return torch.as_tensor(x == 0)


def _nothing_from_nothing(call, args, result):
    """In the backward, a gradient of 0 stays 0 whatever slope it meets."""
    name = call.name
    if name.endswith("softmax_backward_data"):
        return result.masked_fill((args[0] == 0).all(args[2], keepdim=True), 0)
    if name == "mul":
        return result.masked_fill(result.isnan() & (_is_zero(args[0]) | _is_zero(args[1])), 0)
    if name in ("mm", "bmm") and not result.isfinite().all():
        a, b = args[0][..., None], args[1][..., None, :, :]
        return (a * b).masked_fill((a == 0) | (b == 0), 0).sum(-2)
    is_slope = name in ("div", "xlogy") or name.endswith("_backward")
    if is_slope and name != "nll_loss_backward" and args[0].shape == result.shape:
        return result.masked_fill(result.isnan() & (args[0] == 0), 0)
    return result


def limit(call, *args):
    """The contract's conventions, applied everywhere. No repair may go beyond them."""
    name = call.name
    if name.endswith("softmax_backward_data"):
        absent = args[1] == (0 if name == "_softmax_backward_data" else -INF)
        is_lost = absent & ~args[0].isfinite()
        args = args[0].masked_fill(is_lost, 0), *args[1:]
    if name == "binary_cross_entropy_with_logits":  # an infinite logit with its certain outcome
        is_certain = args[0].isinf() & (args[1] == (args[0] > 0))
        args = where(is_certain, args[0].sign() * 1e4, args[0]), *args[1:]
    result = call(*args)
    if not isinstance(result, Tensor) or result.isfinite().all():
        return result
    if name == "mul":
        return _nothing_from_nothing(call, args, result)
    if not call.is_backward:
        return result
    if name in ("div", "pow", "reciprocal"):  # the slope at an edge
        result = result.masked_fill(_is_zero(args[1 if name == "div" else 0]), 0)
    if name == "sub":  # the slope of a logsumexp of nothing
        result = result.masked_fill(torch.as_tensor(args[0] == -INF), -INF)
    return _nothing_from_nothing(call, args, result)


def real(call, *args):
    """Leaves only the NaNs that came in, or came from outside a domain, and are not discarded.

    Those born of an infinity or of 0 / 0 become numbers. Only a bool or an integer factor discards,
    so a float factor of 0 is taken to be a small weight.
    """
    if call.name == "mul" and call.is_backward:
        args = [
            x.masked_fill(x == 0, 1e-60) if is_saved and not is_mask else x
            for x, is_saved, is_mask in zip(args, call.saved, call.masks, strict=True)
        ]
    result = call(*args)
    if not isinstance(result, Tensor) or not result.isnan().any():
        return result
    tame = _floats(lambda x: x.nan_to_num(torch.nan, 9, -9), args)
    again = call(*tame)
    if call.name == "div":
        again = again.masked_fill(_is_zero(tame[0]) & _is_zero(tame[1]), 1)
    result = where(result.isnan(), again, result)
    for x, is_mask in zip(args, call.masks, strict=True):
        if is_mask and call.name == "mul":
            result = result.masked_fill(x == 0, 0)
    return _nothing_from_nothing(call, args, result) if call.is_backward else result


class Range:
    """Notices when float64 itself underflows, overflows or saturates, and so knows no better."""

    is_left = False
    depends_on_order = False  # whether a sum, or a product of slopes, overflows in float32

    def __call__(self, call, *args):
        result = call(*args)
        if call.name in ("sum", "mean") and call.dtype.is_floating_point:
            total = args[0].double().abs().nan_to_num(0, 0).sum()
            self.depends_on_order |= bool(total > _LARGEST)
        if call.name == "mul" and call.is_backward and result.is_floating_point():
            self.depends_on_order |= bool((result.isfinite() & (result.abs() > _LARGEST)).any())
        if call.name in ("exp", "_softmax", "sigmoid", "erf", "erfc", "tanh"):
            is_lost = result.isinf() | ((result.abs() < 1e-300) & (args[0] != 0))
            if call.name not in ("exp", "_softmax"):
                is_lost |= (result.abs() == (2 if call.name == "erfc" else 1)) & (args[0] != 0)
            self.is_left |= bool((is_lost & args[0].isfinite()).any())
        return result
