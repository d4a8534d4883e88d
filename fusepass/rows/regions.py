"""Finds the row programs of a graph, and puts one call in the place of each."""

import math
import operator
from dataclasses import dataclass, field, replace

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph import source, table
from fusepass.graph.calls import parse
from fusepass.graph.editor import Refusal
from fusepass.graph.names import example_of, name_of, op_of, tensor_of
from fusepass.graph.table import Op
from fusepass.graph.view import View
from fusepass.rows import agreement, assembly, calculus, discards, placing, sites
from fusepass.rows import expressions as ex
from fusepass.rows.expressions import TRUE, Expr, Fn
from fusepass.rows.frames import Rows
from fusepass.rows.lifting import Lifter, Misaligned, Operand
from fusepass.rows.operators import KEEP_LIVE, ROW_PROGRAM
from fusepass.rows.program import Input, RowProgram, Schedule, Shape
from fusepass.rows.results import Result, result_of
from fusepass.rules.context import Context
from fusepass.rules.rows import DISCARDED, PROGRAM, is_possible, row_length
from fusepass.rules.singular.edges import edge_rule_for
from fusepass.rules.where.branches import BRANCH

_CACHED_ROW = 4096
# A GPU gives each row's forward to one multiprocessor, so few rows of this length leave it idle.
_LONGEST_LONE_ROW, _FEWEST_LONG_ROWS = 1 << 20, 64


def fuse_rows(context: Context) -> None:
    view = context.shared_view
    softmaxes = {n: length for n in context.graph.nodes if (length := row_length(n)) is not None}
    if not softmaxes or not is_possible(context):
        return
    with context.attempt(PROGRAM, next(iter(softmaxes))):
        try:
            _Search(context, view, softmaxes, sees_through_slices=True).run()
        except Misaligned:
            _Search(context, view, softmaxes, sees_through_slices=False).run()


@dataclass
class _Group:
    """Results that share their logits."""

    results: list[Result] = field(default_factory=list)
    wide: set[int] = field(default_factory=set)


def _check_it_fills_the_device(result: Result) -> None:
    logits = result.like.example
    assert logits is not None
    length = fakes.size_hint(logits.size(result.dim))
    rows = fakes.size_hint(logits.numel()) // length
    if not fakes.is_on_cpu(logits) and length > _LONGEST_LONE_ROW and rows < _FEWEST_LONG_ROWS:
        raise Refusal("its rows are too few to fill a GPU, and Inductor can split each of them")


class _Search:
    def __init__(
        self,
        context: Context,
        view: View,
        softmaxes: dict[Node, fakes.Size],
        sees_through_slices: bool,
    ) -> None:
        self.context, self.view, self.softmaxes = context, view, softmaxes
        self.lengths = set(map(str, softmaxes.values()))
        self.lifter = Lifter(context, context.allows(DISCARDED), sees_through_slices)
        self.refusals: dict[Node, Refusal] = {}
        self.reported: set[Node] = set()

    def run(self) -> None:
        found: dict[Node, Result] = {}
        self._live(found, search=True)
        while True:
            groups = [g for g in self._grouped(list(found.values())[::-1]) if self._tops(g.results)]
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
                if self._tops(results):
                    with self.context.attempt(PROGRAM, results[-1].node):
                        self._replace(results, live)
        self._report_misses(self._live({}))

    def _live(self, results: dict[Node, Result], search: bool = False) -> set[Node]:
        """The nodes that are still needed once these results come from programs."""
        view, live = self.view, set()
        for node in reversed(view.graph.nodes):
            is_pure = parse(node) is not None or name_of(node) in ("one_hot", "arange")
            if op_of(node) is Op.QUERY or (
                is_pure and node not in live and node not in view.effects.writers
            ):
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
        try:
            return result_of(self.lifter, node, view[node], self.lengths)
        except Misaligned:
            if self.lifter.sees_through_slices:
                raise
            self.refusals[node] = Refusal("its operands do not have the same rows")
        except Refusal as refusal:
            self.refusals[node] = refusal
        return None

    def _operands(self, results: list[Result]) -> list[Operand]:
        return [
            self.lifter.operands[slot]
            for slot in assembly.slots_of(self.lifter, [r.traced.expr for r in results])
        ]

    def _sources(self, results: list[Result]) -> list[Node]:
        values = (value for operand in self._operands(results) for value in operand.values)
        return [value.holders[-1][0] for value in values if value.holders]

    def _tops(self, results: list[Result]) -> list[Expr]:
        return [x for x in ex.ordered(r.traced.expr for r in results) if x.fn is Fn.TOP]

    def _grouped(self, results: list[Result]) -> list[_Group]:
        groups: list[_Group] = []
        for result in results:
            slots = assembly.slots_of(self.lifter, [result.traced.expr])
            own = _Group(
                [result], {s for s in slots if self.lifter.operands[s].shape is Shape.WIDE}
            )
            for other in [group for group in groups if group.wide & own.wide]:
                groups.remove(other)
                own = _Group(
                    sorted(other.results + own.results, key=lambda r: r.node), own.wide | other.wide
                )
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
            v for top in self._tops(group.results) for v in self.lifter.wide_values.get(top, ())
        )
        needed = [node for value in values for node, _ in value.holders if node in live]
        for node in needed[:1]:
            self._report(node, live - {r.node for r in group.results}, is_a_loss=True)
        return bool(needed)

    def _replace(self, results: list[Result], live: set[Node]) -> None:
        view = self.view
        view.cursor, first_new = results[-1].node, len(view.inserted)
        _check_it_fills_the_device(results[0])
        moved = placing.users_to_move(view, results, live)
        masks = [self._discards_of(result, live) for result in results]
        kept = [self._kept_rows(*pair) for pair in zip(results, masks, strict=True)]
        traced = [
            calculus.select(rows or TRUE, result.traced, calculus.constant(0), guards=True)
            for result, rows in zip(results, kept, strict=True)
        ]
        program, operands, twin = assembly.program_of(self.lifter, results, traced, kept)
        with placing.with_gradients(view, any(each.is_differentiable for each in traced)):
            logits = operands[0].build(None)  # type: ignore[arg-type]
            rows = Rows(view, logits)
            inputs = [logits, *(view.stable(operand.build(rows)) for operand in operands[1:])]
            kinds = (
                Input(o.shape, example_of(n).dtype) for o, n in zip(operands, inputs, strict=True)
            )
            program = replace(program, inputs=tuple(kinds))
            assembly.check_sizes(program, list(map(example_of, inputs)))
            place = source.location(results[-1].node)
            site = sites.site_for(program.to_text(), twin, place)
            program = replace(program, settings=program.settings._replace(site=site.name))
            call = view.insert(ROW_PROGRAM, program.to_text(), inputs)
            new = []
            for index, result in enumerate(results):
                flat = rows.gathered(view.insert(operator.getitem, call, index), result.frame)
                if self.lifter.guards and result.traced.is_differentiable:
                    flat = view.insert(KEEP_LIVE, flat)
                shaped = view.insert("reshape", flat, rows.shape(result.like, result.dim))
                new.append(
                    view.conform(view.insert("clone", result.finish(rows, shaped)), result.node)
                )
        read = {n for node in view.inserted[first_new:] for n in node.all_input_nodes}
        if not read.isdisjoint([*moved, *(result.node for result in results)]):
            raise Refusal("a mask on its gradient is computed from one of its own results")
        self._announce(program, results, new[-1], logits, view.inserted[first_new:])
        self.context.sites.append((site.name, place))
        for node in moved:
            view.cursor.prepend(node)
            view.effects.position[node] = view.position
        for result, node in zip(results, new, strict=True):
            view.replace(result.node, node, lambda user: user in live or user in moved)
            view.alias(node, result.node)
            view[node].holders.append((node, view.effects.version_created(node)))
        for discard in dict.fromkeys(each for found in masks for each in found):
            discards.make_select(view, discard)
        live.update(view.inserted[first_new:])

    def _discards_of(self, result: Result, live: set[Node]) -> list[discards.Discard]:
        """Later maths may make NaN of the 0 in a row that is not read, so it needs its guards."""
        shape, own = result.like.shape or (), example_of(result.node).shape
        is_per_row = fakes.known(math.prod(own) * shape[result.dim] == math.prod(shape))
        if not (is_per_row and self.lifter.guards and self.context.allows(BRANCH)):
            return []
        read_by_programs = {n for value in self.lifter.operand_values for n, _ in value.holders}
        found = discards.discards_of(self.view, result.node, live, read_by_programs)
        # A select gives the same value whatever it discards. A product with a NaN does not.
        products = (each.user for each in found if op_of(each.user) is Op.MUL)
        return [] if any(map(self.lifter.is_tested, products)) else found

    def _kept_rows(self, result: Result, found: list[discards.Discard]) -> Expr | None:
        """An input that is 0 in the rows that a slice leaves out or a later mask discards."""

        def kept(rows: Rows) -> Node:
            if not found:
                return rows.insert(torch.ones_like, rows.positions(result.frame))
            mask = discards.at_cursor(rows.view, found[0].mask, found[0].user)
            return rows.insert(operator.ne if found[0].keeps_nonzero else operator.eq, mask, 0)

        if not found and not result.frame.steps:
            return None
        mask = found and (self.view.read(found[0].mask, found[0].user), found[0].keeps_nonzero)
        return self.lifter.per_row((), result.frame, kept, mask or None).expr

    def _announce(
        self,
        program: RowProgram,
        results: list[Result],
        new: Node,
        logits: Node,
        inserted: list[Node],
    ) -> None:
        schedule = Schedule(program, tuple(i for i, x in enumerate(program.gradients) if x))
        shape = list(map(fakes.size_hint, example_of(logits).shape))
        softmaxes = len(self._tops(results))
        passes = "once" if len(schedule.passes) == 1 else f"{len(schedule.passes)} times"
        backward = f", saves {len(schedule.saved)} numbers a row, and reads it once backward"
        summary = (
            f"A row program over {math.prod(shape[:-1])} x {shape[-1]} reads each row {passes} "
            f"forward{backward * bool(schedule.wanted)}. No softmax exists at full size, which "
            f"saves {softmaxes * math.prod(shape) * 4 / 2**20:.1f} MB over eager."
        )
        old = results[-1].node
        self.context.rewrote(
            replace(PROGRAM, summary=summary), old, new, inserted, is_spelled=False
        )
        if program.live is not TRUE and self.lifter.guards:
            self.context.rewrote(DISCARDED, old, new, [], is_spelled=False)
        parts = ex.ordered(r.traced.expr for r in results if r.traced.is_differentiable)
        for value in filter(None, map(self.lifter.flattened.get, parts)):
            assert value.node is not None
            self.context.rewrote(edge_rule_for(value), value.node, new, [], is_spelled=False)

    def _report_misses(self, live: set[Node]) -> None:
        for node in self.softmaxes:
            if node in live and op_of(node) is not Op.AMAX and node not in self.reported:
                self._report(node, live)

    def _report(self, softmax: Node, live: set[Node], is_a_loss: bool = False) -> None:
        """Names what keeps a softmax whole. Attention and plain probabilities are no losses."""
        self.reported.add(softmax)
        cone: list[Node] = [softmax]
        ends: list[Node] = []
        for node in cone:
            for user in (user for user in node.users if user in live and user not in cone):
                call, tensor = parse(user), tensor_of(user)
                is_carried = call and call.op in (*table.POINTWISE, Op.RESHAPE, Op.PERMUTE)
                (cone if is_carried and tensor is not None else ends).append(user)
        refusal = next((self.refusals[n] for n in (softmax, *ends) if n in self.refusals), None)
        if obstacle := self.view.effects.obstacle(softmax.all_input_nodes[0]):
            size = fakes.size_hint(example_of(softmax.all_input_nodes[0]).numel()) * 4 / 2**20
            hint = "give this rank the whole vocabulary as a plain tensor"
            refusal = Refusal(f"{obstacle}. That keeps {size:.0f} MB of it whole", hint)
        blockers = [n for n in ends if op_of(n) not in (Op.SUM, Op.MEAN, Op.LOSS, *table.LOSSES)]
        is_attention = any(op_of(n) in (*table.LAYERS, Op.RANDOM) for n in ends)
        is_returned = all(n.op == "output" for n in ends)
        if refusal is None and (
            op_of(softmax) in (Op.LOGSUMEXP, Op.CROSS_ENTROPY)
            or (not is_a_loss and (is_attention or is_returned))
        ):
            return
        if refusal is None:
            unknown = [n for n in cone if self.lifter.is_input(self.view[n]) and n is not softmax]
            stop = next(iter(unknown + blockers + ends))
            name = name_of(stop) or getattr(stop.target, "__name__", str(stop.target))
            reason = "it is also returned" if stop.op == "output" else f"{name} needs it whole"
            refusal = Refusal(reason, "take only sums, maxima and picks by label from it")
        reason = f"this softmax is not part of a row program, because {refusal.reason}"
        self.context.missed(PROGRAM, softmax, Refusal(reason, refusal.hint))
