"""Decides which results of a graph come from row programs, and says why the others do not.

Going back from the outputs, each node that can be a per-row result is lifted. Results that read
the same logits form a group. A group becomes a program unless one of its softmaxes has to exist at
full size anyway.
"""

import math
from dataclasses import dataclass, field

from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph import source, table
from fusepass.graph.calls import parsed_op
from fusepass.graph.downstream import elements_read_by, without_gradient
from fusepass.graph.names import callee_text, example_of, op_of, tensor_of
from fusepass.graph.origins import is_ours
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.graph.walking import walk
from fusepass.rows import agreement, assembly, cancelling, pairs, placing
from fusepass.rows.copies import may_be_told_apart
from fusepass.rows.lifting import Lifter, Misaligned, Operand
from fusepass.rows.program import Shape
from fusepass.rows.replacing import replace_by_program
from fusepass.rows.results import Result, maxima_in, result_of
from fusepass.rows.stand_ins import StandIns
from fusepass.rows.unfused import report_unfused_losses
from fusepass.rules.context import Context
from fusepass.rules.rows import DISCARDED, HEAD, PROGRAM, is_possible, row_length

Lengths = dict[Node, fakes.Size]  # of the rows of each softmax
_CACHED_ROW = 4096
_MOST_COPIES = 4  # Each takes three or four matmuls, where the whole matrix takes three in all.
_ELEMENTWISE = (*table.POINTWISE, Op.RESHAPE, Op.PERMUTE)


def fuse_rows(context: Context) -> None:
    if not is_possible(context):
        return
    softmaxes = {n: length for n in context.graph.nodes if (length := row_length(n)) is not None}
    matrices = pairs.score_matrices(context)
    if first := [*softmaxes, *matrices]:
        # Each program is an edit of its own. This one turns a failure of the search into a miss.
        with context.edit(PROGRAM, first[0]):
            while (search := _planned(context, softmaxes, matrices)).kept_whole:
                matrices = [node for node in matrices if node not in search.kept_whole]
                for node, refusal in search.kept_whole.items():
                    context.missed(HEAD, node, refusal)
            search.replace()
    report_unfused_losses(context)


def _planned(context: Context, softmaxes: Lengths, matrices: list[Node]) -> "_Search":
    try:
        return _Search(StandIns(context, matrices), softmaxes, sees_through_slices=True)
    except Misaligned:
        return _Search(StandIns(context, matrices), softmaxes, sees_through_slices=False)


@dataclass
class _Group:
    """Results that share their logits."""

    results: list[Result] = field(default_factory=list)
    wide: set[int] = field(default_factory=set)


class _Search:
    """A plan, which changes nothing that the graph computes until `replace` is called."""

    def __init__(self, stand_ins: StandIns, softmaxes: Lengths, sees_through_slices: bool) -> None:
        self.stand_ins, self.softmaxes = stand_ins, softmaxes
        self.context, self.view = stand_ins.context, stand_ins.view
        self.without_gradient = without_gradient(self.view)
        sides = (size for node in stand_ins.matrices for size in example_of(node).shape)
        self.lengths = set(map(str, [*softmaxes.values(), *sides]))
        self.lifter = Lifter(stand_ins, self.context.allows(DISCARDED), sees_through_slices)
        self.refusals: dict[Node, Refusal] = {}
        self.reported: set[Node] = set()
        self.respelled = stand_ins.unstored_masks()  # nodes, each with its stand-in
        self.groups, self.live = self._plan()
        # The score matrices that would exist whole in spite of their programs, and why.
        self.kept_whole = {n: why for n in stand_ins.matrices if (why := self._why_whole(n))}

    def _plan(self) -> tuple[list[_Group], set[Node]]:
        found: dict[Node, Result] = {}
        self._live(found, search=True)
        while True:
            groups = [g for g in self._grouped(list(found.values())[::-1]) if self._pays(g.results)]
            chosen = {r.node: r for group in groups for r in group.results}
            self.respelled = {
                old: new
                for old, new in self.respelled.items()
                if self.stand_ins.matrices or not chosen.keys().isdisjoint(new.all_input_nodes)
            }
            live = self._live(chosen)
            left_out = [node for node, r in chosen.items() if self._picks_from_a_copy(r, live)]
            if not left_out:
                return groups, live
            found = {node: r for node, r in found.items() if node not in left_out}

    def replace(self) -> None:
        view, live = self.view, self.live
        groups = [g for g in self.groups if not self._is_better_in_inductor(g)]
        for old, new in self.respelled.items() if groups else ():
            with self.context.edit(PROGRAM, old) as edit:
                new = view.insert("clone", new)
                is_a_view = parsed_op(old) is Op.SLICE  # Nobody sees the strides of a diagonal.
                new = view.cast_like(new, old) if is_a_view else view.conform(new, old)
                view.replace(old, new)
                view.assume_equal(new, old)
                live.update(edit.changes.inserted)
                edit.commit()
        self.respelled = {}
        for group in groups:
            for results in placing.runs(view, group.results, live, self._sources):
                if self._pays(results):
                    with self.context.edit(PROGRAM, results[-1].node) as edit:
                        replace_by_program(edit, self.lifter, results, live)
        self._report_misses(self._live({}))

    def _pays(self, results: list[Result]) -> bool:
        """Whether a program for them would keep a softmax or a score matrix from existing."""
        return bool(maxima_in(results) or self._matrices_in(results))

    def _matrices_in(self, results: list[Result]) -> list[Node]:
        """With one entry for each copy."""
        products, operands = self.stand_ins.products, self._operands(results)
        return [products[x] for each in operands for x in each.values if x in products]

    def _why_whole(self, scores: Node) -> Refusal | None:
        size = fakes.size_hint(example_of(scores).numel()) * example_of(scores).itemsize / 2**20
        whole = f"{size:.0f} MB of scores exist whole, because"
        copies = [x.node for x, source in self.stand_ins.products.items() if source is scores]
        if not self.live.isdisjoint([scores, *copies]):
            readers = pairs.readers_of_whole(scores)
            if refusal := next((self.refusals[n] for n in readers if n in self.refusals), None):
                return Refusal(f"{whole} {refusal.reason}", refusal.hint)
            needed = [n for n in readers if n in self.live and n not in self._chosen()]
            stop = next((n for n in needed if parsed_op(n) not in _ELEMENTWISE), scores)
            why = "they are returned" if stop.op == "output" else f"{callee_text(stop)} needs them"
            return Refusal(f"{whole} {why}", "take only sums, maxima and picks by label from them")
        runs = (placing.runs(self.view, g.results, self.live, self._sources) for g in self.groups)
        count = sum(self._matrices_in(run).count(scores) for each in runs for run in each)
        count += scores in self.stand_ins.picked_from
        # A diagonal that reaches a program from outside it will come from an earlier call.
        sources = (node for group in self.groups for node in self._sources(group.results))
        is_copied = count > 1 or scores in walk(sources, elements_read_by, None)
        split = self.stand_ins.split_softmaxes(self.live)
        if may_be_told_apart(self.view, scores, is_copied, split):
            return Refusal(f"{whole} a score may be compared with a copy, or cancel one")
        if count > _MOST_COPIES:
            return Refusal(f"{whole} they would be computed {count} times")
        return None

    def _chosen(self) -> set[Node]:
        return {result.node for group in self.groups for result in group.results}

    def _live(self, results: dict[Node, Result], search: bool = False) -> set[Node]:
        """The nodes that are still needed once these results come from programs."""
        view, live = self.view, set()
        node = view.graph.output_node().next
        while (node := node.prev).op != "root":  # The search inserts nodes just before this one.
            if op_of(node) is Op.QUERY or (view.effects.may_be_erased(node) and node not in live):
                continue
            live.add(node)
            if search and (result := self._result(node)):
                results[node] = result
            if node in results:
                live.update(self._sources([results[node]]))
            elif node in self.respelled:
                live.add(self.respelled[node])
            else:  # A matrix may stay in the graph for its dtype's sake, and is never computed.
                reads = elements_read_by(node) if self.stand_ins.matrices else node.all_input_nodes
                live.update(reads)
        return live

    def _result(self, node: Node) -> Result | None:
        view = self.view
        if tensor_of(node) is None or node in view.effects.watched or view.effects.obstacle(node):
            return None
        # Whoever asks for this value may be given any copy of it, so all copies must be alike.
        gets_a_gradient = not self.without_gradient.issuperset([node, *view[node].holders])
        try:
            if other := self.stand_ins.outside(node, self.lengths):
                view.cursor = node
                self.respelled[node] = view.holder(other)
                if not gets_a_gradient:
                    behind = walk([self.respelled[node]], _emitted_inputs, None)
                    self.without_gradient.update(filter(is_ours, behind))
                return None
            if view.effects.is_an_alias(node):
                return None  # It must go on sharing the memory of its operand, which is the result.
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
        sources = []
        for value in values:  # A head takes in a copy of a product, and so needs only its operands.
            is_copied = value in self.stand_ins.products
            own = [max(x.holders) for x in agreement.held_parts(value)]
            sources += own[0].all_input_nodes if is_copied else own
        return sources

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
        if result.value.op not in agreement.PICKS:
            return False
        inputs = self.lifter.operand_values
        if not agreement.rounded_inside([result.like], inputs).isdisjoint(live):
            return True
        return agreement.meets_a_repeated_formula(
            self.view, result.node, result.like, inputs, self.respelled
        )

    def _is_better_in_inductor(self, group: _Group) -> bool:
        if self._matrices_in(group.results):
            return False
        is_partial = self._is_needed_whole(group, self.live) or self._is_half_a_loss(group)
        return self._is_as_fast_in_inductor(group) or is_partial or self._is_picked_in_halves(group)

    def _is_picked_in_halves(self, group: _Group) -> bool:
        """Whether a pick outside the program shares a half's gradient with it. Eager lets the two
        shares cancel in float32, where they would each be rounded first.
        """
        inputs, likes = self.lifter.operand_values, (result.like for result in group.results)
        trained = self.live - self._chosen() - self.without_gradient
        if not cancelling.is_picked_behind_a_half(likes, inputs, trained):
            return False
        reason = "a pick outside this loss would cancel its gradient only after rounding to a half"
        self.context.missed(PROGRAM, group.results[-1].node, Refusal(reason))
        return True

    def _is_half_a_loss(self, group: _Group) -> bool:
        """Whether another softmax of the same logits is trained outside any program. Inductor sums
        the two gradients as it writes them, and would otherwise get ours as one more tensor.
        """
        wide = (x for each in self._operands(group.results) for x in each.values)
        trained = {x for x in wide if x.differentiable and self.lifter.is_input(x)}
        for node in self.softmaxes.keys() & self.live - self._chosen() - self.without_gradient:
            value = self.view[node]
            if value.op is Op.AMAX or not value.differentiable or not value.args:
                continue
            logits = value.args[0].cone(lambda x: x.op in _ELEMENTWISE and x not in trained)
            if any(
                x in trained and x.example is not None and _is_as_large(x, value) for x in logits
            ):
                line = source.location(node)[1]
                reason = (
                    f"the softmax of the same logits at line {line} cannot join this loss's row "
                    "program, and half a program would cost more than it saves"
                )
                self.context.missed(PROGRAM, group.results[-1].node, Refusal(reason))
                return True
        return False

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


def _is_as_large(logits: Value, softmax: Value) -> bool:
    counts = (math.prod(map(fakes.size_hint, x.shape or ())) for x in (logits, softmax.args[0]))
    return next(counts) == next(counts)


def _emitted_inputs(node: Node) -> list[Node]:
    return node.all_input_nodes if is_ours(node) else []
