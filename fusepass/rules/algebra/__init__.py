"""Rules that match an expression and write a better one."""
