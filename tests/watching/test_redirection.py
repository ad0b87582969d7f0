"""A step is checked though a trainer replaces `forward`, or the default dtype, for it alone."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD

from watching.broken_lines import descend
from watching.loop_parts import batches, mlp
from watching.test_loops import watched

pytestmark = [
    pytest.mark.usefixtures("one_rank"),
    pytest.mark.parametrize("find_unused", [False, True]),
]


class Task(nn.Module):
    def __init__(self, penalty):
        super().__init__()
        self.net, self.penalty, self.logged = mlp(), penalty, []

    def forward(self, x):
        return self.net(x)

    def step(self, x, y, number):
        output = self(x)
        loss = mse_loss(output, y) + self.penalty(output, number)
        self.logged.append(number)
        return {"output": output, "loss": loss}


def train(penalty, find_unused):
    torch.manual_seed(0)
    task = Task(penalty)
    wrapper = DistributedDataParallel(task, find_unused_parameters=find_unused)
    opt, real = SGD(task.parameters()), task.forward

    def once(*args):
        task.forward = real
        return task.step(*args)

    for number, (x, y) in enumerate(batches(8)):
        task.forward = once
        descend(opt, wrapper(x, y, number)["loss"])
    return task


def size(output, _):
    return output.abs().mean()


def test_a_healthy_step_is_checked_in_full_and_runs_once(find_unused, tmp_path):
    tasks = [train(size, find_unused)]
    run = watched(lambda: tasks.append(train(size, find_unused)), tmp_path)
    assert repr(run).startswith("✓ no fault found   (")
    assert tasks[1].logged == list(range(8))
    assert all(map(torch.equal, *(task.parameters() for task in tasks)))


def as_a_number(output, _):
    return output.abs().mean().item()


def root_of_zero(output, number):
    return (output * (number != 5)).square().sum().sqrt()


@pytest.mark.parametrize(
    ("fault", "kind"), [(as_a_number, "detached"), (root_of_zero, "nonfinite")]
)
def test_a_fault_in_the_step_is_told_at_its_line(fault, kind, find_unused, tmp_path):
    (finding,) = watched(lambda: train(fault, find_unused), tmp_path).findings
    assert (finding.kind, finding.lineno) == (kind, fault.__code__.co_firstlineno + 1)


def test_a_default_dtype_that_holds_for_the_step_alone_is_replayed(find_unused, tmp_path):
    class Mixing(nn.Linear):
        def forward(self, x):
            return super().forward(x.double()) @ torch.ones(1, 1)

    def loop():
        model = Mixing(8, 1).double()
        wrapper = DistributedDataParallel(model, find_unused_parameters=find_unused)
        opt = SGD(model.parameters())
        for x, _ in batches():
            torch.set_default_dtype(torch.float64)
            try:
                loss = wrapper(x).square().mean()
            finally:
                torch.set_default_dtype(torch.float32)
            descend(opt, loss)

    assert repr(watched(loop, tmp_path)).startswith("✓ no fault found   (")
    assert torch.get_default_dtype() == torch.float32


def test_a_forward_that_is_replaced_for_good_is_replayed_whole(find_unused, tmp_path):
    class Logarithmic(nn.Linear):
        def forward(self, x):
            return super().forward(x) * x.log()

    def loop():
        model = Logarithmic(1, 1)
        model.forward = lambda x: Logarithmic.forward(model, x)
        wrapper = DistributedDataParallel(model, find_unused_parameters=find_unused)
        opt = SGD(model.parameters())
        for number in range(8):
            descend(opt, wrapper(torch.full((4, 1), 2.0 * (number != 5))).square().mean())

    (finding,) = watched(loop, tmp_path).findings
    assert (finding.kind, finding.step) == ("nonfinite", 5)
    assert finding.message.startswith("log received 0")
