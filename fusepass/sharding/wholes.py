"""Shows the rules each DTensor of a graph as the one plain tensor that it stands for."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map

from fusepass._torch import dtensors, fakes
from fusepass._torch.modules import graph_modules
from fusepass.graph.calls import parsed_op
from fusepass.graph.effects import PURE, Effects, nodes_in
from fusepass.graph.names import example_of, op_of
from fusepass.graph.origins import note_placements
from fusepass.graph.table import REARRANGEMENTS, Op

_LAYERS = (Op.LINEAR, Op.MATMUL, Op.ADDMM, Op.EINSUM)


@dataclass(frozen=True)
class Traced:
    """A call as Dynamo saw it, with examples in the place of its nodes."""

    target: Any
    arguments: tuple[Any, Any]
    operands: list[Any]
    result: Any


@dataclass
class Wholes:
    """What the rules are not shown."""

    traced: dict[Node, Traced] = field(default_factory=dict)
    redistributed: list[Node] = field(default_factory=list)  # layers, to where they already lay
    # Each nll_loss of a DTensor, with its log_softmax if that is in the graph.
    nll_losses: dict[Node, Node | None] = field(default_factory=dict)


def has_dtensors(module: GraphModule) -> bool:
    nodes = (node for each in graph_modules(module) for node in each.graph.nodes)
    return dtensors.api() is not None and any(dtensors.found_in(example_of(n)) for n in nodes)


def shows_shares(module: GraphModule) -> bool:
    """Whether it, or a body in it, takes a rank's own share of a partial result."""
    nodes = (node for each in graph_modules(module) for node in each.graph.nodes)
    sources = (x for n in nodes if dtensors.takes_the_local_part(n) for x in n.all_input_nodes)
    return dtensors.api() is not None and any(dtensors.is_partial(example_of(x)) for x in sources)


def show_as_wholes(graph: Graph) -> Wholes | None:
    """None if the graph has no DTensors, or none whose parts are ordinary tensors."""
    found = [x for n in graph.nodes for x in dtensors.found_in(example_of(n))]
    if not found or not all(fakes.is_plain(dtensors.local_part(x)) for x in found):
        return None
    wholes, plain = Wholes(), dict[int, Tensor]()
    for node in graph.nodes:
        # With `run_check`, from_local overwrites its operand with another rank's.
        if dtensors.conversion_name(node) and not node.kwargs.get("run_check"):
            node.meta[PURE] = True
    _skip_idle_redistributions(graph, wholes)
    for node in graph.nodes:
        arguments = map_arg((node.args, node.kwargs), example_of)
        operands = list(map(example_of, nodes_in((node.args, node.kwargs))))
        wholes.traced[node] = Traced(node.target, arguments, operands, example_of(node))
        if op_of(node) is Op.NLL_LOSS and dtensors.found_in(operands):
            wholes.nll_losses[node] = _log_softmax_behind(node.all_input_nodes[0])

    def whole(x: Any) -> Any:
        if dtensors.is_dtensor(x) and id(x) not in plain:
            plain[id(x)] = dtensors.as_one_tensor(x)
        return plain.get(id(x), x)

    for node in graph.nodes:
        if dtensors.found_in(example := example_of(node)):
            note_placements(node, getattr(example, "placements", ()))
            node.meta["example_value"] = tree_map(whole, example)
    return wholes


def _log_softmax_behind(node: Node) -> Node | None:
    while parsed_op(node) in (Op.CAST, *REARRANGEMENTS):
        node = node.all_input_nodes[0]
    return node if op_of(node) is Op.LOG_SOFTMAX else None


def _skip_idle_redistributions(graph: Graph, wholes: Wholes) -> None:
    """Tensor parallelism redistributes logits from Shard(2) to Shard(-1), which moves nothing and
    would keep the layer from its loss. It does place the gradient, so `placing.py` puts it back.
    """
    calls = [node for node in graph.nodes if dtensors.conversion_name(node) == "redistribute"]
    effects = Effects(graph) if calls else None
    for call in calls:
        assert effects is not None
        layer = call.all_input_nodes[0]
        before, after = example_of(layer), example_of(call)
        if op_of(layer) not in _LAYERS or len(layer.users) > 1 or call in effects.watched:
            continue
        is_idle = (before.placements, before.dtype) == (after.placements, after.dtype)
        is_idle &= call.kwargs.get("backward_dtype") is None
        if is_idle and effects.mode[layer] == effects.mode[call]:
            call.replace_all_uses_with(layer)
            graph.erase_node(call)
            wholes.redistributed.append(layer)
