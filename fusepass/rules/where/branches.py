"""No gradient flows through a branch that was not selected.

Autograd sends an unselected element a gradient of 0, and 0 times an infinite slope is NaN. A gate
on the operation's operand selects its gradient instead, and leaves the forward value alone.

An exit is a select or a gate whose whole result is live. One reverse pass gives the nodes behind it
their masks. The risky ones, and what lies between, are then repeated just before the exit, where
every condition exists. Conditions keep reading the unguarded nodes, so a mask may depend on the
value that it guards. A node is repeated for few exits, so the graph grows by a constant factor.
"""

import operator
from collections import defaultdict

from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.calls import Call, parse
from fusepass.graph.dims import reads_of
from fusepass.graph.effects import nodes_in
from fusepass.graph.hazards import Risk
from fusepass.graph.liveness import Live, Liveness, long_dims
from fusepass.graph.names import callee_text, op_of, tensor_of
from fusepass.graph.origins import Origin, origin_of
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import Op, Reads
from fusepass.graph.values import Value
from fusepass.patterns import REPAIR, Rule
from fusepass.rules.context import Context, Edit
from fusepass.rules.where.gradient_paths import MOST_SHIELDS, Path, gradient_paths, outcome_of

BRANCH = Rule(
    "where.branch",
    REPAIR,
    "The gradient is that of the selected branch, even where the other has a NaN or an infinite "
    "slope.",
    changes_values=False,
    example="where(mask, sqrt(x), y)",
)
DISCARD = Rule(
    "where.discarded",
    REPAIR,
    "What a slice, a selection, an overwrite, a clamp, a maximum or ignore_index leaves out sends "
    "no gradient back, even from a NaN or an infinite slope.",
    changes_values=False,
    example="log(x)[1:].sum()",
)
RETURNED = Rule(
    "where.returned",
    REPAIR,
    "Reports a risky result that is one of several outputs. Never rewrites.",
    example="x.sum(), log(y)",
)

_MOST_EXITS = 8
# The least risk behind a select of ours for which it counts as one. Any does for the user's own.
_LEAST_RISK = {
    Origin.STANDS_FOR_DISCARD: Risk.NAN_OPERAND,
    Origin.REMOVES_INFINITY: Risk.INFINITE_OPERAND,
    Origin.USER: Risk.NONE,
}


def guard_branches(context: Context) -> None:
    """The selects that other repairs wrote are guarded even if the rules here are excluded."""
    has_repairs = any(rewrite.effect == REPAIR for rewrite in context.findings.rewrites)
    if has_repairs or any(map(context.allows, (BRANCH, DISCARD, RETURNED))):
        _Guards(context).run()


class _Guards:
    def __init__(self, context: Context) -> None:
        self.context, self.view, self.liveness = context, context.view, Liveness(context.view)
        self.paths = gradient_paths(self.view)
        # For each exit, the nodes behind it in reverse order, with their masks.
        self.regions: dict[Node, dict[Node, Live | None]] = defaultdict(dict)

    def run(self) -> None:
        self._find_regions()
        if self.context.allows(RETURNED):
            self._report_returned(self.context.graph.output_node())
        for exit in reversed(self.regions):
            with self.context.edit(BRANCH, exit) as edit:
                self._guard(exit, edit)

    def _find_regions(self) -> None:
        offers: dict[Node, dict[Node, list[Live]]] = defaultdict(lambda: defaultdict(list))
        fully_live: set[Node] = set()
        for node in reversed(self.context.graph.nodes):
            path = self.paths.get(node)
            masks = {exit: self.liveness.either(m) for exit, m in offers.pop(node, {}).items()}
            if refusal := _why_not_repeated(node, len(masks)) if path else None:
                self._missed(node, refusal)
            if refusal or None in masks.values():
                fully_live.add(node)
            if path is None or path.call is None or path.worst_risk is Risk.NONE:
                if masks and node not in fully_live and path and path.worst_risk is not Risk.NONE:
                    self._missed(node, _obstacle(node))
                if self._takes_gradient(node):
                    call = parse(node)  # type_as(x) and the like read only x's metadata
                    fully_live.update(nodes_in(call.operands) if call else node.all_input_nodes)
                continue
            if node in fully_live:
                masks = {node: None}
            for exit, mask in masks.items():
                if mask or path.call.op in table.SELECTS:
                    self.regions[exit][node] = mask
                for index, behind in path.sources.items():
                    onward = self._on_operand(mask, node, path.call, index)
                    if behind is None or onward is None:
                        fully_live.add(path.call.operands[index])
                    elif behind.worst_risk is not Risk.NONE:
                        offers[path.call.operands[index]][exit].append(onward)

    def _on_operand(self, mask: Live | None, node: Node, call: Call, index: int) -> Live | None:
        if call.op in table.SELECTS and self._counts_as_a_select(node, index):
            mask = self._narrowed(mask, node, call, index)
        # An unchanged mask keeps its outcome, by which it may cancel with that of another branch.
        if mask is None or _has_the_same_elements(node, call.operands[index]):
            return mask
        return self.liveness.on_operand(mask, node, index)

    def _counts_as_a_select(self, node: Node, index: int) -> bool:
        origin, behind = origin_of(node), self.paths[node].sources[index]
        if origin is Origin.ALREADY_GUARDED and index == 1:
            return False
        if origin is Origin.USER and not self.context.allows(BRANCH):
            return False
        return behind is not None and behind.worst_risk >= _LEAST_RISK.get(origin, Risk.SINGULAR)

    def _narrowed(self, mask: Live | None, select: Node, call: Call, index: int) -> Live:
        view, outcome = self.view, outcome_of(self.view, select, call, index)
        if mask and mask.outcome == outcome:
            return mask

        def build(outer: Node | None = None) -> Node:
            condition = view.unchanged(call.operands[0], select)
            own = condition if index == 1 else view.insert(operator.invert, condition)
            return view.insert(operator.and_, outer, own) if outer else own

        varies = long_dims(call.operands[0]) | (mask.varies if mask else frozenset())
        return Live((mask,) if mask else (), build, varies, outcome)

    def _missed(self, node: Node, refusal: Refusal) -> None:
        self.context.missed(BRANCH if self.context.allows(BRANCH) else DISCARD, node, refusal)

    def _takes_gradient(self, node: Node) -> bool:
        if node.op == "output" or node in self.view.effects.writers:
            return True
        is_transparent = op_of(node) is Op.QUERY or self.view[node].op is Op.TUPLE
        return node in self.paths and bool(node.users) and not is_transparent

    def _guard(self, exit: Node, edit: Edit) -> None:
        view, modes = self.view, self.view.effects.mode
        copies: dict[Node, Node] = {}
        # `higher_order.py` says why a result needs a gate too, and leaves these gates to us.
        origin = Origin.ALREADY_GUARDED if view.any_order else Origin.RULE
        for node, mask in reversed(self.regions[exit].items()):
            path, call = self.paths[node], parse(node)  # an earlier exit may be replaced by now
            if call is None or modes[node].grad_enabled != modes[exit].grad_enabled:
                continue
            substitutes = {n: copies[n] for n in nodes_in(call.operands) if n in copies}
            is_risky = path.own_risk is not Risk.NONE
            if mask and is_risky and not _is_shielded(path, mask):
                for index in path.sources:
                    # A pointwise call gates each broadcast copy of an element by itself.
                    is_pointwise = reads_of(node) is Reads.SAME_POSITION
                    operand = call.operands[index]
                    live = mask if is_pointwise else self.liveness.on_operand(mask, node, index)
                    assert live is not None
                    condition = view.clone_if_overwritten_later(self.liveness.emit(live))
                    source = copies.get(operand) or view.unchanged(operand, node)
                    substitutes[operand] = view.gate(condition, source, origin)
            if substitutes:
                copies[node] = view.cast_like(view.repeat(node, substitutes), node)
            if mask and is_risky and view.any_order and (substitutes or path.value.is_singular):
                condition = view.clone_if_overwritten_later(self.liveness.emit(mask))
                result = copies.get(node) or view.unchanged(node, node.next)
                copies[node] = view.gate(condition, result, origin)
        if exit not in copies:
            return
        new = view.conform(copies[exit], exit)
        view.replace(exit, new)
        rule = DISCARD if origin_of(exit) is Origin.STANDS_FOR_DISCARD else BRANCH
        if self.context.allows(rule):  # otherwise the guard is part of the repair that needs it
            edit.report(new, rule)
        edit.commit()

    def _report_returned(self, output: Node) -> None:
        returned = [node for node in output.all_input_nodes if node in self.paths]
        for node in returned if len(returned) > 1 else ():
            value = self.paths[node].value.behind(*table.REARRANGEMENTS, Op.NEG, Op.SUM, Op.MEAN)
            is_risky = value.is_singular and value.op is not Op.EXP and not _is_a_mean(value)
            if is_risky and not self.paths[node].shielded_by:
                refusal = Refusal(
                    f"this {value.op} is one of several outputs. If it is never backpropagated, a "
                    "compiled backward still multiplies its slope by zero, and 0 * inf is NaN",
                    "return it detached if it is only logged",
                )
                self.context.missed(RETURNED, node, refusal)


def _why_not_repeated(node: Node, exits: int) -> Refusal | None:
    if exits > _MOST_EXITS:
        reason = f"more than {_MOST_EXITS} separate guards share this value"
        return Refusal(reason, "guard its operand instead")
    result, operands = tensor_of(node), map(tensor_of, node.all_input_nodes)
    if exits < 2 or result is None or result.dtype in table.HALVES:
        return None
    halves = (x for x in operands if x is not None and x.dtype in table.HALVES and x.requires_grad)
    if any(fakes.known(x.numel() < result.numel()) for x in halves):
        reason = "each guard would round its share of a half's gradient, and those may cancel"
        return Refusal(reason, "keep that factor in float32")
    return None


def _has_the_same_elements(node: Node, operand: Node) -> bool:
    result, source = tensor_of(node), tensor_of(operand)
    is_alike = result is None or source is None or fakes.same_sizes(result.shape, source.shape)
    return is_alike and reads_of(node) is Reads.SAME_POSITION


def _is_a_mean(value: Value) -> bool:
    """A division by a count. Where that is 0 the value is NaN too, and the user sees it."""
    count = value.args[-1].behind(Op.RESHAPE, Op.CAST)
    is_count = not count.differentiable and (not count.shape or count.op is Op.SUM)
    return value.op is Op.DIV and is_count


def _is_shielded(path: Path, mask: Live | None) -> bool:
    """Whether each condition of the mask already guards the node's operands."""
    for _ in range(MOST_SHIELDS):
        if mask is None or mask.outcome not in path.shielded_by:
            break
        mask = mask.base
    return mask is None


def _obstacle(node: Node) -> Refusal:
    name, is_random = callee_text(node), op_of(node) in table.RANDOM
    what = f"{name} draws random numbers" if is_random else f"{name} or a hook on it"
    return Refusal(
        f"the guard's mask cannot be carried past this point ({what}), "
        "so an unselected NaN or infinite slope behind it still reaches the gradient",
        "guard the operand too: f(torch.where(mask, x, 1.0))",
    )
