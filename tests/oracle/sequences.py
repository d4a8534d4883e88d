# ruff: noqa: E501
"""Random sequences of operations on deferred logits, each held to the same on ordinary ones.

From tests/: python -m oracle --deferred FIRST COUNT
"""

import copy
import io
import pickle
import random
import re
import warnings
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusepass
from fusepass import log
from fusepass.deferred.states import hollow_state

B, T, H, V = 2, 12, 4, 256
OPTIONS = {"fusepass.chunk_mb": 8 * V * 4 / 2**20}

# A line is a weight and Python source. {w} is a tensor as wide as the vocabulary, {s} a smaller one
# and {a} either. {w1} is the same tensor wherever the line repeats it. $ is the line's result.
STEPS = """
    4 {w} * 2
    2 {w} / 0.7
    1 1 - {w}
    2 {w} + column
    2 {w} * temperature
    2 {w} / (temperature + 2)
    2 {w} * rows_of({w1}) + {w1}
    2 {w1} - wide_like({w1})
    3 {w} - {w}
    2 {w} * {w}
    1 {w} + {s}
    1 {w1} - {w1}.logsumexp(-1, keepdim=True)
    1 {w1} - {w1}.max(-1, keepdim=True).values
    1 {w1}.masked_fill({w1} < {w1}.topk(3).values[..., -1:], -30.0)
    1 {w1} * ({w1} == {w1}.amax(-1, keepdim=True))
    1 ({w1} > {w1}.gather(-1, labels_of({w1})[..., None])).sum(-1)
    1 logs = {w}.log_softmax(-1).reshape(-1, V); $ = (logs > -F.nll_loss(logs, labels_of(logs), reduction="none")[:, None]).sum(-1)
    1 z = {w}.reshape(-1, V); $ = (z.log_softmax(-1) >= -F.cross_entropy(z, labels_of(z), reduction="none")[:, None]).long().sum(-1)
    1 logs = {w}.log_softmax(-1); $ = (logs >= (logs * F.one_hot(labels_of(logs), V)).sum(-1, keepdim=True)).sum(-1)
    1 soft = F.softplus({w}[..., 1:]); $ = (soft[..., -1, :] >= soft.topk(20).values[..., -1, :].unsqueeze(-1)).sum(-1)
    1 logs = {w}.log_softmax(-1); $ = (logs * ((logs - logs.amax(-1, keepdim=True)) * 1e7).exp().detach()).sum()
    1 logs = {w}.log_softmax(-1); $ = (logs * (logs.abs() >= logs.norm(p=torch.inf, dim=-1, keepdim=True))).sum()
    1 logs = {w}.log_softmax(-1); $ = F.kl_div(logs, (logs - logs.amin(-1, keepdim=True)).detach(), reduction="sum")
    1 p = {w}.softmax(-1); $ = (p / p.amax(-1, keepdim=True)).frac().sum(-1)
    1 {w1}.masked_fill(rows_of({w1}) > 0, 0.5)
    1 torch.where(column > 0, {w}, 1.0)
    1 {w1}.masked_fill((rows_of({w1}) > 0).expand_as({w1}), temperature)
    2 ({w} / 3).tanh() * 3
    1 {w}.sigmoid()
    1 F.gelu({w})
    1 torch.lerp({w1}, column, rows_of({w1}))
    1 torch.addcmul(column, {w}, temperature)
    1 torch.where(temperature > 0, {w}, column)
    1 {w}.square()
    1 F.normalize({w}, dim=-1)
    5 {w}.softmax(-1)
    6 {w}.log_softmax(-1)
    1 {w}.softmax(1)
    1 {w}.softmax(-1, dtype=torch.float64)
    1 {w}.double()
    1 {w}.to(temperature.dtype)
    1 {w}.clone()
    3 {w}.contiguous()
    2 {a}.detach()
    1 {w}.data
    1 {w}.detach().requires_grad_()
    1 with torch.no_grad(): $ = {w} * 3
    1 with torch.no_grad(): $ = {w}[:]
    1 with torch.inference_mode(): $ = {w}.softmax(-1).reshape(-1, V).amax(-1)
    1 with torch.inference_mode(): $ = {w}.transpose(0, -1).contiguous() + 1
    1 $ = F.dropout({w}, 0.5)
    1 {w}.long()
    1 -({w} > 0)
    1 {w} & {w}

    3 {w}.view(-1, V)
    3 {w}.reshape(-1, V)
    1 {w}.flatten()
    1 {w}.view(4, -1, V)
    3 {w}[:, :-1]
    2 {w}[:, -1]
    2 {w}[1]
    1 {w}[-1, -1]
    1 {w}[..., ::2, :]
    1 {w}[..., 3:200]
    1 {w}[..., 1::2]
    1 {w}[..., 7]
    1 {w}[..., [5, -1]]
    1 {w}[..., torch.arange(V).flip(0)]
    1 {w}[:0]
    1 {w}[None].expand(2, *[-1] * 3)
    2 {w}.transpose(-1, -2)
    1 {w}.transpose(0, -2)
    1 {w}.mT
    1 {w}.unbind(0)[-1]
    1 {w}.chunk(2)[0]
    1 {w}.as_strided((3, V), (2 * V, 1), V)
    1 {w}.as_strided((3, 9), (5, 1))
    1 {w}.diagonal()
    1 {w}.unfold(-1, 4, 2)
    2 {w1}[rows_of({w1})[..., 0] > 0]
    1 {w}[[1, 0, 1]]
    1 {w}[[0, 1], [3, -1]]
    1 {w}[[0, 99]]
    1 {w}.index_select(-2, torch.tensor([1, 1, 0]))
    1 {w1}.reshape(-1, V)[torch.arange({w1}.numel() // V), labels_of({w1}).flatten()]
    1 {w}.index_select(5, torch.tensor([1]))
    1 {w}.index_select(0, torch.tensor([True, False]))
    1 torch.tensor([{w}.reshape(-1, V)[0, 0], {w}.reshape(-1, V)[-1, 1]])
    1 torch.sparse_coo_tensor(torch.arange(V)[None], {w}.detach().reshape(-1, V)[1])._values().zero_()
    1 F.triplet_margin_with_distance_loss({w1}, {w1} * 2, {w1} * 3, distance_function=lambda a, b: a.retain_grad() or (a - b).square().mean(-1))
    1 ({w1} == {w1}.amax(-1, keepdim=True)).long().sum(-1)
    1 logs = {w}.softmax(-1).log(); $ = logs.masked_fill(logs < logs.topk(3).values[..., -1:], -30.0).logsumexp(-1)
    1 torch.cat([{w}, {w}])

    4 {w}.sum(-1)
    2 {w}.mean(-1, keepdim=True)
    2 {a}.sum()
    2 {a}.mean()
    1 {w}.sum((0, -1))
    1 {w}.reshape(-1, V).mean(0)
    1 {w}.sum(0)
    3 {w}.logsumexp(-1)
    1 {w}.logsumexp(1)
    1 {w}.max(-1).values
    1 {w}.min(-1, keepdim=True).indices
    1 {w}.amax()
    1 {w}.detach().max()
    1 {w}.argmax(-1)
    1 {w}.argmax()
    1 {w}.topk(2).values
    1 {w}.sort().values
    1 {w}.std(-1)
    1 torch.var_mean({w}, -1)[1]
    1 {w}.norm(dim=-1)
    1 {w}.isfinite().all()
    1 ({w} > 0.123).any(-1)
    1 {w}.cumsum(-1)
    1 {w} @ column
    3 {w1}.gather(-1, labels_of({w1})[..., None])
    1 {w1}.gather(-1, labels_of({w1})[..., None] + V - 9)
    1 {w1}.take_along_dim(labels_of({w1})[..., None], -1)
    5 F.cross_entropy({w1}.reshape(-1, V), ignoring(labels_of({w1})).flatten(), reduction={reduction})
    2 F.cross_entropy({w1}.movedim(-1, 1), ignoring(labels_of({w1})), column.detach().abs(), reduction={reduction}, label_smoothing={smoothing})
    1 F.cross_entropy({w1}.movedim(-1, 1), {w}.softmax(-1).movedim(-1, 1), reduction={reduction})
    1 F.cross_entropy({w1}.reshape(-1, V), wide_like({w1}).reshape(-1, V).softmax(-1), label_smoothing={smoothing})
    1 F.cross_entropy({w1}, labels_of({w1}))
    1 F.cross_entropy({w1}.reshape(-1, V), labels_of({w1}).flatten() + V - 9)
    1 F.cross_entropy({w1}.reshape(-1, V), labels_of({w1}).flatten().int())
    2 F.nll_loss({w1}.reshape(-1, V), labels_of({w1}).flatten(), ignore_index=3, reduction={reduction})
    3 F.kl_div({w}.log_softmax(-1), {w}.softmax(-1), reduction={kl_reduction})
    1 F.kl_div(wide_like({w1}), {w1}.log_softmax(-1), reduction={kl_reduction}, log_target=True)
    1 F.mse_loss({w}, {w}, reduction={reduction})
    1 F.binary_cross_entropy_with_logits({w1}, wide_like({w1}).sigmoid(), pos_weight=column.detach().abs(), reduction={reduction})
    1 torch.distributions.Categorical(logits={w}).entropy()
    1 torch.distributions.Categorical(logits={w1}).log_prob(labels_of({w1}))
    1 sum(F.cross_entropy(each, labels_of(each)) for each in {w})
    3 {s}.square().mean()
    2 {s} * {s}

    2 {w}.mul_(0.5)
    2 $ = {w}; $ /= temperature + 2
    1 {w}.add_({w})
    1 {w}.add_(column, alpha=2)
    1 {w}.tanh_()
    1 {w}.pow_(2)
    1 {w1}.grad_fn.register_prehook(lambda gs: tuple(None if g is None else 2 * g for g in gs)); $ = {w1}[1:].div_(2)
    1 torch.zeros(V).add_({w}.reshape(-1, V)[-1])
    1 $ = {w}.detach() * 1; F.batch_norm(wide_like($).reshape(-1, V), $.reshape(-1, V)[0], torch.ones(V), training=True)
    1 {w1}.masked_fill_(rows_of({w1}) > 0, 0.25)
    1 {w}[..., :9] = 0.5
    1 {w}[0] *= 2
    1 {w}.zero_()
    1 {s}.mul_(2)
    1 with torch.no_grad(): {w}.mul_(1.5)
    1 {w}.detach().sub_(1)
    1 {w}.clone().unsqueeze_(0)
    1 {w}.clone().transpose_(0, -2)
    1 {w}.detach_()
    1 torch.add({w}.detach(), 1, out={w}.detach())
    1 with torch.no_grad(): column.add_(1)
    1 with torch.no_grad(): model.weight.mul_(0.5)
    1 with torch.no_grad(): hidden.mul_(0.5)

    1 {a}.register_hook(lambda g: None if g is None else g * 3)
    1 {a}.register_hook(seen.append)
    1 {a}.retain_grad()
    1 {a}.grad_fn.register_prehook(lambda gs: tuple(None if g is None else -g for g in gs))
    1 assert {w1}._base is None or {w1}._version == 0; {w1}.grad_fn.next_functions[0][0].register_prehook(lambda gs: tuple(None if g is None else -g for g in gs))
    1 assert {w}.grad_fn is not None
    1 Doubling.apply({w})
    1 Reversing.apply({w})
    1 checkpoint(lambda x: x.logsumexp(-1), {w}, use_reentrant=False)
    2 backward({s}, retain_graph=True)
    1 backward({a})
    1 backward({s}, retain_graph=True, inputs=[{w}])
    1 torch.autograd.grad({s}.sum(), {w}, retain_graph=True)[0]
    1 torch.autograd.grad({s}.sum(), torch.autograd.graph.get_gradient_edge({w}), retain_graph=True)[0]
    1 torch.autograd.grad({s}.sum(), model.weight, retain_graph=True)[0]
    1 torch.autograd.grad({s}.sum(), hidden, create_graph=True)[0]

    1 torch.tensor({w}.tolist())
    1 torch.from_numpy({w}.detach().numpy())
    1 torch.from_dlpack({w}.detach())
    1 saved_and_loaded({w}.detach())
    1 copy.deepcopy({w})
    1 nn.Parameter({w})
    1 seen.append(re.sub(r"<.*>|[-+.\\de ]+", "", repr({w})).partition("]")[2][-60:])
    1 {w}.new_zeros(3) + torch.ones_like({w}).sum()
    2 model(hidden)
    2 with torch.no_grad(): $ = teacher(hidden)
    1 teacher(hidden)
    1 with torch.inference_mode(): $ = teacher(hidden)
"""
WORDS = {
    "reduction": ['"mean"', '"sum"', '"none"'],
    "kl_reduction": ['"batchmean"', '"sum"', '"none"'],
    "smoothing": ["0.0", "0.25"],
}
_WEIGHTS, _SOURCES = zip(
    *(line.split(maxsplit=1) for line in STEPS.splitlines() if line.strip()), strict=True
)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class Reversing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def _noise(*shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def backward(x, **options):
    (x * _noise(*x.shape, dtype=x.dtype)).sum().backward(**options)


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    assert b"fusepass" not in file.getvalue() + pickle.dumps(x)
    return torch.load(io.BytesIO(file.getvalue()))


def scope_of(seed, is_deferred):
    """The names that a sequence starts with."""
    torch.manual_seed(seed)
    dtype = torch.float64 if seed % 3 == 0 else torch.float32
    model, teacher = (nn.Linear(H, V, bias=seed % 2 == 0, dtype=dtype) for _ in range(2))
    hidden, column, temperature = (torch.randn(s, dtype=dtype) for s in [(B, T, H), (V,), ()])
    model.requires_grad_(seed % 7 != 0)
    for each in (model, teacher) if is_deferred else ():
        fusepass.defer(each, OPTIONS)
    names = {"model": model, "teacher": teacher, "hidden": hidden.requires_grad_(seed % 11 != 0)}
    names |= {"column": column.requires_grad_(), "temperature": temperature.tanh().requires_grad_()}
    return names | {
        "rows_of": lambda x: _noise(*x.shape[:-1], 1, dtype=dtype),
        "wide_like": lambda x: _noise(*x.shape, dtype=dtype),
        "labels_of": lambda x: (_noise(*x.shape[:-1], dtype=dtype).abs() * 9).long(),
        "ignoring": lambda labels: labels.masked_fill(labels % 4 == 1, -100),
        "seen": [],
        **{f.__name__: f for f in (Doubling, Reversing, backward, checkpoint, saved_and_loaded)},
        **{"torch": torch, "F": F, "nn": nn, "copy": copy, "re": re, "V": V},
    }


def executed(line, scope):
    """The error that the line raises, if it does."""
    torch.manual_seed(len(line))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "fusepass")
            for name in re.findall(r"(x\d+)\.register_hook", line):
                # Torch 2.14 crashes if a hook is the first to renew a view's node after a write.
                with torch._C.DisableTorchFunction():
                    scope[name].grad_fn  # noqa: B018
            exec(line, scope)
    except Exception as error:
        return error
    return None


def _variables(scope):
    return {n: x for n, x in scope.items() if re.fullmatch(r"x\d+", n) and torch.is_tensor(x)}


def _line(draw, scope, name):
    tensors, chosen = _variables(scope), {}
    wide = [n for n, x in tensors.items() if x.numel() >= V // 2 or V in x.shape]
    kinds = {"w": wide, "s": [n for n in tensors if n not in wide], "a": list(tensors)}

    def operand(match):
        key, options = match[0] if match[2] else len(chosen), WORDS.get(match[1]) or kinds[match[1]]
        if key not in chosen:  # The latest tensors are the likeliest, which makes long chains.
            weights = [1 if match[1] in WORDS else 2**i for i in range(len(options))]
            chosen[key] = draw.choices(options, weights)[0]
        return chosen[key]

    source = draw.choices(_SOURCES, list(map(int, _WEIGHTS)))[0]
    if "{s}" in source and not kinds["s"]:
        return _line(draw, scope, name)
    line = re.sub(r"{([a-z_]+)(\d?)}", operand, source)
    is_a_statement = "$" in line or re.match(r"with |assert |\S+\[.*\] [*]?= ", line)
    return (line if is_a_statement else f"$ = {line}").replace("$", name)


@dataclass
class Sequence:
    seed: int
    lines: list[str]

    def __str__(self):
        return "\n    ".join([f"seed {self.seed}:", *self.lines])


def generate(seed):
    """It ends with a backward pass, or with one of the few errors that it keeps."""
    draw, lines = random.Random(seed), ["x0 = model(hidden)"]
    length, scope = draw.randint(2, 9), None
    while len(lines) < length:
        if scope is None:  # A line that fails may have done half of its work.
            scope = scope_of(seed, is_deferred=False)
            for line in lines:
                executed(line, scope)
        line = _line(draw, scope, f"x{len(lines)}")
        if executed(line, scope) is None:
            lines.append(line)
        elif draw.random() < 0.08:
            return Sequence(seed, [*lines, line])
        else:
            scope = None
    roots = [n for n, x in _variables(scope or {}).items() if x.requires_grad][-2:]
    total = " + ".join(f"{n}.sum(-1).square().mean()" for n in roots)
    return Sequence(seed, [*lines, f"({total}).backward()"] if roots else lines)


def _description(x):
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    return x.shape, x.dtype, strides if x.numel() else None, x.requires_grad, _is_leaf(x)


def _is_leaf(x):
    """Autograd refuses to say for some views, once their base has been written to."""
    try:
        return x.is_leaf
    except RuntimeError:
        return None


def _difference(got, want, spread=lambda: 0):
    """Where the ordinary tensor is not finite, a head may have repaired it."""
    if not (torch.is_tensor(got) and torch.is_tensor(want)):
        return None if type(got) is type(want) and got == want else f"{got!r:.90}, not {want!r:.90}"
    if got.shape != want.shape or got.dtype != want.dtype:
        return f"{got.dtype} {got.shape}, not {want.dtype} {want.shape}"
    got.data_ptr()
    got, want = got.detach().double(), want.detach().double()
    error, size = (x[want.isfinite()].norm() for x in (got - want, want))
    is_close = error <= 1e-4 * size + 1e-4 or error <= 4 * spread()
    return None if is_close else f"off by {error:.2e} of {size:.2e}"


def _spread(sequence, name, want):
    """How far a gradient moves when the inputs move by a rounding error. It may be a sum of large
    terms that cancel. Values get no such allowance, since a comparison in them must be exact.
    """
    distances = [0]
    for trial in range(8 if name.endswith(".grad") else 0):
        scope = scope_of(sequence.seed, is_deferred=False)
        generator = torch.Generator().manual_seed(trial)
        for x in (scope["hidden"].data, scope["temperature"].data):
            x *= 1 + 2 * torch.finfo(x.dtype).eps * torch.randn(x.shape, generator=generator)
        for line in sequence.lines:
            executed(line, scope)
        distances.append((_outcome(scope)[name] - want).nan_to_num(0, 0, 0).norm())
    return max(distances)


def _outcome(scope):
    found = _variables(scope) | {f"seen {i}": x for i, x in enumerate(scope["seen"])}
    leaves = {n: scope[n] for n in ("hidden", "column", "temperature")}
    for name in ("model", "teacher"):
        leaves |= dict(scope[name].named_parameters(name))
    leaves |= {n: x for n, x in _variables(scope).items() if _is_leaf(x) or x.retains_grad}
    return found | {f"{name}.grad": x.grad for name, x in leaves.items()}


def _aliases(scope):
    first = {}
    full = {name: x for name, x in _variables(scope).items() if x.numel()}
    return [first.setdefault(x.untyped_storage().data_ptr(), name) for name, x in full.items()]


def breach(sequence, counts=None):
    """How the deferred run differs from the ordinary one, or None.

    If a tensor that the backward needs is overwritten, eager raises, or through NumPy gives a wrong
    gradient. A head may give the right one, which is that of a twin whose autograd saves copies.
    """
    counts = Counter() if counts is None else counts
    found = _breach(sequence, counts, nullcontext())
    copying = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x)
    if found and _breach(sequence, Counter(), copying) is None:
        counts["right where eager's backward reads what was overwritten"] += 1
        return None
    return found


def _breach(sequence, counts, around_the_twin):
    ours, twin = (scope_of(sequence.seed, is_deferred) for is_deferred in (True, False))
    log._warned.clear()
    for line in sequence.lines:
        got = executed(line, ours)
        with around_the_twin:
            want = executed(line, twin)
        if isinstance(got, Warning) and "as_strided may reach outside" in str(got):
            counts["warned of as_strided"] += 1
            return None
        if not isinstance(got, type(want)):
            return f"`{line}` raised {got!r:.300}, and on ordinary logits {want!r:.200}"
        for name, x in _variables(twin).items():
            if _description(ours[name]) != _description(x):
                return (
                    f"after `{line}`, {name} is {_description(ours[name])}, not {_description(x)}"
                )
        if want is not None:
            break
    counts["stayed deferred"] += hollow_state(ours["x0"]) is not None
    got, expected = _outcome(ours), _outcome(twin)
    if got.keys() != expected.keys():
        return f"it has {sorted(got.keys() ^ expected.keys())}, or the ordinary run has"
    names = random.Random(sequence.seed).sample(sorted(got), len(got))
    # A backward pass that fails leaves the gradients that it had reached by then.
    for name in (name for name in names if want is None or name.startswith("x")):
        if want is None or "grad" not in name:
            spread = partial(_spread, sequence, name, expected[name])
            if why := _difference(got[name], expected[name], spread):
                return f"{name} is {why}"
    if _aliases(ours) != _aliases(twin):
        return f"the tensors share memory as {_aliases(ours)}, not {_aliases(twin)}"
    return None
