"""Who may import whom."""

import ast

import pytest

from testbed.paths import CHECKOUT

COMFYUI_PUBLIC = {"comfy_api", "folder_paths", "server"}
COMFYUI = COMFYUI_PUBLIC | {"comfy", "comfy_extras", "comfy_aimdo", "comfy_kitchen", "nodes", "execution"}
PROJECT = {"spillway", "offload_core", "kernels", "testbed"}


def imports(path):
    """Absolute imports by their top name, and relative ones as `.` plus their path in the project."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level:
            package = path.parents[node.level - 1].relative_to(CHECKOUT).parts
            yield "." + ".".join([*package, node.module or ""])
        elif isinstance(node, ast.ImportFrom):
            yield node.module.split(".")[0]


@pytest.mark.parametrize(
    ("files", "own_packages", "of_comfyui"),
    [
        ("__init__.py", (".nodes",), set()),
        ("offload_core/**/*.py", (".offload_core", ".kernels"), set()),
        ("kernels/*.py", (".kernels",), set()),
        ("nodes/*.py", (".nodes", ".offload_core"), COMFYUI_PUBLIC),
        (
            "nodes/host/*.py",
            (".nodes.host", ".offload_core"),
            {"comfy", "execution", "folder_paths", "nodes", "server"},
        ),
        ("__main__.py", (".batch",), set()),
        ("batch/*.py", (".batch", ".nodes.host"), set()),
    ],
)
def test_import_rules(files, own_packages, of_comfyui):
    found = {(path.name, name) for path in CHECKOUT.glob(files) for name in imports(path)}
    assert found
    outside = {pair for pair in found if pair[1].startswith(".") and not pair[1].startswith(own_packages)}
    assert outside | {pair for pair in found if pair[1] in (COMFYUI | PROJECT) - of_comfyui} == set()
