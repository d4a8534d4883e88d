"""The canonical view of an FX graph, and edits to it."""
