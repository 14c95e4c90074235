import html.parser
import inspect
import re
import runpy

import flax.linen as nn
import jax
import jax.numpy as jnp
import models
import pytest
from flax import nnx
from helpers import assert_same

import autofit


@pytest.mark.slow
def test_explain_names_the_attention_scores_and_their_line():
    step, args = models.transformer(rows=8, length=128)
    report = autofit.fit_memory(budget="6MiB")(step).tune(*args)
    text = report.explain()
    lines, first = inspect.getsourcelines(models.Transformer)
    line = first + next(i for i, code in enumerate(lines) if "x += attend" in code)
    largest = text.split("Largest buffers at the peak, untouched (estimated)\n")[1].splitlines()[1]
    assert all(word in largest for word in ("attention scores", f"models.py:{line}", "[8,4,128,128]", "yes"))
    assert "Transformer/MultiHeadDotProductAttention_*" in largest
    assert all(
        word in text for word in ("with the plan", "activations", "params['params']", "this step only")
    )
    assert report.plan.describe() in str(report) and "<svg" in report._repr_html_()


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def test_names_stay_text(config, command):
    name = '<script>alert("\'\x1b[31m[bold]""")'
    text = config.read_text().replace('f"layer_{i}"', f"{name!r} + str(i)")
    path = config.parent / 'it\'s """ <script>.py'
    path.write_text(f"{text}\ntrain_step.__name__ = {name!r}\n")
    page, tuned = config.parent / "page.html", config.parent / "tuned.py"
    for argv in (("search", path, "-o", tuned), ("explain", path)):
        code, out, _ = command(*argv, "--html", page)
        found = Page(page.read_text())
        assert code == 0 and "\x1b" not in out and "[bold]" in out
        assert "script" not in found.tags and name in found.text
        assert found.tags.count("polyline") == 2 and not found.attributes & {"src", "href"}
        assert "budget: 4.0 MiB" in found.text and "bf16 changes results" in found.text
    assert runpy.run_path(str(tuned))["train_step"].__name__ == name


def test_the_page_weighs_the_plans_and_prices_each_part(config):
    report = autofit.search(config, budget="1MiB")
    text, page = report.explain(), report.to_html()
    parts = text.split("What each part saves and costs (estimated)\n")[1].split("\n\n")[0].splitlines()[1:]
    assert (
        "untouched" in parts[0]
        and parts[0].endswith("1.00x")
        and parts[-1].endswith(f"{report.slowdown:.2f}x")
    )
    assert len(parts) == 2 + report.plan.describe().count("+")
    *others, chosen = re.findall(r'<circle [^>]* r="(\d)"[^>]*><title>(.*?):', page)
    assert chosen == ("8", report.plan.describe()) and len(others) > 3 and "8" not in dict(others)


def test_the_targets_and_doctor_commands(command):
    code, out, _ = command("targets")
    assert code == 0 and "79.11 GiB" in out and "57.55 GiB" in out and "tpu-v5e" in out
    code, out, _ = command("doctor")
    assert code == 0 and jax.__version__ in out


def test_init_gives_what_the_initialiser_does():
    model, key, x = nn.Dense(8), jax.random.key(0), jnp.ones((2, 4))
    assert_same(model.init(key, x), autofit.init(model.init, key, x))

    def build(width):
        layer = nnx.Linear(width, width, rngs=nnx.Rngs(0))
        return nnx.Sequential(layer, layer)

    built = autofit.init(build, 4)
    assert built.layers[0] is built.layers[1]
    assert_same(build(4)(x), built(x))


def test_init_refuses_before_allocating():
    with pytest.raises(autofit.DoesNotFitError, match=r"4.00 TiB  .*\['kernel'\]"):
        autofit.init(nn.Dense(2**20).init, jax.random.key(0), jnp.ones(2**20))


def test_a_step_that_does_not_fit_is_still_explained(config, command):
    page = config.parent / "page.html"
    code, out, _ = command("explain", config, "--batch-size", 2**20, "--html", page)
    assert code == 3 and "Where the peak goes" in out and "does not fit" in out
    assert "peak (estimated)" in page.read_text()
