"""torch.nn.functional's losses on deferred tensors. Each is one head, however torch composes it."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fusepass._torch import dynamo, storages
from fusepass.deferred import extending
from fusepass.deferred.layers import GRADIENT_IS_SEEN
from fusepass.deferred.recipes import NeedsWhole, Operand, Recipe, row_shape
from fusepass.deferred.states import hollow_state, make_whole, recipe_for_use

_CLASSIFICATIONS = (F.cross_entropy, F.nll_loss)
_WEIGHTED = (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
_POINTWISE = (F.kl_div, F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, *_WEIGHTED)
LOSSES = (*_CLASSIFICATIONS, *_POINTWISE)
Given = dict[str, Any]  # a loss's arguments, by name


def arguments_of(loss: Callable[..., Tensor], args: Any, kwargs: Any) -> Given | None:
    """None for a call that is left to the operators that it is composed of."""
    bound = inspect.signature(loss).bind(*args, **kwargs)
    bound.apply_defaults()
    given = dict(bound.arguments)
    is_legacy = any(given.pop(name, None) is not None for name in ("size_average", "reduce"))
    if loss in _CLASSIFICATIONS:
        is_understood = given["reduction"] in ("none", "sum", "mean")
    else:
        is_understood = given["reduction"] in ("sum", "mean", "batchmean")
        is_understood &= loss in _WEIGHTED or given.get("weight") is None
    numbers = (given.get(name) for name in ("ignore_index", "label_smoothing", "beta", "delta"))
    if is_legacy or not is_understood or any(isinstance(x, Tensor) for x in numbers):
        return None
    # The backward reads these, and the user may overwrite any that eager's backward would not.
    # A deferred tensor's clone costs nothing.
    tensors = [name for name, x in given.items() if isinstance(x, Tensor)]
    for name in tensors if torch.is_grad_enabled() else ():
        given[name] = given[name] if _eager_saves(loss, given, name) else given[name].clone()
    return given


def _eager_saves(loss: Callable[..., Tensor], given: Given, name: str) -> bool:
    """Whether it surely saves the tensor itself, and not a cast or a contiguous copy."""
    x, logits = given[name], given["input"]
    is_cast = x.dtype != logits.dtype or torch.is_autocast_enabled(x.device.type)
    is_copied = loss in _CLASSIFICATIONS and not x.is_contiguous()
    if is_copied or (is_cast and x.dtype not in (torch.float32, torch.int64)):
        return False
    if loss not in (F.cross_entropy, F.kl_div, F.l1_loss) or not x.is_floating_point():
        return True
    is_changed_first = given.get("log_target") or given.get("label_smoothing")
    return (
        loss is not F.l1_loss and name == "target" and logits.requires_grad and not is_changed_first
    )


def recipe_of(loss: Callable[..., Tensor], given: Given) -> tuple[Recipe, Tensor]:
    """The recipe of the loss, and a tensor with its shape and dtype."""
    x, target = given["input"], given["target"]
    is_by_label = loss in _CLASSIFICATIONS and not target.is_floating_point()
    if x.ndim == 0 or not (is_by_label or x.shape == target.shape):
        raise NeedsWhole
    dtype = _dtype_of(loss, given)
    # Halves are summed in float32, as eager's kernels sum them.
    wide = torch.promote_types(dtype, torch.float32)
    recipe = (_classification if loss in _CLASSIFICATIONS else _pointwise)(loss, given, wide)
    shape = [] if recipe.finish else row_shape(x.shape, _class_dim(x))
    return recipe, torch.empty(shape, dtype=dtype, device=x.device)


def _dtype_of(loss: Callable[..., Tensor], given: Given) -> torch.dtype:
    """Runs it on single elements, which also raises eager's errors about dtypes and options."""

    def one_element(x: Tensor) -> Tensor:
        return torch.zeros([1] * x.ndim, dtype=x.dtype, device=x.device)

    return loss(**tree_map_only(Tensor, one_element, given)).dtype


def _class_dim(x: Tensor) -> int:
    return -max(x.ndim - 1, 1)


def _total(recipe: Recipe, count: Callable[[], Any]) -> Recipe:
    return Recipe(recipe.expr, None, finish=lambda rows: rows.sum() / count(), is_a_total=True)


def _pointwise(loss: Callable[..., Tensor], given: Given, dtype: torch.dtype) -> Recipe:
    x, options = given["input"], given | {"reduction": "none"}
    tensors = {name: each for name, each in options.items() if isinstance(each, Tensor)}
    if torch.broadcast_shapes(*(each.shape for each in tensors.values())) != x.shape:
        raise NeedsWhole
    if any(each.requires_grad for name, each in tensors.items() if "weight" in name):
        raise NeedsWhole
    operands = (options.pop("input"), options.pop("target"))
    elements = extending.pointwise(loss, operands, options, x.shape, lambda each: each)
    rows = row_shape(x.shape, elements.dim)
    expr = replace(
        elements.expr, args=tuple(_matrix(each, rows, dtype) for each in elements.expr.args)
    )
    count = {"sum": 1, "mean": x.numel(), "batchmean": len(x)}[given["reduction"]]
    return _total(Recipe(expr.then("sum", -1, keepdim=True, columns=1), None), lambda: count)


def _matrix(x: Any, rows: list[int], dtype: torch.dtype) -> Any:
    """A loss does not broadcast its target, so even a single row must be a matrix."""
    return Operand(x.tensor.to(dtype), rows) if isinstance(x, Operand) else x.then("to", dtype)


def _classification(loss: Callable[..., Tensor], given: Given, dtype: torch.dtype) -> Recipe:
    options: Given = given | {"reduction": "none"}
    count: Callable[[], Any]
    x, target, weight = (options.pop(name) for name in ("input", "target", "weight"))
    recipe, class_dim = recipe_for_use(x), _class_dim(x)
    rows = row_shape(x.shape, class_dim)
    if recipe.dim != class_dim:
        raise NeedsWhole("its classes are not the vocabulary")
    if weight is not None:
        if weight.shape != (x.size(class_dim),) or weight.requires_grad or hollow_state(weight):
            raise NeedsWhole
        weight = weight.to(dtype)
    if target.is_floating_point():
        pair = extending.pointwise(loss, (x, target), {}, x.shape, lambda each: each)
        labels, count = _matrix(pair.expr.args[1], rows, dtype), partial(math.prod, rows)
    elif list(target.shape) == rows and target.dtype == torch.int64:
        labels = Operand(target, rows, is_flat=True)
        count = partial(_weight_of, target, weight, options["ignore_index"])
    else:
        raise NeedsWhole
    column = None if weight is None else Operand(weight)
    each = extending.cast(recipe.expr, x.dtype, dtype).then(loss, labels, column, **options)
    found = Recipe(each.then("unsqueeze", -1, columns=1), None)
    if given["reduction"] == "none":
        return found
    return _total(found, count if given["reduction"] == "mean" else lambda: 1)


def _weight_of(labels: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    counts = labels != ignored
    if weight is None:
        return counts.sum()
    return weight[labels.where(counts, 0)].where(counts, 0).sum()


def recorded(loss: Callable[..., Tensor], given: Given, like: Tensor) -> Tensor:
    """Stands in autograd's graph for the loss. If a gradient does come this way, the loss is
    computed again on whole logits.
    """
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values())):
        return like
    options = {name: x for name, x in given.items() if name not in tensors}
    device = like.device.type
    autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))

    def again(*operands: Tensor) -> Tensor:
        with torch.autocast(*autocast):
            return loss(**dict(zip(names, operands, strict=True)), **options)

    names = list(tensors)
    return _Recomputed.apply(again, like, *tensors.values())


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Callable[..., Tensor], like: Tensor, *operands: Tensor) -> Tensor:
        ctx.loss = loss
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        return torch.empty_like(like)

    @staticmethod
    @dynamo.untraced
    def backward(ctx: Any, tangent: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if tangent is None:
            return (None,) * len(ctx.needs_input_grad)
        for x in saved:
            make_whole(x, GRADIENT_IS_SEEN)
        with torch.enable_grad(), storages.without_subclass_functions():
            # Through views, so that an operand gets no share of one that was computed from it.
            operands = [x.view_as(x) for x in saved]
            result = ctx.loss(*operands)
        wanted = [x for x, is_needed in zip(operands, needs, strict=True) if is_needed]
        found = iter(
            torch.autograd.grad(result, wanted, tangent, create_graph=torch.is_grad_enabled())
        )
        return None, None, *(next(found) if is_needed else None for is_needed in needs)
