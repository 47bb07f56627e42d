"""Finds the imports that all runs of a target can share."""

import ast
import os
from pathlib import Path

from memleak.fit.target import Target


def shared_imports(target: Target) -> list[str]:
    """Return the imports of installed packages with which its file starts.

    They end at any other statement and at the user's own modules, since those may set what a package reads.
    """
    statements = [] if target.is_script else ["import torch"]
    file = Path(target.text if target.is_script else target.text.rpartition(":")[0] or target.text)
    try:
        body = [] if target.is_module or target.command else ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):  # the first run says what is wrong
        return statements
    folders = [Path(os.path.realpath(file)).parent, Path.cwd()]
    for node in body:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            continue
        packages = _packages_of(node)
        own = (
            folder / f"{name}{ending}" for folder in folders for name in packages for ending in ("", ".py")
        )
        if not packages or any((path.suffix and path.is_file()) or any(path.glob("*.py")) for path in own):
            break
        statements.append(ast.unparse(node))
    return statements


def _packages_of(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.ImportFrom) and node.module and not node.level:
        return [node.module.partition(".")[0]]
    return [alias.name.partition(".")[0] for alias in node.names] if isinstance(node, ast.Import) else []
