"""Notices a backward pass from a loss that no compiled graph computed, and finds its function.

After the first such pass, anomaly mode (without its NaN check) records each operation's stack for
one step. The second pass finds in those the function around both the model's call and the loss.
"""

import inspect
import math
import re
from collections import Counter
from itertools import islice, takewhile
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fusepass._torch import autograd, dynamo, fakes, patching
from fusepass._torch.patching import Original, Patch
from fusepass.command.results import Results
from fusepass.deferred.models import is_an_output_weight
from fusepass.diagnostics.recording import Recorder
from fusepass.graph import source
from fusepass.graph.source import Place
from fusepass.graph.walking import walk
from fusepass.listeners import Compiled
from fusepass.log import headline, warn_once
from fusepass.nonfinite.tape import current_stack, is_readable
from fusepass.reporting.findings import Miss
from fusepass.reporting.text import UNCOMPILED_LOSS
from fusepass.rules.rows import DEFER

_MOST_NODES = 200  # autograd nodes
# Autograd nodes with one of these in their name only move or cast a gradient.
_MOVES = "DDPSink View Reshape Squeeze Clone ToCopy Alias BackwardHook Register TBackward".split()
_REASON = (
    "the backward starts from a loss that was computed outside every compiled graph, so it is "
    "neither repaired nor fused"
)
_AFTER_A_HEAD = (
    "the loss over the vocabulary is fused, but the maths after it runs outside every compiled "
    "graph, and so is not repaired"
)
_DIFFERENTIATES_ITSELF = re.compile(r"(replay|replaying|kernels|rows|deferred|_functorch)[./\\]")
_NO_FUNCTION = "move the model's call and the loss into one function, and name that with --compile"
_REPAIRED = "fusepass.repaired"  # a key of a backward node's metadata


class _Observer:
    def __init__(self, recorder: Recorder, results: Results | None) -> None:
        self.recorder, self.results, self.passes = recorder, results, Counter[Place]()
        self.provisional: dict[Place, Miss] = {}
        self.keeps_stacks = False

    def release_anomaly_mode(self) -> None:
        """Turns it off if we turned it on. While it checks for NaN, it is the user's instead."""
        if self.keeps_stacks and not torch.is_anomaly_check_nan_enabled():
            self.keeps_stacks = False
            torch.set_anomaly_enabled(False, True)

    def on_backward(self, roots: Any) -> None:
        stack = current_stack()
        site = source.innermost(stack)
        if dynamo.is_side_compile() or autograd.running_node() is not None or _is_ours(stack):
            return
        self.passes[site] += 1
        self.release_anomaly_mode()
        if self.results:
            self.results.note(
                site, [x for x in tree_leaves(roots) if is_readable(x) and not x.ndim]
            )
        if self.passes[site] > 2:
            return
        starts = [x.grad_fn for x in tree_leaves(roots) if getattr(x, "grad_fn", None)]
        for function in _own_heads(starts):
            self.recorder.add_miss(_own_head_miss(function))
        nodes = _uncompiled(starts)
        if site in self.provisional:
            self.recorder.misses.remove(self.provisional.pop(site))
            self.recorder.changed()
        if not nodes:
            return
        reason = _AFTER_A_HEAD if autograd.is_a_deferred_head(nodes[-1]) else _REASON
        loss, model = (_stack_of(node) for node in (nodes[0], nodes[-1]))
        if loss:
            target = _function_around(loss, model, stack)
            hint = f"run with --compile {target}" if target else _NO_FUNCTION
            self.recorder.add_miss(
                Miss(UNCOMPILED_LOSS, "loss", *source.innermost(loss), reason, hint)
            )
            return
        hint = "name the function that computes it with --compile MODULE:FUNCTION"
        self.provisional[site] = Miss(UNCOMPILED_LOSS, "loss", *site, reason, hint)
        self.recorder.add_miss(self.provisional[site])
        if self.passes[site] == 1 and not torch.is_anomaly_enabled():
            self.keeps_stacks = True
            torch.set_anomaly_enabled(True, False)


def counted_as_compiled(graph: Compiled) -> Compiled:
    """A graph that runs without kernels leaves ordinary backward nodes, so its last are marked."""

    def run(*inputs: Any) -> Any:
        result = graph(*inputs)
        for x in tree_leaves(result):
            if node := getattr(x, "grad_fn", None):
                node.metadata[_REPAIRED] = True
        return result

    return run


def _is_ours(stack: list[Place]) -> bool:
    """Whether it is no new pass of the user's, but one in a check, a trace or a replay."""
    inner = list(takewhile(source.is_machinery, (file for file, _ in reversed(stack))))
    # A torch function mode, such as the watch's, makes the same call again.
    is_repeated = inner.count(patching.__file__) > 1
    is_internal = any(map(_DIFFERENTIATES_ITSELF.search, inner))
    return is_repeated or is_internal or not autograd.runs_for_real()


def _own_heads(roots: list[Any]) -> set[Any]:
    """The autograd.Functions near a loss that take an output layer's weight, and give no logits."""

    def sources(node: Any) -> list[Any]:
        return [] if autograd.is_compiled(node) else [n for n, _ in node.next_functions if n]

    def weights(node: Any) -> list[Any]:
        moved = walk(sources(node), lambda n: sources(n) if _only_moves(n) else [], None)
        return [n.variable for n in moved if hasattr(n, "variable")]

    found = set()
    for node in islice(walk(roots, sources, None), _MOST_NODES):
        if function := autograd.function_of(node):
            taken = filter(is_an_output_weight, weights(node))
            if any(max(w.shape) not in autograd.result_shape(node, 0) for w in taken):
                found.add(function)
    return found


def _own_head_miss(function: Any) -> Miss:
    code = inspect.unwrap(function.forward).__code__
    reason = (
        f"{function.__name__} applies the output layer itself, and gives no logits. So there are "
        "none to defer, and its own code decides how much memory they take"
    )
    return Miss(DEFER.name, DEFER.family, code.co_filename, code.co_firstlineno, reason)


def _only_moves(node: Any) -> bool:
    return any(word in node.name() for word in _MOVES)


def _is_bookkeeping(node: Any) -> bool:
    """Whether it only scales a loss, adds losses, or averages the losses of a batch."""
    operands = [autograd.result_shape(n, i) for n, i in node.next_functions if n is not None]
    is_average = node.name().startswith(("Mean", "Sum")) and all(len(s) < 2 for s in operands)
    is_small = all(math.prod(shape) == 1 for shape in operands)
    return is_average or is_small or _only_moves(node)


def _uncompiled(roots: list[Any]) -> list[Any]:
    """The autograd nodes of an uncompiled loss, ending with the model's. May be empty."""
    queue, found, compiled = list(roots), [], []
    for node in queue:
        if autograd.is_compiled(node) or _REPAIRED in node.metadata:
            compiled.append(node)
        elif node.next_functions and len(queue) < _MOST_NODES:
            if not _is_bookkeeping(node):
                found.append(node)
            queue += [n for n, _ in node.next_functions if n is not None and n not in queue]
    # Beside a compiled loss, what is left is a penalty on the weights or the like.
    edges = [(n, i) for node in queue for n, i in node.next_functions if n in compiled]
    is_compiled = compiled and all(math.prod(autograd.result_shape(*edge)) == 1 for edge in edges)
    return found + compiled[:1] if found and not is_compiled else []


def _stack_of(node: Any) -> list[Place]:
    return source.places_in("".join(node.metadata.get("traceback_", ())))


def _function_around(loss: list[Place], model: list[Place], running: list[Place]) -> str | None:
    around_model, active = (
        set(map(source.function_at, model)),
        set(map(source.function_at, running)),
    )
    candidates = [name for name in map(source.function_at, loss) if name and name not in active]
    around_both = [name for name in candidates if name in around_model]
    return around_both[-1] if around_both else next(iter(candidates), None)


_observers: list[_Observer] = []


@torch.compiler.disable
def _observe(roots: Any) -> None:
    try:
        _observers[0].on_backward(roots)
    except Exception as error:
        warn_once("outside", f"cannot tell whether the loss is compiled: {headline(error)}")


def _backward(original: Original, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if _observers and not torch.compiler.is_compiling():
        _observe(tensors)
    return original(tensors, *args, **kwargs)


def _grad(original: Original, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """With `create_graph`, the gradient is part of a loss whose own backward comes later."""
    if _observers and not torch.compiler.is_compiling() and not kwargs.get("create_graph"):
        _observe(outputs)
    return original(outputs, *args, **kwargs)


def _setting_anomaly_mode(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    """The user's `with` block restores the mode that it finds, so turn ours off first."""
    if _observers and not fakes.is_tracing() and not torch.compiler.is_compiling():
        _observers[0].release_anomaly_mode()
    original(self, *args, **kwargs)


LOSS_FINDER = Patch(
    "uncompiled losses",
    {
        "torch.autograd:backward": _backward,
        "torch.autograd:grad": _grad,
        "torch.autograd:detect_anomaly.__init__": _setting_anomaly_mode,
        "torch.autograd:set_detect_anomaly.__init__": _setting_anomaly_mode,
    },
)


def report_to(recorder: Recorder, results: Results | None) -> None:
    _observers.append(_Observer(recorder, results))
    LOSS_FINDER.install()
