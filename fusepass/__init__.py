"""A torch.compile backend that makes numerical idioms finite, fast and explained."""

from fusepass import jit
from fusepass.command.installing import install
from fusepass.compiler import backend
from fusepass.decompositions import decomposition_table
from fusepass.deferred.models import defer
from fusepass.diagnostics.dumps import dumper_for as _dumper_for
from fusepass.diagnostics.explain import explain
from fusepass.diagnostics.locate import locate
from fusepass.diagnostics.verify import verify
from fusepass.frontends.export import aoti_package, rewrite
from fusepass.kernels.rows.operators import register as _register_row_kernels
from fusepass.listeners import subscriptions as _subscriptions
from fusepass.nonfinite.watch import NonFiniteError
from fusepass.ops import logit, sieve, xlogy
from fusepass.reporting.findings import Origin
from fusepass.reporting.report import Report
from fusepass.watching.entry_points import watch

_register_row_kernels()
_subscriptions.append(_dumper_for)

__all__ = ["Report", "aoti_package", "backend", "decomposition_table", "explain", "jit", "logit"]
__all__ += ["rewrite", "sieve", "verify", "xlogy", "locate", "Origin", "NonFiniteError", "install"]
__all__ += ["defer", "watch"]
