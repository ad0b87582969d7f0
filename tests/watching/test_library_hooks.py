"""A library's forward hook is replayed only if it touches nothing but tensors."""

import sysconfig

from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint

from watching.broken_lines import descend
from watching.loop_parts import batches, mlp
from watching.test_loops import watched

LIBRARY = """
calls = []

def require_grad(module, given, output):
    output.requires_grad_(True)

def count(module, given, output):
    calls.append(1)

def report(module, given, output):
    module.log(output.std().item())
"""


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.Linear(8, 8).requires_grad_(False), mlp()

    def forward(self, x):
        return checkpoint(self.rest, self.first(x), use_reentrant=True)


def test_a_checkpoint_after_frozen_layers_is_replayed_with_its_hook(tmp_path):
    library = {}
    exec(compile(LIBRARY, sysconfig.get_path("purelib") + "/adapters.py", "exec"), library)

    def loop():
        model = Adapted()
        model.first.register_forward_hook(library["require_grad"])
        model.first.register_forward_hook(library["count"])
        model.first.register_forward_hook(library["report"])
        model.first.log = lambda _: (tmp_path / f"{len([*tmp_path.glob('*.log')])}.log").touch()
        opt = SGD(model.rest.parameters())
        for number, (x, y) in enumerate(batches(8)):
            descend(opt, (mse_loss(model(x), y) * (number != 5)).sqrt())

    (finding,) = watched(loop, tmp_path).findings
    assert (finding.step, finding.message[:4]) == (5, "sqrt")
    assert len(library["calls"]) == len([*tmp_path.glob("*.log")]) == 8
