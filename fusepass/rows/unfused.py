"""Reports a large loss whose rows are too short for a row program to have been tried."""

from fusepass._torch import fakes
from fusepass.graph.calls import parse
from fusepass.graph.names import tensor_of
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import Op
from fusepass.rules.context import Context
from fusepass.rules.rows import PROGRAM, SHORTEST_ROW, has_kernels, row_length

_LARGE = 1 << 20  # elements


def report_unfused_losses(context: Context) -> None:
    for node in context.graph.nodes:
        call = parse(node)
        if call is None or not node.users or row_length(node) is not None:
            continue
        if call.op is not Op.LOG_SOFTMAX and call.params.get("loss") is not Op.CROSS_ENTROPY:
            continue
        logits = tensor_of(call.operands[0])
        if logits is None or fakes.size_hint(logits.numel()) < _LARGE:
            continue
        dims = call.params.get("dims") or (min(1, logits.ndim - 1),)
        count, dim = fakes.size_hint(logits.size(dims[0])), dims[0] % logits.ndim
        if not has_kernels(logits):
            why = "there is no row kernel for this device"
        elif len(dims) > 1:
            why = "its softmax runs along several dims"
        else:
            why = f"its {count} classes, along dim {dim}, are fewer than {SHORTEST_ROW}"
            why += "" if fakes.known(logits.stride(dim) == 1) else " and lie apart in memory"
        size = fakes.size_hint(logits.numel()) * logits.itemsize / 2**20
        reason = f"this loss over {size:.0f} MB of logits is left to Inductor, because {why}"
        context.missed(PROGRAM, node, Refusal(reason))
