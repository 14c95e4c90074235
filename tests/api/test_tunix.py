"""`fit_tunix`, on the outline of a trainer. `scripts/trainers/with_tunix.py` runs Tunix's own."""

import functools
import sys
import types

import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from helpers import assert_same, normal

import autofit

WIDTH, MIB = 64, 2**20
LAYER_BYTES = 4 * WIDTH * (WIDTH + 1)
dpo = types.ModuleType("dpo_trainer")
dpo.compute_logps = nnx.jit(lambda model, x: jnp.tanh(model(x)).sum(-1))


class Trainer:
    def __init__(self, is_shared=False):
        self.ref_model = nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0))
        self.model = nnx.clone(self.ref_model) if is_shared else nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(1))
        self.optimizer = nnx.Optimizer(self.model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        self.grad_accumulator, self.steps = nnx.Dict(), None

    def _prepare_inputs(self, x):
        return x, dpo.compute_logps(self.ref_model, x)

    def jit_train_and_eval_step(self, skip_jit=False, cache_nnx_graph=False):
        def loss(model, inputs):
            return jnp.mean((dpo.compute_logps(model, inputs[0]) - inputs[1]) ** 2)

        def train(model, optimizer, inputs):
            optimizer.update(model, nnx.grad(loss)(model, inputs))

        self.steps = self.steps or (
            functools.partial(nnx.cached_partial(nnx.jit(train), self.model, self.optimizer)),
            functools.partial(nnx.cached_partial(nnx.jit(loss), self.model)),
        )
        return self.steps

    def train(self, x):
        train, evaluate = self.jit_train_and_eval_step(False, True)
        assert train.func.jitted_fn
        train(self._prepare_inputs(x))
        return evaluate(self._prepare_inputs(x)), nnx.state(self.model)


@pytest.fixture(autouse=True)
def tunix(monkeypatch):
    dpo.DPOTrainer = Trainer
    monkeypatch.setitem(sys.modules, "tunix.sft.peft_trainer", types.SimpleNamespace(PeftTrainer=Trainer))
    monkeypatch.setitem(sys.modules, "tunix.sft.dpo.dpo_trainer", dpo)


def test_each_step_is_tuned_once_and_none_inside_another(capsys, caplog):
    trainer, x, plain = Trainer(), jnp.asarray(normal(8, WIDTH)), dpo.compute_logps
    autofit.fit_tunix(trainer, donate="optimizer")
    untouched = Trainer()
    for _ in range(2):
        assert_same(untouched.train(x), trainer.train(x))
    said = capsys.readouterr().err + caplog.text
    assert [said.count(f"autofit: {name} on cpu") for name in ("<lambda>", "train", "loss")] == [1, 1, 1]
    assert "transformation" not in said and dpo.compute_logps is plain


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_step_reserves_what_it_is_not_given(is_shared):
    trainer, inputs = Trainer(is_shared), (jnp.ones((8, WIDTH)), jnp.ones(8))
    autofit.fit_tunix(trainer, "3MiB", reserve="1MiB")
    train, evaluate = (step.tune(inputs).budget_bytes for step in trainer.jit_train_and_eval_step())
    assert train == 2 * MIB - (0 if is_shared else LAYER_BYTES)
    assert evaluate == train - LAYER_BYTES - trainer.optimizer.step[...].nbytes


def test_bad_input_is_refused_at_once():
    with pytest.raises(autofit.InputError, match=r"takes a PeftTrainer, not a function"):
        autofit.fit_tunix(lambda: None)
    with pytest.raises(autofit.InputError, match="precision"):
        autofit.fit_tunix(Trainer(), precision="half")
