"""A copied and edited script does what its author meant."""

import importlib
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_run, call, finish, import_file, only, refusal, start
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn


def copy_with(script, old, new):
    text, count = re.subn(old, new, script.path.read_text(), count=1)
    assert count == 1
    Path("train_copy.py").write_text(text)
    return import_file(Path("train_copy.py").resolve(), "train_copy")


@only("shape")
def test_every_parameter_group_follows_the_schedule_at_its_own_rate(script, monkeypatch):
    def three_groups(model, cfg):
        first, second, *rest = (parameter for parameter in model.parameters() if parameter.requires_grad)
        groups = [{"params": [first], "lr": cfg.lr / 10}, {"params": [second], "lr": 7e-5, "fixed_lr": True}]
        return torch.optim.AdamW([*groups, {"params": rest}], cfg.lr)

    monkeypatch.setattr(script.module, "build_optimizer", three_groups)
    flags = "--lr=1e-3", "--max_steps=3", "--out_dir=run"
    script.train(*flags, "--max_minutes=1e-9")
    script.train(*flags)  # the multiples must survive a resume
    rates = [group["lr"] for group in torch.load("run/last.pt")["optimizer"]["param_groups"]]
    assert rates == pytest.approx([0.25e-4, 7e-5, 0.25e-3])  # (1 + cos(120 degrees)) / 2 is a quarter


@only("shape")
def test_a_setting_at_the_end_of_config_is_part_of_the_runs_name(script):
    copy = copy_with(script, r"\n+(?=# These settings may change)", "\n    gain: float = 1.0  # mine\n\n\n")
    for gain in (0.5, 0.1):
        call(copy, *script.flags, "--max_steps=1", f"--gain={gain}")
    assert sorted(torch.load(path)["config"]["gain"] for path in Path("out").glob("*/*/last.pt")) == [0.1, 0.5]
    call(copy, *script.flags, "--max_steps=1", "--gain=0.5", "--out_dir=run")
    assert "gain=0.5" in refusal(call, copy, *script.flags, "--gain=0.1", "--out_dir=run")


@only("shape")
def test_numpy_and_torch_values_among_the_metrics_become_plain(script, monkeypatch):
    summarize = script.module.summarize
    mine = {"single": np.float32(0.5), "double": np.float64(0.25), "tensor": torch.tensor(2), "row": np.arange(2)}
    monkeypatch.setattr(script.module, "summarize", lambda rows, facts: summarize(rows, facts) | mine)
    printed = script.train("--out_dir=run", "--max_steps=1")
    saved = torch.load("run/last.pt", weights_only=True)["history"][-1]
    assert saved == printed and [saved[key] for key in mine] == [0.5, 0.25, 2, [0, 1]]


@only("shape")
def test_a_choice_with_capitals_can_be_selected(script):
    copy = copy_with(script, r"    seed: ", '    net: Literal["plain", "ConvNet"] = "plain"  # mine\n    seed: ')
    for spelling in ("ConvNet", "convnet"):
        assert copy.configurator.parse(copy.Config, [f"--net={spelling}"]) == {"net": "ConvNet"}


@only("shape")
def test_what_only_the_objective_trains_is_resumed_and_stays_out_of_the_model(script, monkeypatch):
    class Weighted(script.module.Objective):
        def __init__(self, model, cfg):
            super().__init__(model, cfg)
            self.log_variance = nn.Parameter(torch.zeros(()))
            self.again = nn.Sequential(model)

        def forward(self, batch):
            return {"loss": super().forward(batch)["loss"] * (-self.log_variance).exp() + self.log_variance}

    with monkeypatch.context() as patch:
        patch.setattr(script.module, "Objective", Weighted)
        trained = script.train("--out_dir=steady")
        script.train("--out_dir=stopped", "--max_minutes=1e-9")
        script.train("--out_dir=stopped")
    assert_same_run("steady", "stopped")
    assert torch.load("steady/last.pt")["extras"]["log_variance"] != 0
    assert script.eval("--ckpt=steady/last.pt")["val_loss"] == trained["val_loss"]


def test_a_sweeps_runs_are_named_by_presets_and_flags(tiny):
    script = tiny("train_shape")
    Path("shape_small.py").write_text("size = 16\nwidth = 2\nmax_steps = 1\nbatch_size = 2")
    out, _ = finish(start([sys.executable, script.path, "shape_small.py", f"--data={script.data}", "--seed", "3"]))
    folder = Path(json.loads(out)["out_dir"])
    assert folder.name.startswith("shape_small,data=data,seed=3-") and (folder / "last.pt").exists()
    assert "_hparams_/session_start_info" in EventAccumulator(str(folder)).Reload().PluginTagToContent("hparams")
    same_settings = ["--seed=3", "shape_small.py", f"--data={script.data}", "--log_every=1"]
    finish(start([sys.executable, script.path, *same_settings]))
    assert list(Path("out").glob("*/*")) == [folder]


def test_a_run_whose_last_evaluation_failed_is_not_finished(tiny):
    script = tiny("train_shape")
    broken = import_file(Path(script.edited("summarize = lambda *_: 1 / 0")).resolve(), "train_copy")
    with pytest.raises(ZeroDivisionError):
        call(broken, *script.flags, "--out_dir=run")
    assert script.train("--out_dir=run")["step"] == 4


@only("template")
def test_a_run_covers_the_modules_that_its_script_imports_and_no_others(script, capsys, monkeypatch):
    def edited(gain):
        Path("nets/blocks.py").write_text(f"GAIN = {gain}")
        return import_file(Path(script.edited("")).resolve(), "train_copy")

    Path("nets").mkdir()
    Path("nets/__init__.py").write_text("from . import blocks")
    Path("unused.py").write_text("")
    edited(1)
    monkeypatch.syspath_prepend(Path.cwd())
    importlib.import_module("nets")
    try:
        call(edited(1), *script.flags, "--max_minutes=1e-9")
        (first,) = Path("out").glob("*/*")
        assert (first / "source/nets/blocks.py").read_text() == "GAIN = 1" and (first / "source/data.py").exists()
        assert not (first / "source/unused.py").exists() and not (first / "source/torch").exists()
        assert call(edited(2), *script.flags, "--max_minutes=1e-9")["step"] == 1
        assert call(edited(2), f"--out_dir={first}", "--max_minutes=1e-9")["step"] == 2
    finally:
        del sys.modules["nets"], sys.modules["nets.blocks"]
    assert (first / "source-from-step-1/nets/blocks.py").read_text() == "GAIN = 2"
    assert "the source has changed" in capsys.readouterr().err


def test_a_finished_run_is_scored_again_and_left_as_it_was(tiny):
    script = tiny("train_shape")
    shutil.copytree(script.data, "mine")
    first = script.train("--data=mine", "--out_dir=run")
    before = Path("run/last.pt").read_bytes()
    assert script.train("--data=mine", "--out_dir=run") == first
    label = next(Path("mine/val").glob("*.csv"))
    label.write_text(re.sub(r"(\.\d\d)\d", r"\g<1>5", label.read_text()))  # of the same size
    assert script.train("--data=mine", "--out_dir=run")["mers_mm"] != first["mers_mm"]
    assert Path("run/last.pt").read_bytes() == before
