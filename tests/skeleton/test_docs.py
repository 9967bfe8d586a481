"""The commands and recipes of the docs do what they say."""

import ast
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import skimage
import timm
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
from tiny_data import save, scene

import demo
from toolbox.formats.images import read_image, resize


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


def run_command(words, task, is_read_again, extra):
    """A documented command, made tiny if it trains. Eval and predict never choose a --debug run by themselves."""
    name = next(word for word in words if word.startswith("train_"))
    flags = words[words.index(name) + 1 :]
    if not any(flag.startswith("--mode=") for flag in flags):
        tiny = TINY.get(Path(name).stem.removeprefix("train_")) or TINY[task]
        given = {flag.split("=")[0] for flag in flags}
        flags += [flag for flag in tiny.split() if flag.split("=")[0] not in given]
        flags += ["--max_steps=2", "--batch_size=2", *extra]
        flags += ["--debug"] * (not is_read_again)
    if words[0] == "torchrun":
        return last_json(finish(start([*torchrun(2), name, *flags]))[0])
    return call(import_file(Path(name).resolve(), f"documented_{Path(name).stem}"), *flags)


def follow(text, task=None, *extra):
    """Run the python, torchrun and cp lines of the shell blocks. Diffs and Python blocks edit the latest copy."""
    for path in ROOT.glob("train_*.py"):
        shutil.copy(path, ".")
    for i in range(3):
        save(f"photos/{i}.jpg", scene(i))
    text = text.replace("PHOTOS", "photos")
    results, copy = [], None
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if copy and language != "bash":
            (apply_diff if language == "diff" else replace_definitions)(copy, block)
        for words in (shlex.split(line, comments=True) for line in block.splitlines() if language == "bash"):
            if words[:1] == ["cp"]:
                copy = Path(shutil.copy(*words[1:]))
            elif any(word.startswith("train_") for word in words):
                results.append(run_command(words, task, bool(re.search(r"--mode=(?!.*--ckpt)", text)), extra))
    return results


def section(heading):
    return (ROOT / "docs/new-experiment.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]


def recipe(heading, task, *extra):
    """The results of one section of the page on experiments, and the folder of its run."""
    results = follow(section(heading), task, *extra)
    (last,) = Path().rglob("last.pt")
    return results, last.parent


def test_the_demo_and_then_the_readmes_commands():
    needs_dinov2()
    users_file = save("room.jpg", skimage.data.coffee() | 1).read_bytes()
    printed, _ = finish(start([sys.executable, ROOT / "demo.py"]))
    readme = (ROOT / "README.md").read_text()
    commands = re.findall(r"^python .*\n", printed, re.MULTILINE)
    assert len(commands) == 5 and all(command in readme for command in commands)
    assert Path("room.jpg").read_bytes() == users_file and read_image(demo.SHEET).std() > 30

    cutout = demo.cup_in_cold_light()
    errors = []
    for image in (cutout[..., :3], demo.read("result/cutout.png")):
        errors.append(np.abs(image - skimage.data.coffee().astype(int))[cutout[..., 3] > 127].mean())
    assert errors[1] < 0.8 * errors[0]

    alignment = json.loads(Path("panorama/left.json").read_text())
    x, y, scale = np.array(alignment["H"]) @ [400, 400, 1]  # a corner of the tilted view
    assert alignment["ok"] and (x / scale, y / scale) == pytest.approx((410 - 240, 400), abs=2)

    halfway = resize(skimage.data.chelsea(), 240, 320, box=(67, 33, 379, 267)).astype(int)
    frames = [demo.video_frame("slow.mp4", index) for index in (8, 12)]
    assert np.abs(frames[1] - halfway).mean() < np.abs(frames[0] - halfway).mean() / 3

    assert Path("objects/segments.csv").read_text().count(",nucleus,") == pytest.approx(55, abs=5)  # 55 are drawn
    assert json.loads(Path("shape/robot.json").read_text())["ok"]

    follow(readme)  # over the demo's outputs
    assert len(list(Path("out").glob("*/*/last.pt"))) == 2


def test_a_setting_and_a_loss_term(tiny):
    (trained, evaluated), run = recipe("A setting and a loss term", "interp", f"--data={tiny('train_interp').data}")
    assert torch.load(run / "last.pt")["config"]["edge_weight"] == 0.5 and rows(run)[0]["edges"] > 0
    assert evaluated["psnr"] == trained["psnr"]


def test_add_a_filter():
    _, run = recipe("Add a filter", "harmonizer")
    model, cfg = sys.modules["documented_train_fade"].load(run / "last.pt")
    mask = np.pad(np.ones((16, 16), bool), 16)
    _, arguments = sys.modules["documented_train_fade"].harmonize(model, cfg, scene(), mask)
    assert arguments["fade"] != 0


def test_your_own_dataset(tiny):
    np.save("triplets.npy", np.full((4, 3, 24, 24, 3), 100, np.uint8))
    _, run = recipe("Your own Dataset", "interp", f"--val_data={tiny('train_interp').data}")
    assert rows(run)[0]["loss"] == pytest.approx(np.log(1e-4), abs=0.1)  # log_mse's floor, as nothing moves


def test_a_timm_backbone(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create(name, **options))  # offline
    follow(section("A timm backbone"), "homography")
    panoptic, homography = (torch.load(path)["model"] for path in sorted(Path("out").rglob("last.pt")))
    assert panoptic["backbone.net.conv1.weight"].shape == (64, 3, 7, 7)
    assert homography["encoder.stem.conv.weight"].shape == (32, 2, 3, 3)


def test_lower_the_rate_of_a_stopped_run():
    text = section("Lower the rate of a stopped run").replace("minutes=0.5", "minutes=1e-9")
    stopped, finished = follow(text, "panoptic", "--log_every=1", "--warmup_steps=0")
    assert stopped == {"step": 1, "stopped": True} and finished["step"] == 2
    assert [row["lr"] for row in rows("out/slower/debug")] == pytest.approx([3e-3, 1e-3 / 2])  # the cosine halves it


def test_two_learning_rates():
    _, run = recipe("Two learning rates", "homography", "--weights=")
    head, encoder = torch.load(run / "last.pt")["optimizer"]["param_groups"]
    assert encoder["lr"] == pytest.approx(head["lr"] / 10) and 0 < head["lr"] < 1e-3  # both are warming up


def test_an_ema_of_the_weights(tiny):
    _, run = recipe("An EMA of the weights", "interp", f"--data={tiny('train_interp').data}", "--keep_every=1")
    first, second = (torch.load(path)["model"] for path in sorted(run.glob("step_*.pt")))
    moved = [key for key in first if ".trained." in key and not first[key].equal(second[key])]
    assert moved
    for key in moved:
        average = second[key.replace(".trained.", ".average.module.")]
        torch.testing.assert_close(average, first[key].lerp(second[key], 0.01), rtol=1e-6, atol=1e-8)


def test_a_new_task():
    (trained, _), run = recipe("A new task", "template")
    assert trained["baseline_psnr"] == pytest.approx(20, abs=0.1)  # a noise of 0.1
    assert torch.load(run / "last.pt")["task"] == "denoise" and len(list(Path("denoised").glob("*.png"))) == 3
    call(import_file(Path("train_denoise.py").resolve(), "denoise"), run / "config.py", "--out_dir=again")
    assert_same_run(run, "again")


def test_an_adversarial_loss(tiny):
    stock = tiny("train_interp")
    (trained,), run = recipe("An adversarial loss", "interp", f"--data={stock.data}")
    assert call(stock.module, "--mode=eval", f"--ckpt={run}/last.pt", "--debug")["psnr"] == trained["psnr"]
    assert "critic.0.weight" in torch.load(run / "last.pt")["extras"]

    critic, fake = torch.nn.Linear(3, 1), torch.randn(4, 3, requires_grad=True)
    terms = sys.modules["documented_train_critic"].adversarial_terms(critic, fake, torch.ones(4, 3))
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
            print(json.dumps(tiny("train_homography").train(*flags, "--max_steps=1")), file=file)
    assert len({folder.name.rsplit("-", 1)[0] for folder in Path("out").glob("*/*")}) == 6
    exec(table)
    scores = [json.loads(line)["mace"] for line in Path("3e-3.jsonl").read_text().splitlines()]
    assert f"| 3e-3 | {np.mean(scores):.2f} ± {np.std(scores, ddof=1):.2f} |" in capsys.readouterr().out
