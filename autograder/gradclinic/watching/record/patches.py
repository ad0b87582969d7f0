"""Puts the watch's calls around torch's own, and takes them away again."""

import functools
import logging
import threading
import time
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

from gradclinic import torch_compat

log = logging.getLogger(__name__)

# Is given a call's arguments, and may return a function to be given its result.
Before = Callable[..., Callable[[Any], object] | None]
# The result of a call that raised.
RAISED = object()
PATIENCE = 5.0


class Patches:
    """Whatever goes wrong in a handler is passed to `on_error`, and never to the script."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self.on_error = on_error
        self.undo: list[Callable[[], Any]] = []
        self.active, self.compiler = True, torch_compat.compiler_was_used()
        # The threads that are running the watch's own code, whose calls are no events.
        self.busy: set[int] = set()

    def call(self, handler: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (thread := threading.get_ident()) in self.busy:
            return None
        self.busy.add(thread)
        try:
            return handler(*args, **kwargs) if self.active else None
        except Exception as error:
            log.debug("a handler of the watch failed", exc_info=True)
            self.on_error(error)
            return None
        finally:
            self.busy.discard(thread)

    def stop(self) -> None:
        """Start no more handlers, and let those on other threads finish."""
        self.active, deadline = False, time.monotonic() + PATIENCE
        self.busy.discard(threading.get_ident())
        while self.busy and time.monotonic() < deadline:
            time.sleep(0.001)

    def guarded(self, handler: Callable[..., Any]) -> Callable[..., Any]:
        def hook(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return None
            return self.call(handler, *args, **kwargs)

        return self._uncompiled(hook)

    def _uncompiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compiler.disable(function) if self.compiler else function

    def around(
        self,
        owner: Any,
        name: str,
        before: Before,
        traceable: bool = False,
        skip: Callable[[], bool] = bool,
    ) -> None:
        """The compiler may trace through a `traceable` function, and then it is no event."""
        watched = self._watched(getattr(owner, name), before, skip)
        self.replace(owner, name, watched if traceable else self._uncompiled(watched))

    def around_forward(self, kind: type[Any], before: Before, skip: Callable[[], bool]) -> None:
        """TorchScript reads the original's source, and looks its names up in the stand-in."""
        original = kind.forward
        if isinstance(original, FunctionType):
            watched = self._watched(original, before, skip)
            moved = FunctionType(
                watched.__code__, original.__globals__, closure=watched.__closure__
            )
            self.replace(kind, "forward", functools.update_wrapper(moved, original))

    def _watched(self, original: Any, before: Before, skip: Callable[[], bool]) -> Any:
        """What it gives uses no global, so that it can be moved to another module."""
        is_compiling, raised = torch.compiler.is_compiling, RAISED

        def watched(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or skip():
                return original(*args, **kwargs)
            after, result = self.call(before, *args, **kwargs), raised
            try:
                result = original(*args, **kwargs)
                return result
            finally:
                if after:
                    self.call(after, result)

        return functools.update_wrapper(watched, original)

    def around_custom_functions(self, before: Before) -> None:
        """`before` is given the `autograd.Function` subclass, and then the arguments of `apply`."""
        native = torch_compat.native_apply()
        holder = SimpleNamespace(apply=lambda cls, /, *a, **k: native.__get__(None, cls)(*a, **k))
        self.around(holder, "apply", before, traceable=True)
        self.replace(torch_compat.apply_patch_points()[0], "apply", classmethod(holder.apply))

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        inherited, original = name not in vars(owner), vars(owner).get(name)

        def restore() -> None:
            # Someone else's patch may lie on top. Ours then stays beneath it, and does nothing.
            if vars(owner).get(name) is replacement:
                delattr(owner, name) if inherited else setattr(owner, name, original)

        setattr(owner, name, replacement)
        self.undo.append(restore)

    def remove(self) -> None:
        while self.undo:
            self.undo.pop()()
