"""The same code is a finding in one run and at most a note in another, by the harm that it does."""

import pytest
import torch
from torch.nn.functional import mse_loss

from gradclinic.watching import load_step
from watching.broken_lines import descend
from watching.broken_loops import start
from watching.loop_parts import X, Y, batches, fit
from watching.test_loops import watched


class Meter:
    def __init__(self, size):
        self.size, self.values = size, []

    def add(self, value):
        self.values.append(value)
        self.trim()

    def trim(self):
        while len(self.values) > self.size:
            del self.values[0]


def losses():
    model, opt = start()
    for x, y in batches(60):
        descend(opt, loss := mse_loss(model(x), y))
        yield loss


def popped(size):
    window = []
    for loss in losses():
        window.append(loss)
        if len(window) > size:
            window.pop(0)


def sliced(size):
    latest = []
    for loss in losses():
        latest = [*latest, loss][-size:]


def metered(size):
    meter = Meter(size)
    for loss in losses():
        meter.add(loss)


def kinds(run):
    return [finding.kind for finding in run.findings]


@pytest.mark.parametrize("loop", [popped, sliced, metered])
@pytest.mark.parametrize(("size", "expected"), [(40, []), (100, []), (100_000, ["growing"])])
def test_a_window_of_losses_is_a_leak_only_if_it_is_long(loop, size, expected, tmp_path):
    assert kinds(watched(loop, tmp_path, size, replay=False)) == expected


def trimmed_afterwards():
    kept = []
    for loss in losses():
        kept.append(loss)
    kept = kept[-10:]


def window_of_a_chained_average():
    model, opt = start()
    averages = [model[0].weight.detach()]
    for x, y in batches(60):
        descend(opt, mse_loss(model(x), y))
        averages.append(0.9 * averages[-1] + 0.1 * model[0].weight)
        averages = averages[-5:]


@pytest.mark.parametrize("loop", [trimmed_afterwards, window_of_a_chained_average])
def test_a_trim_that_frees_no_graph_is_no_excuse(loop, tmp_path):
    assert kinds(watched(loop, tmp_path, replay=False)) == ["growing"]


@pytest.mark.parametrize(
    ("bad", "expected"),
    [
        (lambda number: number >= 90, ["nonfinite"]),
        (lambda number: number % 4 != 3, ["nonfinite"]),
        (lambda number: 80 <= number < 90, []),
        (lambda number: number % 3 == 1, []),
    ],
    ids=["the last", "most", "a stretch", "some"],
)
def test_to_skip_bad_losses_is_no_cure_if_training_stops(bad, expected, tmp_path):
    def loop():
        model, opt = start()
        for number in range(100):
            loss = mse_loss(model(X), Y * (torch.nan if bad(number) else 1))
            loss.backward()
            if loss.isfinite():
                opt.step()
            opt.zero_grad()

    assert kinds(watched(loop, tmp_path)) == expected


@pytest.mark.parametrize("habit", ["accumulates", "has another model", "has skipped a batch"])
def test_a_nan_that_an_update_by_hand_applies_later_is_told_at_its_operation(habit, tmp_path):
    def loop():
        weight, other = (torch.ones(8, 1, requires_grad=True) for _ in range(2))
        for number, (x, y) in enumerate(batches(16)):
            y = y * (torch.nan if habit == "has skipped a batch" and number == 2 else 1)
            loss = ((x @ weight - y) * (number != 5)).square().mean().sqrt()
            loss.backward()
            if habit == "has another model":
                mse_loss(x @ other, y).backward()
            if habit != "accumulates" or number % 4 == 3:
                with torch.no_grad():
                    if loss.isfinite() or habit == "accumulates":
                        weight -= 0.01 * weight.grad
                weight.grad = other.grad = None

    (finding,) = watched(loop, tmp_path).findings
    assert finding.message.startswith("sqrt received 0")


class SquaredError(torch.autograd.Function):
    @staticmethod
    def forward(ctx, given, wanted):
        ctx.save_for_backward(given - wanted)
        return (given - wanted).square()

    @staticmethod
    def backward(ctx, upstream):
        return 2 * ctx.saved_tensors[0], None


@pytest.mark.parametrize(
    ("reduce", "scaled", "harm"),
    [(torch.sum, False, False), (torch.mean, False, True), (torch.sum, True, True)],
)
def test_a_backward_that_ignores_its_gradient_is_right_for_ones(reduce, scaled, harm, tmp_path):
    def loop():
        (model, opt), scaler = start(lr=1e-3), torch.amp.GradScaler("cpu", enabled=scaled)
        for x, y in batches(4):
            opt.zero_grad()
            scaler.scale(reduce(SquaredError.apply(model(x), y))).backward()
            scaler.step(opt)
            scaler.update()

    run = watched(loop, tmp_path)
    assert kinds(run) == ["wrong_backward"] * harm
    assert any("ignores the gradient" in note for note in run.notes) != harm


def test_a_summed_loss_may_grow_with_its_batches(tmp_path):
    def loop():
        model, opt = start(lr=1e-4)
        for size in [2] * 4 + [128] * 6:
            opt.zero_grad()
            for _ in range(2):
                mse_loss(model(X[:size]), Y[:size], reduction="sum").backward()
            opt.step()

    assert kinds(watched(loop, tmp_path)) == []


@pytest.mark.parametrize("steps", [30, 210])
def test_a_tiny_rate_that_never_rises_is_told_from_its_start(steps, tmp_path):
    (finding,) = watched(lambda: fit(*start(lr=1e-10), steps), tmp_path, replay=False).findings
    assert (finding.kind, finding.step < 10) == ("stalled", True)


def test_a_guard_that_misses_the_gradient_leaves_the_weights_from_before(tmp_path):
    def loop():
        weight = torch.ones(8, 1, requires_grad=True)
        for number, (x, y) in enumerate(batches()):
            loss = ((x @ weight - y) * (number != 4)).square().sum().sqrt()
            loss.backward()
            with torch.no_grad():
                if loss.isfinite():
                    weight -= 0.01 * weight.grad
            weight.grad = None

    (finding,) = watched(loop, tmp_path).findings
    assert (finding.kind, finding.step, "sqrt" in finding.message) == ("nonfinite", 4, True)
    assert load_step(finding.saved).loose_weights[0].isfinite().all()


def test_a_tick_says_that_no_update_was_seen(tmp_path):
    def loop():
        model, opt = start()
        for x, y in batches():
            opt.zero_grad()
            mse_loss(model(x), y).backward()
            model[0].weight.grad.norm().item()

    assert repr(watched(loop, tmp_path)).startswith("✓ no fault found in what was checked")
