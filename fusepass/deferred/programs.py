"""Has the rules rewrite a recipe's graph, and keeps the result for the next such recipe."""

from functools import cached_property

from torch import Tensor
from torch.fx import GraphModule

from fusepass._torch import autograd, fakes
from fusepass._torch.modules import copy_graphs
from fusepass.deferred import chunking
from fusepass.deferred.agreement import Needs
from fusepass.deferred.gradients import Run, as_one_node
from fusepass.deferred.listings import Listing
from fusepass.deferred.sites import Site
from fusepass.engine.rewriting import Outcome, rewrite_module
from fusepass.graph.downstream import elements_read_by
from fusepass.graph.effects import Effects
from fusepass.graph.names import example_of, op_of, tensor_of
from fusepass.graph.table import Op
from fusepass.nonfinite.watch import Watch
from fusepass.reporting.findings import GraphRecord
from fusepass.rows.sites import SITES
from fusepass.rules.context import Surroundings

_MOST_PROGRAMS = 256  # for each site
_FEW_VALUES = 3  # A number that has had more values than this becomes an input.


class Program:
    """One fused head if the rules make that of the graph, and otherwise a loop over chunks."""

    def __init__(self, listing: Listing, needs: Needs, site: Site) -> None:
        self.site, self.needs, self.layers = site, needs, listing.layer_inputs
        self.by_row = [each.by_row for each in listing.inputs]
        self.is_a_total = listing.is_a_total
        self.module, self._on_logits = listing.graph(), listing.graph(from_logits=True)
        options, listeners = site.options, site.listeners
        record = GraphRecord("deferred", listing.places, before=_as_text(self.module, site))
        record.options = options
        finishes = [listener.begin(self.module, record) for listener in listeners]
        reports = [listener.add_origin for listener in listeners]
        # Only scalars are checked, as they are before a graph break: later code may mask the rest.
        self.watch = None
        if options.watch:
            self.watch = Watch(self.module, options, ends_at_a_break=True, report=reports)
        # The watch replays the graph of a loop too, and so needs it with its repairs.
        is_needed = not needs.plain_values or (self.watch and needs.repairs)
        outcome = self._rewrite(self.module, not needs.plain_values) if is_needed else Outcome()
        self.is_fused = _has_only_heads(self.module)
        if not self.is_fused:
            outcome = self._rewritten[1]
            outcome.findings.misses[:] = (m for m in outcome.findings.misses if m.family != "rows")
        if self.watch:
            self.watch.set_program(self.module)
        record.findings = outcome.findings
        record.after = _as_text(self.module if self.is_fused else self._rewritten[0], site)
        for finish in finishes:
            finish(self.module)

    def _rewrite(self, module: GraphModule, runs_kernels: bool) -> Outcome:
        with autograd.inside_an_operator():
            around = Surroundings(grad_enabled=True, runs_kernels=runs_kernels)
            outcome = rewrite_module(module, self.site.options, around)
        _remove_what_is_not_read(module, self.layers[0][0])
        for listener in self.site.listeners:
            for name, place in outcome.sites:
                SITES[name].report_to(listener, place)
        return outcome

    @cached_property
    def _rewritten(self) -> tuple[GraphModule, Outcome]:
        if not self.needs.repairs:
            return self._on_logits, Outcome()
        module = copy_graphs(self._on_logits)
        return module, self._rewrite(module, runs_kernels=True)

    def _values(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if not self.needs.plain_values:
            return self._rewritten[0].forward(*inputs)
        found = self._on_logits.forward(*inputs)
        if not self.needs.repairs:
            return found
        is_finite = found[0].isfinite()
        if fakes.is_on_cpu(is_finite) and is_finite.all():  # A GPU would have to be waited for.
            return found
        pairs = zip(found, self._rewritten[0].forward(*inputs), strict=True)
        return tuple(plain.where(is_finite, repaired) for plain, repaired in pairs)

    def __call__(self, listing: Listing) -> Run:
        """The function from the listing's tensors to its results."""
        run: Run = self.module.forward
        if not self.is_fused:
            plain = [self._on_logits] if self.needs.plain_gradients and self.needs.repairs else []
            loop = chunking.Loop(
                self._values,
                [graph.forward for graph in (*plain, self._rewritten[0])],
                self.layers,
                listing.block_rows,
                self.by_row,
                self.is_a_total,
            )
            run = loop.run
        return self.watch.around(as_one_node(run)) if self.watch else run


def _as_text(module: GraphModule, site: Site) -> str:
    return str(module.print_readable(print_output=False)) if site.listeners else ""


def _remove_what_is_not_read(module: GraphModule, by_row: int) -> None:
    """Rules leave dead code to the compiler, and ask for the sizes of tensors that they have made
    needless. Here the graph runs as it is, so such a query gets a tensor with no memory instead.
    `by_row` is the position of an input that has the rows.
    """
    graph = module.graph
    first = graph.find_nodes(op="placeholder")[by_row]
    for node in [n for n in graph.nodes if n.op != "placeholder" and tensor_of(n) is not None]:
        example = example_of(node)
        asking = [user for user in node.users if node not in elements_read_by(user)]
        is_by_row = example.ndim == 2 and fakes.known(example.size(0) == example_of(first).size(0))
        if asking and is_by_row and isinstance(example.size(1), int):
            with graph.inserting_before(node):
                shape = [graph.call_method("size", (first, 0)), example.size(1)]
                element = graph.call_method("new_empty", (first, []), {"dtype": example.dtype})
                empty = graph.call_method("expand", (element, shape))
            for user in asking:
                user.replace_input_with(node, empty)
    kept = Effects(graph).writers
    graph.eliminate_dead_code(lambda node: node in kept or node.is_impure())
    module.recompile()


def _has_only_heads(module: GraphModule) -> bool:
    """Whether no layer is left outside a head."""
    return all(op_of(node) is not Op.LINEAR for node in module.graph.nodes)


def program_for(listing: Listing, needs: Needs, site: Site) -> tuple[Program, Listing]:
    """The listing that comes back has inputs for numbers that keep changing, as a scheduled
    temperature does. Each new constant would cost a run of the C++ compiler.
    """
    seen = site.numbers_seen.setdefault(listing.outline, {})
    for position, number in listing.numbers.items():
        values = seen.setdefault(position, set())
        values.update([number] if len(values) <= _FEW_VALUES else [])
    listing = listing.with_inputs_for(
        [i for i, values in seen.items() if len(values) > _FEW_VALUES]
    )
    key = (listing.outline, tuple(listing.numbers.items()), needs)
    if key not in site.programs:
        if len(site.programs) > _MOST_PROGRAMS:
            site.programs.clear()
            site.numbers_seen.clear()
        site.programs[key] = Program(listing, needs, site)
    return site.programs[key], listing
