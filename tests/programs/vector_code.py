"""Everything that we respell in C++, on special values, in one graph. Prints the CPU's ISA."""

import itertools

import torch

from fusepass.kernels import FUNCTIONS

NUMBERS = [0.0, -0.0, 1e-42, 1e-6, 0.7, 1.0, -1.0, -0.5, 9.0, 88.5, -100.0, -200.0, 3e38]
NUMBERS += [torch.inf, -torch.inf, torch.nan, 2.0]


def everything(x, y, keep):
    maths = [getattr(x, name)() for name in FUNCTIONS]
    tests = [x == y, x != y, x < y, (x <= y) & keep, x > y, (x >= y) | x.isnan(), x.isinf()]
    choices = [x.maximum(y), x.minimum(y), x.where(keep, y), x.view(17, 17).amax(1)]
    return [*maths, *tests, *choices, y.view(17, 17)[:, :15].amin(1)]


def in_each_dtype(cases):
    return [everything(*case) for case in cases]


x, y = torch.tensor(list(itertools.product(NUMBERS, NUMBERS))).T.contiguous()
keep = torch.arange(len(x)) % 3 == 0
cases = [
    (x.to(dtype), y.to(dtype), keep) for dtype in (torch.float32, torch.bfloat16, torch.float16)
]
for (x, y, _), results in zip(
    cases, torch.compile(in_each_dtype, backend="fusepass")(cases), strict=True
):
    limits = torch.finfo(x.dtype)
    for got, want in zip(results, everything(x.double(), y.double(), keep), strict=True):
        ulps = {"rtol": 3 * limits.eps, "atol": limits.tiny * limits.eps}
        tolerance = ulps if got.is_floating_point() else {}
        torch.testing.assert_close(got, want.to(got.dtype), equal_nan=True, **tolerance)
print(torch.backends.cpu.get_cpu_capability())
