"""Inductor's CUDA code on a machine with no GPU: generated, interpreted, counted and compiled.

It checks logic and the handling of NaN, not a GPU's rounding or speed. It patches torch and Triton
for good, so use it in a process of its own.
"""
