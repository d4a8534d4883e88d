"""Every rule, in the order in which they are tried on a node: that of their definitions."""

from fusepass.patterns import Rule
from fusepass.rules import rows
from fusepass.rules.algebra import logexp, logit, sieve, softmax, xlogy
from fusepass.rules.mask import twins
from fusepass.rules.singular import edges, infinities, magnitudes, removable
from fusepass.rules.where import branches, padding

_PATTERNS = (magnitudes, logit, softmax, logexp, xlogy, removable, infinities, sieve)
_MODULES = (*_PATTERNS, branches, padding, edges, twins, rows)
_FOUND = (item for module in _MODULES for item in vars(module).values() if isinstance(item, Rule))
RULES = tuple({rule.name: rule for rule in _FOUND}.values())  # one module may import another's
FAMILIES = ("xlogy", "logit", "sieve", "softmax", "logexp", "where", "mask", "rows")
# Older names that `fusepass.exclude` still accepts, and the rule that does their work.
ALIASES = dict.fromkeys(["xlogy.row_sum", "xlogy.row_loss", "xlogy.jensen_shannon"], "rows.program")
