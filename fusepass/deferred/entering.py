"""A deferred tensor as the input of a compiled function, under any backend.

Dynamo traces a plain stand-in. Generated code reads raw memory, so it gets the logits whole. Only a
loss under our own backend keeps them deferred: its graph is repaired, and then runs uncompiled.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from fusepass._torch import dynamo
from fusepass._torch.patching import Original, Patch
from fusepass.deferred.states import make_whole, state_of
from fusepass.deferred.tensor import Deferred, as_ordinary
from fusepass.engine.mask_capture import our_backend
from fusepass.graph.effects import Effects

_COMPILED = "they are passed to compiled code that is more than a loss under fusepass"


def _wrap(original: Original, self: Any, value: Any) -> Any:
    if type(value) is not Deferred:
        return original(self, value)
    return dynamo.variable_through(self, value, "_stand_in")


def _call_user_compiler(
    original: Original, self: Any, gm: GraphModule, example_inputs: Sequence[Any]
) -> Any:
    deferred = [x for x in example_inputs if state_of(x)]
    if not deferred:
        return original(self, gm, example_inputs)
    examples = dynamo.traced_inputs(gm, example_inputs)
    backend, options = our_backend(self)
    if backend and (run := backend.run_on_deferred(gm, options)):
        return run
    for x in deferred:
        make_whole(x, _COMPILED)
    if Effects(gm.graph).writes_inputs:  # The backend would not know which inputs are aliases.
        return gm.forward
    return with_ordinary_inputs(original(self, gm, examples))


def may_hold_elements(inputs: Sequence[Any]) -> bool:
    """Whether an ordinary input may be elements that a deferred input's layer has given out."""
    recipes = (state.recipe for state in map(state_of, inputs) if state and state.recipe)
    has_given = any(layer.site.gave_elements for each in recipes for layer in each.expr.layers)
    ordinary = (x for x in inputs if isinstance(x, Tensor) and not state_of(x))
    return has_given and any(x.is_floating_point() for x in ordinary)


def with_ordinary_inputs(compiled: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *inputs: compiled(*(as_ordinary(x, _COMPILED) for x in inputs))


DEFERRED_INPUTS = Patch(
    "deferred logits",
    {
        "torch._dynamo.variables.builder:VariableBuilder._wrap": _wrap,
        "torch._dynamo.output_graph:OutputGraph._call_user_compiler": _call_user_compiler,
    },
)
