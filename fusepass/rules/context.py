"""What a pass is given: the view, the rules that may apply, and the one way to edit and report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch.fx import Graph, Node

from fusepass.graph import downstream, printing, source
from fusepass.graph.composites import Composite
from fusepass.graph.editor import Transaction
from fusepass.graph.names import tensor_of
from fusepass.graph.origins import RULE, mark_as_rewritten
from fusepass.graph.refusals import Refusal
from fusepass.graph.view import View
from fusepass.log import headline, logger, warn_once
from fusepass.options import Options
from fusepass.patterns import Changes, Rule
from fusepass.reporting.findings import Findings, Miss, Rewrite

EditKey = tuple[str | None, source.Place]  # a rule's name, or None for any, and a line


@dataclass(frozen=True)
class Surroundings:
    """What a graph's caller does with it."""

    grad_enabled: bool = True
    assume_gradients: bool = False  # any floating input may need a gradient
    runs_kernels: bool = False  # it is compiled now, in this process
    any_order: bool = False  # ordinary autograd runs it, so a gradient may be differentiated
    outputs_tested: bool = False
    outputs_near_a_pole: bool = False
    shows_shares: bool = False  # some graph takes a rank's own share of a partial DTensor
    is_a_body: bool = False  # of a checkpoint or the like, so its inputs may have been computed


@dataclass
class Replacement:
    """What a report shows as code. That is printed once the composites in it have been lowered."""

    position: int  # among the rewrites
    old: Node
    new: Node
    inserted: list[Node]


@dataclass
class Context:
    graph: Graph
    surroundings: Surroundings
    options: Options
    # The edits that an earlier attempt could not place on this graph's DTensors, and why.
    misplaced: dict[EditKey, Refusal] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)
    # The nodes that reach a test for NaN, and those that reach a singular operation.
    tested: set[Node] = field(default_factory=set)
    near_a_pole: set[Node] = field(default_factory=set)
    composites: list[Node] = field(default_factory=list)  # that have yet to be lowered
    unprinted: list[Replacement] = field(default_factory=list)
    # The row programs, each by the name of its site, which may report a failure at run time.
    sites: list[tuple[str, source.Place]] = field(default_factory=list)

    @cached_property
    def view(self) -> View:
        around = self.surroundings
        view = View(self.graph, around.grad_enabled, around.assume_gradients)
        view.any_order, view.is_a_body = self.any_order, around.is_a_body
        if not self.options.kernels:
            # On ordinary autograd one result may be differentiated in another, so no rule may
            # read past a result that needs a gradient.
            returned = self.graph.output_node().all_input_nodes
            computed = (node for node in returned if node.op.startswith("call"))
            view.effects.exposed = {
                n for n in computed if getattr(tensor_of(n), "requires_grad", 0)
            }
        return view

    @cached_property
    def any_order(self) -> bool:
        """Whether a gradient through this graph may itself be differentiated."""
        names = (getattr(node.target, "__name__", None) for node in self.graph.nodes)
        takes_a_gradient = not {"grad", "_grad_increment_nesting"}.isdisjoint(names)
        return self.surroundings.any_order or not self.options.kernels or takes_a_gradient

    def find_observers(self) -> None:
        """This runs before the rules add tests and divisions of their own."""
        graph, effects, around = self.graph, self.view.effects, self.surroundings
        feeding = downstream.feeding
        self.tested = feeding(graph, effects, downstream.tested_for_nan, around.outputs_tested)
        self.near_a_pole = feeding(
            graph, effects, downstream.near_a_pole, around.outputs_near_a_pole
        )

    def allows(self, rule: Rule) -> bool:
        if rule.name in self.options.exclude or rule.family in self.options.exclude:
            return False
        return rule.is_strict or not self.options.strict

    def check_unobserved(self, rule: Rule, node: Node) -> None:
        """Refuses a rewrite that could move a NaN or inf which somebody relies on."""
        if rule.changes in (Changes.SPEED, Changes.GRADIENTS):
            return
        if node in self.tested and (rule.changes is Changes.VALUES or node in self.near_a_pole):
            raise Refusal(
                "the result is later tested for NaN or inf, and a repair would change that test",
                "remove the test, or write the safe form by hand",
            )
        if self.options.strict and node in self.near_a_pole:
            raise Refusal(
                "a more accurate value could move a later NaN or inf, and numerics is strict"
            )

    @contextmanager
    def edit(self, rule: Rule, node: Node) -> Iterator["Edit"]:
        """A transaction with the cursor at the node. It is undone unless it is committed.

        A refusal in it becomes a miss, and any other error one warning as well.
        """
        self.view.cursor = node
        with self.view.transaction() as changes:
            try:
                yield Edit(self, rule, node, changes)
            except Refusal as refusal:
                self.missed(rule, node, refusal)
            except Exception as error:
                logger.debug("rule %s failed", rule.name, exc_info=True)
                problem = headline(error)
                warn_once(rule.name, f"skipped the rule {rule.name}, which failed with {problem}")
                self.missed(rule, node, Refusal(f"the rule failed with {problem}"))

    def missed(self, rule: Rule, node: Node, refusal: Refusal) -> None:
        file, line = source.location(node)
        miss = Miss(rule.name, rule.family, file, line, refusal.reason, refusal.hint)
        self.findings.misses.append(miss)

    def adopt(self, inserted: list[Node], old: Node) -> None:
        """What is known about a node's readers also holds for the nodes that replace it."""
        for node in inserted:
            mark_as_rewritten(node)
        for observed in (self.tested, self.near_a_pole):
            if old in observed:
                observed.update(inserted)
        self.composites += [node for node in inserted if isinstance(node.target, Composite)]

    def print_replacements(self) -> None:
        rewrites = self.findings.rewrites
        for each in self.unprinted:
            before, after = printing.before_and_after(each.old, each.new, set(each.inserted))
            rewrites[each.position] = replace(
                rewrites[each.position],
                before=printing.as_python(before),
                after=printing.as_python(after),
                before_graph=printing.steps(before),
                after_graph=printing.steps(after),
            )
        self.unprinted.clear()


@dataclass
class Edit:
    context: Context
    rule: Rule
    node: Node
    changes: Transaction

    def commit(self) -> None:
        """Keeps the changes, and reports nothing."""
        if self.changes.is_committed:
            return
        misplaced, inserted = self.context.misplaced, self.changes.inserted
        for place in dict.fromkeys(map(source.location, inserted)) if misplaced else ():
            if refusal := misplaced.get((self.rule.name, place)) or misplaced.get((None, place)):
                raise refusal
        for node in inserted:
            node.meta[RULE] = self.rule.name
        self.changes.is_committed = True
        self.context.adopt(inserted, self.node)

    def report(
        self, new: Node | None = None, rule: Rule | None = None, old: Node | None = None
    ) -> None:
        """Commits, and reports a rewrite. With `new`, the report shows the new code beside the old.

        The rule and the old node are the edit's own unless they are given.
        """
        self.commit()
        context, rule, old = self.context, rule or self.rule, old or self.node
        rewrites, place = context.findings.rewrites, source.location(old)
        if new is not None:
            context.unprinted.append(Replacement(len(rewrites), old, new, self.changes.inserted))
        rewrites.append(Rewrite(rule.name, rule.family, rule.effect, *place, "", "", rule.summary))
        if not context.composites:
            context.print_replacements()
