"""What the watch must know about each function of torch, all of which follows from its name."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from torch import Tensor

from fusepass._torch import schemas


class Role(Enum):
    COMPUTES = auto()  # It is recorded if it gives or overwrites a tensor.
    IGNORED = auto()
    READS_INTO_PYTHON = auto()  # as `item` does, which would break a compiled graph
    RELEASES = auto()  # Its tensors may now change in ways that no replay could repeat.
    DIFFERENTIATES = auto()


_TENSOR_ATTRIBUTES = {*"T mT H mH data real imag".split()}
_IGNORED = {*"size dim numel stride element_size __len__ __reduce_ex__".split()}
_IGNORED |= {*"frombuffer from_file record_stream retain_grad".split()}
_INTO_PYTHON = {*"item tolist __bool__ __float__ __int__ __index__ __repr__ __format__".split()}
_RELEASES = {*"numpy __array__ __dlpack__ requires_grad_ detach_ share_memory_ __set__".split()}
_WRITES = {f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow and or xor".split()}
_WRITES |= {"__setitem__", "register_hook"}  # A hook is replayed with its tensor, as a write is.
_RANDOM_WORDS = (
    "rand dropout attention gumbel rrelu fractional lstm gru rnn uniform normal_".split()
)
_RANDOM_WORDS += ["orthogonal", "sparse_"]
NAN_TESTS = {*"isnan isinf isfinite isposinf isneginf nan_to_num nan_to_num_".split()}
NAN_TESTS |= {*"nansum nanmean nanmedian nanquantile".split()}
# These pass elements on, or choose among them.
MOVES = {*"__getitem__ index index_select gather take masked_select where masked_fill".split()}
MOVES |= {*"masked_fill_ __setitem__ view reshape flatten squeeze unsqueeze permute".split()}
MOVES |= {*"transpose t T mT expand cat stack clone contiguous detach data to cpu cuda".split()}
MOVES |= {*"float double half bfloat16 _to_copy copy unbind split chunk narrow select".split()}
# A mask after these still removes a row's NaN, as one does from a target network's maximum.
KEEP_ROWS = {*MOVES, *"max min amax amin softmax log_softmax sigmoid tanh".split()}


@dataclass(frozen=True)
class Facts:
    name: str  # for an attribute, the attribute's
    role: Role = Role.COMPUTES
    writes_its_first: bool = False
    is_random: bool = False


OPAQUE = Facts("", is_random=True)  # of code whose own calls are not recorded
_known: dict[Any, Facts] = {}


def facts_about(function: Any) -> Facts:
    if (facts := _known.get(function)) is None:
        facts = _known[function] = _facts(function)
    return facts


def _facts(function: Any) -> Facts:
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
    is_an_operator = isinstance(function, schemas.OPERATORS)
    namespace, name = schemas.qualified_name(function) if is_an_operator else ("", name)
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", None) or function.__self__.fget.__name__
        if name == "__set__":
            return Facts(attribute, Role.RELEASES)
        return Facts(attribute, Role.COMPUTES if attribute in _TENSOR_ATTRIBUTES else Role.IGNORED)
    if name in ("backward", "grad") and module in ("torch._tensor", "torch.autograd"):
        return Facts(name, Role.DIFFERENTIATES)
    if name in _RELEASES or module.startswith("torch.distributed") or "c10d" in namespace:
        receives = module.endswith("distributed_c10d") and name not in ("send", "isend", "gather")
        return Facts(name, Role.RELEASES, receives or ("c10d" in namespace and name.endswith("_")))
    if name in _IGNORED or name in _INTO_PYTHON or namespace == "profiler":
        return Facts(name, Role.READS_INTO_PYTHON if name in _INTO_PYTHON else Role.IGNORED)
    writes = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
    is_seeded = schemas.is_seeded(schemas.operator_for(function, name))
    return Facts(name, Role.COMPUTES, writes, is_seeded or any(w in name for w in _RANDOM_WORDS))


def written_by(facts: Facts, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that a call overwrites. Each is a tensor, a list of them, or None."""
    if facts.writes_its_first or kwargs.get("inplace") is True:
        return [args[0] if args else next(iter(kwargs.values()), None)]
    if facts.name == "batch_norm" and kwargs.get("training"):
        return list(args[1:3])
    if facts.name == "instance_norm" and kwargs.get("use_input_stats"):
        return [kwargs.get("running_mean"), kwargs.get("running_var")]
    return [kwargs["out"]] if "out" in kwargs else []


def replaced_in(x: Any, kind: Any, replace: Any) -> Any:
    """As pytree's map, which is too slow to run for every call."""
    if isinstance(x, kind):
        return replace(x)
    if type(x) in (tuple, list):
        return type(x)([replaced_in(item, kind, replace) for item in x])
    if type(x) is dict:
        return {key: replaced_in(item, kind, replace) for key, item in x.items()}
    return x


def found_in(x: Any, kind: Any = Tensor) -> list[Any]:
    if isinstance(x, kind):
        return [x]
    if not isinstance(x, (tuple, list, dict)):
        return []
    items = x.values() if isinstance(x, dict) else x
    return [found for item in items for found in found_in(item, kind)]
