"""Every private or version-dependent name of torch that this package uses.

Each name is looked up inside a function, so importing this module never fails. Each function is
registered with the features that need it, together with a probe: a small real use of it. A feature
runs its probes before it starts, and says what this torch lacks instead of failing half-way.
"""

import logging
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)
_Function = TypeVar("_Function", bound=Callable[..., Any])


class UnsupportedTorch(RuntimeError):
    """This torch lacks a private name that a feature needs."""


class Feature:
    """A part of this package that works only if torch has certain private names."""

    def __init__(self) -> None:
        self.probes: dict[str, Callable[[], Any]] = {}

    def needs(
        self, name: str, probe: Callable[[Any], Any] = lambda function: function()
    ) -> Callable[[_Function], _Function]:
        """Register the function that uses `name`. `probe(function)` must raise if it is gone."""

        def register(function: _Function) -> _Function:
            self.probes[name] = partial(probe, function)
            return function

        return register

    def missing(self) -> list[str]:
        names = []
        for name, probe in self.probes.items():
            try:
                probe()
            except Exception as error:
                log.info("torch %s lacks %s: %r", torch.__version__, name, error)
                names.append(name)
        return names

    def require(self) -> None:
        if names := self.missing():
            raise UnsupportedTorch(f"torch {torch.__version__} lacks {', '.join(names)}")


DIAGNOSIS, SIMULATED_GPU, GRAPH_ORDER, PRECISION_SWITCHES = (Feature() for _ in range(4))


@cache
def _handwritten() -> Callable[[Tensor], Tensor]:
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)

    return lambda x: Double.apply(x)


def _example(operation: Callable[[Tensor], Tensor] = torch.sin) -> Any:
    """A small result with a `grad_fn`, for a probe."""
    with torch.inference_mode(False), torch.enable_grad():
        return operation(torch.zeros(1, device="cpu", requires_grad=True))


@DIAGNOSIS.needs("Tensor._version", lambda f: f(_example()))
def version(tensor: Tensor) -> int:
    """How often the tensor's memory has been written in place."""
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor has none
        return 0


@DIAGNOSIS.needs("torch.autograd._unsafe_preserve_version_counter", lambda f: f(_example())())
def version_restorer(tensor: Tensor) -> Callable[[], None]:
    """Return a function that sets the tensor's version back to what it is now."""
    counter = torch.autograd._unsafe_preserve_version_counter(tensor)
    return partial(counter.__exit__, None, None, None)


@DIAGNOSIS.needs("Tensor._is_view", lambda f: f(_example()))
def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


@DIAGNOSIS.needs("Tensor._backward_hooks", lambda f: f(_example()))
def gradient_hooks(tensor: Tensor) -> dict[int, Any] | None:
    """The dict, not a copy, that `register_hook` fills."""
    return tensor._backward_hooks


@DIAGNOSIS.needs("Tensor._post_accumulate_grad_hooks", lambda f: f(_example()))
def accumulation_hooks(tensor: Tensor) -> dict[int, Any] | None:
    """The dict, not a copy, that `register_post_accumulate_grad_hook` fills."""
    return tensor._post_accumulate_grad_hooks


@DIAGNOSIS.needs("UntypedStorage._cdata", lambda f: f(_example().untyped_storage()))
def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata


@DIAGNOSIS.needs("StorageWeakRef", lambda f: f(_example().untyped_storage()))
def reserve_storage_id(storage: torch.UntypedStorage) -> object:
    """While the result lives no other storage gets this id, though the memory can be freed."""
    return torch.multiprocessing.reductions.StorageWeakRef(storage)


@DIAGNOSIS.needs("torch._C._autograd._get_sequence_nr")
def next_node_number() -> int:
    """The number that autograd will give to the next node made on this thread."""
    return torch._C._autograd._get_sequence_nr()


@DIAGNOSIS.needs("Node._sequence_nr", lambda f: f(_example().grad_fn))
@GRAPH_ORDER.needs("Node._sequence_nr", lambda f: f(_example().grad_fn))
def node_number(node: Any) -> int:
    return node._sequence_nr()


@DIAGNOSIS.needs("Node._saved_self", lambda f: f(_example().grad_fn)[0])
def saved_attributes(node: Any) -> list[str]:
    """The attributes under which a built-in node keeps what it saved for the backward pass."""
    return [name for name in dir(node) if name.startswith("_saved_")]


@DIAGNOSIS.needs("FunctionCtx._forward_cls", lambda f: f(_example(_handwritten()).grad_fn))
def function_of(ctx: Any) -> Any:
    """The `autograd.Function` subclass to which a `ctx` belongs."""
    return ctx._forward_cls


@DIAGNOSIS.needs("torch._C._FunctionBase")
def native_apply() -> Any:
    """The C++ class method in which every `Function.apply` ends."""
    return vars(torch._C._FunctionBase)["apply"]


@DIAGNOSIS.needs("torch.autograd.function._SingleLevelFunction or BackwardCFunction")
def apply_patch_points() -> tuple[type, type | None]:
    """The class on which to replace `apply`, and the class of `ctx` if that is not enough.

    Before torch 2.14, `Function.apply` is Python that ends in `super().apply`, so a patch on its
    base class catches every call. From 2.14 it is C++, and an alias bound earlier escapes a patch.
    """
    module = torch.autograd.function
    if _apply_is_native():
        return module.Function, module.BackwardCFunction
    return module._SingleLevelFunction, None


@cache  # since the answer changes while `apply` is patched
def _apply_is_native() -> bool:
    return vars(torch.autograd.Function)["apply"] is native_apply()


@DIAGNOSIS.needs("torch.utils.checkpoint.CheckpointFunction")
def reentrant_checkpoint() -> type:
    """The `autograd.Function` behind `checkpoint(..., use_reentrant=True)`."""
    from torch.utils.checkpoint import CheckpointFunction

    return CheckpointFunction


@DIAGNOSIS.needs("Module._parameters, _buffers and _modules", lambda f: f(nn.Module()))
def registries(module: nn.Module) -> dict[str, Any]:
    """The containers of a module's parameters, buffers and children, by attribute name."""
    return {name: getattr(module, name) for name in ("_parameters", "_buffers", "_modules")}


@DIAGNOSIS.needs("Module._buffers", lambda f: f(nn.Module()))
def buffers(module: nn.Module) -> Any:
    return module._buffers


@DIAGNOSIS.needs("Module._backward_hooks", lambda f: f(nn.Module()))
def module_backward_hook_dicts(module: nn.Module) -> list[dict[int, Any]]:
    """The dicts, not copies, that a module's backward hooks and backward pre-hooks are kept in."""
    return [module._backward_hooks, module._backward_pre_hooks]


def module_backward_hooks(module: nn.Module) -> list[Any]:
    return [hook for hooks in module_backward_hook_dicts(module) for hook in hooks.values()]


def has_hooks(module: nn.Module) -> bool:
    """Whether it has a forward or backward hook. A kind that this torch hides counts as none."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(getattr(module, kind, None) for kind in kinds)


@DIAGNOSIS.needs("Module._call_impl", lambda _: nn.Module._call_impl)
def is_module_call(frame: FrameType) -> bool:
    """Whether this frame is torch calling a module, which is then its local `self`."""
    return frame.f_code.co_name == "_call_impl"


@DIAGNOSIS.needs("torch._C._set_grad_enabled", lambda _: torch._C._set_grad_enabled)
def is_grad_switch(name: str) -> bool:
    """Whether a function mode has been handed the call that `no_grad` and the like make."""
    return name == "_set_grad_enabled"


def ignored_by_ddp(wrapper: Any) -> set[str]:
    """The names, in the wrapped model, of the parameters that DDP neither copies nor averages."""
    return set(getattr(wrapper, "parameters_to_ignore", ()))


def gathered_by(function: type, args: tuple[Any, ...]) -> tuple[Tensor, Any] | None:
    """The tensor and the group, if this is the Function of `torch.distributed.nn.all_gather`."""
    name = f"{function.__module__}.{function.__name__}"
    gathers = name == "torch.distributed.nn.functional._AllGather" and len(args) == 2
    return (args[1], args[0]) if gathers and isinstance(args[1], Tensor) else None


@DIAGNOSIS.needs("torch._C._are_functorch_transforms_active")
def inside_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


@DIAGNOSIS.needs("torch._ops", lambda f: (f(torch.ops.aten.sin), f(torch.ops.aten.sin.default)))
def operator_namespace(function: Any) -> str | None:
    """The NAMESPACE of a `torch.ops.NAMESPACE.name`, and None for any other function."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return function._qualified_op_name.partition("::")[0]
    return function.namespace if isinstance(function, torch._ops.OpOverload) else None


@DIAGNOSIS.needs("torch.utils._pytree.tree_map_only", lambda f: f(abs, [1]))
def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Copy nested containers, of any type that torch knows, with each tensor replaced."""
    return torch.utils._pytree.tree_map_only(Tensor, function, tree)


@DIAGNOSIS.needs("torch.utils._pytree.tree_leaves", lambda f: f([1]))
def tensor_leaves(tree: Any) -> list[Tensor]:
    """The tensors that `map_tensors` visits, in its order."""
    return [leaf for leaf in torch.utils._pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


@DIAGNOSIS.needs("torch.compiler.set_stance", lambda _: torch.compiler.set_stance)
def compilation_off() -> AbstractContextManager[Any]:
    """Run `torch.compile`d code eagerly. Never imports the compiler, which takes seconds."""
    return torch.compiler.set_stance("force_eager") if compiler_loaded() else nullcontext()


def compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_compiled_call(frame: FrameType) -> bool:
    """Whether this frame is the wrapper that `torch.compile` returned."""
    return frame.f_code.co_qualname.startswith("_TorchDynamoContext.__call__.<locals>.")


@DIAGNOSIS.needs("torch._C.DisableTorchFunction")
@SIMULATED_GPU.needs("torch._C.DisableTorchFunction")
def function_modes_off() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


@SIMULATED_GPU.needs("torch._C._nn._parse_to", lambda _: torch._C._nn._parse_to)
def is_module_move(name: str) -> bool:
    """Whether a function mode has been handed the call with which `Module.to` reads its target."""
    return name == "_parse_to"


@SIMULATED_GPU.needs("torch.utils._python_dispatch.TorchDispatchMode", lambda f: f(None))
def kernel_mode(handle: Callable[[str, Any, Any, Any], Any]) -> AbstractContextManager[Any]:
    """A block in which each kernel is run by `handle(name, kernel, args, kwargs)`."""
    from torch.utils._python_dispatch import TorchDispatchMode

    mode = _kernel_mode_class(TorchDispatchMode)()
    mode.handle = handle
    return mode


@cache
def _kernel_mode_class(base: Any) -> Any:
    class KernelMode(base):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or the first use would spend seconds importing the compiler

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self.handle(func.overloadpacket.__name__, func, args, kwargs or {})

    return KernelMode


@PRECISION_SWITCHES.needs("torch._C._get_fp32_precision_getter", lambda f: f("generic", "all"))
def fp32_precision(backend: str, operation: str) -> str:
    """Read one of the `fp32_precision` switches, which came with torch 2.9."""
    return torch._C._get_fp32_precision_getter(backend, operation)


@PRECISION_SWITCHES.needs(
    "torch._C._set_fp32_precision_setter", lambda _: torch._C._set_fp32_precision_setter
)
def set_fp32_precision(backend: str, operation: str, value: str) -> None:
    """The public attributes will not do: `mkldnn.fp32_precision` sets the generic switch."""
    torch._C._set_fp32_precision_setter(backend, operation, value)


def gradients(roots: list[Tensor], leaves: list[Tensor], upstreams: list[Tensor]) -> Any:
    """`autograd.grad`, without its slow checks that the upstream gradients fit, if torch allows."""
    if _engine_is_open():
        return _run_engine(roots, leaves, upstreams)
    # Given edges and not tensors, torch keeps function modes on inside a hand-written backward.
    starts, ends = ([*map(torch.autograd.graph.get_gradient_edge, t)] for t in (roots, leaves))
    return torch.autograd.grad(starts, ends, upstreams, allow_unused=True)


def _run_engine(roots: list[Tensor], leaves: list[Tensor], upstreams: list[Tensor]) -> Any:
    return torch.autograd.graph._engine_run_backward(
        tuple(roots), tuple(upstreams), False, False, tuple(leaves), True, accumulate_grad=False
    )


@cache
def _engine_is_open() -> bool:
    try:
        x, unused = (torch.ones((), device="cpu", requires_grad=True) for _ in range(2))
        slope, none = _run_engine([2 * x], [x, unused], [3 * x.detach()])
        return slope.item() == 6 and none is None and x.grad is None
    except Exception:
        log.info("torch %s lacks _engine_run_backward", torch.__version__, exc_info=True)
        return False


WATCHING = Feature()
WATCHING.needs("Tensor._version", lambda f: f(_example()))(version)
WATCHING.needs("Tensor._backward_hooks", lambda f: f(_example()))(gradient_hooks)
WATCHING.needs("torch._C._are_functorch_transforms_active")(inside_func_transform)


@WATCHING.needs("torch._foreach_norm", lambda f: f([_example()]))
def norms(tensors: list[Tensor]) -> list[Tensor]:
    """The norm of each of some tensors of one device and dtype, in few kernels."""
    narrow = tensors[0].dtype in (torch.float16, torch.bfloat16)
    return list(torch._foreach_norm(tensors, 2, dtype=torch.float32 if narrow else None))


@WATCHING.needs("torch._C._has_storage", lambda f: f(_example()))
def has_storage(tensor: Tensor) -> bool:
    """False inside `vmap` and the other transforms."""
    return torch._C._has_storage(tensor)


def multiplies_a_dense_input(node: Any) -> bool:
    """For the node of `mm`. It knows only if the input has a graph, and unpacks no tensor."""
    try:
        return bool(node._saved_self_sym_strides)
    except (AttributeError, RuntimeError):
        return False


@WATCHING.needs("torch._foreach_mul", lambda f: f([_example()]))
def float_copies(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_mul(tensors, 1)) if tensors else []


@WATCHING.needs("clip_grad._clip_grads_with_norm_", lambda f: getattr(*f()))
def norm_clipping_point() -> tuple[Any, str]:
    """The function in which `clip_grad_norm_` ends, under whatever name it was imported."""
    return nn.utils.clip_grad, "_clip_grads_with_norm_"


@WATCHING.needs("torch.overrides._get_current_function_mode_stack")
def function_modes() -> list[Any]:
    """This thread's function modes, innermost last."""
    return torch.overrides._get_current_function_mode_stack()


@WATCHING.needs("torch.overrides._pop_mode", lambda _: torch.overrides._pop_mode)
def remove_function_mode(mode: Any) -> None:
    """Take a mode that is on this thread's stack off it, wherever in it it lies."""
    above = []
    while (other := torch.overrides._pop_mode()) is not mode:
        above.append(other)
    for other in reversed(above):
        torch.overrides._push_mode(other)


def is_default_device_mode(mode: Any) -> bool:
    """Whether `set_default_device` made it. That one keeps to the bottom of the stack."""
    return mode is getattr(getattr(torch, "_GLOBAL_DEVICE_CONTEXT", None), "device_context", None)


def hook_tables(module: nn.Module | None, backward: bool = True) -> list[dict[int, Any]]:
    """The dicts, not copies, of a module's hooks, or with None of the hooks on all modules."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    wanted = kinds if backward else kinds[:2]
    owner, prefix = (nn.modules.module, "_global") if module is None else (module, "")
    return [table for kind in wanted if (table := getattr(owner, prefix + kind, None))]


def compiler_was_used() -> bool:
    """Whether `torch.compile` has been called. A torch that hides it counts as no."""
    patcher = getattr(sys.modules.get("torch._dynamo.eval_frame"), "TorchPatcher", None)
    info = getattr(getattr(patcher, "patch", None), "cache_info", None)
    return bool(info and info().currsize)


def default_store() -> Any:
    """The key-value store through which the ranks met, or None if this torch hides it."""
    find = getattr(torch.distributed.distributed_c10d, "_get_default_store", None)
    return find and find()


RANKS = Feature()


@RANKS.needs("distributed_c10d._world", lambda f: f().pg_map)
def process_groups() -> Any:
    """The object in which `torch.distributed` looks up this process's groups."""
    return torch.distributed.distributed_c10d._world


@RANKS.needs("distributed_c10d._new_process_group_helper", lambda f: f(*f(None, None)))
def swap_process_groups(groups: Any, make_group: Any) -> tuple[Any, Any]:
    """Replace that object, and the function behind `new_group`. Returns the old pair."""
    c10d = torch.distributed.distributed_c10d
    old = c10d._world, c10d._new_process_group_helper
    c10d._world, c10d._new_process_group_helper = groups, make_group
    return old


@RANKS.needs("distributed_c10d._register_process_group", lambda f: f())
def group_registry() -> tuple[Any, Any]:
    """The functions that give a group a name by which C++ finds it, and take that away."""
    c10d = torch.distributed.distributed_c10d
    return c10d._register_process_group, c10d._unregister_process_group


def has_communication_hook(ddp: nn.Module) -> bool:
    return bool(getattr(ddp, "_comm_hooks", None))
