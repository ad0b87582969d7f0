"""A teacher keeps torch's fused attention, however the script calls it."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import SGD

from watching.broken_lines import descend
from watching.test_loops import watched

MASK = torch.ones(5, 5, dtype=torch.bool).triu(1)
PADDING = torch.arange(5) >= torch.tensor([[5], [3], [4], [2]])


def layer():
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval().requires_grad_(False)


def attention_directly():
    teacher = layer().self_attn
    return lambda x: teacher.forward(x, x, x, attn_mask=MASK)[0]


def layer_directly():
    teacher = layer()
    return lambda x: teacher.forward(x, MASK)


def encoder_directly():
    teacher = nn.TransformerEncoder(layer(), 2).eval()
    return lambda x: teacher.forward(x, src_key_padding_mask=PADDING)


def through_a_replaced_forward():
    teacher = layer()
    teacher.forward = lambda x: nn.TransformerEncoderLayer.forward(teacher, x, MASK)
    return teacher


def compiled_to_torchscript():
    return torch.jit.script(nn.TransformerEncoder(layer(), 2).eval())


@pytest.mark.filterwarnings("ignore:.*(nested tensors|torch.jit.script)")
@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        attention_directly,
        layer_directly,
        encoder_directly,
        through_a_replaced_forward,
        compiled_to_torchscript,
    ],
)
def test_the_teachers_numbers_are_the_same(make, with_gradients, tmp_path):
    def train(targets):
        torch.manual_seed(0)
        student, teach = nn.Linear(16, 16), make()
        opt = SGD(student.parameters())
        for x in torch.randn(4, 4, 5, 16):
            output = student(x)
            with torch.set_grad_enabled(with_gradients):
                targets.append(teach(x))
            descend(opt, mse_loss(output, targets[-1]))

    seen, plain = [], []
    run = watched(lambda: train(seen), tmp_path)
    train(plain)
    assert torch.equal(torch.stack(seen), torch.stack(plain))
    assert (run.findings, run.notes) == ([], [])
