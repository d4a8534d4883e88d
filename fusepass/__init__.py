"""A torch.compile backend that makes numerical idioms finite, fast and explained."""

from fusepass import jit
from fusepass.compiler import backend
from fusepass.decompositions import decomposition_table
from fusepass.diagnostics.explain import explain
from fusepass.diagnostics.report import Report
from fusepass.diagnostics.verify import verify
from fusepass.export import aoti_package, rewrite
from fusepass.ops import logit, sieve, xlogy

__all__ = [
    "Report",
    "aoti_package",
    "backend",
    "decomposition_table",
    "explain",
    "jit",
    "logit",
    "rewrite",
    "sieve",
    "verify",
    "xlogy",
]
