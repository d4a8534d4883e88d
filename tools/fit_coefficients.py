"""Fit the polynomials of the vector maths and write fusepass/kernels/coefficients.h.

    python tools/fit_coefficients.py

Each fit minimises the worst relative error of the whole function. Coefficients are rounded to
float32 one at a time, lowest order first, and the rest are refitted to absorb that rounding.
"""

from pathlib import Path

import numpy as np

HEADER = Path(__file__).parent.parent / "fusepass" / "kernels" / "coefficients.h"


def minimax(basis, target):
    """Lawson's iteration: least squares, reweighted by the residual until it equioscillates."""
    weights = np.ones_like(target)
    for _ in range(400):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis * root[:, None], target * root, rcond=None)[0]
        weights *= np.abs(basis @ solution - target) + 1e-30
        weights /= weights.sum()
    return solution


def fit(function, linear_part, low, high, terms):
    """P such that function(r) is close to linear_part(r) + r * r * P(r) on [low, high]."""
    r = (low + high) / 2 + (high - low) / 2 * np.cos(np.linspace(0, np.pi, 2000))
    basis = np.stack([r ** (k + 2) / function(r) for k in range(terms)], axis=1)
    residual = 1 - linear_part(r) / function(r)
    coefficients = []
    for k in range(terms):
        coefficients.append(float(np.float32(minimax(basis[:, k:], residual)[0])))
        residual = residual - coefficients[-1] * basis[:, k]
    return coefficients, np.abs(residual).max()


def main():
    half_ln2 = np.log(2) / 2 + 1e-4
    fits = {
        "kLog": ("log1p(r) = r", fit(np.log1p, lambda r: r, 0.5**0.5 - 1, 2**0.5 - 1, 9)),
        "kExp": ("exp(r) = 1 + r", fit(np.exp, lambda r: 1 + r, -half_ln2, half_ln2, 5)),
        "kExpm1": ("expm1(r) = r", fit(np.expm1, lambda r: r, -half_ln2, half_ln2, 6)),
    }
    lines = ["// Written by tools/fit_coefficients.py. Lowest order first.", "namespace fusepass {"]
    for name, (start, (coefficients, error)) in fits.items():
        lines.append(f"// {start} + r^2 P(r), to a relative error of {error:.1e}")
        lines.append(f"constexpr float {name}[] = {{")
        lines += [f"    {c:.9e}f," for c in coefficients]
        lines.append("};")
    HEADER.write_text("\n".join([*lines, "}  // namespace fusepass", ""]))


if __name__ == "__main__":
    main()
