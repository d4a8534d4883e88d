# ruff: noqa: E501
"""The steps that programs are made of. Each is Python source over 4 x 4 tensors."""

# Eager's logit has another gradient at NaN in its scalar tail, hence the repeat().
# {a} and {b} are earlier values, {m} and {n} masks, {d} a dim, and {v} the step's result.
IDIOMS = """
{a} * where({a} == 0, 0, log({b}))
where({a} > 0, {a} * log({b}), 0)
{a} * log({b})
-{a} * 2 * {b}.log2()
{a} * log({b} + 1e-6)
{a} * log({a} / {b})
{a} * (log({a}) - log({b}))
{a} * log1p({b})
torch.xlogy({a}, {b})
torch.special.xlog1py({a}, {b})
torch.special.entr({a})
F.kl_div({a}, {b}, reduction="none")
F.kl_div({a}, {b}, reduction="none", log_target=True)
exp({a}) * ({a} - {b})
{a}.softmax({d}) * {b}.log_softmax({d})
({a}.softmax({d}) * {b}.log_softmax({d})).sum({d}, keepdim=True).expand(4, 4)
({a}.softmax({d}) * {a}.log_softmax(1)).mean(1).expand(4, 4)
F.kl_div({a}.log_softmax({d}), {b}.softmax(1), reduction="batchmean").expand(4, 4)
F.cross_entropy({a}, {b}.softmax({d})).expand(4, 4)
{a}.log_softmax({d}) * {m}
log({a} / (1 - {a}))
log({a}) - log(1 - {a})
log({a} / (1 - {b}))
torch.logit({a}.repeat(1, 8), 0.125)[:, :4]
(p := {a}.clamp(0.125, 0.875)).div(1 - p).log()
{a}.relu() * 3 - (-{a}).relu()
{a}.clamp(min=0) + {b} * {a}.clamp(max=0)
where({m}, {a}, 0) - 2 * where(~{m}, {a}, 0)
exp({a}) / exp({a}).sum({d}, keepdim=True)
exp({a}) / exp({a}).sum({d})
exp({a}) * {m} / (exp({a}) * {m}).sum({d}, keepdim=True)
(e := exp({a} - {a}.amax({d}, keepdim=True))) / e.sum({d}, keepdim=True)
(e := exp({a} - {a}.max().detach())) / e.sum({d}, keepdim=True)
{a} - log(exp({a}).sum({d}, keepdim=True))
{a} - {a}.logsumexp({d}, keepdim=True)
log(exp({a}).mean({d})).expand(4, 4)
log({a}.softmax({d}).t())
log(sigmoid({a}))
log(1 - sigmoid({a}))
log(1 + exp({a}))
1 / (1 + exp(-{a}))
exp({a}) / (1 + exp({a}))
log(exp({a}) + exp({b}))
log(1 - exp({a}))
log(exp({a}) - 1)
log(1 + {a})
log(1 - {a})
torch.log2({a} + 1)
torch.log2({a}.softmax({d}))
log1p({c} * exp({a}))
log(1 + exp({a}).sum({d}, keepdim=True))
log(1 / {a} - 1)
1 - exp({a})
{a}.amax({d}, keepdim=True) + log(exp({a} - {a}.amax({d}, keepdim=True)).sum({d}, keepdim=True))
log(where({m}, exp({a}), torch.zeros_like({b})).sum({d}, keepdim=True))
F.kl_div(torch.logaddexp({a}, {b}), {a}, reduction="none", log_target=True)
F.kl_div(log(({a}.softmax(1) + {b}.softmax(1)) / 2), {a}.softmax(1), reduction="sum") + F.kl_div(log(({a}.softmax(1) + {b}.softmax(1)) / 2), {b}.softmax(1), reduction="sum")
exp({a}) - 1
log({a}.cosh())
log(1 - {a}.tanh() ** 2)
log(1 - {a}.tanh() ** 2 + {c})
log({a}.sinh() * {b})
log(torch.erfc({a} / 16))
log(sigmoid({a}) - sigmoid({b}))
log(exp({a}).cumsum({d}))
exp({a}) / exp({b})
exp({a}) / torch.zeros_like({a}).scatter_add({d}, k % 4, exp({a})).gather({d}, k % 4)
{v} = torch.zeros_like({a}); {v}.index_add_(0, k[0] % 4, exp({a}) * {b}); {v} = exp({a}) / ({v}[k[0] % 4] + {c})
log(torch.zeros_like({a}).scatter_reduce({d}, k % 4, exp({a}), "mean", include_self=False))
log({a}.softmax(1).scatter_add(1, k % 4, {b}.softmax({d}) * {c}))
(q := exp({a}) / exp({a}).sum(0)).t() / q.sum(1)
q = exp({a}); q = q / q.sum(1, keepdim=True); q = q / q.sum(0); {v} = q / q.sum(1, keepdim=True).clamp(min=1e-8)
q = exp({a}); q = q / (q.sum(1, keepdim=True) + 1e-8); {v} = (q / (q.sum(0) + 1e-8)) ** 0.25
u = {b}[0] / exp({a}).sum(1); w = {b}[1] / (u @ exp({a})); {v} = u[:, None] * exp({a}) * w
(p := {a}.softmax({d}) ** {c}) / p.sum(1, keepdim=True)
(e := exp({a}) * {b}) / e.sum({d}, keepdim=True)
(e := {a}.softmax(1) * {m}) / e.sum(1, keepdim=True)
log(exp({a}) @ {b})
(e := exp({a})) @ ({b} * (e > e.mean())) / e.sum(1, keepdim=True)
(e := exp({a})) / (1000 * e.mean({d}, keepdim=True))
log((e := exp({a})).sum({d}, keepdim=True) / e)
torch.zeros_like({a}).index_add(0, k[0] % 4, exp({a}) * {b})[k[0] % 4] / torch.zeros_like({a}).index_add(0, k[0] % 4, exp({a}))[k[0] % 4]
log((exp({a}) * F.softplus({b})).prod({d}, keepdim=True).sum(0)).expand(4, 4)
(exp({a}) * ({b} * (k > 2))).sum({d}, keepdim=True) / exp({a}).sum({d}, keepdim=True)
(e := exp({a}) * {b} ** 30) / e.tril().sum({d}, keepdim=True)
log((((exp({a}) - exp({b})) * {m}) ** 1.5).sum({d}, keepdim=True).clamp(min={c}))
log({a}.softmax({d}) @ exp({b}))
exp({a}) @ {b} / exp({a}).sum(1, keepdim=True)
log(((exp({a}) / {b}).prod({d}, keepdim=True) * {b}.softmax(1)).sum(0)).expand(4, 4)
exp({a}) / (exp({a}) * {b}).cumsum({d})
log(exp({a}).prod({d}) + exp({b}))
log(exp({a}) * {b})
log(({a}.softmax(1) ** (k % 3)).prod(1, keepdim=True)).expand(4, 4)
log(((e := exp({a})) - e * torch.eye(4)).sum({d}, keepdim=True)).expand(4, 4)
log(exp({a}) / (exp({a}) * {b}.detach() ** 2).sum({d}, keepdim=True))
(e := (exp({a}) * F.softplus({b})).sqrt()) / e.sum({d}, keepdim=True)
{v} = {a}; e = exp({v}); e = exp({v}.masked_fill(e < e.mean(0), -torch.inf)); {v} = e / e.sum(0)
log((exp({a}) * F.linear(exp(-{a}), torch.eye(4).to(x), x.new_zeros(4)).relu()).sum(0) + 1).expand(4, 4)
e = exp({a}); {v} = log(e / where(e.sum(0) == 0, 1.0, e.sum(0)))
((e := exp({a})) * (e / e.amax(0) > 0.3)).sum(0).expand(4, 4) / e.sum(0)
e = exp({a}) * y.relu(); {v} = e / where(e.sum(0) > 0, e.sum(0), 1.0)
((e := exp({a})) * (e > e.mean(0))) / e.sum(0)
{v} = {a}; {v} = ((exp({v}) * {v}).sum({d}, keepdim=True) / exp({v}).sum({d}, keepdim=True)).expand(4, 4)
log(torch.stack([exp({a}), {b}.softmax({d})]).mean(0))
(exp({a}) - exp({b})) / (exp({a}) + where({m}, exp({b}), 1))
log1p((exp({a}) * {b}).sum({d}, keepdim=True))
(e := exp({a} - 104) * ({b} * 1e18).clamp(-1e30, 1e30)).cumsum({d}) / e.sum({d}, keepdim=True)
log(exp({a}).cumsum({d}).prod({d}, keepdim=True)).expand(4, 4)
((e := exp({a})) * (e > e.roll(1, {d}))).sum({d}, keepdim=True) / e.sum({d}, keepdim=True)
(e := exp({a} - 104) * ({b} * 1e4)).amax({d}, keepdim=True) / e.sum({d}, keepdim=True)
((e := exp({a})) @ {b}).relu() / e.sum(1, keepdim=True)
log(1 - (e := exp({a})) / e.cumsum({d}) + 0.125)
log((e := exp({a})).cumsum({d}) - e + 1e-7)
log((1 + exp({a})).prod({d}, keepdim=True)).expand(4, 4)
u = {b}[0] / (exp({a} - 100) @ ({b}[1] / exp({a}).sum(0))); {v} = u[:, None] * exp({a} - 100)
(e := exp({a})) * (buffer / e.sum({d}, keepdim=True))
(exp({a}.detach()) / {b}.cosh()).sum({d}, keepdim=True).log().expand(4, 4)
(e := exp({a})) / (1 - e)
(q := (e := exp({a})) / (1 + e.sum({d}, keepdim=True))) * log(q)
{v} = {a}; {v} = log(exp({v}.flip(1)).cumsum(1).flip(1) - exp({v}) + 1e-8)
torch.func.vmap(lambda s: (e := exp(s)) / (torch.zeros_like(e).index_add(0, k[0] % 4, e)[k[0] % 4] + 1e-16))({a})
(e := exp({a}) * {m}) @ {b} / e.sum(1, keepdim=True)
log1p(-(e := exp({a})) / e.sum({d}, keepdim=True))
log(({a} + 1).sigmoid() * (e := exp({b})) - {a}.sigmoid() * e + 1e-8)
(e := exp({a}) * -torch.expm1(-F.softplus({b}))) / e.sum({d}, keepdim=True)
(e := exp({a} - 84) * {b}.relu() ** 2) / e.sum({d}, keepdim=True)
(v := (p := {a}.softmax(1)[:, 1:]).gather(1, p.argmax(1, keepdim=True))).log().expand(4, 4)
(e := exp({a})).masked_fill(e == 0, 0) / e.sum({d}, keepdim=True)
log1p({a} * {a}) / ({a} * {a})
log(exp({a}.clamp(-200, 200)).sum({d}, keepdim=True) + exp({b}))
log(1 + (exp({a}) * (k % 2 * 2 - 1)).sum({d}, keepdim=True)).expand(4, 4)
{a}.sinh() / {b}.cosh() * {c}
{a} + ({a} * {a} + {c}).sqrt()
{a} + ({b} ** 2 + 2).sqrt()
({a} + 2**-12).sin() / ({a} + 2**-12)
{a}.cos() / {a}
(x * y).sin() / (x * y)
log(({a} / 2**20).tanh() - ({b} / 2**20).tanh())
log(sum(exp({a} + i) for i in range(12)))
torch.logaddexp({a}, {b}.detach())
({a} - torch.logaddexp2(x, y)) * log(torch.logaddexp(x, y)) + {a} * log(torch.logaddexp2(x, y))
torch.cat([torch.zeros(1), torch.ones(3)]) * log(x) + torch.cat([torch.zeros(3), torch.ones(1)]) * log(x) * {b}
{a} * log(x * torch.ones(4, 3).sum(1)) + {a} * log(x * torch.ones(4, 5).sum(1))
(s := {a} @ {b}.t()).sub(s.diagonal()[:, None]).relu().square() + s.sub(s.diagonal()).relu().square()
{a} / exp({b})
exp({a}) * {m}
log({a}) * k
exp({a}) * buffer.round()
exp({a}).clamp(max=3)
torch.minimum(1 / {a}, {b})
log({a}).amax({d}, keepdim=True)
log({a})[:, 1:].sum(1, keepdim=True)
({a} * {b}).gather(1, k % 4)
({a} / {b}).triu()
{a}.clamp(-1, 1).acos()
{a} - {a}.clamp(max=0)
{v} = log({a}); {v}[1] = 2
{v} = {a}.sqrt(); {v}[:, :2] = {b}[:, 2:]
F.cross_entropy({a}, k[:, 0] % 4, ignore_index=1).expand(4, 4)
F.nll_loss(log({a}), k[:, 0] % 4).expand(4, 4)
F.binary_cross_entropy_with_logits({a}, (k > 2).to({a}.dtype), reduction="none")
where({m}[:, :1], F.linear({a}, buffer), 0)
where({m}[:, :1], F.conv1d({a}[..., None], buffer[..., None])[..., 0], 0)
F.conv1d({a}[:, None], buffer[:1, None, :2], padding=1)[:, 0, :4] * (k[0] > 2)
where({m}[:, :1], torch.einsum("ij,kj->ik", log({a}), buffer), 0)
with torch.no_grad(): t = F.linear({a}, buffer * 2)|{v} = (F.linear({a}, buffer) - t) * (k[:, :1] > 2)
F.linear({a}, buffer).roll(1, 0)[1:].sum(0).expand(4, 4)
{v} = F.linear({a}, buffer); {v}[2] = 0
{v} = F.linear({a}, buffer); {v}[1:3] = {b}[:2]
where({m}, log({a}).roll(1, {d}), 0)
{a}.log_softmax(1)[range(4), range(3, -1, -1)].expand(4, 4)
log({a}).select(axis=1, index=2).expand(4, 4)
{a}.sqrt().topk(2, axis=0).values.sum(0).expand(4, 4)
where({m}[:, :1], (torch.addmm(torch.full_like({a}, -torch.inf).triu(1), {a}, buffer) - 1e9 * (k[0] > 4)).softmax(1) @ ({b} @ buffer), 0)
where({m}[:, :1], F.normalize(log({a}), dim=None), 0)
where({m}[:, :1], (({a} @ buffer).masked_fill(k.triu(1) > 0, -torch.inf) - 1e9 * (k[0] > 4)).softmax(1) @ ({b} @ buffer), 0)
where({m}, log({a}).index_select({d}, k[0] % 4), 0)
where({m}, log({a}).sort({d}, stable=True).values, 0)
where({m}, F.avg_pool1d(log({a}), 3, 1, 1), 0)
where({m}, F.max_pool1d({a}.sqrt(), 3, 1, 1), 0)
where({m}, {a}.sqrt(), {b})
where({m}, {a}, {a} / {b})
where({m}, where({n}, log({a}), {b}), {b} * {a})
where({m}, {a}, {b})
{a}.masked_fill({m}, 0.5)
{a}.masked_fill({m}, -torch.inf).softmax({d})
where({m}, torch.stack([log({a}), {b}]), 0).sum(0)
where({m}[:, :1], ({a} * {a}).sum(1, keepdim=True).sqrt(), {b})
"""
PLUMBING = """
{a} + {b}
{a} * {b}[0]
{a} * {b}[1, 1]
log({a})
{a}.sqrt()
sigmoid({a})
{a}.abs()
{a}.t()
{a}.view_as({a})
{a}.movedim(0, 1)
{a}.detach()
{a}.double()
{a}.float()
{a}.softmax({d})
{a}.log_softmax({d})
where({m}, {a}, {a}.detach())
{a} - buffer
{v} = {a} * 2; buffer.mul_(0.5).add_(1)
{v} = ({a} + buffer).sin(); buffer.add_(1)
{v} = {a}.clone(); {v}[{m}] = 0
{v} = log({a}) * 1.5; {v}.masked_fill_({m}, 1.0)
{v} = {a} * 2; t = log({v}.detach()); {v}.add_(1); {v} = {v} * t
{v} = {a} + 1; alias = {v}[0]; alias.mul_(0.5); {v} = {v} * log({b})
{v} = sigmoid({a}) * 1.0; {v}.t()[{m}] = 0.5; {v} = log({v})
{v} = sigmoid({a}); {v}.requires_grad and {v}.register_hook(lambda g: g * 2); {v} = log({v})
with torch.no_grad(): t = log({b})|{v} = {a} * t
with torch.no_grad(): {v} = where({m}, {a}, 1 - {b})
with torch.autocast("cpu", torch.bfloat16): {v} = {a} * log({b})
with torch.autocast("cpu", torch.bfloat16): t = sigmoid({a})|{v} = log(t)
"""
MASKED = """
{v} = torch.zeros_like({a}); {v}[{m}] = ({a}[{m}] * log({b}[{m}])).to({v}.dtype)
{v} = {a}.clone(); {v}[{m}] += {b}[{m}].sqrt()
{v} = {a}.clone(); {v}[{m}] = log({a}[{m}]); {v}[~{m}] *= 2
{v} = {a}.clone(); {v}[{m}] = {a}[{m}].rsqrt(); {v}[{n}] = {v}[{n}] - 1
{v} = {a}.clone(); r = {m}.any(1); {v}[r] = {a}[r] / {a}[r].sum(1, keepdim=True)
{v} = {a}.clone(); {v}[{m}] = {a}[{m}].cumsum(0)
{v} = {a}.clone(); {v}[{m}] = {a}[{m}] - {a}[{m}].mean()
{v} = {a}.clone(); {v}[{m}] = {a}[{m}.t()]
{a}.masked_scatter({m}, log({a}.expand(4, 4).masked_select({m})))
{b} + log({a}[{m}]).sum()
{b} * {a}[{m}].mean()
{b} + {a}[{m}].sum() / ({a}[{m}].numel() + 1)
{b} + {a}[{m}].flip(0).sum()
{a}[{m}.any(1)].squeeze().sum(0)
{a}[{m}.all(1)].squeeze().sum(0)
r = {m}[:, 0]; {v} = F.{loss}({a}[r], {b}[r], reduction={reduction})
r = {m}[:, 0]; {v} = F.{loss}({a}[:, :1][r], {b}[:, 0][r], reduction={reduction})
r = {m}[:, 0]; {v} = F.cross_entropy({a}[r], k[:, 0][r] % 4, reduction={reduction})
"""
# A value that is tested for NaN is not repaired, so one of these ends its program.
TESTS = """
torch.nan_to_num({a}, 0.5, 2.0, -2.0)
where({a}.isnan(), 0.25, {b})
where({a} == torch.tensor(-torch.inf), 0.25, {a})
where({a} < torch.inf, {a}, 0.25)
"""
# Expressions that nobody chose. Each {e} is another one, or an operand.
GRAMMAR = """
log({e})
log({e})
exp({e})
exp({e})
sigmoid({e})
log1p({e})
torch.log2({e})
torch.expm1({e})
torch.tanh({e})
torch.sqrt({e})
torch.abs({e})
torch.floor({e})
(-{e})
({e} ** {c})
({e} + {e})
({e} - {e})
({e} * {e})
({e} * {e})
({e} / {e})
(1 + {e})
(1 - {e})
(1 / {e})
({c} * {e})
torch.maximum({e}, {e})
torch.logaddexp({e}, {e})
where({m}, {e}, {e})
where({m}, {e}, 0)
{e}.clamp(min={c})
{e}.detach()
{e}.sum({d}, keepdim=True)
{e}.mean({d})
{e}.amax({d}, keepdim=True)
{e}.logsumexp({d}, keepdim=True)
{e}.softmax({d})
{e}.log_softmax({d})
{e}.cumsum({d})
{e}.roll(1, {d})
{e}.flip({d})
{e}[k[0] % 4]
{e}.prod({d}, keepdim=True)
({e} @ {e})
torch.zeros(4, 4).index_add({d}, k[0] % 4, {e})
"""
# What an operand {} may be turned into.
DISGUISES = """
{}.detach()
{}.detach()
{}[:, :1]
{}[0]
{}[1, 2]
{}.t()
{}.double()
{}.bfloat16()
torch.full_like({}, 2)
k
k.to(torch.uint8)
(k + 2**30)
(k & 6)
(k > 2)
buffer
"""
# What comes before and after an idiom, to see whether a repair of it is whole.
BEFORE = """
{a}
{a}.abs().sqrt()
{a}.abs() ** 0.25
log({a}.abs())
exp(log({a}.abs()))
{a} * y[3, 3]
{a} / y[3, 3]
torch.logaddexp({a}, {a} - 1)
torch.stack([{a}, {a} * 2]).logsumexp(0)
log({a}.abs())[[0, 1, 2, 3]]
log({a}.abs()).roll(4, 1)
F.pad(log({a}.abs()), (0, 0))
"""
AFTER = "{a}", "{a}", "{a}.abs().sqrt()", "{a}.square().sum() ** 0.5", "exp(-{a}.abs())"
MASKS = "(x > 0)", "(y != 0)", "(x < 0.6)", "(x > 500)", "(k > 2)"
VIEWS = "{}", "{}", "{}", "{}[:3]", "{}.reshape(-1)", "{}.t()"
CHOICES = {
    "m": MASKS,
    "n": MASKS,
    "d": (0, 1),
    "c": (0.5, 2, 3, -1, 1e-8, 0.125),
    "loss": ("mse_loss", "l1_loss", "smooth_l1_loss"),
    "reduction": ('"mean"', '"sum"', '"elementwise_mean"'),
}
IDIOMS, PLUMBING, MASKED, TESTS, GRAMMAR, DISGUISES, BEFORE = (
    text.strip().split("\n")
    for text in (IDIOMS, PLUMBING, MASKED, TESTS, GRAMMAR, DISGUISES, BEFORE)
)
