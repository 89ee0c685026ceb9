"""Command line and timing loop that every peer shares.

A run prints one line of JSON.
"""

import argparse
import json
import resource
import statistics
import time
from collections.abc import Callable

DEFAULT_BATCH = {"mlp": 128, "cnn": 128, "resnet18": 32, "gpt": 8, "eager": 16, "psum": 8}
DEFAULT_BATCH |= {"op": 128, "piece": 32, "decode": 5}
DEFAULT_WIDTH = {"mlp": 512, "cnn": 32, "resnet18": 64, "gpt": 256}
GPT_LAYERS, GPT_HEAD_SIZE, GPT_VOCABULARY = 4, 64, 4096
EAGER_CHAIN, DECODED = 1000, 64


def parser() -> argparse.ArgumentParser:
    """Return the options that select and size a workload."""
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("workload", choices=DEFAULT_BATCH)
    options.add_argument("--batch", type=int, help="global batch; elements for eager and psum")
    options.add_argument("--width", type=int)
    options.add_argument("--seq", type=int, default=256)
    options.add_argument("--devices", type=int, default=1)
    options.add_argument("--processes", type=int, default=1)
    options.add_argument("--seconds", type=float, default=3.0, help="0: stop after the first step")
    return options


def parse(options: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the command line, filling in the workload's default sizes."""
    args = options.parse_args()
    args.batch = args.batch or DEFAULT_BATCH[args.workload]
    args.width = args.width or DEFAULT_WIDTH.get(args.workload)
    return args


def report(peer: str, step: Callable[[], object], seconds: float, processes: int = 1) -> None:
    """Time `step`, which must return only when its results are ready."""

    def timed_ms() -> float:
        start = time.perf_counter()
        step()
        return (time.perf_counter() - start) * 1e3

    first = timed_ms()
    samples: list[float] = []
    start = time.perf_counter()

    def spent() -> float:
        # The processes of a job must all take as many steps.
        return len(samples) / 100 if processes > 1 else time.perf_counter() - start

    while seconds and (len(samples) < 5 or spent() < seconds):
        samples.append(timed_ms())
    row = {
        "peer": peer,
        "first_ms": round(first, 4),
        "median_ms": round(statistics.median(samples or [first]), 4),
        "peak_rss_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    print(json.dumps(row))
