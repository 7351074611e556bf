"""Who may import whom, and that the package stands without ComfyUI."""

import ast
import re
import subprocess
import sys

import pytest

from testbed.paths import CHECKOUT, copy_pack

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


def test_the_library_runs_without_comfyui(tmp_path):
    copy_pack(tmp_path / "spillway")
    program = (
        "import sys, torch; from spillway.offload_core import offload; layer = torch.nn.Linear(8, 8);"
        "offload(layer, 'cpu'); print(tuple(layer(torch.ones(8)).shape), 'comfy' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "(8,) False"


def test_every_package_is_listed_for_installing():
    listed = set(re.findall(r'"spillway\.([\w.]+)"', (CHECKOUT / "pyproject.toml").read_text(encoding="utf-8")))
    tops = ("batch", "kernels", "nodes", "offload_core")
    folders = (path.parent for top in tops for path in (CHECKOUT / top).rglob("__init__.py"))
    assert listed == {".".join(folder.relative_to(CHECKOUT).parts) for folder in folders}
