"""Every rule, in the order in which they are tried on a node: that of their definitions.

The rule `family.name` is defined in `rules/family.py`, or in the folder `rules/family/`.
"""

from fusepass.patterns import Rule
from fusepass.rules import logit, rows, sieve, softmax, xlogy
from fusepass.rules.logexp import elementary, log_domain, removable, small_arguments, special
from fusepass.rules.mask import dense
from fusepass.rules.where import branches, edges, mask_product, padded_rows

_LOGS = (special, logit, softmax, elementary, log_domain, small_arguments)
_PATTERNS = (*_LOGS, xlogy, removable, mask_product, sieve)
_MODULES = (*_PATTERNS, branches, padded_rows, edges, dense, rows)
_FOUND = (item for module in _MODULES for item in vars(module).values() if isinstance(item, Rule))
RULES = tuple({rule.name: rule for rule in _FOUND}.values())  # one module may import another's
FAMILIES = ("xlogy", "logit", "sieve", "softmax", "logexp", "where", "mask", "rows")
# Older names that `fusepass.exclude` still accepts, and the rule that does their work.
ALIASES = dict.fromkeys(["xlogy.row_sum", "xlogy.row_loss", "xlogy.jensen_shannon"], "rows.program")
