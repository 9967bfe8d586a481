"""The project installs as a package, and runs outside its checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, TASKS, finish, last_json, start, torchrun
from tiny_data import save, scene


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_from_its_presets_and_predicts_with_its_weights(source, tiny):
    for folder in ("config", "predict", "toolbox", "weights"):
        shutil.copytree(ROOT / folder, f"project/{folder}")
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
    site = Path("site").resolve()
    flags = ["config/shape_cpu.py", *tiny("train_shape").flags, "--max_steps=1", "--out_dir=run"]
    if source == "git":
        assert last_json(finish(start([*torchrun(1, "-m"), "train_shape", *flags], pythonpath=site))[0])["step"] == 1
    wanted = [f"train_{task}.py" for task in TASKS]
    for pattern in ("config/**/*.py", "weights/**/*.pt", "toolbox/**/*.py", "predict/*.py"):
        wanted += [path.relative_to(ROOT) for path in ROOT.glob(pattern)]
    assert [name for name in wanted if not (site / name).is_file()] == []
    if source == "git":  # the same files as the wheel's
        return

    for time in range(2):
        save(f"in/{time}.png", scene(0, 48, time))
    commands = {task: [*tiny(f"train_{task}").predict_flags("in"), f"--output={task}"] for task in TASKS}
    training = {task: tiny(f"train_{task}").flags for task in TASKS}
    code = f"""
import importlib, sys
for task, flags in {commands}.items():
    sys.argv[1:] = [f"config/{{task}}_cpu.py", *{training}[task], "--max_steps=1", f"--out_dir=run_{{task}}"]
    importlib.import_module("train_" + task).main()
    sys.argv[1:] = ["--mode=predict", *flags]
    importlib.import_module("train_" + task).main()
"""
    _, err = finish(start([sys.executable, "-c", code], pythonpath=site))
    for task in TASKS:
        assert err.count("using pretrained") == 5 and list(Path(task).rglob("*.png"))
