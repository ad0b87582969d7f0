"""Parses the user's files, without the branches that a fixed flag switches off."""

import argparse
import ast
import inspect
import linecache
import sys
from collections import Counter
from functools import lru_cache
from typing import Any

from gradclinic.watching.record.sites import CallSite

Loop = ast.For | ast.While


@lru_cache(maxsize=16)
def nodes_of(filename: str) -> list[ast.AST]:
    """Breadth first, so the module comes first."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return []
    return list(ast.walk(_Settled(tree, _globals_of(filename)).visit(tree)))


def _globals_of(filename: str) -> dict[str, Any]:
    scopes = (vars(m) for m in list(sys.modules.values()) if type(m) is type(sys))
    return next((scope for scope in scopes if scope.get("__file__") == filename), {})


class _Settled(ast.NodeTransformer):
    """A flag is a global, or a command-line option, that holds a bool and is assigned just once."""

    def __init__(self, tree: ast.Module, values: dict[str, Any]) -> None:
        self.values = values
        self.stores = Counter(
            node.arg if isinstance(node, ast.arg) else last_name(node)
            for node in ast.walk(tree)
            if isinstance(node, ast.arg) or isinstance(getattr(node, "ctx", None), ast.Store)
        )
        top = (t for node in tree.body if isinstance(node, ast.Assign) for t in node.targets)
        self.once = {t.id for t in top if isinstance(t, ast.Name) and self.stores[t.id] == 1}

    def _value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return not value if type(value := self._value(node.operand)) is bool else None
        if isinstance(node, ast.BoolOp):
            decisive, values = isinstance(node.op, ast.Or), list(map(self._value, node.values))
            if all(value is (not decisive) for value in values):
                return not decisive
            return decisive if values[0] is decisive else None
        if isinstance(node, ast.Attribute) and not self.stores[node.attr]:
            options = self._value(node.value)
            return vars(options).get(node.attr) if type(options) is argparse.Namespace else None
        return (
            self.values.get(node.id)
            if isinstance(node, ast.Name) and node.id in self.once
            else None
        )

    def visit_If(self, node: ast.If | ast.IfExp) -> Any:
        self.generic_visit(node)
        if type(flag := self._value(node.test)) is not bool:
            return node
        return node.body if flag else node.orelse

    visit_IfExp = visit_If


def last_name(node: ast.AST) -> str:
    while isinstance(node, ast.Subscript | ast.Call | ast.Starred):
        node = node.func if isinstance(node, ast.Call) else node.value
        if isinstance(node, ast.Attribute) and node.attr in ("setdefault", "get"):
            node = node.value
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")


def whole_number(node: ast.AST | None, known: dict[str, Any]) -> int:
    """The value of a constant, a name or an attribute. It is 0 if that is no known integer."""
    return value if type(value := _value_of(node, known)) is int else 0


def _value_of(node: ast.AST | None, known: dict[str, Any]) -> object:
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value_of(node.value, known), node.attr, None)
    if isinstance(node, ast.Name):
        return known.get(node.id)
    return node.value if isinstance(node, ast.Constant) else None


def calls_of(scope: ast.AST, method: str) -> list[ast.Call]:
    return [n for n in ast.walk(scope) if isinstance(n, ast.Call) and last_name(n) == method]


def spans(node: ast.stmt | ast.expr, lineno: int) -> bool:
    return node.lineno <= lineno <= (node.end_lineno or 0)


def loops_around(site: CallSite) -> list[tuple[str, Loop]]:
    """Through all the calls that led there, outermost first."""
    return [
        (filename, node)
        for filename, lineno in reversed(site.lines)
        for node in nodes_of(filename)
        if isinstance(node, Loop) and spans(node, lineno) and node.body
        if lineno >= node.body[0].lineno
    ]


def is_outside_loop(site: CallSite, inner: CallSite) -> bool:
    """Whether `inner` is in all the loops that `site` is in, and in at least one more."""
    outer, loops = loops_around(site), loops_around(inner)
    return bool(site) and len(outer) < len(loops) and loops[: len(outer)] == outer


def scope_around(filename: str, lineno: int) -> ast.AST:
    """The innermost function, or else the module."""
    nodes = nodes_of(filename)
    around = [n for n in nodes if isinstance(n, ast.FunctionDef) and spans(n, lineno)]
    return (around or nodes[:1] or [ast.Module([], [])])[-1]
