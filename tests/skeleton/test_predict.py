"""Predict on many files: ranks share them, and a bad one costs only its own result."""

import json
import shutil
from pathlib import Path

import pytest
import tqdm
from helpers import finish, refusal, start, torchrun
from PIL import Image
from tiny_data import save, scene, write_video

from data import progress
from predict.harmonizer import harmonizer_jobs
from predict.homography import homography_jobs
from predict.interp import interp_jobs


@pytest.fixture(params=["harmonizer", "homography", "panoptic", "shape"])
def per_image(request, tiny):
    """The scripts that take a folder of separate images, and five of those."""
    for i in range(5):
        save(f"in/{i}.png", scene(i))
    return tiny(f"train_{request.param}")


def written(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("[!.]*.*")}


def test_a_bad_file_is_named_and_the_rest_is_done(per_image, capsys):
    Path("in/1.png").unlink()
    Path("in/2.png").unlink()
    per_image.predict("in", "--output=good")
    for i in (1, 2):
        Path(f"in/{i}.png").write_text("no image")
    said = refusal(per_image.predict, "in") + capsys.readouterr().err
    assert "in/1.png" in said and "in/2.png" in said and "2 of 5 failed" in said
    assert written("result") == written("good") != {}


def test_results_are_made_again_but_no_file_of_the_users_is_replaced(per_image):
    per_image.predict("in")
    first = written("result")
    per_image.predict("in")
    assert written("result") == first
    edited = max(Path("result").rglob("4*.png"))
    edited.write_text("mine")
    save("in/0.png", scene(7))
    assert str(edited) in refusal(per_image.predict, "in")
    assert written("result") == first | {edited.relative_to("result"): b"mine"}


def test_eval_spares_the_users_files_and_keeps_earlier_scores(tiny):
    script = tiny("train_template")
    save("other/a.png", scene(1))
    save("scores/a.png.png", scene(2))
    script.eval("--output=scores")
    assert "scores/a.png.png: is your own file" in refusal(script.eval, "--output=scores", "--val_data=other")
    Path("scores/a.png.png").unlink()
    for _ in range(2):
        script.eval("--output=scores", "--val_data=other")
    assert [json.loads(line)["name"] for line in Path("scores/scores.jsonl").read_text().splitlines()] == [
        "6.png",
        "a.png",
    ]


def test_a_failed_predict_leaves_the_folder_as_it_was(per_image):
    per_image.predict("in")
    before = written("result")
    Path("bad").mkdir()
    Path("bad/0.png").write_text("no image")
    assert "bad/0.png" in refusal(per_image.predict, "bad")
    assert written("result") == before


def test_two_ranks_share_the_files_and_write_what_one_does(tiny):
    script = tiny("train_panoptic")
    for i in range(5):
        save(f"in/{i}.png", scene(i))
    script.predict("in")
    shutil.move("result", "alone")
    spy = """
from predict import jobs as file_jobs

def spy(jobs, work, *args, original=file_jobs.attempt_each):
    return original(jobs, lambda job: Path(f"{job.name} by {RANK}").touch() or work(job), *args)

file_jobs.attempt_each = spy
"""
    flags = ["--mode=predict", f"--ckpt={script.checkpoint}", *script.predict_flags("in")]
    finish(start([*torchrun(2), script.edited(spy), *flags]))
    assert written("result") == written("alone")
    assert sorted(path.name for path in Path().glob("* by *")) == [f"{i} by {i % 2}" for i in range(5)]


def test_long_work_shows_its_total_and_time_left_in_a_log_file(capsys, monkeypatch):
    now = [0]
    monkeypatch.setattr(tqdm.std, "time", lambda: now[0])
    list(progress(range(3)))
    assert capsys.readouterr().err == ""
    for _ in progress(range(3)):
        now[0] += 60
    first, *_, last = capsys.readouterr().err.splitlines()
    assert "1/3 [01:00<02:00" in first and "3/3" in last


def test_a_live_photos_film_is_passed_over(script, capsys):
    for i in range(2):
        save(f"in/{i}.png", scene(0, 48, i))
    script.predict("in", "--output=clean")
    write_video("in/0.mov", [scene()] * 2)
    script.predict("in")
    assert written("result") == written("clean") and "0.mov" in capsys.readouterr().err


def test_a_video_without_a_partner_and_an_animation_among_frames_are_passed_over(capsys):
    for folder in ("in", "second"):
        for i in range(2):
            save(f"{folder}/{i}.png", scene(i))
    save("in/preview.gif", scene(), save_all=True, append_images=[Image.fromarray(scene(1))])
    assert [job.name for job in homography_jobs("in", "second", "out")] == ["0", "1"]
    assert [job.name for job in harmonizer_jobs("in", "second", "", Path("out"), False)] == ["0", "1"]
    assert len(interp_jobs("in", "out")[0].inputs) == 2
    assert capsys.readouterr().err.count("preview.gif") == 3
