"""Every rule, along every axis that it claims, against the unsplit primitive."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, normal
from jax import lax
from jax._src.lax import linalg, parallel, windowed_reductions
from jax.experimental import layout, xla_metadata
from jax.extend.core import primitives
from jax.extend.random import threefry2x32_p
from registry import jax_primitives

from autofit import graph
from autofit.graph import _tracing, axes, kinds
from autofit.graph.axes import Axis
from autofit.graph.batch._labels import Follower
from autofit.rewrite.split._linear import LINEAR, linear_addends
from autofit.rewrite.split._one_slice import OneSlice
from autofit.rewrite.split._rows import Rows, _add_product
from autofit.rewrite.split._sliceable import slice_graph
from autofit.rewrite.split._typed import placed, under

# Equal sizes, so that a rule which confuses two dimensions still gives the right shapes.
X, Y = normal(3, 3, 3), normal(3, 3, 3, seed=1)
UNIT = np.float32(0.5) + np.tanh(X) / 3
INTS = np.arange(27, dtype=np.int32).reshape(3, 3, 3) * 7 % 11
PICKS, WORDS = INTS % 3, INTS.astype(np.uint32)
SQUARE = X @ X.swapaxes(1, 2) + np.eye(3, dtype=np.float32)
SIX = normal(6, 3)
POOL = (1, 2, 1), (1, 1, 1), "VALID"
COMBINE = {"sum": jnp.add, "prod": jnp.multiply, "max": jnp.maximum, "min": jnp.minimum}
COMBINE |= {"and": jnp.bitwise_and, "or": jnp.bitwise_or, "xor": jnp.bitwise_xor}


def primitive(name):
    return jax_primitives()[name]


def keyed(fn):
    return lambda seeds: fn(jax.vmap(jax.random.key)(seeds)), INTS[0, 0]


def scatters(method):
    def rowwise(x, i, y):
        return jax.vmap(lambda x, i, y: getattr(x.at[i], method)(y))(x, i, y)

    return [
        (rowwise, X, PICKS[0, 0], Y[0]),
        (lambda x, i, y: getattr(x.at[i], method)(y), X, np.int32([2, 0, 1]), Y),
    ]


def convolution(**groups):
    return lambda x, w: lax.conv_general_dilated(x, w, (1,), "SAME", **groups)


def max_pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, *POOL)


def collective(fn, *args):
    specs = {"in_specs": jax.P("i"), "out_specs": jax.P("i")}
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("i",))
    return jax.shard_map(fn, mesh=mesh, check_vma=bool(args), **specs), normal(4, 3, 2)


def constrained(x):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("i",))
    return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P()))


def resharded(x):
    mesh = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Explicit,))
    return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P()))


def with_layout(x):
    return layout.with_layout_constraint(x, layout.Layout((0, 1, 2)))


def hashed(name, words):
    return lambda x: primitive(name).bind(*(x + np.uint32(i) for i in range(words))), WORDS[0]


def solved(**options):
    return functools.partial(lax.linalg.triangular_solve, **options), SQUARE, Y


def scaled(x, y, scales):
    x, y, scales = x.astype(jnp.float8_e4m3fn), y.astype(jnp.float8_e4m3fn), scales.astype(jnp.bfloat16)
    numbers = (((2,), (2,)), ((0,), (0,)))
    return lax.scaled_dot(
        x, y, lhs_scale=scales, rhs_scale=scales / 2, dimension_numbers=numbers, preferred_element_type="f4"
    )


def scattered_to_maxima(x, y):
    return windowed_reductions._select_and_scatter(
        x, lax.ge, *POOL[:2], ((0, 0),) * 3, y, np.float32(0), lax.add
    )


def tagged(x):
    return xla_metadata.set_xla_metadata(x, tag="a")


# For each primitive: functions that use it, each with its arguments.
CASES = {
    "add_any": [(primitives.add_jaxvals_p.bind, X, Y)],
    "and": [(lax.bitwise_and, INTS, PICKS)],
    "or": [(lax.bitwise_or, INTS, PICKS)],
    "xor": [(lax.bitwise_xor, INTS, PICKS)],
    "not": [(lax.bitwise_not, INTS)],
    "mul": [(lax.mul, X, Y[:1]), (lambda x: x * 2, X)],
    "clamp": [(lambda x, y: lax.clamp(np.float32(-1), x, y), X, Y)],
    "select_n": [(lax.select_n, PICKS, X, Y, UNIT), (lax.select, np.True_, X, Y)],
    "convert_element_type": [(lambda x: x.astype(np.float32), INTS)],
    "bitcast_convert_type": [(lambda x: lax.bitcast_convert_type(x, np.uint8), X)],
    "integer_pow": [(lambda x: x**3, X)],
    "reduce_precision": [(lambda x: lax.reduce_precision(x, 5, 3), X)],
    "eq_to": [(lambda x, y: lax.eq_to_p.bind(x, y), X, Y)],
    "le_to": [(lambda x, y: lax.le_to_p.bind(x, y), X, Y)],
    "lt_to": [(lambda x, y: lax.lt_to_p.bind(x, y), X, Y)],
    "copy": [(jnp.copy, X)],
    "device_put": [(jax.device_put, X)],
    "sharding_constraint": [(constrained, X)],
    "reshard": [(resharded, X)],
    "shard_alike": [(lambda x, y: primitive("shard_alike").bind(x, y), X, Y)],
    "layout_constraint": [(with_layout, X)],
    "xla_metadata_value": [(tagged, X)],
    "polynomial": [(lambda x, y: primitive("polynomial").bind(x, np.float32(2), y, x), X, Y[:1])],
    "random_gamma_grad": [(lambda a, x: primitive("random_gamma_grad").bind(a, x), UNIT[0], UNIT[1])],
    "threefry4x32": [hashed("threefry4x32", 8)],
    "philox2x32": [hashed("philox2x32", 3)],
    "philox4x32": [hashed("philox4x32", 6)],
    "raw_bits": [keyed(lambda keys: primitive("raw_bits").bind(keys, shape=(3,)))],
    "random_poisson": [keyed(jax.vmap(lambda key: jax.random.poisson(key, 2.0, (3,))))],
    "empty": [(lambda: primitive("empty").bind(shape=(3, 3), dtype=X.dtype, out_sharding=None),)],
    "iota": [(lambda: lax.broadcasted_iota(np.float32, (3, 3), 1),)],
    "threefry2x32": [(threefry2x32_p.bind, *(WORDS[0] + i for i in range(4)))],
    "random_seed": [keyed(lambda keys: keys)],
    "random_clone": [keyed(jax.random.clone)],
    "random_unwrap": [keyed(jax.random.key_data)],
    "random_wrap": [(jax.random.wrap_key_data, WORDS[..., :2])],
    "random_split": [keyed(jax.vmap(lambda key: jax.random.split(key, 3)))],
    "random_fold_in": [keyed(lambda keys: jax.vmap(jax.random.fold_in)(keys, PICKS[0, 0]))],
    "random_gamma": [keyed(jax.vmap(lambda key: jax.random.gamma(key, 2.0, (3,))))],
    "random_bits": [
        keyed(jax.vmap(lambda key: jax.random.bits(key, (3,), np.uint8))),
        (lambda: jax.random.bits(jax.random.key(1), (3, 3)),),
    ],
    "broadcast_in_dim": [(lambda x: lax.broadcast_in_dim(x, (3, 3, 3), (0, 2)), X[0, :1])],
    "transpose": [(lambda x: x.transpose(1, 2, 0), X)],
    "reshape": [
        (lambda x: x.reshape(9, 3), X),
        (lambda x: x.reshape(1, 27), X),
        (lambda x: lax.reshape(x, (3, 9), (1, 2, 0)), X),
    ],
    "squeeze": [(jnp.squeeze, X[:, :1])],
    "stack": [(lambda x, y: jnp.stack([x, y, x], 1), X[0], Y[0])],
    "unstack": [(lambda x: jnp.unstack(x, axis=1), X)],
    "concatenate": [(lambda x, y: jnp.concatenate([x, y]), X[0], SIX)],
    "split": [(lambda x: jnp.split(x, 2), SIX)],
    "slice": [(lambda x: lax.slice(x, (3, 0), (6, 3)), SIX), (lambda x: lax.slice(x, (1, 0), (4, 3)), SIX)],
    "pad": [(lambda x: lax.pad(x, np.float32(2), [(3, 6, 0), (1, -1, 0), (0, 0, 0)]), X)],
    "tile": [(lambda x: lax.tile(x, (2, 1)), X[0])],
    "rev": [(lambda x: lax.rev(x, (1,)), X)],
    "dynamic_slice": [(lambda x, i: lax.dynamic_slice(x, (i, i, i), (3, 2, 3)), X, np.int32(1))],
    "dynamic_update_slice": [
        (lambda x, y, i: lax.dynamic_update_slice(x, y, (i, i, i)), X, Y[:, :2], np.int32(1))
    ],
    "reduce": [(lambda x: lax.reduce(x, np.float32(0), lambda a, b: a + b, (1,)), X)],
    **{
        f"reduce_{op}": [(functools.partial(getattr(lax, f"reduce_{op}"), axes=(1,)), INTS + 1)]
        for op in COMBINE
    },
    **{op: [(functools.partial(getattr(jnp, op), axis=1), X)] for op in ("argmax", "argmin")},
    **{
        op: [(functools.partial(getattr(lax, op), axis=1), X)]
        for op in ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
    },
    "sort": [(lambda x, y: lax.sort((x, y), 1), X, Y)],
    "top_k": [(lambda x: lax.top_k(x, 3), X)],
    "fft": [(jnp.fft.fft, X + 1j * Y)],
    "cholesky": [(jnp.linalg.cholesky, SQUARE)],
    "approx_top_k": [(lambda x: lax.approx_max_k(x, 3, reduction_dimension=1), X)],
    "triangular_solve": [solved(), solved(left_side=True, transpose_a=True)],
    "tridiagonal_solve": [(lax.linalg.tridiagonal_solve, UNIT[0], UNIT[1] + 2, UNIT[2], Y)],
    "lu_pivots_to_permutation": [(lambda x: lax.linalg.lu_pivots_to_permutation(x, 3), PICKS)],
    "geqrf": [(lambda x: jnp.linalg.qr(x, mode="raw"), X)],
    "geqp3": [(lambda x, order: linalg.geqp3(x, order), X, PICKS[0] * 0)],
    "householder_product": [(lax.linalg.householder_product, X, UNIT[0])],
    "ormqr": [(linalg.ormqr, X, UNIT[0], Y)],
    "symmetric_product": [(lax.linalg.symmetric_product, X, SQUARE)],
    **{op: [(getattr(lax.linalg, op), SQUARE)] for op in ("eig", "schur", "hessenberg", "tridiagonal")},
    "lu": [(lax.linalg.lu, SQUARE)],
    "qr": [(jnp.linalg.qr, SQUARE)],
    "eigh": [(jnp.linalg.eigh, SQUARE)],
    "svd": [(jnp.linalg.svd, SQUARE)],
    "reduce_window_sum": [(lambda x: lax.reduce_window(x, 0.0, lax.add, *POOL), X)],
    "reduce_window_max": [(max_pool, X)],
    "reduce_window_min": [(lambda x: lax.reduce_window(x, np.inf, lax.min, *POOL), X)],
    "reduce_window": [(lambda x: lax.reduce_window(x, 1.0, lax.mul, *POOL), X)],
    "select_and_scatter": [(scattered_to_maxima, X, Y[:, :2])],
    "select_and_scatter_add": [(jax.grad(lambda x: jnp.square(max_pool(x)).sum()), X)],
    "select_and_gather_add": [(lambda x, y: jax.jvp(max_pool, (x,), (y,)), X, Y)],
    "dot_general": [(lambda x, y: lax.dot_general(x, y, (((0,), (2,)), ((1,), (0,)))), X, Y)],
    "scaled_dot": [(scaled, normal(3, 3, 32), normal(3, 3, 32, seed=1), UNIT[..., :1])],
    "conv_general_dilated": [
        (convolution(), X, Y),
        (convolution(feature_group_count=3), X, Y[:, :1]),
        (convolution(batch_group_count=3), X, Y),
        (jax.vmap(convolution()), X[:, None], Y[:, None]),
        (jax.vmap(convolution(batch_group_count=3)), np.stack([X, -X, 2 * X]), np.stack([Y, 2 * Y, Y])),
    ],
    "gather": [(lambda x, i: x[:, i], X, PICKS[0]), (lambda x, i: jnp.take_along_axis(x, i, 1), X, PICKS)],
    "scatter": scatters("set"),
    "scatter-add": scatters("add"),
    "scatter-sub": scatters("subtract"),
    "scatter-mul": scatters("multiply"),
    "scatter-min": scatters("min"),
    "scatter-max": scatters("max"),
    "psum": [collective(lambda x: lax.psum(x, "i"))],
    "psum_invariant": [collective(lambda x: lax.psum(x, "i"), "checked")],
    "pmax": [collective(lambda x: lax.pmax(x, "i"))],
    "pmin": [collective(lambda x: lax.pmin(x, "i"))],
    "ppermute": [collective(lambda x: lax.ppermute(x, "i", [(0, 1), (1, 0)]))],
    "all_gather": [collective(lambda x: lax.all_gather(x, "i", axis=2, tiled=True))],
    "reduce_scatter": [collective(lambda x: lax.psum_scatter(x, "i", scatter_dimension=2, tiled=True))],
    "pxor": [collective(lambda x: parallel._pxor(x > 0, "i"))],
    "pbroadcast": [collective(lambda x: lax.pbroadcast(x, "i", 1))],
    "pbroadcast_dynamic": [collective(lambda x: lax.pbroadcast(x, "i", lax.axis_index("i") * 0))],
    "all_gather_invariant": [
        collective(lambda x: lax.all_gather(x, "i", axis=2, tiled=True, to="invarying"), "checked")
    ],
    "pmax_scatter": [collective(lambda x: parallel.pmax_scatter(x, "i", scatter_dimension=2, tiled=True))],
    "pmin_scatter": [collective(lambda x: parallel.pmin_scatter(x, "i", scatter_dimension=2, tiled=True))],
    "all_to_all": [collective(lambda x: lax.all_to_all(x, "i", 2, 0, tiled=True))],
}
BINARY = "add atan2 atan2pi complex div eq ge gt igamma igamma_grad_a igammac le lt max min ne nextafter"
ARGUMENTS = {
    **dict.fromkeys(
        [*BINARY.split(), "polygamma", "pow", "rem", "sub", "zeta"], (np.ceil(UNIT[0] * 3) + 1, UNIT[1])
    ),
    **dict.fromkeys(("fma", "fmuladd", "regularized_incomplete_beta"), tuple(UNIT)),
    **dict.fromkeys(
        ("mulhi", "shift_left", "shift_right_arithmetic", "shift_right_logical"), (INTS[0], PICKS[0])
    ),
    **dict.fromkeys(("clz", "population_count"), (INTS[0],)),
    **dict.fromkeys(("conj", "real", "imag"), (X[0] + 1j * Y[0],)),
    "acosh": (UNIT[0] + 1,),
}
PLAIN = sorted(kinds.ELEMENTWISE - CASES.keys())
NOT_ON_THE_CPU = {"pxor", "pbroadcast", "pbroadcast_dynamic"}
# In `test_split_kernels.py`.
TESTED_APART = {"pallas_call", "ragged_dot_general", "scaled_matmul_wrapper"}
TESTED_APART |= {"dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper"}


def only(op, fn, *args):
    """The first `op` that `fn` runs, as a graph of its own, and its operands."""
    whole = graph.trace(fn, *args)
    node = next(node for node in whole.nodes if node.op in (op, "shard_map"))
    assert node.op == op or any(inner.op == op for inner in node.body.nodes)
    inputs = list(dict.fromkeys(v for v in node.inputs if not isinstance(v, graph.Const)))
    before = graph.prune(whole.replace(outputs=inputs))
    return graph.Graph(inputs, [node], node.outputs), graph.Evaluator().graph(before, args)


def tilings(g):
    """Each way in which the rules let the node of `g` run on slices of three rows."""
    (node,), follower, seen = g.nodes, Follower(g), []
    for v in (*node.inputs, *node.outputs):
        for dim, size in enumerate(v.shape):
            if size % 3 == 0:
                labels = follower.labels([(v, Axis(dim, size // 3))])
                if labels.axes not in seen and (tiling := slice_graph(g, labels)).slicings:
                    seen.append(labels.axes)
                    yield tiling


def blank(v):
    with under(v.aval.sharding):
        return placed(lax.full(v.shape, 0, v.dtype), v.aval.sharding)


def in_slices(g, tiling, args):
    labels, totals = tiling.labels, {}
    for rows in (Rows(3, 1, 0, 1), Rows(3, 1, 1, 2)):
        parts = [rows.take(x, axis) if (axis := labels.of(v)) else x for v, x in zip(g.inputs, args)]
        for v, x in zip(g.outputs, OneSlice(tiling, rows, rows.start == 0, None).graph(g, parts)):
            if axis := labels.of(v):
                totals[v] = rows.put(totals.get(v, blank(v)), x, axis)
            else:
                totals[v] = COMBINE[tiling.partial[v]](totals[v], x) if v in totals else x
    return [totals[v] for v in g.outputs]


def check(cases, limit=None):
    """Compares all the tilings of some single-node graphs, in one compile."""
    graphs, operands = zip(*cases)
    found = [list(tilings(g))[:limit] for g in graphs]
    assert all(found)

    def both(operands):
        each = [(g, tiling, args) for g, options, args in zip(graphs, found, operands) for tiling in options]
        return [graph.Evaluator().graph(g, args) for g, _, args in each], [in_slices(*item) for item in each]

    assert_same(*jax.jit(both)(operands))


def test_every_rule_has_a_case():
    own = {*axes.RULES, *axes.REGROUPING}.intersection(jax_primitives())
    assert own <= {*CASES, *PLAIN, *TESTED_APART} and {*CASES, *PLAIN} <= {*axes.RULES, *axes.REGROUPING}


def test_every_primitive_has_a_rule_or_a_reason():
    inlined = {*_tracing._CALLS, *_tracing._IDENTITIES}
    followed = {*axes.RULES, *axes.REGROUPING, *graph.regions.RULES, graph.BARRIER}
    assert {"add", "scan", "pallas_call", "dot_product_attention_fwd_wrapper"} <= jax_primitives().keys()
    assert [op for op in jax_primitives() if op not in inlined | followed and not axes.why_whole(op)] == []


def test_only_a_known_primitive_without_a_rule_has_a_reason():
    assert "Python" in axes.why_whole("pure_callback")
    assert axes.why_whole("add") is None and axes.why_whole("no_such_primitive") is None


@pytest.mark.parametrize("op", CASES)
@pytest.mark.slow
def test_rule(op):
    if op not in jax_primitives():
        pytest.skip("This release of JAX lacks it.")
    cases = [only(op, *case) for case in CASES[op]]
    if op not in NOT_ON_THE_CPU:
        return check(cases)
    for g, args in cases:
        found = list(tilings(g))
        assert found
        for tiling in found:
            got = jax.eval_shape(functools.partial(in_slices, g, tiling), args)
            assert [x.shape for x in got] == [v.shape for v in g.outputs]


@pytest.mark.slow
def test_elementwise_rules():
    functions = {op: getattr(lax, op, None) for op in PLAIN} | {"regularized_incomplete_beta": lax.betainc}
    # Those that this release of JAX lacks cannot occur in its graphs.
    assert not [op for op, fn in functions.items() if fn is None and hasattr(lax, f"{op}_p")]
    cases = {op: only(op, fn, *ARGUMENTS.get(op, (UNIT[0],))) for op, fn in functions.items() if fn}
    check(cases.values(), limit=1)


@pytest.mark.parametrize(
    ("op", "count"), [("dot_general", 4), ("gather", 4), ("scatter-add", 2), ("pad", 2), ("sort", 2)]
)
def test_rules_find_every_independent_axis(op, count):
    assert len(list(tilings(only(op, *CASES[op][0])[0]))) == count


def test_linear_operations_are_linear():
    cases = [
        only(op, *CASES[op][0])
        for op in LINEAR
        if op in CASES and op not in ("reshard", "sharding_constraint")
    ]

    def both(operands):
        want, got = [], []
        for (g, _), args in zip(cases, operands):
            (node,) = g.nodes
            linear = node.inputs if node.bodies else node.inputs[LINEAR[node.op]]
            if node.op == "convert_element_type" or any(isinstance(v, graph.Const) for v in linear):
                continue
            assert node.bodies or linear_addends(node, linear) == [] or node.outputs[0].dtype.kind == "i"
            parts = [
                [f(x) if v in linear else x for v, x in zip(g.inputs, args)]
                for f in (jnp.square, lambda x: x - x * x)
            ]
            want.append(graph.Evaluator().graph(g, args))
            got.append(jax.tree.map(jnp.add, *(graph.Evaluator().graph(g, part) for part in parts)))
        return want, got

    assert_same(*jax.jit(both)([args for _, args in cases]))


@pytest.mark.parametrize("stride", [1, 0xFFFF, 0x10001, 2**32 - 1, 2**32, 3 * 2**40 + 12345])
def test_counters_carry_past_32_bits(stride):
    index = np.uint32([0, 1, 0xFFFF, 0x10000, 0x12345, 2**32 - 1])
    high, low = _add_product(np.full(6, 5, np.uint32), np.full(6, 2**32 - 3, np.uint32), index, stride)
    want = [(6 * 2**32 - 3 + int(i) * stride) % 2**64 for i in index]
    assert [int(a) << 32 | int(b) for a, b in zip(high, low)] == want


def test_the_last_rows_of_a_huge_draw():
    shape, key = (2**31 - 1, 3, 5), jax.random.key(7)
    got = jax.jit(lambda: Rows(shape[0], 1, shape[0] - 2, 2).random_bits(key, shape, Axis(0), 32))()
    index = np.arange(math.prod(shape) - 30, math.prod(shape), dtype=np.uint64)
    halves = (index >> np.uint64(32)).astype(np.uint32), index.astype(np.uint32)
    a, b = threefry2x32_p.bind(*(np.full(30, word) for word in np.asarray(jax.random.key_data(key))), *halves)
    np.testing.assert_array_equal(got.ravel(), a ^ b)
