"""Refuses an expression that also reads exponentials as ordinary tensors.

In `e.max() / e.sum()` or `e * (e > e.mean())`, only some of the reads can be rescaled. The others
still see a 0 or an infinity, and a repair would remove the NaN that gives that away.
"""

from itertools import islice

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
from fusepass.graph.walking import BUDGET, walk
from fusepass.rules.shared.log_domain.calls import contraction_of
from fusepass.rules.shared.log_domain.survey import (
    Part,
    form_of,
    may_leave_the_format,
    operands_in,
    steps_of,
    weighs_its_own_exponent,
)

# A node behind an expression, and whether it gets there as a mask or an index.
Source = tuple[Node, bool]


def check(expression: Value) -> None:
    view, steps = expression.view, steps_of(expression)

    def inward(source: Source) -> list[Source]:
        node, is_a_choice = source
        value = view[node].core
        if value in steps or _hides_the_range(node, value):
            return []
        read = node.all_input_nodes[:1] if weighs_its_own_exponent(value) else None
        return [(each, is_a_choice or is_mask(value)) for each in read or elements_read_by(node)]

    calls = {step.node: step for step in steps if step.node and operands_in(step)}
    factors = [
        (node, False)
        for call in sorted(calls)
        for node in _inputs_of(call, calls[call])
        if view[node].core not in steps and not _guards_a_sum(view[node], calls[call])
    ]
    for node, is_a_choice in islice(walk(factors, inward, None), BUDGET + len(factors)):
        value = view[node].core
        if is_ours(node) and value not in steps:
            continue
        if is_a_choice and may_leave_the_format(value) and (value in steps or _is_raw(value)):
            raise Refusal(
                "a mask or an index is chosen by comparing exponentials, which tie where they "
                "overflow or underflow, so these are not rescaled",
                "compare the exponents instead",
            )
        if value in steps and _is_raw(value) and may_leave_the_format(value):
            raise Refusal(
                "these exponentials are also read by an operation that cannot be rescaled, so "
                "they still overflow above 88.7 and underflow below -104",
                "subtract the largest exponent before exp",
            )


def _inputs_of(call: Node, step: Value) -> list[Node]:
    """A matrix product takes in the `diag` before it."""
    if product := contraction_of(step):
        return [operand.node for operand in product.operands if operand.node]
    return elements_read_by(call)


def _is_raw(value: Value) -> bool:
    form = form_of(value)
    return form is not None and form.has(Part.EXP) and not form.is_repaired


def _hides_the_range(node: Node, value: Value) -> bool:
    """Whether what lies behind it no longer matters."""
    if op_of(node) in table.COMPARISONS:
        # A 0 or an infinity is on the right side of any constant but 0. Our own tests expect them.
        test = value.behind(Op.NOT)
        has_a_constant = any(x.number for x in test.args if is_constant(x))
        return is_ours(node) or (has_a_constant and not _may_order_a_nan(test))
    if value.op in table.LOGS:
        return form_of(value.args[0]) is not None
    if op_of(node) in table.LAYERS:
        product = contraction_of(value)
        return product is None or not any(map(_is_raw, product.operands))
    form = form_of(value)
    is_a_leaf = form is not None and not operands_in(value)
    return (
        is_a_leaf or bool(form and form.needs_repair) or (value.op is Op.DETACH and is_ours(node))
    )


def _guards_a_sum(test: Value, step: Value) -> bool:
    """As in `where(total > 0, total, 1)`, which gives what eager does if the sum underflows."""
    test = test.behind(Op.CAST, Op.NOT)
    tested = [x.core for x in test.args if not is_constant(x)]
    if test.op not in table.COMPARISONS or len(tested) != 1 or step.op not in (Op.WHERE, Op.ADD):
        return False
    form, others = form_of(tested[0]), [x for x in operands_in(step) if x.core is not tested[0]]
    is_a_sum = form is not None and form.has(Part.REDUCTION | Part.OTHER_SUM)
    return is_a_sum and len(others) == 1 and others[0].number != 0 and not _may_order_a_nan(test)


def _may_order_a_nan(test: Value) -> bool:
    """Whether an overflow may meet a 0 or another overflow on its way to `<` or `>`."""

    def may_spoil(step: Value) -> bool:
        form = form_of(step)
        if form is None or not form.overflows:
            return False
        # `where.mask_product` will see to the zeros of a mask.
        is_safe = any(x.number or (step.op is Op.MUL and is_mask(x)) for x in step.args)
        is_by_a_tensor = step.op in (Op.MUL, Op.DIV) and not is_safe
        return form.is_signed or is_by_a_tensor or step.op is Op.PROD or bool(contraction_of(step))

    tested = (x for x in test.args if (form := form_of(x)) and not form.needs_repair)
    return test.op is not Op.EQ and any(may_spoil(step) for x in tested for step in steps_of(x))
