"""What compiles say of other plans' bytes, on numbers alone."""

import pytest

from autofit import Plan
from autofit.planner._calibration import Calibration
from autofit.planner._options import Option

SPLIT, FINER, OTHER = (
    Option(plan, 100, working, 1)
    for plan, working in ((Plan(2), 1000), (Plan(3), 700), (Plan(tiles={"loss": 4}, layerwise=True), 1000))
)


def width(calibration, option):
    return calibration.bytes(option, 0.9) - calibration.bytes(option, 0.1)


def test_with_no_compile_the_estimate_is_as_likely_over_as_under():
    assert Calibration().bytes(SPLIT) == pytest.approx(1100)
    assert Calibration().chance(SPLIT, 1100) == pytest.approx(0.5)
    assert Calibration().chance(SPLIT, 90) == 0


def test_a_compile_says_more_of_a_like_plan():
    after = Calibration([(SPLIT, 1200)])
    errors = [(after.bytes(option) - 100) / option.working for option in (SPLIT, FINER, OTHER)]
    assert 1.1 > errors[0] > errors[1] > errors[2] > 1
    assert width(after, SPLIT) < width(after, OTHER) < width(Calibration(), OTHER)


def test_a_surprise_widens_every_interval():
    assert width(Calibration([(SPLIT, 3000)]), OTHER) > 2 * width(Calibration([(SPLIT, 1100)]), OTHER)


@pytest.mark.parametrize("chance", [0.2, 0.5, 0.9])
def test_room_chance_and_bytes_agree(chance):
    calibration = Calibration([(SPLIT, 1300), (OTHER, 1000)])
    option = FINER._replace(working=calibration.room(FINER, 900, chance))
    assert calibration.bytes(option, chance) == pytest.approx(900, rel=0.005)
    assert calibration.chance(option, 900) == pytest.approx(chance, abs=0.02)
