import torch
import torch.nn.functional as F
from helpers import NAN

from idioms.catalogue import idioms, noise

LABELS = torch.tensor([5, -100, 299, 0])
PADDED = noise(4, 300).index_fill(0, torch.tensor(1), NAN)

idioms(
    "rows.program", [noise(4, 300), LABELS], breaks=False, labels=lambda z, y: F.cross_entropy(z, y)
)
idioms(
    "rows.discarded",
    [PADDED, LABELS],
    lambda z, y: F.cross_entropy(z[[0, 2, 3]], y[[0, 2, 3]]),
    ignored=lambda z, y: F.cross_entropy(z, y),
)
