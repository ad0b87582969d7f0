"""Reads the user's source for a test which shows that an absence is planned.

A run may end before a step is due or a window is full, and a script may drop a bad batch.
"""

import ast
from collections.abc import Iterator

from gradclinic.watching.record.sites import CallSite, visible_variables
from gradclinic.watching.record.syntax import (
    calls_of,
    last_name,
    loops_around,
    nodes_of,
    scope_around,
    spans,
    whole_number,
)

_LEAVING = (ast.Break, ast.Raise, ast.Return)
_ORDERINGS = (ast.Gt, ast.GtE, ast.Lt, ast.LtE)


def _tests_in_loop(site: CallSite) -> Iterator[ast.If]:
    """Those of the innermost loop around this line that do not end the loop."""
    for _, loop in loops_around(site)[-1:]:
        for test in (node for node in ast.walk(loop) if isinstance(node, ast.If)):
            parts = list(ast.walk(test))
            if not any(isinstance(part, _LEAVING) or last_name(part) == "exit" for part in parts):
                yield test


def waits_for_a_count(site: CallSite) -> bool:
    """Whether its loop has a part that begins later, as under `if step >= start`."""
    return any(
        isinstance(node, ast.Compare)
        and isinstance(node.ops[0], _ORDERINGS)
        and all(_is_a_counter(side) for side in (node.left, *node.comparators))
        for test in _tests_in_loop(site)
        for node in ast.walk(test.test)
    )


def _is_a_counter(node: ast.expr) -> bool:
    whole = isinstance(node, ast.Constant) and type(node.value) is int and node.value > 0
    return whole or isinstance(node, ast.Name | ast.Attribute)


def skips_bad_losses(site: CallSite) -> bool:
    """Whether its loop tests for inf or NaN, and goes on."""
    names = (last_name(node) for test in _tests_in_loop(site) for node in ast.walk(test.test))
    return not {"isnan", "isinf", "isfinite"}.isdisjoint(names)


def abandons_a_batch(site: CallSite) -> bool:
    """Whether this line handles an exception, or is in a branch that goes on to the next batch."""
    return any(
        isinstance(node, ast.ExceptHandler) or isinstance(node.body[-1], ast.Continue)
        for filename, lineno in site.lines[:1]
        for node in nodes_of(filename)
        if isinstance(node, ast.If | ast.ExceptHandler) and node.body
        if any(spans(statement, lineno) for statement in node.body)
    )


def steps_something_later(step: CallSite) -> bool:
    """Whether a `step()` follows the loop around this one, in a loop of epochs."""
    loops = loops_around(step)
    return any(
        not (filename == loops[-1][0] and spans(loops[-1][1], node.lineno))
        and (filename, node.lineno) not in step.lines
        for filename, loop in loops[:-1]
        for node in calls_of(loop, "step")
    )


def period_of(guard: CallSite) -> int | None:
    """The N of a test such as `i % N == 0` on this line. It is 0 if its value is not found."""
    for filename, lineno in guard.lines[:1]:
        for node in nodes_of(filename):
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod) and spans(node, lineno):
                return whole_number(node.right, visible_variables())
    return None


def longest_kept(name: str, filled: CallSite, owner: object) -> int:
    """The length beyond which the code that fills this list trims it. It is 0 if none is found."""
    if not filled:
        return 0
    known = visible_variables() | ({} if owner is None else {"self": owner})
    loops = [loop for _, loop in loops_around(CallSite(filled.lines[:1]))]
    filename, lineno = filled.lines[0]
    classes = [n for n in nodes_of(filename) if isinstance(n, ast.ClassDef) and spans(n, lineno)]
    # Any method may trim an attribute. A variable must be trimmed in the loop that fills it.
    scope = (*classes[-1:] * (owner is not None), *loops, scope_around(filename, lineno))[0]
    limits = (
        whole_number(limit, known)
        for node in ast.walk(scope)
        for limit in _limits_set_by(node, name)
    )
    return max(limits, default=0)


def _limits_set_by(statement: ast.AST, name: str) -> Iterator[ast.expr]:
    """The N of `if len(name) > N: name.pop(0)`, or of `name = name[-N:]`."""
    if isinstance(statement, ast.If | ast.While) and isinstance(statement.test, ast.Compare):
        left, inside = statement.test.left, (n for s in statement.body for n in ast.walk(s))
        measured = isinstance(left, ast.Call) and last_name(left) == "len" and left.args
        if measured and last_name(measured[0]) == name and any(_trims(n, name) for n in inside):
            yield statement.test.comparators[0]
    elif _trims(statement, name):
        for part in (node for node in ast.walk(statement) if isinstance(node, ast.Slice)):
            end = part.upper if isinstance(statement, ast.Delete) else part.lower
            if isinstance(end, ast.UnaryOp):
                yield end.operand


def _trims(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in ("pop", "popleft") and last_name(node.value) == name
    targets = node.targets if isinstance(node, ast.Assign | ast.Delete) else []
    sliced = isinstance(getattr(node, "value", node), ast.Subscript | ast.Delete)
    return sliced and name in map(last_name, targets)
