"""What a pass is given: the view, the rules that may apply, and somewhere to report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from torch.fx import Graph, Node

from fusepass.graph import downstream, source
from fusepass.graph.editor import INSERTED, ORIGIN, REWRITTEN, Refusal
from fusepass.graph.effects import Effects
from fusepass.graph.values import Value
from fusepass.graph.view import View
from fusepass.log import headline, logger, warn_once
from fusepass.options import Options
from fusepass.patterns import Changes, Rule
from fusepass.reporting.findings import Findings, Miss, Rewrite


@dataclass(frozen=True)
class Surroundings:
    """What a graph's caller does with it."""

    grad_enabled: bool = True
    assume_gradients: bool = False  # any floating input may need a gradient
    runs_kernels: bool = False  # it is compiled now, in this process
    outputs_tested: bool = False
    outputs_near_a_pole: bool = False


@dataclass
class Context:
    graph: Graph
    surroundings: Surroundings
    options: Options
    findings: Findings = field(default_factory=Findings)
    originals: dict[Value, tuple[Rule, Value]] = field(
        default_factory=dict
    )  # of what patterns wrote
    # The row programs, each by the name of its site, which may report a failure at run time.
    sites: list[tuple[str, source.Place]] = field(default_factory=list)

    def view(self) -> View:
        """A fresh view of the graph as it is now."""
        around = self.surroundings
        return View(self.graph, around.grad_enabled, around.assume_gradients)

    @cached_property
    def shared_view(self) -> View:
        """For the patterns and then the row programs, which read what the patterns declared."""
        return self.view()

    @cached_property
    def downstream(self) -> tuple[set[Node], set[Node]]:
        """The nodes that reach a test for NaN, and those that reach a singular operation."""
        graph, around = self.graph, self.surroundings
        effects = Effects(graph)
        return (
            downstream.feeding(graph, effects, downstream.tested_for_nan, around.outputs_tested),
            downstream.feeding(graph, effects, downstream.near_a_pole, around.outputs_near_a_pole),
        )

    def allows(self, rule: Rule) -> bool:
        if rule.name in self.options.exclude or rule.family in self.options.exclude:
            return False
        return rule.is_strict or not self.options.strict

    def check_unobserved(self, rule: Rule, node: Node) -> None:
        """Refuse a rewrite that could move a NaN or inf which somebody relies on."""
        if rule.changes in (Changes.SPEED, Changes.GRADIENTS):
            return
        is_tested, is_near_a_pole = (node in nodes for nodes in self.downstream)
        if is_tested and (rule.changes is Changes.VALUES or is_near_a_pole):
            raise Refusal(
                "the result is later tested for NaN or inf, and a repair would change that test",
                "remove the test, or write the safe form by hand",
            )
        if self.options.strict and is_near_a_pole:
            raise Refusal(
                "a more accurate value could move a later NaN or inf, and numerics is strict"
            )

    @contextmanager
    def attempt(self, rule: Rule, node: Node) -> Iterator[None]:
        """A refusal becomes a miss and a crash one warning. What was emitted is left unused."""
        try:
            yield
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

    def rewrote(
        self, rule: Rule, old: Node, new: Node, inserted: list[Node], is_spelled: bool = True
    ) -> None:
        for node in inserted:
            node.meta.setdefault(ORIGIN, INSERTED)
            node.meta["custom"] = node.meta.get("custom", {}) | {REWRITTEN: True}
        if not is_spelled:  # it has no spelling in plain PyTorch
            place = source.location(old)
            self.findings.rewrites.append(
                Rewrite(rule.name, rule.family, rule.effect, *place, "", "", rule.summary)
            )
            return
        after = source.with_anonymous_operands(source.cone(new, set(inserted).__contains__, 48))
        leaves = {n for node in after for n in node.all_input_nodes} - set(after)
        before = source.original_cone(old, leaves)
        self.findings.rewrites.append(
            Rewrite(
                rule.name,
                rule.family,
                rule.effect,
                *source.location(old),
                source.as_python(before),
                source.as_python(after),
                rule.summary,
                before_graph=source.steps(before),
                after_graph=source.steps(after),
            )
        )
