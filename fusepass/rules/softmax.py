"""Softmax, log_softmax and logsumexp written out by hand."""

import math
from collections.abc import Iterable

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph.calls import is_number, parsed_op
from fusepass.graph.composites import composite
from fusepass.graph.dims import operands_of
from fusepass.graph.maths import exp, log, log_softmax, mean, ne, softmax, where
from fusepass.graph.refusals import Refusal, epsilon_in_the_way
from fusepass.graph.table import Op
from fusepass.graph.values import Value, gate
from fusepass.graph.walking import walk
from fusepass.patterns import ACCURACY, EXACT, REPAIR, A, B, X, Y, rule, without_epsilon
from fusepass.rules.logexp.log_domain import LOGS, rule_for_log_of
from fusepass.rules.shared import formulas, maxima
from fusepass.rules.shared.formulas import Shift
from fusepass.rules.shared.log_domain import rereading
from fusepass.rules.shared.log_domain.rescaling import logarithm, rescale
from fusepass.rules.shared.log_domain.scaled import full_size
from fusepass.rules.shared.log_domain.survey import Part, form_of
from fusepass.rules.shared.maxima import broadcasts_back

# Down to here, a probability that is mixed with others keeps its own logarithm.
SMALLEST_MIXED = 1e-30


def _reduction_of(value: Value, *ops: Op) -> Value | None:
    inner = value.behind(Op.EXPAND).behind(Op.RESHAPE)
    return inner if inner.op in ops else None


def _normaliser(a: Value, b: Value) -> Value | None:
    """The reduction in b, if a / b divides exponentials by their own sum or mean."""
    form, reduction = form_of(a), _reduction_of(b, Op.SUM, Op.MEAN)
    if form is None or form.parts != Part.EXP or reduction is None:
        return None
    if reduction.args[0].core is not a or not formulas.has_elements(a):
        return None
    if not broadcasts_back(b, reduction):
        raise Refusal(
            "the sum is broadcast along another axis than it was taken over, so this is no softmax",
            "pass keepdim=True if a softmax was meant",
        )
    return reduction


@rule(
    "softmax.shifted", EXACT, exp(X).called("a") / B, example="(e := exp(x - x.amax(0))) / e.sum(0)"
)
def shifted(a: Value, b: Value, x: Value) -> Value | None:
    """A softmax shifted by its row maximum needs no gradient through that maximum."""
    reduction = _normaliser(a, b) if x.op is Op.SUB else None
    if reduction is None or reduction.op is not Op.SUM or len(reduction.dims) != 1:
        return None
    z = maxima.unshifted(x, reduction.dims)
    return None if z is None else softmax(z, reduction.dims[0])


@rule("softmax.unshifted", REPAIR, A / B, A * (1 / B), example="exp(x) / exp(x).sum(0)")
def unshifted(a: Value, b: Value) -> Value | None:
    """exp(z) / exp(z).sum() is a softmax, which stays finite above z = 88.7 and in rows wholly
    below -104.
    """
    reduction = _normaliser(a, b)
    if reduction is None or _is_normalised_again(a.view.cursor):
        return None  # What underflows may count again, so that is left to logexp.log_domain.
    scaled, dims = rescale(a), reduction.dims
    if not scaled.is_bare or not isinstance(scaled.exponent, Value):
        return None
    z = maxima.unshifted(scaled.exponent, dims)
    x, like = (z, Shift.SOFTMAX) if z else (scaled.exponent, Shift.NONE)
    if reduction.op is Op.SUM:
        return formulas.shifted_softmax(x, dims=dims, like=like)
    _, e, _ = formulas.shifted_exponentials(x, dims, like)
    return e * (1 / mean(e, list(dims), keepdim=True))


def _is_normalised_again(node: Node) -> bool:
    """Whether it is scaled and rearranged, and then divided by a sum of itself."""
    scalings = (Op.MUL, Op.DIV, Op.CAST, Op.RESHAPE, Op.PERMUTE)
    scaled = set(walk([node], lambda n: _users(n, *scalings), "what is computed from this softmax"))
    sums = [total for source in scaled for total in _users(source, Op.SUM)]
    sums += [user for total in sums for user in _users(total, Op.RESHAPE, Op.ADD)]
    divisions = [operands_of(user) for source in scaled for user in _users(source, Op.DIV)]
    return any(above in scaled and below in sums for above, below in divisions)


def _users(node: Node, *ops: Op) -> list[Node]:
    return [user for user in node.users if parsed_op(user) in ops]


def _logsumexp_in(value: Value) -> tuple[Value, Value] | None:
    """(x, the reduction), if the value is logsumexp(x) or log(sum(exp(x))), reshaped or not."""
    if reduction := _reduction_of(value, Op.LOGSUMEXP):
        return reduction.args[0].core, reduction
    logarithm = _reduction_of(value, Op.LOG)
    reduction = logarithm and _reduction_of(logarithm.args[0], Op.SUM)
    if reduction and reduction.args[0].core.op is Op.EXP:
        return reduction.args[0].core.args[0].core, reduction
    return None


@rule("softmax.log_softmax", ACCURACY, X - B, example="x - x.logsumexp(0)")
def minus_logsumexp(x: Value, b: Value) -> Value | None:
    """z - logsumexp(z) is a log_softmax, which does not round its result to the size of z."""
    found = _logsumexp_in(b)
    if not found or found[0] is not x or not formulas.has_elements(x):
        return None
    dims = found[1].dims
    if not broadcasts_back(b, found[1]):
        return None
    z = maxima.unshifted(x, dims)
    if z is None and found[1].op is Op.SUM:
        return None  # it may overflow, so the repair is softmax.logsumexp's to make
    if z and len(dims) == 1:
        return log_softmax(z, dims[0])
    like = Shift(found[1].params.get("like", Shift.LOGSUMEXP))
    return formulas.shifted_log_softmax(x, dims=dims, like=like)


def _logsumexp(x: Value, reduction: Value, like: Shift) -> Value:
    keepdim = reduction.params["keepdim"]
    return formulas.shifted_logsumexp(x, dims=reduction.dims, keepdim=keepdim, like=like)


@rule(
    "softmax.shifted_logsumexp", REPAIR, A + B, example="x.amax(0) + log(exp(x - x.amax(0)).sum(0))"
)
def shifted_logsumexp(a: Value, b: Value, root: Value) -> Value | None:
    """max + log(sum(exp(z - max))) is -inf, not NaN, for a row of -inf."""
    found = _logsumexp_in(b)
    z = found and maxima.unshifted(found[0], found[1].dims)
    if not found or not z or a.shape is None or b.shape is None or root.shape is None:
        return None
    amax = a.behind(Op.RESHAPE, Op.DETACH)
    is_same_amax = amax.op is Op.AMAX and amax.args[0].behind(Op.DETACH) is z.behind(Op.DETACH)
    if not is_same_amax or amax.dims != found[1].dims or not fakes.same_sizes(a.shape, b.shape):
        return None
    # The two uses of the maximum cancel in the gradient only if both carry one or neither does.
    shift = found[0].args[1]
    if a.differentiable != shift.differentiable:
        return None
    # max() and amax() share the gradient among ties differently.
    other = shift.behind(Op.EXPAND, Op.RESHAPE)
    if a.differentiable and ("item" in amax.params) != ("item" in other.params):
        return None
    result = _logsumexp(z, found[1], Shift.BY_HAND)
    is_reshaped = not fakes.same_sizes(result.shape or (), root.shape)
    return z.apply("reshape_as", result, a) if is_reshaped else result


@rule("softmax.log_of_softmax", REPAIR, *LOGS, example="log(x.softmax(0))")
def log_of_softmax(x: Value, root: Value) -> Value | None:
    """log(softmax(z)) is a log_softmax, which stays finite where a probability underflows."""
    padded = without_epsilon(x)
    if padded and (form := form_of(padded[0])) and form.parts == Part.SOFTMAX and not form.divides:
        raise epsilon_in_the_way(padded[1], "torch.log_softmax needs no epsilon")
    if rule_for_log_of(x) != "softmax.log_of_softmax":
        return None
    logs = logarithm(x)
    if x.op is Op.SOFTMAX and _is_mixed(x):
        smallest = 1e-4 if x.dtype == torch.float16 else SMALLEST_MIXED
        logs = _log_of_mixed_probability(x, logs, smallest=smallest)
    return formulas.in_base(root, logs)


@composite(Op.LOG_OF_MIXED_PROBABILITY)
def _log_of_mixed_probability(p: Value, logs: Value, *, smallest: float) -> Value:
    """Against the logarithm of a mixture, only log(p) itself cancels the rounding of p."""
    is_normal = p > smallest
    return where(is_normal, log(where(is_normal, p, 1.0)), logs)


def _is_mixed(probabilities: Value) -> bool:
    """Whether they are added to another tensor, scaled or not."""

    def has_a_number(node: Node) -> bool:
        return any(map(is_number, operands_of(node)))

    def scalings(node: Node) -> Iterable[Node]:
        return filter(has_a_number, _users(node, Op.MUL, Op.DIV))

    scaled = walk(probabilities.holders, scalings, "what is computed from this softmax")
    return any(not has_a_number(user) for node in scaled for user in _users(node, Op.ADD))


@rule("softmax.logsumexp", REPAIR, *LOGS, example="log(exp(x).sum(0))")
def logsumexp(x: Value, root: Value) -> Value | None:
    """The logarithm of a sum of exponentials, or of a ratio of them as in contrastive losses, stays
    finite above 88.7 and below -104.
    """
    if rule_for_log_of(x) != "softmax.logsumexp":
        return None
    if x.op is Op.ADD and 1 in (arg.number for arg in x.args):
        return None  # a softplus, which keeps more digits
    rereading.check(x)
    found = _logsumexp_in(root)
    if found and x.op is Op.SUM:
        return _logsumexp(*found, Shift.NONE)
    if x.op is Op.SUM and (terms := rescale(x.args[0])).is_bare:  # as masked exponentials are
        return formulas.in_base(
            root, _logsumexp(full_size(terms.exponent, x.args[0]), x, Shift.NONE)
        )
    return formulas.in_base(root, logarithm(x))


@rule(
    "softmax.absent",
    REPAIR,
    X * Y,
    changes_values=False,
    example="x.softmax(0) * x.clamp(min=-3e38)",
)
def absent(x: Value, y: Value) -> Value | None:
    """A probability of 0 times a logit that is clamped up from -inf, as in Categorical.entropy, has
    a finite gradient.
    """
    is_clamped = y.op is Op.CLAMP and -math.inf < y.bounds.low < -6e4
    return gate(ne(x, 0), x) * y if is_clamped and x.op is Op.SOFTMAX and x.differentiable else None
