"""Who may import whom, as docs/layout.md has it, and that today's work needs nothing of legacy/."""

import ast
import collections
import graphlib
import importlib
import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, TASKS, finish, last_json, needs_dinov2, start
from tiny_data import save, scene

SOURCE = [*ROOT.glob("train_*.py"), *(ROOT / f"{name}.py" for name in ("configurator", "data", "models"))]
SOURCE += [path for folder in ("toolbox", "predict", "legacy") for path in ROOT.glob(f"{folder}/[a-z]*.py")]
MAY_IMPORT = {
    "configurator": set(),
    "toolbox": {"configurator", "toolbox"},
    "data": {"configurator", "toolbox"},
    "models": {"configurator", "toolbox", "data"},
    "predict": {"configurator", "toolbox", "data", "models", "predict"},
    "train": {"configurator", "data", "models"},
    "legacy": {"configurator", "toolbox", "data", "models", "predict", "legacy"},
}
ALWAYS_LOADED = {"torch", "numpy", "tqdm"}
WHEN_NEEDED = {"PIL", "huggingface_hub", "safetensors", "tifffile", "av"}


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
        is_predict = layer == "train" and getattr(node, "name", "") == "predict"
        assert packages_in(ast.walk(node)) <= allowed | WHEN_NEEDED | ({"predict"} if is_predict else set())


def test_the_toolbox_has_no_circle():
    trees = {f"toolbox.{path.stem}": ast.parse(path.read_text()) for path in ROOT.glob("toolbox/*.py")}
    graph = {name: imports_in(list(ast.walk(tree))) for name, tree in trees.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= trees.keys()  # a circle raises


def test_no_public_name_has_two_meanings():
    """A moved name is found by its spelling. Each task's file of predict/ and legacy/ may have its own."""
    homes = collections.defaultdict(list)
    for path in SOURCE:
        if not path.stem.startswith("train_") and path.parent.name != "legacy" and path.stem not in TASKS:
            for node in ast.parse(path.read_text()).body:
                name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", "_")
                is_protocol = "Protocol" in map(ast.unparse, getattr(node, "bases", []))
                if not name.startswith("_") and name != "T" and not is_protocol:
                    homes[name].append(path.name)
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


@pytest.mark.parametrize("module", ["data", "models"])
def test_a_shared_file_imports_nothing_that_neither_it_nor_a_script_uses(module):
    text = (ROOT / f"{module}.py").read_text()
    nodes = list(ast.walk(ast.parse(text)))
    imported = {alias.name for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}
    used = {node.id for node in nodes if isinstance(node, ast.Name)} | {"annotations"}
    readers = [*ROOT.glob("train_*.py"), ROOT / "models.py", *ROOT.glob("docs/*.md")]
    others = "".join(path.read_text() for path in readers)
    by_name = "".join(line for line in others.splitlines() if line.startswith(f"from {module} import"))
    assert {name for name in imported - used if f"{module}.{name}" not in others and name not in by_name} == set()


def test_the_five_skeletons_are_the_same_text():
    assert len({(ROOT / f"train_{task}.py").read_text().split("# ---- Train:")[1] for task in TASKS}) == 1


def test_without_legacy_the_defaults_presets_and_shipped_weights_give_the_same(tiny):
    needs_dinov2()
    for folder in ("config", "predict", "toolbox", "weights"):
        shutil.copytree(ROOT / folder, f"bare/{folder}")
    for path in ROOT.glob("*.py"):
        shutil.copy(path, "bare")
    for i in range(2):
        save(f"in/{i}.png", scene(0, 48, i))
    commands = []
    for task in TASKS:
        script = tiny(f"train_{task}")
        short = [*script.flags, "--max_steps=1", "--batch_size=2", "--debug"]
        commands += [(task, [*short, "--data="]), (task, [f"config/{task}_cpu.py", *short])]
        commands += [(task, ["--mode=predict", "--ckpt=pretrained", *script.predict_flags("in")])]
    code = f"""
import dataclasses, importlib, json, sys
sys.modules["legacy"] = None  # an installed copy must not stand in
scripts = {{task: importlib.import_module("train_" + task) for task in {TASKS}}}
for task, sys.argv[1:] in {commands}:
    scripts[task].main()
print(json.dumps({{task: repr(script.load()[1]) for task, script in scripts.items()}}))
"""
    out, _ = finish(start([sys.executable, "-c", code], pythonpath=Path("bare").resolve()))
    assert last_json(out) == {task: repr(importlib.import_module(f"train_{task}").load()[1]) for task in TASKS}
