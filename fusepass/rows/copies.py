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
from fusepass.graph.names import name_of, op_of, spelled_name, tensor_of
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
_LARGEST_EPSILON = 1e-4


def may_be_told_apart(view: View, scores: Node, is_copied: bool, split: set[Node]) -> bool:
    """Whether the graph may notice that it gets several copies of the matrix.

    The softmaxes in `split` take their sums from one copy and their elements from another.
    Any other matrix counts as a copy too, since it may hold the same products of scaled, detached
    or joined sets.
    """
    earlier = set(walk([scores], elements_read_by, None))
    others = [n for n in view.graph.nodes if n not in earlier and not is_ours(n)]
    matrices = [scores, *filter(pairs.gives_scores, others)]
    meetings = _Meetings(view, matrices, split)
    if is_copied and cancelling.cancel_in_halves(scores, bool(meetings.split)):
        return True
    if cancelling.cancel_when_magnified(view, scores, is_copied):
        return True
    if cancelling.loses_its_diagonal(scores):
        return True
    return meetings.are_hidden() or ((is_copied or len(matrices) > 1) and meetings.are_unsafe())


class _Meetings:
    def __init__(self, view: View, matrices: list[Node], split: set[Node]) -> None:
        self.view, self.matrices = view, matrices
        self.own = set(walk(matrices[:1], _readers, None))
        self.derived = set(filter(pairs.is_floating, walk(matrices, _readers, None)))
        self.split = split & self.own
        ends = [view.graph.output_node(), *view.effects.writers]
        self.needed = set(walk(ends, elements_read_by, None))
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
        targets = {effects.storage(n) for n in effects.writers[writer] if n not in self.derived}
        later = (n for n in self.view.graph.nodes if n > writer and n.op != "output")
        read = (x for n in later for x in elements_read_by(n) if x not in self.derived)
        return any(effects.storage(x) in targets for x in read)

    def _is_safe(self, node: Node) -> bool:
        op = _op_in_place_or_not(node)
        if node.op == "output" or (not node.users and node not in self.view.effects.writers):
            return True
        if op in _STEEP_AT_ZERO:
            return all(n in self.positive for n in _steep_operands(node) if n in self.met)
        if is_ours(node):
            return op in _SMOOTH or op not in table.SINGULAR
        if op is Op.EXP and node in self.needed:  # One under a logarithm has been replaced by now.
            return not any(map(self._is_a_pick, walk([node], self._derived_inputs, None)))
        if op in _KINKED or name_of(node) in _OTHER_KINKED:
            return self._is_a_floor(node) or self._gradients_cancel(node)
        is_discrete = tensor_of(node) is not None and not pairs.is_floating(node)
        return op in _SMOOTH and not is_discrete

    def _is_a_pick(self, node: Node) -> bool:
        """A sum may be one too, as `(g * eye).sum(1)` is."""
        value = self.view[node]
        is_smaller = not pairs.is_as_large(node, self.matrices[0])
        return is_smaller and value.op in (Op.SLICE, Op.INDEX, Op.GATHER, Op.SUM)

    def _gradients_cancel(self, kink: Node) -> bool:
        """Whichever side of a kink a tie falls on, an element and its copy then get opposite
        gradients. That takes one matrix, and no copy that is cut off from it.
        """
        if not _has_a_gradient(kink) or not any(map(_has_a_gradient, self.matrices)):
            return True
        before = set(walk([kink], self._derived_inputs, None))
        is_cut = any(not _has_a_gradient(n) and not is_ours(n) for n in before)
        # A trained margin gets a gradient from the tie, which nothing cancels.
        others = (x for n in before & self.met for x in elements_read_by(n) if x not in before)
        is_cut |= any(tensor_of(x) is not None and _has_a_gradient(x) for x in others)
        return not is_cut and len(before.intersection(self.matrices)) == 1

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


def _readers(node: Node) -> Iterable[Node]:
    return pairs.readers(node) if pairs.is_floating(node) else ()
