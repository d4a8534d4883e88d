"""Infinite slopes that have no one right repair. They are reported and never rewritten."""

from fusepass.graph.editor import Refusal
from fusepass.graph.maths import acos, asin, sqrt
from fusepass.graph.names import name_of
from fusepass.graph.values import Value
from fusepass.patterns import REPAIR, Pattern, X, rule


def _is_unguarded(root: Value) -> bool:
    users = root.view.cursor.users
    return root.differentiable and not all(name_of(u) in ("where", "masked_fill") for u in users)


@rule("where.norm_at_zero", REPAIR, sqrt(X), Pattern("pow", (X, 0.5)))
def norm_at_zero(x: Value, root: Value) -> None:
    """Reports a length written as the square root of a sum of squares. Never rewrites."""
    if x.op in ("sum", "mean", "add") and x.bounds.low == 0 and _is_unguarded(root):
        raise Refusal(
            "the gradient of this square root is NaN where the whole vector is 0",
            "torch.linalg.vector_norm takes it to be 0 there; or add an epsilon under the root",
        )


@rule("where.acos_at_one", REPAIR, acos(X), asin(X))
def acos_at_one(x: Value, root: Value) -> None:
    """Reports acos or asin of a value clamped to [-1, 1]. Never rewrites."""
    reaches_edge = x.bounds.low == -1 or x.bounds.high == 1
    if x.op in ("clamp", "minimum", "maximum") and reaches_edge and _is_unguarded(root):
        raise Refusal(
            f"the slope of {root.op} is infinite at -1 and 1, and the clamp lets both through",
            "clamp to [-1 + 1e-6, 1 - 1e-6], or take the angle with torch.atan2",
        )


RULES = (norm_at_zero, acos_at_one)
