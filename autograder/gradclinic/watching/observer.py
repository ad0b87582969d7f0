"""Hears the calls of modules and of `backward`, and passes them to the ledger and the recorder."""

import threading
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradclinic import torch_compat
from gradclinic.watching.model_observer import ModelObserver
from gradclinic.watching.optimiser_observer import After, OptimiserObserver
from gradclinic.watching.record import graph
from gradclinic.watching.record.events import Backward
from gradclinic.watching.record.holders import Holder, holder_of
from gradclinic.watching.record.parts import parameters_of
from gradclinic.watching.record.patches import RAISED, Patches
from gradclinic.watching.record.sites import site_here
from gradclinic.watching.record.steps import StepRecorder
from gradclinic.watching.replay.fast_paths import spare_fast_paths
from gradclinic.watching.replay.nested import values_in
from gradclinic.watching.replay.recorder import Recorder
from gradclinic.watching.replay.recording import Recording
from gradclinic.watching.rules.rule import Scene
from gradclinic.watching.schedule_observer import ScheduleObserver


class Observer:
    """Follows one thread: the first that calls `backward`, and another once that has ended."""

    def __init__(self, scene: Scene, patches: Patches) -> None:
        self.scene, self.ledger, self.patches = scene, scene.ledger, patches
        self.recorder = scene.recorder = Recorder(patches)
        self.steps = StepRecorder(self.ledger)
        self.optimisers = OptimiserObserver(self.steps, self.recorder, self._followed)
        self.models = ModelObserver(self.ledger, self.recorder, self._followed)
        self.thread: threading.Thread | None = None
        self.adopting = threading.Lock()
        self.in_backward = False
        # Whether each module called since the last backward pass was in training mode.
        self.modes: set[bool] = set()
        self.compiled: set[type] = set()

    def install(self) -> None:
        patches = self.patches
        around = patches.around
        around(Tensor, "backward", self._backward)
        around(torch.autograd, "backward", self._backward)
        around(warnings, "showwarning", self._warned, traceable=True)
        around(torch, "compile", self._compile, traceable=True)
        # A function mode would be on inside uncompiled modules, where it switches off fast paths.
        self.recorder.functions &= not patches.compiler
        inside = partial(getattr, self.recorder, "inside")
        for kind in self.compiled if patches.compiler else [nn.Module]:
            around(kind, "__call__", self._module, traceable=True, skip=inside)
        if not patches.compiler:
            patches.around_custom_functions(self.recorder.before_custom)
            spare_fast_paths(self.recorder)
        self.models.install()
        self.optimisers.install()
        ScheduleObserver(self.ledger, patches).install()

    def _compile(self, *_: Any, **__: Any) -> After:
        """Keep out of the compiler's way: it must trace the same code as without the watch."""

        def after(result: Any) -> None:
            fresh = isinstance(result, nn.Module) and type(result) not in self.compiled
            if fresh or not self.patches.compiler:
                self.compiled |= {type(result)} if fresh else set()
                self.recorder.pause()
                self.patches.remove()
                self.patches.compiler = True
                self.install()

        return after

    def _warned(self, message: Any, /, *_: Any, **__: Any) -> None:
        self.scene.nan_warnings.hear(str(message), self.ledger.passes, self.recorder.inside)

    def _followed(self) -> bool:
        here = self.thread is None or self.thread is threading.current_thread()
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return here and not self.in_backward and not capturing

    def _module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> After:
        recorder = self.recorder
        if recorder.inside or threading.get_ident() != recorder.thread or not self._followed():
            return None
        if torch.jit.is_tracing():
            return None
        known = self.ledger.models.of(module)
        known.called = known.called or site_here()
        if not known.blind_at and not torch.is_grad_enabled():
            known.blind_at = site_here()
        self.ledger.freezes.module_calls += 1
        recorded = recorder.before_module(module, args, kwargs)
        if torch.is_grad_enabled() and recorder.log.modules.trains(module):
            self.modes.add(module.training)
        if module.training or not torch.is_grad_enabled():
            return recorded

        def after(result: Any) -> None:
            recorder.inside = False
            results = [tensor for tensor in values_in(result) if tensor.grad_fn is not None]
            if results and next(parameters_of(module), None) is not None:
                self.ledger.announce("evaluated", results[0])
            recorded(result)

        return after

    def _adopt_thread(self) -> bool:
        current = threading.current_thread()
        if current is self.thread:
            return True
        if self.in_backward and type(current).__name__ == "_DummyThread":
            return False  # autograd's own, for a GPU
        with self.adopting:
            if self.thread is None or not self.thread.is_alive():
                self.thread, self.recorder.thread = current, threading.get_ident()
        if self.thread is not current:
            # To read a gradient while another thread's backward pass replaces it can crash.
            self.patches.stop()
            self.scene.note("not checked: the rest of the run, because two threads call backward()")
        return self.thread is current

    def _backward(
        self,
        tensors: Any = (),
        gradient: Any = None,
        retain_graph: Any = None,
        create_graph: Any = False,
        *_: Any,
        **__: Any,
    ) -> After:
        if not self._adopt_thread() or not self._followed() or torch_compat.inside_func_transform():
            return None
        self.recorder.before_backward()
        roots = values_in(tensors, 1)
        self.scene.recording = self.recorder.take(roots[0] if len(roots) == 1 else None)
        event = self.ledger.before_backward(roots, site_here(), bool(create_graph))
        event.evaluating, self.modes = self.modes == {False}, set()
        event.unsynced = self.models.unsynced_at()
        unhook = self.steps.before_backward()
        self.in_backward, unfollowed = True, self.optimisers.unfollowed_steps

        def after(result: Any) -> None:
            unhook()
            self.in_backward = False
            if result is RAISED:
                self.scene.failed = event
                self.scene.carried = self._carrier(roots, event)
                return
            self.scene.failed = None
            event.stepped_inside = self.optimisers.unfollowed_steps > unfollowed
            self.ledger.after_backward(event, roots)
            self.steps.after_backward(event)
            if self.steps.leader is None and (event.stepped_inside or not self.ledger.updaters):
                self.ledger.step += 1
            if self.ledger.passes <= 3:
                self.recorder.from_the_start |= not self._began_with_a_module(
                    self.scene.recording()
                )
            if (self.recorder.from_the_start or event.listen) and self.recorder.listen():
                self.recorder.readable, event.read = event, False

        return after

    def _carrier(self, roots: list[Tensor], event: Backward) -> Holder | None:
        """What holds a part of this graph that an earlier pass has been through."""
        marks = {mark for root in roots if root.grad_fn for mark in graph.marks_behind(root)}
        old = {mark for mark in marks if mark.number < event.number and mark.differentiated}
        return holder_of(old.__contains__, event.site, self.ledger.models.roots()) if old else None

    @staticmethod
    def _began_with_a_module(recording: Recording) -> bool:
        return recording.whole and recording.calls[0].is_module
