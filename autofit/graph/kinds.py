"""Primitives grouped by how XLA treats them."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# XLA's CPU backend computes these once rather than in each consumer.
COSTLY = _names(
    """acospi asinpi atan2pi atanpi cospi exp2m1 log2p1 sinpi tanpi acos acosh asin asinh atan atan2 atanh
    bessel_i0e bessel_i1e cbrt cos cosh digamma div erf erf_inv erfc exp exp2 expm1 igamma igamma_grad_a
    igammac lgamma log log1p log2 logistic polygamma pow random_gamma_grad regularized_incomplete_beta
    rem rsqrt sin sinh sqrt tan tanh zeta"""
)
ELEMENTWISE = COSTLY | _names(
    """abs add add_any and ceil clamp clz complex conj convert_element_type eq eq_to floor fma fmuladd ge
    gt imag integer_pow is_finite le le_to lt lt_to max min mul mulhi ne neg nextafter not
    one_minus_square or polynomial population_count real reduce_precision round select_n shift_left
    shift_right_arithmetic shift_right_logical sign square sub xor"""
)
# The same bytes under another shape. A transpose is one too where a product absorbs it.
VIEWS = _names("reshape squeeze transpose copy sharding_constraint reshard random_wrap random_unwrap")
# Computed inside their consumers, unless one of those needs its operands in memory.
FUSIBLE = ELEMENTWISE | _names(
    """bitcast_convert_type broadcast_in_dim concatenate dynamic_slice gather iota overwrite pad
    random_bits rev shift_indices slice split stack take_step threefry2x32 tile unstack zeros"""
)
# These store their result, but compute their operands on the fly.
REDUCTIONS = _names(
    """argmax argmin reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor
    dynamic_update_slice put_step"""
)
# These turn values into positions.
ORDERING = frozenset({"argmax", "argmin", "sort", "top_k", "approx_top_k"})
# These give the largest or the smallest of some entries.
EXTREMES = frozenset(
    prefix + kind
    for prefix in ("reduce_", "reduce_window_", "cum", "p", "scatter-")
    for kind in ("max", "min")
)
ROUNDING = frozenset({"floor", "ceil", "round"})
# These jump at some operand. So does `round`, but halfway between the values that scaling aims an extreme at.
JUMPING = _names("eq ne lt le gt ge eq_to lt_to le_to sign rem floor ceil")
PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})
LIGHT = VIEWS | FUSIBLE | REDUCTIONS
