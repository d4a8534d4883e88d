"""Whether a step's tensors are finite, at the cost of one wait for each device."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusepass._torch import autograd
from fusepass.graph.calls import parse
from fusepass.graph.names import first_argument, name_of, op_of, tensor_of
from fusepass.graph.table import Op

Slices = list[tuple[str, int]]  # each a kind, and for "rows" the input that holds the indices
_LARGE = 1 << 16  # elements


def local(x: Any) -> Tensor | None:
    """The floating elements that this rank holds."""
    x = x.to_local() if type(x) is not Tensor and hasattr(x, "to_local") else x
    if isinstance(x, Tensor) and x.is_complex() and x.layout == torch.strided:
        x = torch.view_as_real(x.detach().resolve_conj())
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.is_meta or x.is_nested:
        return None
    x = x.detach() if x.requires_grad else x
    x = x._values() if x.is_sparse else x
    return x if x.numel() and x.element_size() > 1 and x.layout == torch.strided else None


def may_have_nan_or_inf(tensors: Sequence[Tensor]) -> bool:
    """Tests their sum, which is cheap. A sum can overflow, so the caller must confirm a True."""
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for x in tensors:
        by_device[x.device].append(x)
    for device, own in by_device.items():
        large = [x for x in own if device.type == "cpu" and x.numel() >= _LARGE]
        small = [x for x in own if device.type != "cpu" or x.numel() < _LARGE]
        totals = [x.sum() for x in large] + (autograd.norms(small) if small else [])
        if not math.isfinite(torch.stack(totals).sum() if len(totals) > 1 else totals[0]):
            return True
    return False


def slices_to_check(weight: Node) -> Slices | None:
    """The parts of a large weight's gradient that would show any NaN, or None to check it all.

    A matmul spreads a NaN over a whole row or column, so the first of each ("edges") will do. An
    embedding writes only the "rows" that it read. This misses only an overflow inside the matmul.
    """
    example, inputs = tensor_of(weight), weight.graph.find_nodes(op="placeholder")
    if example is None or example.ndim != 2 or not isinstance(example.numel(), int):
        return None
    if example.numel() < _LARGE:
        return None
    found = []
    for user in (user for user in weight.users if op_of(user) is not Op.QUERY):
        if getattr(tensor_of(user), "dtype", None) not in (torch.float32, torch.bfloat16):
            return None
        if op_of(user) in (Op.LINEAR, Op.MATMUL) or (
            name_of(user) == "addmm" and first_argument(user) is not weight
        ):
            found.append(("edges", 0))
            continue
        ids: Any = user.args[0] if op_of(user) is Op.EMBEDDING and user.args else None
        while isinstance(ids, Node) and (call := parse(ids)) and call.op in (Op.RESHAPE, Op.CAST):
            ids = call.operands[0]
        if ids not in inputs or tensor_of(ids).is_floating_point():  # type: ignore[union-attr]
            return None
        found.append(("rows", inputs.index(ids)))
    return list(dict.fromkeys(found))


def sliced(gradient: Tensor, wanted: Slices | None, inputs: Sequence[Any]) -> list[Tensor]:
    if wanted is None or gradient.ndim != 2:
        return [gradient]
    found = []
    for kind, index in wanted:
        if kind == "edges":
            found += [gradient[0], gradient[:, 0]]
        else:
            found.append(gradient[inputs[index].to(gradient.device)])
    return [x for x in found if x.numel()]


def not_finite(tensors: Iterable[Any]) -> list[Tensor]:
    """Those of them that hold a NaN or inf. If none does, this waits once for each device."""
    pairs = [(x, own) for x in tensors if (own := local(x)) is not None]
    if not may_have_nan_or_inf([own for _, own in pairs]):
        return []
    return [x for x, own in pairs if not own.isfinite().all()]
