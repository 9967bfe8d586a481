"""The project installs as a package, and runs outside its checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, TASKS, finish, last_json, start, torchrun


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
