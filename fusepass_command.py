"""The entry point of the `fusepass` command, which starts without importing torch.

`import fusepass` imports torch, because saved programs need our operators to be registered. That
takes seconds, so this module creates the package without running its `__init__.py`.
"""

import sys
from importlib import util


def main() -> int:
    if "fusepass" not in sys.modules and (spec := util.find_spec("fusepass")):
        sys.modules["fusepass"] = util.module_from_spec(spec)
    from fusepass.cli import main as run_command

    return run_command()


if __name__ == "__main__":
    sys.exit(main())
