"""The rules of row programs, and where they can apply. `fusepass.rows` does their work."""

import sys

from torch import Tensor
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph.calls import parse
from fusepass.graph.names import op_of, tensor_of
from fusepass.graph.table import Op
from fusepass.patterns import EXACT, REPAIR, Rule
from fusepass.rules.context import Context

PROGRAM = Rule(
    "rows.program",
    EXACT,
    "All that a loss does along the rows of its logits is one kernel forward and one backward, "
    "with no full-size temporary.",
    example="(x.softmax(1) * y.log_softmax(1)).sum()",
)
DISCARDED = Rule(
    "rows.discarded",
    REPAIR,
    "Rows that a mask or ignore_index discards are not read, so a NaN or inf in one reaches "
    "neither the loss nor a gradient.",
    example="F.cross_entropy(x, labels)",
)
HEAD = Rule(
    "rows.head",
    EXACT,
    "The output layer and its loss run in chunks of rows, so the logits never exist whole.",
    example="F.cross_entropy(F.linear(x, y), labels)",
)
DEFER = Rule(
    "rows.defer",
    EXACT,
    "Large logits that are returned are computed only when they are needed, and in chunks for "
    "whatever reduces them along the vocabulary.",
    example="F.linear(x[:, :8], y[:, :8])",
)
# Below this length, Inductor's own loops are as fast.
SHORTEST_ROW = 256


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda or (tensor.device.type == "cpu" and sys.platform != "win32")


def row_length(node: Node) -> fakes.Size | None:
    """That of a softmax, logsumexp or cross-entropy over rows that are long enough."""
    call = parse(node) if op_of(node) in _SOFTMAXES else None
    tensor = tensor_of(call.operands[0]) if call else None
    if call is None or tensor is None or call.op is Op.MAXIMUM:
        return None
    dims = (min(1, tensor.ndim - 1),) if call.op is Op.LOSS else call.params["dims"] or ()
    if len(dims) != 1 or any(fakes.known(size == 0) for size in tensor.shape):
        return None
    length = tensor.size(dims[0])
    return length if has_kernels(tensor) and fakes.size_hint(length) >= SHORTEST_ROW else None


_SOFTMAXES = (Op.SOFTMAX, Op.LOG_SOFTMAX, Op.LOGSUMEXP, Op.CROSS_ENTROPY, Op.AMAX)


def is_possible(context: Context) -> bool:
    """A kernel has no second derivative, and a saved program must not need one."""
    names = {getattr(node.target, "__name__", None) for node in context.graph.nodes}
    is_transformed = any(str(name).endswith(("_increment_nesting", "dual_level")) for name in names)
    is_plain = not is_transformed and names.isdisjoint({"grad", "backward"})
    return context.surroundings.runs_kernels and is_plain and context.allows(PROGRAM)
