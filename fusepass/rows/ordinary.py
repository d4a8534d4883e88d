"""What a row program computes where no element is special.

Much of a repaired formula tests for a NaN, an infinity or a probability that has underflowed. A
kernel can make one cheap test for them all, and take a shorter way to the same numbers.
"""

import math
from dataclasses import dataclass

import torch

from fusepass.rows import expressions as ex
from fusepass.rows.expressions import FALSE, TRUE, ZERO, Expr, Fn, call
from fusepass.rows.sums import is_exponential

_TINY = torch.finfo(torch.float32).tiny
_LEAST_SAVING = 12  # operations. For less, a second copy of the loop's body does not pay.


@dataclass(frozen=True)
class Shortcut:
    applies: Expr
    values: list[Expr]  # equal to the roots in each element to which it applies


def _tested(test: Expr) -> tuple[Expr, bool, Expr] | None:
    """The value that is tested, whether it is for underflow, and the ordinary outcome."""
    if not test.is_wide or test.fn not in (Fn.EQ, Fn.LT):
        return None
    a, b = test.args
    if is_exponential(a) and (b is ZERO if test.fn is Fn.EQ else b.number == _TINY):
        return a, True, FALSE
    if test.fn is Fn.EQ:
        return (a, False, TRUE) if a is b else None
    return (a.args[0], False, TRUE) if a.fn is Fn.ABS and b.number == math.inf else None


def _wide_steps(roots: list[Expr]) -> list[Expr]:
    return [x for x in ex.ordered(roots, lambda x: not x.is_wide) if x.is_wide]


def shortcut_for(roots: list[Expr]) -> Shortcut | None:
    tests = {x: found for x in _wide_steps(roots) if (found := _tested(x))}

    def ordinary(x: Expr) -> Expr | None:
        return tests[x][2] if x in tests else None if x.is_wide else x

    # Each tested value is itself taken the short way, which is right if the earlier ones pass.
    tested = dict.fromkeys((value, underflows) for value, underflows, _ in tests.values())
    values = ex.substituted([*roots, *(value for value, _ in tested)], ordinary)
    conditions, sizes = [], ZERO
    for (_, underflows), value in zip(tested, values[len(roots) :], strict=True):
        if underflows:
            conditions.append(call(Fn.LE, _TINY, value))
        else:
            sizes += call(Fn.ABS, value)
    shortcut = Shortcut(ex.every([*conditions, sizes < math.inf]), values[: len(roots)])
    saving = len(_wide_steps(roots)) - len(_wide_steps([shortcut.applies, *shortcut.values]))
    return shortcut if saving >= _LEAST_SAVING and shortcut.applies.is_wide else None
