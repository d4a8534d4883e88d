import torch.nn.functional as F
from helpers import points
from torch import exp, expm1, log, log1p, sigmoid

from idioms.catalogue import idioms
from idioms.softmax import FAR

X = points(-120, -20, -1e-5, 0, 2, 20, 120)
NEGATIVE = points(-40, -2, -0.5, -1e-10)
idioms("logexp.log_sigmoid", X, F.logsigmoid, plain=lambda x: log(sigmoid(x)))
idioms(
    "logexp.log_one_minus_sigmoid",
    X,
    lambda x: F.logsigmoid(-x),
    log=lambda x: log(1 - x.sigmoid()),
    log1p=lambda x: log1p(-sigmoid(x)),
)
idioms(
    "logexp.log_sigmoid",
    points((-120, 1), (120, 0), (30, 1), (0, 0.5), (1, 0.25)),
    lambda x, t: F.binary_cross_entropy_with_logits(x, t),
    bce=lambda x, t: -(t * log(sigmoid(x)) + (1 - t) * log(1 - sigmoid(x))).mean(),
)
idioms("logexp.softplus", X, log=lambda x: log(exp(x) + 1), log1p=lambda x: exp(x).log1p())
idioms("logexp.softplus_of_sum", FAR, plain=lambda z: log(1 + exp(z).sum(-1)))
idioms("logexp.sigmoid", X, sigmoid, plain=lambda x: exp(x) / (1 + exp(x)))
idioms("logexp.logistic", X, sigmoid, plain=lambda x: 1 / (1 + exp(-x)))
idioms("logexp.log1mexp", NEGATIVE, lambda x: log(-expm1(x)), plain=lambda x: log(1 - exp(x)))
idioms(
    "logexp.log_expm1",
    points(1e-10, 0.5, 3, 120),
    lambda x: log(expm1(x)),
    plain=lambda x: log(exp(x) - 1),
)
idioms(
    "logexp.log_of_exponentials",
    points((120, 119), (-120, -121), (1, 0)),
    sum=lambda a, b: log(exp(a) + exp(b)),
    weighted=lambda a, b: log(0.25 * exp(a) + 0.75 * exp(b)),
    difference=lambda a, b: log(exp(a) - exp(b)),
)
SMALL = points(1e-9, -1e-7, 0.5)
idioms("logexp.log1p", SMALL, log1p, atol=0, plain=lambda x: log(1 + x))
idioms("logexp.expm1", SMALL, expm1, atol=0, plain=lambda x: exp(x) - 1)
