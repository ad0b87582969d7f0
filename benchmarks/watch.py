"""What `gradclinic.watch()` adds to a training step, beside anomaly mode.

    python benchmarks/watch.py [--steps 200] [--rounds 3] [--device cuda]

Three processes take turns at the same steps: plain, watched, and under anomaly mode. So a busy
machine slows all alike. The target is 5% on steps of 50 ms or more, so each model gets the smallest
batch that takes so long on this machine. Exits with 1 above 5%, or if memory grows with the steps.
"""

import argparse
import bisect
import copy
import gc
import multiprocessing
import os
import sys
import time
import tracemalloc
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from statistics import mean, median

import torch
import torch.nn.functional as F
from torch import nn

import gradclinic

MAX_SHARE = 0.05
LONG_STEP = 0.05
MAX_BYTES_A_STEP = 20
# The one-step kinds are checked during these steps, and their cost is given apart.
EARLY = 12
WAYS = ("plain", "watched", "anomaly")

Build = Callable[[int], tuple[nn.Module, torch.Tensor]]


def transformer(rows: int) -> tuple[nn.Module, torch.Tensor]:
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return nn.TransformerEncoder(layer, 4), torch.randn(rows, 48, 128)


def convolutions(rows: int) -> tuple[nn.Module, torch.Tensor]:
    block = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
    return nn.Sequential(*(copy.deepcopy(block) for _ in range(12))), torch.randn(rows, 32, 16, 16)


def wide_layers(rows: int) -> tuple[nn.Module, torch.Tensor]:
    """Many weights for little work, so that reading the gradients weighs most."""
    block = nn.Sequential(nn.Linear(1024, 1024), nn.Tanh())
    return nn.Sequential(*(copy.deepcopy(block) for _ in range(5))), torch.randn(rows, 1024)


def trainer(model: nn.Module, batch: torch.Tensor) -> Callable[[], float]:
    """A function that takes one step and gives its time: CPU time, unless it is on a GPU."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    clock = time.perf_counter if batch.is_cuda else time.process_time

    def step() -> float:
        start = clock()
        optimizer.zero_grad()
        F.mse_loss(model(batch), batch.flip(0)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if batch.is_cuda:
            torch.cuda.synchronize()
        return clock() - start

    return step


def rows_for_a_long_step(build: Build, device: str) -> int:
    def is_long(rows: int) -> bool:
        step = trainer(*(item.to(device) for item in build(rows)))
        return median(step() for _ in range(15)) >= LONG_STEP

    torch.set_num_threads(1)
    enough = 1
    while not is_long(enough):
        enough *= 2
    return bisect.bisect_left(range(enough), True, lo=enough // 2 + 1, key=is_long)


def serve(pipe: Connection, build: Build, rows: int, way: str, device: str) -> None:
    """Take a step whenever asked, and answer with its time."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with ExitStack() as around:
        run = around.enter_context(gradclinic.watch()) if way == "watched" else None
        if way == "anomaly":
            around.enter_context(warnings.catch_warnings(action="ignore"))
            around.enter_context(torch.autograd.detect_anomaly())
        step = trainer(*(item.to(device) for item in build(rows)))
        while pipe.recv():
            pipe.send(step())
    assert not run or not (run.findings or run.notes), run


def timed(build: Build, rows: int, steps: int, device: str) -> dict[str, list[float]]:
    """Each way runs in a process of its own, so that none pays for another's patches."""
    context, pipes, workers = multiprocessing.get_context("spawn"), {}, []
    for way in WAYS:
        pipes[way], theirs = context.Pipe()
        workers.append(context.Process(target=serve, args=(theirs, build, rows, way, device)))
        workers[-1].start()
        theirs.close()
    times: dict[str, list[float]] = {way: [] for way in WAYS}
    for number in range(EARLY + steps):
        for way in WAYS[:2][:: (-1) ** number] + WAYS[2:] * (number % 10 == 0):
            pipes[way].send(True)
            times[way].append(pipes[way].recv())
    for pipe, worker in zip(pipes.values(), workers, strict=True):
        pipe.send(False)
        worker.join()
        assert worker.exitcode == 0
    return times


def compare(build: Build, steps: int, rounds: int, device: str) -> bool:
    # In a new process, which has the allocator's settings.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        rows = pool.apply(rows_for_a_long_step, (build, device))
    runs = [timed(build, rows, steps, device) for _ in range(rounds)]
    seconds = mean(mean(run["plain"][EARLY:]) for run in runs)
    shares = [sum(run["watched"][EARLY:]) / sum(run["plain"][EARLY:]) - 1 for run in runs]
    once = mean(sum(run["watched"][:EARLY]) - sum(run["plain"][:EARLY]) for run in runs) / seconds
    anomaly = median(time for run in runs for time in run["anomaly"]) / seconds - 1
    print(
        f"| {build.__name__.replace('_', ' ')} | {seconds * 1000:.0f} ms | {mean(shares):+.1%} "
        f"| {min(shares):+.1%} to {max(shares):+.1%} | {once:.0f} steps | {anomaly:+.0%} |"
    )
    # The machine may have sped up since the batch was chosen.
    return mean(shares) * seconds <= MAX_SHARE * max(seconds, LONG_STEP)


def growth(steps: int = 2000) -> float:
    """Bytes of Python's memory for each step, once the picture's history is full."""
    with gradclinic.watch():
        step = trainer(nn.Linear(4, 4), torch.randn(4, 4))
        tracemalloc.start()
        used = []
        for _ in range(2):
            for _ in range(steps):
                step()
            gc.collect()
            used.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    return (used[1] - used[0]) / steps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    # Or the early replay would leave glibc's allocator quicker in the watched process alone.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(2**25), MALLOC_TRIM_THRESHOLD_=str(2**31))
    print("| model | step | watched | by round | once, at the start | anomaly mode |")
    print("|---" * 6 + "|")
    models = (transformer, convolutions, wide_layers)
    fast = [compare(build, options.steps, options.rounds, options.device) for build in models]
    grown = growth()
    print(f"\nmemory: {grown:+.1f} bytes a step")
    return 0 if all(fast) and grown <= MAX_BYTES_A_STEP else 1


if __name__ == "__main__":
    sys.exit(main())
