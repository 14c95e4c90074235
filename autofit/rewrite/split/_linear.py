"""Which operations may be applied to each slice's part of a sum, in place of the finished sum.

Being linear in the reals is not enough. `(1 + 0) / 0` is infinite where `1 / 0 + 0 / 0` is NaN, and an
int8 sum wraps around before it is cast to float. Such operations wait for the finished sum.
"""

from collections.abc import Collection

import jax.numpy as jnp
import numpy as np

from autofit.graph import BARRIER, Node, Var
from autofit.rewrite.split._known import known_value
from autofit.rewrite.split._partials import WIDE, is_narrow

_FIRST, _ALL = slice(1), slice(None)
# The operands in which each primitive is linear, taken together.
LINEAR: dict[str, slice] = {
    **dict.fromkeys(("transpose", "reshape", "squeeze", "broadcast_in_dim", "slice", "rev", "tile"), _FIRST),
    **dict.fromkeys(("split", "unstack", "dynamic_slice", "copy", "sharding_constraint", "reshard"), _FIRST),
    **dict.fromkeys(("neg", "div", "real", "imag", "conj", "convert_element_type"), _FIRST),
    **dict.fromkeys(("reduce_sum", "cumsum", "fft", "all_gather", "reduce_scatter", "all_to_all"), _FIRST),
    **dict.fromkeys(("add", "add_any", "sub", "concatenate", "stack", "pad", "complex"), _ALL),
    **dict.fromkeys(("psum", "psum_invariant", "ppermute", BARRIER), _ALL),
    "select_n": slice(1, None),
    "dynamic_update_slice": slice(2),
    "scatter-add": slice(0, 3, 2),
}
_LINEAR_ON_INTEGERS = (
    "add",
    "add_any",
    "psum",
    "psum_invariant",
    "reduce_sum",
    "broadcast_in_dim",
    "reshape",
)


def can_be_summed(v: Var) -> bool:
    """A boolean product is no sum, and eight bits of float would round each slice's part away."""
    return v.dtype != jnp.bool_ and not (jnp.issubdtype(v.dtype, jnp.floating) and v.dtype.itemsize == 1)


def linear_addends(node: Node, sums: Collection[Var]) -> list[int] | None:
    """If `node` is linear in the operands among `sums`, the other operands that it adds to them."""
    marked = [i for i, v in enumerate(node.inputs) if v in sums]
    if node.op == "mul":
        linear = marked[:1]
    elif node.op in LINEAR:
        linear = list(range(len(node.inputs))[LINEAR[node.op]])
    else:
        return None
    if not set(marked) <= set(linear) or not _distributes(node, linear):
        return None
    return sorted(set(linear).difference(marked))


def _distributes(node: Node, linear: list[int]) -> bool:
    """Whether `node` distributes over a sum in its `linear` operands, in the types that they have."""
    out = node.outputs[0]
    if not can_be_summed(out):
        return False
    if not jnp.issubdtype(out.dtype, jnp.inexact):
        return node.op in _LINEAR_ON_INTEGERS
    if not all(_keeps_range(node.inputs[i].dtype, out.dtype) for i in linear):
        return False
    if node.op in ("mul", "div"):
        if any(v.dtype != out.dtype for v in node.inputs):
            return False
        factors = [known_value(v) for i, v in enumerate(node.inputs) if i not in linear]
        return all(x is not None and np.isfinite(x).all() and (node.op == "mul" or x.all()) for x in factors)
    return True


def _keeps_range(source: np.dtype, target: np.dtype) -> bool:
    """Whether a partial sum can change type with no more than a rounding's difference to the whole.

    A float16 sum that overflows must be seen to: loss scaling waits for that.
    """
    if source == target:
        return True
    if not jnp.issubdtype(source, jnp.inexact):
        return False
    held = WIDE if is_narrow(target) else target
    return jnp.finfo(WIDE).maxexp <= jnp.finfo(source).maxexp <= jnp.finfo(held).maxexp
