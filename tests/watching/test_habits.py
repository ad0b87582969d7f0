"""No ordinary habit of a training script hides a fault, or passes for one."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils import clip_grad_norm_

from watching.loop_parts import X, batches, fit, mlp
from watching.test_loops import watched

pytestmark = pytest.mark.filterwarnings("ignore")
HABITS = ("clips", "accumulates", "freezes the first layer", "autocasts", "schedules")
KIND_OF = {
    None: None,
    "never clears": "reused",
    "never steps": "unapplied",
    "keeps its losses": "growing",
    "adds a term as a number": "detached",
    "leaves out the head": "omitted",
    "stays in evaluation mode": "mode",
    "differentiates its validation loss": "leaked",
    "takes a root of zero": "nonfinite",
}


def validate(model, fault):
    model.eval()
    with torch.set_grad_enabled(fault == "differentiates its validation loss"):
        for x, y in batches(3):
            if (loss := mse_loss(model(x), y)).requires_grad:
                loss.backward()
    if fault != "stays in evaluation mode":
        model.train()


def train(fault, habit):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), mlp(8, 8), nn.Linear(8, 1))
    model[0].requires_grad_(habit != "freezes the first layer")
    opt = torch.optim.Adam((model[:-1] if fault == "leaves out the head" else model).parameters())
    schedule = torch.optim.lr_scheduler.StepLR(opt, 2) if habit == "schedules" else None
    share, losses = 2 if habit == "accumulates" else 1, []
    for epoch in range(4):
        for number, (x, y) in enumerate(batches(6), 1):
            with torch.autocast("cpu", enabled=habit == "autocasts"):
                out = model(x)
                loss = mse_loss(out, y)
            if fault == "adds a term as a number":
                loss = loss + 0.1 * out.abs().mean().item()
            if fault == "takes a root of zero":
                loss = loss + (out - (out if epoch == 2 else y)).square().sum().sqrt()
            (loss / share).backward()
            losses.append(loss if fault == "keeps its losses" else loss.item())
            if number % share:
                continue
            if habit == "clips":
                clip_grad_norm_(model.parameters(), 0.5)
            if fault != "never steps":
                opt.step()
            if fault != "never clears":
                opt.zero_grad()
        if schedule:
            schedule.step()
        validate(model, fault)


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("fault", KIND_OF)
def test_the_fault_is_told_once(fault, habit, tmp_path):
    run = watched(train, tmp_path, fault, habit)
    assert [finding.kind for finding in run.findings] == [KIND_OF[fault]] * bool(fault), run


@pytest.mark.parametrize("scheduled", [False, True])
def test_gradients_that_are_only_logged_are_a_note_unless_a_step_was_meant(scheduled, tmp_path):
    def log_norms():
        model = mlp()
        opt = torch.optim.SGD(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(opt, 100)
        for x, y in batches():
            opt.zero_grad()
            mse_loss(model(x), y).backward()
            assert model[0].weight.grad.norm() > 0
            scheduled and schedule.step()

    run = watched(log_norms, tmp_path)
    assert [finding.kind for finding in run.findings] == ["unapplied"] * scheduled
    assert scheduled or "never stepped" in run.notes[0]


def test_a_tick_leaves_out_steps_that_are_taken_inside_backward(tmp_path):
    def step_in_hooks():
        model = mlp()
        opts = {p: torch.optim.SGD([p], lr=0.1) for p in model.parameters()}
        for p in opts:
            p.register_post_accumulate_grad_hook(lambda p: opts[p].step() or opts[p].zero_grad())
        for x, y in batches():
            mse_loss(model(x), y).backward()

    text = " ".join(repr(watched(step_in_hooks, tmp_path)).split())
    assert text.startswith("✓ no fault found in what was checked (8 steps, 8 backward passes)")
    assert "the steps that are taken inside the backward pass" in text
    assert "backward() has already changed the weights" in text


def test_a_tick_leaves_out_gradients_that_no_backward_made(tmp_path):
    def fill_by_hand():
        model = nn.Linear(8, 1, bias=False)
        opt = torch.optim.SGD(model.parameters())
        for _ in range(8):
            (model.weight.grad,) = torch.autograd.grad(model(X).square().mean(), model.weight)
            opt.step()

    run = watched(fill_by_hand, tmp_path)
    assert repr(run).startswith("✓ no fault found in what was checked")
    assert "without backward()" in run.notes[0]


def test_a_module_that_runs_the_whole_loop_does_not_hide_its_passes(tmp_path):
    class Trainer(nn.Module):
        def forward(self):
            train("adds a term as a number", None)

    assert [finding.kind for finding in watched(Trainer(), tmp_path).findings] == ["detached"]


def test_no_method_of_a_container_subclass_is_called(tmp_path):
    class Irreps(tuple):
        def __len__(self):
            raise NotImplementedError

    class Settings(dict):
        def __getattr__(self, name):
            return print

    def fit_with_them():
        model = mlp()
        model.irreps, model.settings = Irreps([1, 2]), Settings(a=1)
        fit(model, torch.optim.SGD(model.parameters()), 24)

    run = watched(fit_with_them, tmp_path)
    assert repr(run) == "✓ no fault found   (24 steps, 24 backward passes)"


def in_slices(model):
    return model, lambda x: model[1:](model[:1](x))


def quantised(model):
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig()
    return (torch.ao.quantization.prepare_qat(model),) * 2


@pytest.mark.parametrize("prepare", [in_slices, quantised])
def test_a_model_that_changes_shape_is_replayed_and_left_as_it_was(prepare, tmp_path):
    states = []

    def loop():
        torch.manual_seed(0)
        model, forward = prepare(mlp())
        opt = torch.optim.SGD(model.parameters())
        for x, y in batches():
            opt.zero_grad()
            (mse_loss(output := forward(x), y) + output.abs().mean().item()).backward()
            opt.step()
        states.append(model.state_dict().values())

    loop()
    (finding,) = watched(loop, tmp_path).findings
    assert (finding.kind, ".item()" in finding.message) == ("detached", True)
    assert all(map(torch.equal, *states))
