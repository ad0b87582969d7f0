"""Two ranks under torchrun: each way of drifting apart is told at its line, in one file."""

from watching.test_command import WATCH, findings, python

RANKS = """
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)

class Gathering(nn.Linear):
    def forward(self, x):
        dist.all_reduce(torch.ones(1))
        return super().forward(x)

healthy = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))
opt = torch.optim.SGD(healthy.parameters(), lr=0.1)
for _ in range(2):
    with Join([healthy]):
        for _ in range(3 + rank):
            opt.zero_grad()
            healthy(torch.randn(8, 4)).square().mean().backward()
            opt.step()

model = Gathering(4, 4)
wrapper = DistributedDataParallel(model)
opt = torch.optim.Adam(model.parameters())
for step in range(6):
    opt.zero_grad()
    with wrapper.no_sync():
        wrapper(torch.randn(8, 4)).square().mean().backward()
    output = (model if step == 4 else wrapper)(torch.randn(8, 4))
    output.square().mean().backward()
    opt.step()
dist.barrier()

from gradclinic.watching import watch

class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def loss(self, x):
        return self.layer(x).square().mean()

with watch():
    first, second = DistributedDataParallel(nn.Linear(4, 4)), DistributedDataParallel(Parts())
    opt = torch.optim.SGD([*first.parameters(), *second.parameters()])
    loss = second.module.loss(first(torch.randn(8, 4)))
    loss.backward()
    opt.step()

with watch():
    torch.manual_seed(0)
    head = nn.Linear(4, 1)
    body = DistributedDataParallel(nn.Linear(4, 4))
    opt = torch.optim.SGD(head.parameters())
    head(body(torch.full((8, 4), 1.0 + rank))).square().mean().backward()
    opt.step()

with watch():
    model = DistributedDataParallel(nn.Linear(4, 4))
    opt = torch.optim.SGD(model.parameters())
    model(torch.randn(8, 4)).square().mean().backward()
    opt.param_groups[0]["lr"] = 1 + rank
    opt.step()

with watch():
    model = DistributedDataParallel(nn.Linear(4, 4))
    edited = torch.optim.SGD(model.parameters())
    model(torch.randn(8, 4)).square().mean().backward()
    model.module.weight.grad *= 1 + rank
    edited.step()

with watch():
    model = DistributedDataParallel(nn.Linear(4, 4))
    bare = model = model.module
    import gc; gc.collect()
    opt = torch.optim.SGD(bare.parameters())
    bare(torch.full((8, 4), 1.0 + rank)).square().mean().backward()
    opt.step()

torch.manual_seed(rank)
with watch():  # they part between two of the steps that are compared
    late = nn.Linear(4, 4)
    wrapper, opt = DistributedDataParallel(late), torch.optim.SGD(late.parameters())
    for step in range(17):
        step == 12 and late.double().float()
        opt.zero_grad()
        wrapper(torch.randn(8, 4)).square().mean().backward()
        opt.step()

for averaged in (False, True):  # the second is local SGD, and healthy
    with watch():
        model = DistributedDataParallel(nn.Linear(4, 4))
        opt = torch.optim.SGD(model.parameters())
        for step in range(4):
            opt.zero_grad()
            with (model.no_sync() if not averaged else
                  model.no_sync()):
                model(torch.randn(8, 4)).square().mean().backward()
            opt.step()
            dist.barrier()
            for p in model.parameters() if averaged and step == 2 else ():
                dist.all_reduce(p.data.div_(2))

with watch():
    encoder, gain = nn.Linear(4, 4), nn.Linear(4, 1)
    opt = torch.optim.SGD([*encoder.parameters(), *gain.parameters()])
    for step in range(6):
        both = [torch.empty(8, 4), torch.empty(8, 4)]
        dist.all_gather(both, encoder(torch.randn(8, 4)))
        opt.zero_grad()
        gain(torch.cat(both)).square().mean().backward()
        for p in gain.parameters():
            dist.broadcast(p.data, 0), dist.broadcast(p.grad, 0)
        opt.step()

def train(model, opt, steps, between=bool):
    for step in range(steps):
        opt.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        between(step)
        opt.step()
        dist.barrier()

torch.manual_seed(rank)
with watch():
    net = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
    thawed = DistributedDataParallel(net)
    opt = torch.optim.SGD(net.parameters())
    train(thawed, opt, 17, lambda step: step == 10 and net.requires_grad_(True))

with watch():
    model = DistributedDataParallel(nn.Linear(4, 4))
    rank or model.module.load_state_dict(nn.Linear(4, 4).state_dict())
    opt = torch.optim.SGD(model.parameters())
    (model(torch.zeros(8, 4)) + model.module.weight.sum()).mean().backward()
    dist.barrier() if rank else None
    opt.step()
    None if rank else dist.barrier()

with watch():
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    opt = torch.optim.SGD(model.parameters())
    model(torch.full((8, 4), 1.0 + rank)).square().mean().backward()
    flat = dist.all_reduce(torch.cat([p.grad.flatten() for p in model.parameters()]))
    opt.step()

with watch():
    model = DistributedDataParallel(nn.Linear(4, 4))
    opt = torch.optim.SGD(model.parameters())
    with model.no_sync():
        loss = model(torch.full((8, 4), 1.0 + rank)).square().mean()
    loss.backward()
    opt.step()

with watch():  # healthy: a head that is kept out of the wrapper, and begins differently
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False))
    model = DistributedDataParallel(net)
    torch.manual_seed(rank)
    net[1].requires_grad_(True).reset_parameters()
    train(model, torch.optim.SGD(net.parameters()), 3)

with watch():  # healthy: each rank's optimiser has a share of the weights
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    opt = torch.optim.SGD(model.module[rank].parameters())
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()

with watch():  # healthy: DDP is told to leave each rank its own bias
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["0.bias"])
    torch.manual_seed(rank)
    train(DistributedDataParallel(net), torch.optim.SGD(net.parameters()), 3)

def fold(number):  # healthy: each begins at the same weights, and steps on the same line
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Linear(4, 4))
    opt = torch.optim.SGD(model.parameters())
    model(torch.full((8, 4), 1.0 + rank + number)).square().mean().backward()
    if rank:
        dist.barrier()
    opt.step()
    if not rank:
        dist.barrier()

with watch():
    fold(0)
    fold(1)
with watch():
    fold(2)
dist.barrier()
dist.destroy_process_group()
"""


def on_two_ranks(tmp_path, script):
    (tmp_path / "train.py").write_text(script)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    status, _, errors = python(tmp_path, *torchrun, *WATCH, "--json", "run.json", "train.py")
    assert status == 0, errors
    return errors


def test_ranks_under_torchrun_drift_and_share_one_file(tmp_path):
    (tmp_path / "run.rank1.json").write_text("left by an earlier run")
    errors = on_two_ranks(tmp_path, RANKS)
    found = sorted(findings(tmp_path / "run.json"), key=lambda item: item["lineno"])
    starts = ["output", "loss =", "body =", "opt.pa", "edited", "bare =", "step =", "with ("]
    expected = [*(("drift", start) for start in starts), ("starved", "dist.a")]
    expected += [("drift", start) for start in ("thawed", "rank o", "flat =", "with m")]
    assert [(item["kind"], item["source"][:6]) for item in found] == expected
    finding = found[0]
    assert "not its DDP wrapper" in finding["message"]
    assert finding in findings(tmp_path / f"run.rank{finding['rank']}.json")
    assert "gradclinic (rank 0)" in errors
    assert "gradclinic (rank 1)" in errors


ONE_BAD_BATCH = """
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
opt = torch.optim.SGD(model.parameters())
for step in range(4):
    error = model(torch.randn(8, 4)) * (step != 2 or dist.get_rank() == 0)
    loss = error.square().mean().sqrt()
    opt.zero_grad()
    loss.backward()
    opt.step()
dist.barrier()
dist.destroy_process_group()
"""


def test_a_nan_that_ddp_spreads_is_told_where_it_was_made(tmp_path):
    on_two_ranks(tmp_path, ONE_BAD_BATCH)
    (finding,) = findings(tmp_path / "run.json")
    assert (finding["rank"], finding["step"], finding["message"][:4]) == (1, 2, "sqrt")
    (echo,) = findings(tmp_path / "run.rank0.json")
    assert "from another rank" in echo["message"]


def test_a_nan_that_a_hook_makes_on_every_rank_is_not_left_to_the_others(tmp_path):
    hooked = "model.module.weight.register_hook(lambda g: g * 0 / 0)\nopt = "
    on_two_ranks(tmp_path, ONE_BAD_BATCH.replace("opt = ", hooked))
    (finding,) = findings(tmp_path / "run.json")
    assert finding["step"] == 0
    assert "a hook made it" in finding["message"]
    assert "gradient hooks" in finding["remedy"]
