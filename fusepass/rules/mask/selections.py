"""Follows each boolean selection through the graph, and decides whether it can be made dense."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.calls import Call, leading_mask, parse
from fusepass.graph.dims import labels_of
from fusepass.graph.names import by_position, callee_text, example_of, name_of, op_of, tensor_of
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import Op, op_named
from fusepass.graph.view import View

# Beyond this many elements a row, skipping the unselected rows is worth a gather.
WIDEST_ROW = 8192
_COUNT_ARITHMETIC = {"add", "sub", "mul", "truediv", "sym_float", "sym_max", "sym_min"}
_ASSERTIONS = {"_assert_scalar", "sym_constrain_range_for_size", "_check", "_check_is_size"}


class Role(Enum):
    GATHER = auto()  # x[m]
    ROWWISE = auto()  # compact in, compact out
    COUNT = auto()  # a Python number derived from the number of rows
    SCATTER = auto()
    REDUCE = auto()
    USES_COUNT = auto()  # ordinary tensor arithmetic with a count
    BOOKKEEPING = auto()  # size checks and tuples, which vanish


@dataclass
class Selection:
    """All the nodes that depend on the rows which one mask selects, in graph order."""

    mask: Hashable
    elements: int
    symbols: set[object] = field(default_factory=set)
    roles: dict[Node, Role] = field(default_factory=dict)
    refusal: tuple[Node, Refusal] | None = None
    skipped_widths: frozenset[int] = frozenset()  # of rows that a row program would not read

    def owns(self, node: Node) -> bool:
        """False for the nodes that end a selection, whose results are ordinary tensors."""
        return self.roles.get(node) in (Role.GATHER, Role.ROWWISE, Role.COUNT, Role.BOOKKEEPING)

    def is_compact(self, argument: object) -> bool:
        role = self.roles.get(argument) if isinstance(argument, Node) else None
        return role in (Role.GATHER, Role.ROWWISE)


def scatter_of(node: Node) -> tuple[Node, Node, Node] | None:
    """(target, mask, source) of a masked write."""
    name = (name_of(node) or "").rstrip("_")
    if name not in ("setitem", "index_put", "masked_scatter") or node.kwargs or any(node.args[3:]):
        return None
    target, index, source = node.args[:3]
    mask = leading_mask(index)
    is_tensors = isinstance(target, Node) and isinstance(source, Node)
    return (target, mask, source) if is_tensors and mask else None  # type: ignore[return-value]


def find_selections(view: View, skipped_widths: frozenset[int]) -> list[Selection]:
    by_mask: dict[Hashable, Selection] = {}
    owners: dict[Node, Selection] = {}
    for node in view.graph.nodes:
        call = parse(node)
        involved = list({id(s): s for n in node.all_input_nodes if (s := owners.get(n))}.values())
        if call and call.op is Op.COMPACT and not involved and tensor_of(node) is not None:
            selection = _gathered(view, node, call, by_mask)
            selection.skipped_widths = skipped_widths
        elif involved:
            selection = involved[0]
            _classify(view, node, call, involved)
        else:
            continue
        if selection.owns(node):
            owners[node] = selection
    selections = list(by_mask.values())
    _share_refusals(selections)
    return selections


def _mask_key(view: View, mask: Node, reader: Node, shape: object) -> Hashable:
    return view.read(mask, reader), str(shape)


def _gathered(view: View, node: Node, call: Call, by_mask: dict[Hashable, Selection]) -> Selection:
    x, mask = example_of(call.operands[0]), example_of(call.params["mask"])
    shape = x.shape if call.params["broadcasts"] else mask.shape
    key = _mask_key(view, call.params["mask"], node, shape)
    selection = by_mask.setdefault(key, Selection(key, math.prod(map(fakes.size_hint, shape))))
    selection.roles[node] = Role.GATHER
    selection.symbols |= fakes.data_dependent_symbols(example_of(node))
    reason = view.effects.obstacle(call.operands[0]) or view.effects.obstacle(node)
    sizes = zip(mask.shape[::-1], x.shape[::-1], strict=False)
    fits = mask.ndim <= x.ndim and all(fakes.known(m == n) or fakes.known(m == 1) for m, n in sizes)
    if x.device != mask.device or not mask.ndim or (call.params["broadcasts"] and not fits):
        reason = "the mask is on another device, has no dims, or broadcasts the tensor"
    if fakes.data_dependent_symbols((x, mask)):
        reason = "the tensor's own size depends on data"
    if reason:
        selection.refusal = selection.refusal or (node, Refusal(reason))
    return selection


def _share_refusals(selections: list[Selection]) -> None:
    """Torch may give two selections one size symbol, and then neither can go without the other."""
    refusals = {symbol: s.refusal for s in selections if s.refusal for symbol in s.symbols}
    for selection in selections:
        for symbol in selection.symbols & set(refusals):
            selection.refusal = selection.refusal or refusals[symbol]


def _classify(view: View, node: Node, call: Call | None, involved: list[Selection]) -> None:
    try:
        if len(involved) > 1:
            raise _different_masks()
        involved[0].roles[node] = _role(view, node, call, involved[0])
    except Refusal as refusal:
        for selection in involved:
            owned = next(filter(selection.owns, node.all_input_nodes), node)
            where = owned if node.op == "output" else node
            selection.refusal = selection.refusal or (where, refusal)


def _different_masks() -> Refusal:
    return Refusal(
        "the two sides use masks that are not provably equal", "compute the mask once and reuse it"
    )


def _coupled(name: object) -> Refusal:
    return Refusal(f"{name} couples the selected elements, or depends on their positions")


def _role(view: View, node: Node, call: Call | None, selection: Selection) -> Role:
    name = name_of(node)
    if node.op == "output":
        raise Refusal(
            "the compacted result or its size leaves the graph",
            "sum it, or write it back under the same mask, before any graph break",
        )
    if role := _size_role(node, call, selection):
        return role
    if scatter := scatter_of(node):
        return _scatter_role(view, node, selection, *scatter)
    if op_named((name or "").rstrip("_")) in table.RANDOM:
        raise Refusal(f"{name} would draw other random numbers for a dense tensor")
    if op_of(node) in table.LAYERS - {Op.EMBEDDING}:
        raise Refusal(f"{name} is heavy work, and cheaper on the selected rows alone")
    if node in view.effects.writers or node in view.effects.watched:
        raise Refusal("the compacted tensor is changed in place through an alias, or has a hook")
    if name == "embedding" and _is_plain_lookup(node, selection):
        return Role.ROWWISE
    if call is None:
        raise _coupled(name or node.target)
    if call.op is Op.TUPLE:
        return Role.BOOKKEEPING
    result = tensor_of(node)
    if call.op in (Op.FLOOR_DIVIDE, Op.REMAINDER) and result is not None:
        divisor = node.args[1] if len(node.args) > 1 else None
        if not result.is_floating_point() and not (isinstance(divisor, int) and divisor):
            raise Refusal("an integer division could trap on an element that is not selected")
    return _tensor_role(node, call, selection)


def _is_plain_lookup(node: Node, selection: Selection) -> bool:
    """Scaling by frequency and sparse gradients would notice the rows that are not selected."""
    compact = [n for n in node.all_input_nodes if selection.is_compact(n)]
    has_flags = any(flag is True for flag in (*node.args, *node.kwargs.values()))
    return not has_flags and not any(example_of(n).is_floating_point() for n in compact)


def _size_role(node: Node, call: Call | None, selection: Selection) -> Role | None:
    name, example = callee_text(node), example_of(node)
    counts = [n for n in node.all_input_nodes if selection.roles.get(n) == Role.COUNT]
    if name in _ASSERTIONS or name == "_assert_tensor_metadata":
        condition = example_of(node.args[0])
        extremes = (0, 1, selection.elements)
        is_symbolic = isinstance(condition, torch.SymBool)
        if is_symbolic and fakes.can_fail(condition, selection.symbols, extremes):
            raise Refusal("the code checks how many elements are selected")
        return Role.BOOKKEEPING
    if isinstance(example, (bool, torch.SymBool, torch.Size)):
        return Role.BOOKKEEPING
    if isinstance(example, (torch.SymInt, torch.SymFloat)):
        is_size = op_of(node) is Op.QUERY or (name == "getitem" and node.args[1] == 0)
        divides_by_count = name == "truediv" and node.args[1] in counts  # Python raises at 0
        is_arithmetic = name in _COUNT_ARITHMETIC and not divides_by_count
        is_own = fakes.data_dependent_symbols(example) <= selection.symbols
        if (is_size or is_arithmetic) and is_own and fakes.data_dependent_symbols(example):
            return Role.COUNT
        raise Refusal("the size of the selection is used in a way that needs a Python number")
    if not counts or (call and call.op is Op.RESHAPE and selection.is_compact(call.operands[0])):
        return None
    owned = list(filter(selection.owns, node.all_input_nodes))
    if call and call.op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV) and tensor_of(node) is not None:
        return Role.USES_COUNT if owned == counts else None
    raise Refusal("the size of the selection is used in a way that needs a Python number")


def _scatter_role(
    view: View, node: Node, selection: Selection, target: Node, mask: Node, source: Node
) -> Role:
    if selection.owns(target) or selection.owns(mask) or not selection.is_compact(source):
        raise _coupled("writing into a compacted tensor")
    whole, chosen = example_of(target), example_of(mask)
    is_flat = (name_of(node) or "").startswith("masked_scatter")
    if _mask_key(view, mask, node, whole.shape if is_flat else chosen.shape) != selection.mask:
        raise _different_masks()
    if example_of(source).ndim != (1 if is_flat else whole.ndim - chosen.ndim + 1):
        raise _coupled("broadcasting")
    if example_of(source).dtype != whole.dtype:
        raise Refusal("the source and the destination have different dtypes")
    return Role.SCATTER


def _has_rows(tensor: torch.Tensor, selection: Selection) -> bool:
    """Whether dim 0, and no other, counts the selected rows."""
    if not tensor.ndim or fakes.data_dependent_symbols(tuple(tensor.shape[1:])):
        return False
    rows = tensor.size(0)
    return isinstance(rows, torch.SymInt) and rows.node.expr in selection.symbols


def _tensor_role(node: Node, call: Call, selection: Selection) -> Role:
    name, result = name_of(node), tensor_of(node)
    compact = [example_of(n) for n in call.operands if selection.is_compact(n)]
    if result is None or any(
        selection.roles.get(n) == Role.BOOKKEEPING and "item" not in call.params
        for n in node.all_input_nodes
    ):
        raise _coupled(name)
    widths = [[fakes.size_hint(size) for size in t.shape[1:]] for t in compact]
    if any(math.prod(w) > WIDEST_ROW and w[-1] not in selection.skipped_widths for w in widths):
        raise Refusal(f"{name} on rows this wide is cheaper on the selected rows alone")
    dims = call.params.get("dims") or ()
    rank = result.ndim if call.op is Op.STACK or not compact else compact[0].ndim
    if "reduction" in call.params:
        return _loss_role(call, selection)
    if -rank in dims:
        if call.op in (Op.SUM, Op.MEAN, Op.ANY, Op.ALL):
            return Role.REDUCE
        raise _coupled(name)
    if not _has_rows(result, selection) or not _keeps_rows(node, call, selection, result):
        raise _coupled(name)
    return Role.ROWWISE


def _lines_up(operand: object, rank: int, selection: Selection) -> bool:
    """Whether broadcasting to this rank pairs each selected row with itself alone."""
    tensor = tensor_of(operand)
    if tensor is None or selection.is_compact(operand):
        return tensor is None or tensor.ndim == rank
    return tensor.ndim < rank or (tensor.ndim == rank and fakes.known(tensor.size(0) == 1))


def _loss_role(call: Call, selection: Selection) -> Role:
    x, target, *weights = call.operands
    is_paired = selection.is_compact(x) and selection.is_compact(target)
    rank = example_of(x).ndim
    if call.params["loss"] in table.CLASSIFICATIONS:
        fits = rank >= 2 and not any(map(selection.is_compact, weights))
    else:
        fits = all(_lines_up(n, rank, selection) for n in (target, *weights))
    if not is_paired or not fits or any(example_of(w).requires_grad for w in weights):
        raise _coupled(call.params["loss"])
    return Role.ROWWISE if call.params["reduction"] == "none" else Role.REDUCE


def _may_squeeze_rows(node: Node) -> bool:
    """Tracing takes the number of rows not to be 1. Eager drops that dim when it is."""
    (x, *rest), keywords = by_position(node)
    dims, rank = tree_leaves((rest, keywords)), example_of(x).ndim
    return not dims or not all(isinstance(d, int) and d % rank for d in dims)


def _keeps_rows(node: Node, call: Call, selection: Selection, result: torch.Tensor) -> bool:
    """Whether row i of the result comes from row i of each compact operand, and from no other."""
    if call.op is Op.CONST:
        return True
    if call.op in table.POINTWISE:
        return all(_lines_up(n, result.ndim, selection) for n in call.operands)
    if call.op is Op.INDEX and name_of(node) == "getitem" and selection.is_compact(node.args[1]):
        return not selection.is_compact(node.args[0])  # a lookup in a table
    if not all(map(selection.is_compact, call.operands)):
        return False
    if call.op is Op.GATHER:
        return selection.is_compact(call.params["index"])
    if name_of(node) == "squeeze" and _may_squeeze_rows(node):
        return False
    # The dense form repeats the call, so it must not name the number of rows. A reshape is rebuilt.
    is_sized = call.op is Op.EXPAND or (call.op is Op.SLICE and len(node.all_input_nodes) > 1)
    if is_sized or call.op is Op.INDEX:
        return False
    if call.op is Op.RESHAPE and not all(isinstance(size, int) for size in result.shape[1:]):
        return False
    firsts = ((labels_of(node, i) or (0,))[0] for i in range(len(call.operands)))
    return all(label == -result.ndim for label in firsts)
