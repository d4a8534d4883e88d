"""The table of operations. Whatever is not in it is opaque: no rule reads it or sees through it."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from fusepass.graph.maths import E

INF = math.inf
HALVES = (torch.float16, torch.bfloat16)
Interval = tuple[float, float]
REAL, NOT_NEGATIVE, UNIT, SIGNED_UNIT = (-INF, INF), (0, INF), (0, 1), (-1, 1)


class Kind(Enum):
    LEAF = auto()
    POINTWISE = auto()
    PREDICATE = auto()  # pointwise, and gives booleans
    REDUCTION = auto()
    ROWWISE = auto()  # couples the elements along some dims, and keeps the rank and the other sizes
    VIEW = auto()  # each element of the result is an element of the one operand
    JOIN = auto()
    POOLING = auto()
    LOSS = auto()
    PARTS = auto()  # a tuple, or a boolean selection
    # We know what the rest write to, and do not model their values.
    LAYER = auto()  # taken to give finite results, so that ordinary models raise no alarm
    RANDOM = auto()
    QUERY = auto()  # reads a tensor's metadata, never its elements
    OTHER = auto()


class Slope(Enum):
    CONSTANT = auto()  # it does not depend on the operands' values, or only selects by them
    LEVELS_OFF = auto()  # finite wherever the value is, even at an infinite operand
    CURVED = auto()


class Reads(Enum):
    """Which elements of an operand one element of the result is computed from. `dims.py` turns
    this into the dims that line up, and `liveness.py` into the way that a mask goes back.
    """

    ALL = auto()  # or we cannot say, so no mask gets past
    SAME_POSITION = auto()  # after broadcasting
    # These are at the same position, but for the call's `dims`.
    ALL_ALONG_DIMS = auto()
    PRESENT_ALONG_DIMS = auto()  # all that are not -inf
    EARLIER_ALONG_DIMS = auto()
    FLIPPED = auto()
    ROLLED = auto()
    SORTED = auto()
    JOINED = auto()
    WINDOW = auto()  # given by a kernel's size, stride, padding and dilation
    ALL_CLASSES = auto()  # of one sample of a loss
    # Each of these is one element, which the call would also take from a tensor of positions.
    RESHAPED = auto()
    PERMUTED = auto()
    SLICED = auto()
    LOOKED_UP = auto()
    CONTRACTED = auto()  # as an einsum says


@dataclass(frozen=True, eq=False)
class Traits:
    """One row of the table."""

    kind: Kind
    spellings: str = ""  # besides the operation's own name
    # The parameters, which are all operands unless calls.py has a parser for the operation. With
    # None, two calls are the same only if they are written alike.
    arguments: str | None = None
    reads: Reads = Reads.ALL
    slope: Slope = Slope.CURVED
    range: Interval = REAL
    # These three are about the operand at `index`.
    domain: Interval = REAL  # outside it the result is NaN, or may overflow
    poles: tuple[float, ...] | None = ()  # where the value is infinite; None if we cannot say
    steep_at: tuple[float, ...] = ()  # where the value is finite and the slope is not
    index: int = 0
    tests_nan: bool = False
    is_pure: bool = True  # False if it writes to arguments that its schema does not declare


pointwise = partial(Traits, Kind.POINTWISE, reads=Reads.SAME_POSITION)
predicate = partial(Traits, Kind.PREDICATE, reads=Reads.SAME_POSITION)
unary, binary = (partial(pointwise, arguments=names) for names in ("input", "input other"))
linear = partial(pointwise, slope=Slope.CONSTANT)
levelling = partial(unary, slope=Slope.LEVELS_OFF)
logarithm = partial(unary, domain=NOT_NEGATIVE, poles=(0,))
comparison = partial(predicate, arguments="input other")
reduction = partial(Traits, Kind.REDUCTION, reads=Reads.ALL_ALONG_DIMS)
rowwise = partial(Traits, Kind.ROWWISE, reads=Reads.ALL_ALONG_DIMS)
cumulative = partial(rowwise, reads=Reads.EARLIER_ALONG_DIMS)
normalising = partial(rowwise, reads=Reads.PRESENT_ALONG_DIMS, slope=Slope.LEVELS_OFF)
view = partial(Traits, Kind.VIEW, slope=Slope.CONSTANT)
join = partial(Traits, Kind.JOIN, reads=Reads.JOINED, slope=Slope.CONSTANT)
pooling = partial(Traits, Kind.POOLING, slope=Slope.CONSTANT)
contraction = partial(Traits, Kind.LAYER, reads=Reads.CONTRACTED)
_SMALL, _LEGACY = (-INF, 10), "size_average reduce reduction"  # exp(10) still fits in a half


class Op(Enum):
    OPAQUE = Traits(Kind.OTHER, is_pure=False)
    SCALAR = Traits(Kind.LEAF)  # a number that is known only at run time
    CONST = Traits(Kind.LEAF, """zeros ones full zeros_like ones_like full_like new_zeros new_ones
        new_full new_tensor scalar_tensor tensor as_tensor""")  # fmt: skip

    ADD = linear()
    SUB = linear("subtract rsub")
    NEG = linear("negative", "input")
    ABS = linear("absolute", "input", range=NOT_NEGATIVE)
    RELU = linear(arguments="input", range=NOT_NEGATIVE)
    DETACH = linear(arguments="input")
    CAST = linear("""to type type_as _to_copy cpu cuda clone contiguous alias pos float double half
        bfloat16 long int bool""")  # fmt: skip
    WHERE = linear("masked_fill")
    CLAMP = linear("clip clamp_min clamp_max")
    MAXIMUM = linear(arguments="input other")
    MINIMUM = linear(arguments="input other")
    NAN_TO_NUM = linear(tests_nan=True)
    FMAX_OR_FMIN = linear("fmax fmin", tests_nan=True)
    FLOOR_DIVIDE = linear("floordiv")
    PIECEWISE = linear("""relu6 leaky_relu hardtanh threshold sign sgn floor ceil round trunc frac
        deg2rad rad2deg copysign""")  # fmt: skip
    MUL = binary("multiply")
    DIV = pointwise("truediv true_divide divide reciprocal", poles=(0,), index=1)
    REMAINDER = pointwise("mod fmod", poles=(0,), index=1)
    POW = pointwise("square float_power", domain=NOT_NEGATIVE, steep_at=(0,))
    SQRT = unary(range=NOT_NEGATIVE, domain=NOT_NEGATIVE, steep_at=(0,))
    RSQRT = logarithm()
    LOG = logarithm()
    LOG2 = logarithm()
    LOG10 = logarithm()
    LOG1P = unary(domain=(-1, INF), poles=(-1,))
    EXP = levelling(range=NOT_NEGATIVE, domain=_SMALL)
    EXP2 = levelling(domain=_SMALL)
    EXPM1 = levelling(domain=_SMALL)
    SIGMOID = levelling("expit", range=UNIT)
    LOGSIGMOID = levelling("log_sigmoid", range=(-INF, 0))
    SOFTPLUS = pointwise(slope=Slope.LEVELS_OFF, range=NOT_NEGATIVE)
    TANH = levelling(range=SIGNED_UNIT)
    ERF = levelling(range=SIGNED_UNIT)
    ATAN = levelling("arctan")
    ERFC = levelling(range=(0, 2))
    NDTR = levelling(range=UNIT)
    SINH = unary(domain=(-10, 10))
    COSH = unary(range=(1, INF), domain=(-10, 10))
    I0 = unary(range=(1, INF), domain=(-10, 10))
    TAN = unary(poles=None)
    ASINH = unary("arcsinh")
    SIN = unary(range=SIGNED_UNIT)
    COS = unary(range=SIGNED_UNIT)
    ACOS = unary("arccos", domain=SIGNED_UNIT, steep_at=(-1, 1))
    ASIN = unary("arcsin", domain=SIGNED_UNIT, steep_at=(-1, 1))
    ACOSH = unary("arccosh", domain=(1, INF), steep_at=(1,))
    ATANH = unary("arctanh", domain=SIGNED_UNIT, poles=(-1, 1))
    ERFINV = unary(domain=SIGNED_UNIT, poles=(-1, 1))
    HYPOT = binary(poles=None, steep_at=(0,))
    LOGIT = pointwise(poles=None)
    ENTR = unary(poles=None)
    XLOGY = binary(poles=None)
    XLOG1PY = binary(poles=None)
    LOGADDEXP = binary("logaddexp2", steep_at=(-INF,))
    # Only rules write these four. See `composites.gate` and `rules/shared/products.py`.
    GATE = linear(arguments="live input")
    VANISHING_LOG = linear()
    WEIGHT_OF_VANISHING_LOG = linear()
    LOG_OF_MIXED_PROBABILITY = pointwise(poles=None)
    # The identity, on a row program's result. Like a curved function, it needs a gate where a NaN
    # or inf is discarded.
    KEEP_LIVE = unary("fusepass._keep_live")
    SMOOTH = pointwise("""sinc erfcx log_ndtr i0e i1e gelu silu mish elu selu celu
        softsign hardswish hardsigmoid lerp addcmul""")  # fmt: skip
    SINGULAR = pointwise("""atan2 arctan2 lgamma gammaln digamma psi polygamma ndtri
        addcdiv i1 fusepass.xlogy fusepass.logit""", poles=None)  # fmt: skip

    EQ = comparison()
    NE = comparison("not_equal")
    GT = comparison("greater")
    GE = comparison("greater_equal")
    LT = comparison("less")
    LE = comparison("less_equal")
    NOT = predicate("invert logical_not bitwise_not")
    AND = predicate("and_ logical_and bitwise_and")
    OR = predicate("or_ logical_or bitwise_or")
    XOR = predicate("logical_xor bitwise_xor")
    ISNAN = predicate("isinf isfinite isposinf isneginf", tests_nan=True)
    OTHER_PREDICATE = predicate("isclose signbit")

    SUM = reduction(slope=Slope.CONSTANT)
    MEAN = reduction(slope=Slope.CONSTANT)
    AMAX = reduction("max", slope=Slope.CONSTANT)
    AMIN = reduction("min", slope=Slope.CONSTANT)
    NANSUM = reduction(slope=Slope.CONSTANT, tests_nan=True)
    NANMEAN = reduction(slope=Slope.CONSTANT, tests_nan=True)
    LOGSUMEXP = reduction(steep_at=(-INF,))
    NORM = reduction("linalg_norm linalg_vector_norm", range=NOT_NEGATIVE)
    VAR = reduction(range=NOT_NEGATIVE)
    STD = reduction(range=NOT_NEGATIVE)
    PROD = reduction()
    ANY = reduction()
    ALL = reduction()
    ARGMAX = reduction()
    ARGMIN = reduction()
    RANKED = reduction(slope=Slope.CONSTANT)  # Only `rows/ranking.py` writes it.
    SOFTMAX = normalising("_softmax", range=UNIT)
    LOG_SOFTMAX = normalising("_log_softmax", range=(-INF, 0))
    LOGCUMSUMEXP = cumulative(steep_at=(-INF,))
    CUMSUM = cumulative(slope=Slope.CONSTANT)
    CUMPROD = cumulative()
    FLIP = rowwise(reads=Reads.FLIPPED, slope=Slope.CONSTANT)
    ROLL = rowwise(reads=Reads.ROLLED, slope=Slope.CONSTANT)
    SORT = rowwise(reads=Reads.SORTED, slope=Slope.CONSTANT)
    ARGSORT = rowwise(slope=Slope.CONSTANT)
    NORMALIZE = rowwise()
    POOL = pooling("""avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d
        max_pool3d""", reads=Reads.WINDOW)  # fmt: skip
    ADAPTIVE_POOL = pooling("""adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
        adaptive_max_pool1d adaptive_max_pool2d
        adaptive_max_pool3d""", reads=Reads.ALL_ALONG_DIMS)  # fmt: skip

    RESHAPE = view("""view view_as reshape_as _unsafe_view flatten unflatten ravel squeeze
        unsqueeze""", reads=Reads.RESHAPED)  # fmt: skip
    PERMUTE = view("""transpose swapaxes swapdims movedim moveaxis t numpy_T
        mT""", reads=Reads.PERMUTED)  # fmt: skip
    EXPAND = view("expand_as broadcast_to", reads=Reads.SAME_POSITION)
    SLICE = view("select narrow diagonal", reads=Reads.SLICED)
    GATHER = view(reads=Reads.LOOKED_UP)
    INDEX = view("""getitem getattr index_select take_along_dim take diag repeat
        tile""", reads=Reads.LOOKED_UP)  # fmt: skip
    CAT = join("concat concatenate")
    STACK = join()
    TUPLE = Traits(Kind.PARTS, "unbind chunk split split_with_sizes tensor_split")
    COMPACT = Traits(Kind.PARTS, "masked_select")

    # After input and target: the arguments of torch.nn.functional | those of the ATen operator.
    # Those that are pointwise become a LOSS when they reduce.
    LOSS = Traits(Kind.LOSS, reads=Reads.ALL_CLASSES)
    KL_DIV = pointwise("", f"{_LEGACY} log_target | reduction log_target", poles=None)
    MSE_LOSS = pointwise("", f"{_LEGACY} weight | reduction")
    L1_LOSS = linear("", f"{_LEGACY} weight | reduction")
    SMOOTH_L1_LOSS = pointwise("", f"{_LEGACY} beta | reduction beta")
    HUBER_LOSS = pointwise("", "reduction delta weight | reduction delta")
    BINARY_CROSS_ENTROPY = pointwise("", f"weight {_LEGACY} | weight reduction")
    BINARY_CROSS_ENTROPY_WITH_LOGITS = pointwise(
        "", f"weight {_LEGACY} pos_weight | weight pos_weight reduction"
    )
    NLL_LOSS = Traits(Kind.LOSS, "nll_loss_nd", """weight size_average ignore_index reduce reduction
        | weight reduction ignore_index""")  # fmt: skip
    CROSS_ENTROPY = Traits(Kind.LOSS, "cross_entropy_loss", """weight size_average ignore_index
        reduce reduction label_smoothing
        | weight reduction ignore_index label_smoothing""")  # fmt: skip

    EMBEDDING = Traits(Kind.LAYER)
    LINEAR = contraction()
    MATMUL = contraction("mm bmm")
    ADDMM = contraction()
    EINSUM = contraction()
    SCALED_DOT_PRODUCT_ATTENTION = contraction()
    MULTI_HEAD_ATTENTION_FORWARD = contraction()
    CONVOLVE = Traits(Kind.LAYER, "conv1d conv2d conv3d", reads=Reads.WINDOW)
    LAST_DIMS_NORM = Traits(Kind.LAYER, "layer_norm rms_norm", reads=Reads.ALL_ALONG_DIMS)
    LAYER = Traits(Kind.LAYER, """mv baddbmm bilinear convolution conv_transpose1d conv_transpose2d
        conv_transpose3d group_norm""")  # fmt: skip
    BATCH_NORM = Traits(Kind.LAYER, """instance_norm native_batch_norm cudnn_batch_norm
        miopen_batch_norm _batch_norm_impl_index batch_norm_update_stats batch_norm_gather_stats
        batch_norm_gather_stats_with_counts
        fused_moving_avg_obs_fake_quant""", is_pure=False)  # fmt: skip
    DROPOUT = Traits(Kind.RANDOM, reads=Reads.SAME_POSITION)
    RANDOM = Traits(Kind.RANDOM, """dropout1d dropout2d dropout3d alpha_dropout native_dropout
        rrelu bernoulli poisson multinomial normal rand_like randn_like randint_like gumbel_softmax
        uniform exponential""")  # fmt: skip
    QUERY = Traits(Kind.QUERY, """size sym_size numel sym_numel nelement dim ndimension stride
        sym_stride len is_contiguous empty_like _assert_tensor_metadata""")  # fmt: skip
    # These replace some elements of their first argument, which is their only operand.
    OVERWRITE = Traits(Kind.OTHER, """masked_scatter index_put index_fill index_copy scatter tril
        triu""", reads=Reads.SAME_POSITION)  # fmt: skip
    SCATTER_ADD = Traits(Kind.OTHER, "index_add scatter_reduce")
    NANMEDIAN = Traits(Kind.OTHER, "nanquantile", tests_nan=True)
    # These write to no argument, and have no ATen schema to say so.
    PURE = Traits(Kind.OTHER, """tanhshrink softmin local_response_norm interpolate upsample fold
        upsample_nearest upsample_bilinear grid_sample affine_grid lp_pool1d lp_pool2d lp_pool3d
        max_unpool1d gaussian_nll_loss multilabel_soft_margin_loss linear_cross_entropy byte char
        new grouped_mm unique unravel_index short cfloat cdouble data_ptr
        tolist register_hook retain_grad is_ is_not not_ contains truth lshift rshift sym_float
        sym_int sym_max sym_min sym_not sym_ite sym_sum _check _check_is_size from_numpy asarray
        radd rmul rtruediv rdiv rpow rmod rfloordiv rmatmul ror rxor""")  # fmt: skip

    def __init__(self, traits: Traits) -> None:
        self.traits, self.kind = traits, traits.kind

    __hash__ = object.__hash__  # faster than Enum's own, and operations are keys everywhere

    def __repr__(self) -> str:
        return self.name.lower()

    __str__ = __repr__

    def __call__(self, first: "E", *rest: Any, **kwargs: Any) -> "E":
        """The notation of rules. On patterns this builds a pattern; on values, graph nodes."""
        return first.apply(self, first, *rest, **kwargs)


def op_named(name: str | None) -> Op:
    return _SPELLINGS.get(name or "", Op.OPAQUE)


def _of_kind(*kinds: Kind) -> frozenset[Op]:
    return frozenset(op for op in Op if op.kind in kinds)


_SPELLINGS = {name: op for op in Op for name in (str(op), *op.traits.spellings.split())}
POINTWISE, PREDICATES = _of_kind(Kind.POINTWISE, Kind.PREDICATE), _of_kind(Kind.PREDICATE)
REDUCTIONS, ROWWISE = _of_kind(Kind.REDUCTION), _of_kind(Kind.ROWWISE)
REARRANGEMENTS, JOINS, LAYERS = _of_kind(Kind.VIEW), _of_kind(Kind.JOIN), _of_kind(Kind.LAYER)
RANDOM = _of_kind(Kind.RANDOM)
ATTENTIONS = (Op.SCALED_DOT_PRODUCT_ATTENTION, Op.MULTI_HEAD_ATTENTION_FORWARD)
MODELLED = frozenset(Op) - _of_kind(Kind.LAYER, Kind.RANDOM, Kind.QUERY, Kind.OTHER)
SINGULAR = frozenset(op for op in POINTWISE if op.traits.domain != REAL or op.traits.poles != ())
COMPARISONS = frozenset(op for op in PREDICATES if op.traits.arguments)
LOSSES = frozenset(op for op in Op if "|" in (op.traits.arguments or ""))
CLASSIFICATIONS = (Op.CROSS_ENTROPY, Op.NLL_LOSS)  # their integer targets are labels
OVERFLOWING = (Op.EXP, Op.EXP2, Op.EXPM1, Op.SINH, Op.COSH, Op.I0)
COMMUTATIVE = {Op.ADD, Op.MUL, Op.EQ, Op.AND, Op.OR}
SUMS_OF_PRODUCTS = ("matmul", "mm", "bmm", "mv", "dot", "outer", "einsum", "linear")  # by name
SELECTS = (Op.WHERE, Op.GATE)
LOGS = (Op.LOG, Op.LOG2, Op.LOG10)
