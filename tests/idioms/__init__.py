"""Spellings that each rule must rewrite, with the points where the naive form fails.

A reference is the right function, written safely. It is evaluated in float64, and defaults to the
spelling itself.
"""

from idioms import log_domain, logexp, logit, mask, rows, sieve, singular, softmax, where, xlogy  # noqa: F401
from idioms.catalogue import IDIOMS, noise
from idioms.mask import scattered
from idioms.xlogy import PQ, divergence, entropy, jensen_shannon, js_kl_div

__all__ = [
    "IDIOMS",
    "PQ",
    "divergence",
    "entropy",
    "jensen_shannon",
    "js_kl_div",
    "noise",
    "scattered",
]
