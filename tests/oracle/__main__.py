"""The long run: python -m oracle [--inductor | --rows] FIRST_SEED COUNT, from tests/."""

import argparse
import warnings

import torch
from helpers import unfused

from fusepass.kernels.rows import launching
from oracle import rows, shards
from oracle.programs import generate, in_one_graph

BATCH = 25

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("first", type=int)
parser.add_argument("count", type=int)
parser.add_argument("--inductor", action="store_true")
parser.add_argument("--rows", choices=["cpp", "unfused"], help="losses over long rows")
options = parser.parse_args()
make = rows.generate if options.rows else in_one_graph if options.inductor else generate
if options.rows == "unfused":
    launching.built = unfused
warnings.filterwarnings("error", "fusepass")
torch.set_num_threads(1)
failures, end = 0, options.first + options.count
for start in range(options.first, end, BATCH):
    torch.compiler.reset()
    programs = [make(seed) for seed in range(start, min(start + BATCH, end))]
    for batch in [programs] if options.inductor else [[program] for program in programs]:
        try:
            found = list(
                shards.through_inductor(batch) if options.inductor else shards.as_graphs(*batch)
            )
        except Exception as error:
            found = [f"{batch[0]}\nthis program or its batch raised {error!r:.600}"]
        failures += bool(found)
        for breach in found if options.inductor else found[:1]:
            print(f"{breach}\n", flush=True)
print(f"{options.count} programs from seed {options.first}: {failures} failures")
raise SystemExit(bool(failures))
