"""Write jax.json, the values that the tests expect. Needs the packages in benches/peers/jax.txt."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

jax.config.update("jax_enable_x64", True)

Shape = tuple[int, ...]
LABELS = np.array([[0, 3, 1], [2, 2, 0]])
MASK = np.array([True, False, True])
cross_entropy = optax.softmax_cross_entropy_with_integer_labels

# tests/api/ops.rs has the same operations under the same names, and takes the shapes from here.
OPS: dict[str, tuple[list[Shape], Callable[..., Array]]] = {
    "add": ([(2, 1, 3), (4, 1)], lambda a, b: a + b),
    "subtract": ([(3,), (2, 3)], lambda a, b: a - b),
    "multiply": ([(2, 3), ()], lambda a, b: a * b),
    "divide": ([(2, 3), (2, 1)], lambda a, b: a / (b + 2)),
    "negate": ([(3,)], lambda x: -x),
    "numbers_on_either_side": ([(3,)], lambda x: (1 - x) * 0.1 + 2.5 / (x + 3)),
    "exp": ([(4,)], jnp.exp),
    "log": ([(4,)], lambda x: jnp.log(x + 2)),
    "sqrt": ([(4,)], lambda x: jnp.sqrt(x + 2)),
    "tanh": ([(4,)], jnp.tanh),
    "relu": ([(7,)], lambda x: jax.nn.relu(x) * x),
    "select": ([(2, 3), (3,)], lambda a, b: jnp.where(a > b, a * a, b)),
    "compare": (
        [(6,), (6,)],
        lambda a, b: a * (((a < b) & (a >= -0.5)) | ((a <= 0) ^ (b != b)) | (a == b)),
    ),
    "cast": ([(5,)], lambda x: (x * 3.3).astype(jnp.int32) * x),
    "reshape": ([(2, 3, 2)], lambda x: x.reshape(-1, 4)),
    "transpose": ([(2, 3, 4)], lambda x: x.transpose(2, 0, 1)),
    "broadcast_to": ([(3, 1)], lambda x: jnp.broadcast_to(x, (2, 3, 2))),
    "slice_along": ([(2, 5)], lambda x: x[:, 1:4]),
    "concat": ([(2, 1), (2, 3)], lambda a, b: jnp.concat([a, jnp.ones((2, 2)), b, a], axis=1)),
    "sum": ([(2, 3)], lambda x: (x * x).sum()),
    "sum_along": ([(2, 3, 2)], lambda x: x.sum((2, 0), keepdims=True)),
    "sum_of_nothing": ([(0, 3), (3,)], lambda a, b: (a * b).sum(0) + b),
    "max": ([(2, 3)], lambda x: x.max()),
    "max_along": ([(3, 4)], lambda x: x.max(0)),
    "max_of_ties": ([(3,), (3,)], lambda a, b: jnp.concat([a, a, b - 3]).max()),
    "mean": ([(2, 3)], lambda x: x.mean()),
    "mean_along": ([(2, 3)], lambda x: x.mean(-1)),
    "masked_mean": ([(3, 2)], lambda x: (x * x)[MASK].mean()),
    "argmax": ([(3, 4)], lambda x: x.argmax(1).astype(x.dtype) * x.sum()),
    "matmul": ([(3, 4), (4, 2)], jnp.matmul),
    "matmul_batched": ([(2, 1, 2, 3), (2, 3, 2)], jnp.matmul),
    "matmul_vectors": ([(3,), (2, 3, 4), (4,)], lambda a, b, c: a @ b @ c),
    "matmul_empty": ([(2, 0), (0, 3)], jnp.matmul),
    "dense_with_relu": ([(2, 3, 4), (4, 2), (2,)], lambda x, w, b: jax.nn.relu(x @ w + b) ** 2),
    "dense_vector": ([(4,), (4, 3), (3,)], lambda x, w, b: jnp.tanh(x @ w + b)),
    "cross_entropy_of_labels": ([(2, 3, 4)], lambda x: cross_entropy(3 * x, LABELS)),
}


def wave(shape: Shape, phase: int) -> Array:
    """Return the values that the tests also use, for the input at position `phase`."""
    return jnp.sin(1.7 * jnp.arange(math.prod(shape)) + 0.9 * phase + 0.3).reshape(shape)


def flat(array: Array) -> list[float]:
    return [float(f"{value:.13g}") for value in array.ravel().tolist()]


def op(shapes: list[Shape], function: Callable[..., Array]) -> dict[str, Any]:
    inputs = [wave(shape, phase) for phase, shape in enumerate(shapes)]
    value, pullback = jax.vjp(function, *inputs)
    gradients = [flat(gradient) for gradient in pullback(wave(value.shape, 10))]
    return {"inputs": shapes, "shape": value.shape, "value": flat(value), "gradients": gradients}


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
        **{f"op {name}": op(*case) for name, case in OPS.items()},
        "random": [draws(0), draws(2**40 + 7)],
        "random far": far_draws(),
        "sgd": descent(optax.sgd(0.05)),
        "sgd momentum": descent(optax.sgd(0.05, 0.9)),
    }
    lines = ",\n".join(
        f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()
    )
    Path(__file__).with_name("jax.json").write_text(f"{{\n{lines}\n}}\n")
