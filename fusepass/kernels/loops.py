"""Edits to the text of Inductor's C++ loops. Text that does not fit exactly is left as it is."""

import re

from fusepass.kernels.prefetching import with_prefetches

_BOOL_POINTER = re.compile(r"\bbool\* (?:__restrict__ )?(\w+)")
_LOOP = re.compile(r"^(\s*)for\(int64_t (x\d+)=")
_RUNNING_EXTREMUM = re.compile(r"(tmp_acc\d+_vec) = at::vec::(maximum|minimum)\(\1, (tmp\d+)\);")
_SCALAR_LOAD = re.compile(r"^\s*auto tmp\d+ = ((\w+_ptr\d+)\[([^\[\]]*)\]);$")


def tune(source: str) -> str:
    source = source.replace("CascadeSumHelper<", "fusepass::BlockSum<")
    source = _RUNNING_EXTREMUM.sub(r"\1 = fusepass::\2(\3, \1);", source)
    return _hoist_row_scalars(with_prefetches(_vectorise_masks(source)))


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
        outer_loops += line.startswith("for(")
    return False


def _hoist_row_scalars(source: str) -> str:
    """Load per-row scalars before the innermost loop, so that their arithmetic runs once a row.

    The C++ compiler cannot, since for all it knows the loop's stores overwrite them.
    """
    lines = source.split("\n")
    for start, line in enumerate(lines):
        loop = _LOOP.match(line)
        if not loop or _belongs_to_openmp(lines, start):
            continue
        indent, variable = loop.groups()
        end = next((i for i in range(start, len(lines)) if lines[i] == indent + "}"), start)
        body = "\n".join(lines[start + 1 : end])
        # A lambda holds masked loads, which may be out of range.
        if re.search(r"\bfor ?\(", body) or "[&]" in body or "at::vec::" not in body:
            continue
        hoisted: dict[str, str] = {}
        for i in range(start + 1, end):
            load = _SCALAR_LOAD.match(lines[i])
            if not load or variable in re.findall(r"\w+", load[3]) or "tmp" in load[3]:
                continue
            if not re.search(rf"store\w*\(.*\b{load[2]}\b|\b{load[2]}\[.*\] [+]?= ", body):
                name = hoisted.setdefault(load[1], f"row_scalar{start}_{len(hoisted)}")
                lines[i] = lines[i].replace(load[1], name)
        at = start - lines[start - 1].lstrip().startswith("#pragma")
        loads = "".join(f"{indent}const auto {name} = {load};\n" for load, name in hoisted.items())
        lines[at] = loads + lines[at]
    return "\n".join(lines)
