"""Reads the user's source for a statement that does nothing, or that stands in the wrong place."""

import ast
import inspect
import linecache
from collections.abc import Iterator

from torch import Tensor

from gradclinic.watching.record.sites import (
    NOWHERE,
    CallSite,
    Line,
    is_own,
    site_at,
    visible_variables,
)
from gradclinic.watching.record.statements import codes_of
from gradclinic.watching.record.syntax import (
    calls_of,
    last_name,
    loops_around,
    nodes_of,
    scope_around,
    spans,
    whole_number,
)

# Methods that give a new tensor, and have a twin that works in place.
COPYING = frozenset(
    name[:-1] for name in dir(Tensor) if name.endswith("_") and name[:-1] in dir(Tensor)
)


def _near(site: CallSite) -> Iterator[tuple[str, ast.AST]]:
    """All that is in the functions through which the script came here, innermost first."""
    for filename, lineno in site.lines:
        nodes = [
            node for node in ast.walk(scope_around(filename, lineno)) if hasattr(node, "lineno")
        ]
        nodes.sort(key=lambda node: abs(getattr(node, "lineno", 0) - lineno))
        yield from ((filename, node) for node in nodes)


def named_but_not_called(near: CallSite, *methods: str) -> CallSite:
    """A statement such as `optimizer.step`, without its brackets."""
    for filename, node in _near(near):
        bare = isinstance(node, ast.Expr) and isinstance(node.value, ast.Attribute)
        if isinstance(node, ast.Expr) and bare and last_name(node.value) in methods:
            return site_at((filename, node.lineno))
    return NOWHERE


def _dropped_method(node: ast.AST) -> str:
    call = node.value if isinstance(node, ast.Expr) else None
    if not isinstance(call, ast.Call) or any(item.arg == "out" for item in call.keywords):
        return ""
    return (
        last_name(call)
        if isinstance(call.func, ast.Attribute) and last_name(call) in COPYING
        else ""
    )


def drops_copy(line: Line, method: str) -> bool:
    """Whether the statement there is `x.method(...)` on a `.grad` or `.data`, and keeps nothing."""
    if not any(word in linecache.getline(*line) for word in (".grad", ".data")):
        return False  # a healthy run need not have its files parsed
    return any(
        isinstance(node, ast.Expr)
        and node.lineno == line[1]
        and _dropped_method(node) == method
        and any(getattr(part, "attr", "") in ("grad", "data") for part in ast.walk(node))
        for node in nodes_of(line[0])
    )


def update_that_misses(optimizer: object) -> CallSite:
    """In its own `step`, a new value that is dropped, or given to a name that is not used again."""
    code = getattr(inspect.unwrap(type(optimizer).step), "__code__", None)  # type: ignore[attr-defined]
    if code is None or not is_own(code.co_filename):
        return NOWHERE
    last = max(line or 0 for *_, line in code.co_lines())
    scope = scope_around(code.co_filename, last)
    for loop in reversed([node for node in ast.walk(scope) if isinstance(node, ast.For)]):
        walked = {last_name(node) for node in ast.walk(loop.target)} - {""}
        for node in ast.walk(loop):
            rebinds = isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") in walked
            if isinstance(node, ast.stmt) and (rebinds or _dropped_method(node)):
                return site_at((code.co_filename, node.lineno))
    return NOWHERE


def _subjects(call: ast.Call) -> set[str]:
    """The optimiser is before the dot, or is the argument, as in `scaler.step(optimizer)`."""
    return {ast.unparse(node) for node in (getattr(call.func, "value", call.func), *call.args[:1])}


def clear_that_comes_later(step: CallSite) -> CallSite:
    """For a step in every turn of a loop, where its optimiser is cleared only now and then.

    That is the `zero_grad` itself if it follows the loop, and the step if it is under an `if`.
    """
    loops = loops_around(step)
    if not loops or loops[-1][0] != step.lines[0][0]:
        return NOWHERE
    (filename, loop), lineno = loops[-1], step.lines[0][1]
    names = {n for call in calls_of(loop, "step") if spans(call, lineno) for n in _subjects(call)}
    clears = [
        c for c in calls_of(scope_around(filename, lineno), "zero_grad") if _subjects(c) & names
    ]
    if inside := [call for call in clears if spans(loop, call.lineno)]:
        periodic = all(_counted(loop, call.lineno) for call in inside)
        return step if periodic and not _counted(loop, lineno) else NOWHERE
    outer = [call for call in clears if len(loops) > 1 and spans(loops[-2][1], call.lineno)]
    return site_at((filename, outer[0].lineno)) if outer else NOWHERE


def is_under_a_test(site: CallSite, backward: CallSite) -> bool:
    """Whether it is in the same loop as this backward pass, under an `if` that the pass is not."""
    loops = loops_around(site)
    if not (site and loops and loops == loops_around(backward)):
        return False
    (filename, lineno), (other, beside) = site.lines[0], backward.lines[0]
    tests = (node for node in nodes_of(filename) if isinstance(node, ast.If))
    return filename == other and any(spans(n, lineno) and not spans(n, beside) for n in tests)


def _counted(loop: ast.AST, lineno: int) -> list[ast.If]:
    """The tests of a remainder under which this line stands."""
    tests = (node for node in ast.walk(loop) if isinstance(node, ast.If) and spans(node, lineno))
    return [n for n in tests if any(isinstance(part, ast.Mod) for part in ast.walk(n.test))]


def guard_of_step(backward: CallSite, counting: bool = False) -> CallSite:
    """The `if` that guards the only step in the loop around this backward pass.

    If it must be `counting`, its test is an equality, and no switch for a pass that only measures.
    """
    for filename, loop in loops_around(backward)[-1:]:
        guards = [
            node
            for node in ast.walk(loop)
            if isinstance(node, ast.If)
            and calls_of(node, "step")
            and not calls_of(node, "backward")
            if not counting or _is_a_count(node.test)
        ]
        if guards and len(calls_of(guards[0], "step")) == len(calls_of(loop, "step")):
            return site_at((filename, guards[0].lineno))
    return NOWHERE


def skip_after(backward: CallSite) -> CallSite:
    """A `continue` between this backward pass and its step, for a number that is too large."""
    for filename, loop in loops_around(backward)[-1:]:
        for node in ast.walk(loop):
            if isinstance(node, ast.If) and node.body and isinstance(node.body[-1], ast.Continue):
                large = any(isinstance(part, ast.Gt | ast.GtE) for part in ast.walk(node.test))
                if large and (filename, node.lineno) > backward.lines[0]:
                    return site_at((filename, node.body[-1].lineno))
    return NOWHERE


def _is_a_count(test: ast.expr) -> bool:
    parts = list(ast.walk(test))
    named = any(type(getattr(part, "value", None)) is str for part in parts)
    return not named and any(isinstance(part, ast.Eq) for part in parts)


def mentions_gradient(line: Line) -> bool:
    nodes = (node for node in nodes_of(line[0]) if isinstance(node, ast.Attribute))
    return any(node.attr == "grad" and node.lineno == line[1] for node in nodes)


def call_in_loop(site: CallSite, function: str) -> CallSite:
    """The last call of this function in the innermost loop around a line."""
    calls = [
        (file, c.lineno) for file, loop in loops_around(site)[-1:] for c in calls_of(loop, function)
    ]
    return site_at(max(calls)) if calls else NOWHERE


def flag_set_before(site: CallSite) -> CallSite:
    """The last statement in this line's loop, and before it, that switches `requires_grad` on."""
    found = [
        (filename, node.lineno)
        for filename, loop in loops_around(site)[-1:]
        for node in ast.walk(loop)
        if isinstance(node, ast.Attribute | ast.keyword)
        if getattr(node, "attr", getattr(node, "arg", "")) in ("requires_grad", "requires_grad_")
        if (filename, node.lineno) <= site.lines[0]
    ]
    return site_at(max(found)) if found else NOWHERE


def assigned_before_loop(site: CallSite) -> bool:
    """Whether the name that this line assigns starts at a constant before its loop."""
    filename, lineno = site.lines[0]
    start = loops_around(site)[-1][1].lineno
    nodes = [n for n in ast.walk(scope_around(filename, lineno)) if isinstance(n, ast.Assign)]
    names = {last_name(node.targets[0]) for node in nodes if spans(node, lineno)}
    constants = (n for n in nodes if n.lineno < start and isinstance(n.value, ast.Constant))
    return any(last_name(node.targets[0]) in names for node in constants)


def divisors_on(lines: set[Line]) -> list[int]:
    """The whole numbers by which these lines divide."""
    known = visible_variables()
    divisors = [
        node.right if isinstance(node, ast.BinOp) else node.value
        for filename, lineno in lines
        for node in nodes_of(filename)
        if isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.Div)
        if spans(node, lineno)
    ]
    return [value for node in divisors if (value := whole_number(node, known))]


def multiplies_by_zero(line: Line) -> bool:
    """Whether a product on this line has the constant 0 for a factor."""
    return any(
        isinstance(factor, ast.Constant) and factor.value == 0
        for node in nodes_of(line[0])
        if isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.Mult)
        if spans(node, line[1])
        for factor in ast.iter_child_nodes(node)
    )


def called_in_place_of(module: object, idle: str, twins: set[str]) -> CallSite:
    """Where a module that never names its `idle` part calls one of that one's twins again."""
    for code in (code for code in codes_of([module]) if is_own(code.co_filename)):
        nodes = [node for node in nodes_of(code.co_filename) if isinstance(node, ast.Attribute)]
        if any(node.attr == idle and isinstance(node.ctx, ast.Load) for node in nodes):
            return NOWHERE
        method = scope_around(code.co_filename, max(line or 0 for *_, line in code.co_lines()))
        for twin in sorted(twins):
            calls = sorted(calls_of(method, twin), key=lambda call: call.lineno)
            # Outside `forward`, two calls with different arguments are those of a siamese pair.
            copied = len({ast.unparse(call) for call in calls}) == 1
            if len(calls) == 2 and (copied or code.co_name == "forward"):
                return site_at((code.co_filename, calls[1].lineno))
    return NOWHERE
