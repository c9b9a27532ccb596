"""Every patch of vLLM is in one folder, says why it exists, and is listed in the manual."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "kvpool_client/_vllm_compat"
NOT_PATCHES = {"__init__.py", "interfaces.py", "versions.py"}
PATCHES = sorted(path for path in FOLDER.rglob("*.py") if path.name not in NOT_PATCHES)


@pytest.mark.parametrize("path", PATCHES, ids=lambda path: path.name)
def test_a_patch_gives_its_reason_and_the_hook_that_would_retire_it(path):
    paragraphs = ast.get_docstring(ast.parse(path.read_text())).split("\n\n")
    assert [paragraph.partition(":")[0] for paragraph in paragraphs[1:]] == ["Reason", "Retired by"]


def test_the_manual_lists_every_file_and_every_wrapped_method():
    page = (ROOT / "docs/vllm-patches.md").read_text()
    files = {str(p.relative_to(FOLDER)) for p in FOLDER.rglob("*.py") if p.name != "__init__.py"}
    assert set(re.findall(r"^\| `([\w/]+\.py)`", page, re.MULTILINE)) == files
    source = "".join(path.read_text() for path in PATCHES)
    wrapped = re.findall(r'\bwrap\([\w.]+, "(\w+)"', source)
    wrapped += re.findall(r'"(\w+)": \1\b', source)  # A table of wrappers, by their methods.
    assert len(wrapped) >= 10
    assert [method for method in wrapped if f"{method}`" not in page] == []


def patches_in(path):
    """The lines that wrap a method, search the stack, or assign to something imported from vLLM."""
    tree = ast.parse(path.read_text())
    from_vllm = {
        alias.asname or alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("vllm")
        for alias in node.names
    }
    for node in ast.walk(tree):
        called = ast.unparse(node.func) if isinstance(node, ast.Call) else None
        is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        owner = ast.unparse(node).partition(".")[0] if is_assigned else None
        if called in ("wrap", "setattr", "callers", "inspect.currentframe") or owner in from_vllm:
            yield node.lineno


def test_nothing_outside_the_folder_patches_vllm():
    assert list(patches_in(FOLDER / "client_uuids.py")), "the search itself is broken"
    outside = [path for path in ROOT.glob("kvpool_client/**/*.py") if FOLDER not in path.parents]
    outside.remove(ROOT / "kvpool_client/_common/system/patching.py")  # The tools themselves.
    outside.remove(ROOT / "kvpool_client/sglang/_patches.py")  # These are of SGLang.
    assert [(path, line) for path in outside for line in patches_in(path)] == []
