"""Write ops.json: what JAX gives for each operation of tests/ops/table.rs.

Needs the packages in benches/peers/jax.txt. Floats are computed in f64 from inputs that every float
dtype holds exactly, so one result serves them all.
"""

import json
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.scipy import special
from jax.scipy.linalg import solve_triangular

jax.config.update("jax_enable_x64", True)

Shape = tuple[int, ...]
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
DTYPES = {"s": INTEGERS[:4], "i": INTEGERS, "b": ("bool",)}
TIES = [0.0, 1.0, 1.0, -1.0, 0.0, 0.5, -1.5, 1.0, 2.5]
NOT_FINITE = [math.nan, math.inf, -0.0, -math.inf, 0.5, 0.0, -2.0]


@dataclass
class Op:
    """A function and its inputs: shapes to fill, or lists of i32 indices.

    `takes` has f for floats, i for integers, s for signed ones and b for booleans. `edges` has t
    for ties and kinks, n for NaN and infinities, and e for shapes with 0 in the place of 3.
    """

    function: Callable[..., Any]
    inputs: list[Shape | list[Any]]
    takes: str = "f"
    edges: str = "tne"


def i32(x: Array) -> Array:
    return x.astype(jnp.int32)


def joined(*parts: Array) -> Array:
    return jnp.concat([part.ravel() for part in parts])


def conv(x: Array, kernel: Array, stride: Shape, padding: Any, **options: Any) -> Array:
    spatial = "DHW"[: x.ndim - 2]
    layout = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
    return lax.conv_general_dilated(x, kernel, stride, padding, dimension_numbers=layout, **options)


def transposed(shape: Shape, *options: Any, **more: Any) -> Callable[[Array, Array], Array]:
    """Return the transpose of a convolution of inputs that have `shape` after the batch."""

    def function(y: Array, kernel: Array) -> Array:
        like = jnp.zeros((len(y), *shape))
        result: Array = jax.vjp(lambda x: conv(x, kernel, *options, **more), like)[1](y)[0]
        return result

    return function


def window(x: Array, kind: str, *options: Any) -> Array:
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    low, high = (-np.inf, np.inf) if is_float else (jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max)
    if kind == "sum":
        x = x.astype(x.sum().dtype)
    start, combine = {"sum": (0, lax.add), "max": (low, lax.max), "min": (high, lax.min)}[kind]
    result: Array = lax.reduce_window(x, np.array(start, x.dtype), combine, *options)
    return result


def falling(x: Array) -> tuple[Array, Array]:
    """Return the stable falling order, which JAX's sort and top_k leave at ties and at -0."""
    order = jnp.argsort(x, descending=True)
    return jnp.take_along_axis(x, order, -1), order.astype(x.dtype)


def positive_definite(x: Array) -> Array:
    return x * 0.125 + 4 * jnp.eye(x.shape[-1])


V: list[Any] = [(3, 5)]
PAIR: list[Any] = [(3, 1, 5), (2, 1)]
CUBE: list[Any] = [(2, 3, 5)]
ROWS = [[4, -1, 0], [0, 2, 0]]
cross_entropy = optax.softmax_cross_entropy_with_integer_labels

OPS: dict[str, Op] = {
    "add": Op(jnp.add, PAIR, "fi"),
    "subtract": Op(jnp.subtract, PAIR, "fi"),
    "multiply": Op(jnp.multiply, [(3, 5), ()], "fi"),
    "divide": Op(lambda a, b: a / (b + 2), PAIR),
    "negate": Op(jnp.negative, V, "fi"),
    "numbers": Op(lambda x: (1 - x) * 0.125 + 2.5 / (x + 3), V),
    "bitwise": Op(lambda a, b: joined(a & b, a | b, a ^ b, ~a), PAIR, "ib"),
    "shift": Op(lambda a, b: joined(a << (b & 3), a >> (b & 3)), PAIR, "i"),
    **{
        name: Op(getattr(jnp, name), V)
        for name in "exp expm1 log1p sin cos tan asin acos atan sinh cosh tanh asinh atanh".split()
    },
    **{
        name: Op(lambda x, name=name: getattr(jnp, name)(x + 1), V)
        for name in ["log", "log2", "log10", "sqrt", "reciprocal"]
    },
    "rsqrt": Op(lambda x: lax.rsqrt(x + 1), V),
    "acosh": Op(lambda x: jnp.acosh(x + 3), V),
    "sigmoid": Op(jax.nn.sigmoid, V),
    "erf": Op(special.erf, V),
    "erf_inv": Op(special.erfinv, V),
    "relu": Op(jax.nn.relu, V),
    **{name: Op(getattr(jnp, name), V, "fi") for name in ["square", "abs", "sign", "signbit"]},
    **{
        name: Op(lambda x, name=name: getattr(jnp, name)(x + x), V, "fi")
        for name in ["floor", "ceil", "trunc"]
    },
    "round": Op(jnp.round, V, "fi"),
    "powi": Op(lambda x: joined(x**0, x**1, x**2, x**5), V, "fi"),
    "powi_negative": Op(lambda x: (x + 2) ** -3, V),
    "classify": Op(lambda x: joined(jnp.isnan(x), jnp.isinf(x), jnp.isfinite(x)), V, "fib"),
    "maximum": Op(jnp.maximum, PAIR, "fib"),
    "minimum": Op(jnp.minimum, PAIR, "fib"),
    "clip": Op(lambda x: jnp.clip(x, 0, 1), V, "fi"),
    "pow": Op(lambda a, b: (a + 2) ** b, PAIR),
    "pow_at_zero": Op(lambda x: joined(x**2.0, x**1.0), V),
    "pow_of_integers": Op(lambda a, b: a ** (b & 7), PAIR, "i"),
    "atan2": Op(jnp.atan2, PAIR),
    "hypot": Op(jnp.hypot, PAIR),
    "logaddexp": Op(jnp.logaddexp, PAIR),
    "copysign": Op(jnp.copysign, PAIR),
    "nextafter": Op(
        lambda a, b: jnp.sign(jnp.nextafter(a + 3, b * 9) - (a + 3)).astype(jnp.int32), PAIR
    ),
    "floor_divide": Op(lambda a, b: a // jnp.where(b == 0, 1, b), PAIR, "fi"),
    "remainder": Op(lambda a, b: a % jnp.where(b == 0, 1, b), [(3, 5), (5,)], "fi"),
    "compare": Op(lambda a, b: joined(a == b, a != b, a < b, a <= b, a > b, a >= b), PAIR, "fib"),
    "select": Op(lambda a, b: jnp.where(a > b, a, b), PAIR, "fib"),
    "cast": Op(lambda x: i32(x * 4).astype(x.dtype) * x, V, "fi", "te"),
    "stop_gradient": Op(lambda x: x * lax.stop_gradient(x), V),
    "like": Op(lambda x: joined(x * 0, jnp.ones_like(x), jnp.full_like(x, 3)), V, "fi", "te"),
    "create": Op(
        lambda x: (
            x.sum()
            * joined(jnp.eye(2), jnp.linspace(-1, 2, 5), jnp.arange(3), jnp.array([0, 1, 2.5]))
        ),
        V,
    ),
    "reshape": Op(lambda x: x.reshape(5, -1), CUBE, "fb"),
    "flatten": Op(jnp.ravel, CUBE),
    "transpose": Op(lambda x: x.transpose(2, 0, 1), CUBE, "fb"),
    "expand_dims": Op(lambda x: jnp.expand_dims(x, -2), V),
    "squeeze": Op(lambda x: x.squeeze((0, -1)), [(1, 3, 1, 1)]),
    "moveaxis": Op(lambda x: jnp.moveaxis(x, 0, -1), CUBE),
    "swapaxes": Op(lambda x: x.swapaxes(-1, 0), CUBE),
    "matrix_transpose": Op(jnp.matrix_transpose, CUBE),
    "broadcast_to": Op(lambda x: jnp.broadcast_to(x, (2, len(x), 2)), [(3, 1)], "fb"),
    "broadcast_together": Op(lambda a, b: jnp.stack(jnp.broadcast_arrays(a, b)), PAIR),
    "meshgrid": Op(lambda a, b: jnp.stack(jnp.meshgrid(a, b, indexing="ij")), [(3,), (2,)]),
    "concat": Op(lambda a, b: jnp.concat([a, b, a], axis=-1), [(2, 1), (2, 3)], "fib"),
    "stack": Op(lambda a, b: jnp.stack([a, b, a], axis=-2), [(2, 3), (2, 3)]),
    "unstack": Op(lambda x: joined(*jnp.unstack(x, axis=-1)[::-1]), V),
    "split": Op(lambda x: joined(*jnp.split(x, 2, axis=1)[::-1]), [(3, 4)]),
    "repeat": Op(lambda x: jnp.repeat(x, 2, axis=0), V),
    "tile": Op(lambda x: jnp.tile(x, (2, 1, 2)), [(3, 2)]),
    "roll": Op(lambda x: jnp.roll(jnp.roll(x, -7, 1), 1, 0), V),
    "flip": Op(lambda x: jnp.flip(x, (0, -1)), CUBE, "fb"),
    "diff": Op(lambda x: jnp.diff(x, axis=0), V, "fib"),
    "pad": Op(lambda x, v: jnp.pad(x, [(1, 0), (2, 1)], constant_values=v), [(3, 2), ()], "fib"),
    "pad_with": Op(
        lambda x: jnp.stack(
            [
                jnp.pad(x, [(1, 0), (2, 6)], mode)
                for mode in ["edge", "reflect", "symmetric", "wrap"]
            ]
        ),
        [(1, 3)],
    ),
    "slice_along": Op(lambda x: x[:, 1:4], V, "fb"),
    "slice": Op(lambda x: joined(x[-1, :, 1:-1], x[..., None, ::2], x[:, ::-1, 3:0:-2]), CUBE),
    "slice_by_tensors": Op(
        lambda x, i, j: joined(x[:, :, i], x[j, :, i], x[0, :, i], x[..., 1::2, i], x[j, 1, 1:]),
        [(2, 3, 5), ROWS, [[1], [-2]]],
        "fib",
        "tn",
    ),
    "set": Op(lambda x, v: x.at[:, 3::-2].set(v).at[..., -1].set(1), [(3, 5), (2,)], "fi"),
    "set_window": Op(
        lambda x, i, v: x.at[::-1, i[0], 1:3].set(v).at[0].max(0),
        [(2, 3, 4), [-1, 0], (2, 2)],
        "fi",
        "tn",
    ),
    "set_by_tensors": Op(lambda x, i, v: x.at[1:, i].set(v), [(3, 5), ROWS, (2, 3)], "fib", "tn"),
    "add_at": Op(
        lambda x, i, v: x.at[:, i].add(v).at[:, 1].add(1), [(2, 5), ROWS, (3,)], "fi", "tn"
    ),
    "max_at": Op(lambda x, i, v: x.at[i].max(v), [(5,), ROWS, (2, 3)], "fi", "tn"),
    "min_at": Op(lambda x, i, v: x.at[i].min(v).at[:2].min(0), [(5,), ROWS, (2, 3)], "fi", "n"),
    "take": Op(lambda x, i: jnp.take(x, i, axis=1), [(3, 5, 2), ROWS], "fib"),
    "take_along_axis": Op(lambda x, i: jnp.take_along_axis(x, i, 0), [(5, 1), ROWS], "fib"),
    "put_along_axis": Op(
        lambda x, i, v: jnp.put_along_axis(x, i, v, 1, inplace=False),
        [(2, 5), ROWS, (3,)],
        "fi",
        "tn",
    ),
    "dynamic_slice": Op(
        lambda x, i: lax.dynamic_slice_in_dim(x, i[0], 2, 1), [(3, 5), [-3, 1]], "fib"
    ),
    "dynamic_update_slice": Op(
        lambda x, i, v: lax.dynamic_update_slice_in_dim(x, v, i[0], 1),
        [(3, 5), [3, 0], (3, 2)],
        "fib",
    ),
    "one_hot": Op(lambda x, i: jax.nn.one_hot(i, 4) * x, [(4,), [[3, 0], [1, 1]]]),
    **{
        name: Op(
            lambda x, f=function: joined(f(x), f(x, axis=1), f(x, axis=(2, 0), keepdims=True)),
            [(2, 3, 2)],
            takes,
        )
        for name, function, takes in [
            ("sum", jnp.sum, "fib"),
            ("prod", jnp.prod, "fib"),
            ("max", jnp.max, "fib"),
            ("min", jnp.min, "fib"),
            ("all", jnp.all, "fib"),
            ("any", jnp.any, "fib"),
            ("count_nonzero", lambda x, **axes: i32(jnp.count_nonzero(x, **axes)), "fib"),
            ("mean", jnp.mean, "fib"),
            ("var", jnp.var, "fi"),
            ("std", jnp.std, "f"),
            ("sample_var", lambda x, **axes: jnp.var(x, ddof=1, **axes), "f"),
            ("sample_std", lambda x, **axes: jnp.std(x, ddof=1, **axes), "f"),
            ("norm", jnp.linalg.vector_norm, "f"),
            ("logsumexp", special.logsumexp, "f"),
        ]
    },
    "masked_mean": Op(lambda x: x[np.array([True, False, True])].mean(), V, "f", "tn"),
    "softmax": Op(lambda x: jax.nn.softmax(x * 4, 0), V),
    "log_softmax": Op(lambda x: jax.nn.log_softmax(x * 4, -1), V),
    "cumsum": Op(lambda x: jnp.cumsum(x, 0, x.sum().dtype), V, "fib"),
    "cumprod": Op(lambda x: jnp.cumprod(x, -1, x.sum().dtype), V, "fi"),
    "cummax": Op(lambda x: lax.cummax(x, 0), V, "fi"),
    "cummin": Op(lambda x: lax.cummin(x, 0), V, "fi"),
    "argmax": Op(lambda x: i32(x.argmax(1)), V, "fib"),
    "argmin": Op(lambda x: i32(x.argmin(1)), V, "fib"),
    "sort": Op(lambda x: joined(jnp.sort(x, 0), falling(x)[0]), V, "fib"),
    "argsort": Op(
        lambda x: i32(joined(jnp.argsort(x, -1), jnp.argsort(x, 0, descending=True))), V, "fib"
    ),
    "top_k": Op(lambda x: joined(*(part[..., :3] for part in falling(x))), V, "fi"),
    "searchsorted": Op(
        lambda a, b: i32(joined(*(jnp.searchsorted(a.sort(), b, s) for s in ["left", "right"]))),
        [(3,), (2, 5)],
        "fi",
    ),
    "isin": Op(jnp.isin, [(2, 5), (3,)], "fib"),
    "tril": Op(lambda x: joined(jnp.tril(x, 1), jnp.triu(x, -1)), CUBE, "fb"),
    "diagonal": Op(lambda x: joined(*(x.diagonal(k, -2, -1) for k in [0, 3, -1, 9])), CUBE, "fb"),
    "diag_embed": Op(jax.vmap(jnp.diag), [(2, 3)], "fi"),
    "trace": Op(jnp.linalg.trace, CUBE, "fi"),
    "outer": Op(jnp.outer, [(3,), (2,)], "fi"),
    "vecdot": Op(jnp.vecdot, [(2, 1, 3), (4, 3)], "fi"),
    "cross": Op(jnp.cross, [(2, 3), (3,)], "fs", "tn"),
    "matmul": Op(jnp.matmul, [(5, 3), (3, 2)], "fi"),
    "matmul_batched": Op(jnp.matmul, [(2, 1, 2, 3), (2, 3, 2)], "fi"),
    "matmul_vectors": Op(lambda a, b, c: a @ b @ c, [(3,), (2, 3, 4), (4,)]),
    "tensordot": Op(
        lambda a, b: jnp.tensordot(a, b, ([2, 1], [0, 2])), [(2, 3, 4), (4, 1, 3)], "fi"
    ),
    "einsum": Op(
        lambda a, b: jnp.einsum("bqhd,bkhd->bhqk", a, b), [(2, 3, 2, 2), (1, 4, 2, 2)], "fi"
    ),
    "einsum_chain": Op(
        lambda a, b, c: jnp.einsum("ij,...jk,kl->l...", a, b, c),
        [(2, 3), (2, 3, 4), (4, 2)],
        "f",
        "te",
    ),
    "einsum_diagonal": Op(lambda a, b: jnp.einsum("jij,Z", a, b), [(3, 2, 3), (4,)], "f", "te"),
    "cholesky": Op(lambda x: jnp.linalg.cholesky(positive_definite(x)), [(2, 3, 3)], "f", "te"),
    "solve_triangular": Op(
        lambda a, b, c: joined(
            solve_triangular(positive_definite(a), jnp.stack([b, b]), lower=True),
            solve_triangular(positive_definite(a[0]), c, lower=False),
        ),
        [(2, 3, 3), (3, 2), (3,)],
        "f",
        "te",
    ),
    "conv_1d": Op(lambda x, k: conv(x, k, (2,), "SAME"), [(3, 6, 2), (4, 2, 1)]),
    "conv_2d": Op(
        lambda x, k: conv(
            x, k, (2, 1), [(1, 0), (0, 3)], rhs_dilation=(1, 2), feature_group_count=2
        ),
        [(1, 4, 2, 4), (2, 2, 2, 6)],
        "f",
        "t",
    ),
    "conv_3d": Op(lambda x, k: conv(x, k, (1, 1, 1), "VALID"), [(1, 2, 4, 2, 3), (2, 2, 1, 3, 2)]),
    "conv_transpose": Op(transposed((8, 1), (2,), "SAME"), [(3, 4, 2), (5, 1, 2)], "f", "te"),
    "conv_transpose_2d": Op(
        transposed((4, 3, 4), (2, 1), [(1, 1)] * 2, rhs_dilation=(2, 1), feature_group_count=2),
        [(1, 2, 4, 2), (2, 2, 2, 2)],
        "f",
        "t",
    ),
    "window_sum": Op(lambda x: window(x, "sum", (1, 2, 3), (1, 2, 2), "SAME"), [(3, 5, 4)], "fi"),
    "window_max": Op(lambda x: window(x, "max", (1, 2, 3), (1, 1, 2), "SAME"), [(3, 2, 5)], "fi"),
    "window_min": Op(lambda x: window(x, "min", (2, 2), (2, 1), "VALID"), [(5, 3)], "fi", "tn"),
    "resize_nearest": Op(lambda x: jax.image.resize(x, (7, 2), "nearest"), V, "fib", "tn"),
    "resize_linear": Op(lambda x: jax.image.resize(x, (7, 3), "linear"), [(3, 8)], "f", "t"),
    "resize_cubic": Op(lambda x: jax.image.resize(x, (4, 5), "cubic"), [(3, 11)], "f", "t"),
    "dense": Op(lambda x, w, b: jax.nn.relu(x @ w + b), [(2, 3, 4), (4, 2), (2,)]),
    "dense_vector": Op(lambda x, w, b: jnp.tanh(x @ w + b), [(4,), (4, 3), (3,)]),
    "cross_entropy": Op(
        lambda x, i: cross_entropy(4 * x, i), [(2, 2, 4), [[0, 3], [2, 2]]], "f", "t"
    ),
}


def filled(op: Op, kind: str, dtype: str, random: np.random.Generator) -> Iterator[Any]:
    """Yield the inputs of one case."""
    # Distinct, and off all kinks.
    smooth = iter(random.permutation(np.arange(-255, 256, 2)) / 256)
    for at, given in enumerate(op.inputs):
        if isinstance(given, list):
            yield np.array(given, "int32")
            continue
        shape = tuple(0 if size == 3 and kind == "empty" else size for size in given)
        size = math.prod(shape)
        values: Any
        if dtype != "float64":
            values = random.integers(-6 if dtype.startswith("int") else 0, 7, size)
            values = values % 2 if dtype == "bool" else values
        elif kind == "ties":
            values = np.resize(np.roll(TIES, -at), size)
        elif kind == "not finite":
            values = np.resize(np.roll(NOT_FINITE, at), size)
        else:
            values = np.fromiter(smooth, "float64", size)
        yield values.astype(dtype).reshape(shape)


def flat(array: Any) -> str:
    return " ".join(f"{value:.12g}" for value in np.asarray(array, "float64").ravel().tolist())


def stored(array: Any) -> list[Any]:
    return [str(array.dtype), array.shape, flat(array)]


def case(op: Op, kind: str, inputs: list[Any]) -> dict[str, Any]:
    # With 64 bits off, JAX has gradlo's dtypes for the sums and means of narrow integers.
    with jax.enable_x64(inputs[0].dtype.itemsize == 8):
        value = op.function(*map(jnp.asarray, inputs))
    is_float = inputs[0].dtype == "float64"
    if value.dtype == "float64" and not is_float:
        value = value.astype("float32")
    entry = {"kind": kind, "inputs": list(map(stored, inputs)), "value": stored(value)}
    if value.dtype == "float64" and kind != "not finite":
        weights = ((np.arange(value.size) * 5 % 11 - 4.5) / 4).reshape(value.shape)
        floats = [at for at, given in enumerate(inputs) if given.dtype == "float64"]
        loss = jax.grad(lambda *x: (op.function(*x) * weights).sum(), floats)
        entry["gradients"] = list(map(flat, loss(*map(jnp.asarray, inputs))))
    return entry


def cases(name: str, op: Op) -> Iterator[dict[str, Any]]:
    random = np.random.default_rng(zlib.crc32(name.encode()))
    dtypes = [dtype for letter in op.takes for dtype in DTYPES.get(letter, ["float64"])]
    edges = {"t": "ties", "n": "not finite", "e": "empty"}
    kinds = [("plain", dtype) for dtype in dtypes]
    kinds += [(edges[edge], dtypes[0]) for edge in op.edges if edge == "e" or "f" in op.takes]
    for kind, dtype in kinds:
        try:
            yield case(op, kind, list(filled(op, kind, dtype, random)))
        except (ValueError, TypeError, ZeroDivisionError):
            if kind != "empty":
                raise
            print(f"{name}: JAX refuses empty inputs")


if __name__ == "__main__":
    entries = {name: list(cases(name, op)) for name, op in sorted(OPS.items())}
    lines = (f'"{name}":{json.dumps(all, separators=(",", ":"))}' for name, all in entries.items())
    Path(__file__).with_name("ops.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
