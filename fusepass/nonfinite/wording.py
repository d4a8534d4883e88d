"""Says what a birth was: the operands, where they are, and what to do about it."""

import math
import os
from collections.abc import Mapping

import torch
from torch import Tensor

from fusepass._torch import autograd
from fusepass.graph import source
from fusepass.graph.table import REAL, op_named
from fusepass.nonfinite.search import Arrival, Birth, Element, first, number_in
from fusepass.nonfinite.tape import Held, Record, Site
from fusepass.reporting.findings import Origin
from fusepass.reporting.places import in_library

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**"}
_OVERFLOW_HINT = "compute this in a wider dtype, or scale or clamp what goes into it"


def rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    given = os.environ.get("RANK", "")
    return int(given) if given.isdigit() else None


def origin_at(site: Site, phase: str, reason: str, hint: str) -> Origin:
    file, line = source.innermost(site.stack)
    own = [
        p
        for p in site.stack
        if not (source.is_machinery(p[0]) or in_library(p[0]) or p[0].startswith("<"))
    ]
    caller = "{}:{}".format(*own[-1]) if own and in_library(file) else ""
    ranks = () if (number := rank()) is None else (number,)
    return Origin(file, line, site.op, phase, reason, hint, caller, ranks)


def origin_of(birth: Birth, names: Mapping[str, Tensor], entry: Site) -> Origin:
    """`names` are the tensors that existed before, and `entry` is the function itself."""
    element = birth.reader if isinstance(birth, Arrival) else birth
    site = element.record.site if element else entry
    phase = "backward" if element and element.record.is_backward else "forward"
    words = _arrival(birth, names) if isinstance(birth, Arrival) else _born(birth)
    return origin_at(site, phase, *words)


def _extent(mask: Tensor, index: tuple[int, ...]) -> str:
    if mask.numel() == 1:
        return ""
    return (
        f" in {int(mask.sum())} of {mask.numel()} elements, first at {list(first(mask) or index)}"
    )


def _like(x: Tensor, number: float) -> Tensor:
    return x.isnan() if math.isnan(number) else x.isinf() if x.is_complex() else x == number


def _arrival(birth: Arrival, names: Mapping[str, Tensor]) -> tuple[str, str]:
    memory, number = (
        autograd.memory_of(birth.held.view),
        number_in(birth.held.elements, birth.index),
    )
    known = (pair for pair in names.items() if autograd.memory_of(pair[1]) == memory)
    name, whole = next(known, ("a tensor from outside", birth.held.elements))
    is_parameter = isinstance(whole, torch.nn.Parameter)
    whole = whole if _like(whole, number).any() else birth.held.elements  # it was overwritten
    reason = f"{name} came in with {_spelled(number)}{_extent(_like(whole, number), birth.index)}"
    if is_parameter:
        return (
            f"the parameter {reason}",
            "an earlier step spoiled it: run with fusepass.watch from the start",
        )
    return reason, "check the data, or the code that computed it"


def _spelled(number: float) -> str:
    return "NaN" if math.isnan(number) else f"{number + 0.0:.6g}"


def _born(element: Element) -> tuple[str, str]:
    record, number = element.record, element.number
    result = record.results[element.slot].elements
    mask, dtype = _like(result, number), str(result.dtype).removeprefix("torch.")
    name = record.name.strip("_").removeprefix("special_")
    if torch.Tag.pointwise in getattr(record.operator, "tags", ()):
        for x in (held.elements for held in record.operands):
            mask = mask & ~x.isnan()
        index = first(mask) or element.index
        numbers = [
            number_in(x.elements.expand(result.shape), index) if isinstance(x, Held) else x
            for x in record.arguments[0]
            if isinstance(x, (Held, int, float))
        ]
        what, hint = _pointwise(name, numbers, number, dtype)
    else:
        what, hint = _whole(record, name, number, dtype)
    if record.is_backward:
        what = f"in the gradient of {record.site.op or 'this'}, {what}"
        hint = "the slope is too steep here: keep the operands away from this point"
    return what + _extent(mask, element.index), hint


def _pointwise(name: str, numbers: list[float], result: float, dtype: str) -> tuple[str, str]:
    if name == "reciprocal":
        name, numbers = "div", [1, *numbers]
    texts, row = list(map(_spelled, numbers)), op_named(name).traits
    call = f" {_INFIX[name]} ".join(texts[:2]) if name in _INFIX else f"{name}({', '.join(texts)})"
    if any(map(math.isnan, numbers)):
        return f"{call} writes NaN", ""
    if any(map(math.isinf, numbers)):
        return (
            call,
            "an intended infinity is used as a number: mask the result with torch.where",
        )
    if name == "div" and numbers[1] == 0:
        return (
            call,
            "add an epsilon to the divisor, or leave these elements out with torch.where",
        )
    if math.isnan(result):
        domain = "" if row.domain == REAL else " to [{:g}, {:g}]".format(*row.domain)
        return f"{call} is undefined", f"clamp the operand{domain}, or find out why it is outside"
    if numbers[0] in (row.poles or ()) or numbers[0] == 0:
        return (
            f"{call} is {_spelled(result)}",
            "keep the operand away from that point, or work in log space",
        )
    return f"{call} overflows {dtype}", _OVERFLOW_HINT


def _whole(record: Record, name: str, result: float, dtype: str) -> tuple[str, str]:
    operands = [held.elements for held in record.operands if held.elements.is_floating_point()]
    op, sizes = record.site.op, [x.nan_to_num(0, 0, 0).abs().max() for x in operands if x.numel()]
    if "empty" in name:
        return f"{op} leaves memory uninitialised", "use torch.zeros, or write every element"
    if not operands:
        return f"{op} writes {_spelled(result)}", ""
    if any((x == -math.inf).any() for x in operands):
        if "softmax" in name:
            return (
                f"{op} of a row that is all -inf",
                "leave one entry of each row unmasked, or discard such rows",
            )
        return (
            f"{op} meets a -inf that was written on purpose",
            "a masked entry is used, perhaps as the label",
        )
    if "nll_loss" in name and math.isnan(result):
        return (
            "0 / 0: a mean over no labels, as all are ignored or weigh 0",
            "skip such batches, or sum and divide by a count that is at least 1",
        )
    if math.isnan(result) and name in ("mean", "std", "var", "nanmean", "var_mean", "std_mean"):
        return (
            f"0 / 0: {op} of too few elements, in a tensor of shape {list(operands[0].shape)}",
            "skip this case, or sum and divide by a count that is at least 1",
        )
    largest = f"from operands as large as {float(max(sizes, default=0)):.6g}"
    if math.isinf(result):
        return f"{op} overflows {dtype} {largest}", _OVERFLOW_HINT
    return (
        f"{op} gives NaN in {dtype} {largest}",
        "check that the operands are in its domain and its range",
    )
