"""Graphs on DTensors.

A DTensor means one whole tensor, so the rules are shown that: `wholes.py` gives each node a plain
example of the whole shape. `placing.py` then works out where the rewritten graph's tensors lie, and
objects to an edit that the placements do not allow. `calls.py` has what it adds to the graph.
"""
