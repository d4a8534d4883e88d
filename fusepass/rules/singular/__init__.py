"""Poles and the edges of domains."""
