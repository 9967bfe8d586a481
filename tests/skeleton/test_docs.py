"""The commands and recipes of the docs do what they say."""

import ast
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    assert_same_run,
    call,
    finish,
    import_file,
    last_json,
    needs_dinov2,
    rows,
    start,
    torchrun,
)
from tiny_data import save, scene, write_video


def apply_diff(path, diff):
    for hunk in diff.split("@@\n"):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        assert path.read_text().count(old) == 1
        path.write_text(path.read_text().replace(old, new))


def replace_definitions(path, code):
    def definitions(text):
        for node in ast.parse(text).body:
            name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", None)
            yield name, ast.get_source_segment(text, node)

    text = path.read_text()
    old = dict(definitions(text))
    for name, new in definitions(code):
        text = text.replace(old[name], new) if name in old else text.replace("# ---- Train", f"{new}\n# ---- Train")
    path.write_text(text)


def run_command(words, task, is_read_again):
    """A documented command, made tiny if it trains. Eval and predict never choose a --debug run by themselves."""
    name = next(word for word in words if word.startswith("train_"))
    flags = words[words.index(name) + 1 :]
    if not any(flag.startswith("--mode=") for flag in flags):
        tiny = TINY.get(task or Path(name).stem.removeprefix("train_"), "")
        flags += [*tiny.split(), "--max_steps=2", "--batch_size=2"]
        flags += ["--debug"] * (not is_read_again)
    if words[0] == "torchrun":
        return last_json(finish(start([*torchrun(2), name, *flags]))[0])
    return call(import_file(Path(name).resolve(), f"documented_{Path(name).stem}"), *flags)


def follow(text, task=None):
    """Run the python, torchrun and cp lines of the shell blocks. Diffs and Python blocks edit the latest copy."""
    for path in ROOT.glob("train_*.py"):
        shutil.copy(path, ".")
    for name in ("SIMULATED_VALIDATION", "THRESHOLD_SCENES"):  # renderings take long
        replace_definitions(Path("train_shape.py"), f"{name} = 8")
    for i in range(3):
        save(f"photos/{i}.jpg", scene(i))
    results, copy = [], None
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if copy and language != "bash":
            (apply_diff if language == "diff" else replace_definitions)(copy, block)
        for words in (shlex.split(line, comments=True) for line in block.splitlines() if language == "bash"):
            if words[:1] == ["cp"]:
                copy = Path(shutil.copy(*words[1:]))
            elif any(word.startswith("train_") for word in words):
                results.append(run_command(words, task, bool(re.search(r"--mode=(?!.*--ckpt)", text))))
    return results


def section(heading):
    return (ROOT / "docs/new-experiment.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]


def recipe(heading, task="shape"):
    """The results of one section of the page on experiments, and the folder of its run."""
    results = follow(section(heading), task)
    (last,) = Path().rglob("last.pt")
    return results, last.parent


def test_the_readmes_commands():
    save("cutout.png", np.dstack([scene(1), np.pad(np.full((16, 16), 255, np.uint8), 16)]))
    save("room.jpg", scene())
    write_video("clip.mp4", [scene(0, 48, time) for time in range(3)])
    for name in ("left.jpg", "right.jpg", "nuclei.tif", "robot.png"):
        save(name, scene())
    needs_dinov2()
    follow((ROOT / "README.md").read_text())
    results = [
        "result/cutout.png",
        "panorama/left_canvas.png",
        "slow.mp4",
        "objects/segments.csv",
        "shape/robot.json",
    ]
    assert all(Path(name).exists() for name in results) and len(list(Path("out").glob("*/*/last.pt"))) == 2


def test_a_setting_and_a_loss_term():
    (trained, evaluated), run = recipe("A setting and a loss term")
    assert "bending_weight=0.5" in run.name and rows(run)[0]["bending"] > 0 and evaluated["step"] == trained["step"]


def test_another_network():
    (trained,), run = recipe("Another network")
    assert torch.load(run / "last.pt")["model"]["net.0.weight"].shape == (32, 3, 8, 8) and trained["mers_mm"] > 0


def test_an_ema_of_the_weights():
    _, run = recipe("An EMA of the weights")
    weights = torch.load(run / "last.pt")["model"]
    average, trained = (weights[f"net.{copy}.head.2.bias"].norm() for copy in ("average", "trained"))  # from zero
    assert 0.005 * trained < average < 0.03 * trained


def test_two_learning_rates():
    _, run = recipe("Two learning rates")
    first, second = torch.load(run / "last.pt")["optimizer"]["param_groups"]
    assert second["lr"] == pytest.approx(3 * first["lr"]) and 0 < first["lr"] < 1e-3


def test_a_new_task():
    (trained, _), run = recipe("A new task", "template")
    assert trained["baseline_psnr"] == pytest.approx(20, abs=0.1)  # a noise of 0.1
    assert torch.load(run / "last.pt")["task"] == "denoise" and len(list(Path("denoised").glob("*.png"))) == 3
    call(import_file(Path("train_denoise.py").resolve(), "denoise"), run / "config.py", "--out_dir=again")
    assert_same_run(run, "again")


def test_an_adversarial_loss(tiny):
    (trained, shipped), run = recipe("An adversarial loss")
    stock = tiny("train_shape").module
    assert shipped == call(stock, "--mode=eval", "--ckpt=pretrained", "--debug")
    assert call(stock, "--mode=eval", f"--ckpt={run}/last.pt", "--debug")["mers_mm"] == trained["mers_mm"]

    critic, fake = torch.nn.Linear(6, 1), torch.randn(4, 2, 3, requires_grad=True)
    terms = import_file(Path("train_critic.py").resolve(), "critic").adversarial_terms(
        critic, fake, torch.ones(4, 2, 3)
    )
    for name, reached in (("critic", [True, False]), ("adversarial", [False, True])):
        gradients = torch.autograd.grad(terms[name], [critic.weight, fake], allow_unused=True)
        assert [gradient is not None for gradient in gradients] == reached


def test_a_sweep_over_seeds(tiny, capsys):
    loop, table = re.findall(r"```\w+\n(.*?)```", section("A sweep over seeds"), re.DOTALL)
    commands = subprocess.check_output(
        ["bash", "-c", f'python() {{ echo "${{@:2}}" >&2; }}; exec 2>&1; {loop}'], text=True
    )
    for flags in map(str.split, commands.splitlines()):
        with open(f"{flags[0].removeprefix('--lr=')}.jsonl", "a") as file:
            print(json.dumps(tiny("train_shape").train(*flags, "--max_steps=1")), file=file)
    assert len({folder.name.rsplit("-", 1)[0] for folder in Path("out").glob("*/*")}) == 6
    exec(table)
    scores = [json.loads(line)["mers_mm"] for line in Path("3e-3.jsonl").read_text().splitlines()]
    assert f"| 3e-3 | {np.mean(scores):.2f} ± {np.std(scores, ddof=1):.2f} |" in capsys.readouterr().out


def test_a_loader_for_your_own_layout(capsys):
    for i, stem in enumerate("abcd"):
        save(f"triplets/gt/{stem}.jpg", scene(i))
        save(f"triplets/composite/{stem}.jpg", scene(i) // 2)
        save(f"triplets/mask/{stem}.png", np.pad(np.full((16, 16), 255, np.uint8), 16))
    (trained,), _ = recipe("A loader for your own layout", "harmonizer")
    assert "found 4 composites" in capsys.readouterr().err and trained["baseline_fmse"] > 100


def test_a_backbone_of_your_own():
    (trained,), run = recipe("A backbone of your own under the panoptic heads", "panoptic")
    assert torch.load(run / "last.pt")["model"]["backbone.0.weight"].shape == (32, 3, 8, 8) and trained["miou"] > 0
