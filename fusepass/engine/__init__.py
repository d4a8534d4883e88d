"""The passes in their order, and running them over a graph and its sub-graphs."""
