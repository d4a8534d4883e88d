"""Every pass over a graph, in the order in which they run."""

from collections import defaultdict
from collections.abc import Callable

from torch.fx import Node

from fusepass import rules
from fusepass.graph.calls import parse
from fusepass.graph.editor import ORIGIN, SEALED, Refusal, remove_dead_arithmetic
from fusepass.graph.functional import remove_private_mutation
from fusepass.graph.table import Op
from fusepass.graph.view import View
from fusepass.patterns import Rule
from fusepass.rows.heads import fuse_heads
from fusepass.rows.regions import fuse_rows
from fusepass.rules.algebra.sieve import pair_sieves
from fusepass.rules.context import Context
from fusepass.rules.mask.twins import densify_masks
from fusepass.rules.singular.edges import flatten_edges
from fusepass.rules.where.branches import guard_branches
from fusepass.rules.where.padding import clean_padded_rows


def turn_writes_into_values(context: Context) -> None:
    remove_private_mutation(context.graph, context.surroundings.grad_enabled)


def apply_patterns(context: Context) -> None:
    context.downstream  # noqa: B018 - computed before rules add tests of their own
    _apply(context, context.shared_view, is_late=False)


def apply_late_patterns(context: Context) -> None:
    view = context.view() if context.shared_view.inserted else context.shared_view
    _apply(context, view, is_late=True)


def _apply(context: Context, view: View, is_late: bool) -> None:
    """One pass in graph order. A rule sees what earlier rules made of its operands."""
    by_root: dict[Op | None, list[Rule]] = defaultdict(list)
    for rule in filter(context.allows, rules.RULES):
        for op in dict.fromkeys(pattern.op for pattern in rule.patterns if rule.is_late == is_late):
            by_root[op].append(rule)
    for node in list(context.graph.nodes):
        value = view[node]
        if value.dtype and not value.dtype.is_floating_point:
            continue
        if node.users and value.op is Op.OPAQUE:
            _report_obstacle(context, view, node, by_root)
        elif node.users and view.computes(node) and node.meta.get(ORIGIN) != SEALED:
            any(_try(context, view, node, rule) for rule in by_root[value.op])


def remove_what_was_replaced(context: Context) -> None:
    if context.shared_view.inserted:  # later passes must not match it, or what was refused
        remove_dead_arithmetic(context.graph)


def _try(context: Context, view: View, node: Node, rule: Rule) -> bool:
    """Whether the node is settled, by a rewrite or by a miss."""
    root, first_new = view[node], len(view.inserted)
    view.move_to(node)
    with context.attempt(rule, node):
        result = rule.apply(root)
        if result is None:
            return False
        context.check_unobserved(rule, node)
        new = view.substitute(node, result)
        context.originals[view[new].core] = (rule, root)
        context.rewrote(rule, node, new, view.inserted[first_new:])
    return True


def _report_obstacle(
    context: Context, view: View, node: Node, by_root: dict[Op | None, list[Rule]]
) -> None:
    obstacle = view.effects.obstacle(node)
    call = parse(node) if obstacle else None
    if obstacle and call and call.op in (Op.LOG, Op.XLOGY, Op.WHERE, Op.LOGIT) and by_root[call.op]:
        context.missed(by_root[call.op][0], node, Refusal(obstacle))


PASSES: tuple[Callable[[Context], None], ...] = (
    turn_writes_into_values,
    densify_masks,  # so that the rules below see one graph, with selects in it
    clean_padded_rows,  # while attention and masks are as the user wrote them
    apply_patterns,
    fuse_rows,
    remove_what_was_replaced,
    apply_late_patterns,
    pair_sieves,
    flatten_edges,
    guard_branches,  # after the passes that write selects of their own
    fuse_heads,  # it reads the guards around a loss
)
