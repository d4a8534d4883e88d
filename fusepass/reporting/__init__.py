"""Findings and reports as data, and as text, JSON and HTML."""
