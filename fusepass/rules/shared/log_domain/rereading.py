"""Refuses an expression that also reads exponentials as ordinary tensors.

In `e.max() / e.sum()` or `e * (e > e.mean())`, only some of the reads can be rescaled. The others
still see a 0 or an infinity, and a repair would remove the NaN that gives that away.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from enum import Enum, auto
from itertools import islice

import torch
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
from fusepass.graph.walking import BUDGET, walk
from fusepass.rules.shared.log_domain.calls import Contraction, contraction_of, scatter_of
from fusepass.rules.shared.log_domain.survey import (
    MOVES,
    Part,
    form_of,
    is_a_share,
    may_leave_the_format,
    operands_in,
    steps_of,
    weighs_its_own_exponent,
)

_KEEP_SIZES = {Op.NEG, Op.ABS, Op.DETACH, Op.AMAX, Op.AMIN, Op.TUPLE, Op.EXP, *MOVES}
_ADD_UP = {Op.ADD, Op.SUM, Op.MEAN, Op.CUMSUM}


class _Use(Enum):
    """How a node behind an expression gets there."""

    FACTOR = auto()
    EXPONENT = auto()
    CHOICE = auto()  # as a mask or an index
    # It is held against a threshold, on whose right side a 0 or an infinity still lies.
    THRESHOLD = auto()


Source = tuple[Node, _Use]


def check(expression: Value, is_last: bool = False) -> None:
    """`is_last` says that it becomes an ordinary tensor, and goes into no logarithm."""
    view, steps = expression.view, steps_of(expression)
    checked: dict[Value, None] = view.memos[__name__]
    if expression.core in checked:
        return
    calls = {step.node: step for step in steps if step.node and operands_in(step)}
    guard = _guard_of_a_share(expression.core) if is_last else None
    factors = [
        guard[1] if guard and guard[0] is view[node].core else (node, _Use.FACTOR)
        for call in sorted(calls)
        for node in _inputs_of(call, calls[call])
        if view[node].core not in steps
    ]
    _check_factors(view, factors, steps)
    # The whole model lies behind the exponents, and the choices that it makes by a softmax pass.
    leaves = sorted(step.node for step in steps if step.node and not operands_in(step))
    exponents = [(node, _Use.EXPONENT) for leaf in leaves for node in elements_read_by(leaf)]
    for node, use in _behind(view, exponents, (), _is_given):
        if use is _Use.CHOICE and not is_ours(node) and _is_raw(view[node].core):
            raise _chosen_by_exponentials()
    checked[expression.core] = None


def check_large_product(product: Contraction) -> None:
    """Its operands are rescaled one by one, so `check` never sees those that are plain tensors."""
    steps = {step for x in product.operands if form_of(x) for step in steps_of(x)}
    plain = [(x.node, _Use.FACTOR) for x in product.operands if x.node and x.core not in steps]
    _check_factors(product.operands[0].view, plain, steps)


def _check_factors(view: View, factors: list[Source], steps: set[Value]) -> None:
    for node, use in _behind(view, factors, steps, _is_ordinary):
        value = view[node].core
        if use is _Use.CHOICE and not is_ours(node):
            if may_leave_the_format(value) or value.op is Op.SOFTPLUS:
                raise _chosen_by_exponentials()
        elif use is _Use.FACTOR and value in steps and _is_raw(value):
            raise Refusal(
                "these exponentials are also read by an operation that cannot be rescaled, so "
                "they still overflow above 88.7 and underflow below -104",
                "subtract the largest exponent before exp",
            )


def _chosen_by_exponentials() -> Refusal:
    return Refusal(
        "a mask or an index is chosen by comparing exponentials, which tie where they overflow or "
        "underflow, so these are not rescaled",
        "compare the exponents instead",
    )


def may_be_spoiled_by_an_overflow(mask: Value) -> bool:
    """As `e > e.mean()` is, whose 0 may come from inf > inf."""
    behind = _behind(mask.view, [(mask.node, _Use.CHOICE)], (), _is_given) if mask.node else ()
    chosen_by = (mask.view[n] for n, use in behind if use is _Use.CHOICE and not is_ours(n))
    return any(form and form.overflows for form in map(form_of, chosen_by))


def _behind(
    view: View, first: list[Source], steps: Container[Value], is_threshold: Callable[[Value], bool]
) -> Iterator[Source]:
    def inward(source: Source) -> Iterable[Source]:
        node, use = source
        value = view[node].core
        if (value in steps and use is _Use.FACTOR) or _hides_the_range(node, value, use):
            return []
        read = node.all_input_nodes[:1] if weighs_its_own_exponent(value) else None
        is_discrete = is_mask(value) or (value.dtype and not value.dtype.is_floating_point)
        if op_of(node) in table.COMPARISONS:
            has_one = any(map(is_threshold, value.behind(Op.NOT).args))
            use = _Use.THRESHOLD if has_one else _Use.CHOICE
        elif is_discrete or (use is _Use.THRESHOLD and not _keeps_sizes(view[node])):
            use = _Use.CHOICE
        return [(each, _in_its_dtype(view[each], use)) for each in read or elements_read_by(node)]

    return islice(walk(first, inward, None), BUDGET + len(first))


def _in_its_dtype(value: Value, use: _Use) -> _Use:
    """An infinity of float16 may stand for as little as 65,520."""
    return _Use.CHOICE if use is _Use.THRESHOLD and value.core.dtype == torch.float16 else use


def _is_ordinary(x: Value) -> bool:
    return 1e-30 <= abs(x.number or 0) <= 1e30


def _is_given(x: Value) -> bool:
    producer = x.behind(Op.DETACH, *MOVES).producer
    return is_constant(x) or (producer is not None and "call" not in producer.op)


def _keeps_sizes(value: Value) -> bool:
    """Whether what is huge or tiny in its operands stays so or is absorbed, and makes no NaN."""
    op, scatter = value.op, scatter_of(value)
    if op in _KEEP_SIZES or (op is Op.CAST and value.core is not value):
        return True
    terms = (scatter.base, scatter.source) if scatter else value.args
    if (op in _ADD_UP or scatter) and all(x.bounds.low >= 0 for x in terms):
        return True
    if op in (Op.MUL, Op.DIV):  # `where.mask_product` will see to the zeros of a mask.
        factors = value.args if op is Op.MUL else value.args[1:]
        is_masked = op is Op.MUL and any(map(is_mask, factors))
        return is_masked or any(1e-6 <= abs(x.number or 0) <= 1e6 for x in factors)
    is_beside_a_number = op in (Op.ADD, Op.SUB, Op.CLAMP) and any(map(is_constant, value.args))
    return is_beside_a_number or op is Op.WHERE


def _inputs_of(call: Node, step: Value) -> list[Node]:
    """A matrix product takes in the `diag` before it."""
    if product := contraction_of(step):
        return [operand.node for operand in product.operands if operand.node]
    return elements_read_by(call)


def _is_raw(value: Value) -> bool:
    """Whether it holds exponentials that may leave the format before any ratio."""
    form = form_of(value)
    is_exponential = form is not None and form.has(Part.EXP) and not form.is_repaired
    return is_exponential and may_leave_the_format(value)


def _hides_the_range(node: Node, value: Value, use: _Use) -> bool:
    """Whether what lies behind it no longer matters. Our own tests expect a 0 or an infinity."""
    is_a_test = op_of(node) in (*table.COMPARISONS, Op.ISNAN)
    if is_ours(node) and (is_a_test or value.op is Op.DETACH):
        return True
    form = form_of(value)
    if form and not operands_in(value):
        return use is not _Use.EXPONENT
    is_an_end = form_of(value.args[0]) if value.op in table.LOGS else form and form.needs_repair
    # A factor that is not repaired keeps its NaN, but a choice would lose it.
    return bool(is_an_end) and (is_ours(node) or use is _Use.FACTOR)


def _guard_of_a_share(ratio: Value) -> tuple[Value, Source] | None:
    """The test in `e / where(e.sum() > 0, e.sum(), 1)`, and what lies behind it. If the sum
    underflows this gives eager's 0, which is right only where nothing is computed from it.
    """
    divisor = ratio.args[1].behind(*MOVES) if ratio.op is Op.DIV else None
    if divisor is None or divisor.op not in (Op.WHERE, Op.ADD):
        return None
    for mask in filter(is_mask, divisor.args):
        test = mask.behind(Op.CAST, Op.NOT)
        tested = [x.core for x in test.args if not is_constant(x)]
        if test.op not in table.COMPARISONS or len(tested) != 1 or tested[0].node is None:
            continue
        others = [x for x in operands_in(divisor) if x.core is not tested[0]]
        if len(others) == 1 and others[0].number != 0 and is_a_share(ratio.args[0], tested[0]):
            return mask.core, (tested[0].node, _Use.THRESHOLD)
    return None
