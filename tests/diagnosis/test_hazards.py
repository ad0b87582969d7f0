import copy
import dataclasses
import sys
from collections import UserDict, namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from diagnosis import hazardous
from gradclinic import diagnose
from gradclinic.diagnosis import examine
from gradclinic.diagnosis.hazards import search
from gradclinic.diagnosis.hazards.rerun import NoDeviceAsserts, Rerun

PROGRAMS = [
    program
    for program in vars(hazardous).values()
    if getattr(program, "__module__", "") == hazardous.__name__ and program is not hazardous.leaf
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def fails_in_plain_torch(fn, hazard):
    result = fn(*hazard.args, **hazard.kwargs)
    nodes, leaves = [result.grad_fn], {}
    for node in nodes:
        nodes += [child for child, _ in node.next_functions if child]
        if hasattr(node, "variable"):
            leaves[id(node.variable)] = node.variable
    grads = torch.autograd.grad(result.sum(), list(leaves.values()))
    return not all(tensor.isfinite().all() for tensor in (result, *grads))


def length(x):
    return x.square().sum(1).sqrt().sum()


def points():
    return torch.randn(4, 3, requires_grad=True)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_hazard_is_found_at_its_line_with_a_witness(program):
    fn, args = program(False)
    report = diagnose(fn, *args)
    assert report.findings == []
    (hazard,) = report.hazards
    assert hazard.source.partition("# hazard: ")[2] in hazard.message
    assert "# hazard: " in hazard.source
    assert fails_in_plain_torch(fn, hazard)
    for new, old in zip(hazard.args, args, strict=True):
        assert (new.shape, new.dtype) == (old.shape, old.dtype)
        assert new.requires_grad == old.requires_grad
        assert old.min() < 0 or new.min() >= 0


@pytest.mark.parametrize("program", PROGRAMS)
def test_guarded_code_is_silent(program):
    fn, args = program(True)
    report = diagnose(fn, *args)
    assert report.hazards == []
    assert not [note for note in report.notes if "hazards" in note]


def boxes():
    corner = torch.rand(8, 2)
    return torch.cat([corner, corner + 0.1 + torch.rand(8, 2) / 4], 1)


def padded_ids():
    return torch.randint(1, 9, (3, 6)) * (torch.arange(6) < torch.tensor([[6], [4], [3]]))


def covariance():
    factor = torch.randn(3, 9)
    return factor @ factor.T


def test_a_repeated_row_is_no_sign_of_a_clamp():
    rows = torch.rand(32, 4)
    assert diagnose(torch.log, rows.repeat(2, 1).requires_grad_()).hazards


# What real data cannot bring: each would fail if its argument left its domain.
OUT_OF_REACH = {
    "well above zero": (torch.log, lambda: torch.rand(8, 4) + 1),
    "log-normal": (torch.log, lambda: torch.randn(64, 8).exp()),
    "a few prices": (torch.log, lambda: (torch.linspace(-2, 2, 16)[torch.randperm(16)] + 9).exp()),
    "clamped by the loader": (torch.log, lambda: torch.rand(64).clamp(0.1, 0.9)),
    "unsigned depths": (
        lambda d: 1 / d.float(),
        lambda: torch.randint(5, 9, (4, 3)).to(torch.uint16),
    ),
    "made by softplus": (torch.log, lambda: F.softplus(points() * 3)),
    "a scale of ones": (torch.log, lambda: torch.ones(4, 3)),
    "a setting": (torch.log, lambda: torch.tensor(0.5)),
    "never negative": (lambda x: (x + 1e-6).sqrt(), lambda: torch.rand(8, 4)),
    "narrow noise": (torch.log1p, lambda: torch.randn(20, 8) / 4),
    "never huge": (torch.exp, lambda: torch.randn(8, 4)),
    "sums to 1": (lambda p: p / p.sum(1, keepdim=True), lambda: torch.randn(4, 5).softmax(1)),
    "one-hot": (lambda p: 1 / p.sum(1), lambda: torch.eye(3)[[0, 2, 1, 1]]),
    "unit norm": (lambda x: 1 / x.norm(dim=1), lambda: F.normalize(torch.randn(4, 5))),
    "definite": (torch.logdet, covariance),
    "rising times": (lambda t: 1 / t.diff(), lambda: torch.rand(9).cumsum(0)),
    "lengths": (lambda n: 1 / n, lambda: torch.tensor([5, 2, 7, 3])),
    "corners in order": (lambda b: (b[:, 2:] - b[:, :2] + 1e-6).log(), boxes),
    "a column of its own": (
        lambda x: x[:, 0].log(),
        lambda: torch.randn(16, 3) + torch.tensor([50, 0, 0]),
    ),
    "in front of a camera": (
        lambda p: p[..., :2] / p[..., 2:],
        lambda: torch.randn(2, 6, 3) / 2 + torch.tensor([0, 0, 4]),
    ),
    "a camera": (lambda k: 1 / k[0, 0], lambda: torch.tensor([[9.0, 0, 4], [0, 9, 3], [0, 0, 1]])),
    "a causal mask": (lambda m: 1 / m.sum(1), lambda: torch.ones(5, 5).tril().bool()),
    "self-loops": (lambda a: 1 / a.sum(1), lambda: torch.block_diag(*torch.ones(2, 3, 3))),
    "a window": (lambda m: 1 / m.sum(1), lambda: torch.ones(5, 5).tril(1).triu(-1)),
    "padded tokens": (lambda ids: 1 / (ids != 0).sum(1), padded_ids),
    "labels never ignored": (
        lambda y: F.cross_entropy(torch.randn(6, 3), y),
        lambda: torch.tensor([0, 2, 1, 1, 0, 2]),
    ),
}


@pytest.mark.parametrize("name", OUT_OF_REACH)
def test_an_argument_stays_in_its_domain(name):
    fn, make = OUT_OF_REACH[name]
    weight = nn.Parameter(torch.ones(()))
    report = diagnose(lambda x: weight * fn(x), make())
    assert report.hazards == []
    assert not [note for note in report.notes if "hazards" in note]


def test_an_end_stays_after_its_start():
    start = torch.randn(16, requires_grad=True)
    end = start.detach() + 0.1 + torch.rand(16) / 4
    assert diagnose(lambda a, b: (b - a + 1e-6).log(), start, end).hazards == []


@pytest.mark.parametrize("as_weight", [nn.Parameter, torch.Tensor.requires_grad_])
def test_weights_are_never_changed(as_weight):
    def layer(x, weight):
        return F.linear(x, weight) / weight.norm(dim=1)

    assert diagnose(layer, torch.randn(4, 3), as_weight(torch.randn(2, 3))).hazards == []


def test_a_gradient_that_only_explodes_on_a_blank_is_no_hazard():
    layers = [m for _ in range(20) for m in (nn.Linear(4, 4, bias=False), nn.LayerNorm(4))]
    net = nn.Sequential(*layers)
    assert diagnose(lambda x: net(x).exp(), torch.randn(3, 4)).hazards == []


@pytest.mark.quick
def test_the_witness_differs_as_little_as_it_can():
    (hazard,) = diagnose(length, x := points()).hazards
    assert hazard.trigger == "x[0] set to 0 (an all-zero row)"
    assert torch.equal(hazard.args[0], torch.cat([torch.zeros(1, 3), x[1:]]))
    fn, args = hazardous.sobel_edges(False)
    (hazard,) = diagnose(fn, *args).hazards
    assert 0 < (hazard.args[0] != args[0]).sum() <= 25
    assert torch.equal(hazard.args[1], args[1])


@pytest.mark.quick
def test_the_report_counts_hazards_and_a_test_may_fail_on_them():
    report = diagnose(length, points())
    for text in (str(report), report._repr_html_()):
        assert "1 hazard, no fault on this batch" in text
        assert "an all-zero row" in text
        assert "✓" not in text
    report.raise_if_faulty()
    with pytest.raises(AssertionError, match="sqrt received 0"):
        report.raise_if_faulty(hazards=True)


def test_hazards_stand_beside_findings_but_not_beside_a_nan():
    report = diagnose(lambda x, unused: length(x), points(), points())
    assert str(report).startswith("✗ 1 finding, 1 hazard")
    report = diagnose(length, torch.zeros(2, 3, requires_grad=True))
    assert (len(report.findings), report.hazards) == (1, [])


def test_an_inf_among_the_results_is_a_hazard_unless_it_is_a_mask():
    bias = nn.Parameter(torch.zeros(8))
    (hazard,) = diagnose(lambda x: x.log() + bias, torch.rand(4, 8)).hazards
    assert "log received 0" in hazard.message
    legal = torch.ones(4, 8, dtype=torch.bool)
    assert diagnose(lambda m: bias.masked_fill(~m, -torch.inf), legal).hazards == []


def test_code_that_cannot_be_traced_is_searched_too():
    lengths = torch.vmap(lambda row: row.square().sum().sqrt())
    (hazard,) = diagnose(lambda x: lengths(x).sum(), points()).hazards
    assert "cannot be traced" in hazard.message
    assert fails_in_plain_torch(lengths, hazard)


def test_each_line_has_its_own_hazard():
    def loss(x, mask):
        total = length(x)
        return total / mask.sum()

    report = diagnose(loss, points(), torch.tensor([True, False, True]))
    assert [hazard.trigger[:8] for hazard in report.hazards] == ["x[0] set", "all of m"]


@pytest.mark.parametrize("accept", ["nonfinite", "x"])
def test_an_accepted_hazard_is_a_note(accept):
    report = diagnose(length, points(), accept=accept)
    assert report.hazards == []
    assert report.notes[0].startswith("accepted: with x[0] set to 0")


def test_nothing_is_run_when_switched_off_or_guarded_or_examining(monkeypatch):
    monkeypatch.setattr(Rerun, "subject", lambda *_: pytest.fail("it searched"))
    x = points()
    assert diagnose(length, x, accept="hazards").hazards == []
    assert examine(lambda: length(x), {"x": x}).hazards == []
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def loss(x, labels):
        h = layer(x)
        h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) / 2
        return F.cross_entropy(h.flatten(0, 1), labels.flatten())

    assert diagnose(loss, torch.randn(2, 3, 4), torch.randint(4, (2, 3))).hazards == []


def test_data_in_a_closure_is_said_not_to_be_searched():
    net, x = nn.Linear(3, 3), torch.randn(4, 3)
    assert "no batch to vary" in " ".join(diagnose(lambda: length(net(x))).notes)
    assert "hazards" not in " ".join(diagnose(lambda: net(x).sum()).notes)


def test_a_keyword_named_hazards_still_reaches_the_function():
    (hazard,) = diagnose(lambda *, hazards: length(hazards), hazards=points()).hazards
    assert hazard.args == ()
    assert not hazard.kwargs["hazards"][0].any()


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: {"a": [x], "b": "text"}, lambda batch: batch.pop("a")[0]),
        (lambda x: UserDict(x=x), lambda batch: batch["x"]),
        (namedtuple("Batch", "x"), lambda batch: batch.x),
        (Record, lambda batch: batch.x),
        (lambda x: x * 2, lambda x: x),
        (lambda x: x * 2, lambda x: x.mul_(2)),
        (lambda x: x.detach().T.requires_grad_(), lambda x: x.T),
        (lambda x: x.detach().bfloat16().requires_grad_(), lambda x: x),
        (lambda x: x.detach().cfloat().requires_grad_(), lambda x: x.abs()),
    ],
)
def test_arguments_keep_their_form(pack, unpack):
    batch = pack(points())
    (hazard,) = diagnose(lambda batch: length(unpack(batch)), batch).hazards
    assert type(hazard.args[0]) is type(batch)
    new, old = unpack(hazard.args[0]), unpack(batch)
    assert (new.stride(), new.dtype) == (old.stride(), old.dtype)
    assert old.all()
    assert not new[0].any()


def test_a_training_step_is_searched_and_left_as_it_was():
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.2))
    optimiser, log = torch.optim.Adam(net.parameters()), []

    def step(x):
        optimiser.zero_grad()
        x /= x.norm(dim=1, keepdim=True)
        loss = net(x).pow(4).mean()
        loss.backward()
        optimiser.step()
        log.append(loss.item())

    x = torch.randn(4, 3)
    before = copy.deepcopy((x, net.state_dict(), torch.get_rng_state()))
    (hazard,) = diagnose(step, x).hazards
    torch.testing.assert_close((x, net.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert (log, dict(optimiser.state), net[0].weight.grad) == ([], {}, None)
    step(*hazard.args)
    assert net[0].weight.isnan().any()


@pytest.mark.parametrize("refuse", [lambda: sys.exit(1), lambda: 1 / 0])
def test_a_function_that_refuses_the_batch_has_no_hazard(refuse):
    def checked(x):
        return length(x) if x.any(1).all() else refuse()

    assert diagnose(checked, points()).hazards == []


def test_a_fault_of_the_search_is_told_as_its_own(monkeypatch):
    monkeypatch.setattr(search, "candidates", lambda _: 1 / 0)
    report = diagnose(length, points())
    assert report.findings == report.hazards == []
    assert "gradclinic itself failed with ZeroDivisionError" in " ".join(report.notes)


@pytest.mark.parametrize("bad", [torch.nan, 1.5])
def test_what_a_gpu_would_assert_on_is_raised_before_the_kernel(bad):
    with NoDeviceAsserts():
        assert F.binary_cross_entropy(torch.ones(2), torch.ones(2)) == 0
        with pytest.raises(RuntimeError, match="would assert"):
            F.binary_cross_entropy(torch.tensor([0.5, bad]), torch.ones(2))


@pytest.mark.gpu
@pytest.mark.parametrize("program", PROGRAMS)
def test_hazards_are_found_on_cuda(program):
    with torch.device("cuda"):
        fn, args = program(False)
        (hazard,) = diagnose(fn, *args).hazards
        assert all(tensor.is_cuda for tensor in hazard.args)
        assert fails_in_plain_torch(fn, hazard)


@pytest.mark.gpu
def test_a_nan_never_reaches_a_kernel_that_asserts():
    def loss(x):
        p = (x / x.norm(dim=1, keepdim=True)).sigmoid()
        return F.binary_cross_entropy(p, torch.ones_like(p))

    diagnose(loss, torch.randn(4, 3, device="cuda", requires_grad=True))
    assert torch.ones(1, device="cuda").item() == 1
