"""Generated programs, and a judge of them that shares no code with fusepass."""
