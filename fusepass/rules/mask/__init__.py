"""Boolean indexing as dense arithmetic."""
