"""The two ways back from a result that was computed in chunks.

Autograd records every operation on a deferred tensor as it would on an ordinary one. That graph
serves hooks, second derivatives and autograd's own errors, but running it makes the logits whole.
So a result also has a short way to the layer's operands, which it takes if nobody could tell.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import autograd, dynamo, storages
from fusepass.deferred.layers import GRADIENT_IS_SEEN, Onlookers
from fusepass.graph.walking import walk

Run = Callable[..., tuple[Tensor, ...]]


def _has_a_hooked_node(onlookers: list[Onlookers], first_nodes: list[Any]) -> bool:
    """Whether one of the nodes that the short way passes by has a hook, however it got there."""
    ends = set().union(*(each.operand_nodes for each in onlookers))

    def sources(node: Any) -> list[Any]:
        inner = (n for n, _ in node.next_functions if n and n.next_functions)
        return [n for n in inner if autograd.identity(n) not in ends]

    return any(map(autograd.has_hooks, walk(first_nodes, sources, None)))


def _is_looked_at(onlookers: Onlookers) -> bool:
    if onlookers.is_certain:
        return True
    if not autograd.wants_chosen_gradients():
        return False
    # Such a backward may ask for the gradient at a node, or at a tensor, without our hearing of it.
    with storages.without_subclass_functions():
        tensors = (ref() for ref in onlookers.tensors)
        return onlookers.has_given_a_node or any(x is not None and x.retains_grad for x in tensors)


class Shortcut(torch.autograd.Function):
    """Gives run(*inputs). `recorded` are the same results as autograd has them, with no values."""

    is_a_deferred_head = True  # for those who walk autograd's graph

    @staticmethod
    def forward(
        ctx: Any, run: Run, onlookers: list[Onlookers], count: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        given, recorded = tensors[:count], tensors[count:]
        inputs = [x.detach().requires_grad_(x.requires_grad) for x in given]
        with torch.enable_grad():
            results = run(*inputs)
        ctx.onlookers, ctx.count, ctx.recorded = onlookers, count, len(recorded)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *results)
        # A copy, since the user may overwrite a result that the short way has saved.
        copies = tuple(x.detach().clone() for x in results)
        ctx.versions = [
            (x.detach(), autograd.version_counter(r))
            for x, r in zip(copies, recorded, strict=False)
        ]
        pairs = zip(copies, recorded or results, strict=True)
        ctx.mark_non_differentiable(*(x for x, like in pairs if not like.requires_grad))
        return copies

    @staticmethod
    @dynamo.untraced
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, gradients = ctx.saved_tensors, dict[int, Tensor | None]()
        inputs, results = saved[: ctx.count], saved[ctx.count :]
        for copy, counter in ctx.versions:
            if autograd.version_of(copy):  # Autograd then objects, if the recorded call saved it.
                torch.autograd.graph.increment_version(counter)
        given = [(x, t) for x, t in zip(results, tangents, strict=True) if t is not None]
        is_ordinary = not torch.is_grad_enabled() and not any(
            autograd.is_batched(tangent) for _, tangent in given
        )
        is_connected = all(x.requires_grad for x, _ in given)
        nodes = [node for node, _ in ctx.next_functions[ctx.count :] if node]
        is_seen = not (is_ordinary and is_connected) or any(map(_is_looked_at, ctx.onlookers))
        is_seen = is_seen or _has_a_hooked_node(ctx.onlookers, nodes)
        if ctx.recorded and given and is_seen:
            for onlookers in ctx.onlookers:
                onlookers.report_whole(GRADIENT_IS_SEEN)
            return *[None] * (3 + ctx.count), *tangents
        needed = [i for i, x in enumerate(inputs) if x.requires_grad]
        if given:
            roots, weights = zip(*given, strict=True)
            with storages.without_autocast():
                found = torch.autograd.grad(
                    roots,
                    [inputs[i] for i in needed],
                    weights,
                    retain_graph=autograd.keeps_graph(),
                    allow_unused=True,
                )
            gradients.update(zip(needed, found, strict=True))
        return None, None, None, *map(gradients.get, range(ctx.count + ctx.recorded))


def with_both_ways(
    run: Run, inputs: Sequence[Tensor], recorded: Sequence[Tensor], onlookers: Iterable[Onlookers]
) -> tuple[Tensor, ...]:
    if not any(x.requires_grad for x in recorded):
        with torch.no_grad():
            return run(*inputs)
    return Shortcut.apply(run, list(onlookers), len(inputs), *inputs, *recorded)


def as_one_node(run: Run) -> Run:
    """The watch checks a graph's gradients at a single node."""

    def through_a_node(*inputs: Tensor) -> tuple[Tensor, ...]:
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
            return run(*inputs)
        return Shortcut.apply(run, [], len(inputs), *inputs)

    return through_a_node
