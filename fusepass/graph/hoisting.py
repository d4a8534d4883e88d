"""Computes a mask earlier than the graph does, so that it can protect what comes before it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph.calls import parse, parsed_op
from fusepass.graph.names import example_of, first_argument, name_of, op_of
from fusepass.graph.origins import is_ours
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import COMPARISONS, Op
from fusepass.graph.view import View

# As in x.expand_as(y) and x.type_as(y), where y may not exist yet.
READS_SECOND_ARG_FOR_METADATA = (Op.EXPAND, Op.RESHAPE, Op.CAST)
_MAKES_MASKS = {"arange", "tril", "triu", "repeat_interleave", "eye", "pad"}


class Hoister:
    """It can hoist data: what cheap, pure operations compute from nodes that `is_given` accepts."""

    def __init__(self, view: View, is_given: Callable[[Node], bool]) -> None:
        self.view, self._is_given = view, is_given
        self._is_data: dict[Node, bool] = {}
        self._copies: dict[Node, Node] = {}

    def is_data(self, node: Node) -> bool:
        pending = [node]
        while node not in self._is_data:
            sources = self._computed_from(pending[-1])
            if unknown := [n for n in sources or () if n not in self._is_data]:
                pending.append(unknown[0])
            else:
                is_data = sources is not None and all(self._is_data[n] for n in sources)
                self._is_data[pending.pop()] = is_data
        return self._is_data[node]

    def _computed_from(self, node: Node) -> Sequence[Node] | None:
        """What it takes to compute the node again, or None if that is costly or impossible."""
        effects, example = self.view.effects, example_of(node)
        if isinstance(example, (int, torch.SymInt)):
            return None if fakes.data_dependent_symbols(example) else []
        if effects.obstacle(node):
            return None
        if self._is_given(node):
            return []
        # A mask of ours that says which elements the user overwrites is itself filled by a write.
        writes = effects.writes_to(node)
        if not all(is_ours(write) and write.args[0] is node for write in writes):
            return None
        if not (parse(node) or op_of(node) is Op.QUERY or name_of(node) in _MAKES_MASKS):
            return None
        if op_of(node) in COMPARISONS and any(op_of(n) is Op.SOFTMAX for n in node.all_input_nodes):
            return None  # It would keep a whole softmax, which a row program can do without.
        if self.view[node].op is Op.CONST:
            return [n for write in writes for n in write.all_input_nodes[1:]]
        reads_one = op_of(node) in READS_SECOND_ARG_FOR_METADATA
        return [first_argument(node)] if reads_one else node.all_input_nodes

    def hoist(self, node: Node) -> Any:
        """The node if it comes before the cursor, and otherwise a copy of it that does."""
        view, example = self.view, example_of(node)
        if node < view.cursor:
            return node
        if isinstance(example, (int, torch.SymInt)):
            return view.size_from_inputs(example)
        if not view.is_available(self._copies.get(node)):
            self._copies[node] = self._copy(node, example)
        return self._copies[node]

    def _copy(self, node: Node, example: Any) -> Node:
        view = self.view
        if node.op in ("placeholder", "get_attr"):
            raise Refusal("a mask is read only after the layers that it would protect")
        if parsed_op(node) is Op.COMPACT:
            raise Refusal("a mask is selected only after the layers that it would protect")
        if view[node].op is Op.CONST:
            copy = view.filled(node, view.sizes(node), view[node].number, example.dtype)
            for write in list(view.effects.writes_to(node)):
                self._repeat(write, {node: copy})
            return copy
        if op_of(node) in READS_SECOND_ARG_FOR_METADATA:
            source = self.hoist(first_argument(node))
            source = view.insert("to", source, example.device, example.dtype)
            method = "expand" if op_of(node) is Op.EXPAND else "reshape"
            return view.insert(method, source, view.sizes(node))
        return self._repeat(node, {})

    def _repeat(self, node: Node, substitutes: dict[Node, Node]) -> Node:
        sources = {n: substitutes.get(n) or self.hoist(n) for n in node.all_input_nodes}
        return self.view.repeat(node, sources, crosses_autocast=True)
