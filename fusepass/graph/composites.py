"""A composite is one node that stands for a formula, such as a softmax that cannot overflow.

Later rules and row programs see the operation that it computes. `engine/lowering.py` then replaces
it by its body, so nothing has to recognise a formula that we wrote ourselves.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING, Any, Generic, ParamSpec

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fusepass.graph.table import Op

if TYPE_CHECKING:
    from fusepass.graph.values import Value

P = ParamSpec("P")


class Composite(Generic[P]):
    """Calling it on values emits its node. Positional arguments are operands, which may get a
    gradient. Keywords are parameters, which never do.
    """

    def __init__(
        self, op: Op, body: "Callable[P, Value]", example: Callable[..., Tensor], **params: Any
    ) -> None:
        self.op, self.body, self.params = op, body, params
        self.example = example  # on tensors, it gives a result with the right metadata
        self.__name__ = body.__name__.lstrip("_")

    def __call__(self, *operands: P.args, **params: P.kwargs) -> "Value":
        first: Any = operands[0]
        return first.view.emit(self, *operands, **params)


def _broadcast(*operands: Tensor, **params: Any) -> Tensor:
    result = reduce(operator.add, operands) * 1
    for other in tree_leaves(params):
        if isinstance(other, Tensor):
            result = torch.where(other != 0, result, result)
    return result


def composite(
    op: Op, example: Callable[..., Tensor] = _broadcast, **params: Any
) -> "Callable[[Callable[P, Value]], Composite[P]]":
    """Declares a formula that computes `op`, with these parameters besides its own keywords."""
    return lambda body: Composite(op, body, example, **params)


def gate(live: Tensor, value: Tensor) -> Tensor:
    """The value itself, whose gradient is selected by `live` instead of multiplied by it.

    As the target of a node, this function lasts until all passes have run.
    """
    return torch.where(live, value, value.detach())
