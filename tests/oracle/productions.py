# ruff: noqa: E501
"""The grammar of losses. A line is a weight, a theme, and Python source.

{name} is a value of that kind, and {name1} is the same value wherever the line repeats it. $ is the
line's own result, and ; separates statements. A kind's first lines, up to a blank, end a recursion.
The theme `plain` is for the spellings in which the contract promises that a logit of -inf is absent.
The theme `reuse`, of every tenth loss, feeds a value back or needs it both in and outside a kernel.
"""

GRAMMAR = {
    # As wide as the vocabulary.
    "logits": """
        9 plain student
        6 plain teacher

        3 plain {logits} / {number}
        2 masks {logits} / {temperature}
        1 other {logits} / {temperature}
        1 plain {logits}.detach()
        1 plain {logits}.float()
        1 plain {logits} + bias
        1 other ({logits} / 30).tanh() * 30
        1 signs {logits} * {signed}
        1 differences {logits} - {logits}
        1 halves {logits}.to({half})
        2 predicates {logits}.masked_fill({predicate}, {fill})
        1 halves {logits}.masked_fill({predicate}, {fill})
        1 predicates {coefficient}
        1 reuse {logits} / (1 + {row}.abs()[..., None])
        1 reuse {logits1}.masked_fill({logits1} < {logits1}.topk(2).values[..., 1:], -torch.inf)
        1 reuse torch.tanh({logits}) * 3
        1 reuse $ = {logits} * 2; torch.broadcast_tensors($, bias)[0].register_hook(lambda g: g * 3)
        1 reuse $ = {logits} * 2; $.contiguous().register_hook(lambda g: g * 3)
        1 reuse {logits}[range(len(ids) - 1, -1, -1)]
        1 reuse 30 * F.hardtanh({logits} / angle[..., None])
        1 writes $ = {logits}.clone(); $[..., 3:9] = {fill}
        """,
    "probability": """
        8 plain {logits}.softmax(-1)
        1 plain F.softmax(input={logits}, dim=-1)

        2 plain {log}.exp()
        1 plain {probability}.detach()
        1 other {mixture}
        1 halves F.softmax({logits}, -1, dtype=torch.float32)
        1 poles (e := {logits}.exp()) / e.sum(-1, keepdim=True)
        1 predicates (kept := {probability} * {predicate}) / kept.sum(-1, keepdim=True)
        """,
    "mixture": """
        1 other 0.5 * {probability} + 0.5 * {probability}
        1 other ({probability} + {probability}) / 2
        """,
    "log": """
        9 plain {logits}.log_softmax(-1)
        1 plain {logits1} - {logits1}.logsumexp(-1, keepdim=True)

        1 plain {probability}.log()
        1 other ({probability} + 1e-8).log()
        1 halves {probability}.clamp_min(1e-8).log()
        1 reuse (({logits} * 20).float().softmax(-1) + 1.2e-38).log() * 5
        4 signs torch.log({mixture})
        2 signs torch.log({offset} - {number} * {probability})
        1 poles torch.log1p(-{probability})
        1 other torch.logaddexp({log}, {log})
        1 other {log}.clamp(min=-6.25)
        1 differences {log} - {log}
        3 halves {log}.nan_to_num()
        1 tests torch.nan_to_num({log}, neginf=-20.0)
        1 halves {log}.float()
        """,
    "predicate": """
        2 plain allowed
        3 predicates {logits} {order} {threshold}
        3 halves {logits} {order} {threshold}

        1 predicates {probability} > 0.01
        1 predicates {logits} > {logits}
        4 predicates {share} {reaches} 1
        1 predicates ~{predicate}
        1 predicates {predicate} & {predicate}
        1 tests {logits}.isfinite()
        1 reuse {logits} != {temperature}
        2 reuse {logits1} == {logits1}.max(-1, keepdim=True).values
        3 reuse {logits1} >= {logits1}.kthvalue(9, keepdim=True).values
        """,
    "share": """
        2 other {logits1} / {logits1}.amax(-1, keepdim=True)
        1 other {probability1} / {probability1}.amax(dim=-1, keepdim=True)
        1 other {logits1}.abs() / {logits1}.abs().mean(-1, keepdim=True)
        """,
    "hot": """
        2 plain F.one_hot(ids, V)

        2 writes $ = {hot}; $[..., :5] = {bit}
        2 writes $ = {hot}; $.view(-1, V)[torch.arange(ids.numel()), others.flatten()] = 1
        1 writes $ = {hot}; $.scatter_(-1, others[..., None], 1)
        """,
    "coefficient": """
        4 plain {probability}
        1 plain {hot}.float()
        1 other soft

        1 other {hot}
        4 writes {hot}.float()
        3 signs {signed} * {probability}
        4 signs {coefficient}.detach()
        2 signs soft
        1 other {coefficient} * classes
        1 other 0.9 * {coefficient} + 0.1 / V
        1 other {small}
        5 predicates {predicate}.float()
        1 predicates {predicate}
        2 halves torch.full_like({logits}, {small})
        1 differences {difference}
        1 writes with torch.no_grad(): $ = {coefficient} * 2
        1 reuse with torch.inference_mode(), torch.enable_grad(): $ = {coefficient} * 2
        1 reuse {logits} ** 0 * {row}[..., None]
        1 reuse {coefficient} * {predicate}.sum(-1, keepdim=True, dtype=torch.bool)
        2 reuse {predicate}.float()
        1 reuse F.threshold({logits}, 0.1, 0)
        1 reuse F.relu6({logits}) ** (0.5 * {predicate}.any(-1, keepdim=True))
        1 reuse torch.sigmoid(1 / ({logits}.detach() * allowed))
        1 reuse torch.sigmoid(1 / (allowed * {log}.detach()))
        1 masks (kept := soft * fraction[..., None]) / kept.sum(-1, keepdim=True)
        1 reuse soft * 1e-25 / (temperatures[..., None].detach() * 1e-25) * (classes * 1e-22)
        1 reuse {predicate}.masked_fill({predicate}, -1)
        1 reuse torch.stack([{predicate}, {predicate}]).sum(0, dtype=torch.bool)
        """,
    "difference": """
        3 other {probability} - {probability}
        2 other {logits}.softmax(-1) - {logits}.softmax(-1)
        1 other {log} - {log}

        1 other {term} - {row}[..., None]
        1 other {coefficient} - {probability}
        """,
    "term": """
        9 plain {coefficient} * {log}
        2 other {log}
        1 other {probability}

        2 plain {probability} * ({log} - {log})
        1 plain F.kl_div({log}, {probability}, reduction="none")
        1 plain F.kl_div(input={log}, target={log}, reduction="none", log_target=True)
        1 other torch.xlogy({coefficient}, {probability})
        1 poles torch.xlogy({probability}, {probability}.detach()).exp()
        1 tests torch.xlogy({probability}, {logits}.detach()).nan_to_num(0.0)
        1 other {small} * {term}
        1 masks soft * {log} * teacher.detach().tanh()
        2 halves {small} * {log}
        3 halves {log}
        2 differences {difference} * {difference}
        4 differences {difference1} * {difference1}
        2 differences {difference} ** 2
        1 differences {difference}.abs()
        1 differences {probability} * ({log} * 0.5 - {logits1} + {logits1}.detach().amax(-1, keepdim=True))
        1 differences F.smooth_l1_loss({log}, {log}, reduction="none")
        1 differences {logits}.masked_fill(~allowed, -1e30).log_softmax(-1) - {logits}.masked_fill(~allowed, -1e30).log_softmax(-1)
        1 differences {term} - {term}
        1 other {term} + 0.5 * {term}
        1 signs {signed} * {term}
        1 poles ({probability} * {probability}).sqrt()
        1 poles {term} / ({probability} + {small})
        1 poles {probability} * ({probability} / {probability}).log()
        1 other (1 - {probability}) ** 2 * {log}
        1 other {function}({term})
        1 other torch.minimum({term}, {term})
        1 predicates {coefficient}
        2 predicates torch.where({predicate}, {term}, 0)
        1 masks torch.where({mask}[..., None], {term}, 0)
        1 halves {term}.to({half})
        2 reuse ({logits} * 40).softmax(-1) * {logits}.detach().sqrt()
        1 writes $ = {term} * 2; $[..., 1::2] = 0
        1 writes $ = {term} + 1; $.mul_(classes)
        """,
    # A number for each row.
    "row": """
        9 plain {term}.sum(-1)
        4 plain F.cross_entropy({logits}.flatten(0, -2), labels.flatten(), reduction="none").view_as(labels)
        1 plain {logits}.logsumexp(-1)
        1 plain -{log}.gather(-1, ids[..., None]).squeeze(-1)

        2 other {term}.mean(dim=-1)
        1 other {term}.amax(-1)
        1 selections {term}.max(-1).values
        1 other F.cross_entropy({logits}.movedim(-1, 1), target=labels, {options}, reduction="none")
        1 plain F.cross_entropy({logits}.movedim(-1, 1), {probability}.movedim(-1, 1), reduction="none")
        1 other F.nll_loss({log}.flatten(0, -2), labels.flatten(), reduction="none").view_as(labels)
        1 other {function}({row})
        1 other {row} + {number} * {row}
        1 differences {row}.sqrt()
        1 differences {row} - {row}
        1 other {row} * {row}.detach()
        4 masks {row} / {row}
        2 signs {row} * advantage
        2 masks {row} * advantage
        1 masks {row} * fraction
        1 masks torch.where({mask}, {row}, 0)
        1 masks {row}.masked_fill(~{mask}, 0)
        1 other torch.minimum({row1} * advantage, {row1}.clamp(0.8, 6.5) * advantage)
        9 poles {row} + {side}
        1 other F.binary_cross_entropy_with_logits({row}, target=fraction, reduction="none")
        1 halves {row}.float()
        1 tests {row}.nan_to_num(0.0, 0.0, 0.0)
        1 writes with torch.no_grad(): $ = {row}.float()
        1 writes with torch.no_grad(): $ = {row} * 2
        1 writes with torch.no_grad(): $ = {row}.flatten(0, 0)
        1 reuse {log}.take_along_dim(ids[:1, ..., None], -1)[..., 0]
        1 reuse {row} + ({logits1} > {logits1}.gather(-1, ids[..., None])).sum(-1)
        2 reuse {row} * {mask} + {row}
        1 reuse {row} + {side}
        2 selections {row} + {logits}.{extreme}(-1).values
        1 selections {row} + {logits}.topk(3).values.mean(-1)
        1 other {row} - torch.distributions.Categorical(logits={logits}, validate_args=False).log_prob(ids)
        1 reuse {row1} * (({row1} > 6).to(torch.uint8) - 1)
        1 reuse F.cross_entropy({logits}.movedim(-1, 1), ids, 1 / (torch.arange(V) < V - 1), reduction="none")
        1 reuse F.cross_entropy({logits}.movedim(-1, 1), labels, 1 / (torch.arange(V) > 0), reduction="none")
        1 writes $ = {row} * 2; $[0] = 0
        1 writes $ = {row} + 1; $ *= {mask}
        """,
    # Pointwise maths of other inputs, with a number for each row.
    "side": """
        3 other {positive}.log()
        2 other {odd}({argument1}) / {argument1}
        1 other (1 - {argument1}.cos()) / {argument1} ** 2
        1 other F.binary_cross_entropy_with_logits(target=fraction, input=upper, reduction="none")
        1 other torch.xlogy(input=fraction, other={positive})
        """,
    "positive": """
        2 other {cdf1}(upper) - {cdf1}(lower)
        2 other torch.det(matrix)
        1 other 1 + upper.exp()
        1 reuse (upper * 1e-6).tanh() - (lower * 1e-6).tanh()

        1 other {number} * {positive}
        1 signs -{positive}
        3 other $ = {positive}; $[1:].mul_({number})
        """,
    "argument": """
        1 other angle

        2 other {argument}.sqrt()
        1 other {number} * {argument}
        1 reuse fraction * {argument}
        """,
    # A few numbers, from several rows each.
    "groups": """
        3 plain {row}.reshape(-1, 3).sum(-1)
        1 plain {row}.reshape(-1, 2).mean(1)
        1 plain {row}.flatten()

        1 masks ({row} * {mask}).reshape(-1, 3).sum(-1)
        1 masks {groups}[1:]
        4 selections {groups}.reshape(-1, 2).{extreme}(1).values
        1 selections {groups}.reshape(2, -1).a{extreme}(0)
        2 selections first, second = {groups}.chunk(2); $ = first - {number} * second
        1 selections {groups}.split(2)[1]
        1 selections {groups}.topk(2).values
        1 selections {groups}.sort().values[:3]
        1 selections {groups}.cumsum(0)
        1 reuse {groups}.topk(2, largest=False).values
        1 other {function}({groups})
        1 other {groups}.softmax(0) * {groups}
        """,
    "scalar": """
        3 plain {row}.mean()
        1 plain {row}.sum()
        2 plain F.cross_entropy({logits}.flatten(0, -2), labels.flatten())
        2 plain ({row} * {mask}).sum()

        2 plain {groups}.mean()
        8 selections {groups}.{total}()
        1 selections {groups}.{extreme}()
        1 selections {groups}.logsumexp(0)
        1 selections {groups}.std()
        1 other F.cross_entropy({logits}.flatten(0, -2), target=labels.flatten(), {options})
        1 plain F.kl_div({log}, {probability}, reduction="batchmean")
        1 plain {term}.{total}()
        3 masks ({row} * {mask1}).sum() / {mask1}.sum()
        1 masks ({row} * {mask1}.float()).sum() / {mask1}.sum().clamp(min=1)
        1 masks {row}[{mask}].{total}()
        1 masks {term}[{mask}].sum()
        1 signs ({row} * advantage).sum()
        2 plain {scalar} + {number} * {scalar}
        3 masks {scalar} + {scalar}
        1 other {scalar} / {scalar}
        1 other F.smooth_l1_loss({row}, advantage)
        1 selections {row}.chunk(2)[-1].sum()
        4 poles {scalar} + {side}.mean()
        1 other {function}({scalar})
        1 tests {row}.nansum()
        2 masks each = lambda: F.cross_entropy({logits1}.movedim(-1, 1), ids, reduction="none"); $ = (each() * mask).sum() + 2 * (each() * ~mask).sum()
        2 masks each = lambda: F.cross_entropy({logits1}.movedim(-1, 1), ids, reduction="none"); $ = (each() * fraction).sum() + each().detach().mean()
        1 reuse ({row1} * (ids % 2 * 256).to(torch.uint8)).sum() + ({row1} * (ids % 2 * 256)).sum()
        2 writes sums = {row}.reshape(2, -1).sum(1); $ = sums[0]; sums.detach().mul_(2); $ = $ * 2
        1 tests torch.where({scalar1}.isfinite(), {scalar1}, 0)
        """,
    "result": """
        8 plain {scalar}
        2 plain {row}
        1 plain {groups}
        """,
    # What a step returns beside its loss.
    "metric": """
        2 plain {result}
        1 plain {scalar}.detach()
        1 plain with torch.no_grad(): $ = {term}.sum(-1).mean()
        1 writes with torch.inference_mode(): $ = {term}.sum(-1).mean()
        1 other ({logits}.argmax(-1) == ids).float().mean()
        2 tests {result}.isfinite()
        1 tests {row}.isnan().any()
        1 tests {logits}.amax(-1).isnan()
        """,
}

# Words that are written in place.
WORDS = {
    "number": ["2", "0.7", "0.5", "3"],
    "small": ["0.1", "1e-3", "(0.1 / V)"],
    "offset": ["1", "0.5", "4"],
    "bit": ["0", "1"],
    "temperature": ["temperature", "temperature", "temperatures[..., None]"],
    "signed": ["advantage[..., None]", "advantage[..., None]", "-0.5", "bias"],
    "half": ["torch.bfloat16", "torch.float16"],
    "fill": ["-torch.inf", "-torch.inf", "-1e4", "0.1"],
    "order": ["<=", "<=", ">", ">", "=="],
    "reaches": ["==", ">=", "<"],
    "threshold": ["-1e4", "-1e4", "0.1", "1"],
    "mask": ["mask", "mask", "(labels != -100)"],
    "options": ["weight=classes", "label_smoothing=0.125", "ignore_index=-100"],
    "function": "torch.tanh torch.sigmoid torch.square F.softplus F.logsigmoid F.relu".split(),
    "odd": ["torch.sin", "torch.tanh", "torch.expm1", "torch.sinh"],
    "cdf": ["torch.sigmoid", "torch.sigmoid", "torch.special.ndtr"],
    "extreme": ["min", "max"],
    "total": ["sum", "mean"],
}

# h, w and b are the hidden states, the weight and the bias.
LAYERS = ["F.linear(h, w)", "F.linear(h, w, b)", "(h @ w.T)", "F.linear(h, weight=w)"]
