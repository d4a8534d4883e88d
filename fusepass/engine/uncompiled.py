"""Runs a rewritten graph on ordinary autograd, as `fusepass.kernels=False` asks.

Dynamo's higher-order operators are written for AOTAutograd to trace. Run as they are, a checkpoint
would draw other random numbers in its backward, and others would lose second derivatives. So each
becomes the plain code that it stands for, or refuses to record a gradient's graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from fusepass._torch import dynamo, fakes, schemas
from fusepass._torch.modules import copy_graphs, graph_modules
from fusepass._torch.patching import Original, Patch
from fusepass.engine.mask_capture import our_backend

# These only call their body.
_PLAIN = {"wrap", "hints_wrapper", "wrap_with_set_grad_enabled", "wrap_with_autocast"}
_SPELLINGS = {"autograd_function_apply": "an autograd.Function", "map_impl": "map"}


def runnable(module: GraphModule) -> Callable[..., Any]:
    result = copy_graphs(module)
    for each in graph_modules(result):
        for node in each.graph.nodes:
            if isinstance(node.target, schemas.HigherOrderOperator):
                name = node.target.__name__
                if name not in _PLAIN:
                    node.target = _STAND_INS.get(name) or _first_order_only(node.target)
        each.recompile()
    return result.forward


def _checkpoint(body: GraphModule, *args: Any, **kwargs: Any) -> Any:
    policy = dynamo.checkpoint_context(body)
    settings = {"context_fn": policy} if policy else {}
    return checkpoint(dynamo.untraced(body.forward), *args, use_reentrant=False, **settings)


def _cond(predicate: Any, if_true: GraphModule, if_false: GraphModule, operands: Any) -> Any:
    if isinstance(predicate, Tensor) and fakes.is_transformed(predicate) or fakes.is_tracing():
        return _first_order_only(torch.ops.higher_order.cond)(
            predicate, if_true, if_false, operands
        )
    return (if_true if predicate else if_false)(*operands)


def _region(body: GraphModule, identifier: Any, *operands: Any) -> Any:
    return body(*operands)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "tag_activation_checkpoint": _checkpoint,
    "wrap_activation_checkpoint": _checkpoint,
    "cond": _cond,
    "invoke_subgraph": _region,
}


def _first_order_only(operator: Any) -> Callable[..., Any]:
    what = _SPELLINGS.get(operator.__name__, operator.__name__)

    def first_order_only(*args: Any, **kwargs: Any) -> Any:
        earlier = _backward_nodes((args, kwargs))
        result = operator(*args, **kwargs)
        for node in _backward_nodes(result) - earlier:
            node.register_prehook(partial(_refuse_a_graph, what))
        return result

    return first_order_only


def _backward_nodes(tree: Any) -> set[Any]:
    return {x.grad_fn for x in tree_leaves(tree) if isinstance(x, Tensor) and x.grad_fn}


def _refuse_a_graph(what: str, tangents: Any) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"fusepass: create_graph=True cannot pass through {what} that Dynamo has traced, "
            "since its second derivative could be wrong. Call it outside the compiled function, "
            "or under torch.compiler.disable"
        )


def _call_apply(original: Original, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo traces a backward with gradients off, so only the user's own has a derivative."""
    if torch.is_grad_enabled() and _may_run_as_written(tx):
        dynamo.break_graph("an autograd.Function runs as it is written, for its second derivative")
    return original(self, tx, args, kwargs)


def _call_function(original: Original, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Torch 2.16 would skip the whole function, since AOTAutograd cannot differentiate one result
    of a graph in another. Ordinary autograd can.
    """
    is_a_gradient = self.value is torch.autograd.grad and not dynamo.traces_autograd()
    if is_a_gradient and _may_run_as_written(tx):
        dynamo.break_graph("torch.autograd.grad runs as it is written")
    return original(self, tx, args, kwargs)


def _may_run_as_written(tx: Any) -> bool:
    backend, options = our_backend(tx.output)
    return backend is not None and backend.keeps_functions(options) and dynamo.may_break_graph(tx)


OWN_FUNCTIONS = Patch(
    "Functions as written",
    {
        "torch._dynamo.variables.misc:AutogradFunctionVariable.call_apply": _call_apply,
        "torch._dynamo.variables.torch:TorchInGraphFunctionVariable.call_function": _call_function,
    },
)
