"""The shipped weights are what a fresh clone runs. Each task's own tests hold them to stored results."""

from pathlib import Path

import pytest
import torch
from helpers import ROOT, TASKS, call
from tiny_data import save, scene


def test_they_are_small_and_name_no_path():
    paths = [ROOT / f"weights/{task}.pt" for task in TASKS]
    assert sum(path.stat().st_size for path in paths) < 10.5e6
    for path in paths:
        state = torch.load(path, weights_only=True)
        assert "optimizer" not in state and not any(str(value).startswith("/") for value in state["config"].values())


def test_predict_falls_back_to_them_and_points_to_them_after_a_run_on_built_in_data(tiny, capsys):
    script = tiny("train_homography")
    save("in/a.png", scene())
    call(script.module, "--mode=predict", *script.predict_flags("in"))
    assert "using the pretrained" in capsys.readouterr().err and Path("result/a.json").exists()
    for flags, pointed in ((["--data="], True), ([], False)):
        script.train(*flags, "--max_steps=1")
        call(script.module, "--mode=predict", *script.predict_flags("in"))
        said = capsys.readouterr().err
        assert "using out/train_homography" in said and ("only built-in data" in said) == pointed


@pytest.mark.parametrize("task", TASKS)
def test_init_from_pretrained_brings_its_network(tiny, task):
    script = tiny(f"train_{task}")
    flags = [f"--data={script.data}", "--batch_size=2", "--max_steps=1", "--lr=0", "--debug", "--out_dir=run"]
    call(script.module, "--init_from=pretrained", *flags)
    ours, shipped = (torch.load(path)["model"] for path in ("run/debug/last.pt", ROOT / f"weights/{task}.pt"))
    largest = max(shipped, key=lambda key: shipped[key].numel())
    assert torch.equal(ours[largest], shipped[largest].to(ours[largest].dtype))
