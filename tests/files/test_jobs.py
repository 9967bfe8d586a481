"""No single file ends a predict run."""

import errno
import os
from pathlib import Path

import pytest
import torch
from helpers import refusal
from tiny_data import save, scene, write_video

from configurator import UserError
from predict.jobs import Job, predict_all
from toolbox.formats.files import read_json, write_text

JOBS = [Job(name, {"image": Path(f"{name}.png")}, {"text": Path(f"{name}.txt")}) for name in "amz"]


def failing(fault):
    def work(job):
        if job.name == "m":
            fault()
        write_text(job.outputs["text"], "done")
        return job.name

    return work


@pytest.fixture(autouse=True)
def inputs():
    for job in JOBS:
        job.inputs["image"].touch()


@pytest.mark.parametrize(
    ("fault", "line"),
    [
        (lambda: 1 / 0, "m.png: ZeroDivisionError: .*--debug"),
        (lambda: bytearray(2**60), "m.png: out of memory"),
        (lambda: torch.empty(2**58), "m.png: out of memory"),
        (lambda: write_text(Path("m" * 300), ""), "mmm: cannot be written"),
    ],
)
def test_the_other_jobs_are_done_and_summarised(fault, line):
    summary = []
    with pytest.raises(UserError, match=line + r".*\(1 of 3 failed\)"):
        predict_all(JOBS, failing(fault), summary.extend)
    assert summary == ["a", "z"] and not list(Path().glob(".partial*"))


def test_debugging_and_a_full_disk_stop_at_once():
    def fill_disk():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        predict_all(JOBS, failing(fill_disk))
    with torch.autograd.set_detect_anomaly(True), pytest.raises(ZeroDivisionError):
        predict_all(JOBS, failing(lambda: 1 / 0))
    assert not Path("z.txt").exists()


def test_odd_names_are_predicted(script):
    stems = [os.fsdecode(b"caf\xe9"), "n" * 245, "z"]
    Path("in").mkdir()
    for stem in stems:
        if script.task == "interp":
            write_video(f"in/{stem}.mp4", [scene(0, 48, time) for time in range(2)])
        else:
            save(f"in/{stem}.png", scene())
    if script.task == "homography":  # <stem>_overlay.png cannot be that long
        assert "(1 of 3 failed)" in refusal(script.predict, "in")
        del stems[1]
    else:
        script.predict("in")
    assert set(stems) <= {path.stem for path in Path("result").rglob("*")}


def test_deeply_nested_json_gets_one_line():
    Path("deep.json").write_text("[" * 10**6)
    with pytest.raises(UserError, match=r"deep\.json.*nested too deeply"):
        read_json(Path("deep.json"))
