"""Frees the sums of a row kernel from waiting for the row's maximum, so that a GPU reads it once.

A CPU finds the row in its cache the second time, and keeps the two passes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fusepass.codegen.nodes import aten, behind_aliases, call_like, is_call, replace
from fusepass.graph.editor import is_transient

# With a = x - amax(x) and b = y - amax(y), the sum of exp(a) * (own * a + other * b) along the last
# dim, or of exp(a) if both signs are 0. It exists only between this pass and its lowering.
_library = torch.library.Library("fusepass", "FRAGMENT")
_library.define("_online_sum(Tensor x, Tensor? y, float own, float other) -> Tensor")
_library.impl("_online_sum", lambda x, *_: x.new_empty((*x.shape[:-1], 1)), "Meta")
ONLINE_SUM = torch.ops.fusepass._online_sum.default


def replace_row_sums(graph: Graph, is_worthwhile: Callable[[Tensor], bool]) -> None:
    replaced = False
    for node in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        found = _operands(node.args[0]) if is_transient(node) and _is_along_rows(node) else None
        if found and is_worthwhile(found[0].meta["val"]):
            with graph.inserting_before(node):
                replace(node, call_like(node, ONLINE_SUM, *found))
            replaced = True
    if replaced:
        graph.eliminate_dead_code()


def _is_along_rows(reduction: Any) -> bool:
    source = reduction.args[0].meta["val"]
    is_last = reduction.args[1:] in (([-1], True), ([source.ndim - 1], True))
    return is_last and not reduction.kwargs and source.dtype == torch.float32


def _logits(shifted: Any) -> Node | None:
    """x, if the node is x - amax(x)."""
    if not is_call(shifted, aten.sub.Tensor) or shifted.kwargs:
        return None
    x, top = map(behind_aliases, shifted.args)
    if is_call(x, aten.where.self) and behind_aliases(x.args[1]) is top:  # the guard against an FMA
        x = behind_aliases(x.args[2])
    is_own = is_call(top, aten.amax.default) and behind_aliases(top.args[0]) is x
    return x if is_own and _is_along_rows(top) else None


def _signed_logits(node: Any, sign: float = 1.0) -> list[tuple[Node | None, float]]:
    if is_call(node, aten.mul.Tensor) and isinstance(node.args[1], float):
        return _signed_logits(node.args[0], sign * node.args[1])
    if is_call(node, aten.neg.default):
        return _signed_logits(node.args[0], -sign)
    if is_call(node, aten.add.Tensor) and not node.kwargs:
        return [term for operand in node.args for term in _signed_logits(operand, sign)]
    return [(_logits(node), sign)]


def _is_zero(node: Any) -> bool:
    is_constant = is_call(node, aten.scalar_tensor.default, aten.full.default)
    return is_constant and node.args[-1] == 0


def _operands(summand: Any) -> tuple[Node, Node | None, float, float] | None:
    """Those of the online sum, if the summand is e or e * where(e == 0, 0, own * a + other * b)."""
    e, select = summand.args if is_call(summand, aten.mul.Tensor) else (summand, None)
    x = _logits(e.args[0]) if is_call(e, aten.exp.default) else None
    if x is None or select is None:
        return None if x is None else (x, None, 0, 0)
    if not is_call(select, aten.where.self):
        return None
    test, zero, inside = select.args
    if not is_call(test, aten.eq.Scalar) or test.args != (e, 0) or not _is_zero(zero):
        return None
    terms = _signed_logits(inside)
    own = sum(sign for logits, sign in terms if logits is x)
    others = [term for term in terms if term[0] is not x]
    if not others:
        return (x, None, own, 0) if own else None
    (y, other), *more = others
    return None if y is None or more else (x, y, own, other)
