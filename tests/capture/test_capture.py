"""Any arguments, outputs and operations that `jax.jit` takes come through a rewrite unchanged."""

import dataclasses
import functools
import gc
import weakref

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_same, normal
from jax import lax
from jax.experimental import io_callback
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from steps import SPLIT, assert_same_placement, batch, compiles_of, deleted, is_split, loss, sgd, weights

import autofit
from autofit import InputError, Plan
from autofit.capture import Step, abstract_arguments, capture


def captured(step, *args):
    step = Step(step)
    return step.enter(args, {}, lambda *a, **k: capture(step, a, k)[1], runs=False)


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float


def varied(params, options, data, *, mode, rate=0.1, count=0):
    x = data["x"] * options.scale * (2 if mode == "double" else 1)
    params, value = sgd(params, x + jax.random.key_data(data["key"])[1], rate)
    return {"params": params, "loss": (value, None), "count": count + 1, "key": data["key"]}


@pytest.mark.parametrize(
    ("wrap", "executables"),
    [(lambda f: f, 2), (functools.partial(jax.jit, static_argnums=1, static_argnames="mode"), 1)],
    ids=["bare", "jitted"],
)
def test_pytree_keyword_static_and_scalar_arguments(wrap, executables):
    step = autofit.apply(wrap(varied), SPLIT)
    data = {"x": normal(4, 4, 8).astype(np.float64), "key": jax.random.key(1), "none": None}
    oracle = wrap(varied)
    with compiles_of("varied") as compiles:
        got = [step(weights(), Options(2.0), data, mode="double", rate=r, count=3) for r in (0.1, 0.3, 0.5)]
    assert len(compiles) == executables
    want = oracle(weights(), Options(2.0), data, mode="double", rate=0.5, count=3)
    assert type(want["count"]) is type(got[-1]["count"])
    assert_same_placement(*(result | {"count": jnp.asarray(result["count"])} for result in (want, got[-1])))
    assert_same(
        oracle(weights(), Options(3.0), data, mode="double", count=1),
        step(weights(), Options(3.0), data, mode="double", count=1),
    )
    assert is_split(step, weights(), Options(3.0), data, mode="double", count=1)


def test_a_bare_step_returns_what_is_not_an_array():
    step = autofit.apply(lambda params, x, tag: (sgd(params, x), tag + "!", len), SPLIT)
    for tag in "ab":
        assert step(weights(), batch(4, 4), tag)[1:] == (tag + "!", len)


def test_weak_types_are_kept():
    @jax.jit
    def step(params, x):
        marks = jnp.where(x > 0, 1.0, 2.0)
        return sgd(params, x), marks, marks.max(), marks.max(1), 3.0

    rewritten = autofit.apply(step, SPLIT)
    assert_same_placement(step(weights(), batch(4, 4)), rewritten(weights(), batch(4, 4)))
    assert is_split(rewritten, weights(), batch(4, 4))


def test_static_values_that_compare_equal_are_told_apart():
    step = autofit.apply(jax.jit(lambda x, n: x * n, static_argnums=1), Plan())
    assert [step(jnp.arange(2), n).dtype for n in (1, 1.0)] == [jnp.int32, jnp.float32]


@pytest.mark.parametrize(
    ("argument", "message"),
    [({1, 2}, "neither an array nor hashable"), (np.array(["a"]), "cannot take as an array")],
)
def test_an_unusable_argument(argument, message):
    with pytest.raises(InputError, match=message):
        autofit.apply(lambda x, other: x, Plan())(jnp.ones(2), argument)


def test_a_step_that_cannot_be_traced_is_shown_its_own_line():
    with pytest.raises(InputError, match=r"(?s)cannot be traced.*test_capture.py.*float\(x.sum"):
        autofit.apply(lambda x, n: n * float(x.sum()), Plan())(jnp.ones(2), 3)


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("keep_unused", [False, True])
def test_the_same_arrays_are_donated(keep_unused):
    @functools.partial(jax.jit, donate_argnames=("params", "spare", "x"), keep_unused=keep_unused)
    def step(params, x, spare, kept):
        return sgd(params, x), kept + 1

    want, got = ((weights(), batch(4, 4), jnp.ones(3), jnp.ones(3)) for _ in range(2))
    assert_same(step(*want), autofit.apply(step, SPLIT)(*got))
    assert deleted(want) == deleted(got)
    assert all(deleted(got[0]))


@pytest.mark.parametrize("donate", [0, "params", ["params"]])
def test_donate(donate):
    params, x = weights(), batch(4, 4)
    autofit.apply(jax.jit(sgd), Plan(), donate=donate)(x=x, params=params)
    assert deleted((params, x)) == [True, True, False]


@pytest.mark.parametrize("donate", [3, -1, "state", True])
def test_donating_what_is_no_argument(donate):
    with pytest.raises(InputError, match="params, x, rate"):
        autofit.fit_memory(donate=donate)(sgd)


def test_batch_axes_overrides_the_choice():
    def slices(batch_axes):
        return autofit.apply(sgd, SPLIT, batch_axes=batch_axes).lower(weights(), batch(4, 6)).as_text()

    assert "tensor<2x6x256xf32>" in slices(0)
    assert all("tensor<4x3x256xf32>" in slices(axes) for axes in ((None, 1), {"x": -2}))


@pytest.mark.parametrize("batch_axes", [{"y": 0}, (None, 3), (None, None), "x", 0])
def test_batch_axes_that_name_nothing(batch_axes):
    with pytest.raises(InputError, match="batch_axes"):
        autofit.apply(sgd, SPLIT, batch_axes=batch_axes)(weights(), batch(4, 4), 0.1)


def test_the_users_compiler_options_reach_the_compiler():
    step = jax.jit(sgd, compiler_options={"xla_no_such_option": True})
    with pytest.raises(Exception, match="xla_no_such_option"):
        autofit.apply(step, SPLIT)(weights(), batch(4, 4))
    step = jax.jit(sgd, compiler_options={"xla_disable_hlo_passes": "algsimp"})
    report = autofit.fit_memory("3MiB")(step).tune(weights(), batch())
    assert "algsimp" in report.probes[-1].options["xla_disable_hlo_passes"]


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_a_closed_over_array_counts_once(kind):
    table = kind(normal(1024, 1024))
    inner = jax.jit(lambda x: x @ table)
    report = autofit.fit_memory("64MiB")(jax.jit(lambda x: jnp.tanh(inner(x)) @ table)).tune(normal(2, 1024))
    assert table.nbytes <= report.peak_bytes < 1.1 * table.nbytes


def test_refs_are_changed_in_place():
    calls = jax.new_ref(jnp.zeros(()))

    def step(refs, x):
        params, value = sgd({name: ref[...] for name, ref in refs.items()}, x)
        for name, ref in refs.items():
            ref[...] = params[name]
        calls[...] += 1
        return value

    refs, x, fitted = jax.tree.map(jax.new_ref, weights()), batch(), autofit.fit_memory("3MiB")(jax.jit(step))
    values = [fitted(refs, x), fitted(refs, x)]
    params, value = sgd(sgd(weights(), x)[0], x)
    assert_same((params, value), ({name: ref[...] for name, ref in refs.items()}, values[1]))
    assert calls[...] == 2
    assert fitted.tune(refs, x).plan != Plan()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, nnx.jit])
def test_the_callers_arrays_are_not_kept(wrap):
    step, params, x = autofit.fit_memory("3MiB")(wrap(sgd)), weights(), batch()
    gc.disable()  # A cycle would hold them until the next collection, which the device cannot wait for.
    try:
        result = jax.block_until_ready(step(params, x))
        step.lower(params, x)
        alive = [weakref.ref(array) for array in jax.tree.leaves((params, x, result))]
        del params, x, result
        assert not any(ref() is not None for ref in alive)
    finally:
        gc.enable()


def test_a_compiled_step_takes_the_steps_arguments():
    step = autofit.apply(jax.jit(varied, static_argnums=1, static_argnames="mode"), SPLIT)
    params, data = weights(), {"x": batch(4, 4), "key": jax.random.key(0)}
    lowered = step.lower(params, Options(2.0), data, mode="single")
    compiled, want = lowered.compile(), step(params, Options(2.0), data, mode="single")
    assert isinstance(lowered, jax.stages.Lowered)
    assert jax.tree.structure(lowered.out_info) == jax.tree.structure(want)
    assert jax.tree.structure(compiled.input_shardings) == jax.tree.structure(((params, data), {}))
    assert_same(want, compiled(params, data))
    assert_same(want, compiled(params, Options(2.0), data, mode="single"))
    with pytest.raises(InputError, match="other static values"):
        compiled(params, Options(3.0), data, mode="single")


triple_p = Primitive("triple")
triple_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(triple_p, mlir.lower_fun(lambda x: 3 * x, multiple_results=False))


def kernel(x_ref, out_ref):
    out_ref[...] = x_ref[...] - x_ref[...].mean(0)


@pytest.mark.parametrize("plan", [SPLIT, Plan(remat="blocks")], ids=str)
def test_opaque_operations_pass_through(plan):
    events = []

    @jax.jit
    def step(params, x):
        x = lax.while_loop(lambda x: jnp.abs(x).max() > 1, lambda x: x / 2, triple_p.bind(x))
        x = pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)
        x = jax.pure_callback(np.flipud, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
        io_callback(lambda: events.append("before"), None, ordered=True)
        new, value = sgd(params, x)
        io_callback(lambda v: events.append(round(float(v), 4)), None, value, ordered=True)
        return lax.cond(value > 0, lambda: new, lambda: params)

    want, rewritten = step(weights(), batch(4, 4)), autofit.apply(step, plan)
    assert_same(want, rewritten(weights(), batch(4, 4)))
    jax.effects_barrier()
    assert len(events) == 4
    assert events[:2] == events[2:]
    marker = "stablehlo.while" if plan == SPLIT else "optimization_barrier"
    before, after = (f.lower(weights(), batch(4, 4)).as_text().count(marker) for f in (step, rewritten))
    assert after > before


def test_a_diffrax_solve():
    def objective(params, x):
        term = diffrax.ODETerm(lambda t, y, w: jnp.tanh(y @ w))
        solved = diffrax.diffeqsolve(
            term, diffrax.Euler(), 0, 1, 0.5, x.mean((0, 1)), params["w"], max_steps=2
        )
        return loss(params, x + solved.ys[0])

    step, params = jax.jit(jax.grad(objective)), weights() | {"w": normal(8, 8)}
    rewritten = autofit.apply(step, Plan(remat="blocks"))
    assert_same(step(params, batch()), rewritten(params, batch()))
    assert "optimization_barrier" in rewritten.lower(params, batch()).as_text()


def test_the_fingerprint_follows_the_program_and_not_the_data():
    first = captured(jax.jit(sgd), weights(), batch(4, 4)).fingerprint
    assert (
        first
        == captured(jax.jit(sgd), *jax.device_put((weights(), -batch(4, 4)), jax.devices()[1])).fingerprint
    )
    others = [
        captured(jax.jit(sgd), weights(), batch(4, 5)),
        captured(jax.jit(sgd, donate_argnums=0), weights(), batch(4, 4)),
        captured(jax.jit(functools.partial(sgd, rate=0.2)), weights(), batch(4, 4)),
    ]
    assert len({first, *(other.fingerprint for other in others)}) == 4


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_abstract_arguments_keep_their_shardings(axis_type):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,))
    rows = NamedSharding(mesh, P("data"))

    def make():
        params = jax.device_put({"w": jnp.ones((8, 4))}, rows)
        constant = jax.device_put(np.ones((4, 2), np.float32), rows)
        keys = jax.jit(lambda: jax.random.split(jax.random.key(0), 4), out_shardings=rows)()
        return params, optax.sgd(0.1, momentum=0.9).init(params), constant, keys, jnp.ones(3), "name", 7

    *sharded, plain, name, number = abstract_arguments(make)
    assert (plain.sharding, name, number) == (None, "name", 7)
    for spec in jax.tree.leaves(sharded):
        assert isinstance(spec, jax.ShapeDtypeStruct)
        assert spec.sharding.is_equivalent_to(rows, spec.ndim)


def test_abstract_arguments_keep_nnx_sharing_and_allocate_nothing():
    def make():
        layer = nnx.Linear(2**20, 2**20, rngs=nnx.Rngs(0))
        return nnx.Sequential(layer, layer), layer, jnp.ones(2)

    model, layer, _ = abstract_arguments(make)
    assert model.layers[0] is model.layers[1] is layer
    assert layer.kernel.get_value().shape == (2**20, 2**20)
