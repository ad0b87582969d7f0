"""Searches the script's variables for the one that keeps an old graph alive."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from gradclinic import torch_compat
from gradclinic.diagnosis.tracing.containers import latest_of
from gradclinic.watching.record.graph import GraphMark, marks_behind
from gradclinic.watching.record.guards import longest_kept
from gradclinic.watching.record.parts import named_parameters, parts_of
from gradclinic.watching.record.sites import NOWHERE, CallSite, is_own, variables
from gradclinic.watching.record.statements import adds_to, codes_of, files_of, statement_storing

MAX_OBJECTS = 20_000
MAX_TENSORS = 400
MAX_ITEMS = 64
MAX_DEPTH = 5
# A window that keeps this many, as a replay buffer does, is as good as unbounded.
LONG = 1000
_TABLES = (dict, OrderedDict, set)
# The `run` of `with watch() as run` leads to more objects than most scripts have.
_OWN_RUN = "gradclinic.watching.run"


@dataclass
class Holder:
    """`names` leads from a variable through attributes. `bounded` if it drops its oldest."""

    names: tuple[str, ...]
    objects: tuple[Any, ...] = ()
    bounded: bool = False
    marks: set[GraphMark] = field(default_factory=set)
    # The number of its newest node.
    age: int = 0
    site: CallSite = NOWHERE
    # Some statement adds to it, and the most marks that lie behind any one of its tensors.
    builds_up: bool = False
    chain: int = 0

    @property
    def path(self) -> str:
        return ".".join(self.names)


def holder_of(
    wanted: Callable[[GraphMark], bool], near: CallSite, roots: Sequence[nn.Module]
) -> Holder | None:
    """The variable behind which lie the most of the wanted marks, and the line that fills it."""
    holders: dict[tuple[str, ...], Holder] = {}
    for tensor, place in computed_tensors(roots):
        if marks := set(filter(wanted, marks_behind(tensor))):
            holder = holders.setdefault(place.names, place)
            holder.marks |= marks
            holder.chain = max(holder.chain, len(marks))
            holder.age = max(holder.age, torch_compat.node_number(tensor.grad_fn))
    if not holders:
        return None
    most = max(len(holder.marks) for holder in holders.values())
    rivals = [holder for holder in holders.values() if len(holder.marks) >= most - 1]

    def feeds_itself(holder: Holder) -> bool:
        return adds_to(holder.names[-1], near, files_of(holder.objects))

    # Whatever is computed from the culprit holds as much as it does, but is newer.
    holder = min(rivals, key=lambda rival: (most > 1 and not feeds_itself(rival), rival.age))
    return locate(holder, near)


def locate(holder: Holder, near: CallSite) -> Holder:
    """Find the line that fills it, and any that trims it."""
    holder.builds_up = adds_to(holder.names[-1], near, files_of(holder.objects))
    in_module = any(isinstance(item, nn.Module) for item in holder.objects)
    names = holder.names[-in_module:]
    holder.site = statement_storing(names[::-1], near, holder.objects)
    owner = holder.objects[-1] if holder.objects else None
    holder.bounded |= 0 < longest_kept(holder.names[-1], holder.site, owner) < LONG
    return holder


def computed_tensors(roots: Sequence[nn.Module]) -> Iterator[tuple[Tensor, Holder]]:
    """The tensors with a graph that the script can reach by name."""
    return islice(_computed_tensors(roots), MAX_TENSORS)


def _computed_tensors(roots: Sequence[nn.Module]) -> Iterator[tuple[Tensor, Holder]]:
    queue = deque((value, Holder((name,)), 0) for name, value in variables() if name != "Out")
    queue.extend((root, Holder((type(root).__name__,)), 0) for root in roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < MAX_OBJECTS:
        item, place, depth = queue.popleft()
        # `type`, unlike `isinstance`, runs none of the object's code.
        kind = type(item)
        if issubclass(kind, Tensor):
            if item.grad_fn is not None:
                yield item, place
            elif item.requires_grad and getattr(item.grad, "grad_fn", None) is not None:
                yield item.grad, Holder((*place.names, "grad"), place.objects)
        elif id(item) not in seen and depth < MAX_DEPTH and _home(kind) != _OWN_RUN:
            seen[id(item)] = item
            queue.extend((part, inner, depth + 1) for part, inner in _parts(item, kind, place))


def _home(kind: type) -> object:
    """A class that generated code makes may have no module."""
    return vars(kind).get("__module__")


def _may_hold(value: Any) -> bool:
    """Most of a module's attributes are settings, or tables with no hook in them."""
    kind = type(value)
    return kind not in (bool, int, float, str, type(None)) and (kind not in _TABLES or bool(value))


def _parts(item: Any, kind: type, place: Holder) -> Iterator[tuple[Any, Holder]]:
    if issubclass(kind, nn.Module):
        for module in parts_of(item):
            registries = torch_compat.registries(module)
            held = (*named_parameters(module, recurse=False), *torch_compat.buffers(module).items())
            for name, value in (*vars(module).items(), *held):
                if name not in registries and _may_hold(value):
                    yield value, Holder((*place.names, name), (*place.objects, module))
    elif issubclass(kind, list | tuple | deque | dict):
        bounded = place.bounded or (issubclass(kind, deque) and (item.maxlen or LONG) < LONG)
        inner = Holder(place.names, place.objects, bounded)
        yield from ((value, inner) for value in list(islice(latest_of(item), MAX_ITEMS)))
    elif issubclass(kind, type):
        own = _home(item) == "__main__" or any(is_own(c.co_filename) for c in codes_of([item]))
        for name, value in list(vars(item).items()) if own else ():
            yield value, Holder((*place.names, name), (*place.objects, item))
    elif not issubclass(kind, ModuleType | FunctionType) and kind.__dictoffset__:
        for name, value in list(object.__getattribute__(item, "__dict__").items()):
            yield value, Holder((*place.names, name), (*place.objects, item), place.bounded)
