"""Row programs: all that a loss does along a long row, as one kernel each way."""
