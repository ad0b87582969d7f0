"""A pass that gathers from all ranks is replayed on one, with the others' parts as data."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_gather
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim import SGD

from watching.broken_lines import descend
from watching.loop_parts import batches, mlp
from watching.test_loops import watched

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*deprecated"),
    pytest.mark.usefixtures("one_rank"),
]


def into_a_list(own, put_back):
    parts = [torch.zeros_like(own)]
    dist.all_gather(parts, own)
    return torch.cat([own] if put_back else parts)


def into_a_tensor(own, put_back):
    whole = torch.empty_like(own)
    dist.all_gather_into_tensor(whole, own.detach())
    if put_back:
        whole[:] = own
    return whole


def without_gradients(own, put_back):
    with torch.no_grad():
        parts = [torch.zeros_like(own)]
        dist.all_gather(parts, own, None)
    return torch.cat([own] if put_back else parts)


def and_then_scaled_in_place(own, put_back):
    return into_a_tensor(own, put_back).div_(2)


def as_lightning_does(own, put_back):
    with torch.set_grad_enabled(put_back):
        parts = all_gather(own)
    return torch.cat(parts)


GATHERS = [
    into_a_list,
    into_a_tensor,
    without_gradients,
    and_then_scaled_in_place,
    as_lightning_does,
]


def train(gather, put_back=False, local=False, shift=9):
    model = mlp(outputs=8)
    opt = SGD(model.parameters())
    for x, _ in batches():
        own = (model(x) + shift).log()
        every = gather(own, put_back)
        scores = (own if local else every) @ every.T
        descend(opt, mse_loss(own, x) + cross_entropy(scores, torch.arange(16)))
    return model


@pytest.mark.parametrize("gather", GATHERS)
def test_a_term_of_gathered_tensors_alone_is_lost(gather, tmp_path):
    (finding,) = watched(lambda: train(gather), tmp_path).findings
    assert (finding.kind, "all_gather" in finding.source) == ("detached", True)
    assert "back in the list" in finding.remedy


@pytest.mark.parametrize("gather", GATHERS)
@pytest.mark.parametrize("how", ["put_back", "local"])
def test_a_term_that_has_this_ranks_own_tensor_is_checked_and_clean(gather, how, tmp_path):
    run = watched(lambda: train(gather, **{how: True}), tmp_path)
    assert repr(run).startswith("✓ no fault found   (")


@pytest.mark.parametrize("gather", [into_a_list, into_a_tensor])
def test_a_nan_that_is_gathered_is_told_where_it_was_made(gather, tmp_path):
    (finding,) = watched(lambda: train(gather, local=True, shift=0), tmp_path).findings
    assert (finding.kind, finding.source) == ("nonfinite", "own = (model(x) + shift).log()")
    assert finding.message.startswith("log received")


def test_a_nan_from_another_rank_is_not_taken_for_this_ranks(monkeypatch, tmp_path):
    def from_two_ranks(parts, own):
        parts[0].copy_(own.detach()), parts[1].fill_(torch.nan)

    def gather(own, _):
        parts = [torch.zeros_like(own), torch.zeros_like(own)]
        dist.all_gather(parts, own)
        return torch.cat(parts)

    monkeypatch.setattr(dist, "all_gather", from_two_ranks)
    (finding,) = watched(lambda: train(gather, local=True), tmp_path).findings
    assert (finding.kind, "another rank" in finding.message) == ("nonfinite", True)
