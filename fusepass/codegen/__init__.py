"""Passes after autograd, and hooks in Inductor's code generation. They change speed alone."""
