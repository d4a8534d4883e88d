"""Every rule, in the order in which they are tried on a node: that of their definitions."""

from fusepass.patterns import Rule
from fusepass.rules.algebra import logexp, logit, rows, sieve, softmax, xlogy
from fusepass.rules.mask import twins
from fusepass.rules.singular import edges
from fusepass.rules.where import branches

_MODULES = (logit, softmax, logexp, rows, xlogy, sieve, branches, edges, twins)
RULES = tuple(item for m in _MODULES for item in vars(m).values() if isinstance(item, Rule))
FAMILIES = ("xlogy", "logit", "sieve", "softmax", "logexp", "where", "mask")
# Names that `fusepass.exclude` still accepts.
WITHDRAWN = ("xlogy.jensen_shannon",)
