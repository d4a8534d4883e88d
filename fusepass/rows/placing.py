"""Where a program's one call goes: at its last result, with the uses of earlier ones after it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch.fx import Node

from fusepass.graph.names import tensor_of
from fusepass.graph.view import View
from fusepass.rows.results import Result

Sources = Callable[[list[Result]], list[Node]]


def users_to_move(results: list[Result], live: set[Node]) -> list[Node]:
    """The nodes before the last result that depend on an earlier one, in graph order."""
    replaced = {result.node for result in results}
    moved: dict[Node, None] = {}
    node = results[0].node
    while node is not results[-1].node:
        is_needed = node in live and node not in replaced
        if any(n in moved or (is_needed and n in replaced) for n in node.all_input_nodes):
            moved[node] = None
        node = node.next
    return list(moved)


def runs(
    view: View, results: list[Result], live: set[Node], sources: Sources
) -> Iterator[list[Result]]:
    """The results in as few runs as can each come from one call."""
    run: list[Result] = []
    for result in results:
        if run and not _can_share(view, [*run, result], live, sources):
            yield run
            run = []
        run.append(result)
    yield run


def _can_share(view: View, results: list[Result], live: set[Node], sources: Sources) -> bool:
    effects, last = view.effects, results[-1].node
    moved, inputs = users_to_move(results, live), sources(results)
    if not set(inputs).isdisjoint([*moved, *(result.node for result in results)]):
        return False
    if len({effects.mode[node].is_inference for node in (*moved, *(r.node for r in results))}) > 1:
        return False

    def is_intact(source: Node, reader: Node) -> bool:
        return not effects.is_written_between(source, reader, last)

    def can_move(node: Node) -> bool:
        if node not in live:  # but it may be asked for a size before the call
            return all(isinstance(size, int) for size in getattr(tensor_of(node), "shape", ()))
        here, there = effects.mode[node], effects.mode[last]
        is_inert = not any(view[source].differentiable for source in node.all_input_nodes)
        is_alike = here == there or (here.autocast == there.autocast and is_inert)
        is_unwritten = all(is_intact(n, node) for n in node.all_input_nodes)
        return effects.is_pure(node) and is_alike and is_unwritten

    is_unwritten = all(is_intact(n, result.node) for result in results for n in sources([result]))
    return is_unwritten and all(map(can_move, moved))


@contextmanager
def with_gradients(view: View, are_needed: bool) -> Iterator[None]:
    """The last result may be a metric under no_grad, though an earlier one is a loss."""
    cursor = view.cursor
    mode = view.effects.mode[cursor]
    if mode.grad_enabled or not are_needed:
        yield
        return

    def switch(is_on: bool) -> None:
        view.insert_with_example(None, torch._C._set_grad_enabled, (is_on,), {})
        view.effects.mode[cursor] = replace(mode, grad_enabled=is_on)

    switch(True)
    try:
        yield
    finally:
        switch(False)
