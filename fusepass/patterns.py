"""The pattern notation, the matcher and Rule."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any

from fusepass.graph.maths import Expression
from fusepass.graph.refusals import epsilon_in_the_way
from fusepass.graph.table import COMMUTATIVE, Op
from fusepass.graph.values import Value

# How a rewrite is reported.
EXACT, ACCURACY, REPAIR = "exact", "accuracy", "repair"
LARGEST_EPSILON = 1e-3
CONVENTION = (
    "That 0 is a convention: where the whole function is smooth at this point, as cos(sqrt(x)) is "
    "at 0, it is not the true slope."
)


@dataclass(eq=False)
class Pattern(Expression):
    """An operation on sub-patterns and numbers. With op None it matches any value, and with args
    None any operands. A name binds the value; a name used twice must bind the same value.
    """

    op: Op | None = None
    args: tuple["Pattern | float", ...] | None = None
    name: str | None = None

    def apply(self, op: Op | str, *args: Any, **kwargs: Any) -> "Pattern":
        return Pattern(op if isinstance(op, Op) else Op[op.upper()], args)

    def called(self, name: str) -> "Pattern":
        return Pattern(self.op, self.args, name)


A, B, X, Y = (Pattern(name=name) for name in "abxy")


@dataclass(frozen=True)
class Match:
    bound: dict[str, Value] = field(default_factory=dict)
    epsilon: float | None = None  # set when the pattern fits only by ignoring this constant


def matches(pattern: "Pattern | float", value: Value, match: Match) -> Iterator[Match]:
    value = value.core
    if not isinstance(pattern, Pattern):
        if value.number == pattern:
            yield match
        return
    if pattern.name in match.bound:
        if match.bound[pattern.name] is value:
            yield match
    elif pattern.op in (None, value.op):
        bound = match.bound | {pattern.name: value} if pattern.name else match.bound
        yield from _operands(pattern, value, Match(bound, match.epsilon))
    is_specific = pattern.op is not None or pattern.name in match.bound
    if is_specific and match.epsilon is None and (padded := without_epsilon(value)):
        yield from matches(pattern, padded[0], Match(match.bound, padded[1]))


def _operands(pattern: Pattern, value: Value, match: Match) -> Iterator[Match]:
    if pattern.args is None:
        yield match
    elif len(pattern.args) == len(value.args):
        for args in (value.args, value.args[::-1])[: 2 if value.op in COMMUTATIVE else 1]:
            partial = [match]
            for inner, arg in zip(pattern.args, args, strict=True):
                partial = [m for earlier in partial for m in matches(inner, arg, earlier)]
            yield from partial


def without_epsilon(value: Value) -> tuple[Value, float] | None:
    """(v, eps) if the value is v + eps."""
    value = value.core
    if value.op is Op.ADD:
        for rest, small in (value.args, value.args[::-1]):
            if small.number and 0 < small.number <= LARGEST_EPSILON:
                return rest, small.number
    return None


class Changes(IntEnum):
    """What a rule may change. It decides where the rule is refused, and whether strict skips it."""

    SPEED = 0
    DIGITS = 1  # finite results come closer to the truth
    GRADIENTS = 2  # gradients that were not finite become finite
    VALUES = 3  # values do, too


@dataclass(frozen=True)
class Rule:
    """A named rewrite. `replace` gets the bound values by name, and `root` if it asks for it.

    It returns the new value, returns None to pass silently, or raises Refusal to report a miss.
    Rules with no patterns are applied by a pass over the whole graph.
    """

    name: str
    effect: str
    summary: str
    patterns: Sequence[Pattern] = ()
    replace: Callable[..., Value | None] | None = None
    hint: str = ""  # what to write instead, shown when an epsilon is in the way
    changes_values: bool = True  # False if a repair is of gradients alone
    is_late: bool = False  # it would hide a larger idiom from the other rules, so it waits for them
    example: str = ""  # one spelling of what it matches, for the table of rules

    @property
    def family(self) -> str:
        return self.name.partition(".")[0]

    @property
    def changes(self) -> Changes:
        repairs = Changes.VALUES if self.changes_values else Changes.GRADIENTS
        return {EXACT: Changes.SPEED, ACCURACY: Changes.DIGITS, REPAIR: repairs}[self.effect]

    @property
    def is_strict(self) -> bool:
        """Whether every NaN and inf stays where eager has it."""
        return self.changes <= Changes.DIGITS

    @cached_property
    def _parameters(self) -> set[str]:
        return set(inspect.signature(self.replace).parameters) if self.replace else set()

    def apply(self, root: Value) -> Value | None:
        near: Match | None = None
        for pattern in self.patterns:
            for match in matches(pattern, root, Match()) if pattern.op == root.op else ():
                if match.epsilon is not None:
                    near = match
                    continue
                offered = match.bound | {"root": root}
                arguments = {k: v for k, v in offered.items() if k in self._parameters}
                if self.replace and (result := self.replace(**arguments)) is not None:
                    return result
        if near and near.epsilon and self.hint:
            raise epsilon_in_the_way(near.epsilon, self.hint)
        return None


def rule(
    name: str, effect: str, *roots: Pattern | Op, caveat: str = "", **settings: Any
) -> Callable[[Callable[..., Value | None]], Rule]:
    """Declare a rule. The first paragraph of the docstring is what reports say of it, and
    then the caveat. A bare operation matches any operands, for a rule that takes them apart itself.
    """
    patterns = tuple(Pattern(root) if isinstance(root, Op) else root for root in roots)

    def declare(replace: Callable[..., Value | None]) -> Rule:
        summary = " ".join((inspect.getdoc(replace) or "").partition("\n\n")[0].split())
        return Rule(name, effect, f"{summary} {caveat}".strip(), patterns, replace, **settings)

    return declare
