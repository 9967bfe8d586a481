"""The shipped weights are what a fresh clone runs. Each task's own tests hold them to stored results."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TASKS, call, refusal
from tiny_data import save, scene


def test_they_are_small_and_name_no_path():
    paths = [ROOT / f"weights/{task}.pt" for task in TASKS]
    assert sum(path.stat().st_size for path in paths) < 10.5e6
    for path in paths:
        state = torch.load(path, weights_only=True)
        assert "optimizer" not in state and not any(str(value).startswith("/") for value in state["config"].values())


@pytest.mark.parametrize("task", TASKS)
def test_init_from_pretrained_brings_its_network(tiny, task):
    script = tiny(f"train_{task}")
    flags = [f"--data={script.data}", "--batch_size=2", "--max_steps=1", "--lr=0", "--debug", "--out_dir=run"]
    call(script.module, "--init_from=pretrained", *flags)
    ours, shipped = (torch.load(path)["model"] for path in ("run/debug/last.pt", ROOT / f"weights/{task}.pt"))
    largest = max(shipped, key=lambda key: shipped[key].numel())
    assert torch.equal(ours[largest], shipped[largest].to(ours[largest].dtype))


def test_predict_takes_them_or_the_one_run_on_the_users_files_and_never_guesses(tiny, capsys):
    script = tiny("train_shape")
    save("in/a.png", scene())

    def chosen(mode="predict"):
        call(script.module, f"--mode={mode}", *(script.predict_flags("in") if mode == "predict" else []))
        return capsys.readouterr().err

    assert "using pretrained" in chosen() and Path("result/a.json").exists()
    script.train("--max_steps=1", "--debug")
    assert "--ckpt=pretrained or --ckpt=out/train_shape/" in refusal(chosen)  # a trial is nobody's choice
    shutil.rmtree("out")
    script.train("--max_steps=1")
    assert "using out/train_shape/" in chosen()
    script.train("--max_steps=2")
    assert refusal(chosen).count("best.pt") == refusal(chosen, "eval").count("best.pt") == 2


def test_predict_does_not_take_a_run_that_saw_only_built_in_data(tiny):
    script = tiny("train_template")
    script.train("--data=", "--max_steps=1", "--max_samples=1")
    assert "say which weights" in refusal(call, script.module, "--mode=predict", *script.predict_flags("in"))
