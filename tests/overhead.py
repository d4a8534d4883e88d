"""Removes costs of CPython and torch that have nothing to do with what is tested.

As a script, it runs another script without them: python overhead.py SCRIPT [ARGS ...]
"""

import runpy
import sys

from torch._dynamo import guards, utils
from torch._inductor.dtype_propagation import DtypePropagationOpsHandler
from torch._inductor.utils import op_dtype_propagation_rules


def with_large_stack(function, /, *args, **kwargs):
    """Calls the function with a megabyte of CPython's frame stack already allocated.

    From 3.11, that stack grows in 16 kB chunks, and a chunk is unmapped as soon as it is empty.
    Dynamo's deep recursion crosses their edges millions of times, at the cost of a page fault
    each. A frame of just over 1 MB gets a chunk of 2 MB, and later frames use the rest.
    """
    return function(*args, **kwargs)


with_large_stack.__code__ = with_large_stack.__code__.replace(co_stacksize=1 << 17)


def _build_dtype_rules_once():
    """Inductor's table of dtype rules is a singleton, but its `__init__` fills it again for every
    operation that is generated. That is up to half the time of generating a large kernel.
    """
    fill = DtypePropagationOpsHandler.__init__

    def fill_if_changed(self):
        if vars(self).get("rule_count") != len(op_dtype_propagation_rules):
            fill(self)
            self.rule_count = len(op_dtype_propagation_rules)

    DtypePropagationOpsHandler.__init__ = fill_if_changed


def trim_torch():
    _build_dtype_rules_once()
    # These only feed torch's telemetry. The first flushes the CPU's cache to time a frame's guards.
    guards.profile_guard_manager = lambda *_: 0.0
    utils._get_dynamo_config_for_logging = lambda: None
    utils._scrubbed_inductor_config_for_logging = lambda: None


if __name__ == "__main__":
    trim_torch()
    del sys.argv[0]
    with_large_stack(runpy.run_path, sys.argv[0], run_name="__main__")
