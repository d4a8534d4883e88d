"""How a rule declines to rewrite."""


class Refusal(Exception):
    """The code is left alone, for a reason that the report shows."""

    def __init__(self, reason: str, hint: str = "") -> None:
        super().__init__(reason)
        self.reason, self.hint = reason, hint


class LimitReached(Refusal):
    """The code is larger than a rule will search. Unlike other refusals, it is always reported."""


def epsilon_in_the_way(epsilon: float, hint: str) -> Refusal:
    return Refusal(f"the {epsilon:g} makes this a different function, so it stays as written", hint)


def mutated_operand() -> Refusal:
    return Refusal(
        "an operand is overwritten in place before the idiom ends",
        "use the out-of-place form of that operation, or move it after this line",
    )
