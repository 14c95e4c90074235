"""Running a plan and the untouched step on the same inputs, to see whether the plan keeps its promise.

Size matters. On a few rows XLA compiles two copies of a value alike, so they agree to the last bit, and a
rewrite that wrongly relies on that looks sound. So the comparison is made again on as many rows as are cheap.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from autofit import _compat as compat
from autofit._base.user_code import blaming_user
from autofit.api._apply import on_trial
from autofit.capture import Captured, Lowering, Step, capture
from autofit.config import Config, copied
from autofit.graph import source_line
from autofit.rewrite import Plan, placement_part
from autofit.rewrite.split import is_opaque

# For float32 and for bf16: one rounding, and the share of an output's size that it may always be off by.
_EXACT, _BF16 = (2.0**-23, 2e-4), (2.0**-8, 5e-2)
# A fused kernel rounds to 16 bits in other places than the step does. This is four such roundings.
_KERNEL_TOLERANCE = 2.0**-6
_NOISE_MARGIN = 10
_NEGLIGIBLE = 5e-7
# The search for a tie: how many runs, how many roundings of noise, and the multiple of a jump to allow. The
# last two multiply to less than the margin above, so an output that does not jump gains nothing.
_TIE_RUNS, _TIE_ROUNDINGS, _TIE_MARGIN = 8, 4, 2
# The most that one call of the untouched step should take at the larger size.
_CHEAP_SECONDS, _CHEAP_BYTES = 1.0, 2**31

_GLANCE = 64  # Entries enough to rule out most inputs as the source of an output.

_Outputs = dict[str, np.ndarray]


class Difference(NamedTuple):
    """One output's largest error, the most that is allowed, and its largest entry.

    Attributes:
      is_idle: Whether it is as good as zero, or as an input. A step that did nothing would then pass.
    """

    name: str
    error: float
    allowed: float
    scale: float
    batch_size: int
    has_numbers: bool
    is_idle: bool
    is_float: bool
    size: int

    @property
    def holds(self) -> bool:
        return self.error <= self.allowed

    @property
    def is_swamped(self) -> bool:
        """Whether the output has no finite entry, or noise moves it by its own size."""
        return not self.has_numbers or _NEGLIGIBLE < self.scale <= self.allowed

    @property
    def is_telling(self) -> bool:
        """False if a wrong result could hold too."""
        return not self.is_swamped and not self.is_idle


class Comparison(NamedTuple):
    """Each output's worst difference, the sizes that were run, and any reason why none could have failed."""

    differences: list[Difference]
    sizes: list[int]
    doubt: str | None

    @property
    def holds(self) -> bool:
        return all(d.holds for d in self.differences)


class _Pair:
    """A config's step at one batch size, untouched and under a plan."""

    def __init__(self, config: Config, plan: Plan, batch_size: int) -> None:
        step, self._args = config.step(batch_size), config.arguments(batch_size)
        axes = None if plan.batch_axes else config.settings.get("batch_axes")
        self._untouched, self._planned = on_trial(step, Plan()), on_trial(step, plan, batch_axes=axes)
        self._rounding, self._tolerance = _BF16 if plan.bf16 else _EXACT
        if plan.kernels and not plan.bf16:
            self._tolerance = _KERNEL_TOLERANCE
        self._config, self._plan, self._batch_size = config, plan, batch_size

    def differences(self) -> list[Difference]:
        """Some outputs magnify rounding: Adam turns a gradient that is all rounding into a full step.

        So both steps are run once more, on inputs that are off by one rounding, and each output is allowed
        a multiple of what that does to the untouched step's.
        """
        want, noisy = (self._run(self._untouched, roundings) for roundings in (0, 1))
        got, noisy_got = (self._run(self._planned, roundings) for roundings in (0, 1))
        differences, inputs = [], _arrays(self._args)
        for name, a in want.items():
            scale = float(np.abs(a[np.isfinite(a)]).max(initial=0))
            allowed = _NOISE_MARGIN * _finite_distance(a, noisy[name])
            if is_float := np.issubdtype(a.dtype, np.inexact):
                allowed = max(allowed, self._tolerance * scale + _NEGLIGIBLE)
            error = max(_distance(a, got.get(name)), _distance(noisy[name], noisy_got.get(name)))
            has_numbers = bool(np.isfinite(a).any())
            is_idle = scale <= allowed or any(_is_within(a, x, allowed) for x in inputs)
            differences.append(
                Difference(
                    name, error, allowed, scale, self._batch_size, has_numbers, is_idle, is_float, a.size
                )
            )
        return self._allowing_for_ties(differences, want)

    def doubt(self, differences: list[Difference]) -> str | None:
        """Why a faulty rewrite would have given these differences too, and what to try."""
        plan = self._plan
        if not any(d.size for d in differences):
            return "The step gives no array to compare. Return its new state, or its gradients."
        if not self._changes_step():
            return "The plan leaves the step as it is. Give a tighter --budget, or a plan by its flags."
        larger = jax.tree.leaves(self._config.abstract_arguments(2 * self._batch_size))
        pairs = zip(jax.tree.leaves(self._args), larger)
        batch = _arrays([x for x, y in pairs if np.shape(x) != np.shape(y)])
        if batch and all((x == x.flat[:1]).all() for x in batch):
            return "Every example in the batch is the same. Make example_args random, and not zeros or ones."
        # A counter is right under any plan. So is a loss, whatever becomes of the gradients, but for bf16.
        outputs = [d for d in differences if d.is_float] or differences
        telling = [d for d in outputs if d.is_telling]
        needs_array = not plan.bf16 and any(d.size > 1 for d in outputs)
        is_swamped = 2 * sum(d.size for d in outputs if d.is_swamped) >= sum(d.size for d in outputs)
        if is_swamped or not any(d.size > 1 or not needs_array for d in telling):
            return "Too much of the result is weak. Try random float32 inputs, and return the gradients too."
        return None

    def _changes_step(self) -> bool:
        if self._plan.microbatches > 1 or placement_part(self._plan) != Plan():
            return True
        return Lowering(_captured(self._config, self._batch_size)).rewriter.changes_graph(self._plan)

    def _allowing_for_ties(self, differences: list[Difference], want: _Outputs) -> list[Difference]:
        """An input within rounding of a tie may fall on either side. Then noise makes the same jump."""
        for seed in range(1, 1 + _TIE_RUNS):
            if all(d.holds or np.isinf(d.error) for d in differences):
                break
            noisy = self._run(self._untouched, _TIE_ROUNDINGS, seed)
            for i, d in enumerate(differences):
                if not d.holds and d.error <= (
                    jump := _TIE_MARGIN * _finite_distance(want[d.name], noisy[d.name])
                ):
                    differences[i] = d._replace(allowed=jump)
        return differences

    def cheap_growth(self) -> float:
        """How many times larger the batch could be, if all of the step's time and memory grew with it."""
        growth = _CHEAP_SECONDS / self._seconds()
        if growth > 2:  # A short time is easily spoilt by other work on the machine.
            growth = max(growth, *(_CHEAP_SECONDS / self._seconds() for _ in range(2)))
        memory = self._untouched.lower(*self._args).compile().memory_analysis()
        if memory is None:
            return growth
        used = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
        return min(growth, _CHEAP_BYTES / max(used, 1))

    def _seconds(self) -> float:
        args = jax.block_until_ready(copied(self._args))
        start = time.perf_counter()
        jax.block_until_ready(self._untouched(*args))
        return time.perf_counter() - start

    def _run(self, step: Callable[..., Any], roundings: int, seed: int = 0) -> _Outputs:
        """One call, on inputs whose floats are off by up to that many roundings."""
        if not roundings:
            return _observe(step, copied(self._args))
        random = np.random.default_rng(seed)

        def nudged(x: Any) -> Any:
            if not jnp.issubdtype(x.dtype, jnp.floating) or _holds_labels(x):
                return x.copy()
            share = roundings * max(self._rounding, float(jnp.finfo(x.dtype).eps))
            return (x * (1 + share * random.uniform(-1, 1, x.shape).astype(np.float32))).astype(x.dtype)

        args = copied(self._args, nudged)
        return _observe(
            step,
            jax.tree.map(
                lambda x: nudged(x) if isinstance(x, np.ndarray) else x, args, is_leaf=compat.is_nnx_node
            ),
        )


def compare(config: Config, plan: Plan, batch_size: int, largest: int = 0, power: int = 1) -> Comparison:
    """Compares at `batch_size`, and then at `largest`, or as near to it as is cheap by doubling.

    The step's cost is taken to grow with that `power` of the size.
    """
    small = _Pair(config, plan, batch_size)
    differences = small.differences()
    doubt = small.doubt(differences)
    cheap = batch_size * small.cheap_growth() ** (1 / power) if largest > batch_size else 0
    del small
    size = largest if largest <= cheap else batch_size * 2 ** int(np.log2(max(cheap / batch_size, 1)))
    if size <= batch_size:
        return Comparison(differences, [batch_size], doubt)
    large = _Pair(config, plan, size)
    at_size = large.differences()
    worst = {d.name: d for d in differences}
    for d in at_size:
        worst[d.name] = max(d, worst.get(d.name, d), key=_concern)
    return Comparison(list(worst.values()), [batch_size, size], doubt and large.doubt(at_size))


def opaque_calls(config: Config, batch_size: int) -> list[str]:
    """The calls that `independent_rows` speaks for, each with its line."""
    calls = filter(is_opaque, _captured(config, batch_size).graph.walk())
    return list(dict.fromkeys(f"`{node.op}` at {source_line(node)}" for node in calls))


def _captured(config: Config, batch_size: int) -> Captured:
    step, args = Step(config.step(batch_size), None), config.abstract_arguments(batch_size)
    return step.enter(args, {}, lambda *a, **k: capture(step, a, k)[1], runs=False)


def _arrays(tree: Any) -> list[np.ndarray]:
    return [_numbers(x) for x in jax.tree.leaves(tree) if isinstance(x, jax.Array | np.ndarray)]


def _is_within(a: np.ndarray, b: np.ndarray, allowed: float) -> bool:
    is_alike = a.shape == b.shape and _distance(a.flat[:_GLANCE], b.flat[:_GLANCE]) <= allowed
    return is_alike and _distance(a, b) <= allowed


def _holds_labels(x: Any) -> bool:
    """Whole numbers that vary, such as a mask or classes. Noise would change what they mean."""
    values = np.asarray(x)
    return bool(values.size and (values == np.round(values)).all() and values.min() < values.max())


def _concern(d: Difference) -> tuple[bool, bool, float]:
    return not d.holds, d.is_telling, d.error / max(d.allowed, _NEGLIGIBLE)


def _distance(a: np.ndarray, b: np.ndarray | None) -> float:
    """Infinite if one has a NaN or an infinity where the other does not, or their shapes differ."""
    if b is None or a.shape != b.shape:
        return np.inf
    same = (a == b) | ((a != a) & (b != b))
    wide = np.complex128 if np.iscomplexobj(a) else np.float64
    with np.errstate(invalid="ignore"):
        errors = np.where(same, 0, np.abs(a.astype(wide) - b.astype(wide)))
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0))


def _finite_distance(a: np.ndarray, b: np.ndarray) -> float:
    """Noise that ends in a NaN excuses nothing."""
    distance = _distance(a, b)
    return distance if np.isfinite(distance) else 0.0


def _observe(step: Any, args: tuple[Any, ...]) -> _Outputs:
    """The outputs of one call, and whatever it changed in place."""
    before = jax.tree.leaves(args)
    with blaming_user("Running the step"):
        outputs = jax.block_until_ready(step(*args))
    kept = set(map(id, before))
    leaves = [("output", *item) for item in jax.tree.leaves_with_path(outputs)]
    leaves += [("args", path, x) for path, x in jax.tree.leaves_with_path(args) if id(x) not in kept]
    return {
        root + jax.tree_util.keystr(path): _numbers(x) for root, path, x in leaves if isinstance(x, jax.Array)
    }


def _numbers(x: Any) -> np.ndarray:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(x))
    short = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return np.asarray(x.astype(np.float32) if short else x)
