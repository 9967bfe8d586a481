"""A copied and edited script does what its author meant."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import call, import_file, refusal
from torch import nn


def copy_with(script, old, new):
    text, count = re.subn(old, new, script.path.read_text(), count=1)
    assert count == 1
    Path("train_copy.py").write_text(text)
    return import_file(Path("train_copy.py").resolve(), "train_copy")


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


def test_a_setting_at_the_end_of_config_is_part_of_the_runs_name(script):
    copy = copy_with(script, r"\n+(?=# These settings may change)", "\n    gain: float = 1.0  # mine\n\n\n")
    for gain in (0.5, 0.1):
        call(copy, *script.flags, "--max_steps=1", f"--gain={gain}")
    assert sorted(torch.load(path)["config"]["gain"] for path in Path("out").glob("*/*/last.pt")) == [0.1, 0.5]
    call(copy, *script.flags, "--max_steps=1", "--gain=0.5", "--out_dir=run")
    assert "gain=0.5" in refusal(call, copy, *script.flags, "--gain=0.1", "--out_dir=run")


def test_numpy_and_torch_values_among_the_metrics_become_plain(script, monkeypatch):
    summarize = script.module.summarize
    mine = {"single": np.float32(0.5), "double": np.float64(0.25), "tensor": torch.tensor(2), "row": np.arange(2)}
    monkeypatch.setattr(script.module, "summarize", lambda rows, facts: summarize(rows, facts) | mine)
    printed = script.train("--out_dir=run", "--max_steps=1")
    saved = torch.load("run/last.pt", weights_only=True)["history"][-1]
    assert saved == printed and [saved[key] for key in mine] == [0.5, 0.25, 2, [0, 1]]


def test_a_parameter_that_only_the_objective_owns_is_refused_by_name(script, monkeypatch):
    class Weighted(script.module.Objective):
        def __init__(self, model, cfg):
            super().__init__(model, cfg)
            self.log_variance = nn.Parameter(torch.zeros(()))

    monkeypatch.setattr(script.module, "Objective", Weighted)
    assert "Objective.log_variance" in refusal(script.train)


def test_a_choice_with_capitals_can_be_selected(script):
    copy = copy_with(script, r"    seed: ", '    net: Literal["plain", "ConvNet"] = "plain"  # mine\n    seed: ')
    for spelling in ("ConvNet", "convnet"):
        assert copy.configurator.parse(copy.Config, [f"--net={spelling}"]) == {"net": "ConvNet"}
