"""Describes the cause of a NaN or inf: the operands, where they are, and what to do about it."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fusepass._torch import autograd, ranks
from fusepass.graph import source
from fusepass.graph.source import Place
from fusepass.graph.table import REAL, op_named
from fusepass.nonfinite import cures
from fusepass.nonfinite.search import BadInput, Cause, Element, first, number_in
from fusepass.nonfinite.tape import Record, Site, Snapshot, has_nan_or_inf, written_tensors
from fusepass.patterns import CONVENTION
from fusepass.reporting import by_hand
from fusepass.reporting.findings import Origin, Rewrite
from fusepass.reporting.places import in_library, short

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**"}
_MAY_OVERFLOW = ("prod", "cumprod", "_to_copy", "copy_")
NO_LABELS = "0 / 0: a mean over no labels, as all are ignored or weigh 0"
_OVERFLOW_HINT = "compute this in a wider dtype, or scale or clamp what goes into it"


def rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    given = os.environ.get("RANK", "")
    return int(given) if given.isdigit() else None


def is_ours_to_report(origin: Origin) -> bool:
    """A job's report gives an origin to the ranks that list it, though all may have raised it."""
    return not origin.ranks or rank() in origin.ranks


def has_other_ranks() -> bool:
    is_set_up = torch.distributed.is_available() and torch.distributed.is_initialized()
    return is_set_up and torch.distributed.get_world_size() > 1


def advice(repairs: list[Rewrite], origin: Origin, how: str, holds_a_gradient: bool = False) -> str:
    """For repairs that have been tried on the step, and have made it finite."""
    if origin.hint == cures.CARTESIAN and any(CONVENTION in each.summary for each in repairs):
        return origin.hint
    own = [each for each in repairs if (each.file, each.line) == (origin.file, origin.line)]
    rules = list(dict.fromkeys(each.rule for each in own or repairs))
    lines = [f"{how} repairs this, by {' and '.join(rules[:3])}"]
    if any(CONVENTION in each.summary for each in own or repairs):
        lines[0] += f". The slope at the edge then counts as 0. {CONVENTION}"
    if holds_a_gradient:  # The fixes by hand hold only for a first derivative.
        return lines[0]
    for file, line in list(dict.fromkeys((x.file, x.line) for x in (*own, *repairs)))[:3]:
        here = {each.rule for each in repairs if (each.file, each.line) == (file, line)}
        if fix := by_hand.fix_for(file, line, here):
            is_its_own = (file, line) == (origin.file, origin.line)
            lines.append(f"by hand{'' if is_its_own else f', at {short(file)}:{line}'}: {fix}")
        elif own and len(lines) == 1:  # The other lines alone would not cure it.
            break
    return "\n".join(lines)


def of_a_statistic(origin: Origin, name: str, written_at: list[Place]) -> Origin:
    """A running statistic is named at the line that wrote it, beside where its NaN was born."""
    writer = origin_at(Site(origin.op, written_at), origin.phase, "", "")
    is_elsewhere = origin.line and (writer.file, writer.line) != (origin.file, origin.line)
    born = f" at {short(origin.file)}:{origin.line}" if is_elsewhere else ""
    reason = f"the running statistic {name} is no longer finite. The cause{born}: {origin.reason}"
    return replace(writer, reason=reason, hint=origin.hint)


def bad_elements(x: Tensor) -> str:
    mask = ~x.isfinite()
    index = first(mask) or ()
    return _as_text(number_in(x, index)) + (
        f" ({_extent(mask, index)[1:]})" if x.numel() > 1 else ""
    )


def origin_at(site: Site, phase: str, reason: str, hint: str) -> Origin:
    file, line = source.innermost(site.stack)
    own = [p for p in site.stack if not (source.is_machinery(p[0]) or in_library(p[0]))]
    own = [p for p in own if not p[0].startswith("<")]
    caller = "{}:{}".format(*own[-1]) if own and in_library(file) else ""
    where = () if (number := rank()) is None else (number,)
    return Origin(file, line, site.op, phase, reason, hint, caller, where)


def unknown_origin(site: Site, phase: str, reason: str, hint: str) -> Origin:
    """It names no rank of several, since the one that sees a NaN may have been sent it."""
    origin = origin_at(site, phase, reason, hint)
    if not has_other_ranks():
        return origin
    return replace(origin, ranks=(), reason=f"{reason} (says rank {rank()})")


def origin_of(cause: Cause, names: Mapping[str, Tensor], entry: Site) -> Origin:
    """`names` are the tensors that existed before, and `entry` is the function itself."""
    element = cause.reader if isinstance(cause, BadInput) else cause
    site = element.record.site if element else entry
    phase = "backward" if element and element.record.is_backward else "forward"
    words = (
        _describe_input(cause, names) if isinstance(cause, BadInput) else _describe_operation(cause)
    )
    return origin_at(site, phase, *words)


def _extent(mask: Tensor, index: tuple[int, ...]) -> str:
    if mask.numel() == 1:
        return ""
    index = first(mask) or index
    return f" in {int(mask.sum())} of {mask.numel()} elements, first at {list(index)}"


def _equal_to(x: Tensor, number: float) -> Tensor:
    return x.isnan() if math.isnan(number) else x.isinf() if x.is_complex() else x == number


def _describe_input(cause: BadInput, names: Mapping[str, Tensor]) -> tuple[str, str]:
    memory = autograd.memory_of(cause.saved.view)
    number = number_in(cause.saved.elements, cause.index)
    parts = ((name, ranks.local_of(x), x) for name, x in names.items())
    known = (each for each in parts if autograd.memory_of(each[1]) == memory)
    name, whole, named = next(known, ("a tensor from outside", cause.saved.elements, None))
    is_parameter = isinstance(named, torch.nn.Parameter)
    whole = whole if _equal_to(whole, number).any() else cause.saved.elements  # it was overwritten
    reason = (
        f"{name} came in with {_as_text(number)}{_extent(_equal_to(whole, number), cause.index)}"
    )
    if is_parameter:
        hint = "an earlier step spoiled it: run with fusepass.watch from the start"
        return f"the parameter {reason}", hint
    return reason, "check the data, or the code that computed it"


def _as_text(number: float) -> str:
    return "NaN" if math.isnan(number) else f"{number + 0.0:.6g}"


def _describe_operation(element: Element) -> tuple[str, str]:
    record, number = element.record, element.number
    result = record.results[element.slot].elements
    mask, dtype = _equal_to(result, number), str(result.dtype).removeprefix("torch.")
    name = record.name.strip("_").removeprefix("special_")
    numbers: list[float] = []
    if torch.Tag.pointwise in getattr(record.operator, "tags", ()):
        for x in (saved.elements for saved in record.operands):
            mask = mask & ~x.isnan()
        index = first(mask) or element.index
        numbers = [
            number_in(x.elements.expand(result.shape), index) if isinstance(x, Snapshot) else x
            for x in record.arguments[0]
            if isinstance(x, (Snapshot, int, float))
        ]
        what, hint = _describe_pointwise(name, numbers, number, dtype)
    else:
        what, hint = _describe_other(record, name, number, dtype)
    if record.is_backward and not record.site.is_in_a_backward:
        what = f"in the gradient of {record.site.op or 'this'}, {what}"
        hint = "the slope is too steep here: keep the operands away from this point"
    return what + _extent(mask, element.index), cures.cure_for(record, numbers) or hint


def _describe_pointwise(
    name: str, numbers: list[float], result: float, dtype: str
) -> tuple[str, str]:
    if name == "reciprocal":
        name, numbers = "div", [1, *numbers]
    texts, row = list(map(_as_text, numbers)), op_named(name).traits
    call = f" {_INFIX[name]} ".join(texts[:2]) if name in _INFIX else f"{name}({', '.join(texts)})"
    if any(map(math.isnan, numbers)):
        return f"{call} writes NaN", "that NaN is a Python number: see where it came from"
    if any(map(math.isinf, numbers)):
        hint = "an intended infinity is used as a number: mask the result with torch.where"
        return call, hint
    if name == "div" and numbers[1] == 0:
        hint = "add an epsilon to the divisor, or leave these elements out with torch.where"
        return call, hint
    if math.isnan(result):
        domain = "" if row.domain == REAL else " to [{:g}, {:g}]".format(*row.domain)
        return f"{call} is undefined", f"clamp the operand{domain}, or find out why it is outside"
    if numbers[0] in (row.poles or ()) or 0 in numbers or row.poles is None:
        hint = "keep the operand away from that point, or work in log space"
        return f"{call} is {_as_text(result)}", hint
    return f"{call} overflows {dtype}", _OVERFLOW_HINT


def _is_finite_in_float64(record: Record) -> bool:
    """True if we cannot tell. A cast overflows from float64 too, and so may a long product."""

    def widened(saved: Snapshot) -> Tensor:
        x = saved.elements
        return x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)

    if getattr(record.operator, "namespace", None) != "aten" or record.name in _MAY_OVERFLOW:
        return True
    args, kwargs = tree_map_only(Snapshot, widened, record.arguments)
    try:
        returned = record.operator(*args, **kwargs)
    except RuntimeError:
        return True
    return not any(map(has_nan_or_inf, written_tensors(record.operator, args, kwargs, returned)))


def _describe_other(record: Record, name: str, result: float, dtype: str) -> tuple[str, str]:
    operands = [saved.elements for saved in record.operands if saved.elements.is_floating_point()]
    op, sizes = record.site.op, [x.nan_to_num(0, 0, 0).abs().max() for x in operands if x.numel()]
    if "empty" in name:
        return f"{op} leaves memory uninitialised", "use torch.zeros, or write every element"
    if not operands or any(x.numel() == 1 and x.isnan() for x in operands):
        return f"{op} writes {_as_text(result)}", ""
    if name == "div" and not operands[-1].all():  # of a sparse tensor
        return f"{op} divides by 0", "add an epsilon to the divisor"
    if "ctc_loss" in name and result == math.inf:
        what = f"{op} is inf by definition, as no alignment of a target to its input is possible"
        hint = "a target needs a frame for each label, and one between repeats: drop such samples, "
        return what, hint + "or pass zero_infinity=True"
    if any((x == -math.inf).any() for x in operands):
        if "softmax" in name:
            hint = "leave one entry of each row unmasked, or discard such rows"
            return f"{op} of a row that is all -inf", hint
        hint = "a masked entry or an infinite constant is used as a number, perhaps as the label"
        return f"{op} meets a -inf that was written on purpose", hint
    if "nll_loss" in name and math.isnan(result):
        hint = "skip such batches, or sum and divide by a count that is at least 1"
        return NO_LABELS, hint
    if math.isnan(result) and name in ("mean", "std", "var", "nanmean", "var_mean", "std_mean"):
        hint = "skip this case, or sum and divide by a count that is at least 1"
        return (
            f"0 / 0: {op} of too few elements, in a tensor of shape {list(operands[0].shape)}",
            hint,
        )
    largest = f"from operands as large as {float(max(sizes, default=0)):.6g}"
    if math.isinf(result) and not _is_finite_in_float64(record) and max(sizes, default=0) < 1e15:
        hint = "check the operands for a zero, a singular matrix or a probability of 0"
        return f"{op} is {_as_text(result)} by definition, in float64 too", hint
    if math.isinf(result):
        return f"{op} overflows {dtype} {largest}", _OVERFLOW_HINT
    hint = "check that the operands are in its domain and its range"
    return f"{op} gives NaN in {dtype} {largest}", hint
