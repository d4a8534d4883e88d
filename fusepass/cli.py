"""The `fusepass` command."""

import argparse
import os
import sys
import textwrap
from collections.abc import Sequence

import torch

from fusepass._torch import dynamo
from fusepass.command import doctor
from fusepass.command.launcher import REDIRECT, Program, UsageError
from fusepass.compiler import subscriptions
from fusepass.diagnostics import recording
from fusepass.engine.settings import split_options
from fusepass.reporting import text
from fusepass.rules import RULES

_BY_FAMILY = sorted(RULES, key=lambda rule: rule.family)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fusepass", description="A torch.compile backend.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        help="run an unedited program with fusepass as the backend of torch.compile",
        usage="fusepass run [--compile MODULE:FUNCTION] (SCRIPT | -m MODULE) [ARGS ...]",
        epilog="Options come from FUSEPASS_NUMERICS, FUSEPASS_EXCLUDE and FUSEPASS_DUMP_DIR.",
    )
    run.add_argument(
        "--compile",
        action="append",
        default=[],
        metavar="MODULE:FUNCTION",
        help="also compile this function or method, e.g. losses:entropy or train:Net.forward",
    )
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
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
            print("\n".join(f"{name:22}{value}" for name, value in doctor.describe().items()))
            print("\nWhat each feature wraps in torch, when fusepass is first used:")
            for patch in doctor.PATCHES:
                hooks = ", ".join(path.partition(":")[2] for path in patch.wrappers)
                print(textwrap.fill(f"{patch.feature:22}{hooks}", 100, subsequent_indent=" " * 22))
            _require_compiler()
        else:
            return _run(arguments)
    except UsageError as error:
        print(f"fusepass: {error}", file=sys.stderr)
        return 2
    return 0


def rules_listing() -> str:
    lines = (f"{rule.name:30}{rule.effect:10}{rule.summary}" for rule in _BY_FAMILY)
    return "\n".join(textwrap.fill(line, 120, subsequent_indent=" " * 40) for line in lines)


def rules_table() -> str:
    rows = (f"| `{r.name}` | {r.effect} | {r.summary.replace('*', '&ast;')} |" for r in _BY_FAMILY)
    return "\n".join(["| Rule | Effect | What it does |", "|---|---|---|", *rows])


def _require_compiler() -> None:
    if doctor.cpp_compiler() is None and not torch.cuda.is_available():
        raise UsageError("found no working C++ compiler; install g++ or clang++, or set CXX")


def _run(arguments: argparse.Namespace) -> int:
    is_module = arguments.module is not None
    command = [*(arguments.module or []), *arguments.script]
    if not command:
        raise UsageError("run needs a script, or -m and a module")
    if not is_module and not os.path.exists(command[0]):
        raise UsageError(f"no such script: {command[0]}")
    try:
        split_options(None)
    except ValueError as error:
        raise UsageError(str(error)) from error
    _require_compiler()
    sys.argv = command
    sys.path[:1] = [os.getcwd() if is_module else os.path.dirname(os.path.realpath(command[0]))]
    recorder = recording.Recorder(wants_code=False)
    subscriptions.append(lambda options: None if dynamo.is_side_compile() else recorder)
    REDIRECT.install()
    program = Program(command[0], is_module)
    for target in arguments.compile:
        program.compile(target)
    try:
        return program.run()
    finally:
        _summarise(recorder)


def _summarise(recorder: recording.Recorder) -> None:
    sys.stdout.flush()
    report = recorder.report()
    if report.graphs:
        print(f"\nfusepass report\n\n{text.render(report, by_hand=False)}", file=sys.stderr)
    else:
        print(
            "fusepass: warning: nothing was compiled. If the program never calls torch.compile, "
            "name a function with --compile MODULE:FUNCTION",
            file=sys.stderr,
        )
