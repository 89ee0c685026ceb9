"""Write optimizers.json: Optax's parameters after 20 steps, and its schedules.

Needs the packages in benches/peers/jax.txt.
"""

import json
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

jax.config.update("jax_enable_x64", True)

STEPS = 20
# One is large enough for Adafactor to factor it.
SHAPES = {"bias": (4,), "large": (128, 130), "tall": (8, 4), "wide": (4, 8)}
MATRICES = {name: len(shape) > 1 for name, shape in SHAPES.items()}


def wave(shape: tuple[int, ...], phase: int) -> Array:
    """Return values of full rank, which the tests also use."""
    at = jnp.arange(math.prod(shape))
    return jnp.sin(1.7 * (at * at % 1009) + 0.9 * phase + 0.3).reshape(shape)


def sample(params: dict[str, Array]) -> list[float]:
    """Return up to 8 values of each tensor."""
    values = [x for name in SHAPES for x in params[name].ravel()[:: params[name].size // 8 + 1]]
    return [float(f"{x:.12g}") for x in values]


def run(optimizer: Any, average: Any = None, has_nans: bool = False) -> list[float]:
    params = {name: wave(shape, 0) for name, shape in SHAPES.items()}
    state, averaged = optimizer.init(params), average and average.init(params)
    for step in range(STEPS):
        grads = {name: x**3 + wave(x.shape, step + 1) for name, x in params.items()}
        if has_nans and step % 6 == 2:
            grads["wide"] = grads["wide"].at[3, 7].set(jnp.nan)
        updates, state = optimizer.update(grads, state, params)
        result = params = optax.apply_updates(params, updates)
        if average:
            result, averaged = average.update(params, averaged)
    return sample(result)


SCHEDULES = {
    "warmup": optax.linear_schedule(0.0, 1.0, 5),
    "linear": optax.linear_schedule(1.0, 0.2, 12),
    "cosine": optax.cosine_decay_schedule(1.0, 15, 0.1),
    "warmup cosine": optax.warmup_cosine_decay_schedule(0.0, 1.0, 4, 16, 0.1),
    "step": optax.exponential_decay(1.0, 6, 0.5, staircase=True),
    "milestones": optax.piecewise_constant_schedule(1.0, {3: 0.1, 11: 0.1}),
}


def scheduled(step: Array) -> Array:
    return 0.05 * SCHEDULES["warmup cosine"](step)


chain, decay = optax.chain, optax.add_decayed_weights
others = {name: not is_matrix for name, is_matrix in MATRICES.items()}
RULES = {
    "sgd": optax.sgd(0.05),
    "sgd momentum decay": chain(decay(0.1), optax.sgd(0.05, 0.9)),
    "nesterov": optax.sgd(0.05, 0.9, nesterov=True),
    "adam": optax.adam(0.05),
    "adam decay": chain(decay(0.1), optax.adam(0.05, 0.8, 0.95, 1e-3)),
    "adamw": optax.adamw(0.05),
    "adamw by path": optax.adamw(0.05, weight_decay=0.3, mask=MATRICES),
    "two decays": chain(
        optax.scale_by_adam(), decay(0.3, MATRICES), decay(0.1, others), optax.scale(-0.05)
    ),
    "rmsprop": optax.rmsprop(0.01),
    "rmsprop momentum": optax.rmsprop(0.01, 0.95, momentum=0.5),
    "adagrad": optax.adagrad(0.1),
    "adafactor": optax.adafactor(0.05),
    "lion": optax.lion(0.01),
    "lamb": optax.lamb(0.05, weight_decay=0.1),
    "muon": optax.contrib.muon(0.05, weight_decay=0.1, adam_weight_decay=0.1),
    "clip norm": chain(optax.clip_by_global_norm(95.0), optax.sgd(0.05)),
    "clip value": chain(optax.clip(0.5), optax.sgd(0.05)),
    "rates by path": optax.partition(
        {True: optax.adam(0.05), False: optax.adam(0.01)},
        MATRICES,
    ),
    "schedule": optax.adam(scheduled),
    "accumulate": optax.MultiSteps(chain(optax.clip(0.5), optax.adam(scheduled)), 3),
}

rules = {name: run(rule) for name, rule in RULES.items()}
rules["skip"] = run(optax.apply_if_finite(RULES["accumulate"], STEPS), has_nans=True)
rules["average"] = run(RULES["adam"], optax.ema(0.8))
schedules = {name: [float(f(step)) for step in range(STEPS)] for name, f in SCHEDULES.items()}
content = {"rules": rules, "schedules": schedules}
Path(__file__).with_name("optimizers.json").write_text(json.dumps(content) + "\n")
