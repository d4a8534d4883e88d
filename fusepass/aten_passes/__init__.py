"""Passes over the ATen graphs that autograd produces. They change speed, never meaning."""
