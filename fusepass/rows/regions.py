"""Decides which results of a graph come from row programs, and says why the others do not.

Going back from the outputs, each node that can be a per-row result is lifted. Results that read
the same logits form a group. A group becomes a program unless one of its softmaxes has to exist at
full size anyway.
"""

from dataclasses import dataclass, field

from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.calls import parsed_op
from fusepass.graph.downstream import without_gradient
from fusepass.graph.names import callee_text, example_of, name_of, op_of, tensor_of
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import Op
from fusepass.graph.walking import walk
from fusepass.rows import agreement, assembly, placing
from fusepass.rows.lifting import Lifter, Misaligned, Operand
from fusepass.rows.program import Shape
from fusepass.rows.replacing import replace_by_program
from fusepass.rows.results import Result, maxima_in, result_of
from fusepass.rules.context import Context
from fusepass.rules.rows import DISCARDED, PROGRAM, is_possible, row_length

Lengths = dict[Node, fakes.Size]  # of the rows of each softmax
_CACHED_ROW = 4096
_ELEMENTWISE = (*table.POINTWISE, Op.RESHAPE, Op.PERMUTE)


def fuse_rows(context: Context) -> None:
    softmaxes = {n: length for n in context.graph.nodes if (length := row_length(n)) is not None}
    if not softmaxes or not is_possible(context):
        return
    # Each program is an edit of its own. This one only turns a failure of the search into a miss.
    with context.edit(PROGRAM, next(iter(softmaxes))):
        try:
            _Search(context, softmaxes, sees_through_slices=True).run()
        except Misaligned:
            _Search(context, softmaxes, sees_through_slices=False).run()


@dataclass
class _Group:
    """Results that share their logits."""

    results: list[Result] = field(default_factory=list)
    wide: set[int] = field(default_factory=set)


class _Search:
    def __init__(self, context: Context, softmaxes: Lengths, sees_through_slices: bool) -> None:
        self.context, self.view, self.softmaxes = context, context.view, softmaxes
        self.without_gradient = without_gradient(context.view)
        self.lengths = set(map(str, softmaxes.values()))
        self.lifter = Lifter(context, context.allows(DISCARDED), sees_through_slices)
        self.refusals: dict[Node, Refusal] = {}
        self.reported: set[Node] = set()

    def run(self) -> None:
        found: dict[Node, Result] = {}
        self._live(found, search=True)
        while True:
            groups = [g for g in self._grouped(list(found.values())[::-1]) if maxima_in(g.results)]
            chosen = {r.node: r for group in groups for r in group.results}
            live = self._live(chosen)
            left_out = [node for node, r in chosen.items() if self._picks_from_a_copy(r, live)]
            if not left_out:
                break
            found = {node: r for node, r in found.items() if node not in left_out}
        for group in groups:
            if self._is_as_fast_in_inductor(group) or self._is_needed_whole(group, live):
                continue
            for results in placing.runs(self.view, group.results, live, self._sources):
                if maxima_in(results):
                    with self.context.edit(PROGRAM, results[-1].node) as edit:
                        replace_by_program(edit, self.lifter, results, live)
        self._report_misses(self._live({}))

    def _live(self, results: dict[Node, Result], search: bool = False) -> set[Node]:
        """The nodes that are still needed once these results come from programs."""
        view, live = self.view, set()
        for node in reversed(view.graph.nodes):
            is_pure = view.effects.is_pure(node) or name_of(node) in ("one_hot", "arange")
            if op_of(node) is Op.QUERY or (is_pure and node not in live):
                continue
            live.add(node)
            if search and (result := self._result(node)):
                results[node] = result
            live.update(self._sources([results[node]]) if node in results else node.all_input_nodes)
        return live

    def _result(self, node: Node) -> Result | None:
        view = self.view
        if tensor_of(node) is None or node in view.effects.watched or view.effects.obstacle(node):
            return None
        # Whoever asks for this value may be given any copy of it, so all copies must be alike.
        gets_a_gradient = not self.without_gradient.issuperset([node, *view[node].holders])
        try:
            return result_of(self.lifter, node, self.lengths, gets_a_gradient)
        except Misaligned:
            if self.lifter.sees_through_slices:
                raise
            self.refusals[node] = Refusal("its operands do not have the same rows")
        except Refusal as refusal:
            self.refusals[node] = refusal
        return None

    def _operands(self, results: list[Result]) -> list[Operand]:
        slots = assembly.slots_of(self.lifter, [r.traced.expr for r in results])
        return [self.lifter.operands[slot] for slot in slots]

    def _sources(self, results: list[Result]) -> list[Node]:
        values = (value for operand in self._operands(results) for value in operand.values)
        return [max(value.holders) for value in values if value.holders]

    def _grouped(self, results: list[Result]) -> list[_Group]:
        groups: list[_Group] = []
        for result in results:
            slots = assembly.slots_of(self.lifter, [result.traced.expr])
            wide = {slot for slot in slots if self.lifter.operands[slot].shape is Shape.WIDE}
            own = _Group([result], wide)
            for other in [group for group in groups if group.wide & own.wide]:
                groups.remove(other)
                merged = sorted(other.results + own.results, key=lambda r: r.node)
                own = _Group(merged, own.wide | other.wide)
            groups += [own] if own.wide else []
        return groups

    def _picks_from_a_copy(self, result: Result, live: set[Node]) -> bool:
        """Whether it is an element of a value that the graph has too, and may compare it with."""
        if result.value.op not in (Op.AMAX, Op.AMIN, Op.GATHER, Op.INDEX):
            return False
        inside = agreement.rounded_inside([result.like], self.lifter.operand_values)
        return not inside.isdisjoint(live)

    def _is_as_fast_in_inductor(self, group: _Group) -> bool:
        """A bare logsumexp with no gradient, over rows that stay in the first cache."""
        return all(
            self.view[r.node].op is Op.LOGSUMEXP
            and not r.traced.is_differentiable
            and fakes.size_hint((r.like.shape or ())[r.dim]) <= _CACHED_ROW
            for r in group.results
        )

    def _is_needed_whole(self, group: _Group, live: set[Node]) -> bool:
        """Whether one of its softmaxes has to exist at full size anyway."""
        values = (
            v for x in maxima_in(group.results) for v in self.lifter.softmax_values.get(x, ())
        )
        needed = [node for value in values for node in value.holders if node in live]
        for node in needed[:1]:
            self._report(node, live - {r.node for r in group.results}, is_a_loss=True)
        return bool(needed)

    def _report_misses(self, live: set[Node]) -> None:
        for node in self.softmaxes:
            if node in live and op_of(node) is not Op.AMAX and node not in self.reported:
                self._report(node, live)

    def _report(self, softmax: Node, live: set[Node], is_a_loss: bool = False) -> None:
        """Names what keeps a softmax whole. Attention and plain probabilities are no losses."""
        self.reported.add(softmax)

        def is_elementwise(node: Node) -> bool:
            return node in live and parsed_op(node) in _ELEMENTWISE and tensor_of(node) is not None

        cone = list(walk([softmax], lambda node: filter(is_elementwise, node.users), None))
        ends = [u for node in cone for u in node.users if u in live and not is_elementwise(u)]
        refusal = next((self.refusals[n] for n in (softmax, *ends) if n in self.refusals), None)
        if obstacle := self.view.effects.obstacle(softmax.all_input_nodes[0]):
            size = fakes.size_hint(example_of(softmax.all_input_nodes[0]).numel()) * 4 / 2**20
            hint = "give this rank the whole vocabulary as a plain tensor"
            refusal = Refusal(f"{obstacle}. That keeps {size:.0f} MB of it whole", hint)
        blockers = [n for n in ends if op_of(n) not in (Op.SUM, Op.MEAN, Op.LOSS, *table.LOSSES)]
        is_attention = any(op_of(n) in table.LAYERS | table.RANDOM for n in ends)
        is_returned = all(n.op == "output" for n in ends)
        is_a_reduction = op_of(softmax) in (Op.LOGSUMEXP, Op.CROSS_ENTROPY)
        if refusal is None and (
            is_a_reduction or (not is_a_loss and (is_attention or is_returned))
        ):
            return
        if refusal is None:
            unknown = [n for n in cone if self.lifter.is_input(self.view[n]) and n is not softmax]
            stop = next(iter(unknown + blockers + ends), softmax)
            name = callee_text(stop)
            reason = "it is also returned" if stop.op == "output" else f"{name} needs it whole"
            refusal = Refusal(reason, "take only sums, maxima and picks by label from it")
        reason = f"this softmax is not part of a row program, because {refusal.reason}"
        self.context.missed(PROGRAM, softmax, Refusal(reason, refusal.hint))
