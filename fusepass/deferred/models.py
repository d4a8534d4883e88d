"""fusepass.defer(): deferred logits for models that are not compiled.

Nothing is stored on a model, so its state dict, its copies and its pickles are as they were. Torch
asks each module for a replacement of its call, which is how `Module.compile` works. We answer for
all of them, and watch for the product only inside the few modules that may hold the output layer.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from fusepass._torch import dynamo, modules
from fusepass.deferred import sites
from fusepass.deferred.products import with_deferred_product
from fusepass.deferred.sites import Site
from fusepass.engine.settings import split_options
from fusepass.listeners import listeners_for
from fusepass.options import Given, Options
from fusepass.rows.layers import chunk_bytes
from fusepass.rules.rows import SHORTEST_ROW

Model = TypeVar("Model", bound=nn.Module)
_PRODUCTS: set[Any] = {F.linear, torch.einsum, Tensor.__matmul__}
_PRODUCTS |= {getattr(owner, n) for owner in (torch, Tensor) for n in ("matmul", "mm", "addmm")}
_MOST_HEADS = 2
_PATIENCE = 64  # A module that has not multiplied by the vocabulary in this many calls never will.


@dataclass(eq=False)
class _Finder(TorchFunctionMode):
    """Is active while a module's own code runs, and not that of its children."""

    site: Site
    vocabularies: set[int]
    calls: int = 0
    has_multiplied: bool = False

    @property
    def has_given_up(self) -> bool:
        return self.calls > _PATIENCE and not self.has_multiplied

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or func not in _PRODUCTS or set(types) - {Tensor}:
            return func(*args, **kwargs or {})
        return self._product(func, args, kwargs or {})

    @dynamo.untraced
    def _product(self, func: Any, args: Any, kwargs: Any) -> Any:
        given = tree_leaves((args, kwargs))
        tensors = [x for x in given if isinstance(x, Tensor) and not x.is_nested and x.ndim > 1]
        if len(tensors) != 2 or all(self.vocabularies.isdisjoint(x.shape) for x in tensors):
            return func(*args, **kwargs)
        self.has_multiplied = True
        most_bytes = tensors[0].shape[:-1].numel() * max(self.vocabularies) * tensors[0].itemsize
        if most_bytes <= chunk_bytes(self.site.options, tensors[0].device):
            return func(*args, **kwargs)
        return with_deferred_product(partial(func, *args, **kwargs), self.site, self.vocabularies)


_finders = WeakIdKeyDictionary()  # for each known module, its finder or None
_everywhere: list[Options] = []  # under `fusepass run`, the options for models that are not known


def defer(model: Model, options: Given = None) -> Model:
    """Has an uncompiled model return large logits as a deferred tensor, and returns that model.

    Whatever then reduces them along the vocabulary runs in chunks, and anything else makes them
    whole. `options` are the `fusepass.` ones of torch.compile.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fusepass.defer: model must be an nn.Module, got {type(model).__name__}")
    ours, others = split_options(options)
    if others:
        raise ValueError(f"fusepass.defer: {next(iter(others))!r} is no option of fusepass")
    _finders.update(_finders_for(model, ours))
    modules.intercept_calls(_call)
    return model


def defer_everywhere(options: Options) -> None:
    if sites.is_allowed(options):
        _everywhere[:] = [options]
        modules.intercept_calls(_call)


def is_an_output_weight(x: Tensor) -> bool:
    """Whether it is a matrix of a module in which we look for the output layer."""
    watched = ((m, finder) for m, finder in _finders.items() if finder)
    return any(
        x is p and not finder.vocabularies.isdisjoint(x.shape)
        for module, finder in watched
        for p in module.parameters()
    )


def _matrices(module: nn.Module) -> list[Tensor]:
    found = module.parameters(recurse=False)
    return [p for p in found if not nn.parameter.is_lazy(p) and p.ndim == 2]


def _vocabularies(parts: list[nn.Module]) -> set[int]:
    """The sizes that logits may have: the model's widest result, or that of an embedding, which may
    be tied. A width that a later layer takes in, or that many layers give, is an inner one.
    """
    linear = [m for m in parts if isinstance(m, nn.Linear)]
    last_reader = {layer.in_features: i for i, layer in enumerate(linear)}
    widths = [
        m.out_features for i, m in enumerate(linear) if last_reader.get(m.out_features, i) <= i
    ]
    others = (m for m in parts if not isinstance(m, (nn.Linear, nn.Embedding)))
    widths += (max(p.shape) for module in others for p in _matrices(module))
    widest = max((n for n, count in Counter(widths).items() if count <= _MOST_HEADS), default=0)
    embedded = (m.num_embeddings for m in parts if isinstance(m, nn.Embedding))
    return {n for n in (widest, *embedded) if n >= max(widest, SHORTEST_ROW)}


def _finders_for(model: nn.Module, options: Options) -> list[tuple[nn.Module, _Finder | None]]:
    """If no nn.Linear gives a vocabulary, any module around a weight of that size may give it."""
    parts = list(model.modules())
    words = _vocabularies(parts) if sites.is_allowed(options) else set()
    unclaimed = words - {m.out_features for m in parts if isinstance(m, nn.Linear)}

    def may_multiply(module: nn.Module) -> bool:
        if isinstance(module, (nn.Linear, nn.Embedding)):
            return getattr(module, "out_features", None) in words
        inside = (p for child in module.modules() for p in _matrices(child))
        return bool(unclaimed) and any(max(p.shape) in unclaimed for p in inside)

    def finder() -> _Finder:
        return _Finder(Site(options, listeners_for(options, None)), words)

    return [(module, finder() if may_multiply(module) else None) for module in parts]


def _call(call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if _everywhere and module not in _finders:
        found = _finders_for(module, _everywhere[0])
        _finders.update((m, finder) for m, finder in found if m not in _finders)
    finder = _finders.get(module)
    if finder and (finder.has_given_up or dynamo.is_compiled_module(module)):
        finder = None
    if finder is None and not isinstance(modules.innermost_function_mode(), _Finder):
        return call(*args, **kwargs)
    with modules.function_mode_replaced(_Finder, finder):
        if finder:
            finder.calls += 1
        return call(*args, **kwargs)
