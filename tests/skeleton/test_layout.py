"""Who may import whom, as docs/layout.md has it."""

import ast
import graphlib
import re
import sys

import pytest
from helpers import ROOT, TINY

SOURCE = [*ROOT.glob("train_*.py"), *(ROOT / f"{name}.py" for name in ("configurator", "data", "migrate", "models"))]
SOURCE += [path for folder in ("toolbox", "predict") for path in ROOT.glob(f"{folder}/**/[a-z]*.py")]
MAY_IMPORT = {
    "configurator": set(),
    "toolbox": {"configurator", "toolbox"},
    "models": {"configurator", "toolbox"},
    "data": {"configurator", "toolbox", "models", "filelock"},
    "predict": {"configurator", "toolbox", "data", "models", "predict", "PIL"},
    "migrate": {"configurator", "toolbox", "data", "models"},
    "train": {"configurator", "data", "migrate", "models", "filelock"},
}
ALWAYS_LOADED = {"torch", "numpy", "tqdm"}
WHEN_NEEDED = {"PIL", "huggingface_hub", "safetensors", "tifffile", "imagecodecs", "av", "charset_normalizer"}
WHEN_NEEDED |= {"timm", "skimage", "scipy", "pycocotools"}
READERS = {"read_image", "write_image", "resize", "list_files", "BadFile", "warn_once"}  # data.py uses these itself


def imports_in(nodes):
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return names | {node.module for node in nodes if isinstance(node, ast.ImportFrom)}


def packages_in(nodes):
    return {name.split(".")[0] for name in imports_in(list(nodes))} - sys.stdlib_module_names


@pytest.mark.parametrize("path", sorted(SOURCE), ids=lambda path: str(path.relative_to(ROOT)))
def test_a_file_imports_only_what_lies_below_it(path):
    tree = ast.parse(path.read_text())
    layer = path.relative_to(ROOT).parts[0].removesuffix(".py").split("_")[0]
    allowed = MAY_IMPORT[layer] | ALWAYS_LOADED
    assert packages_in(tree.body) <= allowed and ast.get_docstring(tree)
    for node in tree.body:
        is_predict = layer == "train" and getattr(node, "name", "") in ("predict", "register")
        assert packages_in(ast.walk(node)) <= allowed | WHEN_NEEDED | ({"predict"} if is_predict else set())


def test_the_toolbox_has_no_circle():
    names = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("toolbox/**/*.py")}
    trees = {name: ast.parse(path.read_text()) for name, path in names.items()}
    graph = {name: imports_in(list(ast.walk(tree))) for name, tree in trees.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= trees.keys()  # a circle raises


@pytest.mark.parametrize("module", ["data", "models"])
def test_what_a_script_calls_in_a_shared_file_is_defined_there(module):
    body = ast.parse((ROOT / f"{module}.py").read_text()).body
    imported = {alias.name for node in body if isinstance(node, ast.ImportFrom) for alias in node.names}
    scripts = "".join(path.read_text() for path in ROOT.glob("train_*.py"))
    assert imported & set(re.findall(rf"\b{module}\.(\w+)", scripts)) <= READERS


def test_the_skeletons_are_the_same_text():
    assert len({(ROOT / f"train_{task}.py").read_text().split("# ---- Train:")[1] for task in TINY}) == 1
