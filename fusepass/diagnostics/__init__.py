"""Reports, verification and dumps."""
