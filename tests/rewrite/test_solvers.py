"""The two solvers behind remat, against brute force."""

import functools
import itertools
import math

import numpy as np
import pytest

from autofit.rewrite.remat._chain import Chain, Option, Rerun, Schedules
from autofit.rewrite.remat._cut import Problem, min_cut


def test_the_cut_keeps_the_narrow_value():
    # input 0 -> product -> value 1 -> tanh -> value 2, and the backward pass reads both values.
    problem = Problem(
        seconds=(100, 1), reads=((0,), (1,)), producer=(-1, 0, 1), size=(0, 10, 10), wanted=(1, 2)
    )
    assert [min_cut(problem, price) for price in (0.01, 1, 100)] == [set(), {1}, {0, 1}]


@pytest.mark.parametrize("seed", range(40))
def test_the_cut_is_the_best_of_all_subsets(seed):
    random, count = np.random.default_rng(seed), 8
    problem = Problem(
        seconds=tuple(random.choice([0, 1, 5, 20, math.inf], count, p=[0.2, 0.3, 0.2, 0.2, 0.1])),
        reads=tuple(tuple(random.integers(0, n + 2, 2)) for n in range(count)),
        producer=(-1, -1, *range(count)),
        size=tuple(random.integers(0, 30, count + 2)),
        wanted=tuple(set(random.integers(2, count + 2, 4))),
    )
    price = random.choice([0.1, 0.5, 3])

    def cost(repeated):
        return sum(problem.seconds[n] for n in repeated) + price * sum(
            problem.size[v] for v in problem.kept(repeated)
        )

    subsets = (set(s) for size in range(count + 1) for s in itertools.combinations(range(count), size))
    assert cost(min_cut(problem, price)) == pytest.approx(min(map(cost, subsets)))


def every_schedule(chain):
    """Each schedule of the chain as (peak, extra time, reruns), with no table and no pruning."""

    @functools.cache
    def of(i, j):
        if i == j:
            return [(chain.working[i], 0, ())]
        found = [
            (
                max(option.bytes + peak, chain.working[i]),
                time + option.seconds,
                (*rest, *[Rerun(i, i, n)][: n and 1]),
            )
            for n, option in enumerate(chain.options[i])
            for peak, time, rest in of(i + 1, j)
        ]
        for k in range(i + 1, j + 1):
            for late, early in itertools.product(of(k, j), of(i, k - 1)):
                peak, time = (
                    max(chain.crossing[i, k] + late[0], early[0]),
                    late[1] + early[1] + chain.seconds[i, k - 1],
                )
                found.append((peak, time, (*late[2], Rerun(i, k - 1), *early[2])))
        return found

    return of(0, len(chain.seconds) - 1)


@pytest.mark.parametrize("seed", range(15))
def test_the_schedule_is_the_fastest_of_all_that_fit(seed):
    random, count = np.random.default_rng(seed), 5
    handed, kept, seconds = (
        random.integers(1, 4, count),
        random.integers(5, 12, count),
        random.integers(3, 9, count),
    )
    chain = Chain(
        options=[[Option(k, 0), Option(k - 2, 1)] for k in kept],
        seconds=np.triu(np.tile(seconds, (count, 1))).cumsum(axis=1) - random.integers(0, 3, count),
        working=list(kept + random.integers(0, 4, count)),
        crossing=np.triu(np.tile([0, *handed], (count, 1)), 1),
    )
    schedules, everything = Schedules(chain, top=64, slots=64), every_schedule(chain)
    least = int(schedules.least_bytes())
    assert least == min(peak for peak, _, _ in everything)
    for limit in range(least, 64, 3):
        fitting = {reruns: time for peak, time, reruns in everything if peak <= limit}
        assert fitting[tuple(schedules.reruns(limit))] == min(fitting.values())
