"""Whatever a forward pass does to Python's own state, the replay does not do it again."""

import argparse
import functools
import io
import itertools
import queue
import random
import types
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from gradclinic.watching import watch
from watching.loop_parts import X, fit, mlp

# Each makes a function that the forward pass calls, and whose numbers depend on the calls before.
PUT_BACK, REFUSED = {}, {}
TOTAL = 0


def case(table):
    return lambda make: table.setdefault(make.__name__, make)


@case(PUT_BACK)
def class_attribute():
    class Tally:
        calls = 0

    def draw():
        Tally.calls += 1
        return Tally.calls

    return draw


@case(PUT_BACK)
def global_of_a_helpers_method():
    global TOTAL
    TOTAL = 0

    class Helper:
        def tick(self):
            global TOTAL
            TOTAL += 1
            return TOTAL

    helper = Helper()
    return lambda: helper.tick()


@case(PUT_BACK)
def function_attribute():
    def draw():
        draw.calls += 1
        return draw.calls

    draw.calls = 0
    return draw


@case(PUT_BACK)
def attribute_of_a_python_module():
    settings = types.ModuleType("settings")
    settings.__file__, settings.step = __file__, 0

    def draw():
        settings.step += 1
        return settings.step

    return draw


@case(PUT_BACK)
def parsed_arguments():
    args = argparse.Namespace(step=0, log=io.StringIO())

    def draw():
        args.step += 1
        return args.step

    return draw


@case(PUT_BACK)
def iterator_with_slots():
    class Counter:
        __slots__ = ("place",)

        def __next__(self):
            self.place += 1
            return self.place

    counter = Counter()
    counter.place = 0
    return lambda: next(counter)


@case(PUT_BACK)
def generators_of_its_own():
    numpy, python = np.random.default_rng(0), random.Random(0)
    return lambda: numpy.random() + python.random() + random.random() + np.random.rand()


@case(PUT_BACK)
def cache_of_random_numbers():
    steps = []

    @functools.cache
    def noise(step):
        return random.random()

    def draw():
        steps.append(None)
        return noise(len(steps))

    return draw


@case(REFUSED)
def counter():
    count = itertools.count()
    return lambda: next(count)


@case(REFUSED)
def bound_method_of_a_generator():
    return (n * n for n in range(99)).__next__


@case(REFUSED)
def data_iterator():
    parts = {"unlabelled": iter(DataLoader(X, shuffle=True))}
    return lambda: next(parts["unlabelled"]).sum().item()


@case(PUT_BACK)
def tensor_in_a_dictionary():
    totals = {"calls": torch.zeros(())}
    return lambda: float(totals["calls"].add_(1))


@case(REFUSED)
def work_queue():
    waiting = queue.Queue()
    return lambda: waiting.put(None) or waiting.qsize()


@case(REFUSED)
def open_file():
    log = io.StringIO()
    return lambda: log.write("forward") + log.tell()


@case(REFUSED)
def large_array():
    bank = np.zeros(2**20 + 1, np.int8)

    def draw():
        bank[0] += 1
        return int(bank[0])

    return draw


class Drawing(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.not_used_in_forward = draw, iter(())

    def forward(self, x):
        return x + 1e-6 * self.draw()


def trained(make):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    draw = make()
    model = nn.Sequential(mlp(), Drawing(draw))
    fit(model, torch.optim.SGD(model.parameters()), 4)
    return [p.tolist() for p in model.parameters()], draw(), random.random()


@pytest.mark.parametrize("name", [*PUT_BACK, *REFUSED])
def test_the_run_is_the_same(name):
    make = (PUT_BACK | REFUSED)[name]
    expected = trained(make)
    with watch() as run:
        assert trained(make) == expected
    assert run.findings == []
    assert [note[:11] for note in run.notes] == ["not checked"] * (name in REFUSED)
    assert "gradclinic" not in repr(run.notes)


@pytest.mark.parametrize("way", ["method", "module", "array", "open"])
def test_a_hook_that_writes_is_not_run_again(way, tmp_path):
    class Logger:
        def log(self, output):
            (tmp_path / str(len(list(tmp_path.iterdir())))).touch()

    logger, names = Logger(), [str(tmp_path / str(number)) for number in range(99)]
    hooks = {
        "method": lambda module, args, output: logger.log(output),
        "module": lambda module, args, output: module.log(output),
        "array": lambda module, args, out: out.detach().numpy().tofile(names.pop()),
        "open": lambda module, args, output: open(names.pop(), "w").close(),
    }
    with watch() as run:
        model = mlp()
        model[1].log = logger.log
        model[1].register_forward_hook(hooks[way])
        fit(model, torch.optim.SGD(model.parameters()), 1)
    assert len(list(tmp_path.iterdir())) == 1
    assert (run.findings, run.notes) == ([], [])


def test_a_batch_that_computes_its_items_is_not_read():
    class Augmenting(Mapping):
        reads = 0

        def __getitem__(self, key):
            self.reads += 1
            return torch.randn(4, 8)

        def __iter__(self):
            return iter(["x"])

        def __len__(self):
            return 1

    class Net(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(batch["x"])

    batch = Augmenting()
    with watch():
        model = Net(8, 1)
        for _ in range(3):
            model(batch).sum().backward()
    assert batch.reads == 3
