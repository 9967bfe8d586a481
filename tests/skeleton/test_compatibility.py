"""Programs, copied scripts and run folders of every release keep working. Their code is read from git."""

import ast
import dataclasses
import importlib
import inspect
import io
import json
import math
import shutil
import subprocess
import sys
import tarfile
import typing
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import ROOT, TASKS, call, finish, import_file, last_json, needs_dinov2, rows, start
from legacy.releases import defaults_of
from scipy.ndimage import gaussian_filter
from tiny_data import save, scene

import configurator
import data
from toolbox.tensors import resize_maps

RELEASES = {"0.1": "113359e", "0.2": "8fd3c5e"}
STORED = ROOT / "tests/checkpoints"


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """Its files, in a folder named after it."""
    commit = RELEASES[request.param]
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {commit} in the git history")
    folder = tmp_path_factory.mktemp("release") / request.param
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def breaks_in_signature(old, function, module):
    """Old parameters keep their names, order and defaults, and new ones are optional."""
    new = dict(inspect.signature(function).parameters)
    names = [argument.arg for argument in old.args.args]
    optional = names[len(names) - len(old.args.defaults) :]
    required = [
        p.name for p in new.values() if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    added = set() if old.args.vararg else set(required) - set(names)  # *args may have been given names
    if list(new)[: len(names)] != names or added or set(required) & set(optional):
        yield f"{old.name}{tuple(names)} is now {tuple(new)}"
        return
    for name, default in zip(optional, old.args.defaults):
        scope = {
            part.id: getattr(module, part.id) for part in ast.walk(default) if hasattr(module, getattr(part, "id", "-"))
        }
        stands_for_it = (old.name, name) == ("filter_stages", "order")  # None: the same filters, or those and the tint
        if eval(ast.unparse(default), {"math": math} | scope) != new[name].default and not stands_for_it:
            yield f"{old.name}'s {name} was {ast.unparse(default)} by default"


def breaks(body, owner, module=None):
    """What a released module or class defined, and today's `owner` lacks."""
    for node in body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names = [node.name]
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            names = [part.id for part in ast.walk(target) if isinstance(part, ast.Name)]
        elif isinstance(node, ast.ImportFrom) and node.module in ("configurator", "models", "data"):
            names = [alias.name for alias in node.names]
        else:
            continue
        if isinstance(node, ast.AnnAssign) and node.value is None and not hasattr(owner, "_fields"):
            continue  # only declared
        missing = [name for name in names if not hasattr(owner, name)]
        yield from (f"{owner.__name__}.{name} is gone" for name in missing)
        if isinstance(node, ast.FunctionDef) and not missing and callable(getattr(owner, node.name)):
            yield from breaks_in_signature(node, getattr(owner, node.name), module or owner)
        if isinstance(node, ast.ClassDef) and not missing:
            today = getattr(owner, node.name)
            yield from breaks(node.body, today, owner)
            fields = tuple(field.target.id for field in node.body if isinstance(field, ast.AnnAssign))
            is_tuple = "NamedTuple" in map(ast.unparse, node.bases)
            if is_tuple and today._fields[: len(fields)] != fields:
                yield f"{node.name}'s fields have moved"


@pytest.mark.parametrize("name", ["configurator", "data", "models", "bench", *(f"train_{task}" for task in TASKS)])
def test_every_released_name_and_parameter_exists(release, name):
    body = ast.parse((release / f"{name}.py").read_text()).body
    assert list(breaks(body, importlib.import_module(name))) == []


def test_the_check_finds_a_lost_name_a_renamed_parameter_and_another_default():
    body = ast.parse("def gone(): ...\ndef read_text(file): ...\ndef read_preset(name, former=True): ...").body
    assert len(list(breaks(body, configurator))) == 3


@pytest.mark.parametrize("task", TASKS)
def test_every_released_setting_choice_and_preset_is_accepted(release, task):
    old = import_file(release / f"train_{task}.py", f"released_{task}").Config
    new = importlib.import_module(f"train_{task}").Config
    flags = [f"--{key}={value}" for key, value in dataclasses.asdict(old()).items()]
    for key, kind in typing.get_type_hints(old).items():
        if typing.get_origin(kind) is typing.Literal:
            flags += [f"--{key}={choice}" for choice in typing.get_args(kind)]
    assert configurator.parse(new, flags) == configurator.parse(old, flags)
    then = dataclasses.asdict(new(**defaults_of(task, release.name)))
    operational = importlib.import_module(f"train_{task}").OPERATIONAL
    assert [
        key for key, value in dataclasses.asdict(old()).items() if then[key] != value and key not in operational
    ] == []
    for preset in release.glob(f"config/{task}_*.py"):
        todays = str(ROOT / "config" / preset.name)
        assert configurator.parse(new, [todays])
        assert configurator.parse(old, [todays]) == configurator.parse(old, [str(preset)])
        assert configurator.parse(new, [str(preset)]) == configurator.parse(old, [str(preset)])


@pytest.mark.parametrize("task", TASKS)
def test_a_releases_run_resumes_and_its_script_runs_as_they_would_have(release, task, tiny):
    script = tiny(f"train_{task}")
    for i in range(2):
        save(f"in/{i}.png", scene(0, 48, i))
    predict = ["--mode=predict", *script.predict_flags("in")]
    code = f"""
import sys, shutil, train_{task} as script
flags = sys.argv[1:]
sys.argv[1:] = [*flags, "--out_dir=ours", "--max_minutes=1e-9"]
script.main()
shutil.copytree("ours", "theirs")
sys.argv[1:] = [*flags, "--out_dir=theirs"]
script.main()
"""
    flags = [f"config/{task}_cpu.py", *script.flags]  # a preset that has changed since
    if task == "shape":
        flags += ["--data=", "--debug"]  # that release's simulator
    out, _ = finish(start([sys.executable, "-c", code, *flags], pythonpath=release))
    assert call(script.module, *flags, "--out_dir=ours", "--max_minutes=1e-9")["step"] == 2
    ours = call(script.module, *flags, "--out_dir=ours")
    folder = "debug" if task == "shape" else ""
    losses = [[row["loss"] for row in rows(Path(name, folder))] for name in ("ours", "theirs")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    key = script.module.BEST_METRIC
    assert ours.keys() >= last_json(out).keys() and ours[key] == pytest.approx(last_json(out)[key], rel=1e-3)
    call(script.module, Path("theirs", folder, "config.py"), "--out_dir=repeat")
    assert [row["loss"] for row in rows(Path("repeat", folder))] == pytest.approx(losses[1], rel=1e-3)

    copy = import_file(release / f"train_{task}.py", f"released_{task}")
    assert Path(copy.models.__file__).parent == ROOT
    assert call(copy, *flags, "--out_dir=copy")[key] == pytest.approx(last_json(out)[key], rel=1e-3)
    assert [row["loss"] for row in rows(Path("copy", folder))] == pytest.approx(losses[1], rel=1e-3)
    call(copy, *predict, f"--ckpt={Path('copy', folder, 'last.pt')}")
    assert list(Path("result").rglob("*.png"))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("release", ["0.2"], indirect=True)
def test_a_releases_shipped_weights_give_its_results_in_its_script_and_in_todays(release, task, tiny):
    if task == "harmonizer":
        needs_dinov2()
    script = tiny(f"train_{task}")
    flags = ["--mode=eval", f"--data={script.data}", *{"homography": ["--val_pairs=2"]}.get(task, [])]
    if task == "panoptic":
        save(
            "cells/images/a.png",
            gaussian_filter(np.kron(np.eye(4), np.pad(np.full((10, 10), 200.0), 4)), 1).astype(np.uint8),
        )
        save("cells/masks/a.png", np.kron(np.diag([1, 2, 3, 4]), np.pad(np.ones((10, 10)), 4)).astype(np.uint8))
        flags = ["--mode=eval", "--val_data=cells"]
    if task == "shape":
        flags = ["--mode=eval", "--debug", "--backgrounds="]
    command = [sys.executable, release / f"train_{task}.py", *flags, "--ckpt=pretrained"]
    expected = pytest.approx(last_json(finish(start(command, pythonpath=release))[0])["val_loss"], rel=1e-4)
    copy = import_file(release / f"train_{task}.py", f"released_{task}")
    assert call(copy, *flags, "--ckpt=pretrained")["val_loss"] == expected
    assert call(script.module, *flags, f"--ckpt={release}/weights/{task}.pt")["val_loss"] == expected


def test_a_new_program_and_a_few_flags_are_not_taken_for_an_old_release(tiny):
    Path("mine.py").write_text("import dataclasses\n@dataclasses.dataclass\nclass Config:\n    max_steps: int = 1")
    Path("0.1").mkdir()
    Path("0.1/preset.py").write_text("max_steps = 2")
    Path("preset.py").write_text("max_steps = 3")
    assert configurator.parse(import_file(Path("mine.py"), "mine").Config, ["preset.py"]) == {"max_steps": 3}
    script = tiny("train_homography")
    script.train("--mode=train", "--ckpt=", "--debug=false", "--out_dir=run")
    assert torch.load("run/last.pt")["config"]["model"] == script.module.Config().model != "matcher"


def test_assigning_to_a_moved_name_reaches_its_new_file(tiny, capsys):
    save("a.png", scene())
    with mock.patch.object(data, "MAX_PIXELS", 10), pytest.raises(data.BadFile, match="over the limit"):
        data.read_image(Path("a.png"))
    assert data.read_image(Path("a.png")).shape == (48, 48, 3)
    with mock.patch.object(tiny("train_shape").module, "RUNS", Path("elsewhere")):
        assert "RUNS is no longer read" in capsys.readouterr().err
    imported = {}
    exec("from models import *", imported)
    assert imported["resize"] is resize_maps


@pytest.mark.parametrize("task", TASKS)
def test_a_format_1_checkpoint_predicts_scores_and_resumes(task, tiny):
    """The checkpoints were trained on the built-in data. They are never regenerated: they stand for users' files."""
    script, checkpoint = tiny(f"train_{task}"), STORED / f"{task}.pt"
    for i in range(2):
        save(f"in/{i}.png", scene(0, 64, i))
    script.predict("in", f"--ckpt={checkpoint}")
    assert list(Path("result").rglob("*.png"))

    expected = json.loads((STORED / "scores.json").read_text())[task]
    scores = script.eval(f"--ckpt={checkpoint}", "--debug")
    assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=0.01)

    state = script.module.read_checkpoint(checkpoint)
    Path("run").mkdir()
    shutil.copy(checkpoint, "run/last.pt")
    Path("preset.py").write_text("".join(f"{key} = {value!r}\n" for key, value in state["config"].items()))
    flags = ["--out_dir=run", f"--max_steps={state['step'] + 2}", "--max_minutes=1e-9"]
    assert call(script.module, "preset.py", *flags) == {"step": state["step"] + 1, "stopped": True}


def test_the_harmonizers_released_calls_work_with_todays_defaults(tiny):
    script = tiny("train_harmonizer")
    assert script.train("--loss=dynamic")["step"] == 4
    cfg = script.module.Config()
    model = script.module.build_model(cfg, {}, False).eval()
    image = torch.rand(2, 3, 32, 32)
    assert script.module.predict_arguments(model, image, (image[:, :1] > 0.5).float(), cfg).shape == (2, 7)
