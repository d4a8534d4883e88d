"""Defers the product of an output layer, however that layer is spelled."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import autograd, storages
from fusepass.deferred import entering, recording, sites, tensor
from fusepass.deferred.layers import Layer, logits_in_blocks
from fusepass.deferred.lines import users_line
from fusepass.deferred.recipes import Expr, Recipe
from fusepass.deferred.sites import Site

aten = torch.ops.aten
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def with_deferred_product(call: Callable[[], Any], site: Site, vocabularies: Container[int]) -> Any:
    """Runs a call such as F.linear, which ends in one of ATen's matrix products."""
    if not storages.is_plain_eager():
        return call()
    with recording.recording() as open_call, _Products(site, vocabularies, open_call):
        return call()


@dataclass(eq=False)
class _Products(autograd.DispatchMode):
    site: Site
    vocabularies: Container[int]
    call: recording.Recording

    def __post_init__(self) -> None:
        super().__init__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not types and not kwargs:
            with autograd.recording_again():
                operands = _operands(func, args)
                if operands and self._is_worth_it(*operands):
                    return self._deferred(func, args, *operands)
        if not types and torch.is_inference_mode_enabled():
            with self:
                if (result := storages.decomposed(func, args, kwargs)) is not NotImplemented:
                    return result
        with storages.without_subclass_functions():
            result = func(*args, **kwargs)
        if func is aten._to_copy.default and not types:  # Under autocast, the cast is the copy.
            self.call.private.append(result)
        return result

    def _is_worth_it(self, hidden: Tensor, weight: Tensor, *bias: Tensor) -> bool:
        kinds = {(x.dtype, x.device, x.layout) for x in (hidden, weight, *bias)}
        return (
            kinds == {(weight.dtype, weight.device, torch.strided)}
            and weight.dtype in _DTYPES
            and hidden.size(1) == weight.size(1) > 0
            and all(x.shape == weight.shape[:1] for x in bias)
            and len(weight) in self.vocabularies
            and sites.lowers_the_peak(
                len(hidden), weight.shape, weight, weight.dtype, self.site.options
            )
            and entering.DEFERRED_INPUTS.install()
            and self.site.takes_its_turn(torch.is_grad_enabled())
        )

    def _deferred(self, func: Any, args: Any, *operands: Tensor) -> Tensor:
        hidden, weight, *bias = (self.call.own(x).expand(x.shape) for x in operands)
        place, is_training = users_line(), torch.is_grad_enabled()
        layer = Layer(hidden, weight, bias[0] if bias else None, self.site, place, is_training)
        layer.onlookers.note_operands(args)
        like = torch.empty(*args[-2].shape[:-1], len(weight), dtype=weight.dtype, device="meta")
        logits, state = self.call.new_tensor(like, weight.device, tensor.wrap)
        recipe = Recipe(Expr(layer, (), {}, len(hidden), len(weight), place=place), -1)
        in_chunks = partial(_in_blocks, layer, like.shape)
        state.memory.write(_whole, (layer, like.shape), {}, in_chunks=in_chunks, layer=layer)
        self.call.note(logits, state, recipe, has_gradient=True)
        self.site.report_deferred(place, layer.nbytes, sum(x.nbytes for x in layer.operands))
        return logits


def _whole(layer: Layer, shape: torch.Size) -> Tensor:
    return torch.nn.functional.linear(*layer.operands).view(shape)


def _in_blocks(layer: Layer, shape: torch.Size) -> Tensor | None:
    if not layer.site.gave_elements:
        return None
    return logits_in_blocks(layer.block_rows, *layer.operands).view(shape)


def _operands(func: Any, args: Any) -> tuple[Tensor, ...]:
    """The hidden states, the weight with a row for each word, and any bias. Empty for no layer."""
    if func is aten.bmm.default and args[0].ndim == args[1].ndim == 3:
        hidden, weights = args
        is_shared = len(weights) == 1 or (weights.stride(0) == 0 and not weights.requires_grad)
        is_a_layer = is_shared and len(hidden) == len(weights) > 0
        return (hidden.flatten(0, 1), weights[0].t()) if is_a_layer else ()
    if func in (aten.mm.default, aten.addmm.default) and args[-2].ndim == args[-1].ndim == 2:
        return args[-2], args[-1].t(), *args[:-2]
    return ()
