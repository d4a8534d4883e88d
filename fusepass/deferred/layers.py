"""One call of an output layer whose result is deferred, and all that has happened to it since."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusepass._torch import autograd
from fusepass.deferred.sites import Site
from fusepass.graph.source import Place
from fusepass.kernels.rows.chunks import rows_per_chunk
from fusepass.rows.layers import chunk_bytes
from fusepass.rows.plan import slices

_FEWEST_BLOCK_ROWS = 8  # below this, matmuls take other kernels
# Beyond these multiples of the logits' own size, it is cheaper to make them whole.
_MOST_RECOMPUTED, _MOST_COPIED = 32, 2
GRADIENT_IS_SEEN = "a hook, an autograd.Function, autograd.grad or the like needs their gradient"
_serials = itertools.count()


@dataclass(eq=False)
class Onlookers:
    """Whoever may see the gradient of the logits, or of a deferred tensor that was made from them.
    Autograd's graph holds this, and so it holds no tensor strongly.
    """

    report_whole: Callable[[str], None]
    is_certain: bool = False  # a hook or the like was put on a tensor
    has_given_a_node: bool = False  # somebody has read a grad_fn
    # The identities of the ordinary operands' nodes, which get their gradient either way.
    operand_nodes: set[object] = field(default_factory=set)
    tensors: list[Any] = field(default_factory=list)  # weak references

    def note_operands(self, tensors: Iterable[Tensor]) -> None:
        self.operand_nodes.update(autograd.identity(x.grad_fn) for x in tensors)


@dataclass(eq=False)
class Layer:
    """The operands are private copies, through which gradients reach the originals."""

    hidden: Tensor  # rows x width
    weight: Tensor  # words x width
    bias: Tensor | None
    site: Site
    place: Place
    is_training: bool
    serial: int = field(default_factory=lambda: next(_serials))
    is_whole: bool = False
    # Whether the user holds elements, such as each row's maximum, to compare the logits with.
    gave_elements: bool = False
    has_early_gradient: bool = False  # a head holds a gradient as large as the weight
    computed_rows: int = 0
    copied_bytes: int = 0  # of other operands that recipes own

    def __post_init__(self) -> None:
        self.onlookers = Onlookers(partial(self.site.report_whole, self.is_training, self.nbytes))

    @property
    def operands(self) -> list[Tensor]:
        return [self.hidden, self.weight, *([] if self.bias is None else [self.bias])]

    @property
    def nbytes(self) -> int:
        return len(self.hidden) * len(self.weight) * self.weight.element_size()

    @property
    def block_rows(self) -> int:
        row_bytes = len(self.weight) * max(self.weight.element_size(), torch.float32.itemsize)
        most = chunk_bytes(self.site.options, self.weight.device) // row_bytes
        return max(rows_per_chunk(len(self.hidden), max(most, 1)), _FEWEST_BLOCK_ROWS)

    @property
    def is_worth_deferring(self) -> bool:
        float_bytes = len(self.hidden) * len(self.weight) * torch.float32.itemsize
        is_cheap = self.computed_rows <= _MOST_RECOMPUTED * max(len(self.hidden), self.block_rows)
        return is_cheap and not self.is_whole and self.copied_bytes <= _MOST_COPIED * float_bytes

    def note_whole(self, reason: str) -> None:
        if not self.is_whole:
            self.is_whole = True
            self.onlookers.report_whole(reason)


def logits_in_blocks(block_rows: int, hidden: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    """A matmul's rounding depends on its number of rows. So this always multiplies the same
    number, and a logit that is computed twice equals itself.
    """

    def block(part: Tensor) -> Tensor:
        padded = F.pad(part, (0, 0, 0, block_rows - len(part)))
        return F.linear(padded.contiguous(), weight, *bias)[: len(part)]

    if len(hidden) <= block_rows:
        return block(hidden)
    logits = hidden.new_empty(len(hidden), len(weight))
    for rows in slices(len(hidden), block_rows):
        logits[rows] = block(hidden[rows])
    return logits
