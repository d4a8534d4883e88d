"""Edits to the text of Inductor's C++ loops. Text that does not fit exactly is left as it is."""

import re

from fusepass.codegen.loops import innermost_loops
from fusepass.codegen.prefetching import with_prefetches

_BOOL_POINTER = re.compile(r"\bbool\* (?:__restrict__ )?(\w+)")
_RUNNING_EXTREMUM = re.compile(r"(tmp_acc\d+_vec) = at::vec::(maximum|minimum)\(\1, (tmp\d+)\);")
_STATEMENT = re.compile(r"^\s*auto (tmp\d+) = (.*);$")
_SCALAR_LOAD = re.compile(r"(\w+_ptr\d+)\[[^\[\]]*\]")
_ALIAS = re.compile(r"\b(\w+_ptr\d+) = (\w+_ptr\d+)\b(?!\[)")
_LIBM_CALL = re.compile(r"std::(log|log2|log10|log1p|exp|expm1|tanh)\(tmp\d+\)$")
_OURS_IN_VECTORS = re.compile(r"\bstd::(log|log2|log10|log1p|exp|expm1)\(")
_LONGEST_EXPRESSION = 2000


def tune(source: str) -> str:
    source = source.replace("CascadeSumHelper<", "fusepass::BlockSum<")
    # A row buffer is written before it is read, so it need not be zeroed.
    source = re.sub(
        r"std::make_unique<(\w+) \[\]>\((.*)\);", r"std::unique_ptr<\1 []>(new \1[\2]);", source
    )
    source = _RUNNING_EXTREMUM.sub(r"\1 = fusepass::\2(\3, \1);", source)
    source = _hoist_row_scalars(with_prefetches(_vectorise_masks(source)))
    return _OURS_IN_VECTORS.sub(r"fusepass::scalar::\1(", source)


def _vectorise_masks(source: str) -> str:
    for pointer in set(_BOOL_POINTER.findall(source)):
        address = rf"({pointer}(?: \+ .*)?, static_cast<int64_t>\(.*\))\);"
        load = rf"at::vec::VecMask<float,(\d+)>::from\({address}"
        source = re.sub(load, r"fusepass::load_mask<float,\1>(\2);", source)
        source = re.sub(rf"\b(tmp\d+)\.store\({address}", r"fusepass::store_mask(\1, \2);", source)
    return source


def _belongs_to_openmp(lines: list[str], start: int) -> bool:
    """Nothing may stand between an OpenMP directive and the loops that it covers."""
    outer_loops = 0
    for line in map(str.strip, reversed(lines[:start])):
        if line.startswith("#pragma omp"):
            collapse = re.search(r"collapse\((\d+)\)", line)
            return outer_loops < (int(collapse[1]) if collapse else 1)
        if not line.startswith(("for(", "{", "#pragma")):
            break
        if line.startswith("for("):
            outer_loops += 1
    return False


def _hoist_row_scalars(source: str) -> str:
    """Load per-row scalars before the innermost loop, so that their arithmetic runs once a row.

    The C++ compiler cannot, since for all it knows the loop's stores overwrite them. Nor does it
    move calls to libm.
    """
    lines = source.split("\n")
    for loop in innermost_loops(lines):
        start, end, indent, body = loop.start, loop.end, loop.indent, loop.body
        if _belongs_to_openmp(lines, start):
            continue
        # A lambda holds masked loads, which may be out of range.
        if re.search(r"\bfor ?\(", body) or "[&]" in body or "at::vec::" not in body:
            continue
        hoisted: dict[str, str] = {}
        invariant: dict[str, str] = {}  # each scalar that the loop does not change, spelled out
        for i in range(start + 1, end):
            statement = _STATEMENT.match(lines[i])
            if not statement:
                continue
            name, value = statement.groups()
            invariant.pop(name, None)  # the code for the last, partial vector reuses the names
            words, load = re.findall(r"\w+", value), _SCALAR_LOAD.fullmatch(value)
            operands = [word for word in words if word.startswith("tmp")]
            varies = loop.variable in words or not invariant.keys() >= set(operands)
            if varies or "at::vec" in value:
                continue
            if "_ptr" in value and (
                not load or operands or not _is_only_read(load[1], body, source)
            ):
                continue
            spelled = _spelled_out(value, invariant)
            if load or _LIBM_CALL.match(value):
                spelled = hoisted.setdefault(spelled, f"row_scalar{start}_{len(hoisted)}")
                lines[i] = lines[i].replace(value, spelled)
            if len(spelled) < _LONGEST_EXPRESSION and "local_buffer" not in value:
                invariant[name] = f"({spelled})"
        at = start - 1 if lines[start - 1].lstrip().startswith("#pragma") else start
        loads = "".join(f"{indent}const auto {name} = {load};\n" for load, name in hoisted.items())
        lines[at] = loads + lines[at]
    return "\n".join(lines)


def _spelled_out(value: str, invariant: dict[str, str]) -> str:
    value = re.sub(r"decltype\((tmp\d+)\)", r"std::decay_t<decltype(\1)>", value)
    return re.sub(r"\btmp\w+", lambda operand: invariant[operand[0]], value)


def _is_only_read(pointer: str, body: str, source: str) -> bool:
    """Whether each mention in the loop of the pointer, or of any alias of it, is a plain load."""
    names = {pointer}
    aliases = [set(pair) for pair in _ALIAS.findall(source)]
    for _ in aliases:
        names = names.union(*(pair for pair in aliases if pair & names))
    name = f"(?:{'|'.join(names)})"
    loads = rf"(?m)^\s*auto tmp\d+ = (?:{name}\[|[\w:<>, ]+::loadu\({name}\b)"
    return len(re.findall(loads, body)) == len(re.findall(rf"\b{name}\b", body))
