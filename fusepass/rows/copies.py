"""Decides whether a matrix of scores may be computed more than once.

Two copies of a product need not round alike. Where two values that come from the matrix meet, an
element may meet itself, and eager's exact tie becomes a small difference of either sign. Only
operations that are known to keep that difference small may follow.
"""

from collections.abc import Iterable

from torch.fx import Node

from fusepass.graph import table
from fusepass.graph.calls import is_number, parse
from fusepass.graph.downstream import elements_read_by
from fusepass.graph.names import name_of, named_arguments, op_of, spelled_name, tensor_of
from fusepass.graph.origins import is_ours
from fusepass.graph.table import Op
from fusepass.graph.view import View
from fusepass.graph.walking import walk
from fusepass.rows import cancelling, pairs

_MOVES = {*table.REARRANGEMENTS, *table.JOINS, Op.CAST, Op.DETACH, Op.TUPLE}
_POSITIVE = {Op.EXP, Op.SOFTMAX, Op.SOFTPLUS, Op.SIGMOID}
_SMOOTH = {*_MOVES, *_POSITIVE, *table.CLASSIFICATIONS, Op.ADD, Op.SUB, Op.NEG, Op.MUL, Op.WHERE}
_SMOOTH |= {Op.SUM, Op.MEAN, Op.VAR, Op.CUMSUM, Op.LOGSUMEXP, Op.LOG_SOFTMAX, Op.LOGADDEXP}
_SMOOTH |= {Op.LOGSIGMOID, Op.TANH, Op.MSE_LOSS, Op.SMOOTH_L1_LOSS, Op.HUBER_LOSS, Op.OVERWRITE}
_SMOOTH |= {Op.BINARY_CROSS_ENTROPY_WITH_LOGITS, Op.MATMUL}
_KINKED = {Op.RELU, Op.ABS, Op.CLAMP, Op.MAXIMUM, Op.MINIMUM, Op.AMAX, Op.AMIN, Op.L1_LOSS, Op.NORM}
_OTHER_KINKED = ("leaky_relu", "relu6", "hardtanh", "topk")
# These are steep only at 0, so they need no more than an operand's leading digits.
_STEEP_AT_ZERO = {*table.LOGS, Op.LOG1P, Op.DIV, Op.POW, Op.SQRT, Op.RSQRT, Op.XLOGY, Op.KL_DIV}
_FLAT_WHEN_LARGE = {Op.EXP, Op.SOFTMAX, Op.SIGMOID, Op.TANH}
# The arguments up to the option that matters, and its least harmless value.
_LEAST_OPTIONS = {
    Op.NORM: ("input p", 1),
    Op.SOFTPLUS: ("input beta threshold", 15),
    Op.SMOOTH_L1_LOSS: ("input target size_average reduce reduction beta", 0.01),
    Op.HUBER_LOSS: ("input target reduction delta", 0.01),
}
_LARGEST_EPSILON = 1e-4


def may_be_told_apart(view: View, scores: Node, is_copied: bool, split: set[Node]) -> bool:
    """Whether the graph may notice that it gets several copies of the matrix.

    The softmaxes in `split` take their sums from one copy and their elements from another.
    Any other matrix counts as a copy too, since it may hold the same products of scaled, detached
    or joined sets.
    """
    matrices = [scores, *_other_matrices(view, scores)]
    meetings = _Meetings(view, matrices, split)
    if is_copied and cancelling.cancel_in_halves(scores, bool(meetings.split)):
        return True
    if cancelling.cancel_when_magnified(view, scores, is_copied):
        return True
    if cancelling.loses_its_diagonal(scores):
        return True
    return meetings.are_hidden() or ((is_copied or len(matrices) > 1) and meetings.are_unsafe())


def _other_matrices(view: View, scores: Node) -> list[Node]:
    """However they are spelled: what is about as large, and mixes elements of the same sets."""
    earlier = set(walk([scores], elements_read_by, None))
    from_the_sets = set(walk(filter(pairs.is_floating, earlier), _readers, None))
    found, derived = list[Node](), {scores}
    for node in (n for n in view.graph.nodes if n not in earlier):
        is_derived = not derived.isdisjoint(elements_read_by(node))
        mixes = op_of(node) not in (*table.POINTWISE, *_MOVES, Op.SLICE, Op.INDEX)
        may_tie = pairs.is_as_large(node, scores) or _sums_as_cosines_do(node, scores)
        is_alike = mixes and node in from_the_sets and may_tie
        is_alike = is_alike and pairs.is_floating(node) and not is_derived
        if not is_ours(node) and (is_alike or pairs.gives_scores(node)):
            found.append(node)
            is_derived = True
        if is_derived:
            derived.add(node)
    return found


def _sums_as_cosines_do(node: Node, scores: Node) -> bool:
    """Eager takes a matrix of cosines by no product, so it ties with those of single pairs."""
    is_by_element = name_of(node) in ("cosine_similarity", "sum", "linalg_vecdot")
    return is_by_element and name_of(scores) == "cosine_similarity"


class _Meetings:
    def __init__(self, view: View, matrices: list[Node], split: set[Node]) -> None:
        self.view, self.matrices = view, matrices
        self.own = set(walk(matrices[:1], _readers, None))
        self.derived = set(filter(pairs.is_floating, walk(matrices, _readers, None)))
        self.split = split & self.own
        ends = [view.graph.output_node(), *view.effects.writers]
        self.outside_logarithms = set(walk(ends, _inputs_but_of_a_logarithm, None))
        meetings = (n for n in self.own if len(self._derived_inputs(n)) > 1)
        self.met = set(walk([*meetings, *self.split], _readers, None))
        self.positive: set[Node] = set()  # those in which nothing cancels after an exponential
        for node in view.graph.nodes:
            if node in self.derived and self._is_positive(node):
                self.positive.add(node)

    def are_hidden(self) -> bool:
        writers = self.own.intersection(self.view.effects.writers)
        return any(map(self._hides_a_copy, writers))

    def are_unsafe(self) -> bool:
        return not all(map(self._is_safe, self.met))

    def _derived_inputs(self, node: Node) -> set[Node]:
        return self.derived.intersection(elements_read_by(node))

    def _hides_a_copy(self, writer: Node) -> bool:
        """As `best[rows] = scores[rows, columns]` does, from which no edge leads to a reader."""
        effects = self.view.effects
        # A write that joins two copies is seen only by the readers of its own result.
        seen = set(walk([writer], _readers, None)) if writer in self.met else self.derived
        targets = {effects.storage(n) for n in effects.writers[writer] if n not in seen}
        later = (n for n in self.view.graph.nodes if n > writer and n.op != "output")
        read = (x for n in later for x in elements_read_by(n) if x not in seen)
        return any(effects.storage(x) in targets for x in read)

    def _is_safe(self, node: Node) -> bool:
        op = _op_in_place_or_not(node)
        if node.op == "output":
            # The caller of a body, such as a checkpoint's, may compare its results.
            results = list(map(tensor_of, self._derived_inputs(node)))
            return not self.view.is_a_body or [getattr(x, "ndim", 1) for x in results] == [0]
        if not node.users and node not in self.view.effects.writers:
            return True
        if _has_a_step_by_its_options(node, op):
            return False
        if node in self.outside_logarithms and self._flattens(node, op):
            return False
        if op in _STEEP_AT_ZERO:
            return all(n in self.positive for n in _steep_operands(node) if n in self.met)
        if is_ours(node):
            return op in _SMOOTH or op not in table.SINGULAR
        if op in _KINKED or name_of(node) in _OTHER_KINKED:
            return self._is_a_floor(node) or self._gradients_cancel(node)
        is_discrete = tensor_of(node) is not None and not pairs.is_floating(node)
        return op in _SMOOTH and not is_discrete

    def _flattens(self, node: Node, op: Op) -> bool:
        """Its result is of order 1 however large the scores are, and so their rounding shows."""
        is_an_exponent = op is Op.POW and (call := parse(node)) and call.operands[1] in self.derived
        return op in _FLAT_WHEN_LARGE or bool(is_an_exponent)

    def _gradients_cancel(self, kink: Node) -> bool:
        """Whichever side of a kink a tie falls on, an element and its copy then get opposite
        gradients. That takes one matrix, and no copy that is cut off from it.
        """
        if not _has_a_gradient(kink):
            return True
        before = set(walk([kink], self._derived_inputs, None))
        is_cut = any(not _has_a_gradient(n) and not is_ours(n) for n in before)
        is_cut &= any(map(_has_a_gradient, self.matrices))  # Frozen sets leave only a margin.
        # A hook or a function of the user's may scale the gradient of one side.
        is_cut |= any(n in self.view.effects.watched or name_of(n) is None for n in before)
        sources = before.intersection(self.matrices)
        if is_cut or len(sources) != 1:
            return False
        if all(map(_ignores_the_tie, kink.users)) or any(map(_ignores_the_tie, before & self.met)):
            return True
        # A trained margin gets a gradient from the tie, unless the element and its copy share it.
        return all(
            node not in self.met and sources.isdisjoint(self._around(node, kink))
            for node in before - sources
            if any(_is_trained(x) for x in elements_read_by(node) if x not in before)
        )

    def _around(self, node: Node, start: Node) -> Iterable[Node]:
        """What lies behind the start, by paths that do not go through the node."""
        return walk([start], lambda each: self._derived_inputs(each) - {node}, None)

    def _is_a_floor(self, node: Node) -> bool:
        """An epsilon under a sum of exponentials, which no tie comes near."""
        call = parse(node)
        if call is None or call.op is not Op.CLAMP or call.operands[0] not in self.positive:
            return False
        return all(x is None or (is_number(x) and x <= _LARGEST_EPSILON) for x in call.operands[1:])

    def _is_positive(self, node: Node) -> bool:
        """A factor that does not come from the scores is taken for a mask or a weight."""
        call = parse(node)
        if call is None or call.op in _POSITIVE:
            return call is not None
        inputs = self._derived_inputs(node)
        if call.op is Op.WHERE and is_ours(node):  # The log domain takes a magnitude so.
            inputs = {n.all_input_nodes[0] if op_of(n) is Op.NEG else n for n in inputs}
        if any(is_number(x) and x < 0 for x in call.operands) or not inputs <= self.positive:
            return False
        if call.op is Op.ADD:
            return all(is_number(x) or x in self.positive or is_ours(node) for x in call.operands)
        keeps_digits = (Op.MUL, Op.DIV, Op.POW, Op.SQRT, Op.SUM, Op.MEAN, Op.CUMSUM, Op.CLAMP)
        return call.op in (*_MOVES, *table.SELECTS, *keeps_digits)


def _op_in_place_or_not(node: Node) -> Op:
    name = (spelled_name(node) or "").strip("_")
    bare = {"iadd": "add", "isub": "sub", "imul": "mul"}.get(name, name)
    return table.op_named(bare) if op_of(node) is Op.OPAQUE else op_of(node)


def _steep_operands(node: Node) -> list[Node]:
    call = parse(node)
    if call is None or call.op.traits.poles is None or call.op is Op.LOSS:
        return node.all_input_nodes
    if call.op is Op.POW and is_number(power := call.operands[1]) and power >= 1 and power % 1 == 0:
        return []
    return [x for x in [call.operands[call.op.traits.index]] if isinstance(x, Node)]


def _has_a_gradient(node: Node) -> bool:
    return bool(getattr(tensor_of(node), "requires_grad", True))


def _has_a_step_by_its_options(node: Node, op: Op) -> bool:
    """In its value or its slope, as `norm(p=0)` and `smooth_l1_loss(beta=0)` have."""
    if op is Op.DIV:
        return node.kwargs.get("rounding_mode") is not None
    if op not in _LEAST_OPTIONS:
        return False
    signature, least = _LEAST_OPTIONS[op]
    given = named_arguments(node, signature)
    option = given.get(signature.split()[-1], given.get("ord"))
    return option not in (None, "fro") and not (is_number(option) and option >= least)


def _ignores_the_tie(reader: Node) -> bool:
    """A square has no slope there, and a mask is taken to be for the own pair."""
    call = parse(reader)
    return call is not None and (call.op is Op.WHERE or call.op is Op.POW and call.operands[1] == 2)


def _is_trained(node: Node) -> bool:
    return tensor_of(node) is not None and _has_a_gradient(node)


def _inputs_but_of_a_logarithm(node: Node) -> list[Node]:
    is_a_logarithm = op_of(node) in (*table.LOGS, Op.LOG1P)
    return [] if is_a_logarithm else list(filter(pairs.is_floating, elements_read_by(node)))


def _readers(node: Node) -> Iterable[Node]:
    return pairs.readers(node) if pairs.is_floating(node) else ()
