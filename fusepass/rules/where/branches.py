"""No gradient flows through a branch that was not selected.

Autograd sends an unselected element a gradient of 0, and 0 times an infinite slope is NaN. Feeding
an operation where(live, v, v.detach()) for v selects instead, and leaves the forward value alone.

An exit is a select whose whole result is live. One reverse pass gives the nodes behind it their
masks. The risky ones, and what lies between, are then repeated just before the exit, where every
condition exists. Conditions keep reading the unguarded nodes, so a mask may depend on the value it
guards. A node is repeated for a bounded number of exits, so the graph grows by a constant factor.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

from torch.fx import Node

from fusepass.graph import table
from fusepass.graph.bounds import Risk, is_singular, risk_of
from fusepass.graph.calls import Call, parse
from fusepass.graph.editor import ABSORBING, DISCARDING, ORIGIN, SEALED, LimitReached, Refusal
from fusepass.graph.effects import nodes_in
from fusepass.graph.names import name_of, op_of, tensor_of
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.patterns import REPAIR, Rule
from fusepass.rules.context import Context
from fusepass.rules.where import liveness
from fusepass.rules.where.discards import discard, gated
from fusepass.rules.where.liveness import Literal, Live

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
_MOST_LITERALS = 8


@dataclass
class _Facts:
    """What the forward pass learns about a node that carries a gradient."""

    value: Value
    call: Call | None  # None if a mask cannot be carried through the node
    own: Risk = Risk.NONE
    reached: Risk = Risk.NONE  # the worst risk at or behind the node
    # Selects that every gradient path behind the node goes through: the user's own guards.
    shielded_by: frozenset[Literal] = frozenset()


def guard_branches(context: Context) -> None:
    """The selects that other repairs wrote are guarded even if the rules here are excluded."""
    if any(map(context.allows, (BRANCH, DISCARD, RETURNED))) or _has_repairs(context):
        gates = _Pass(context)
        has_grown = context.allows(DISCARD) and gates.expose_discards()
        (_Pass(context) if has_grown else gates).run()


def _has_repairs(context: Context) -> bool:
    return any(rewrite.effect == REPAIR for rewrite in context.findings.rewrites)


class _Pass:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.view = context.view()
        self.facts: dict[Node, _Facts] = {}
        # For each exit, the nodes behind it in reverse order, with their masks.
        self.regions: dict[Node, dict[Node, Live | None]] = defaultdict(dict)
        for node in context.graph.nodes:
            if self.view[node].differentiable:
                self.facts[node] = self._learn(node)

    def expose_discards(self) -> bool:
        view, returned = self.view, self.context.graph.output_node().all_input_nodes
        shared = Counter(map(view.effects.storage, returned))
        for node in [node for node in self.facts if node.users]:
            for operand in node.all_input_nodes if view.effects.mode[node].grad_enabled else ():
                behind = self._behind(operand, node)
                is_loss = op_of(node) is Op.CROSS_ENTROPY
                is_ours = node.meta.get(ORIGIN) and op_of(node) is not Op.DIV
                if behind is None or not (behind.reached or is_loss) or is_ours:
                    continue
                # A gate is a new tensor, and a view of it is no longer one of the operand.
                is_seen = view.effects.is_written_after(operand, view.effects.position[node])
                is_seen |= shared[view.effects.storage(operand)] > 1 or operand in returned
                found = (
                    None if is_seen or tensor_of(operand) is None else discard(view, node, operand)
                )
                if found and behind.reached >= found[0]:
                    view.cursor, first_new = node, len(view.inserted)
                    try:
                        gate = gated(view, node, operand, found[1]())
                    except Refusal as refusal:  # it was only a precaution
                        if isinstance(refusal, LimitReached):
                            self.context.missed(DISCARD, node, refusal)
                        continue
                    if not found[0]:
                        self.context.rewrote(DISCARD, node, gate, view.inserted[first_new:], False)
        return bool(view.inserted)

    def run(self) -> None:
        nodes = list(self.context.graph.nodes)
        self._find_regions(nodes)
        if self.context.allows(RETURNED):
            self._report_returned(nodes[-1])
        for exit in reversed(self.regions):
            with self.context.attempt(BRANCH, exit):
                self._guard(exit)

    def _sources(self, node: Node, call: Call) -> list[tuple[int, Node]]:
        """The operands that receive a gradient."""
        return [
            (index, operand)
            for index, operand in enumerate(call.operands)
            if isinstance(operand, Node) and self.view.read(operand, node).differentiable
        ]

    def _behind(self, operand: Node, node: Node) -> _Facts | None:
        """None if the operand was overwritten before the node read it."""
        effects = self.view.effects
        version = effects.version_before(operand, effects.position[node])
        return self.facts.get(operand) if version == effects.version_created(operand) else None

    def _learn(self, node: Node) -> _Facts:
        view, call = self.view, parse(node)
        value = view[node]
        is_plain = value.op is not Op.OPAQUE and node not in view.effects.watched
        if call is None or not is_plain or not liveness.can_carry(node, call):
            # Follow a singular operation into the obstacle, so that it can be reported.
            inputs = [] if op_of(node) in table.LAYERS else node.all_input_nodes
            hides = any(n in self.facts and self.facts[n].reached == Risk.SINGULAR for n in inputs)
            is_reportable = (hides and _is_obstacle(node, call)) or (call and is_singular(value))
            return _Facts(value, None, reached=Risk.SINGULAR if is_reportable else Risk.NONE)
        facts = _Facts(value, call)
        if view.computes(node):
            facts.own = risk_of(value)
        if call.op is Op.LOSS and value.args[0].bounds.doubt:
            facts.own = Risk.INPUT
        shields = []
        for index, operand in self._sources(node, call):
            behind = self._behind(operand, node) or _Facts(value, None)
            facts.reached = max(facts.reached, behind.reached)
            own = {self._literal(node, call, index)} if call.op is Op.WHERE else set()
            shields.append(behind.shielded_by | own)
        facts.reached = max(facts.reached, facts.own)
        if shields and call.op in table.POINTWISE:
            common = frozenset.intersection(*shields)
            facts.shielded_by = common if len(common) <= _MOST_LITERALS else frozenset()
        return facts

    def _literal(self, select: Node, call: Call, index: int) -> Literal:
        condition = self.view.read(call.operands[0], select)
        is_negated = condition.op is Op.NOT
        return condition.args[0] if is_negated else condition, (index == 1) != is_negated

    def _operand_mask(self, mask: Live | None, node: Node, call: Call, index: int) -> Live | None:
        if call.op is not Op.WHERE:
            return mask and liveness.at_operation(mask, node, call, index)
        behind = self.facts.get(call.operands[index])
        origin = node.meta.get(ORIGIN)
        if origin == SEALED and index == 1:
            return mask
        least = {ABSORBING: Risk.INFINITE, DISCARDING: Risk.INPUT}.get(origin or "", Risk.SINGULAR)
        if not origin and not self.context.allows(BRANCH):
            return mask
        if origin and (behind is None or behind.reached < least):
            return mask
        literal = self._literal(node, call, index)
        if mask and mask.literal == literal:
            return mask
        return liveness.narrowed(mask, literal, node, call.operands[0], invert=index == 2)

    def _find_regions(self, nodes: list[Node]) -> None:
        offers: dict[Node, dict[Node, list[Live]]] = defaultdict(lambda: defaultdict(list))
        fully_live: set[Node] = set()
        for node in reversed(nodes):
            facts, writes = self.facts.get(node), node in self.view.effects.writers
            masks = {exit: liveness.union(m) for exit, m in offers.pop(node, {}).items()}
            if len(masks) > _MOST_EXITS and facts:
                reason = f"more than {_MOST_EXITS} separate guards share this value"
                self._missed(node, Refusal(reason, "guard its operand instead"))
            if len(masks) > _MOST_EXITS or None in masks.values():
                fully_live.add(node)
            if facts is None or facts.call is None or not facts.reached:
                if masks and node not in fully_live and facts and facts.reached:
                    self._missed(node, _obstacle(node))
                if self._takes_gradient(node) or writes:
                    call = parse(node)  # type_as(x) and the like read only x's metadata
                    fully_live.update(nodes_in(call.operands) if call else node.all_input_nodes)
                continue
            if node in fully_live:
                masks = {node: None}
            for exit, mask in masks.items():
                if mask or facts.call.op is Op.WHERE:
                    self.regions[exit][node] = mask
                for index, operand in self._sources(node, facts.call):
                    behind = self._behind(operand, node)
                    onward = self._operand_mask(mask, node, facts.call, index)
                    if behind is None or onward is None:
                        fully_live.add(operand)
                    elif behind.reached:
                        onward = liveness.at_operand(onward, node, facts.call, index)
                        offers[operand][exit].append(onward)

    def _missed(self, node: Node, refusal: Refusal) -> None:
        self.context.missed(BRANCH if self.context.allows(BRANCH) else DISCARD, node, refusal)

    def _takes_gradient(self, node: Node) -> bool:
        if node.op == "output":
            return True
        is_transparent = op_of(node) is Op.QUERY or self.view[node].op is Op.TUPLE
        return node in self.facts and bool(node.users) and not is_transparent

    def _guard(self, exit: Node) -> None:
        view = self.view
        view.cursor, first_new = exit, len(view.inserted)
        built: dict[Live, Node] = {}
        copies: dict[Node, Node] = {}
        for node, mask in reversed(self.regions[exit].items()):
            facts, call = self.facts[node], parse(node)
            assert call is not None
            if view.effects.mode[node].grad_enabled != view.effects.mode[exit].grad_enabled:
                continue
            substitutes = {
                n: copies[n] for n in call.operands if isinstance(n, Node) and n in copies
            }
            if mask and facts.own and not _is_shielded(facts, mask):
                for index, operand in self._sources(node, call):
                    live = liveness.at_operation(mask, node, call, index)
                    source = copies.get(operand) or view.unchanged(operand, node)
                    condition = view.stable(liveness.materialise(view, live, built))
                    substitutes[operand] = view.gate(condition, source)
            if substitutes:
                copies[node] = view.cast_like(view.repeat(node, substitutes), node)
        if exit in copies:
            new = view.conform(copies[exit], exit)
            rule = DISCARD if exit.meta.get(ORIGIN) == DISCARDING else BRANCH
            self.context.rewrote(rule, exit, new, view.inserted[first_new:])
            if not self.context.allows(rule):  # the guard is part of the repair that needs it
                self.context.findings.rewrites.pop()
            view.replace(exit, new)
            self.facts[new] = self.facts[exit]
            view.alias(new, exit)

    def _report_returned(self, output: Node) -> None:
        returned = [node for node in output.all_input_nodes if node in self.facts]
        for node in returned if len(returned) > 1 else ():
            value = self.facts[node].value.behind(*table.REARRANGEMENTS, Op.NEG, Op.SUM, Op.MEAN)
            is_risky = is_singular(value) and value.op is not Op.EXP and not _is_a_mean(value)
            if is_risky and not self.facts[node].shielded_by:
                refusal = Refusal(
                    f"this {value.op} is one of several outputs. If it is never backpropagated, a "
                    "compiled backward still multiplies its slope by zero, and 0 * inf is NaN",
                    "return it detached if it is only logged",
                )
                self.context.missed(RETURNED, node, refusal)


def _is_a_mean(value: Value) -> bool:
    """A division by a count. Where that is 0 the value is NaN too, and the user sees it."""
    count = value.args[-1].behind(Op.RESHAPE, Op.CAST)
    is_count = not count.differentiable and (not count.shape or count.op is Op.SUM)
    return value.op is Op.DIV and is_count


def _is_shielded(facts: _Facts, mask: Live | None) -> bool:
    """Whether each condition of the mask already guards the node's operands."""
    for _ in range(_MOST_LITERALS):
        if mask is None or mask.literal not in facts.shielded_by:
            break
        mask = mask.base
    return mask is None


def _is_obstacle(node: Node, call: Call | None) -> bool:
    """Layers and reductions to a loss end a branch in the ordinary way."""
    return call is None or call.op not in (Op.LOSS, Op.COMPACT)


def _obstacle(node: Node) -> Refusal:
    name = name_of(node) or getattr(node.target, "__name__", str(node.target))
    what = f"{name} draws random numbers" if op_of(node) is Op.RANDOM else f"{name} or a hook on it"
    return Refusal(
        f"the guard's mask cannot be carried past this point ({what}), "
        "so an unselected NaN or infinite slope behind it still reaches the gradient",
        "guard the operand too: f(torch.where(mask, x, 1.0))",
    )
