"""Row programs: all that a loss does along a long row, as one kernel each way.

They compute the formula as written. docs/losses.md lists each exception, with its condition.
"""
