"""Runs one call of a compiled graph again, uncompiled, while a Tape records it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._pytree import tree_leaves

from fusepass._torch import autograd, dtensors, ranks, schemas, storages
from fusepass._torch.modules import copy_graphs, graph_modules
from fusepass.graph import source
from fusepass.graph.effects import Effects, subgraphs
from fusepass.graph.names import attention_arguments, name_of, op_of
from fusepass.graph.origins import is_ours
from fusepass.graph.table import ATTENTIONS, RANDOM
from fusepass.nonfinite.lockstep import CannotReplay, Lockstep
from fusepass.nonfinite.tape import Site, Tape, is_readable
from fusepass.nonfinite.team import Team

Tangents = dict[int, Tensor]  # the gradient that reached each output, by its position
_INLINED = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap", "hints_wrapper")


class Program:
    """A graph, and the state of torch in which it runs."""

    def __init__(self, module: GraphModule) -> None:
        self.module = copy_graphs(module)
        self.inputs = self.module.graph.find_nodes(op="placeholder")
        self.names = list(map(_input_name, module.graph.find_nodes(op="placeholder")))
        self.grad_enabled = torch.is_grad_enabled()
        devices = [d for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)]
        self.autocast = {device: torch.get_autocast_dtype(device) for device in devices}
        effects = Effects(self.module.graph)
        self.overwritten = [
            i
            for i, node in enumerate(self.inputs)
            if not all(map(dtensors.conversion_name, effects.writes_to(node)))
        ]
        self.is_random = is_random(self.module)

    def to_copy(self, inputs: Sequence[Any]) -> list[int]:
        """The inputs to save before a call. It is rarely known whether a graph writes to a sharded
        one, so that is left to its version to tell.
        """
        return [i for i in self.overwritten if not ranks.is_sharded(inputs[i])]


def is_random(module: GraphModule) -> bool:
    return any(_draws_random_numbers(node) for m in graph_modules(module) for node in m.graph.nodes)


def _draws_random_numbers(node: Node) -> bool:
    name, op = (name_of(node) or "").rstrip("_"), op_of(node)
    if op in ATTENTIONS:
        given = attention_arguments(node)
        return bool(given.get("dropout_p") and given.get("training", True))
    if "dropout" in name:
        given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
        return bool(given.get("p", 0.5) and given.get("training", True))
    return op in RANDOM or schemas.is_seeded(schemas.operator_for(node.target, name))


def _input_name(placeholder: Node) -> str:
    """Shortens Dynamo's `L['self']._modules['a']._parameters['weight']` to `self.a.weight`."""
    name = getattr(
        getattr(placeholder.meta.get("grapharg"), "source", None), "name", placeholder.name
    )
    name = re.sub(
        r"\._(?:modules|parameters|buffers)\['(.*?)'\]", r".\1", name() if callable(name) else name
    )
    return re.sub(r"\b[LG]\['(.*?)'\]", r"\1", name)


class Call:
    """Holds references to the inputs. Only those that the graph overwrites are copied."""

    def __init__(self, program: Program, inputs: Sequence[Any]) -> None:
        self.program, self.inputs = program, list(inputs)
        for i in program.to_copy(inputs):
            x = inputs[i]
            self.inputs[i] = x.detach().clone().requires_grad_() if x.requires_grad else x.clone()
        self.tensors = [x for x in self.inputs if isinstance(x, Tensor)]
        self.versions = list(map(autograd.version_of, self.tensors))
        self.settings = ranks.settings() if any(map(dtensors.is_dtensor, self.tensors)) else None
        self.holds_a_gradient = False  # whether its backward has run with create_graph=True
        self.random: dict[int, Tensor] = {}  # generator states by GPU index; -1 is the CPU
        if program.is_random:
            gpus = {x.get_device() for x in self.tensors if x.is_cuda}
            self.random = {gpu: torch.cuda.get_rng_state(gpu) for gpu in gpus}
            self.random[-1] = torch.get_rng_state()

    @contextmanager
    def _original_torch_state(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.program.grad_enabled))
            # An enclosing checkpoint counts saved tensors with its hooks, so hide ours from it.
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
            )
            for kind, dtype in self.program.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            for device, state in self.random.items():
                if device < 0:
                    torch.set_rng_state(state)
                else:
                    torch.cuda.set_rng_state(state, device)
            yield

    @contextmanager
    def replayed(self, module: GraphModule, team: Team | None = None) -> Iterator["Replay"]:
        """The ranks of the `team` all replay it now, so it may make collectives."""
        if not all(is_readable(ranks.local_of(x)) for x in self.tensors):
            raise CannotReplay("it takes a tensor subclass")
        if any(map(storages.has_lost_its_memory, map(ranks.local_of, self.tensors))):
            raise CannotReplay("an input's memory has been freed since")
        if self.versions != list(map(autograd.version_of, self.tensors)):
            raise CannotReplay("an input has been overwritten since")
        gpus = [device for device in self.random if device >= 0]
        with torch.random.fork_rng(gpus), ranks.settings_restored(self.settings):
            replay = Replay(self, team)
            with self._original_torch_state():
                replay.forward(module)
            yield replay


class Replay:
    def __init__(self, call: Call, team: Team | None) -> None:
        self.tape, self.call = Tape(), call
        self.lockstep = Lockstep(self.tape, team)
        self.leaves = [
            x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x
            for x in call.inputs
        ]
        named = zip(call.program.names, call.inputs, strict=True)
        self.names = {name: x for name, x in named if isinstance(x, Tensor)}
        self.outputs: list[Any] = []

    def forward(self, module: GraphModule) -> None:
        with self.tape, self.lockstep:
            written = self.call.program.overwritten
            inputs = [x.clone() if i in written else x for i, x in enumerate(self.leaves)]
            self.outputs = tree_leaves(AtSites(module, self.tape).run(*inputs))

    def backward(self, tangents: Tangents) -> list[Tensor | None]:
        leaves = [x for x in self.leaves if isinstance(x, Tensor) and x.requires_grad]
        roots = {i: g for i, g in tangents.items() if self.outputs[i].requires_grad}
        outputs, given = [self.outputs[i] for i in roots], list(roots.values())
        with self.tape, self.lockstep:
            grads = torch.autograd.grad(
                outputs, leaves, given, retain_graph=True, allow_unused=True
            )
        return list(grads)


class AtSites(Interpreter):
    """Runs a graph so that the tape has each operation at its node's line."""

    def __init__(
        self, module: GraphModule, tape: Tape, callers: Sequence[source.Place] = ()
    ) -> None:
        super().__init__(module)
        self.tape, self.callers, self.extra_traceback = tape, callers, False

    def run_node(self, n: Node) -> Any:
        places = [*self.callers, *source.places_in(n.meta.get("stack_trace") or "")]
        spelled = "" if is_ours(n) else name_of(n) or ""
        with self.tape.at(Site({"truediv": "div"}.get(spelled, spelled), places)):
            if getattr(n.target, "__name__", None) in _INLINED:
                (_, *args), _ = self.fetch_args_kwargs_from_env(n)
                return AtSites(next(subgraphs(n)), self.tape, self.callers).run(*args)
            return super().run_node(n)
