"""Fine-tunes distilgpt2, then distils gpt2 into it, under eager, stock Inductor and fusepass.

pip install -e ".[examples]" && python examples/language_model.py [STEPS [TASK]]

The models are the transformers classes as they are, and the one line is torch.compile(model). They
return their logits, and the distillation loss is plain code that nothing compiles.
"""

import pydoc_data.topics
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

STEPS = int(sys.argv[1]) if sys.argv[1:] else 20
BATCH, TOKENS = 4, 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(name, backend):
    model = AutoModelForCausalLM.from_pretrained(name, use_cache=False).to(DEVICE).eval()
    return torch.compile(model, backend=backend) if backend else model


def fine_tuning(student, teacher, ids):
    return student(input_ids=ids, labels=ids).loss


def distillation(student, teacher, ids):
    with torch.no_grad():
        target = (teacher(input_ids=ids).logits / 2).log_softmax(-1)
    logs = (student(input_ids=ids).logits / 2).log_softmax(-1)
    return F.kl_div(logs, target, log_target=True, reduction="sum") * 4 / ids.numel()


def peak_megabytes(run):
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda e: e.start_ns()):
        held += event.nbytes() * (event.device_type().name.lower() == DEVICE)
        peak = max(peak, held)
    return peak / 2**20


def train(loss_of, backend):
    student = load("distilbert/distilgpt2", backend)
    teacher = load("openai-community/gpt2", backend) if loss_of is distillation else None
    optimizer = torch.optim.SGD(student.parameters(), lr=1e-3)
    losses, seconds = [], []
    for ids in batches:
        start = time.perf_counter()
        loss = loss_of(student, teacher, ids)
        loss.backward()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        optimizer.step()
        optimizer.zero_grad()
    peak = peak_megabytes(lambda: loss_of(student, teacher, batches[0]).backward())
    return torch.tensor(losses), statistics.median(seconds), peak


text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())  # Python's own manual
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", model_max_length=len(text))
tokens = torch.tensor(tokenizer(text).input_ids[: STEPS * BATCH * TOKENS], device=DEVICE)
batches = tokens.view(STEPS, BATCH, TOKENS)

print(f"{'':24}{'first loss':>11}{'last loss':>11}{'s a step':>10}{'peak MB':>9}")
tasks = {task.__name__: task for task in (fine_tuning, distillation)}
for task in map(tasks.__getitem__, sys.argv[2:] or tasks):
    curves = {}
    for backend in (None, "inductor", "fusepass"):
        curve, seconds, peak = train(task, backend)
        curves[backend], label = curve, f"{task.__name__:14}{backend or 'eager':10}"
        print(f"{label}{curve[0]:11.4f}{curve[-1]:11.4f}{seconds:10.2f}{peak:9.0f}", flush=True)
    torch.testing.assert_close(curves["fusepass"], curves[None], rtol=1e-3, atol=0)
print(f"fusepass follows eager's curves for {STEPS} steps.")
