"""Lets the user's forward hooks run in a replay, for as long as they only compute and store.

Such a hook changes an output or keeps it, often for the loss. One that calls anything else may
write a log, so it is stopped before that call.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

import gradclinic
from gradclinic.diagnosis.tracing.source_lines import TORCH, is_machinery
from gradclinic.watching.record.sites import is_own

_COMPUTING = (TORCH, gradclinic.__path__[0] + os.sep)
_WRITING = tuple(TORCH + name for name in ("serialization", "utils", "distributed"))
_HOLDERS = (Tensor, torch.Size, list, dict, set, tuple, str)
_MODULES = ("torch", "math", "builtins")


class HookDoesMore(BaseException):
    """No `except Exception` in the hook may swallow it."""


def _code_of(hook: Any) -> CodeType | None:
    while isinstance(hook, partial | MethodType):
        hook = hook.func if isinstance(hook, partial) else hook.__func__
    function = hook if isinstance(hook, FunctionType) else type(hook).__call__
    return getattr(function, "__code__", None)


def is_torchs(hook: Any) -> bool:
    """As for weight norm and pruning, whose hooks are part of the model."""
    code = _code_of(hook)
    return code is not None and is_machinery(code.co_filename)


def is_users(hook: Any) -> bool:
    code = _code_of(hook)
    return code is not None and is_own(code.co_filename)


def names_only_tensor_methods(hook: Any) -> bool:
    """Like the one that makes an embedding's output require grad. A module may have a `log` too."""
    if type(hook) is not FunctionType or hook.__closure__ or hook.__defaults__:
        return False
    code = hook.__code__
    if hook.__kwdefaults__ or any(isinstance(item, CodeType) for item in code.co_consts):
        return False
    return all(hasattr(Tensor, name) and name not in hook.__globals__ for name in code.co_names)


def confined(hook: Any, refuse: Callable[[], None]) -> Callable[..., Any]:
    """The hook, but `refuse` is called in place of any call in it that may leave a trace."""
    code = _code_of(hook)
    own = {code, *(c for c in code.co_consts if isinstance(c, CodeType))} if code else set()

    def check(frame: FrameType, event: str, callee: Any) -> None:
        if event == "call" and frame.f_back and frame.f_back.f_code in own:
            file = frame.f_code.co_filename
            computes = file.startswith(_COMPUTING) and not file.startswith(_WRITING)
            if not (computes or frame.f_code in own):
                raise HookDoesMore
        elif event == "c_call" and frame.f_code in own and not _is_harmless(callee):
            raise HookDoesMore

    def run(*args: Any, **kwargs: Any) -> Any:
        earlier = sys.getprofile()
        sys.setprofile(check)
        try:
            return hook(*args, **kwargs)
        except HookDoesMore:
            return refuse()
        finally:
            sys.setprofile(earlier)

    return run


def _is_harmless(builtin: Any) -> bool:
    home = str(getattr(builtin, "__module__", "")).partition(".")[0]
    return isinstance(getattr(builtin, "__self__", None), _HOLDERS) or home in _MODULES
