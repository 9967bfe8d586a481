"""Programs, copied scripts and run folders of release 0.1 keep working. That release's code is read from git."""

import ast
import dataclasses
import importlib
import inspect
import io
import json
import shutil
import subprocess
import sys
import tarfile
import typing
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TASKS, call, finish, import_file, last_json, rows, start
from tiny_data import save, scene

import configurator

RELEASE = "113359e"
STORED = ROOT / "tests/checkpoints"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {RELEASE} in the git history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def breaks_in_signature(old, function):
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


def breaks(body, owner):
    """What a released module or class defined, and today's `owner` lacks."""
    for node in body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names = [node.name]
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            names = [part.id for part in ast.walk(target) if isinstance(part, ast.Name)]
        elif isinstance(node, ast.ImportFrom) and node.module in ("configurator", "models"):
            names = [alias.name for alias in node.names]
        else:
            continue
        missing = [name for name in names if not hasattr(owner, name)]
        yield from (f"{owner.__name__}.{name} is gone" for name in missing)
        if isinstance(node, ast.FunctionDef) and not missing:
            yield from breaks_in_signature(node, getattr(owner, node.name))
        if isinstance(node, ast.ClassDef) and not missing:
            today = getattr(owner, node.name)
            yield from breaks(node.body, today)
            fields = tuple(field.target.id for field in node.body if isinstance(field, ast.AnnAssign))
            if getattr(today, "_fields", fields)[: len(fields)] != fields:
                yield f"{node.name}'s fields have moved"


@pytest.mark.parametrize("name", ["configurator", "data", "models", "bench", *(f"train_{task}" for task in TASKS)])
def test_every_released_name_and_parameter_exists(release, name):
    body = ast.parse((release / f"{name}.py").read_text()).body
    assert list(breaks(body, importlib.import_module(name))) == []


def test_the_check_finds_a_lost_name_and_a_renamed_parameter():
    body = ast.parse("def gone(): ...\ndef read_text(file): ...").body
    assert len(list(breaks(body, configurator))) == 2


@pytest.mark.parametrize("task", TASKS)
def test_every_released_setting_choice_and_preset_is_accepted(release, task):
    old = import_file(release / f"train_{task}.py", f"released_{task}").Config
    new = importlib.import_module(f"train_{task}").Config
    flags = [f"--{key}={value}" for key, value in dataclasses.asdict(old()).items()]
    for key, kind in typing.get_type_hints(old).items():
        if typing.get_origin(kind) is typing.Literal:
            flags += [f"--{key}={choice}" for choice in typing.get_args(kind)]
    assert configurator.parse(new, flags) == configurator.parse(old, flags)
    for preset in release.glob(f"config/{task}_*.py"):
        todays = str(ROOT / "config" / preset.name)
        assert configurator.parse(new, [todays])
        assert configurator.parse(old, [todays]) == configurator.parse(old, [str(preset)])
        assert configurator.parse(new, [str(preset)]) == configurator.parse(old, [str(preset)])


@pytest.mark.parametrize("task", TASKS)
def test_a_copy_of_a_released_script_trains_and_predicts_beside_todays_files(release, task, tiny):
    script = tiny(f"train_{task}")
    copy = import_file(release / f"train_{task}.py", f"released_{task}")
    assert Path(copy.models.__file__).parent == ROOT
    assert call(copy, *script.flags, "--out_dir=run")["step"] == 4
    for i in range(2):
        save(f"in/{i}.png", scene(0, 48, i))
    call(copy, "--mode=predict", "--out_dir=run", *script.predict_flags("in"))
    assert list(Path("result").rglob("*.png"))


@pytest.mark.parametrize("task", TASKS)
def test_a_released_run_folder_resumes_as_the_release_would_have(release, task, tiny):
    script = tiny(f"train_{task}")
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
        flags += ["--data=", "--debug"]  # the old simulator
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
