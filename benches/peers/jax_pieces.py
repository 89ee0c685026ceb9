"""The rows of benches/src/pieces.rs that JAX and Optax are the peer of."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Step = Callable[[], object]


def optimizer(name: str, batch: int) -> Step:
    make = optax.contrib.muon if name == "muon" else getattr(optax, name)
    rule = make(1e-3, 0.9) if name == "sgd" else make(1e-3)
    values = np.random.default_rng(0).random((2, 12, 16 * batch, 256), np.float32)
    params, gradients = ([jnp.array(x) for x in twelve] for twelve in values)
    state = params, jax.jit(rule.init)(params)

    def update(state: Any, gradients: Any) -> Any:
        updates, moments = rule.update(gradients, state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    compiled = jax.jit(update, donate_argnums=0)

    def step() -> None:
        nonlocal state
        state = jax.block_until_ready(compiled(state, gradients))

    return step


def transfer(batch: int) -> Step:
    values, negate = np.ones(batch << 16, np.float32), jax.jit(jnp.negative)
    return lambda: np.array(negate(jnp.array(values)))


def prepare(name: str, batch: int) -> Step:
    return transfer(batch) if name == "transfer" else optimizer(name, batch)
