"""The compilation cache must be invalidated by an edit to any file that compiled code depends on."""

import ast
from pathlib import Path

import pytest

import gramfit
from gramfit.utils import jit

PACKAGE_DIRECTORY = Path(gramfit.__file__).parent


def find_compiled_dependencies(path):
    """Return the other files of the package whose names the compiled functions of `path` use."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    files_by_name = {
        alias.asname or alias.name: node.module.removeprefix("gramfit.").replace(".", "/") + ".py"
        for node in tree.body
        if isinstance(node, ast.ImportFrom) and node.module.startswith("gramfit.")
        for alias in node.names
    }
    compiled_statements = [
        statement
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(decorator).startswith("jit_") for decorator in node.decorator_list)
        for statement in node.body
    ]
    names = {node.id for statement in compiled_statements for node in ast.walk(statement) if isinstance(node, ast.Name)}
    return {files_by_name[name] for name in names & files_by_name.keys()}


def test_inlined_files_lists_exactly_the_dependencies_of_compiled_code():
    dependencies = set().union(*map(find_compiled_dependencies, PACKAGE_DIRECTORY.rglob("*.py")))
    assert set(jit.INLINED_FILES) == dependencies | {"utils/jit.py"}


def test_missing_inlined_file_raises(monkeypatch):
    monkeypatch.setattr(jit, "INLINED_FILES", (*jit.INLINED_FILES, "utils/missing.py"))
    with pytest.raises(FileNotFoundError, match=r"missing\.py"):
        jit._get_cache_directory.__wrapped__()
