"""Other arithmetics to run a program in. They say what is true, and how well it can be known."""

import torch
from torch import Tensor, where
from torch.nn.functional import logsigmoid
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

aten = torch.ops.aten
NARROW = (torch.float16, torch.bfloat16, torch.float32)


def _name(func):
    return getattr(func, "__name__", "").strip("_").removeprefix("special_")


class Wide(TorchFunctionMode):
    """Given float64 inputs, a program stays in float64, its integers included."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if _name(func) in ("float", "half", "bfloat16"):
            return args[0].double()
        args, kwargs = tree_map(
            lambda a: torch.float64 if any(a is d for d in NARROW) else a, (args, kwargs or {})
        )
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            return func(*args, **kwargs)
        finally:
            torch.set_default_dtype(default)


def _product(a, b):
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return a * b
    dead = ((a == 0) & ~b.isfinite()) | ((b == 0) & ~a.isfinite())
    kind = torch.result_type(a, b)
    return (where(dead, torch.zeros_like(a), a) * where(dead, torch.zeros_like(b), b)).to(kind)


def _frozen(where_, x):
    return where(where_, x.detach(), x)


def _xlogy(x, y):
    return torch.xlogy(x, _frozen(x == 0, y))


def _reduced(loss, reduction, batch):
    return {"none": loss, "sum": loss.sum(), "mean": loss.mean(), "batchmean": loss.sum() / batch}[
        reduction
    ]


def _kl_div(lq, p, reduction="mean", log_target=False, **legacy):
    if log_target:
        return _reduced(_product(p.exp(), p - lq), reduction, len(lq) if lq.ndim else 1)
    own = torch.xlogy(p, where(p == 0, 1, p))
    return _reduced(own - _product(p, lq), reduction, len(lq) if lq.ndim else 1)


def _cross_entropy(z, p, reduction="mean", **options):
    if not p.is_floating_point():
        return torch.nn.functional.cross_entropy(z, p, reduction=reduction, **options)
    classes = min(1, z.ndim - 1)
    return _reduced(-_product(p, z.log_softmax(classes)).sum(classes), reduction, 1)


class Limits(TorchFunctionMode):
    """The contract's conventions, applied everywhere: a factor of 0 removes what is not finite, and
    an infinite slope at the edge of a domain counts as 0. No repair may go beyond these.
    """

    SPELLINGS = {
        "mul": _product,
        "xlogy": _xlogy,
        "xlog1py": lambda x, y: torch.special.xlog1py(x, _frozen(x == 0, y)),
        "entr": lambda x: torch.special.entr(_frozen(x == 0, x)),
        "kl_div": _kl_div,
        "cross_entropy": _cross_entropy,
        "binary_cross_entropy_with_logits": lambda z, t, **_: (
            -_product(t, logsigmoid(z)) - _product(1 - t, logsigmoid(-z))
        ),
        "sqrt": lambda x: _frozen(x == 0, x).sqrt(),
        "acos": lambda x: _frozen(x.abs() == 1, x).acos(),
        "pow": lambda x, c: _frozen((x == 0) & (c > 0) & (c < 1), x) ** c,
        "logaddexp": lambda a, b: torch.logaddexp(*(_frozen(x == -torch.inf, x) for x in (a, b))),
        "softmax": lambda x, *args, **kwargs: _frozen(x == -torch.inf, x).softmax(*args, **kwargs),
        "logsumexp": lambda x, *args, **kwargs: _frozen(x == -torch.inf, x).logsumexp(
            *args, **kwargs
        ),
    }

    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_in_place = func.__name__.endswith("_") and not func.__name__.endswith("__")
        spelling = func if is_in_place else self.SPELLINGS.get(_name(func), func)
        return spelling(*args, **(kwargs or {}))


class NothingFromNothing(TorchDispatchMode):
    """For the backward: a gradient of 0 stays 0, whatever slope it meets."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name == "mul":
            return result.masked_fill(result.isnan() & ((args[0] == 0) | (args[1] == 0)), 0)
        if name.endswith("softmax_backward_data"):
            return result.masked_fill((args[0] == 0).all(args[2], keepdim=True), 0)
        is_slope = name in ("div", "xlogy") or name.removesuffix("_backward") in self.POINTWISE
        return result.masked_fill(result.isnan() & (args[0] == 0), 0) if is_slope else result

    POINTWISE = ("sigmoid", "tanh", "logit", "log_sigmoid")


class RealNaNs(TorchDispatchMode):
    """NaNs that are born of an infinity or of 0 / 0 are replaced by numbers. Those that are left
    came in as NaN or from outside a domain, and only a bool or integer factor of 0 may hide them.
    """

    def __init__(self):
        super().__init__()
        self.casts = []

    def is_mask(self, x):
        return isinstance(x, Tensor) and (
            not x.is_floating_point() or any(x is cast for cast in self.casts)
        )

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if (func.overloadpacket is aten._to_copy or func.is_view) and self.is_mask(args[0]):
            self.casts.append(result)
        for mask in filter(self.is_mask, args) if func.overloadpacket is aten.mul else ():
            result = result.masked_fill(result.isnan() & (mask == 0), 0)
        if (
            func._schema.is_mutable
            or func.is_view
            or not isinstance(result, Tensor)
            or not result.isnan().any()
        ):
            return result
        tame = tree_map_only(
            Tensor, lambda t: t.nan_to_num(torch.nan, 9, -9) if t.is_floating_point() else t, args
        )
        again = func(*tame, **(kwargs or {}))
        if func.overloadpacket is aten.div:
            again = again.masked_fill((tame[0] == 0) & (tame[1] == 0), 1)
        return where(result.isnan(), again, result)


class OutOfRange(TorchDispatchMode):
    """Notices when float64 itself overflows, underflows or saturates, and so knows no better."""

    happened = met_infinity = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name in ("exp", "expm1", "sigmoid", "_softmax", "sinh", "cosh", "tanh", "erfc"):
            is_lost = (
                (result == 0) & (name not in ("expm1", "sinh", "tanh"))
                | result.isinf()
                | (result.abs() == 1) & (name in ("sigmoid", "tanh"))
            )
            is_lost |= (result == 1) & (args[0] != 0) & (name == "exp")
            is_lost |= (result == -1) & (name == "expm1")
            self.happened |= bool((is_lost & args[0].isfinite()).any())
            self.met_infinity |= bool((args[0] == torch.inf).any())
        return result


class Jitter(TorchDispatchMode):
    """Moves the operands and the result of all arithmetic, the backward's too, as rounding might.

    Short binary fractions stay, so what is exact in eager must be exact under fusepass.
    """

    EXACT = "where clone neg abs floor clamp clamp_min clamp_max maximum minimum masked_fill relu"
    ALSO_ROUNDED = "mm mv dot prod scatter_add scatter_reduce index_add"

    def __init__(self, epsilon, seed):
        super().__init__()
        self.epsilon, self.generator = epsilon, torch.Generator().manual_seed(seed)

    def is_short(self, x):
        return ((x * 64).frac() == 0) & (x.abs() * self.epsilon < 1 / 64)

    def moved(self, x, may_be_exact=True):
        if not x.is_floating_point():
            return x
        noise = torch.rand(x.shape, generator=self.generator, dtype=x.dtype) * 2 - 1
        return where(self.is_short(x) & may_be_exact, x, x * (1 + noise * self.epsilon))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        rounds = torch.Tag.pointwise in func.tags or any(
            s in name for s in ("sum", "mean", "softmax", "loss")
        )
        rounds |= name in self.ALSO_ROUNDED.split()
        if not rounds or func._schema.is_mutable or name in self.EXACT.split():
            return result
        if not isinstance(result, Tensor) or not result.is_floating_point():
            return result
        # A 1 that has swallowed something smaller only looks exact.
        may_be_exact = name not in ("sigmoid", "tanh", "_softmax")
        for x in args if torch.Tag.pointwise in func.tags else ():
            if isinstance(x, Tensor) and x.is_floating_point():
                may_be_exact = self.is_short(x) & may_be_exact
        result = func(*tree_map_only(Tensor, self.moved, args), **(kwargs or {}))
        if name == "_softmax":  # the normaliser's error is shared by its whole row
            result = result * self.moved(torch.ones_like(result.sum(args[1], True)), False)
        return self.moved(result, may_be_exact)


class FrozenMaxima(TorchFunctionMode):
    """A softmax's gradient through its shift is 0, but it cancels a rounding error. torch.softmax
    does without that, and so may a rewrite.
    """

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.detach() + 0 * result.nan_to_num() if _name(func) == "amax" else result


class EmptyMaxima(TorchFunctionMode):
    """A row of -inf is not shifted, as in torch.logsumexp."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.masked_fill(result == -torch.inf, 0) if _name(func) == "amax" else result


class FarFills(TorchFunctionMode):
    """A fill of -inf is approached from afar, as an input of -inf is."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if _name(func) == "masked_fill" and isinstance(args[2], float) and args[2] == -torch.inf:
            args = (*args[:2], -300.0)
        return func(*args, **(kwargs or {}))


class FaintMasks(TorchFunctionMode):
    """A bool factor approaches 0, in each element at a pace of its own."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ != "mul" or getattr(args[1], "dtype", None) is not torch.bool:
            return func(*args, **(kwargs or {}))
        x, mask = torch.broadcast_tensors(*args)
        return where(mask, x, x.detach() * pace(x) * 1e-20)


def pace(x, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(x.shape, generator=generator, dtype=torch.float64) + 1


class VectorLogit(TorchDispatchMode):
    """With an eps, eager's slope at NaN is 0 in its vector loop and NaN in the scalar tail. This is
    the former, which stock Inductor gives too.
    """

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        has_eps = func.overloadpacket is aten.logit_backward and args[2:] not in ((), (None,))
        return result.masked_fill(args[1].isnan(), 0) if has_eps else result
