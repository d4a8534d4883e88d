"""Every pass over a graph, in the order in which they run."""

from collections import defaultdict
from collections.abc import Callable

from torch.fx import Node

from fusepass import rules
from fusepass.engine.lowering import lower_composites, lower_gates
from fusepass.graph.calls import parse
from fusepass.graph.functional import remove_private_mutation, skip_identities, split_broadcasts
from fusepass.graph.origins import Origin, origin_of
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import Op
from fusepass.patterns import Rule
from fusepass.rows.heads import fuse_heads
from fusepass.rows.regions import fuse_rows
from fusepass.rules.context import Context
from fusepass.rules.logexp.log_domain import log_domain, repair_ratios
from fusepass.rules.mask.dense import densify_masks
from fusepass.rules.shared.log_domain.survey import form_of
from fusepass.rules.sieve import pair_sieves
from fusepass.rules.where.branches import guard_branches
from fusepass.rules.where.discarded import gate_discards
from fusepass.rules.where.edges import flatten_edges
from fusepass.rules.where.padded_rows import clean_padded_rows

_REPORTED_AT_AN_OBSTACLE = (Op.LOG, Op.XLOGY, Op.WHERE, Op.LOGIT)
_EXPOSED = (
    "its operand leaves the graph too, and a repair would bypass it in a gradient that is taken "
    "with respect to it"
)


def turn_writes_into_values(context: Context) -> None:
    """This comes before the view is built, since it changes which nodes are aliases."""
    around = context.surroundings
    skip_identities(context.graph, around.assume_gradients)
    split_broadcasts(context.graph, around.grad_enabled)
    remove_private_mutation(context.graph, around.grad_enabled, around.assume_gradients)


def apply_patterns(context: Context, is_late: bool = False) -> None:
    """One pass in graph order. A rule sees what earlier rules made of its operands."""
    view, by_root = context.view, defaultdict[Op | None, list[Rule]](list)
    for rule in filter(context.allows, rules.RULES):
        for op in dict.fromkeys(pattern.op for pattern in rule.patterns if rule.is_late == is_late):
            by_root[op].append(rule)
    for node in list(context.graph.nodes):
        call, value = parse(node), view[node]
        if call is None or not node.users or (value.dtype and not value.dtype.is_floating_point):
            continue
        if obstacle := view.effects.obstacle(node):
            if call.op in _REPORTED_AT_AN_OBSTACLE and by_root[call.op]:
                context.missed(by_root[call.op][0], node, Refusal(obstacle))
        elif call.op is Op.LOG and not is_late and _reads_an_exposed_exponential(context, node):
            context.missed(log_domain, node, Refusal(_EXPOSED, "return it detached"))
        elif view.computes(node) and origin_of(node) is not Origin.ALREADY_GUARDED:
            any(_settles(context, node, rule) for rule in by_root[value.op])


def _reads_an_exposed_exponential(context: Context, logarithm: Node) -> bool:
    exposed = context.view.effects.exposed.intersection(logarithm.all_input_nodes)
    return context.allows(log_domain) and any(form_of(context.view[node]) for node in exposed)


def fuse_rows_and_lower_composites(context: Context) -> None:
    """Both need the values that the patterns saw, although row programs replace some of them."""
    with context.view.keeping_values():
        fuse_rows(context)
        lower_composites(context)


def apply_late_patterns(context: Context) -> None:
    apply_patterns(context, is_late=True)
    if context.composites:
        lower_composites(context)


def _settles(context: Context, node: Node, rule: Rule) -> bool:
    """Whether the rule rewrites the node or reports a miss, so that no other need be tried."""
    view = context.view
    with context.edit(rule, node) as edit:
        view.move_to(node)
        result = rule.apply(view[node])
        if result is None:
            return False
        context.check_unobserved(rule, node)
        edit.report(view.substitute(node, result))
    return True


PASSES: tuple[Callable[[Context], None], ...] = (
    turn_writes_into_values,
    densify_masks,  # so that the rules below see one graph, with selects in it
    Context.find_observers,
    clean_padded_rows,  # while attention and masks are as the user wrote them
    apply_patterns,
    repair_ratios,  # those that no logarithm has taken in
    fuse_rows_and_lower_composites,
    apply_late_patterns,
    pair_sieves,
    flatten_edges,
    gate_discards,
    guard_branches,  # after the passes that write selects and gates of their own
    fuse_heads,  # it reads the gates around a loss
    lower_gates,
)
