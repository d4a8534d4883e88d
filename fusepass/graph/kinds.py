"""The canonical operation names, grouped by how they move data and gradients."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


LOGS = _names("log log2 log10")
COMPARISONS = _names("eq ne gt ge lt le")

# Pointwise, with a slope that does not depend on the operands' values, or only selects by them.
LINEAR = _names("""
    add sub neg add_scaled cast detach where clamp maximum minimum fmax fmin relu relu6 leaky_relu
    hardtanh threshold abs sign sgn floor ceil round trunc frac nan_to_num deg2rad rad2deg copysign
    floor_divide bitwise integer_arithmetic l1_loss
""")
# Pointwise, with a pole, an edge of the domain or an overflow at finite operands.
SINGULAR = LOGS | _names("""
    div pow sqrt rsqrt exp exp2 expm1 log1p sinh cosh tan acos asin acosh atanh atan2 hypot erfinv
    logit xlogy xlog1py entr lgamma digamma polygamma ndtri fmod remainder addcdiv i0 i1 kl_div
    fusepass.xlogy fusepass.logit
""")
SMOOTH = _names("""
    mul sin cos tanh atan asinh sinc erf erfc erfcx ndtr log_ndtr i0e i1e sigmoid logsigmoid gelu
    softplus silu mish elu selu celu softsign hardswish hardsigmoid logaddexp logaddexp2 lerp
    addcmul mse_loss smooth_l1_loss huber_loss binary_cross_entropy
    binary_cross_entropy_with_logits
""")
# Their slope is finite wherever their value is, even at an infinite operand.
FLAT_AT_INFINITY = _names("""
    exp exp2 expm1 sigmoid logsigmoid softplus tanh atan erf erfc ndtr softmax log_softmax
""")
PREDICATES = COMPARISONS | _names("""
    not and or xor isnan isinf isfinite isposinf isneginf signbit isclose
""")
POINTWISE = LINEAR | SINGULAR | SMOOTH | PREDICATES

# These take params["dims"] (None for all) and params["keepdim"].
LINEAR_REDUCTIONS = _names("sum mean amax amin nansum nanmean")
REDUCTIONS = LINEAR_REDUCTIONS | _names("prod logsumexp norm var std any all argmax argmin")
# These couple the elements along params["dims"] and keep the shape.
ROWWISE = _names("softmax log_softmax normalize cumsum cumprod logcumsumexp flip")

# Each element of the result is an element of the one operand.
REARRANGEMENTS = _names("reshape permute expand slice gather index")
JOINS = _names("cat stack")

# Taken to give finite results, so that they raise no alarm in ordinary models.
LAYERS = _names("""
    matmul mm bmm mv addmm baddbmm einsum linear bilinear conv1d conv2d conv3d convolution
    conv_transpose1d conv_transpose2d conv_transpose3d layer_norm rms_norm group_norm batch_norm
    instance_norm embedding scaled_dot_product_attention
""")
RANDOM = _names("""
    dropout dropout1d dropout2d dropout3d alpha_dropout native_dropout rrelu bernoulli poisson
    multinomial normal rand_like randn_like randint_like gumbel_softmax uniform exponential
""")
# Functions and methods that write to no argument, and have no ATen schema to say so.
PURE = _names("""
    dropout1d dropout2d dropout3d tanhshrink softmin gumbel_softmax local_response_norm interpolate
    upsample upsample_nearest upsample_bilinear grid_sample affine_grid fold lp_pool1d lp_pool2d
    lp_pool3d max_unpool1d gaussian_nll_loss multilabel_soft_margin_loss linear_cross_entropy
    multi_head_attention_forward grouped_mm unique unravel_index byte char short cfloat cdouble new
    ndimension data_ptr tolist register_hook retain_grad is_ is_not contains truth lshift rshift
    sym_float sym_int sym_max sym_min sym_not sym_ite sym_sum _check _check_is_size from_numpy
    asarray radd rmul rtruediv rdiv rpow rmod rfloordiv rmatmul rand ror rxor
""")
# These read a tensor's metadata, never its elements.
QUERIES = _names("""
    size sym_size numel sym_numel nelement dim stride sym_stride len is_contiguous empty_like
    _assert_tensor_metadata
""")
NAN_TESTS = _names("""
    isnan isinf isfinite isposinf isneginf nan_to_num nansum nanmean nanmedian nanquantile fmax fmin
""")
# Losses whose integer targets are labels. For all others they are numbers.
CLASSIFICATIONS = _names("cross_entropy nll_loss")
