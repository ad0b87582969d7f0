"""Sees through a call that is sent to another method, as Lightning sends `training_step` via DDP.

The module's `forward` is replaced for that one call, so the call could never be made again. What
the method does is recorded in its place, as if the script had done it.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from gradclinic.watching.record.models import unwrapped
from gradclinic.watching.replay.call_log import CallLog
from gradclinic.watching.replay.nested import values_in


def _own_forward(module: nn.Module) -> Any:
    return vars(unwrapped(module)).get("forward")


class Redirection:
    """Keeps the recorder off while the wrapper's own code runs."""

    def __init__(self, log: CallLog, listen: Callable[[], bool], pause: Callable[[], bool]) -> None:
        self.log, self.listen, self.pause = log, listen, pause
        self.in_wrapper = self.was_listening = False
        self.results: list[Tensor] = []
        self.permanent: WeakSet[FunctionType] = WeakSet()

    def applies(self, module: nn.Module) -> bool:
        """Whether its `forward` may put the real one back, and has not been seen to stay."""
        forward = _own_forward(module)
        if type(forward) is not FunctionType or forward in self.permanent:
            return False
        return "forward" in forward.__code__.co_names

    def before(self, module: nn.Module) -> Callable[[Any], None]:
        if unwrapped(module) is not module:
            self.in_wrapper, self.was_listening = True, self.pause()
            return self._after_wrapper
        if self.in_wrapper and self.was_listening:
            self.listen()
        return partial(self._after_method, module, _own_forward(module))

    def _after_method(self, module: nn.Module, forward: FunctionType, result: Any) -> None:
        if _own_forward(module) is forward:
            self.permanent.add(forward)
        if self.in_wrapper:
            self.results, self.was_listening = values_in(result), self.pause()

    def _after_wrapper(self, result: Any) -> None:
        # To find unused parameters, DDP hands on copies of the results.
        for copy, original in zip(values_in(result), self.results, strict=False):
            self.log.alias(copy, original)
        self.in_wrapper, self.results = False, []
        if self.was_listening:
            self.listen()
