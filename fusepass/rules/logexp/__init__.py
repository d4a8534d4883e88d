"""Logarithms, exponentials and quotients that overflow, underflow or cancel."""
