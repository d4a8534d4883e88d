"""Options, checked against the rules that exist."""

from dataclasses import replace
from typing import Any

from fusepass.options import Given, Options, parse_options
from fusepass.rules import ALIASES, FAMILIES, RULES


def split_options(options: Given) -> tuple[Options, dict[str, Any]]:
    ours, rest = parse_options(options)
    rules = [rule.name for rule in RULES]
    label = "fusepass.exclude" if "fusepass.exclude" in (options or ()) else "FUSEPASS_EXCLUDE"
    for name in ours.exclude:
        if name not in (*FAMILIES, *rules, *ALIASES):
            raise ValueError(
                f"{label} names {name!r}, which is no family or rule. "
                f"Families: {', '.join(FAMILIES)}. Rules: {', '.join(rules)}"
            )
    exclude = {*ours.exclude, *(ALIASES.get(name, name) for name in ours.exclude)}
    return replace(ours, exclude=tuple(sorted(exclude))), rest


def rewriting_options(caller: str, options: Given) -> Options:
    """For entries that do not compile, and so have no use for Inductor's options."""
    ours, rest = split_options(options)
    if rest:
        raise ValueError(
            f"{caller}: unknown option {next(iter(rest))!r}; "
            "accepted are fusepass.numerics and fusepass.exclude"
        )
    return ours
