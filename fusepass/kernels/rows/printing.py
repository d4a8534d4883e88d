"""Prints expressions as statements, each once."""

from collections.abc import Callable, Iterable

from fusepass.rows.expressions import REDUCTIONS, Expr, Fn, ordered

LARGEST = 3.4028234663852886e38  # the largest finite float32


def filled(template: str, x: Expr, operands: list[str]) -> str:
    """One of the spellings in `Fn`, filled in for this expression."""
    label = x.args[0].slot if x.fn in (Fn.AT, Fn.IS_LABEL) else None
    return template.format(*operands, slot=x.slot, label=label)


class Scope:
    """A block of generated code. `scope[x]` prints what x still needs, and gives its variable.

    `spell` gives the text of one operation on named operands. `statement` assigns that to a name.
    """

    def __init__(self, spell: Callable[[Expr, list[str]], str], statement: str) -> None:
        self.spell, self.statement = spell, statement
        self.lines: list[str] = []
        self.names: dict[Expr, str] = {}
        self.indent = "    "

    def inner(self) -> "Scope":
        scope = Scope(self.spell, self.statement)
        scope.lines, scope.names, scope.indent = self.lines, dict(self.names), self.indent + "    "
        return scope

    def write(self, *lines: str) -> None:
        self.lines += (self.indent + line for line in lines)

    def __getitem__(self, root: Expr) -> str:
        for x in ordered([root], self.names.__contains__):
            if x not in self.names:
                assert x.fn not in REDUCTIONS, "a pass was read before it was scheduled"
                name = self.names[x] = f"v{len(self.lines)}"
                self.write(
                    self.statement.format(name, self.spell(x, [self.names[a] for a in x.args]))
                )
        return self.names[root]

    def hoist(self, roots: Iterable[Expr], stage: float) -> None:
        """Compute here, before a loop, the per-row values that are known before that stage."""
        for x in ordered(roots, lambda x: x in self.names or x.fn in REDUCTIONS):
            if not x.is_wide and x.stage < stage:
                self[x]
