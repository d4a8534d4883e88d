"""Triton statements for sums of exponentials, rescaled as each block raises the row's maximum.

Names are prefixes. A tensor's running maximum and sum are shared by every sum that reads it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Code:
    before_loop: list[str]
    in_loop: list[str]


@dataclass(frozen=True)
class Block:
    shape: str  # of a block, such as [XBLOCK, R0_BLOCK]
    axis: int
    mask: str  # false beyond the end of a row; may be empty

    def total(self, accumulator: str) -> str:
        return f"tl.sum({accumulator}, {self.axis}, keep_dims=True)"


def exponentials(name: str, x: str, block: Block) -> Code:
    """{name}_a is x minus the maximum so far, and {name}_sum accumulates its exponential."""
    x = f"tl.broadcast_to({x}, {block.shape})"
    x = f"tl.where({block.mask}, {x}, float('-inf'))" if block.mask else x
    return Code(
        [
            f"{name}_sum = tl.full({block.shape}, 0, tl.float32)",
            f"{name}_max = {block.total(f'{name}_sum')} - float('inf')",
        ],
        [
            f"{name}_x = {x}",
            f"{name}_top = tl.maximum({name}_max, tl.max({name}_x, {block.axis}, keep_dims=True))",
            # Until a row has shown a finite logit there is nothing to shift by.
            f"{name}_shift = tl.where({name}_top == float('-inf'), 0.0, {name}_top)",
            f"{name}_drop = {name}_max - {name}_shift",
            f"{name}_scale = libdevice.exp({name}_drop)",
            f"{name}_a = {name}_x - {name}_shift",
            f"{name}_e = libdevice.exp({name}_a)",
            f"{name}_earlier = {name}_sum * {name}_scale",
            f"{name}_sum = {name}_earlier + {name}_e",
            f"{name}_max = {name}_top",
        ],
    )


def weighted(name: str, weights: str, terms: list[tuple[float, str]], block: Block) -> Code:
    """{name}_sum accumulates the weights' exponentials times a signed sum of shifted logits."""
    inside, drop = (
        " + ".join(f"{sign!r} * {term}_{part}" for sign, term in terms) for part in ("a", "drop")
    )
    earlier = f"{name}_sum * {weights}_scale + {weights}_earlier * ({drop})"
    return Code(
        [f"{name}_sum = tl.full({block.shape}, 0, tl.float32)"],
        [
            f"{name}_earlier = tl.where({weights}_earlier == 0, 0.0, {earlier})",
            f"{name}_term = {weights}_e * tl.where({weights}_e == 0, 0.0, {inside})",
            f"{name}_sum = {name}_earlier + {name}_term",
        ],
    )
