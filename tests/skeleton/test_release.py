"""What a release must keep doing: open stored work, install, and follow its own docs."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, TASKS, TINY, call, finish, last_json, start, torchrun
from tiny_data import save, scene, write_video

STORED = ROOT / "tests/checkpoints"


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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_every_task_and_finds_its_presets(source, tiny):
    shutil.copytree(ROOT / "config", "project/config")
    for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md", ROOT / "LICENSE"]:
        shutil.copy(path, "project")
    pip, offline = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "./project"], check=True)
        package = next(Path().glob("*.whl"))
    else:
        for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
            subprocess.run(["git", "-C", "project", *words.split()], check=True)
        package = f"git+{Path('project').resolve().as_uri()}"
    subprocess.run([*pip, "install", *offline, "--target=site", package], check=True)
    for task in TASKS:
        launcher = [sys.executable, "-m"] if source == "wheel" else torchrun(1, "-m")
        flags = [f"config/{task}_cpu.py", *tiny(f"train_{task}").flags, "--max_steps=1", f"--out_dir={task}"]
        code = f"import train_{task} as script; print(script.configurator.__file__)"
        out, _ = finish(start([*launcher, f"train_{task}", *flags], pythonpath=Path("site").resolve()))
        assert last_json(out)["step"] == 1
    out, _ = finish(start([sys.executable, "-c", code], pythonpath=Path("site").resolve()))
    assert Path(out.strip()).parent == Path("site").resolve()


def run_page(page):
    """Every python, torchrun and cp line of a page's shell blocks, shortened. Its diff block is applied to the copy."""
    for path in ROOT.glob("*.py"):
        shutil.copy(path, ".")
    shutil.copytree(ROOT / "config", "config")
    results, copy = [], None
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if language == "diff":
            for hunk in block.split("@@\n"):
                old, new = ("".join(x[1:] for x in hunk.splitlines(True) if x[0] != sign) for sign in "+-")
                assert copy.read_text().count(old) == 1
                copy.write_text(copy.read_text().replace(old, new))
        for words in (shlex.split(line, comments=True) for line in block.splitlines() if language == "bash"):
            name = next((word for word in words if word.startswith("train_")), None)
            if words[:1] == ["cp"]:
                copy = Path(shutil.copy(*words[1:]))
            elif name:
                task = re.search(r'TASK = "(\w+)"', Path(name).read_text())[1]
                short = [*TINY[task].split(), "--max_steps=2", "--debug"] * ("--mode" not in " ".join(words))
                launcher = torchrun(2) if words[0] == "torchrun" else [sys.executable]
                results.append(last_json(finish(start([*launcher, *words[words.index(name) :], *short]))[0]))
    return results


def test_the_readmes_commands():
    for i in range(3):
        save(f"photos/{i}.jpg", scene(i))
    save("composite.jpg", scene())
    save("mask.png", scene()[..., 0])
    write_video("clip.mp4", [scene(0, 48, time) for time in range(3)])
    assert len(run_page("README.md")) >= 4 and Path("result/composite.png").exists()


def test_the_walk_through():
    trained, evaluated = run_page("docs/new-experiment.md")
    assert len(list(Path("out/train_smooth").iterdir())) == 1 and evaluated["step"] == trained["step"]
    assert '"bending"' in next(Path("out/train_smooth").glob("*/metrics.jsonl")).read_text()
