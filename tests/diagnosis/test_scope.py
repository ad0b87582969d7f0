"""A report claims no more than was examined, blames nobody wrongly, and is accepted in parts."""

import functools
import importlib
import sys

import pytest
import torch
from torch import nn

from diagnosis import bugs, healthy
from diagnosis.bugs import function, given, leaf, optimiser, wrong_backward
from gradclinic import diagnose
from gradclinic.diagnosis import engine
from gradclinic.diagnosis.checks.checklist import ListedCheck
from gradclinic.diagnosis.tracing import source_lines
from gradclinic.diagnosis.tracing.tracer import Tracer

PACKAGE = """
import torch
class Root(torch.nn.Module):
    def forward(self, x, y):
        first = x.sqrt()
        return first + y.log()
"""


def under_headline(report):
    lines = str(report).partition("\n\n")[0].partition("\n  note")[0].splitlines()
    return " ".join(line.strip() for line in lines[1:])


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (healthy.whole_training_step, ["the update", "gradclinic watch"]),
        (healthy.both_steps_of_a_gan, ["each other backward()"]),
        (healthy.layer_run_on_another_thread, ["other threads"]),
        (healthy.traced_module, ["TorchScript"]),
        (healthy.bfloat16_model, ["half precision"]),
    ],
)
def test_what_was_not_examined_stands_under_the_headline(case, words):
    fn, args = bugs.build(case)
    text = under_headline(diagnose(fn, *args))
    assert [word for word in words if word not in text] == []


@pytest.mark.quick
def test_a_difference_is_narrowed_to_its_entry():
    x = given([[0.5, -1.0], [0.0, 2.0]])
    by_hand = function(torch.expm1, lambda grad, x: grad * x.exp() * (x != 0))
    for fn in (by_hand, lambda x: torch.where(x == 0, 0, x.expm1())):
        message = diagnose(fn, x).findings[0].message
        assert "a slope of 0 at " in message
        assert message.endswith("[1, 0] = 0, where finite differences give 1")


def test_a_hook_that_only_prints_is_not_blamed_for_another_fault(capsys):
    fn, (frames,) = bugs.build(wrong_backward.ctc_on_raw_scores, False)
    frames.requires_grad_().register_hook(lambda grad: print("seen") or grad)
    (finding,) = diagnose(fn, frames).findings
    assert "ctc_loss" in finding.message
    assert capsys.readouterr().out == "seen\n"


def backend_with(edit):
    """A compiler that passes each result through `edit`."""
    return lambda graph, _: lambda *args: [edit(out) for out in graph(*args)]


@pytest.mark.parametrize(
    ("edit", "kind", "words"),
    [
        (lambda y: y, None, ""),
        (lambda y: 2 * y - y.detach(), "wrong_backward", "the gradient of w is different"),
        (lambda y: 2 * y, "wrong_backward", "the result is off"),
        (lambda y: y + (y - y).sqrt(), "nonfinite", "inf or NaN"),
    ],
)
@pytest.mark.parametrize("whole_step", [False, True])
def test_compiled_code_is_compared_with_its_eager_self(edit, kind, words, whole_step):
    torch.compiler.reset()
    compiled = torch.compile(lambda w: w.sin(), backend=backend_with(edit))

    def loss(w):
        total = compiled(w).square().sum()
        return total.backward() if whole_step else total

    findings = diagnose(loss, given([0.3, 1.0])).findings
    assert [finding.kind for finding in findings] == [kind] * bool(kind)
    for finding in findings:
        assert words in finding.message
        assert finding.source.startswith("total = compiled(w)")


def test_a_compiler_may_draw_other_random_numbers():
    def redrawing(graph, _):
        return lambda *args: (torch.rand(7), graph(*args))[1]

    torch.compiler.reset()
    compiled = torch.compile(lambda w: (w * torch.rand(20)).square(), backend=redrawing)
    report = diagnose(compiled, leaf(20))
    assert (report.findings, report.notes) == ([], [])


def test_a_compiler_that_fails_is_said_and_not_passed_over():
    torch.compiler.reset()
    compiled = torch.compile(lambda w: w.sin(), backend=lambda *_: 1 / 0)
    assert "not examined: the compiled code" in under_headline(diagnose(compiled, leaf(2)))


@pytest.mark.quick
@pytest.mark.parametrize("where", ["tracer", "check"])
def test_an_error_of_our_own_is_not_the_users_and_is_no_tick(where, monkeypatch):
    def fail(*_):
        raise KeyError("ours")

    if where == "tracer":
        monkeypatch.setattr(Tracer, "_record", fail)
    else:
        monkeypatch.setattr(engine, "CHECKS", [ListedCheck(fail)])
    report = diagnose(torch.sin, leaf(2))
    assert str(report).startswith("? not checked")
    assert "no fault of your code" in under_headline(report)
    with pytest.raises(RuntimeError):
        report.raise_if_faulty()


def test_a_lazy_module_is_examined_and_left_lazy():
    net = nn.Sequential(nn.LazyLinear(3), nn.LazyLinear(2))
    (finding,) = diagnose(lambda x: net[1](net[0](x).detach()), torch.randn(2, 4)).findings
    assert finding.tensors == ("net.0.weight", "net.0.bias")
    assert type(net[0]) is nn.LazyLinear
    assert net(torch.randn(2, 7)).shape == (2, 2)
    assert net[0].weight.shape == (3, 7)


def test_a_nan_is_found_even_under_a_grad_scaler():
    scaler = torch.amp.GradScaler("cpu")
    report = diagnose(lambda x: scaler.scale(x.sqrt().sum()).backward(), given([0.0, 1.0]))
    assert [finding.kind for finding in report.findings] == ["nonfinite"]


def test_an_optimiser_of_another_model_is_one_finding_with_its_own_remedy():
    fn, args = bugs.build(optimiser.model_copied_after_the_optimiser_was_made, False)
    (finding,) = diagnose(fn, *args).findings
    assert finding.tensors == ("model.weight", "model.bias")
    assert finding.remedy.startswith("make the optimiser from")


@pytest.fixture(params=["site-packages", "target"])
def library(request, tmp_path, monkeypatch):
    folder = tmp_path / request.param
    (folder / "roots").mkdir(parents=True)
    (folder / "roots" / "layers.py").write_text(PACKAGE)
    (folder / "roots-1.dist-info").mkdir()
    (folder / "roots-1.dist-info" / "RECORD").write_text("roots/layers.py,,\n")
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("roots.layers").Root()
    del sys.modules["roots.layers"], sys.modules["roots"]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_fault_in_a_package_names_both_places_and_can_be_accepted(library, wrapped):
    def run(accept=()):
        fn = (lambda x, y: library(x, y)) if wrapped else library
        return diagnose(fn, given([0.0, 1.0]), given([1.0, 0.0]), accept=accept)

    first, second = run().findings
    assert (first.library, second.library) == ("roots/layers.py:5", "roots/layers.py:6")
    assert first.filename == __file__
    assert ("library(x, y)" if wrapped else "diagnose(fn") in first.source
    assert "inside   roots/layers.py:5:  first = x.sqrt()" in str(run())
    assert run("roots/layers.py:5").findings == [second]
    assert run("roots").findings == run("roots.layers").findings == []
    assert len(run("torch").findings) == 2


@pytest.mark.quick
def test_one_finding_is_accepted_by_its_line():
    def loss(a, b):
        first = a.sqrt()
        return first + b.sqrt()

    args = given([0.0, 1.0]), given([0.0, 1.0])
    first, second = diagnose(loss, *args).findings
    for entry in (f"test_scope.py:{first.lineno}", f"line {first.lineno}"):
        assert diagnose(loss, *args, accept=entry).findings == [second]
    assert len(diagnose(loss, *args, accept=f"scope.py:{first.lineno}").findings) == 2


def test_a_packages_helper_is_not_taken_for_the_backward(tmp_path):
    helper = {}
    source = "def noted(x):\n    return x\n"
    exec(compile(source, str(tmp_path / "site-packages" / "shell.py"), "exec"), helper)
    assert source_lines.returning_line(lambda: helper["noted"](1)).filename == __file__
    assert source_lines.returning_line(functools.partial(helper["noted"], 1)) is None


@pytest.mark.parametrize("failing", ["check_cuts", "check_dead"])
def test_a_failed_check_leaves_no_later_one_to_accuse_the_user(failing, monkeypatch):
    def fail(case):
        raise NotImplementedError

    checks = [c._replace(run=fail) if c.run.__name__ == failing else c for c in engine.CHECKS]
    monkeypatch.setattr(engine, "CHECKS", checks)
    for case in (
        healthy.spare_weights_are_touched_for_ddp,
        healthy.temperature_of_a_soft_actor_critic,
    ):
        fn, args = bugs.build(case)
        report = diagnose(fn, *args)
        assert report.findings == []
        assert str(report).startswith("? not checked")
