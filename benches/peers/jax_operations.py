"""The rows of benches/src/operations.rs in JAX."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, grad, lax

Shape = tuple[int, ...]


def indices(uniform: Array, end: int) -> Array:
    return (uniform * end).astype(jnp.int32)


def slices(x: Array, w: Array) -> Array:
    def step(cache: Array, at: Array) -> tuple[Array, None]:
        row = jnp.sin(lax.dynamic_slice_in_dim(cache, 199 - at, 1, 1))
        return lax.dynamic_update_slice_in_dim(cache, row, at, 1), None

    return lax.scan(step, x, indices(w, 200))[0]


def conv(x: Array, w: Array) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return (lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout) ** 2).sum()


def pool(x: Array) -> Array:
    return (lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") ** 2).sum()


def normal(x: Array, w: Array) -> Array:
    return jax.random.normal(jax.random.fold_in(jax.random.key(0), indices(w, 9)), x.shape) + x


def gradient_norm(x: Array, w: Array) -> Array:
    return jnp.linalg.norm(grad(lambda w: ((jnp.tanh(x @ w) @ w) ** 2).sum())(w))


def recurrent(x: Array, w: Array) -> Array:
    hidden, _ = lax.scan(lambda h, x: (jnp.tanh(h @ w * 0.01 + x), None), x[:, 0], x.swapaxes(0, 1))
    return hidden.sum()


def deep(x: Array, w: Array) -> Array:
    for _ in range(8):
        x = jax.checkpoint(lambda x: jnp.sin(jnp.tanh(x @ w * 0.01) @ w))(x)
    return x.sum()


ROWS: dict[str, tuple[Shape, Shape, Callable[[Array, Array], Array]]] = {
    "softmax": ((1000,), (1000,), grad(lambda x, w: (jax.nn.softmax(x) * w).sum())),
    "var": ((1000,), (), lambda x, _: x.var(-1)),
    "argmax": ((1000,), (), lambda x, _: x.argmax(-1)),
    "cumsum": ((1000,), (), lambda x, _: x.cumsum(-1)),
    "sort": ((1000,), (), lambda x, _: x.sort(-1)),
    "top_k": ((1000,), (), lambda x, _: lax.top_k(x, 10)[0]),
    "take": ((20,), (5000, 128), grad(lambda x, w: (w[indices(x, 5000)] ** 2).sum(), 1)),
    "slices": ((200, 64), (200,), slices),
    "einsum": ((64, 4, 32), (), lambda x, _: jnp.einsum("bqhd,bkhd->bhqk", x, x)),
    "conv": ((16, 16, 16), (3, 3, 16, 32), grad(conv, 1)),
    "window_max": ((32, 32, 16), (), lambda x, _: grad(pool)(x)),
    "resize": ((48, 48, 3), (), lambda x, _: jax.image.resize(x, (len(x), 75, 75, 3), "linear")),
    "cholesky": ((32, 32), (), lambda x, _: jnp.linalg.cholesky(x + jnp.eye(32) * 32)),
    "normal": ((1000,), (), normal),
    "vmap": ((64,), (64, 64), jax.vmap(gradient_norm, (0, None))),
    "scan": ((100, 128), (128, 128), grad(recurrent, 1)),
    "remat": ((256,), (256, 256), grad(deep, 1)),
}


def prepare(name: str, batch: int) -> Callable[[], object]:
    example, second, function = ROWS[name]
    rng = np.random.default_rng(0)
    x, w = (jnp.asarray(rng.random(shape, np.float32)) for shape in [(batch, *example), second])
    compiled = jax.jit(function)
    return lambda: compiled(x, w).block_until_ready()
