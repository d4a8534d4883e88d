"""Shows each block of a TorchScript graph to the rules as FX, and writes their edits back.

Control flow stays in TorchScript: to the block around it, an If or a Loop is one opaque call.
"""

import io
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fusepass import decompositions
from fusepass.frontends import script_ir
from fusepass.graph import table
from fusepass.graph.calls import parse
from fusepass.graph.effects import PURE, TESTS_NAN, nodes_in
from fusepass.graph.names import op_of, spelled_name
from fusepass.graph.table import Op, op_named
from fusepass.log import warn_once
from fusepass.reporting.findings import Miss
from fusepass.rules.context import Surroundings

RewriteBlock = Callable[[GraphModule, Surroundings], bool]
_SOURCE = "fusepass.script_value"
_SCALARS = {"IntType": int, "FloatType": float, "BoolType": bool, "NumberType": float}
_PURE_PRIMITIVES = re.compile(
    r"prim::(If|Loop|Constant|GetAttr|(List|Tuple)\w+|dtype|device|NumToTensor|unchecked_cast)$"
)
_OPERATORS = {"and_": "bitwise_and", "or_": "bitwise_or", "invert": "bitwise_not"}
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "eq": "==", "ne": "!="}
# TorchScript's own autodiff multiplies by the condition of a where(), but masked_fill() selects.
# Adding -0.0 changes no number.
_GATE = """live, v = torch.broadcast_tensors(v0, v1)
  return v.masked_fill(~live, -0.0) + v.detach().masked_fill(live, -0.0)"""


def rewritten_copy(scripted: Any, rewrite: RewriteBlock, misses: list[Miss]) -> Any:
    if isinstance(scripted, torch.jit.ScriptFunction):
        graph = scripted.graph.copy()
        _rewrite_in_place(graph, rewrite, misses)
        return _function_like(scripted, graph)
    # copy.deepcopy would share the methods' graphs with the original; a saved copy has its own.
    buffer = io.BytesIO()
    try:
        torch.jit.save(scripted, buffer)
    except RuntimeError as error:
        problem = str(error).strip().splitlines()[0]
        reason = f"a module that cannot be saved cannot be copied: {problem}"
        misses.append(Miss("where.branch", "where", "<module>", 0, reason))
        warn_once(reason, f"returned a ScriptModule as it was, because {reason}")
        return torch.jit._recursive.wrap_cpp_module(scripted._c)
    buffer.seek(0)
    copy = torch.jit.load(buffer)
    for name in scripted._c._method_names():
        _rewrite_in_place(copy._c._get_method(name).graph, rewrite, misses)
    return copy


def _rewrite_in_place(graph: Any, rewrite: RewriteBlock, misses: list[Miss]) -> None:
    script_ir.flatten(graph)
    _inline_our_operators(graph)
    for node in script_ir.walk(graph):
        if node.kind() in ("prim::CallMethod", "prim::PythonOp", "prim::fork"):
            file, line = script_ir.location(node) or ("<unknown>", 0)
            reason = f"the code behind this {node.kind()} cannot be inlined, so it is not rewritten"
            misses.append(Miss("where.branch", "where", file, line, reason))
    tests_nan = any(map(_tests_nan, graph.nodes()))
    pending = [(graph.block(), False)]
    for block, is_nested in pending:
        pending += [(inner, True) for node in block.nodes() for inner in node.blocks()]
        view = _BlockAsFx(block)
        around = Surroundings(
            assume_gradients=True,
            any_order=True,
            outputs_tested=is_nested and tests_nan,
            outputs_near_a_pole=is_nested,
        )
        if rewrite(view.module, around):
            view.write_back(graph)
    torch._C._jit_pass_dce(graph)
    graph.lint()


def _function_like(original: Any, graph: Any) -> Any:
    """A function made from a bare graph would lose the default arguments."""
    if not any(argument.has_default_value() for argument in original.schema.arguments):
        return torch._C._create_function_from_graph(original.name, graph)
    header = re.match(r"(?s)def .*?\) -> .*?:\n", original.code)
    assert header is not None
    function = getattr(
        torch.jit.CompilationUnit(header[0] + "  raise Exception('')\n"), original.name
    )
    stub = function.graph
    placeholders = list(stub.nodes())
    stub.setInsertPoint(stub.return_node())
    stub.return_node().replaceInput(0, stub.insertGraph(graph, list(stub.inputs()))[0])
    for node in reversed(placeholders):
        node.destroy()
    return function


def _inline_our_operators(graph: Any) -> None:
    """Replaces them with ATen operators, so that the result loads without fusepass."""
    for node in [n for n in script_ir.walk(graph) if n.kind().startswith("fusepass::")]:
        inputs = list(node.inputs())
        with graph.insert_point_guard(node):
            if node.kind() == "fusepass::sieve":
                a, mask, fill = inputs
                pairs = ([a, fill], [fill, a])
                results = [graph.insert("aten::where", [mask, *pair]) for pair in pairs]
            else:
                name = node.kind().removeprefix("fusepass::")
                definition = torch.jit.script(getattr(decompositions, name))
                results = graph.insertGraph(script_ir.flatten(definition.graph.copy()), inputs)
        for old, new in zip(node.outputs(), results, strict=True):
            old.replaceAllUsesWith(new)
        node.destroy()


def _inside(node: Any) -> list[Any]:
    """The node, everything in its blocks, and those blocks' returns."""
    found = [node]
    for outer in found:
        found += [n for block in outer.blocks() for n in (*block.nodes(), block.returnNode())]
    return found


def _tests_nan(node: Any) -> bool:
    def is_test(n: Any) -> bool:
        name = n.kind().partition("::")[2].rstrip("_")
        inputs = [value.unique() for value in n.inputs()]
        return op_named(name).traits.tests_nan or (name in ("eq", "ne") and inputs[0] == inputs[1])

    return any(map(is_test, _inside(node)))


def _is_pure(node: Any) -> bool:
    kind = node.kind()
    if kind == "prim::Return" or _PURE_PRIMITIVES.match(kind):
        return True
    return kind.startswith("aten::") and "!" not in node.schema() and "grad" not in kind


def _opaque(*inputs: Any) -> None:
    raise NotImplementedError("stands for a TorchScript node, and is never run")


class _BlockAsFx:
    def __init__(self, block: Any) -> None:
        self._block = block
        self._graph = Graph()
        self._arguments: dict[int, Any] = {}  # by the unique number of a TorchScript value
        self._contexts: list[tuple[Any, ...]] = []
        self._grad_enabled = True
        for node in block.nodes():
            self._add(node)
        output = self._graph.output([self._argument(value) for value in block.outputs()])
        self._remember(output, block.returnNode())
        self._originals = [n for n in self._graph.nodes if "fusepass.script_node" in n.meta]
        self.module = GraphModule(torch.nn.Module(), self._graph)

    def _remember(self, node: Node, source: Any) -> None:
        node.meta["fusepass.script_node"] = source
        node.meta["fusepass.script_inputs"] = [
            n.meta[_SOURCE] for n in nodes_in((node.args, node.kwargs))
        ]
        if place := script_ir.location(source):
            node.meta["stack_trace"] = f'File "{place[0]}", line {place[1]}'

    def _define(self, value: Any, node: Node) -> Node:
        node.meta[_SOURCE], node.type = value, _SCALARS.get(value.type().kind())
        self._arguments[value.unique()] = node
        return node

    def _argument(self, value: Any) -> Any:
        if value.unique() in self._arguments:
            return self._arguments[value.unique()]
        is_data = not value.type().kind().startswith(("Function", "Class"))
        if value.node().kind() == "prim::Constant" and is_data:
            constant = value.toIValue()
            if not isinstance(constant, torch.Tensor):
                return constant
            if constant.ndim == 0 and not constant.is_complex() and not constant.requires_grad:
                scalar = self._graph.call_function(torch.scalar_tensor, (constant.item(),))
                return self._define(value, scalar)
        with self._graph.inserting_before(None):
            name = re.sub(r"\W", "_", value.debugName().partition(".")[0])
            name = "module" if name == "self" else name
            node = self._graph.placeholder(self._graph._graph_namespace.create_name(name, None))
        return self._define(value, node)

    def _add(self, source: Any) -> None:
        kind, outputs = source.kind(), list(source.outputs())
        if kind in ("prim::Constant", "prim::GetAttr"):
            return  # these become constants and placeholders when they are read
        if kind == "prim::ListConstruct" and len(outputs[0].uses()) == 1:
            user = outputs[0].uses()[0].user
            if user.owningBlock() == self._block and _is_list_reader(user):
                self._arguments[outputs[0].unique()] = [self._argument(v) for v in source.inputs()]
                return
        if kind in ("prim::Enter", "prim::Exit"):
            self._remember(self._switch_context(source), source)
            return
        node = self._call(source)
        self._remember(node, source)
        if len(outputs) == 1:
            self._define(outputs[0], node)
            return
        for index, output in enumerate(outputs):
            self._define(output, self._graph.call_function(operator.getitem, (node, index)))

    def _call(self, source: Any) -> Node:
        target = script_ir.operator_of(source) if source.kind().startswith("aten::") else None
        returns_tensors = source.outputsSize() and all(map(script_ir.is_tensor, source.outputs()))
        if target is not None and (returns_tensors or op_named(source.kind()[6:]) is Op.QUERY):
            args, kwargs = script_ir.bind(target, [self._argument(v) for v in source.inputs()])
            is_whole = source.kind() == "aten::slice" and args[2] in (None, 0) and args[4] == 1
            if is_whole and args[3] in (None, 2**63 - 1):
                target, args = torch.ops.aten.alias.default, args[:1]
            return self._graph.call_function(target, tuple(args), kwargs)
        inside = _inside(source)
        defined = {v.unique() for n in inside for v in n.outputs()}
        defined |= {v.unique() for n in inside for block in n.blocks() for v in block.inputs()}
        free = {v.unique(): v for n in inside for v in n.inputs() if v.unique() not in defined}
        inputs = nodes_in([self._argument(value) for value in free.values()])
        if source.kind() in ("prim::dtype", "prim::device"):
            return self._graph.call_method("dim", tuple(inputs))  # any query of metadata will do
        node = self._graph.call_function(_opaque, tuple(inputs))
        node.meta[PURE], node.meta[TESTS_NAN] = all(map(_is_pure, inside)), _tests_nan(source)
        return node

    def _switch_context(self, source: Any) -> Node:
        call = self._graph.call_function
        if source.kind() == "prim::Exit":
            target, *args = self._contexts.pop()
            if target is torch._C._set_grad_enabled:
                self._grad_enabled = args[0]
            return call(target, tuple(args))
        mode = script_ir.grad_mode_entered(source.input())
        if mode is None:
            self._contexts.append((torch.amp.autocast_mode._exit_autocast, None))
            return call(torch.amp.autocast_mode._enter_autocast, ("cpu",))
        self._contexts.append((torch._C._set_grad_enabled, self._grad_enabled))
        self._grad_enabled = mode
        return call(torch._C._set_grad_enabled, (mode,))

    def write_back(self, graph: Any) -> None:
        _detach_gradient_free_work(self.module.graph)
        nodes = list(self.module.graph.nodes)
        inserted: list[Node] = []
        for node in nodes:
            source = node.meta.get("fusepass.script_node")
            if source is None:
                inserted += [node] if _SOURCE not in node.meta else []
                continue
            with graph.insert_point_guard(source):
                for new in inserted:
                    new.meta[_SOURCE] = _emit(graph, new)
            inserted.clear()
            now = [n.meta[_SOURCE] for n in nodes_in((node.args, node.kwargs))]
            for old, new in zip(node.meta["fusepass.script_inputs"], now, strict=True):
                if old.unique() != new.unique():
                    _rewire(source, old, new)
        # In-place operations that became values would survive dead code elimination.
        kept = {node.meta.get("fusepass.script_node") for node in nodes}
        for node in reversed(self._originals):
            source = node.meta["fusepass.script_node"]
            if source not in kept and "!" in source.schema():
                source.output().replaceAllUsesWith(source.inputsAt(0))
                source.destroy()


def _detach_gradient_free_work(graph: Graph) -> None:
    """Rewrites keep the original arithmetic for its dtype and its conditions. TorchScript's own
    autodiff would send it gradients of zero, and bring the NaN back.
    """
    live: set[Node] = set()
    gradient_free: list[tuple[Node, list[Node]]] = []
    for node in reversed(graph.nodes):
        call = parse(node)
        operands = nodes_in(call.operands) if call else node.all_input_nodes
        if op_of(node) is Op.QUERY or (call and call.op in (*table.PREDICATES, Op.DETACH)):
            continue
        if call is None or node in live:
            live.update([node, *operands])
        elif call.op not in table.REARRANGEMENTS:
            gradient_free.append((node, operands))
    detached = {node for node, _ in gradient_free}
    for node, operands in gradient_free:
        for operand in set(operands) - detached:
            if operand.type is None and op_of(operand) is not Op.QUERY:
                with graph.inserting_before(node):
                    node.replace_input_with(operand, graph.call_method("detach", (operand,)))


def _is_list_reader(node: Any) -> bool:
    returns_tensor = node.outputsSize() == 1 and script_ir.is_tensor(node.output())
    kind = node.kind()
    return returns_tensor and kind.startswith("aten::") and "__" not in kind and kind != "aten::pop"


def _rewire(source: Any, old: Any, new: Any) -> None:
    readers = _inside(source)
    for value in source.inputs():
        is_list = value.node().kind() == "prim::ListConstruct"
        if is_list and len(value.uses()) == 1 and _is_list_reader(source):
            value.node().moveBefore(source)
            readers.append(value.node())
    for reader in readers:
        reader.replaceInputWith(old, new)


def _emit(graph: Any, node: Node) -> Any:
    """Compile one line of TorchScript for the node, so that its front end picks the overload."""
    inputs = node.all_input_nodes
    values = [source.meta[_SOURCE] for source in inputs]
    if values and isinstance(values[0], list):
        index: Any = node.args[1]
        return values[0][index]  # an item of a call with several results
    names = {source: script_ir.Variable(f"v{index}") for index, source in enumerate(inputs)}
    args, kwargs = map_arg((node.args, node.kwargs), names.__getitem__)
    parameters = ", ".join(f"v{i}: {value.type().annotation_str}" for i, value in enumerate(values))
    expression = re.sub(r"\b(inf|nan)\b", r"float('\1')", _expression(node, args, kwargs))
    body = _GATE if _is_gate(node) else f"return {expression}"
    function = torch.jit.CompilationUnit(f"def f({parameters}):\n  {body}\n").f
    (result,) = graph.insertGraph(script_ir.flatten(function.graph.copy()), values)
    if result.type().kind() == "TupleType":
        return list(result.node().inputs())
    return result


def _is_gate(node: Node) -> bool:
    """Whether it is where(live, v, v.detach()), which rules use to withhold a gradient."""
    inputs = node.all_input_nodes
    is_select = op_of(node) is Op.WHERE and len(inputs) == 3
    return is_select and op_of(inputs[2]) is Op.DETACH and inputs[2].args == (inputs[1],)


def _expression(node: Node, args: Any, kwargs: Any) -> str:
    name = spelled_name(node) or ""
    if getattr(node.target, "__module__", "") == "_operator" and name in _SYMBOLS:
        return f"({args[0]!r}) {_SYMBOLS[name]} ({args[1]!r})"
    if name == "getitem":
        return f"{args[0]}[{args[1]}]"
    arguments = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
    if node.op == "call_method":
        return f"{arguments[0]}.{name}({', '.join(arguments[1:])})"
    return f"torch.ops.aten.{_OPERATORS.get(name, name)}({', '.join(arguments)})"
