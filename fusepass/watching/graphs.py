"""Graphs in a replay: those that were compiled, and those made of entries for the rules."""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from fusepass._torch import autograd, fakes
from fusepass._torch.modules import copy_graphs
from fusepass.engine.rewriting import rewrite_module
from fusepass.engine.settings import split_options
from fusepass.graph import source
from fusepass.graph.effects import Effects
from fusepass.nonfinite.replay import AtSites, Call, Program, Tangents
from fusepass.nonfinite.tape import Tape
from fusepass.options import Options
from fusepass.reporting.findings import Rewrite
from fusepass.rules.context import Surroundings
from fusepass.watching.entries import Entry, Given, Made, Operand, places_of
from fusepass.watching.functions import found_in, replaced_in

_REFLECTED = {f"__r{name}__": name for name in "sub pow mod floordiv matmul truediv".split()}
_REFLECTED["__rdiv__"] = "truediv"


class Compiled:
    """A graph that Dynamo traced. `options` are None unless it went to fusepass."""

    def __init__(self, traced: GraphModule, options: Options | None) -> None:
        self.program, self.options = Program(traced), options
        # A compiled optimizer has the parameters as attributes of its graph, and not as inputs.
        effects, attributes = Effects(traced.graph), traced.graph.find_nodes(op="get_attr")
        written = (node.target for node in attributes if effects.is_ever_written(node))
        self.written_attributes = [operator.attrgetter(name)(traced) for name in written]
        # The latest replay, which a dump can save.
        self.latest: tuple[Call, Tangents] | None = None

    def __call__(self, *inputs: Any) -> Any:
        return self._module(*inputs)

    @cached_property
    def _module(self) -> GraphModule:
        """With the repairs that it ran with, and without the kernels that would hide its lines."""
        if self.options:
            around = Surroundings(self.program.grad_enabled)
            rewrite_module(self.program.module, self.options, around)
        return self.program.module

    def holds(self, place: source.Place) -> bool:
        return place in map(source.location, self.program.module.graph.nodes)

    def replayed(self, tape: Tape, callers: list[source.Place], inputs: Sequence[Any]) -> Any:
        call, tangents = Call(self.program, inputs), Tangents()
        outputs = AtSites(self._module, tape, callers).run(*inputs)
        if self.options and self.options.dump_dir:
            self.latest = (call, tangents)
            for i, x in enumerate(outputs):
                if isinstance(x, Tensor) and x.grad_fn:
                    x.register_hook(lambda gradient, i=i: tangents.update({i: gradient}))
        return outputs


def run_rewritten(
    entries: list[Entry],
    outputs: list[tuple[Entry, int]],
    value: Callable[[Operand], Tensor],
    tape: Tape,
    any_order: bool,
) -> tuple[Sequence[Tensor], list[Rewrite]]:
    """Runs the entries as fusepass would rewrite them. `value` gives their other operands."""
    with autograd.without_dispatch_modes():
        builder = _Builder(value)
        module = builder.module(entries, outputs)
        fakes.add_examples(module, builder.inputs)
        rewritten = copy_graphs(module)
        around = Surroundings(grad_enabled=True, any_order=any_order)
        outcome = rewrite_module(rewritten, split_options(None)[0], around)
    with torch.enable_grad():
        return AtSites(rewritten, tape).run(*builder.inputs), outcome.findings.rewrites


class _Builder:
    """Writes entries as the graph that Dynamo would trace."""

    def __init__(self, value: Callable[[Operand], Tensor]) -> None:
        self.graph, self.value = Graph(), value
        self.inputs: list[Tensor] = []
        self._placeholders: dict[int, Node] = {}
        self._calls: dict[Entry, Node] = {}

    def module(self, entries: list[Entry], outputs: list[tuple[Entry, int]]) -> GraphModule:
        graph, grad_enabled = self.graph, True
        autocast, entered = dict[str, torch.dtype](), list[Node]()
        for entry in (*entries, None):
            if (wanted := entry.autocast if entry else {}) != autocast:
                for node in entered:
                    graph.call_function(torch.amp._exit_autocast, (node,))
                enter, autocast = torch.amp._enter_autocast, wanted
                entered = [graph.call_function(enter, (*x, True, False)) for x in wanted.items()]
            if (entry.grad_enabled if entry else True) != grad_enabled:
                grad_enabled = not grad_enabled
                graph.call_function(torch._C._set_grad_enabled, (grad_enabled,))
            if entry:
                self._calls[entry] = self._call(entry)
        graph.output(tuple(self._result(*each) for each in outputs))
        return GraphModule({}, graph)

    def _call(self, entry: Entry) -> Node:
        args, kwargs = replaced_in((entry.args, entry.kwargs), (Made, Given), self._operand)
        function, name = entry.function, entry.facts.name
        is_a_method = hasattr(function, "__objclass__") or function.__module__ == "torch._tensor"
        if function.__name__ == "__get__":
            node = self.graph.call_function(getattr, (args[0], name))
        elif name in _REFLECTED:
            node = self.graph.call_function(getattr(operator, _REFLECTED[name]), args[::-1])
        elif name.startswith("__") and hasattr(operator, name):
            node = self.graph.call_function(getattr(operator, name), args)
        elif is_a_method:
            node = self.graph.call_method(name, args, kwargs)
        else:
            node = self.graph.call_function(function, args, kwargs)
        frames = (
            f'  File "{file}", line {line}, in step\n' for file, line in places_of(entry.stack)
        )
        node.meta["stack_trace"] = "".join(frames)
        return node

    def _result(self, entry: Entry, index: int) -> Node:
        written = index - entry.returned
        if written >= 0:
            return self._operand(entry.written[written])
        node = self._calls[entry]
        return (
            self.graph.call_function(operator.getitem, (node, index)) if entry.is_a_tuple else node
        )

    def _operand(self, operand: Operand) -> Node:
        made = operand if isinstance(operand, Made) else operand.source
        if made is not None and made.entry in self._calls:
            return self._result(made.entry, made.index)
        x = self.value(operand)
        if id(x) not in self._placeholders:
            with self.graph.inserting_before(None):
                self._placeholders[id(x)] = self.graph.placeholder(f"input{len(self.inputs)}")
            self.inputs.insert(0, x)
        return self._placeholders[id(x)]


def holds_a_gradient(entries: list[Entry]) -> bool:
    return any(e.facts.name == "grad" and e.kwargs.get("create_graph") for e in entries)


def can_be_in_a_graph(entry: Entry) -> bool:
    """Dynamo breaks a graph at these, or would not have given their random numbers again."""
    has_objects = found_in((entry.args, entry.kwargs), (torch.Generator, type(lambda: None)))
    is_special = entry.facts.name in ("", "grad", "__deepcopy__")
    return not (entry.runs_python or has_objects or is_special)
