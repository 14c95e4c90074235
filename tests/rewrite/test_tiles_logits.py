"""Logits that are read in several ways: whole, shifted, in halves, or against a teacher's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same, normal, run
from test_tiles import checked, product_flops, tiles, widest

import autofit
from autofit import Plan, graph
from autofit.rewrite import rewrite
from autofit.rewrite.tiles._lengths import at_whole_length

TOKENS, VOCABULARY = 128, 2304


def hard(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def soft(logits, teacher, temperature=2.0):
    wanted = jax.nn.softmax(teacher / temperature)
    return optax.kl_divergence(jax.nn.log_softmax(logits / temperature), wanted).mean()


def next_token(logits, tokens, ahead=1):
    return hard(logits[:, :-ahead], tokens[:, ahead:]).mean()


def distilled(logits, teacher, tokens):
    return soft(logits, teacher) + next_token(logits, tokens)


def with_z_loss_and_metrics(logits, _, tokens):
    z_loss = jnp.mean(jax.nn.logsumexp(logits, -1) ** 2)
    accuracy = jnp.mean(logits[:, :-1].argmax(-1) == tokens[:, 1:])
    return next_token(logits, tokens) + z_loss / 9, (accuracy, logits.argmax(-1), logits[:, 1:].max())


def picked_by_index(logits, teacher, tokens):
    """Its cotangent starts from a constant, and is summed before it meets the logits."""
    picked = jax.nn.log_softmax(logits[0, :-1])[jnp.arange(TOKENS - 1), tokens[0, 1:]]
    return soft(logits, teacher) - picked.mean()


def under_noise(logits, _, tokens):
    noisy = logits[:, :-1] + jax.random.normal(jax.random.key(0), (1, TOKENS - 1, VOCABULARY))
    return hard(noisy, tokens[:, 1:]).mean(), logits.argmax(-1)


def several_ahead(logits, _, tokens):
    return sum(next_token(logits, tokens, ahead) for ahead in (1, 2, 3))


def flattened_one_hot(logits, teacher, tokens):
    labels = jax.nn.one_hot(tokens[:, 1:].ravel(), VOCABULARY)
    flat = logits[:, :-1].reshape(-1, VOCABULARY)
    return soft(logits, teacher) - jnp.sum(labels * jax.nn.log_softmax(flat)) / len(flat)


def preferred(logits, reference, tokens):
    def margin(x):
        chosen, rejected = hard(x[:1, :-1], tokens[:1, 1:]), hard(x[1:, :-1], tokens[1:, 1:])
        return chosen.mean() - rejected.mean()

    return jax.nn.softplus(margin(logits) - margin(reference)), logits[:1].mean()


def packed_halves(logits, _, tokens):
    chosen, rejected = map(hard, jnp.split(logits, 2, 1), jnp.split(tokens, 2, 1))
    return jax.nn.softplus(chosen.mean() - rejected.mean())


def response_only(logits, teacher, tokens):
    return soft(logits[:, :-1][:, 40:], teacher[:, :-1][:, 40:]) + next_token(logits, tokens)


def prompts_that_differ(logits, teacher, tokens):
    return soft(logits[:, 8:], teacher[:, :-8]) + next_token(logits, tokens)


def neighbours(logits, _, tokens):
    return jnp.mean(jnp.sin(logits[:, 1:] - logits[:, :-1])) + next_token(logits, tokens)


def first_token_too(logits, teacher, tokens):
    return distilled(logits, teacher, tokens) + hard(logits[:, 0], tokens[:, 0]).mean()


def infinite_where_dropped(logits, teacher, tokens):
    """The added row divides by the zero that pads the scales."""
    scales = 1.0 + tokens[:, 1:, None] % 3
    return soft(logits, teacher) + jnp.mean(jnp.sin(logits[:, :-1] / scales))


def step_for(loss_fn, batch):
    def step(x, head, taught, tokens):
        def loss(x, head):
            found = loss_fn(x @ head, taught @ jnp.cos(jax.lax.stop_gradient(head)), tokens)
            return found if isinstance(found, tuple) else (found, ())

        return jax.value_and_grad(loss, (0, 1), has_aux=True)(x, head)

    tokens = np.random.default_rng(0).integers(0, VOCABULARY, (batch, TOKENS), np.int32)
    return step, [normal(batch, TOKENS, 4), normal(4, VOCABULARY), normal(batch, TOKENS, 4, seed=1), tokens]


# With the batch, and the most FLOPs in products over the untouched step's.
LOSSES = [
    (distilled, 1, 1),
    (with_z_loss_and_metrics, 1, 1),
    (picked_by_index, 1, 1),
    (under_noise, 1, 5 / 3),  # Noise keeps its own length, so the metric's loop parts the two passes.
    (several_ahead, 1, 1),
    (flattened_one_hot, 2, 1),
    (preferred, 2, 1.25),
    (packed_halves, 1, 4 / 3),
    (response_only, 1, 1),
    (prompts_that_differ, 1, 1),
    (neighbours, 1, 5 / 3),
    (first_token_too, 1, 1.01),
    (infinite_where_dropped, 1, 1),
]


@pytest.mark.parametrize(("loss_fn", "batch", "most"), LOSSES)
def test_logits_are_tiled_and_seldom_made_again(loss_fn, batch, most):
    before, after = checked(*step_for(loss_fn, batch), tiles(8))
    assert widest(after) <= widest(before) / 4
    assert product_flops(after) <= most * product_flops(before)


@pytest.mark.parametrize("loss_fn", [distilled, lambda logits, _, tokens: next_token(logits, tokens)])
def test_under_bf16_whose_barriers_lie_between_the_shifts(loss_fn):
    step, args = step_for(loss_fn, 1)
    traced, plans = graph.trace(step, *args), (Plan(bf16=True), tiles(8, bf16=True))
    assert_same(*(autofit.apply(step, plan)(*args) for plan in plans), 2e-2)
    before, after = (rewrite(traced, plan) for plan in plans)
    assert widest(after) <= widest(before) / 4


def one_row_apart(logits, *_):
    first, rest = jnp.split(logits, [1], 1)
    return first[..., jnp.array([1, 4])].mean() + jnp.sin(rest).mean()


def with_a_key_for_each_guess(logits, _, tokens):
    keys = jax.random.split(jax.random.key(0), VOCABULARY)[logits[:, 1:].argmax(-1)]
    return next_token(logits, tokens), jax.random.key_data(keys)


def at_the_teachers_maximum(logits, teacher, _):
    """The teacher is made again where the student's rows lie. Its maximum must come from that copy."""
    short = teacher[:, :-8]
    return jnp.where(short == short.max(), logits[:, 8:], 0).sum()


@pytest.mark.parametrize("loss_fn", [one_row_apart, with_a_key_for_each_guess, at_the_teachers_maximum])
def test_what_cannot_be_lengthened_reads_the_rows_that_were(loss_fn):
    step, args = step_for(loss_fn, 1)
    before = graph.trace(step, *args)
    wide = {v for node in before.nodes for v in node.outputs if v.elements > TOKENS * VOCABULARY / 2}
    after = at_whole_length(before, wide)
    assert_same(run(before, *args), run(after, *args))
    assert after is not before and len(graph.ties(after)) == len(graph.ties(before))
    assert product_flops(after) == product_flops(before)


def test_logits_with_no_labels_are_tiled_though_the_head_is_as_large():
    def loss_fn(x, taught, head):
        return soft(x @ head / 8, taught @ head / 8)

    before, after = checked(
        jax.grad(loss_fn), [normal(256, 128), normal(256, 128, seed=1), normal(128, 2048)], tiles(8)
    )
    assert widest(after) <= widest(before) / 4
