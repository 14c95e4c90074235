"""The programs of docs/recipes.md, with and without autofit's line."""

import logging
import pathlib
import re

import pytest
from helpers import assert_same

PAGE = (pathlib.Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
RECIPES = dict(re.findall(r"^## (.*?)$.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
del RECIPES["Tunix"], RECIPES["MaxText"]  # `scripts/trainers/` runs these, in environments of their own.


def weights_of(program):
    names = {}
    exec(program, names)
    return names["weights"]


@pytest.mark.parametrize("library", RECIPES)
@pytest.mark.slow
def test_a_recipe_trains_as_it_does_untouched(library, caplog):
    caplog.set_level(logging.INFO, "absl")
    untouched, lines = re.subn(r"(?m)^@?autofit\.fit_.*$", "", RECIPES[library])
    assert lines == 1
    assert_same(weights_of(untouched), weights_of(RECIPES[library]))
    (said,) = re.findall(r"autofit: (?!compiling).*", caplog.text)
    assert re.search("microbatches|recomputed", said) and "of 8.0 MiB" in said
