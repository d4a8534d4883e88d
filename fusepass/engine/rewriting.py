"""Runs the rules over a graph and its sub-graphs, and returns what they found as data."""

import gc
from collections import defaultdict
from dataclasses import dataclass, field, replace

from torch.fx import Graph, GraphModule, Node

from fusepass._torch import dynamo
from fusepass._torch.modules import copy_of_graph, graph_modules
from fusepass.engine.passes import PASSES
from fusepass.graph.effects import subgraphs
from fusepass.graph.names import name_of, tensor_of
from fusepass.graph.refusals import Refusal
from fusepass.graph.source import Place
from fusepass.log import logger, warn_once
from fusepass.options import Options
from fusepass.reporting.findings import Findings, Miss
from fusepass.rules import rows
from fusepass.rules.context import Context, EditKey, Surroundings
from fusepass.sharding.placing import Misplaced, place
from fusepass.sharding.wholes import show_as_wholes, shows_shares

_NO_GRAD = "forward-mode derivatives pass through no_grad here, and a repair would lose them"
_MOST_MISPLACED = 16  # Each costs one more run of all passes.

# Higher-order operators whose bodies are ordinary tensor programs. Others, such as flex
# attention, restrict what a body may contain.
_ORDINARY_BODIES = {
    *"tag_activation_checkpoint wrap_activation_checkpoint wrap hints_wrapper cond".split(),
    *"while_loop map_impl scan invoke_subgraph autograd_function_apply".split(),
    *"wrap_with_set_grad_enabled wrap_with_autocast".split(),
}


@dataclass
class Outcome:
    findings: Findings = field(default_factory=Findings)
    originals: dict[GraphModule, Graph] = field(default_factory=dict)
    sites: list[tuple[str, Place]] = field(default_factory=list)
    changes_dtensors: bool = False  # so that its collectives are not those of the original

    def undo(self) -> None:
        for module, graph in self.originals.items():
            module.graph = graph


def rewrite_module(module: GraphModule, options: Options, surroundings: Surroundings) -> Outcome:
    """Give the module new graphs where a rule applies. A graph with no match is not touched."""
    outcome = Outcome()
    if options.disable:
        return outcome
    # Almost all that a rewrite allocates stays alive, and the collector would keep scanning torch.
    collects = gc.isenabled()
    gc.disable()
    try:
        _rewrite(module, options, replace(surroundings, shows_shares=shows_shares(module)), outcome)
    except Exception as error:
        logger.debug("rewriting failed", exc_info=True)
        warn_once("rewriting", f"left a graph as it was, because rewriting failed with {error!r}")
        outcome.undo()
        return Outcome()
    finally:
        if collects:
            gc.enable()
    for rewrite in outcome.findings.rewrites:
        logger.info("%s:%d: rewrote %s", rewrite.file, rewrite.line, rewrite.rule)
    for miss in outcome.findings.misses:
        logger.info("%s:%d: left %s alone: %s", miss.file, miss.line, miss.rule, miss.reason)
    return outcome


def _rewrite(module: GraphModule, options: Options, around: Surroundings, outcome: Outcome) -> None:
    has_tangents = dynamo.is_in_forward_mode(module.graph)
    around = replace(around, assume_gradients=around.assume_gradients or has_tangents)
    context, bodies = _placed(module, options, around, outcome)
    graph = context.graph
    if has_tangents and not all(mode.grad_enabled for mode in context.view.effects.mode.values()):
        # The rules take no_grad for a detach, which would stop the tangents too.
        found = context.findings.rewrites
        outcome.findings.misses += [Miss(x.rule, x.family, x.file, x.line, _NO_GRAD) for x in found]
        return
    for body, inner in bodies.items():
        _rewrite(body, options, inner, outcome)
    outcome.findings.rewrites += context.findings.rewrites
    outcome.findings.misses += context.findings.misses
    outcome.sites += context.sites
    if context.findings.rewrites:
        graph.lint()
        outcome.originals.setdefault(module, module.graph)
        module.graph = graph


def _placed(
    module: GraphModule, options: Options, around: Surroundings, outcome: Outcome
) -> tuple[Context, dict[GraphModule, Surroundings]]:
    """Runs the passes. An edit that does not suit the graph's DTensors is refused in the next
    attempt, and the last attempt leaves all DTensors alone.
    """
    misplaced: dict[EditKey, Refusal] = {}
    leaves_dtensors = False
    while True:
        context = Context(copy_of_graph(module), around, options, misplaced)
        _spell_transposes_as_calls(context.graph)
        wholes = None if leaves_dtensors else show_as_wholes(context.graph)
        for run in PASSES:
            run(context)
        bodies = _bodies(context)
        try:
            if wholes and context.findings.rewrites:
                outcome.changes_dtensors |= place(context, wholes)
            return context, bodies
        except Misplaced as why:
            if why.key is None or why.key in misplaced or len(misplaced) == _MOST_MISPLACED:
                leaves_dtensors, misplaced = True, {}
            else:
                misplaced[why.key] = why.refusal


def _spell_transposes_as_calls(graph: Graph) -> None:
    """Torch 2.11 traces `x.T` as the read of an attribute, which the rules do not see through."""
    for node in list(graph.find_nodes(op="call_function", target=getattr)):
        rank = getattr(tensor_of(node), "ndim", 0)
        if (node.args[1] == "T" and rank == 2) or (node.args[1] == "mT" and rank >= 2):
            with graph.inserting_before(node):
                call = graph.call_method("transpose", (node.args[0], -2, -1))
            node.replace_all_uses_with(call, propagate_meta=True)
            graph.erase_node(node)


def _asks_for_a_layout(body: GraphModule) -> bool:
    """A backward is traced with contiguous gradients, and called with any. So such a call seems to
    do nothing there, and yet it must stay.
    """
    nodes = (node for module in graph_modules(body) for node in module.graph.nodes)
    return any(name_of(node) == "contiguous" or "memory_format" in node.kwargs for node in nodes)


def _bodies(context: Context) -> dict[GraphModule, Surroundings]:
    """Each sub-graph, with the most cautious summary of its call sites."""
    callers: dict[GraphModule, list[Node]] = defaultdict(list)
    for node in context.graph.nodes:
        if getattr(node.target, "__name__", None) in _ORDINARY_BODIES:
            for i, body in enumerate(subgraphs(node)):
                is_a_backward = i == 1 and "autograd_function" in str(node.target)
                if not (is_a_backward and _asks_for_a_layout(body)):
                    callers[body].append(node)
    if not callers:
        return {}
    tested, near_a_pole, modes = context.tested, context.near_a_pole, context.view.effects.mode

    def passes_gradient(node: Node) -> bool:
        tensors = map(tensor_of, node.all_input_nodes)
        return any(tensor is not None and tensor.requires_grad for tensor in tensors)

    return {
        body: Surroundings(
            grad_enabled=any(modes[n].grad_enabled or "grad" in n.name for n in nodes),
            assume_gradients=context.surroundings.assume_gradients
            or any(map(passes_gradient, nodes)),
            runs_kernels=context.surroundings.runs_kernels and rows.is_possible(context),
            any_order=context.any_order,
            outputs_tested=not tested.isdisjoint(nodes),
            outputs_near_a_pole=not near_a_pole.isdisjoint(nodes),
            shows_shares=context.surroundings.shows_shares,
            is_a_body=True,
        )
        for body, nodes in callers.items()
    }
