"""Records the calls that lead to each loss. Inside a module nothing is recorded, or slowed."""

import re
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradclinic import torch_compat
from gradclinic.diagnosis.tracing.source_lines import grad_switch
from gradclinic.watching.record.events import Backward, reference
from gradclinic.watching.record.generators import next_loop_over_this_one
from gradclinic.watching.record.measure import is_dense, is_from_numpy
from gradclinic.watching.record.parts import parameters_of
from gradclinic.watching.record.patches import RAISED, Patches
from gradclinic.watching.record.sites import (
    Line,
    distribution_method,
    line_here,
    site_at,
    through_library,
)
from gradclinic.watching.record.slips import COPYING
from gradclinic.watching.replay.call_log import EARLY_PASSES, CallLog
from gradclinic.watching.replay.gathers import record_gather
from gradclinic.watching.replay.nested import values_in
from gradclinic.watching.replay.recording import (
    ADDITIONS,
    Recorded,
    Recording,
    generator_states,
    is_loss_function,
)
from gradclinic.watching.replay.redirection import Redirection

# Calls that no backward pass follows are dropped once they hold this much.
MAX_BYTES = 2**27
# More modules than this with gradients off are an evaluation, and no part of a loss.
MAX_UNRECORDED = 12
MAX_EDITS = 200
MAX_STATEFUL = 100
MAX_IDLE_CALLS = 50_000
# What recording one function costs, and how much of a long step may go on that.
SECONDS_A_CALL = 25e-6
SHARE = 0.02
LONG_STEP = 0.04
_RANDOM = re.compile("rand|normal|uniform|gamma|dirichlet|dropout|bernoulli|nomial|gumbel|poisson")
_WRITING = {f"__{n}__" for n in ("setitem", "set", "iadd", "isub", "imul", "itruediv", "idiv")}


class TensorEdit(NamedTuple):
    """`number` is the largest among its arguments."""

    line: Line
    method: str
    dtype: torch.dtype
    number: float


class Recorder(TorchFunctionMode):
    def __init__(self, patches: Patches) -> None:
        super().__init__()
        self.patches, self.thread = patches, threading.get_ident()
        self.home, self.functions = self.thread, True
        self.listening = self.inside = False
        # How many running modules have called backward(), and whether any other code has.
        self.trainers, self.top_level = 0, False
        self.trainer_classes: set[type] = set()
        # Listen from one backward pass on, since the next forward pass begins with no module.
        self.from_the_start = False
        # The pass whose gradients the script might read.
        self.readable: Backward | None = None
        # While a rule wants them, in order: the calls that edit a tensor, or look as if they do.
        self.edits: dict[TensorEdit, None] | None = None
        self.log = CallLog()
        self.redirection = Redirection(self.log, self.listen, self.pause)
        # The wall clock and the CPU's at the last backward pass, if that had many functions.
        self.began: tuple[float, float] | None = None
        self.seen = self.costly = 0

    def listen(self) -> bool:
        """Record functions from now on, unless one of the script's own modes is in the way."""
        # A thread that ended with a mode on its stack could bring the process down.
        if (
            not self.listening
            and self.functions
            and threading.get_ident() == self.thread == self.home
        ):
            self.listening = all(
                map(torch_compat.is_default_device_mode, torch_compat.function_modes())
            )
            if self.listening:
                self.__enter__()
        return self.listening and threading.get_ident() == self.thread

    def pause(self) -> bool:
        """Stop recording functions, and say whether it was."""
        was = (
            self.listening
            and threading.get_ident() == self.home
            and self in torch_compat.function_modes()
        )
        if was:
            torch_compat.remove_function_mode(self)
            self.listening = False
        return was

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or threading.get_ident() != self.thread:
            return func(*args, **kwargs)
        self.seen += 1
        if torch.jit.is_tracing():  # whatever the recorder computed would become part of it
            return func(*args, **kwargs)
        if self.seen > MAX_IDLE_CALLS and not self.log.calls and self.readable is None:
            return func(*args, **kwargs)  # the script is preparing its data
        call = self.patches.call(self._before_function, func, args, kwargs)
        result = RAISED
        try:
            result = func(*args, **kwargs)
            return result
        finally:
            if call:
                self.patches.call(self._after_function, call, args, result)

    def _after_function(self, call: Recorded, args: Any, result: Any) -> None:
        # `x[i] = y` gives nothing back, and yet leaves a new value in `x`.
        call.gives_target = call.writes and result is None
        result = args[0] if call.gives_target else result
        if call.inputs and args and type(result) is Tensor is type(args[0]) and is_dense(result):
            call.gives_view = (
                is_dense(args[0]) and result.untyped_storage() is args[0].untyped_storage()
            )
        self.log.finish(call, result)

    def _before_function(self, func: Any, args: Any, kwargs: Any) -> Recorded | None:
        name = getattr(func, "__name__", "")
        if torch_compat.is_grad_switch(name):
            if torch.is_grad_enabled() and (line := grad_switch()):
                self.log.switch = (line.filename, line.lineno)
            return None
        if name == "__deepcopy__":  # its memo holds all that has been copied so far
            return None
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", "")
            if attribute == "grad" and self.readable:
                if not self.readable.read:
                    self.readable.read_at = site_at(line_here())
                    if self.readable.step == 1:
                        self.readable.spent_at = next_loop_over_this_one()
                self.readable.read, self.readable.clipped_last = True, False
            if attribute not in ("data", "T", "mT", "H", "mH", "real", "imag"):
                return None
        if self.edits is not None and name.removeprefix("_foreach_").rstrip("_") in COPYING:
            self._note_edit(self.edits, name, args, kwargs)
        writes = name in _WRITING or (name.endswith("_") and not name.endswith("__"))
        if writes and (last := self.readable) and last.read and not last.updated_at:
            last.written_at = last.written_at or site_at(line_here())
            if args and isinstance(args[0], Tensor) and args[0].requires_grad and args[0].is_leaf:
                last.updated_at = site_at(line_here())
        tensors = values_in((args, kwargs), 3)
        if self.log.numbers and name.strip("_") in (*ADDITIONS, "tensor"):
            self.log.link_multiples(args)
        recording = torch.is_grad_enabled()
        relevant = any(self.log.slot_of(t) or (recording and t.requires_grad) for t in tensors)
        # A loss that nothing with a graph leads to is worth knowing of.
        relevant |= recording and is_loss_function(name)
        # So is a sum that torch makes of plain data, lest it be taken for one from NumPy.
        if (
            self.log.gave_array
            and name in ("sum", "mean")
            and tensors
            and self.log.bytes < MAX_BYTES
        ):
            relevant |= not is_from_numpy(tensors[0])
        if not relevant and not (args and self.log.has_number(args[0])):
            return None
        effects = "hook" in name or any(kwargs.get(k) is not None for k in ("out", "generator"))
        effects = effects or "c10d" in (torch_compat.operator_namespace(func) or "")
        if effects or torch_compat.inside_func_transform() or self.inside:
            return None
        if writes and tensors and not self.log.slot_of(tensors[0]):
            if tensors[0].is_leaf and tensors[0].requires_grad:
                if any(tensor.grad_fn is not None for tensor in tensors[1:]):
                    self.log.written_into = line_here()
                return None
            self.log.outside(tensors[0]).held = tensors[0].detach().clone()
        call = self.log.begin(lambda: func, args, kwargs)
        call.writes = bool(tensors) and (writes or bool(kwargs.get("inplace")))
        call.indirect = through_library()
        call.method = distribution_method() if call.indirect else None
        if _RANDOM.search(name):
            call.random = (generator_states(), None)
        call.cuts = any(tensor.requires_grad for tensor in tensors)
        return call

    @staticmethod
    def _note_edit(edits: dict[TensorEdit, None], name: str, args: Any, kwargs: Any) -> None:
        target = next(iter(values_in(args[:1], 2)), None)
        if len(edits) < MAX_EDITS and target is not None and (line := line_here()):
            numbers = [item for item in (*args, *kwargs.values()) if type(item) in (int, float)]
            edits[TensorEdit(line, name, target.dtype, max(numbers, default=0))] = None

    def before_module(self, module: nn.Module, args: Any, kwargs: Any) -> Callable[[Any], None]:
        """For a module that the script itself calls."""
        if self.redirection.applies(module):
            return self.redirection.before(module)
        trainers = self.trainers
        if type(module) in self.trainer_classes and not self.top_level:
            self.trainers += 1
            return lambda _: setattr(self, "trainers", trainers)
        was_listening, call = self.pause(), None
        plain = not torch.is_inference_mode_enabled() and not torch_compat.inside_func_transform()
        recording = torch.is_grad_enabled()
        if plain and not recording:
            self.log.note_blind(module, args, kwargs)
        # With gradients off, it is part of the pass only if it is given a result of that.
        given = values_in((args, kwargs))
        follows = plain and any(map(self.log.slot_of, given))
        if plain and (recording or (follows and self.log.unrecorded < MAX_UNRECORDED)):
            self.log.unrecorded += not recording
            if self.log.bytes > MAX_BYTES and not follows:
                self.log.reset()
            call = self.log.begin(self.log.modules.reference(module), args, kwargs)
            call.is_module, call.random = True, (generator_states(), None)
            call.through_wrapper = self.redirection.in_wrapper
            call.version = self.log.modules.version(module)
            trained = self.log.modules.trains(module)
            call.cuts = trained if recording else any(tensor.requires_grad for tensor in given)
            call.buffers = self.log.modules.buffer_copies(module) if module.training else []
            if self.log.passes < EARLY_PASSES and len(self.log.calls) < MAX_STATEFUL:
                call.attributes = self.log.modules.attributes(module)
                call.frozen = [reference(p) for p in parameters_of(module) if not p.requires_grad]
        self.inside, first_node = True, torch_compat.next_node_number()

        def after(result: Any) -> None:
            self.inside = False
            if self.trainers > trainers:
                self.trainers = trainers
                self.trainer_classes.add(type(module))
            elif call:
                call.nodes = range(first_node, torch_compat.next_node_number())
                call.random = (call.random[0], generator_states())
                self.log.finish(call, result)
            if was_listening or (
                call and (call.nodes or any(t.requires_grad for t in values_in(result)))
            ):
                self.listen()

        return after

    def before_custom(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An `autograd.Function` is one call, since what its `forward` does has no graph."""
        if self.inside or threading.get_ident() != self.thread or not self.pause():
            return None
        # One that is given a function, as a checkpoint is, runs modules that are not known here.
        known = not any(map(callable, args)) and not torch_compat.inside_func_transform()
        gather = torch_compat.gathered_by(function, args)
        call = (
            self.log.begin(lambda: function.apply, args, kwargs) if known and not gather else None
        )
        self.inside = True

        def after(result: Any) -> None:
            self.inside = False
            if call:
                self.log.finish(call, result)
            elif gather:
                record_gather(self.log, result, *gather)
            self.listen()

        return after

    def before_backward(self) -> None:
        """A module that makes the run's first passes is its trainer, and no part of a loss."""
        self.pause()
        self.readable = None
        self.top_level |= not self.inside and not self.trainers
        if self.inside and not self.top_level:
            self.inside, self.trainers = False, self.trainers + 1

    def take(self, loss: Tensor | None) -> Callable[[], Recording]:
        """Close the record at a backward pass."""
        self._keep_within_budget()
        return self.log.take(loss)

    def _keep_within_budget(self) -> None:
        cost, began = self.seen * SECONDS_A_CALL, self.began
        self.seen, self.began = 0, None
        if cost <= SHARE * LONG_STEP:  # to read the CPU's clock would cost more than a few calls
            self.costly = 0
            return
        self.began = now = (time.perf_counter(), time.process_time())
        # A short step on a busy machine is still short. One on a GPU need not keep the CPU busy.
        wall, own = (now[0] - began[0], now[1] - began[1]) if began else (0.0, 0.0)
        elapsed = wall if torch.cuda.is_initialized() else min(wall, own)
        self.costly = self.costly + 1 if elapsed > LONG_STEP and cost > SHARE * elapsed else 0
        if self.costly >= 4:  # give up the calls before the first module, and then all
            self.functions, self.from_the_start, self.costly = self.from_the_start, False, 0
