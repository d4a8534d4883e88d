"""Refuses an expression that reads its own exponentials a second time, as ordinary tensors.

In `e.max() / e.sum()` or `e * (e > e.mean())`, only some of the reads can be rescaled. The others
still see a 0 or an infinity, and a repair would remove the NaN that gives that away.
"""

from collections.abc import Iterator

from torch.fx import Node

from fusepass.graph import table
from fusepass.graph.bounds import is_mask
from fusepass.graph.downstream import elements_read_by
from fusepass.graph.names import op_of
from fusepass.graph.normal import is_constant
from fusepass.graph.origins import is_ours
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.graph.view import View
from fusepass.graph.walking import walk
from fusepass.rules.shared.log_domain.survey import Part, form_of, may_leave_the_format, steps_of


def check_choices(expression: Value) -> None:
    """Exponentials that tie at 0 or infinity give the wrong mask or index."""
    if any(_ways_back_in(expression)):
        raise Refusal(
            "a mask or an index is chosen by comparing these exponentials, which tie where they "
            "overflow or underflow, so they are not rescaled",
            "compare the exponents instead",
        )


def check_ratio(ratio: Value) -> None:
    """A factor that has underflowed would pass for 0 beside a sum that no longer does."""
    check_choices(ratio)
    if list(_ways_back_in(ratio)):
        raise Refusal(
            "these exponentials also reach this ratio through an operation that cannot be "
            "rescaled, so they still overflow above 88.7 and underflow below -104",
            "subtract the largest exponent before exp",
        )


def _ways_back_in(expression: Value) -> Iterator[bool]:
    """For each path that leaves the expression and returns, whether it is a mask or an index."""
    view, steps = expression.view, steps_of(expression)

    def is_a_step(node: Node) -> bool:
        return view[node].core in steps

    def readers(node: Node) -> list[Node]:
        users = (user for user in node.users if user <= view.cursor and _passes_on(user, view))
        return [user for user in users if node in elements_read_by(user)]

    def onward(place: tuple[Node, bool]) -> list[tuple[Node, bool]]:
        node, is_a_choice = place
        if is_a_step(node) or _is_a_repaired_ratio(view[node]):
            return []
        return [(user, is_a_choice or is_mask(view[node])) for user in readers(node)]

    exits = (
        (user, False)
        for step in filter(_is_at_risk, steps)
        for holder in list(step.holders)
        for user in readers(holder)
        if not is_a_step(user)
    )
    found = walk(exits, onward, "what is computed from these exponentials")
    return (is_a_choice for node, is_a_choice in found if is_a_step(node))


def _is_a_repaired_ratio(value: Value) -> bool:
    return (form := form_of(value)) is not None and form.needs_repair


def _is_at_risk(step: Value) -> bool:
    form = form_of(step)
    return bool(form and form.has(Part.EXP) and not form.is_repaired and may_leave_the_format(step))


def _passes_on(node: Node, view: View) -> bool:
    """Whether its result may be wrong because an operand has left the format."""
    op = op_of(node)
    if op in table.COMPARISONS:  # A 0 or an infinity still lies on the right side of a constant.
        return sum(not is_constant(view.read(x, node)) for x in node.all_input_nodes) > 1
    # A logarithm has its own repair, and what we detach only sets a shift or a last digit.
    return op not in table.LOGS and not (op is Op.DETACH and is_ours(node))
