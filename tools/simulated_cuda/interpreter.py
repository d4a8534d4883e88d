"""Fills the gaps in Triton's interpreter. Set TRITON_INTERPRET=1 before Triton is imported."""

import numpy as np
import torch
import triton.language as tl
from scipy import special
from triton.language.extra import libdevice
from triton.runtime import interpreter

FUNCTIONS = {
    **{name: getattr(np, name) for name in "exp exp2 expm1 log log2 log10 log1p sqrt".split()},
    **{name: getattr(np, name) for name in "tanh sinh cosh isnan isinf signbit floor".split()},
    **{name: getattr(special, name) for name in "erf erfc erfcx".split()},
    "asin": np.arcsin,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def on_blocks(function):
    def call(*operands):
        tensors = [interpreter.interpreter_semantic.to_tensor(operand) for operand in operands]
        result = np.asarray(function(*(tensor.handle.data for tensor in tensors)))
        element = tl.int1 if result.dtype == bool else tensors[0].dtype
        is_block = any(tensor.type.is_block() for tensor in tensors)
        kind = tl.block_type(element, list(result.shape)) if is_block else element
        return tl.tensor(interpreter.TensorHandle(result, element), kind)

    return call


def complete():
    """libdevice has no bodies there, and the cast to bfloat16 truncates where a GPU rounds."""
    np.seterr(all="ignore")
    for name, function in FUNCTIONS.items():
        setattr(libdevice, name, on_blocks(function))
    convert = interpreter._convert_float

    def convert_rounding(data, source, target, mode):
        if {source.name, target.name} != {"fp32", "bf16"}:
            return convert(data, source, target, mode)
        tensor = torch.tensor(np.array(data))
        if target == tl.bfloat16:
            return tensor.bfloat16().view(torch.uint16).numpy()
        return tensor.view(torch.bfloat16).float().view(torch.uint32).numpy()

    interpreter._convert_float = convert_rounding
    splat = interpreter.InterpreterBuilder.create_splat

    def splat_keeping_booleans(builder, kind, scalar):
        """A comparison of scalars is labelled with the type of its operands."""
        is_boolean = scalar.data.dtype == bool
        return splat(
            builder, kind, interpreter.TensorHandle(scalar.data, tl.int1) if is_boolean else scalar
        )

    interpreter.InterpreterBuilder.create_splat = splat_keeping_booleans
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        """Triton 3.6 calls int() on an array of one element, which NumPy no longer allows."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index
