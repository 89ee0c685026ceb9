"""Write jax.json, which tests/api expects. Needs the packages in benches/peers/jax.txt."""

import json
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

jax.config.update("jax_enable_x64", True)

Shape = tuple[int, ...]


def wave(shape: Shape, phase: int) -> Array:
    """Return the values that the tests also use, for the input at position `phase`."""
    return jnp.sin(1.7 * jnp.arange(math.prod(shape)) + 0.9 * phase + 0.3).reshape(shape)


def flat(array: Array) -> list[float]:
    return [float(f"{value:.13g}") for value in array.ravel().tolist()]


def draws(seed: int) -> dict[str, Any]:
    """Draw as `Rng` does: a uniform, a normal, and then a uniform on each of 8 devices."""
    key, first = jax.random.split(jax.random.key(seed))
    key, second = jax.random.split(key)
    key, third = jax.random.split(key)
    each = [jax.random.uniform(jax.random.fold_in(third, i), (), jnp.float32) for i in range(8)]
    return {
        "seed": seed,
        "uniform": flat(jax.random.uniform(first, (3, 7), jnp.float32)),
        "normal": flat(jax.random.normal(second, (21,), jnp.float32)),
        "on_devices": flat(jnp.stack(each)),
    }


def samplers() -> dict[str, Any]:
    """Draw from one generator with each sampler in turn, and then under vmap and scan."""
    state = jax.random.fold_in(jax.random.key(11), 5)

    def key() -> Array:
        nonlocal state
        state, drawn = jax.random.split(state)
        return drawn

    def uniform(own: Array) -> Array:
        return jax.random.uniform(jax.random.split(own)[1], (2,), jnp.float32)

    random, logits = jax.random, wave((6, 4), 0).astype(jnp.float32)
    drawn = {
        "bits": random.bits(key(), (2, 5), jnp.uint32),
        "truncated_normal": random.truncated_normal(key(), -0.5, 2.0, (9,), jnp.float32),
        "bernoulli": random.bernoulli(key(), jnp.float32(0.3), (20,)),
        "integers": random.randint(key(), (12,), -7, 1000, jnp.int32),
        "categorical": random.categorical(key(), logits),
        "permutation": random.permutation(key(), 2000)[:10],
        "split": uniform(key()),
        "vmap": jax.vmap(uniform)(random.split(key(), 3)),
        "scan": jnp.stack([random.uniform(key(), (2,), jnp.float32) for _ in range(3)]),
    }
    return {name: flat(values) for name, values in drawn.items()}


def models() -> dict[str, Any]:
    """Return what tests/api/models.rs computes, for a batch of 16."""
    weights = [wave((3, 4), 0), wave((4, 4), 1), wave((4,), 2)]
    x, sequences = wave((16, 3), 3), wave((16, 5, 3), 4)

    def critic(w: list[Array], x: Array) -> Array:
        return jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]) @ w[2]

    def penalty(w: list[Array]) -> Array:
        slopes = jax.grad(lambda x: critic(w, x).sum())(x)
        return ((jnp.linalg.norm(slopes, axis=-1) - 1) ** 2).mean()

    def recurrent(w: list[Array]) -> Array:
        def step(hidden: Array, x: Array) -> tuple[Array, Array]:
            hidden = jnp.tanh(x @ w[0] + hidden @ w[1])
            return hidden, hidden @ w[2]

        last, outputs = jax.lax.scan(step, jnp.zeros((16, 4)), sequences.swapaxes(0, 1))
        return (outputs**2).mean() + last.mean()

    results = {
        "per_example": jax.vmap(jax.grad(lambda w, x: critic(w, x) ** 2), (None, 0))(weights, x),
        "penalty": jax.value_and_grad(penalty)(weights),
        "recurrent": jax.value_and_grad(recurrent)(weights),
    }
    return {name: list(map(flat, jax.tree.leaves(tree))) for name, tree in results.items()}


def far_draws() -> list[float]:
    """Return uniforms from the end of a draw that is long enough to be shared among threads."""
    _, key = jax.random.split(jax.random.key(3))
    return flat(jax.random.uniform(key, (300_001,), jnp.float32)[-3:])


def descent(optimizer: optax.GradientTransformation) -> list[float]:
    """Take ten steps down the sum of x⁴."""
    x: Any = wave((4,), 0)
    state = optimizer.init(x)
    for _ in range(10):
        updates, state = optimizer.update(4 * x**3, state)
        x = optax.apply_updates(x, updates)
    return flat(x)


if __name__ == "__main__":
    entries = {
        "made_with": f"jax {jax.__version__}, optax {optax.__version__}",
        "models": models(),
        "samplers": samplers(),
        "random": [draws(0), draws(2**40 + 7)],
        "random far": far_draws(),
        "sgd": descent(optax.sgd(0.05)),
        "sgd momentum": descent(optax.sgd(0.05, 0.9)),
    }
    lines = ",\n".join(
        f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()
    )
    Path(__file__).with_name("jax.json").write_text(f"{{\n{lines}\n}}\n")
