"""Hears what the script does to its models: making, loading, converting, freezing and wrapping."""

import itertools
import os
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from gradclinic import torch_compat
from gradclinic.diagnosis.tracing.source_lines import TORCH
from gradclinic.watching.optimiser_observer import After
from gradclinic.watching.record import graph, measure
from gradclinic.watching.record.events import EARLY_STEPS
from gradclinic.watching.record.ledger import GradientLedger
from gradclinic.watching.record.models import last_pass_is_averaged, spans_all_ranks
from gradclinic.watching.record.parts import named_parameters, parameters_of, parts_of
from gradclinic.watching.record.patches import RAISED
from gradclinic.watching.record.sites import NOWHERE, CallSite, best, frames, line_here, site_here
from gradclinic.watching.replay.gathers import record_gather
from gradclinic.watching.replay.nested import values_in
from gradclinic.watching.replay.recorder import Recorder

SETTLING = 0.1
_GATHERS = {"all_gather", "all_gather_into_tensor", "all_gather_single"}
_WATCHING = os.path.dirname(__file__)


class ModelObserver:
    def __init__(
        self, ledger: GradientLedger, recorder: Recorder, followed: Callable[[], bool]
    ) -> None:
        self.ledger, self.recorder, self._followed = ledger, recorder, followed
        self.patches = recorder.patches
        self.switching = False
        self.places = itertools.count()
        self.default_set_at = NOWHERE
        self.latest_no_sync: tuple[Callable[[], Any], CallSite] = (lambda: None, NOWHERE)

    def install(self) -> None:
        patches, around = self.patches, self.patches.around
        around(nn.Module, "load_state_dict", self._loaded)
        around(DistributedDataParallel, "__init__", self._new_parallel)
        for name in ("to", "half", "bfloat16", "type", "float", "double", "cpu", "cuda"):
            around(nn.Module, name, self._converted, traceable=True)
        around(DistributedDataParallel, "no_sync", self._unsynced, traceable=True)
        around(Join, "__enter__", self._joined)
        around(torch, "set_default_dtype", self._new_default, traceable=True)
        if torch.distributed.is_available():
            around(torch.distributed, "destroy_process_group", _let_gloo_settle, traceable=True)
        if patches.compiler:
            return
        if torch.distributed.is_available():
            for name in _GATHERS & vars(torch.distributed).keys():
                around(torch.distributed, name, self._gathered, traceable=True)
            around(torch.distributed, "all_reduce", self._reduced, traceable=True)
        around(DistributedDataParallel, "__getattr__", self._unwrapped, traceable=True)
        around(nn.Module, "__setstate__", self._copied, traceable=True)
        around(nn.Module, "train", self._switched, traceable=True, skip=lambda: self.switching)
        around(nn.Parameter, "requires_grad_", self._flagged, traceable=True)
        self._hear_assigned_flags()
        register = nn.modules.module.register_module_parameter_registration_hook
        patches.undo.append(register(patches.guarded(self._new_parameter)).remove)
        register = nn.modules.module.register_module_module_registration_hook
        patches.undo.append(register(patches.guarded(self._new_part)).remove)
        register = nn.modules.module.register_module_buffer_registration_hook
        patches.undo.append(register(patches.guarded(self._new_buffer)).remove)

    def _hear_assigned_flags(self) -> None:
        """`.grad` is assigned at every step, so any other name must cost next to nothing."""
        original, heard = Tensor.__setattr__, self.patches.guarded(self._flagged)

        def assign(tensor: Tensor, name: str, value: Any) -> None:
            if name == "requires_grad":
                heard(tensor, value)
            original(tensor, name, value)

        self.patches.replace(Tensor, "__setattr__", assign)

    def _flagged(self, parameter: Tensor, /, requires_grad: Any = True) -> None:
        freezes = self.ledger.freezes
        if type(parameter) is nn.Parameter:
            if not freezes.is_settled(parameter):
                freezes.switched(parameter, bool(requires_grad))
        elif not requires_grad and not self.ledger.passes and measure.is_ordinary(parameter):
            by_torch = _caller().startswith(TORCH)  # as torch.load does for every tensor
            if not by_torch:
                freezes.switched_alias(parameter)

    def _new_default(self, *_: Any, **__: Any) -> None:
        self.default_set_at = site_here()

    def _copied(self, module: nn.Module, /, *_: Any, **__: Any) -> None:
        self.ledger.models.of(module).copied = site_here()

    def _switched(self, module: nn.Module, /, mode: Any = True) -> After:
        """Only the outermost call is the script's."""
        self.ledger.models.switched(module, bool(mode), site_here())
        self.switching = True
        return lambda _: setattr(self, "switching", False)

    def _new_part(self, module: nn.Module, *_: Any) -> None:
        self.ledger.models.of(module)

    def _new_parameter(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        known = self.ledger.models.of(module)
        known.born = next(self.ledger.clock)
        if not known.made:
            known.made = site_here()
        if parameter is not None and parameter.dtype.itemsize == 2 and not known.narrowed:
            by_default = parameter.dtype == torch.get_default_dtype()
            known.narrowed = best(self.default_set_at if by_default else NOWHERE, site_here())
        if self.recorder.inside and type(parameter) is nn.Parameter and self._followed():
            self.ledger.weight(parameter).made_in_forward = site_here()
        old: Any = dict(named_parameters(module, recurse=False)).get(name)
        freeze = None if old is None else self.ledger.freezes.of(old)
        if (
            freeze
            and not freeze.ons
            and type(parameter) is nn.Parameter
            and parameter.requires_grad
        ):
            site = site_here()
            alone = not any(p is not old and not p.requires_grad for p in parameters_of(module))
            if site.direct and alone and old.shape == parameter.shape:
                self.ledger.weight(parameter).replaced_frozen = site
        if (
            old is not None
            and parameter is not None
            and (former := self.ledger.weights.get(id(old)))
        ):
            held = former if former.updaters else former.replaced_held and former.replaced_held[1]
            if held and type(parameter) is nn.Parameter and parameter is not old:
                self.ledger.weight(parameter).replaced_held = (site_here(), held)
        if parameter is not None and self.recorder.log.shares_a_result(parameter):
            self.recorder.log.written_into = line_here()
        if not self.recorder.log.calls and not self.ledger.passes:
            self.recorder.pause()

    def _loaded(self, module: nn.Module, /, *_: Any, **__: Any) -> None:
        for part in parts_of(module):
            self.ledger.models.of(part).loaded = True
        for parameter in parameters_of(module):
            if (weight := self.ledger.weights.get(id(parameter))) and weight.place is not None:
                weight.loaded_at = site_here()

    def _converted(self, module: nn.Module, /, *_: Any, **__: Any) -> After:
        if self.recorder.inside or not self._followed():
            return None
        listening = self.recorder.pause()
        kinds = {name: (p.dtype, p.device) for name, p in named_parameters(module)}

        def after(_: Any) -> None:
            site = site_here()
            for name, parameter in named_parameters(module):
                if kinds.get(name) in (None, (parameter.dtype, parameter.device)):
                    continue
                if (weight := self.ledger.weights.get(id(parameter))) and weight.wrapped:
                    weight.moved = weight.moved or site
                if kinds[name][0].itemsize > 2 and parameter.dtype.itemsize == 2:
                    owner = module.get_submodule(name.rpartition(".")[0])
                    self.ledger.models.of(owner).narrowed = site
            if listening:
                self.recorder.listen()

        return after

    def _unwrapped(self, wrapper: nn.Module, name: str) -> None:
        if name != "module" or self.recorder.inside:
            return
        if not _caller().startswith(TORCH):
            models = self.ledger.models
            models.unwrapped_at[models.of(wrapper).made] = site_here()

    def _joined(self, *_: Any) -> None:
        self.ledger.models.uneven = True

    def _unsynced(self, wrapper: Any) -> None:
        self.latest_no_sync = (weakref.ref(wrapper), site_here())

    def unsynced_at(self) -> CallSite:
        """Where the `no_sync` block began that the script is in, or that had its forward pass."""
        wrapper, site = self.latest_no_sync
        return site if site and not last_pass_is_averaged(wrapper()) else NOWHERE

    def _gathered(
        self,
        filled: Any = None,
        own: Any = None,
        group: Any = None,
        async_op: Any = False,
        *_: Any,
        **named: Any,
    ) -> After:
        if not (torch.is_grad_enabled() or self.recorder.log.slot_of(own)):
            return None
        if self.ledger.passes < 2 and torch.is_grad_enabled():
            given = [tensor.grad_fn for tensor in values_in(((filled, own), named), 2)]
            for leaf in filter(measure.is_ordinary, graph.walk(given).leaves):
                weight = self.ledger.weight(leaf)
                weight.gathered = weight.gathered or site_here()
        if own is None or async_op or not self.recorder.pause():
            return None

        def after(result: Any) -> None:
            record_gather(self.recorder.log, RAISED if result is RAISED else filled, own, group)
            self.recorder.listen()

        return after

    def _reduced(
        self, tensor: Tensor, op: Any = None, group: Any = None, *_: Any, **__: Any
    ) -> None:
        """Between a pass and its step, a tensor as large as its gradient is meant to average it."""
        latest = self.ledger.latest
        if (
            latest
            and latest.number < EARLY_STEPS
            and not (group or latest.users or latest.reduced_at)
        ):
            sizes = [t.numel() for w in latest.reached if (t := w.tensor()) is not None]
            if tensor.numel() > 1 and tensor.numel() in (sum(sizes), max(sizes, default=0)):
                latest.reduced_at = site_here()

    def _new_buffer(self, module: nn.Module, name: str, buffer: Tensor | None) -> None:
        if getattr(buffer, "grad_fn", None) is not None:
            stored = self.ledger.models.of(module).graphs_stored
            stored[name] = site_here()

    def _new_parallel(self, wrapper: Any, /, *_: Any, **__: Any) -> After:
        site = self.ledger.models.of(wrapper).made = site_here()

        def after(result: Any) -> None:
            if result is not RAISED and spans_all_ranks(wrapper):
                ignored = torch_compat.ignored_by_ddp(wrapper)
                named = named_parameters(wrapper.module)
                for (name, parameter), place in zip(named, self.places, strict=False):
                    if measure.is_ordinary(parameter):
                        weight = self.ledger.weight(parameter)
                        weight.place, weight.loaded_at = place, NOWHERE
                        weight.per_rank = name in ignored
                        averaged = parameter.requires_grad and not weight.per_rank
                        weight.wrapped = site if averaged else NOWHERE

        return after


def _let_gloo_settle(*_: Any, **__: Any) -> None:
    """Torch can deadlock here, and the findings that wait for the end of the run would be lost.

    A DDP wrapper that is freed next joins gloo's threads without giving up the interpreter's lock,
    which one of them may still need in order to drop the tensors of the last collective.
    """
    time.sleep(SETTLING)


def _caller() -> str:
    """The file that made the call which is being heard."""
    files = (frame.f_code.co_filename for frame in frames())
    return next((file for file in files if not file.startswith(_WATCHING)), TORCH)
