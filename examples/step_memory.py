"""One step of a small language model, in plain torch. Run it with `python` and `fusepass run`."""

import itertools
import os

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler then logs nothing.

import torch
import torch.nn.functional as F

WORDS, WIDTH, TOKENS = 32000, 64, 2048
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(WORDS, WIDTH), torch.nn.Linear(WIDTH, WORDS))
ids = torch.randint(WORDS, (TOKENS + 1,))

with torch.profiler.profile(profile_memory=True) as profile:
    loss = F.cross_entropy(model(ids[:-1]), ids[1:])
    loss.backward()

events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
print(f"loss {loss.item():.3f}, peak {peak / 2**20:.0f} MB")
