"""Checksums of a user's plug-in code, so that a run or a study detects an edit."""

import ast
import contextlib
import importlib.util
import zlib
from collections.abc import Iterable
from pathlib import Path


def hash_plugin_code(references: Iterable[str], *, include_modules: bool = False) -> dict[str, str]:
    """Returns a checksum for each `file.py:name` among `references`.

    With `include_modules`, also for each `package.module:name` that is not an installed library.
    A checksum covers the definition and what it uses in or beside its file, but no comments.
    """
    digests = {}
    for reference in references:
        source, _, name = reference.rpartition(":")
        if source.endswith(".py"):
            digests[reference] = _hash_definition(Path(source).expanduser(), name)
        elif include_modules and (path := _find_user_module(source)):
            digests[reference] = _hash_definition(path, name)
    return digests


def _find_user_module(module: str) -> Path | None:
    with contextlib.suppress(ImportError, ValueError):  # Loading the plug-in reports these.
        spec = importlib.util.find_spec(module)
        if spec and spec.origin and module.partition(".")[0] != "brats_jax":
            path = Path(spec.origin)
            return None if {"site-packages", "dist-packages"} & {*path.parts} else path
    return None


def _hash_definition(path: Path, name: str) -> str:
    used = _find_dependencies(name, _parse_statements(path))
    modules = [alias.name for s in used if isinstance(s, ast.Import) for alias in s.names]
    modules += [s.module for s in used if isinstance(s, ast.ImportFrom) and s.module]
    for module in modules:
        used += _parse_statements(path.parent / f"{module.replace('.', '/')}.py")
    text = "".join(map(ast.unparse, used))
    return f"{zlib.crc32(text.encode()):08x}"


def _find_dependencies(name: str, statements: list[ast.stmt]) -> list[ast.stmt]:
    """Returns the statements that define `name` and, transitively, the names that they use."""
    required = {name}
    used: list[ast.stmt] = []
    while added := [s for s in statements if s not in used and _get_defined_names(s) & required]:
        used += added
        for statement in added:
            required |= _get_names(statement, ast.Load)
    return used


def _get_defined_names(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    return _get_names(statement, ast.Store)


def _get_names(statement: ast.stmt, context: type[ast.expr_context]) -> set[str]:
    nodes = ast.walk(statement)
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def _parse_statements(path: Path) -> list[ast.stmt]:
    try:
        return ast.parse(path.read_bytes(), path).body
    except OSError, SyntaxError:
        return []  # Loading the plug-in reports these.
