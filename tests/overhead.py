"""Removes costs of CPython and Inductor that have nothing to do with what is tested."""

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


def build_dtype_rules_once():
    """Inductor's table of dtype rules is a singleton, but its `__init__` fills it again for every
    operation that is generated. That is up to half the time of generating a large kernel.
    """
    fill = DtypePropagationOpsHandler.__init__

    def fill_if_changed(self):
        if vars(self).get("rule_count") != len(op_dtype_propagation_rules):
            fill(self)
            self.rule_count = len(op_dtype_propagation_rules)

    DtypePropagationOpsHandler.__init__ = fill_if_changed
