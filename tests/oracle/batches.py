"""The tensors that a generated loss may read, with hazards that are drawn one by one."""

import torch

HIDDEN = 8
HALVES = torch.bfloat16, torch.float16
LOWEST = torch.finfo(torch.float32).min
_ALWAYS_LEARNED = {"x", "h", "w", "b"}
_MAY_BE_LEARNED = "y", "g", "u", "bias", "temperature", "temperatures", "upper", "lower", "angle"


def batch(draw, themes, rows, unsliced, width):
    """(the tensors by name, the names of those that need gradients, what is unusual in them)

    x and y are logits, or else h and g are hidden states, and w and u their weights. All of these
    have the `unsliced` rows, of which the loss reads the first `rows`.
    """
    generator = torch.Generator().manual_seed(draw.getrandbits(32))
    notes = []

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def uniform(*shape):
        return torch.rand(shape, generator=generator)

    def happens(note, chance, theme=None):
        if draw.random() < (min(0.7, 4 * chance) if theme in themes else chance):
            notes.append(note)
            return True
        return False

    ids, others = torch.randint(40, width, (2, *rows), generator=generator)
    t = {
        "x": 2 * normal(*unsliced, width),
        "y": 2 * normal(*unsliced, width),
        "h": normal(*unsliced, HIDDEN),
        "g": normal(*unsliced, HIDDEN),
        "w": 0.7 * normal(width, HIDDEN),
        "u": 0.7 * normal(width, HIDDEN),
        "b": normal(width),
        "bias": normal(width),
        "classes": uniform(width) + 0.5,
        "allowed": uniform(*rows, width) > 0.3,
        "soft": uniform(*rows, width) * (uniform(*rows, width) > draw.choice([0.5, 0.98])),
        "ids": ids,
        "others": others,
        "mask": uniform(*rows) > 0.3,
        "advantage": normal(*rows) * (uniform(*rows) > 0.25),
        "fraction": uniform(*rows) * (uniform(*rows) > 0.25),
        "temperature": uniform() + 0.5,
        "temperatures": uniform(*rows) + 0.5,
        "lower": normal(*rows),
        "angle": (uniform(*rows) + 0.25) * (uniform(*rows) > 0.25),
        "matrix": 0.1 * normal(*rows, 3, 3) + 0.7 * torch.eye(3),
    }
    t["matrix"] *= torch.logspace(0, -4, ids.numel()).view(*rows, 1, 1)
    t["upper"] = t["lower"] + uniform(*rows) + 0.25
    t["labels"] = ids.masked_fill(~t["mask"], -100)
    if draw.random() < 0.4:  # both edges of each bin are far out
        t["lower"] += 20
        t["upper"] += 20
    if draw.random() < 0.3:
        t["lower"], t["upper"] = t["upper"], t["lower"]
    if happens("near-equal rows", 0.15, "differences"):
        distance = draw.choice([1e-2, 1e-3, 1e-4, 0])
        for ours, theirs in ("xy", "hg", "wu"):
            t[theirs] = t[ours] + distance * normal(*t[ours].shape)
    if happens("a peak", 0.12, "signs"):
        t[draw.choice("xxy")][..., 1] = draw.choice([12, 12, 40, 100])
    if happens("no labels", 0.07, "masks") and draw.random() < 0.6:
        t["mask"][:], t["labels"][:] = False, -100
    if t["mask"].numel() and happens("a spoiled row", 0.14, "masks"):
        _spoil(draw, t, tuple(draw.randrange(size) for size in rows))
    if happens("halves", 0.1, "halves") or ("halves" in themes and happens("halves", 0.7)):
        half = draw.choice(HALVES)
        for name in draw.choice(["xyhgwub", "xyhgwub", "xhwb", "ygu"]):
            t[name] = t[name].to(half)
    if happens("filled columns", 0.25, "halves"):
        fill = draw.choice([-torch.inf, -torch.inf, -torch.inf, LOWEST, LOWEST, -1e9, -1e4, -1e4])
        for x in (t[name] for name in draw.choice(["xy", "xy", "xy", "x", "y"])):
            x[..., 8:40] = fill if fill == -torch.inf else max(fill, torch.finfo(x.dtype).min)
        notes[-1] += f" of {fill:.3g}"
    learned = _ALWAYS_LEARNED | {name for name in _MAY_BE_LEARNED if draw.random() < 0.5}
    return t, learned, notes


def _spoil(draw, t, row):
    """Each way to discard the row is switched on or off by itself."""
    value, columns = draw.choice(
        [(torch.nan, -3), (torch.nan, -3), (torch.nan, slice(None)), (-torch.inf, slice(None))]
    )
    for name in draw.choice(["xh", "xh", "yg", "xyhg"]):
        t[name][row][columns] = value if name in "xy" else torch.nan
    is_discarded = draw.random() < 0.6
    t["mask"][row] = not is_discarded
    t["labels"][row] = -100 if is_discarded else t["ids"][row]
    if draw.random() < 0.6:
        t["advantage"][row] = 0
