"""Every rule, in the order in which they are tried on a node."""

from fusepass.rules import edges, logexp, logit, mask, rows, sieve, softmax, where, xlogy
from fusepass.rules.edges import flatten_edges
from fusepass.rules.mask import densify_masks
from fusepass.rules.sieve import pair_sieves
from fusepass.rules.where import guard_branches

RULES = (
    *logit.RULES,
    *softmax.RULES,
    *logexp.RULES,
    *rows.RULES,
    *xlogy.RULES,
    *sieve.RULES,
    *where.RULES,
    *edges.RULES,
    *mask.RULES,
)
FAMILIES = ("xlogy", "logit", "sieve", "softmax", "logexp", "where", "mask")
# Names that `fusepass.exclude` still accepts.
WITHDRAWN = ("xlogy.jensen_shannon",)

__all__ = [
    "FAMILIES",
    "RULES",
    "WITHDRAWN",
    "densify_masks",
    "flatten_edges",
    "guard_branches",
    "pair_sieves",
]
