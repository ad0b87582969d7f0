"""Sees through a call that is sent to another method, as Lightning sends `training_step` via DDP.

The module's `forward` is replaced for that one call, so the call could never be made again. What
the method does is recorded in its place, as if the script had done it.
"""

from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from gradclinic.watching.record.models import unwrapped
from gradclinic.watching.replay.nested import values_in

if TYPE_CHECKING:
    from gradclinic.watching.replay.recorder import Recorder


def is_redirected(module: nn.Module) -> bool:
    """Whether its `forward` is a stand-in that will put the real one back."""
    forward = vars(unwrapped(module)).get("forward")
    return type(forward) is FunctionType and "forward" in forward.__code__.co_names


class Redirection:
    """Keeps the recorder off while the wrapper's own code runs."""

    def __init__(self, recorder: "Recorder") -> None:
        self.recorder, self.in_wrapper, self.was_listening = recorder, False, False
        self.results: list[Tensor] = []

    def before(self, module: nn.Module) -> Callable[[Any], None]:
        if unwrapped(module) is not module:
            self.in_wrapper, self.was_listening = True, self.recorder.pause()
            return self._after_wrapper
        if self.in_wrapper and self.was_listening:
            self.recorder.listen()
        return self._after_method

    def _after_method(self, result: Any) -> None:
        if self.in_wrapper:
            self.results, self.was_listening = values_in(result), self.recorder.pause()

    def _after_wrapper(self, result: Any) -> None:
        # To find unused parameters, DDP hands on copies of the results.
        for copy, original in zip(values_in(result), self.results, strict=False):
            self.recorder.log.alias(copy, original)
        self.in_wrapper, self.results = False, []
        if self.was_listening:
            self.recorder.listen()
