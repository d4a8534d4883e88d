"""Every rule, in the order in which they are tried on a node."""

from fusepass.rules import hazards, logexp, logit, mask, rows, sieve, softmax, where, xlogy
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
    *hazards.RULES,
    *mask.RULES,
)
FAMILIES = ("xlogy", "logit", "sieve", "softmax", "logexp", "where", "mask")

__all__ = ["FAMILIES", "RULES", "densify_masks", "guard_branches", "pair_sieves"]
