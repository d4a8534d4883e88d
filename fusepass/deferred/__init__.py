"""Logits that are computed only as far as somebody needs them. See docs/architecture.md."""
