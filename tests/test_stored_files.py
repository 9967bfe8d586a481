"""What users stored with any release opens whole. checkpoints/README.md describes the files."""

import functools
import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import answers
from helpers import ROOT, TASKS, call, finish, needs_dinov2, refusal, rows, start

STORED = ROOT / "tests/checkpoints"
CHECKPOINTS = sorted([*STORED.glob("*.pt"), *STORED.glob("0.*/*.pt")])
RUNS = sorted(path.parent for path in STORED.glob("runs/*/*/last.pt"))
RETIRED_RUNS = {"0.1/harmonizer", "0.1/homography", "0.1/interp", "0.1/panoptic", "0.2/homography"}
SCORES = {"mace", "psnr", "miou", "mers_mm"}


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    @functools.cache
    def folder_of(task):
        folder = tmp_path_factory.mktemp(task)
        answers.write_inputs(task, folder)
        return folder

    return folder_of


def read_expected(path, name):
    return json.loads(path.read_text())[name]


@pytest.mark.parametrize("ckpt", CHECKPOINTS, ids=lambda path: path.relative_to(STORED).as_posix())
def test_a_checkpoint_gives_its_old_answers(ckpt, inputs):
    if ckpt.stem.endswith("_dino"):
        needs_dinov2()
    task = ckpt.stem.split("_")[0]
    script = importlib.import_module(f"train_{task}")
    expected = read_expected(ckpt.with_name("answers.json"), ckpt.stem)
    found = answers.forward(script, ckpt, inputs(task))
    if task != "homography":  # the search over whole photos is no part of a checkpoint
        found |= answers.predict(script, ckpt, inputs(task))
    for name in SCORES & expected.keys():
        found[name] = [answers.evaluate(script, ckpt, inputs(task))[name]]
    for name, values in expected.items():
        tolerance = 2e-3 * max(map(abs, values)) + (0.02 if name == "from_average" else 1e-5)  # 8-bit rounding
        assert found.get(name, [0]) == pytest.approx(values, abs=tolerance), name  # a filter that is off may be unnamed


@pytest.mark.parametrize("task", ["homography", "interp", "panoptic"])  # the other two have new validation sets
def test_a_checkpoint_keeps_its_score_on_the_built_in_data(task):
    expected = read_expected(STORED / "scores.json", task)
    expected.pop("val_loss", None)  # a retired method's loss is not kept
    scores = call(importlib.import_module(f"train_{task}"), "--mode=eval", f"--ckpt={STORED / task}.pt", "--debug")
    assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("run", RUNS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_run_goes_on_as_its_release_would_or_is_left_as_it_was(run, inputs):
    script = importlib.import_module(f"train_{run.name}")
    shutil.copytree(inputs(run.name) / "data", "data")
    shutil.copytree(run, "run")
    if f"{run.parent.name}/{run.name}" in RETIRED_RUNS:
        assert "release 0.3 is the last that trains" in refusal(call, script, "--out_dir=run")
        assert all(Path("run", path.name).read_bytes() == path.read_bytes() for path in run.iterdir())
        assert call(script, "--mode=eval", "--ckpt=run/last.pt")["step"] == torch.load(run / "last.pt")["step"]
        return
    call(script, "--out_dir=run", "--log_every=1")
    expected = read_expected(run.with_name("expected.json"), run.name)
    assert {str(row["step"]): row["loss"] for row in rows("run")} == pytest.approx(expected["losses"], rel=2e-3)
    state = torch.load("run/last.pt")
    assert {float(moments["step"]) for moments in state["optimizer"]["state"].values()} == {4}
    total = sum(x.double().abs().sum().item() for x in state["model"].values() if x.is_floating_point())
    assert total == pytest.approx(expected["weights_abs_sum"], rel=1e-4)


def test_migrate_prints_a_preset_that_repeats_an_old_run(inputs):
    shutil.copytree(inputs("interp") / "data", "data")
    preset, _ = finish(start([sys.executable, ROOT / "migrate.py", STORED / "runs/0.2/interp/last.pt"]))
    Path("preset.py").write_text(preset)
    call(importlib.import_module("train_interp"), "preset.py", "--out_dir=again")
    expected = read_expected(STORED / "runs/0.2/expected.json", "interp")
    assert {str(row["step"]): row["loss"] for row in rows("again")} == pytest.approx(expected["losses"], rel=2e-3)


@pytest.mark.parametrize("task", TASKS)
def test_the_shipped_weights_can_be_trained_on(task):
    assert "retired" not in importlib.import_module(f"train_{task}").read_checkpoint("pretrained")
