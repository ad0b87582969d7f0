"""Runs a recorded forward pass again under `diagnose`, and leaves the run as it was."""

import gc
import io
import logging
import math
import os
import random
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradclinic import torch_compat
from gradclinic.diagnosis.checks.case import Case
from gradclinic.diagnosis.engine import investigate
from gradclinic.diagnosis.experiments.subject import Subject
from gradclinic.watching.record import measure
from gradclinic.watching.record.models import unwrapped
from gradclinic.watching.record.parts import parameters_of, parts_of
from gradclinic.watching.record.sites import frames, is_own, line_here
from gradclinic.watching.replay.hooks import (
    confined,
    is_torchs,
    is_users,
    names_only_tensor_methods,
)
from gradclinic.watching.replay.nested import mapped
from gradclinic.watching.replay.reach import Irreversible, Reach
from gradclinic.watching.replay.recording import Recording, Slot

log = logging.getLogger(__name__)

# `diagnose` holds about this many copies of the weights.
COPIES = 5
UNSEEN = (
    "its calls were not seen: they are inside an autograd.Function that is given a model, or came "
    "before other passes. To check it, give a function that computes this loss to diagnose"
)
_COLLECTIVES = ("all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter", "barrier")


class NotReplayable(Exception):
    """Its text completes the words "not checked, because"."""


class AnotherLoss(NotReplayable):
    """The replay ran, and did not give the run's loss."""


def examined(recording: Recording, loss: float | None, names: dict[int, str]) -> Case:
    """Diagnose the pass, once it is seen to give the `loss` that the run had."""
    try:
        # A profiler that is written in C could not be put back after a hook.
        if sys.getprofile() is None and (hooks := [*filter(is_users, _forward_hooks(recording))]):
            with suppress(NotReplayable):
                return _examined(recording, loss, names, hooks)
        return _examined(recording, loss, names, [])
    except NotReplayable:
        raise
    except Exception as error:
        log.debug("the replay failed", exc_info=True)
        raise NotReplayable(f"gradclinic's replay failed with {type(error).__name__}") from None


def _forward_hooks(recording: Recording) -> list[Any]:
    tables = (t for part in recording.parts for t in torch_compat.hook_tables(part, backward=False))
    return [hook for table in tables for hook in table.values()]


def _examined(
    recording: Recording, loss: float | None, names: dict[int, str], hooks: list[Any]
) -> Case:
    watched = _weights(recording)
    _require_replayable(recording, watched)
    for call in recording.calls:
        if call.is_module and (inner := unwrapped(call.target())) is not call.target():
            call.target, call.through_wrapper = weakref.ref(inner), True

    def run() -> Any:
        if recording.other_generators:
            random.setstate(recording.other_generators[0])
            np.random.set_state(recording.other_generators[1])
        return recording.run()

    subject = Subject(run)
    with _isolated(recording, watched, hooks) as undo, subject.guarded():
        for tensor in watched:
            subject.watch(tensor, names.get(id(tensor), f"a tensor of shape {tuple(tensor.shape)}"))
        _remember(subject, recording, hooks, undo)
        if hooks or (recording.loss and loss is not None):
            with _noting_callers(recording):
                _require_same_loss(subject, loss if recording.loss else None)
        return investigate(subject)


def _weights(recording: Recording) -> list[Tensor]:
    held = [slot.held for slot in recording.outside]
    tensors = [*(p for module in recording.modules for p in parameters_of(module)), *held]
    ready = (t for t in tensors if t.requires_grad and not nn.parameter.is_lazy(t) and t.numel())
    return list({id(tensor): tensor for tensor in ready}.values())


def _require_replayable(recording: Recording, weights: list[Tensor]) -> None:
    if lacking := torch_compat.DIAGNOSIS.missing():
        raise NotReplayable(f"this torch lacks {', '.join(lacking)}")
    if any(call.target() is None for call in recording.calls):
        raise NotReplayable("a module that it called no longer exists")
    if not weights:
        compiled = torch_compat.compiler_was_used()
        raise NotReplayable("torch.compile is in use" if compiled else UNSEEN)
    sharded = any(type(part).__module__.startswith("torch.distributed") for part in recording.parts)
    if sharded or not all(map(measure.is_ordinary, weights)):
        raise NotReplayable("the weights are sharded, or are not plain tensors")
    if any(weight.is_cpu and weight.is_shared() for weight in weights):
        raise NotReplayable("other processes share the weights")
    if _another_thread_runs_the_script():
        raise NotReplayable("another thread of the script may be drawing random numbers")
    needed = COPIES * sum(weight.numel() * weight.element_size() for weight in weights)
    if needed > _free_memory(weights[0].device):
        raise NotReplayable("there is too little free memory for copies of the weights")


def _another_thread_runs_the_script() -> bool:
    if threading.active_count() == 1:
        return False
    # In Python 3.11, a collection while another thread's frames are being read can crash.
    collecting = gc.isenabled()
    gc.disable()
    try:
        stacks = sys._current_frames()
        del stacks[threading.get_ident()]
        waiting = ("join", "_wait_for_tstate_lock")
        busy = [frame for frame in stacks.values() if frame.f_code.co_name not in waiting]
        names = [frame.f_code.co_filename for top in busy for frame in frames(top)]
    finally:
        if collecting:
            gc.enable()
    return any(map(is_own, names))


def _free_memory(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 4
    return math.inf


def _remember(subject: Subject, recording: Recording, hooks: list[Any], undo: ExitStack) -> None:
    """Tell the snapshot of all that the pass might change."""
    snapshot = subject.snapshot
    roots = list(hooks)
    for module in recording.modules:
        snapshot.explore(unwrapped(module), type(unwrapped(module)).__name__)
        roots += parts_of(unwrapped(module))
    for call in recording.calls:
        if call.is_module:
            given: list[Any] = []
            mapped(call.arguments, given.append)
            for item in (item for item in given if not isinstance(item, Slot)):
                snapshot.explore(item, "input")
                roots.append(item)
        elif isinstance(custom := getattr(call.target(), "__self__", None), type):
            roots.append(custom)
    try:
        Reach(snapshot, undo).guard(roots)
    except Irreversible as error:
        raise NotReplayable(f"it uses {error}, which could not be put back afterwards") from None


def _noting_callers(recording: Recording) -> RemovableHandle:
    def note(module: nn.Module, _: Any) -> None:
        recording.callers[id(module)] = line_here()

    return nn.modules.module.register_module_forward_pre_hook(note)


def _require_same_loss(subject: Subject, loss: float | None) -> None:
    again = subject.forward()
    if isinstance(again.error, NotReplayable):
        raise again.error
    if loss is None:
        return
    if again.error:
        raise NotReplayable(f"the forward pass raises {type(again.error).__name__} when repeated")
    value = again.outputs[0].detach().sum().item()
    close = math.isclose(value, loss, rel_tol=2e-2, abs_tol=1e-6)
    if not (close or (not math.isfinite(value) and not math.isfinite(loss))):
        raise AnotherLoss(f"repeating the forward pass gives a loss of {value:g}, not {loss:g}")


@contextmanager
def _isolated(recording: Recording, weights: list[Tensor], hooks: list[Any]) -> Iterator[ExitStack]:
    """Let no other hook fire, nothing be printed or logged, and no message reach another rank."""
    with ExitStack() as undo:
        undo.enter_context(redirect_stdout(io.StringIO()))
        undo.enter_context(redirect_stderr(io.StringIO()))
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        kept = {id(hook): confined(hook, _refuse_hook) for hook in hooks}
        if sys.getprofile() is None:
            libraries = (hook for hook in _forward_hooks(recording) if not is_users(hook))
            simple = filter(names_only_tensor_methods, libraries)
            kept |= {id(hook): confined(hook, lambda: None) for hook in simple}
        parts = [None, *recording.parts]
        tables = [table for part in parts for table in torch_compat.hook_tables(part)]
        for table in [*tables, *filter(None, map(torch_compat.gradient_hooks, weights))]:
            undo.callback(_refill, table, dict(table))
            stand_ins = {k: h if is_torchs(h) else kept.get(id(h)) for k, h in table.items()}
            _refill(table, {key: hook for key, hook in stand_ins.items() if hook})
        for call in reversed(recording.calls):
            for holder, name, value in call.attributes:
                if name in holder and holder[name] is not value:
                    undo.callback(holder.__setitem__, name, holder[name])
                    holder[name] = value
            # A quantiser's observer takes its shape from the first batch.
            for buffer, before in (pair for pair in call.buffers if pair[0].shape == pair[1].shape):
                undo.callback(buffer.data.copy_, buffer.clone())
                buffer.data.copy_(before)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            group = torch.distributed.ProcessGroup
            for name, method in list(vars(group).items()):
                if name.startswith((*_COLLECTIVES, "send", "recv")):
                    undo.callback(setattr, group, name, method)
                    setattr(group, name, _refuse)
        yield undo


def _refuse(*_: Any, **__: Any) -> None:
    raise NotReplayable("the forward pass talks to other ranks")


def _refuse_hook() -> None:
    raise NotReplayable("a hook does more than compute")


def _refill(table: dict[int, Any], contents: dict[int, Any]) -> None:
    table.clear()
    table.update(contents)
