"""Keeps the recorder off where it would change the numbers.

Torch's attention layers leave their fused kernels when any function mode is on. The recorder is
off inside every call of a module, but a script may also call `layer.forward(x)`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from gradclinic.watching.record.parts import parameters_of
from gradclinic.watching.replay.nested import values_in
from gradclinic.watching.replay.recorder import Recorder

_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def spare_fast_paths(recorder: Recorder) -> None:
    for kind in _FUSED:
        before = partial(_before_forward, recorder)
        recorder.patches.around_forward(kind, before, skip=lambda: not recorder.listening)


def _before_forward(
    recorder: Recorder, module: nn.Module, /, *args: Any, **kwargs: Any
) -> Callable[[Any], object] | None:
    if module.training:
        return None
    given = values_in((next(parameters_of(module), None), args, kwargs))
    makes_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)
    if makes_graph or not recorder.pause():
        return None
    return lambda _: recorder.listen()
