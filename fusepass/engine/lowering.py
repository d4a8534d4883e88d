"""Replaces the composites and the gates that rules wrote by plain operations."""

from contextlib import suppress

import torch
from torch.fx import Node

from fusepass.graph import composites
from fusepass.graph.names import example_of, op_of, tensor_of
from fusepass.graph.origins import is_ours
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import Op, Slope
from fusepass.rules.context import Context
from fusepass.rules.shared.formulas import stable_logsigmoid
from fusepass.rules.where.higher_order import gate_results


def lower_composites(context: Context) -> None:
    """All bodies are emitted before any node is replaced, so that each body sees its operands as
    the composites that its rule saw.
    """
    view, bodies = context.view, dict[Node, tuple[Node, list[Node]]]()
    for node in context.composites:  # the list grows, since a body may hold composites itself
        with view.transaction() as changes:
            view.cursor = node
            result = view.holder(view.expansion(node))
            if tensor_of(node) is not None:
                result = view.conform(result, node)
            if result not in changes.inserted:
                result = view.insert("clone", result)
            changes.is_committed = True
        context.adopt(changes.inserted, node)
        bodies[node] = result, changes.inserted
    for node, (result, _) in bodies.items():
        view.replace(node, result)
    for replacement in context.unprinted:
        for node in replacement.inserted:
            replacement.inserted += bodies[node][1] if node in bodies else []
        while replacement.new in bodies:
            replacement.new = bodies[replacement.new][0]
    context.composites.clear()
    context.print_replacements()
    if context.findings.rewrites:  # later passes must not match what has been replaced
        view.erase_unused(context.graph.nodes)
    for node in bodies:  # One whose size depends on data is still there, and could not run.
        if node in view.effects.mode and not node.users:
            view.erase(node)


def _spell_out_log_sigmoids(context: Context) -> None:
    """Those that rules wrote must not have fewer digits than the code that they replaced."""
    view = context.view
    for node in [n for n in context.graph.nodes if op_of(n) is Op.LOGSIGMOID and is_ours(n)]:
        if node.users and view[node].differentiable and view.computes(node):
            with suppress(Refusal), view.transaction() as changes:
                view.move_to(node)
                view.substitute(node, stable_logsigmoid(view[node].args[0]))
                changes.is_committed = True


def _copy_saved_outputs(context: Context) -> None:
    """The caller may write to a result that the code we replaced did not save for its backward."""
    view = context.view
    returned = context.graph.output_node().all_input_nodes
    for node in dict.fromkeys(map(view.effects.base_of, returned)):
        may_be_saved = op_of(node).traits.slope is not Slope.CONSTANT and op_of(node) is not Op.MUL
        if is_ours(node) and may_be_saved and view[node].differentiable:
            view.cursor, users = node.next, list(node.users)
            view.replace(node, view.insert("clone", node), users)


def lower_gates(context: Context) -> None:
    """Autograd makes a select of this where()'s backward. `codegen/joint.py` then removes the
    forward's select, whose two branches are equal.
    """
    view = context.view
    if context.any_order:
        _spell_out_log_sigmoids(context)
    gate_results(context)
    if not context.options.kernels:
        _copy_saved_outputs(context)
    if context.findings.rewrites:
        view.erase_unused(context.graph.nodes)
    for gate in context.graph.find_nodes(op="call_function", target=composites.gate):
        view.cursor, (live, value) = gate, gate.args
        detached = view.insert_with_example(example_of(value), "detach", (value,), {})
        gate.target, gate.args = torch.where, (live, value, detached)
