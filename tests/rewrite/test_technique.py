"""A new way to save memory is one class. The planner, the reports and the tuned config need no edit."""

import json
import runpy

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, normal
from jax import lax

import autofit
from autofit import Plan, graph
from autofit.rewrite import TECHNIQUES, Technique, register


class Reassociate(Technique):
    """`(a @ b) @ c` as `a @ (b @ c)`, where `b @ c` is smaller than `a @ b` by the plan's factor."""

    name = "reassociation"
    order = 5
    defaults = {"reassociate": 0}
    choices = ({"reassociate": 4},)

    def apply(self, program, plan):
        makers = program.graph.producers()

        def expand(outer):
            inner = makers.get(outer.inputs[0]) if is_matmul(outer) else None
            if inner is None or not is_matmul(inner):
                return [outer]
            (a, b), (ab, c) = inner.inputs, outer.inputs
            bc = ab.like(shape=(b.shape[0], c.shape[1]))
            if plan.reassociate * bc.elements > ab.elements:
                return [outer]
            return [inner.replace(inputs=[b, c], outputs=[bc]), outer.replace(inputs=[a, bc])]

        return program.with_graph(graph.prune(program.graph.expanded(expand)))


def is_matmul(node):
    return node.op == "dot_general" and node.params["dimension_numbers"] == (((1,), (0,)), ((), ()))


@pytest.fixture(autouse=True)
def registered():
    before = list(TECHNIQUES)
    register(Reassociate)
    yield
    TECHNIQUES[:] = before


def linear_attention(q, k, v):
    return jnp.tanh(lax.dot(q, k) @ v)


CONFIG = """
from test_technique import linear_attention as train_step, normal

budget, batch_size = "2MiB", 1024

def example_args(n):
    return normal(n, 16) / 16, normal(16, n, seed=1), normal(n, 16, seed=2) / 16
"""


def test_the_planner_chooses_stores_and_shows_it(tmp_path, command):
    (tmp_path / "config.py").write_text(CONFIG)
    code, out, _ = command("search", tmp_path / "config.py", "--html", tmp_path / "page.html")
    assert code == 0 and "on cpu: reassociation," in out
    assert "reassociation + remat" in out  # It joins the frontier.
    assert "<b>reassociation</b>" in (tmp_path / "page.html").read_text()

    tuned = runpy.run_path(str(tmp_path / "config_tuned.py"))
    args, plan = tuned["example_args"](1024), tuned["plan"]
    assert plan == Plan(reassociate=4) == Plan.from_dict(json.loads(json.dumps(plan.to_dict())))
    assert "1024x1024" in jax.jit(linear_attention).lower(*args).as_text()
    assert "1024x1024" not in tuned["train_step"].lower(*args).as_text()
    assert_same(linear_attention(*args), tuned["train_step"](*args))


def test_it_is_left_out_where_it_does_not_help():
    step = jax.grad(lambda w, x: jnp.mean(jnp.tanh(jnp.tanh(x @ w) @ w.T)))
    plan = autofit.fit_memory("4MiB")(step).tune(normal(16, 256), normal(8192, 16)).plan
    assert plan != Plan() and plan.reassociate == 0


def test_one_that_the_caller_can_notice_is_offered_and_not_taken():
    class Donate(Technique):
        name, order, changes, permission = "donation", 1, "placement", "Let autofit donate."
        defaults, choices = {"donate_all": False}, ({"donate_all": True},)

        def apply(self, program, plan):
            return program.with_arguments([argument._replace(donated=True) for argument in program.arguments])

    register(Donate)
    step, x = lambda x: x + 1, jnp.ones((1024, 1024))
    with pytest.raises(autofit.DoesNotFitError, match="Let autofit donate"):
        autofit.fit_memory("5MiB")(step).tune(x)
    autofit.apply(step, Plan(donate_all=True))(x)
    assert x.is_deleted()


class DonateFirst(Technique):
    """Donates the first few arguments, one more on each rung."""

    name, order, changes, allowed_by = "donation", 1, "placement", ("allow-any",)
    defaults = {"donate_first": 0}

    def ladder(self, plan, estimator):
        return [plan.replace(donate_first=n + 1) for n in range(len(estimator.program(plan).arguments))]

    def apply(self, program, plan):
        arguments = enumerate(program.arguments)
        return program.with_arguments([a._replace(donated=i < plan.donate_first) for i, a in arguments])


def test_a_ladder_is_climbed_only_if_allowed_and_as_far_as_needed():
    register(DonateFirst)
    step, args = lambda *xs: [x + 1 for x in xs], [jax.ShapeDtypeStruct((1024, 1024), jnp.float32)] * 3
    for budget, donated in (("25MiB", 0), ("21MiB", 1), ("17MiB", 2), ("13MiB", 3)):
        report = autofit.fit_memory(budget, target="cpu:1", placement="allow-any")(step).tune(*args)
        assert (report.plan, report.compiles) == (Plan(donate_first=donated), 1)
    with pytest.raises(autofit.DoesNotFitError, match=r"With donation it reaches about 12\.0 MiB"):
        autofit.fit_memory("13MiB", target="cpu:1", placement="allow-offload")(step).tune(*args)
    with pytest.raises(autofit.DoesNotFitError, match=r"alone take 12\.0 MiB, even with donation"):
        autofit.fit_memory("11MiB", target="cpu:1", placement="allow-any")(step).tune(*args)
    with pytest.raises(autofit.InputError, match="Did you mean 'allow-shard'"):
        autofit.fit_memory(placement="allow_shard")
    with pytest.raises(autofit.InputError, match="host_budget"):
        autofit.fit_memory(host_budget="plenty")


def test_a_setting_has_one_owner():
    with pytest.raises(ValueError, match="reassociate"):
        register(Reassociate)
    with pytest.raises(autofit.InputError, match="Did you mean 'reassociate'"):
        Plan(reasociate=4)
