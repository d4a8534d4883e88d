"""Passes that run after autograd, hooks in Inductor's code generation, and edits to its C++."""
