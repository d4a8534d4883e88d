"""The ways in which stock Inductor is known to differ from eager. No other is an excuse."""

import re
from collections import Counter

# A name, the objections that it explains, and what the program must hold for that.
DIFFERENCES = [
    ("the sign of a zero", "has the wrong sign", ""),
    ("the strides of a returned view", "strides is", r"return .*(\[:|\.t\(\))"),
    ("a gradient of zeros in place of none", "exists, and not in eager", ""),
]
counts = Counter()


def excuses(objection, source):
    """For an objection that stock Inductor draws too."""
    for name, objections, needed in DIFFERENCES:
        if re.search(objections, objection) and re.search(needed, source):
            counts[name] += 1
            return True
    return False
