"""x * log(y), guarded, bare or built in, and its relatives in log space."""

import math
import operator
from typing import Any

from torch.fx import Node

from fusepass.graph import maths, table
from fusepass.graph.bounds import is_positive
from fusepass.graph.calls import parse
from fusepass.graph.composites import composite
from fusepass.graph.maths import eq, exp, log_softmax, mean, ne, total, where
from fusepass.graph.names import op_of
from fusepass.graph.normal import is_constant, product, rebuilt
from fusepass.graph.origins import Origin, is_ours
from fusepass.graph.refusals import epsilon_in_the_way
from fusepass.graph.table import Op
from fusepass.graph.values import Value, gate
from fusepass.patterns import CONVENTION, REPAIR, X, Y, rule, without_epsilon
from fusepass.rules.shared import products
from fusepass.rules.shared.formulas import with_no_slope
from fusepass.rules.shared.log_domain.rescaling import log_probabilities
from fusepass.rules.shared.log_domain.survey import form_of

_AT_ZERO = {Op.EQ: operator.eq, Op.GT: operator.gt, Op.GE: operator.ge}
_EXTENDING_OPERANDS = {Op.MUL: slice(2), Op.NEG: slice(1), Op.DIV: slice(1), Op.WHERE: slice(1, 3)}


def _selects_zero(condition: Value, among: list[Value]) -> bool | None:
    """The condition's outcome where one of the values is 0, if it compares one with a constant."""
    if condition.op not in _AT_ZERO:
        return None
    sides = [0 if side.behind(Op.DETACH) in among else side.number for side in condition.args]
    compares_one = any(side.behind(Op.DETACH) in among for side in condition.args)
    return _AT_ZERO[condition.op](*sides) if compares_one and None not in sides else None


def _guarded_side(select: Value, partners: list[Value]) -> tuple[Value, Value, Value] | None:
    """(where it is dead, the live branch, the fill) of a select that avoids a zero."""
    condition, a, b = select.args
    branch = (b if a.op is Op.CONST else a).core
    logs = [f for f in product(branch).factors if f.op in table.LOGS]
    if Op.CONST not in (a.op, b.op) or not logs:
        return None
    among = [*partners, *product(branch).factors, *(f.args[0].core for f in logs)]
    if _selects_zero(condition, [v.behind(Op.DETACH) for v in among]) != (a.op is Op.CONST):
        return None
    return (condition, branch, a) if a.op is Op.CONST else (~condition, branch, b)


def _is_positive_zero(number: float) -> bool:
    return number == 0 and math.copysign(1, number) > 0


def _users_select(condition: Value, *branches: Value | float) -> Value:
    """The user's own guard, written again. All that lies behind it is still theirs to discard."""
    return where(condition, *branches, origin=Origin.USER)


@rule(
    "xlogy.guarded",
    REPAIR,
    Op.MUL,
    Op.WHERE,
    changes_values=False,
    example="x * where(x == 0, 0, log(y))",
)
def guarded(root: Value) -> Value | None:
    """The gradient through the logarithm is 0, not NaN, where the guard discards it."""
    if root.op is Op.WHERE:
        found = _guarded_side(root, [])
        if found is None:
            return None
        (dead, branch, fill), parts = found, product(found[1])
        if len(parts.constants + parts.factors) == 1:  # the logarithm alone is no product
            return None
        substitutes = {
            f: products.neutral(f, dead) if f.op in table.LOGS else gate(~dead, f)
            for f in parts.factors
        }
        return _users_select(dead, fill, rebuilt(branch, substitutes))
    factors = product(root).factors
    for factor in factors:
        found = _guarded_side(factor, factors) if factor.op is Op.WHERE else None
        if found and found[1].op in table.LOGS and _is_positive_zero(found[2].number):
            dead, logarithm, _ = found
            finite = logarithm.apply(logarithm.op, _users_select(dead, 1.0, logarithm.args[0]))
            return rebuilt(root, {factor: finite})
    return None


def _is_part_of_a_larger_match(root: Value) -> bool:
    """Whether every user extends the product or guards it, so that a later match sees more."""
    node, effects = root.view.cursor, root.view.effects
    if root.op is Op.WHERE or node in effects.watched or effects.is_written_after(node, node):
        return False

    def extends(user: Node) -> bool:
        call = parse(user)
        if call is None or call.op not in _EXTENDING_OPERANDS or is_ours(user):
            return False
        is_in_the_same_mode = effects.mode[user] == effects.mode[node]
        return is_in_the_same_mode and node in call.operands[_EXTENDING_OPERANDS[call.op]]

    return all(map(extends, node.users))


def _is_a_ratio_to_repair(value: Value) -> bool:
    """The log domain must still find it whole. It knows only `exp(x) * x` after our repair."""
    form = form_of(value)
    if form is None or not form.needs_repair:
        return False
    factors = product(value).factors
    return not any(products.is_log_probability(factor, factors) for factor in factors)


def _repair_product(value: Value, in_log_space: bool) -> Value | None:
    factors = product(value, _is_a_ratio_to_repair).factors
    products.check_within_reach([f for f in factors if not _is_a_ratio_to_repair(f)])
    plain = {f: products.without_earlier_repair(f) for f in factors}
    logs = {f: terms for f in factors if (terms := products.log_terms(plain[f], factors))}
    others = [f for f in factors if f not in logs]
    has_explicit_log = any(products.is_logarithm(t) for terms in logs.values() for t in terms)
    if not logs or not any(map(products.can_vanish, others)) or has_explicit_log == in_log_space:
        return None
    return rebuilt(value, products.with_vanishing_logs(list(logs), others))


def _repair(root: Value, in_log_space: bool) -> Value | None:
    if _is_part_of_a_larger_match(root):
        return None
    if root.op is not Op.WHERE:
        return _repair_product(root, in_log_space)
    condition, *branches = root.args
    repaired = [_repair_product(branch, in_log_space) for branch in branches]
    if not any(repaired):
        return None
    branches = [new or old for new, old in zip(repaired, branches, strict=True)]
    return _users_select(condition, *branches)


@rule("xlogy.bare", REPAIR, *_EXTENDING_OPERANDS, example="x * log(y)")
def bare(root: Value) -> Value | None:
    """0 * log(0) is 0, not NaN, in the value and both gradients."""
    result = _repair(root, in_log_space=False)
    if result is None and root.op is Op.MUL:
        _note_epsilon(root)
    return result


def _note_epsilon(root: Value) -> None:
    for logarithm, other in (root.args, root.args[::-1]):
        padded = logarithm.core.op in table.LOGS and without_epsilon(logarithm.core.args[0])
        if padded and products.can_vanish(other.core) and not products.log_terms(other, []):
            raise epsilon_in_the_way(padded[1], "without it, 0 * log(0) is repaired and unbiased")


@rule("xlogy.log_space", REPAIR, *_EXTENDING_OPERANDS, example="exp(x) * (x - y)")
def log_space(root: Value) -> Value | None:
    """A zero probability or mask times a log-probability of -inf is 0, not NaN."""
    return _repair(root, in_log_space=True)


@rule("xlogy.padding", REPAIR, X * Y, example="(x * mask).sum()")
def padding(x: Value, y: Value, root: Value) -> Value | None:
    """In a masked sum of an input, -inf under a zero of the mask counts as 0."""
    source = x.behind(*table.REARRANGEMENTS, Op.NEG)
    is_input = source.producer and source.producer.op == "placeholder" and source.may_be_nonfinite
    is_summed = all(op_of(user) in (Op.SUM, Op.MEAN) for user in root.view.cursor.users)
    if not (y.bounds.is_mask and is_input and is_summed):
        return None
    return products.vanishing_log.body(x, weights=[y]) * y


@rule(
    "xlogy.builtin",
    REPAIR,
    maths.xlogy(X, Y),
    maths.xlog1py(X, Y),
    changes_values=False,
    example="xlogy(x, y)",
)
def builtin(x: Value, y: Value, root: Value) -> Value | None:
    """The built-in's gradient for y is 0, not NaN, at 0 * log(0)."""
    if is_constant(y) or x.number:
        return None
    live = ne(y, 0 if root.op is Op.XLOGY else -1)
    live = live if x.number == 0 else live | ne(x, 0)
    # The slope in x is 0 there already, and yet a second derivative would send it a NaN.
    return root.apply(root.op, gate(live, x) if root.view.any_order else x, gate(live, y))


@rule(
    "xlogy.entr",
    REPAIR,
    maths.entr(X),
    changes_values=False,
    caveat=CONVENTION,
    example="special.entr(x)",
)
def entr(x: Value) -> Value | None:
    """The gradient of entr is 0, not inf, at 0."""
    if not x.differentiable or is_positive(x):
        return None
    live = ne(x, 0)
    result = maths.entr(gate(live, x))
    return result if x.hazards.zero_grad_may_become_nan else with_no_slope(result, live, x)


def reduced(loss: Value, pointwise: Value) -> Value:
    """The reduction that a built-in loss asks for."""
    view, reduction = loss.view, loss.params["reduction"]
    if reduction == "batchmean" and loss.args[0].shape != ():
        return total(pointwise) / view.count(view.holder(loss.args[0]), (0,))
    if reduction == "mean":
        return mean(pointwise)
    return pointwise if reduction == "none" else total(pointwise)


@rule("xlogy.kl_div", REPAIR, Op.KL_DIV, Op.LOSS, example='F.kl_div(x, y, reduction="sum")')
def kl_div(root: Value) -> Value | None:
    """kl_div's value and gradient stay finite where the target probability is 0."""
    if root.params["loss"] is not Op.KL_DIV or "composite" in root.params:
        return None
    lq, target = (arg.core for arg in root.args)
    products.check_can_vanish(lq)
    products.check_can_vanish(target)
    if target.op is Op.SOFTMAX:
        root.view.check_readable(target.args[0])
    return reduced(root, _kl_terms(lq, target, options=root.params["options"]))


@composite(Op.KL_DIV, loss=Op.KL_DIV, reduction="none")
def _kl_terms(lq: Value, target: Value, *, options: dict[str, Any]) -> Value:
    lq, target = lq.core, target.core
    if options.get("log_target"):
        return operator.mul(*products.vanishing_product(exp(target), target - lq))
    # Against the logarithm of a mixture, only log(p) itself cancels the rounding of p.
    if target.op is Op.SOFTMAX and lq.op not in table.LOGS:
        return operator.mul(*products.vanishing_product(target, log_probabilities(target) - lq))
    p, finite = products.vanishing_product(target, lq)
    # The built-in, as in eager: it turns a zero gradient into 0 even for a negative target.
    return maths.xlogy(p, where(eq(p, 0), 1.0, p)) - p * finite


@rule("xlogy.cross_entropy", REPAIR, Op.LOSS, example="F.cross_entropy(x, y)")
def soft_cross_entropy(root: Value) -> Value | None:
    """In cross_entropy, a soft label of 0 on a logit of -inf adds 0, not NaN."""
    options = root.params["options"]
    logits, target = root.args[:2]
    is_soft = target.dtype is not None and target.dtype.is_floating_point
    if root.params["loss"] is not Op.CROSS_ENTROPY or not is_soft or options.get("label_smoothing"):
        return None
    if not logits.shape or options.get("ignore_index", -100) >= 0:
        return None
    classes = min(1, len(logits.shape) - 1)
    terms = operator.mul(*products.vanishing_product(target, log_softmax(logits, classes)))
    if weight := options.get("weight"):
        shape = [-1] + [1] * (len(logits.shape) - classes - 1)
        terms = terms * root.apply("reshape", weight, shape)
    return reduced(root, -total(terms, classes))
