"""What every script promises in ordinary use. These run on a GPU if there is one."""

import dataclasses
import importlib
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import HALF_PRECISION_FLAGS, ROOT, assert_same_run, call, finish, last_json, only, refusal, rows, start
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_data import item_image, save
from torch.distributed.run import get_args_parser

import configurator
import data
from toolbox.formats.images import read_image

pytestmark = pytest.mark.gpu
ON_CPU = not torch.cuda.is_available()
LEARNS = {
    "harmonizer": "--size=32 --eval_size=32 --max_steps=150 --batch_size=16 --max_samples=40",
    "homography": "--size=64 --rho=12 --hard=0 --repaint=0 --width=16 --max_steps=60 --val_pairs=8 --max_samples=12",
    "interp": "--size=48 --width=4 --max_steps=40 --max_samples=8",
    "panoptic": "--backbone=tiny --view=56,56 --crop=0 --hidden=16 --detail=4 --points=256 --max_steps=80 "
    "--mirror=false --interior=0.5 --min_area=0 --min_confidence=0 --pasting=0",
    "shape": "--size=32 --width=8 --passes=1 --max_steps=120 --batch_size=16 --max_samples=200 --warmup_steps=9",
    "template": "--size=24 --width=8 --max_steps=100 --max_samples=4 --batch_size=8 --lr=5e-3",
}


def test_it_learns_from_the_built_in_data(script, monkeypatch):
    monkeypatch.setattr("train_shape.SIMULATED_VALIDATION", 40)
    monkeypatch.setattr("train_shape.THRESHOLD_SCENES", 32)
    flags, key = LEARNS[script.task].split(), script.module.BEST_METRIC
    trained = call(script.module, *flags)
    untrained = call(script.module, *flags, "--max_steps=1", "--lr=0", "--out_dir=untrained")
    for other in (trained[f"baseline_{key}"], untrained[key]):
        assert trained[key] > other + 0.02 if script.module.HIGHER_IS_BETTER else trained[key] < 0.9 * other


@only("template")
def test_stdout_holds_one_line_and_eval_finds_the_one_run(script):
    out, err = finish(start([sys.executable, script.path, *script.flags]))
    assert len(out.splitlines()) == 1 and ("using the CPU" in err) == ON_CPU
    assert call(script.module, "--mode=eval") == pytest.approx(last_json(out))


def test_what_a_run_leaves(script):
    result = script.train("--out_dir=run", "--keep_every=2", "--eval_every=2")
    names = {"last.pt", "best.pt", "config.py", "metrics.jsonl", "preview.png", "step_0000002.pt", "step_0000004.pt"}
    assert names < {path.name for path in Path("run").iterdir()}
    assert Path("run/source", script.path.name).read_bytes() == script.path.read_bytes()
    last, best = (torch.load(f"run/{name}.pt", weights_only=True) for name in ("last", "best"))
    scores = {row["step"]: row[script.module.BEST_METRIC] for row in rows("run", "val")}
    assert (last["format"], last["task"], last["step"], result["step"], list(scores)) == (1, script.task, 4, 4, [2, 4])
    assert scores[best["step"]] == last["best"] == (max if script.module.HIGHER_IS_BETTER else min)(scores.values())
    events = EventAccumulator("run").Reload()
    wanted = {"train/loss", "train/lr", "train/grad_norm", "train/samples_per_s", "val/val_loss"}
    assert wanted < set(events.Tags()["scalars"]) and events.Tags()["images"] == ["preview"]
    titles = read_image(Path("run/preview.png"))[:24]
    assert np.median(titles) == 0 and titles.max() > 200  # white on black

    call(script.module, "run/config.py", "--out_dir=again")
    assert rows("again")[0]["loss"] == pytest.approx(rows("run")[0]["loss"], rel=0.01)
    if ON_CPU:  # some CUDA kernels are not deterministic
        assert_same_run("run", "again")


def test_eval_saves_predictions_and_scores(script):
    result = script.eval("--output=scores")
    saved = [json.loads(line) for line in Path("scores/scores.jsonl").read_text().splitlines()]
    assert result["val_loss"] == pytest.approx(sum(row["val_loss"] for row in saved) / len(saved))
    assert all(list(Path("scores").rglob(f"{row['name']}*")) for row in saved)
    assert "inside the data" in refusal(script.eval, f"--output={script.data}")


def test_val_data_is_what_training_and_eval_score(script):
    shutil.copytree(script.data, "other")
    picture = item_image(script.task, Path("other"), validation=True)
    save(picture, 255 - read_image(picture))
    trained = script.train("--out_dir=run", "--val_data=other")
    loss = pytest.approx(trained["val_loss"], rel=1e-5)
    assert script.eval("--ckpt=run/last.pt")["val_loss"] == loss  # the checkpoint remembers it
    assert script.eval("--ckpt=run/last.pt", "--data=nowhere", "--val_data=other")["val_loss"] == loss
    assert script.eval("--ckpt=run/last.pt", f"--val_data={script.data}")["val_loss"] != trained["val_loss"]


@only("homography")
def test_run_folders_follow_the_settings_and_the_source(script, capsys):
    def folders():
        return len(list(Path("out").glob("*/*")))

    first = script.train()
    assert (script.train("--log_every=2", "--max_minutes=5"), folders()) == (first, 1)
    assert "only scored again" in capsys.readouterr().err
    script.train("--lr=1e-5")
    script.train("--debug")
    assert folders() == 3
    finish(start([sys.executable, script.edited("# my idea", script.path.name), *script.flags]))
    assert folders() == 4


@only("homography")
def test_an_out_dir_is_never_taken_over(script):
    script.train("--out_dir=run")
    before = Path("run/last.pt").read_bytes()
    assert "seed=0" in refusal(script.train, "--out_dir=run", "--seed=1")
    assert "past --max_steps" in refusal(script.train, "--out_dir=run", "--max_steps=2")
    script.train("--out_dir=run", "--debug")
    assert Path("run/last.pt").read_bytes() == before
    assert "lr=0.005" in refusal(script.train, "--out_dir=run", "--lr=1e-5")  # no step is left to take at that rate
    assert script.train("--out_dir=run", "--max_steps=6")["step"] == 6
    Path("run/last.pt").unlink()
    assert "no last.pt" in refusal(script.train, "--out_dir=run")


def test_init_from_starts_afresh_and_a_resume_comes_first(script, capsys):
    shutil.copy(script.checkpoint, "start.pt")
    flags = "--init_from=start.pt", "--lr=0", "--out_dir=run"
    script.train(*flags, "--max_steps=1")
    old, new = (torch.load(path, "cpu", weights_only=True) for path in ("start.pt", "run/last.pt"))
    assert new["step"] == 1 and all(state["step"] == 1 for state in new["optimizer"]["state"].values())
    assert all(torch.equal(old["model"][key], new["model"][key]) for key in old["model"] if key.endswith("weight"))
    Path("start.pt").unlink()
    script.train(*flags)
    assert "from step 1" in capsys.readouterr().err
    other = "--hidden=6" if script.task == "panoptic" else "--width=12"
    assert "does not fit" in refusal(script.train, f"--init_from={script.checkpoint}", other)


def test_mixed_precision_tracks_float32(script):
    flags = ["--lr=0", "--max_steps=20", "--batch_size=2", *HALF_PRECISION_FLAGS.get(script.task, [])]
    losses = []
    for name in ("float32", "bfloat16", "float16"):
        script.train(f"--dtype={name}", f"--out_dir={name}", *flags)
        losses.append({row["step"]: row["loss"] for row in rows(name)}[20])  # by then the scaler has found its range
    assert losses[1:] == pytest.approx([losses[0]] * 2, rel=0.1)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--max_stepz=3", "did you mean 'max_steps'"),
        ("--lr=fast", "'fast'"),
        ("--batch_size=0", "batch_size cannot be"),
        ("--grad_accum=4", "does not split into 1 ranks x 4 grad_accum; --batch_size=8 would"),
        ("--data=nowhere", "nowhere: no such folder"),
        ("--data=.", "no data"),
        ("--init_from=none.pt", "none.pt"),
        ("--mode=eval --out_dir=empty", "empty/best.pt: cannot be loaded"),
        ("config/none.py", "no such preset"),
    ],
)
@only("homography")
def test_bad_flags_and_paths_are_named(script, flag, words):
    assert words in refusal(script.train, *flag.split())


def test_help_lists_every_setting_and_torchrun_passes_them_all(script, capsys):
    with pytest.raises(SystemExit):
        configurator.parse(script.module.Config, ["--help"])
    lines = capsys.readouterr().out.splitlines()
    for field in dataclasses.fields(script.module.Config):
        assert any(line.startswith(f"    {field.name}: ") and "#" in line for line in lines), field.name
        for flags in ([f"--{field.name}=1"], [f"--{field.name}", "1"]):
            assert get_args_parser().parse_args(["script.py", *flags]).training_script_args == flags
    assert script.module.Config().batch_size % 8 == 0
    assert all((ROOT / name).exists() for name in re.findall(r"(?:config|docs)/\w+\.\w+", script.module.__doc__))


@pytest.mark.parametrize("ranks", [4, 8])
def test_every_preset_splits_over_the_ranks_or_names_a_batch_that_would(ranks, monkeypatch):
    def split(cfg):
        with data.load_batches(None, dataclasses.replace(cfg, num_workers=0), 0, torch.device("cpu")):
            pass

    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    for preset in (ROOT / "config").glob("*.py"):
        config = importlib.import_module(f"train_{preset.stem.split('_')[0]}").Config
        cfg = config(**configurator.parse(config, [str(preset)]))
        try:
            split(cfg)
        except configurator.UserError as error:
            assert not preset.stem.endswith("_gpu")
            split(dataclasses.replace(cfg, batch_size=int(re.search(r"--batch_size=(\d+) would", str(error))[1])))


@pytest.mark.parametrize("preset", sorted((ROOT / "config").glob("*.py")), ids=lambda path: path.stem)
def test_every_preset_takes_a_step(preset, tiny):
    script, parts = tiny(f"train_{preset.stem.split('_')[0]}"), preset.stem.split("_")
    bases = {"savfi": "interp_savfi", "spino": "panoptic_cityscapes"}
    base = bases.get(parts[1], "homography_scoco" if "After homography" in preset.read_text() else preset.stem)
    small = {"panoptic": ["--width=2", "--shots=2"], "shape": ["--size=32"]}
    flags = ["--max_steps=1", "--batch_size=2", "--num_workers=0", *small.get(script.task, ["--weights="])]
    flags += ["--backbone=none"] if preset.stem in ("panoptic_nuclei_cpu", "panoptic_student_cpu") else []
    assert call(script.module, ROOT / f"config/{base}.py", preset, *script.flags, *flags)["step"] == 1


@only("template")
def test_a_run_resumes_with_its_own_settings_and_may_lower_its_rate(script):
    script.train("--out_dir=run", "--lr=1e-3", "--noise=0.2", "--max_minutes=1e-9")
    assert call(script.module, "--out_dir=run", "--lr=1e-4", "--log_every=1")["step"] == 4
    assert [row["lr"] for row in rows("run")] == pytest.approx([1e-3, 8.5355e-5, 5e-5, 1.4645e-5], rel=1e-4)
    assert torch.load("run/last.pt")["config"]["noise"] == 0.2


@only("template")
def test_best_pt_has_the_highest_score_when_higher_is_better(script, monkeypatch):
    scores = iter([20.0, 23.0, 21.0, 22.0])
    monkeypatch.setattr(script.module, "summarize", lambda *_: {"psnr": next(scores)})
    script.train("--out_dir=run", "--eval_every=1")
    assert (torch.load("run/best.pt")["step"], torch.load("run/last.pt")["best"]) == (2, 23.0)


def test_every_setting_is_read(script):
    code = "".join(path.read_text() for path in [script.path, *ROOT.glob("[dm]*.py"), *ROOT.glob("[pt][ro]*/**/*.py")])
    assert [name for name in vars(script.module.Config()) if not re.search(rf'cfg\.{name}\b|"{name}": ', code)] == []
