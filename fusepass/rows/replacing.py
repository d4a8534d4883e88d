"""Puts one call of a row program in the place of its results, and reports it."""

import math
import operator
from dataclasses import replace

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph import source
from fusepass.graph.discards import Masking
from fusepass.graph.liveness import Liveness
from fusepass.graph.names import example_of
from fusepass.graph.refusals import LimitReached, Refusal
from fusepass.rows import assembly, calculus, discards, placing, sites
from fusepass.rows import expressions as ex
from fusepass.rows.expressions import TRUE, Expr
from fusepass.rows.frames import RowLayout
from fusepass.rows.lifting import Lifter
from fusepass.rows.operators import KEEP_LIVE, ROW_PROGRAM
from fusepass.rows.program import Input, RowProgram, Schedule
from fusepass.rows.results import Result
from fusepass.rules.context import Edit
from fusepass.rules.rows import DISCARDED, PROGRAM
from fusepass.rules.where.branches import BRANCH
from fusepass.rules.where.edges import edge_rule_for

# A GPU gives each row's forward to one multiprocessor, so few rows of this length leave it idle.
_LONGEST_LONE_ROW, _FEWEST_LONG_ROWS = 1 << 20, 64


def replace_by_program(edit: Edit, lifter: Lifter, results: list[Result], live: set[Node]) -> None:
    """The call goes at the last result. `live` holds the nodes that are still needed after that."""
    view, inserted = edit.context.view, edit.changes.inserted
    _check_it_fills_the_device(results[0])
    moved = placing.users_to_move(results, live)
    maskings = [_maskings_of(lifter, result, live) for result in results]
    kept = [_kept_rows(lifter, *pair) for pair in zip(results, maskings, strict=True)]
    traced = [
        calculus.select(rows or TRUE, result.traced, calculus.constant(0), guards=True)
        for result, rows in zip(results, kept, strict=True)
    ]
    program, operands, twin = assembly.program_of(lifter, results, traced, kept)
    with placing.with_gradients(view, any(each.is_differentiable for each in traced)):
        rows = RowLayout(view, operands[0].build)
        others = (view.clone_if_overwritten_later(each.build(rows)) for each in operands[1:])
        inputs = [rows.logits, *others]
        kinds = (Input(o.shape, example_of(n).dtype) for o, n in zip(operands, inputs, strict=True))
        program = replace(program, inputs=tuple(kinds))
        assembly.check_sizes(program, list(map(example_of, inputs)))
        place = source.location(edit.node)
        site = sites.site_for(program.to_text(), twin, place)
        program = replace(program, settings=program.settings._replace(site=site.name))
        call = view.insert(ROW_PROGRAM, program.to_text(), inputs)
        new = [_finished(lifter, rows, call, *pair) for pair in enumerate(results)]
    read = {n for node in inserted for n in node.all_input_nodes}
    if not read.isdisjoint([*moved, *(result.node for result in results)]):
        raise Refusal("a mask on its gradient is computed from one of its own results")
    _report(edit, lifter, program, results, rows.logits)
    edit.context.sites.append((site.name, place))
    for node in moved:
        view.cursor.prepend(node)
    for result, node in zip(results, new, strict=True):
        view.replace(result.node, node, [u for u in result.node.users if u in live or u in moved])
        view.assume_equal(node, result.node)  # a later program may read this result
    live.update(inserted)
    for masking in dict.fromkeys(each for found in maskings for each in found):
        discards.select_after(view, masking)


def _check_it_fills_the_device(result: Result) -> None:
    logits = result.like.example
    assert logits is not None
    length = fakes.size_hint(logits.size(result.dim))
    rows = fakes.size_hint(logits.numel()) // length
    if not fakes.is_on_cpu(logits) and length > _LONGEST_LONE_ROW and rows < _FEWEST_LONG_ROWS:
        raise Refusal("its rows are too few to fill a GPU, and Inductor can split each of them")


def _finished(lifter: Lifter, rows: RowLayout, call: Node, index: int, result: Result) -> Node:
    """From the program's number for each row to the node that the user computed."""
    view = rows.view
    flat = rows.gathered(view.insert(operator.getitem, call, index), result.frame)
    if lifter.guards and result.traced.is_differentiable:
        flat = view.insert(KEEP_LIVE, flat)
    shaped = view.insert("reshape", flat, rows.shape(result.like, result.dim))
    return view.conform(view.insert("clone", result.finish(rows, shaped)), result.node)


def _maskings_of(lifter: Lifter, result: Result, live: set[Node]) -> list[Masking]:
    """Later maths may make NaN of the 0 in a row that is not read, so that needs its guards."""
    context, shape, own = lifter.context, result.like.shape or (), example_of(result.node).shape
    is_per_row = fakes.known(math.prod(own) * shape[result.dim] == math.prod(shape))
    # Whoever asks for this value may be given any copy of it, and so must find every row in each.
    has_a_copy = any(n in live and n is not result.node for n in context.view[result.node].holders)
    if has_a_copy or not (is_per_row and lifter.guards and context.allows(BRANCH)):
        return []
    read_by_programs = {node for value in lifter.operand_values for node in value.holders}
    try:
        found = discards.maskings_of(context.view, result.node, live, read_by_programs)
    except LimitReached as limit:  # the program is still worth having
        context.missed(DISCARDED, result.node, limit)
        return []
    # A select gives the same value whatever it discards. A product with a NaN does not.
    return [] if any(each.is_product and each.user in context.tested for each in found) else found


def _kept_rows(lifter: Lifter, result: Result, maskings: list[Masking]) -> Expr | None:
    """An input that is 0 in the rows that a slice leaves out or a later mask discards."""
    view, masking = lifter.context.view, next(iter(maskings), None)

    def kept(rows: RowLayout) -> Node:
        if masking is None:
            return rows.insert(torch.ones_like, rows.positions(result.frame))
        liveness = Liveness(view, discards.hoister_for(view, result.node))
        return liveness.emit(masking.live(liveness))

    if masking is None and not result.frame.steps:
        return None
    key = masking and (view.read(masking.mask, masking.user), masking.keeps_nonzero)
    return lifter.per_row((), result.frame, kept, key).expr


def _report(
    edit: Edit, lifter: Lifter, program: RowProgram, results: list[Result], logits: Node
) -> None:
    schedule = Schedule(program, tuple(i for i, x in enumerate(program.gradients) if x))
    shape = list(map(fakes.size_hint, example_of(logits).shape))
    passes = "once" if len(schedule.passes) == 1 else f"{len(schedule.passes)} times"
    backward = f", saves {len(schedule.saved)} numbers a row, and reads it once backward"
    summary = (
        f"A row program over {math.prod(shape[:-1])} x {shape[-1]} reads each row {passes} "
        f"forward{backward if schedule.wanted else ''}. No softmax exists at full size."
    )
    edit.report(rule=replace(PROGRAM, summary=summary))
    if program.live is not TRUE and lifter.guards:
        edit.report(rule=DISCARDED)
    parts = ex.ordered(r.traced.expr for r in results if r.traced.is_differentiable)
    for value in filter(None, map(lifter.with_flat_edges.get, parts)):
        edit.report(rule=edge_rule_for(value), old=value.node)
