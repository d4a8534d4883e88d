"""Reads a matrix product as a linear layer: hidden states, a weight, and perhaps a bias."""

from dataclasses import dataclass
from itertools import permutations

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph.dims import labels_of, operands_of
from fusepass.graph.names import by_position, example_of, op_of
from fusepass.graph.table import Op
from fusepass.options import Options
from fusepass.rows.precision import FLOATS

_LAYERS = (Op.LINEAR, Op.MATMUL, Op.ADDMM, Op.EINSUM)
_DEFAULT_MB = {"cpu": 32, "cuda": 512}


@dataclass(frozen=True)
class Layer:
    hidden: Node
    weight: Node
    bias: Node | None = None
    is_transposed: bool = False  # the weight is hidden x vocabulary


def chunk_bytes(options: Options, device: torch.device) -> int:
    return int((options.chunk_mb or _DEFAULT_MB.get(device.type, 0)) * 2**20)


def layer_of(node: Node) -> Layer | None:
    """Any product whose last dim is a weight's, and whose others are those of the hidden states."""
    op, (args, kwargs) = op_of(node), by_position(node)
    if op not in _LAYERS or kwargs or example_of(node).dtype not in FLOATS:
        return None
    operands, logits = operands_of(node), example_of(node)
    bias = args[0] if op is Op.ADDMM else args[2] if op is Op.LINEAR and len(args) > 2 else None
    if bias is not None and not fakes.same_sizes(example_of(bias).shape, logits.shape[-1:]):
        return None
    factors = range(1 if op is Op.ADDMM else 0, len(operands))
    for i, j in permutations(factors) if len(factors) == 2 else ():
        hidden, weight = labels_of(node, i) or (), labels_of(node, j) or ()
        lines_up = len(hidden) >= 2 and hidden[:-1] == tuple(range(-logits.ndim, -1))
        if lines_up and hidden[-1] >= 0 and sorted(weight) == [-1, hidden[-1]]:
            width = example_of(operands[j]).size(weight.index(hidden[-1]))
            if fakes.known(example_of(operands[i]).size(-1) == width) and not fakes.known(
                width == 0
            ):
                return Layer(operands[i], operands[j], bias, is_transposed=weight[1] == -1)
    return None
