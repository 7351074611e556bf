"""On a ComfyUI that lacks something, the pack still loads, and its nodes say which version they want."""

import ast
import asyncio
import importlib
import inspect
import pkgutil
import re
import shutil
import sys

import comfy.patcher_extension
import comfyui_version
import pytest
from comfy.model_patcher import ModelPatcher
from comfy_support import SERVED_FLUX, server_with_its_own_cache

import spillway
from spillway.nodes.comfyui import required
from spillway.nodes.comfyui.running.patcher import SpillwayPatcher
from spillway.nodes.comfyui.running.text_encoder import OffloadedCLIP
from spillway.nodes.comfyui.running.vae import OffloadedVAE
from spillway.nodes.extension import SpillwayExtension
from testbed.paths import CHECKOUT, comfyui_path
from testbed.server import JobError
from testbed.workflows import headless_example, with_stock_loader

PRIVATE = ("comfy", "comfy_aimdo", "comfy_execution", "comfy_kitchen", "execution", "nodes")
LISTED = {f"{owner}.{name}" for owner, names in required.NAMES.items() for name in names.split()}


def private_names_in(path):
    """Each as far as its first part that is no module."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    imported = {each.name.partition(".")[0] for node in nodes if isinstance(node, ast.Import) for each in node.names}
    aliases = {root: root for root in imported} | {"manager": "comfy.model_management"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.level:
            aliases |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    for node in (node for node in nodes if isinstance(node, ast.Attribute | ast.Name)):
        first, *rest = parts = ast.unparse(node).split(".")
        is_patcher = rest and parts[-2] in ("patcher", "stock", "clone", "ours", "self" * (path.stem == "patcher"))
        if is_patcher and rest[-1] in vars(ModelPatcher):
            yield f"comfy.model_patcher.ModelPatcher.{rest[-1]}"
        name = aliases.get(first, "")
        if name.partition(".")[0] not in PRIVATE or not all(map(str.isidentifier, rest)):
            continue
        while rest and (inspect.ismodule(pkgutil.resolve_name(name)) or name.endswith(("cli_args.args", "MP"))):
            name += f".{rest.pop(0)}"
        yield name


def test_the_list_has_every_private_name_that_the_nodes_use():
    files = [path for path in (CHECKOUT / "nodes").rglob("*.py") if path.parent.name != "batch"]
    used = {name for path in files for name in private_names_in(path) if name not in required.OPTIONAL}
    used = {name for name in used if not (name.endswith("__") or inspect.ismodule(pkgutil.resolve_name(name)))}
    for ours in (SpillwayPatcher, OffloadedCLIP, OffloadedVAE):
        theirs = ours.__bases__[-1]
        overridden = [name for name in vars(ours) if hasattr(theirs, name) and not name.startswith("__")]
        used |= {f"{theirs.__module__}.{theirs.__name__}.{name}" for name in overridden}
    assert len(used) > 50
    assert sorted(used - LISTED - {*required.NAMES}) == []
    assert required.shortcoming() is None


def test_an_old_version_is_told_to_update(monkeypatch):
    monkeypatch.setattr(comfyui_version, "__version__", "0.9.2")
    assert "needs ComfyUI 0.30.0 or later, and this is 0.9.2" in required.shortcoming()
    assert f'requires-comfyui = ">={required.OLDEST}"' in (CHECKOUT / "pyproject.toml").read_text(encoding="utf-8")


@pytest.mark.parametrize(("owner", "name"), [(comfy.patcher_extension, "WrappersMP"), (ModelPatcher, "partially_load")])
def test_without_a_name_the_nodes_keep_their_inputs_and_refuse(monkeypatch, owner, name):
    def nodes_of(extension):
        return asyncio.run(extension().get_node_list())

    expected = [node.INPUT_TYPES() for node in nodes_of(SpillwayExtension)]
    monkeypatch.delattr(owner, name)
    monkeypatch.delattr(spillway, "nodes")
    for module in [each for each in sys.modules if each.startswith("spillway.nodes")]:
        monkeypatch.delitem(sys.modules, module)
    extension = importlib.import_module("spillway.nodes.extension").SpillwayExtension
    asyncio.run(extension().on_load())
    refusing = nodes_of(extension)
    assert [node.INPUT_TYPES() for node in refusing] == expected
    assert not [each for each in sys.modules if each.startswith("spillway.nodes.comfyui.") and each.count(".") > 3]
    for node in refusing:
        with pytest.raises(RuntimeError, match=rf"no longer has \S+{name}.*0\.30\.0 to"):
            node.execute(model=None)


@pytest.mark.thorough
def test_a_comfyui_that_has_renamed_a_class_starts_and_runs_stock_workflows(models, tmp_path, monkeypatch):
    tree = shutil.copytree(comfyui_path(), tmp_path / "ComfyUI", ignore=shutil.ignore_patterns("__pycache__", ".git"))
    for path in tree.rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"WrappersMP", b"WrapperKinds"))
    monkeypatch.setenv("COMFYUI_PATH", str(tree))
    monkeypatch.setenv("SPILLWAY_ALL_MODELS", "1")
    (folder := tmp_path / "base" / "models" / "diffusion_models").mkdir(parents=True)
    shutil.copy(models.flux(), folder / SERVED_FLUX)
    with server_with_its_own_cache(tmp_path / "base") as server:
        ours = headless_example(SERVED_FLUX, pixels=32, steps=1)
        assert server.run(with_stock_loader(ours)).isfinite().all()
        with pytest.raises(JobError, match=r"no longer has comfy\.patcher_extension\.WrappersMP.*0\.30\.0 to"):
            server.run(ours)
        assert not re.search(r'File ".*custom_nodes', server.log().partition("got prompt")[0])
