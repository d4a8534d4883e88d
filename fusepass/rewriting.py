"""Runs the rules over a graph and its sub-graphs, and returns what they found as data."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, GraphModule, Node

from fusepass import rules
from fusepass.context import Context, Surroundings, warn_once
from fusepass.findings import Findings
from fusepass.graph.calls import parse
from fusepass.graph.editor import ORIGIN, SEALED, Refusal, remove_dead_arithmetic
from fusepass.graph.effects import Effects, subgraphs
from fusepass.graph.functional import remove_private_mutation
from fusepass.graph.names import tensor_of
from fusepass.graph.view import View
from fusepass.options import Options
from fusepass.patterns import Rule

logger = logging.getLogger("fusepass")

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

    def undo(self) -> None:
        for module, graph in self.originals.items():
            module.graph = graph


def rewrite_module(module: GraphModule, options: Options, surroundings: Surroundings) -> Outcome:
    """Give the module new graphs where a rule applies. A graph with no match is not touched."""
    outcome = Outcome()
    if options.disable:
        return outcome
    try:
        _rewrite(module, options, surroundings, outcome)
    except Exception as error:
        logger.debug("rewriting failed", exc_info=True)
        warn_once("rewriting", f"left a graph as it was, because rewriting failed with {error!r}")
        outcome.undo()
        return Outcome()
    for rewrite in outcome.findings.rewrites:
        logger.info("%s:%d: rewrote %s", rewrite.file, rewrite.line, rewrite.rule)
    for miss in outcome.findings.misses:
        logger.info("%s:%d: left %s alone: %s", miss.file, miss.line, miss.rule, miss.reason)
    return outcome


def _rewrite(module: GraphModule, options: Options, around: Surroundings, outcome: Outcome) -> None:
    graph = _copy(module)
    remove_private_mutation(graph, around.grad_enabled)
    context = Context(graph, around, options.strict, frozenset(options.exclude))
    rules.densify_masks(context)
    _apply_patterns(context)
    rules.pair_sieves(context)
    rules.flatten_edges(context)
    rules.guard_branches(context)
    for body, inner in _bodies(context).items():
        _rewrite(body, options, inner, outcome)
    outcome.findings.rewrites += context.findings.rewrites
    outcome.findings.misses += context.findings.misses
    if context.findings.rewrites:
        remove_dead_arithmetic(graph)
        graph.lint()
        outcome.originals.setdefault(module, module.graph)
        module.graph = graph


def _copy(module: GraphModule) -> Graph:
    original, graph = module.graph, Graph(owning_module=module)
    graph.set_codegen(original._codegen)
    copies: dict[Node, Node] = {}
    for node in original.nodes:
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        # Dynamo hangs attributes of its own on placeholders.
        vars(copy).update({k: v for k, v in vars(node).items() if k not in vars(copy)})
    return graph


def _bodies(context: Context) -> dict[GraphModule, Surroundings]:
    """Each sub-graph, with the most cautious summary of its call sites."""
    callers: dict[GraphModule, list[Node]] = defaultdict(list)
    for node in context.graph.nodes:
        if getattr(node.target, "__name__", None) in _ORDINARY_BODIES:
            for body in subgraphs(node):
                callers[body].append(node)
    if not callers:
        return {}
    tested, near_a_pole = context.downstream
    modes = Effects(context.graph, context.surroundings.grad_enabled).mode

    def passes_gradient(node: Node) -> bool:
        tensors = map(tensor_of, node.all_input_nodes)
        return any(tensor is not None and tensor.requires_grad for tensor in tensors)

    return {
        body: Surroundings(
            grad_enabled=any(modes[n].grad_enabled or "grad" in n.name for n in nodes),
            assume_gradients=context.surroundings.assume_gradients
            or any(map(passes_gradient, nodes)),
            outputs_tested=not tested.isdisjoint(nodes),
            outputs_near_a_pole=not near_a_pole.isdisjoint(nodes),
        )
        for body, nodes in callers.items()
    }


def _apply_patterns(context: Context) -> None:
    """One pass in graph order. A rule sees what earlier rules made of its operands."""
    by_root: dict[str | None, list[Rule]] = defaultdict(list)
    for rule in filter(context.allows, rules.RULES):
        for op in dict.fromkeys(pattern.op for pattern in rule.patterns):
            by_root[op].append(rule)
    context.downstream  # noqa: B018 - computed before rules add tests of their own
    view = context.view()
    for node in list(context.graph.nodes):
        value = view[node]
        if value.dtype and not value.dtype.is_floating_point:
            continue
        if node.users and value.op == "opaque":
            _report_obstacle(context, view, node, by_root)
        elif node.users and view.computes(node) and node.meta.get(ORIGIN) != SEALED:
            any(_try(context, view, node, rule) for rule in by_root[value.op])
    if view.inserted:  # later passes must not match what was replaced or refused
        remove_dead_arithmetic(context.graph)


def _try(context: Context, view: View, node: Node, rule: Rule) -> bool:
    """Whether the node is settled, by a rewrite or by a miss."""
    root, first_new = view[node], len(view.inserted)
    view.cursor = node
    view.precision = root.dtype and torch.promote_types(root.dtype, torch.float32)
    with context.attempt(rule, node):
        result = rule.apply(root)
        if result is None:
            return False
        context.check_unobserved(rule, node)
        new = view.substitute(node, result)
        context.rewrote(rule, node, new, view.inserted[first_new:])
    return True


def _report_obstacle(
    context: Context, view: View, node: Node, by_root: dict[str | None, list[Rule]]
) -> None:
    obstacle = view.effects.obstacle(node)
    call = parse(node) if obstacle else None
    if obstacle and call and call.op in ("log", "xlogy", "where", "logit") and by_root[call.op]:
        context.missed(by_root[call.op][0], node, Refusal(obstacle))
