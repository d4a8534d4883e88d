"""The `fusepass` command. Modules that need torch are imported only where they are used."""

import os
import subprocess
import sys
import textwrap
from argparse import REMAINDER, SUPPRESS, ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from fusepass.command import launcher
from fusepass.command.launcher import UsageError
from fusepass.options import parse_options

if TYPE_CHECKING:
    from fusepass.patterns import Rule


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="fusepass", description="A torch.compile backend.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        help="run an unedited program with fusepass wherever it would use Inductor",
        usage="fusepass run [options] (SCRIPT | -m MODULE | COMMAND) [ARGS ...]",
        epilog="Other options come from variables such as FUSEPASS_NUMERICS and FUSEPASS_DUMP_DIR.",
    )
    run.add_argument(
        "--compile",
        action="append",
        default=[],
        metavar="MODULE:FUNCTION",
        help="also compile this function or method, e.g. losses:entropy or train:Net.training_step",
    )
    run.add_argument(
        "--watch",
        action="store_const",
        const="raise",
        help="stop at the first NaN or inf, and name its line; --watch=warn goes on instead",
    )
    for mode in ("raise", "warn"):
        flag = f"--watch={mode}"
        run.add_argument(flag, dest="watch", action="store_const", const=mode, help=SUPPRESS)
    run.add_argument(
        "--fail-on",
        choices=["risk", "nan"],
        help="exit with 1 if the watch finds a NaN, or with risk also if the report lists a risk",
    )
    run.add_argument(
        "--verbose", action="store_true", help="report on the insides of libraries too"
    )
    run.add_argument("--report", type=Path, metavar="FILE", help="also write the report as JSON")
    run.add_argument("-m", dest="module", nargs=REMAINDER, help="run a module")
    run.add_argument("script", nargs=REMAINDER, help="the command and its arguments")
    rules = commands.add_parser("rules", help="list the rules")
    rules.add_argument("--markdown", action="store_true", help="as a table")
    commands.add_parser("doctor", help="report on torch, the compilers and the active features")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command == "rules":
            print(rules_table() if arguments.markdown else rules_listing())
        elif arguments.command == "doctor":
            from fusepass.command import doctor

            print(doctor.report())
            _look_for_a_compiler()
        else:
            return _run(arguments)
    except UsageError as error:
        print(f"fusepass: {error}", file=sys.stderr)
        return error.status
    return 0


def _rules_by_family() -> list["Rule"]:
    from fusepass.rules import RULES

    return sorted(RULES, key=lambda rule: rule.family)


def rules_listing() -> str:
    lines = (f"{rule.name:30}{rule.effect:10}{rule.summary}" for rule in _rules_by_family())
    return "\n".join(textwrap.fill(line, 120, subsequent_indent=" " * 40) for line in lines)


def rules_table() -> str:
    rows = (
        f"| `{r.name}` | `{r.example}` | {r.effect} | {r.summary.replace('*', '&ast;')} |"
        for r in _rules_by_family()
    )
    return "\n".join(["| Rule | Pattern | Effect | What it does |", "|---|---|---|---|", *rows])


_NO_COMPILER = (
    "fusepass: found no working C++ compiler, so graphs are repaired and not compiled, and "
    "deferred logits will be slow; install g++ or clang++, or set CXX"
)


def _look_for_a_compiler() -> None:
    """Tries the compiler that Inductor would try first. Only if that fails is torch asked."""
    usual = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    with suppress(OSError):
        if subprocess.run([usual, "--version"], capture_output=True).returncode == 0:
            return
    from fusepass.command import doctor

    if not doctor.can_compile():
        print(_NO_COMPILER, file=sys.stderr)


def _run(arguments: Namespace) -> int:
    command = [*(arguments.module or []), *arguments.script]
    if command[:1] == ["--"]:
        del command[0]
    if command[:1] in (["raise"], ["warn"]) and arguments.watch:
        arguments.watch = command.pop(0)
    if not command:
        raise UsageError("run needs a command, a script, or -m and a module")
    for target in arguments.compile:
        module, _, function = target.rpartition(":")
        if not module or not function:
            raise UsageError(f"--compile takes MODULE:FUNCTION, got {target!r}")
    if arguments.report and not os.access(arguments.report.parent, os.W_OK):
        raise UsageError(f"--report: cannot write to {arguments.report.parent}")
    try:
        if parse_options(None)[0].exclude:  # only the rules themselves know their names
            from fusepass.engine.settings import split_options

            split_options(None)
    except ValueError as error:
        raise UsageError(str(error)) from error
    if arguments.module is None:
        command = launcher.resolved(command)
    elif PathFinder.find_spec(top := command[0].partition(".")[0], [""]) or find_spec(top or "-"):
        command = [sys.executable, "-m", *command]
    else:
        raise UsageError(f"no such module: {command[0]}")
    _look_for_a_compiler()
    watch = arguments.watch or ("warn" if arguments.fail_on else None)
    return launcher.launch(
        command, arguments.compile, watch, arguments.fail_on, arguments.verbose, arguments.report
    )
