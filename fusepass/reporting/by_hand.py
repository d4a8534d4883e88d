"""A repair as an edit of the user's own statement, for them to paste.

It works on their source, so its names are theirs. Each pattern is an identity wherever the old code
is finite. If none fits the statement, no fix is shown.
"""

import ast
import copy
import linecache
import re
from collections.abc import Collection, Iterator
from itertools import count
from typing import Any

_LOG_OF = "torch.log(torch.where((P == 0) & (Q == 0), 1, Q))"
_FLAT = "torch.where(X == 0, X.detach(), X)"
_FLAT_AT_ONE = "torch.where(X.abs() == 1, X.detach(), X)"
_EDGES = {
    "sqrt(X)": f"{_FLAT}.sqrt()",
    "X ** 0.5": f"{_FLAT} ** 0.5",
    "pow(X, 0.5)": f"{_FLAT}.pow(0.5)",
    **{f"{f}(X)": f"{_FLAT_AT_ONE}.{f}()" for f in ("acos", "asin", "arccos", "arcsin")},
}
_GUARDS = {
    f"where(C, {old}, B)": f"torch.where(C, {new}, B)"
    for f in ("sqrt", "rsqrt", "log", "log2", "log10", "exp")
    for old, new in [
        (f"{f}(X)", f"torch.where(C, X, 1).{f}()"),
        (f"A * {f}(X)", f"A * torch.where(C, X, 1).{f}()"),
    ]
}
_GUARDS["where(C, A / X, B)"] = "torch.where(C, A / torch.where(C, X, 1), B)"
# For each rule, patterns and what replaces them. A call may be a function's or a method's, a
# capital is any expression, and REST the other arguments.
_FIXES: dict[str, dict[str, str]] = {
    "xlogy.bare": {
        "P * log(P / Q)": "P * torch.log((P + (P == 0)) / (Q + (P == 0)))",
        "P * log(Q)": f"P * {_LOG_OF}",
    },
    "xlogy.guarded": {
        "P * where(P == 0, 0, log(Q))": "P * torch.log(torch.where(P == 0, 1, Q))",
        **_GUARDS,
    },
    "xlogy.log_space": {
        "P * log_softmax(Z, REST)": "P * torch.where(P == 0, 0, Z.log_softmax(REST))",
    },
    "where.branch": _GUARDS,
    **dict.fromkeys(["where.edge", "where.norm_at_zero", "where.acos_at_one"], _EDGES),
    "softmax.unshifted": {
        "exp(Z) / sum(exp(Z), D, keepdim=True)": "Z.softmax(D)",
        "exp(Z) / sum(exp(Z), dim=D, keepdim=True)": "Z.softmax(D)",
    },
    "softmax.logsumexp": {"log(sum(exp(Z), REST))": "Z.logsumexp(REST)"},
    "softmax.log_of_softmax": {"log(softmax(Z, REST))": "Z.log_softmax(REST)"},
    "logexp.log_sigmoid": {"log(sigmoid(X))": "F.logsigmoid(X)"},
    "logexp.log_one_minus_sigmoid": dict.fromkeys(
        ["log(1 - sigmoid(X))", "log1p(-sigmoid(X))"], "F.logsigmoid(-X)"
    ),
    "logexp.softplus": dict.fromkeys(["log(1 + exp(X))", "log1p(exp(X))"], "F.softplus(X)"),
    "logexp.sigmoid": {"exp(X) / (1 + exp(X))": "X.sigmoid()"},
    "logexp.logistic": {"1 / (1 + exp(-X))": "X.sigmoid()"},
    "logexp.log_of_exponentials": {"log(exp(A) + exp(B))": "torch.logaddexp(A, B)"},
    "logexp.log1p": {"log(1 + X)": "X.log1p()"},
    "logexp.expm1": {"exp(X) - 1": "X.expm1()"},
}
# These assume that a name is a tensor, or a floating one. That is known only if the rule, which
# has applied on the line, can have applied to nothing else.
_ASSUMING = ("P * where", "exp(Z)", "exp(A)", "log(1 + exp", "log1p(exp")
# In these, X may well be a Python number, and the rule may have applied to some other spelling.
_NEED_A_SURE_TENSOR = ("X ** 0.5", "where(C, A / X, B)")
_GIVE_NUMBERS = {*"size numel dim item count len".split()}
_HARMLESS = {*"exp log sigmoid softmax log_softmax sum mean".split()}
_DIMS = ("dim", "keepdim")
_TORCH = ("torch", "F", "torch.nn.functional", "nn.functional")
_OTHER_MODULES = ("math", "np", "numpy")
_STATEMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr)
_LONGEST = 200  # characters
Bound = dict[str, Any]


def fix_for(file: str, line: int, rules: Collection[str]) -> str:
    """The statement on that line with the repairs of these rules, or "" if we know of none."""
    text = "".join(linecache.getlines(file))
    try:
        module = ast.parse(text)
    except (SyntaxError, ValueError):
        return ""
    for body, position in _statements_on(module, line):
        editor = _Editor(rules, body[:position], module)
        editor.keep_what_is_sure(body[position])
        statement = editor.visit(copy.deepcopy(body[position]))
        fixed = ast.unparse(ast.fix_missing_locations(statement))
        can_run = ("torch." not in fixed or _is_imported("torch", module)) and _compiles(fixed)
        return fixed if editor.has_edited and can_run and len(fixed) <= _LONGEST else ""
    return ""


def _statements_on(module: ast.Module, line: int) -> Iterator[tuple[list[ast.stmt], int]]:
    for node in ast.walk(module):
        for body in (getattr(node, name, None) for name in ("body", "orelse", "finalbody")):
            for position, each in enumerate(body if isinstance(body, list) else ()):
                if isinstance(each, _STATEMENTS) and each.lineno <= line <= (each.end_lineno or 0):
                    yield body, position  # type: ignore[misc]


def _compiles(statement: str) -> bool:
    """A name cannot be given in the iterable of a comprehension."""
    try:
        compile(f"async def function():\n    {statement}", "<fix>", "exec")
    except SyntaxError:
        return False
    return True


def _is_imported(name: str, module: ast.Module) -> bool:
    """And is never given another meaning."""
    nodes = list(ast.walk(module))
    aliases = (
        x for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) for x in node.names
    )
    bound = {each.asname or each.name.partition(".")[0] for each in aliases}
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return name in bound - stored - {n.arg for n in nodes if isinstance(n, ast.arg)}


def _gives_a_tensor(value: ast.AST, earlier: list[ast.stmt]) -> bool:
    """Whether it is arithmetic on the result of one of torch's functions or methods."""
    if isinstance(value, ast.BinOp):
        return _gives_a_tensor(value.left, earlier) or _gives_a_tensor(value.right, earlier)
    if isinstance(value, ast.Name):
        last = next((s for s in reversed(earlier) if value.id in _names_in(s)), None)
        is_set = isinstance(last, ast.Assign) and ast.unparse(last.targets[0]) == value.id
        return is_set and _gives_a_tensor(last.value, earlier[: earlier.index(last)])  # type: ignore[union-attr,arg-type]
    call = _call_in(value) if isinstance(getattr(value, "func", None), ast.Attribute) else None
    return call is not None and call[0] not in _GIVE_NUMBERS


def _names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _definitions(earlier: list[ast.stmt]) -> dict[str, ast.expr]:
    """The variables that still equal the expression that they were given. Any statement but an
    assignment of harmless calls may change any tensor, through an alias.
    """
    found: dict[str, ast.expr] = {}
    for statement in earlier:
        target: Any = statement.targets[0] if isinstance(statement, ast.Assign) else None
        value: Any = getattr(statement, "value", None)
        is_plain = isinstance(target, ast.Name) and _is_repeatable(value)
        found = {n: x for n, x in found.items() if is_plain and target.id not in {n, *_names_in(x)}}
        if is_plain and target.id not in _names_in(value):
            found[target.id] = value
    return found


def _is_repeatable(value: ast.expr) -> bool:
    """Any other call may be a model's, or be random, or work in place."""
    calls = (_call_in(node) for node in ast.walk(value) if isinstance(node, ast.Call))
    return all(
        call and call[0] in _HARMLESS and (not call[1][1:] or _only_gives_dims(call[1][1:], []))
        for call in calls
    )


def _only_gives_dims(args: list[ast.expr], keywords: list[ast.keyword]) -> bool:
    """In `head.softmax(z)`, what looks like a dim is a module's input."""
    are_literals = all(re.fullmatch(r"[-\d, ()]+|True|False", ast.unparse(x)) for x in args)
    return bool(args or keywords) and are_literals and all(k.arg in _DIMS for k in keywords)


def _call_in(node: ast.AST) -> tuple[str, list[ast.expr], list[ast.keyword]] | None:
    """A call's name and arguments, with a method's tensor first."""
    if not isinstance(node, ast.Call) or not isinstance(node.func, (ast.Name, ast.Attribute)):
        return None
    if isinstance(node.func, ast.Name):
        return node.func.id, node.args, node.keywords
    owner, name = ast.unparse(node.func.value), node.func.attr
    if owner in _OTHER_MODULES or owner == "self" or (name == "where" and owner not in _TORCH):
        return None
    return name, [*([] if owner in _TORCH else [node.func.value]), *node.args], node.keywords


class _Editor(ast.NodeTransformer):
    def __init__(self, rules: Collection[str], earlier: list[ast.stmt], module: ast.Module) -> None:
        self.tables = [table for rule, table in _FIXES.items() if rule in rules]
        imports = (
            n for n in ast.walk(module) if isinstance(n, ast.ImportFrom) and n.module in _TORCH
        )
        self.imported_from_torch = {x.name for each in imports for x in each.names if not x.asname}
        self.fixes: list[tuple[str, str]] = []
        self.earlier, self.definitions, self.has_edited = earlier, _definitions(earlier), False
        self.functional = "F" if _is_imported("F", module) else "torch.nn.functional"
        words = ("value", *(f"value{number}" for number, _ in zip(count(2), range(99))))
        self.unused_names = (word for word in words if word not in _names_in(module))

    def keep_what_is_sure(self, statement: ast.stmt) -> None:
        # A comprehension or a lambda may give one of a definition's names another meaning.
        inside = list(ast.walk(getattr(statement, "value", None) or statement))
        own = {n.arg for n in inside if isinstance(n, ast.arg)}
        own |= {n.id for n in inside if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        known = self.definitions.items()
        self.definitions = {name: x for name, x in known if own.isdisjoint({name, *_names_in(x)})}
        parts = [node for node in ast.walk(statement) if not isinstance(node, ast.Name)]
        for table in self.tables:
            found = [n for n in parts if any(self._matches(_parsed(p), n, {}) for p in table)]
            for pattern, replacement in table.items():
                assumes = any(words in pattern for words in _ASSUMING)
                self.fixes += [] if assumes and len(found) > 1 else [(pattern, replacement)]

    def visit(self, node: ast.AST) -> Any:
        node = self.generic_visit(node)
        for pattern, replacement in self.fixes:
            bound: Bound = {}
            if not isinstance(node, ast.Name) and self._matches(_parsed(pattern), node, bound):
                if pattern in _NEED_A_SURE_TENSOR and not _gives_a_tensor(bound["X"], self.earlier):
                    continue
                self.has_edited = True
                return self._filled(
                    _parsed(replacement.replace("F.", f"{self.functional}.")), bound
                )
        return node

    def _matches(self, pattern: ast.expr, node: Any, bound: Bound) -> bool:
        if isinstance(pattern, ast.Name):
            first: Any = bound.setdefault(pattern.id, node)
            is_a_tensor = pattern.id in "BD" or bool(_names_in(node))
            return is_a_tensor and ast.dump(first) == ast.dump(node)
        node = self.definitions.get(node.id, node) if isinstance(node, ast.Name) else node
        if isinstance(pattern, ast.Call):
            return self._matches_call(pattern, node, bound)
        if isinstance(pattern, ast.Constant) or type(pattern) is not type(node):
            return isinstance(node, ast.Constant) and node.value == getattr(pattern, "value", ())
        # What remains are operators. Their children are in the same order in both.
        wanted, parts = (list(ast.iter_child_nodes(each)) for each in (pattern, node))
        commutes = isinstance(getattr(pattern, "op", None), (ast.Add, ast.Mult))
        for order in [parts, parts[::-1]][: 1 + commutes]:
            trial = dict(bound)
            if len(wanted) == len(order) and all(
                self._matches(a, b, trial) if isinstance(a, ast.expr) else type(a) is type(b)
                for a, b in zip(wanted, order, strict=True)
            ):
                bound.update(trial)
                return True
        return False

    def _matches_call(self, pattern: ast.Call, node: ast.AST, bound: Bound) -> bool:
        wanted, call = _call_in(pattern), _call_in(node)
        if wanted is None or call is None or wanted[0] != call[0]:
            return False
        if isinstance(callee := getattr(node, "func", None), ast.Name):
            if callee.id not in self.imported_from_torch:
                return False
        (_, positions, keywords), (_, args, given) = wanted, call
        if ast.unparse(positions[-1]) == "REST":
            positions = positions[:-1]
            args, bound["REST"], given = args[: len(positions)], (args[len(positions) :], given), []
            if not _only_gives_dims(*bound["REST"]):
                return False
        if len(positions) != len(args) or [k.arg for k in keywords] != [k.arg for k in given]:
            return False
        patterns = [*positions, *(each.value for each in keywords)]
        pairs = zip(patterns, [*args, *(each.value for each in given)], strict=True)
        return all(self._matches(a, b, bound) for a, b in pairs)

    def _filled(self, replacement: ast.expr, bound: Bound) -> ast.expr:
        """An expression that is needed twice is computed once, and gets a name."""
        uses = [node.id for node in ast.walk(replacement) if isinstance(node, ast.Name)]
        unused_names = self.unused_names

        class Filler(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.expr:
                found = bound.get(node.id, node)
                if uses.count(node.id) > 1 and any(
                    isinstance(n, ast.Call) for n in ast.walk(found)
                ):
                    name = next(unused_names)
                    bound[node.id] = ast.Name(name, ast.Load())
                    return ast.NamedExpr(ast.Name(name, ast.Store()), found)
                return found  # type: ignore[no-any-return]

            def visit_Call(self, node: ast.Call) -> ast.AST:
                if node.args and ast.unparse(node.args[-1]) == "REST":
                    node.func = self.visit(node.func)
                    node.args, node.keywords = bound["REST"]
                    return node
                return self.generic_visit(node)

        return Filler().visit(replacement)  # type: ignore[no-any-return]


def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body
