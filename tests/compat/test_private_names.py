"""Other libraries' private names are in compat/ alone. ruff's SLF001 sees `x._name`; this sees strings and imports."""

import ast
import re
from pathlib import Path

import pytest

import observatory

SOURCE = Path(observatory.__file__).parent
PRIVATE = re.compile(r"_(?!_|observatory)\w+")
NOT_PRIVATE = {"_boot", "_nonfinite", "_asdict"}  # two folders, and a public method of named tuples
NOT_PRIVATE |= {"_sum", "_count", "_bucket", "_runtime", "_samples_per_second", "_steps_per_second"}  # of metrics


def private_names(code):
    nodes = list(ast.walk(ast.parse(code)))
    suffixes = {part for node in nodes for part in suffixes_in(node)}
    own = {node.name for node in nodes if isinstance(node, ast.ClassDef)}
    own |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names]
            yield from (".".join(path) for path in paths if any(map(PRIVATE.fullmatch, path)))
        elif isinstance(node, ast.Constant) and is_private(node.value) and not (node in suffixes or node.value in own):
            yield node.value


def is_private(text):
    is_dotted_name = isinstance(text, str) and re.fullmatch(r"[\w.]+", text) and text not in NOT_PRIVATE
    return is_dotted_name and any(map(PRIVATE.fullmatch, text.split(".")))


def suffixes_in(node):
    if isinstance(node, ast.JoinedStr):
        return node.values[1:]
    is_suffix_test = isinstance(node, ast.Call) and getattr(node.func, "attr", None) in ("endswith", "removesuffix")
    return ast.walk(node.args[0]) if is_suffix_test else ()


def test_no_source_file_outside_compat_names_a_private_attribute_or_module():
    files = [path for path in SOURCE.rglob("*.py") if SOURCE / "compat" not in path.parents]
    found = {str(path.relative_to(SOURCE)): sorted(set(private_names(path.read_text()))) for path in files}
    assert len(found) > 100
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("from torch.utils import _pytree as pytree", ["torch.utils._pytree"]),
        ("import torch._dynamo.exc", ["torch._dynamo.exc"]),
        ("sys.modules.get('torch._dynamo')", ["torch._dynamo"]),
        ("getattr(model, '_orig_mod', model)", ["_orig_mod"]),
        ("getattr(node, f'_saved_{name}')", ["_saved_"]),
        ("from __future__ import annotations", []),
        ("vars(x)['_observatory_note'], x['__dict__'], f'{name}_bytes', key.endswith(('_loss', '_lens'))", []),
    ],
)
def test_the_search_tells_private_names_from_their_look_alikes(code, expected):
    assert list(private_names(code)) == expected
