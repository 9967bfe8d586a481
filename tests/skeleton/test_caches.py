"""Decoded samples are kept for one job, in private and within bounds, and never change a result."""

import stat
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_run
from tiny_data import save, scene

import data
from data import stored
from toolbox.formats.images import read_image

READS = []


@stored
def read(path, *others):
    READS.append(path)
    return read_image(path)


@pytest.fixture(autouse=True)
def no_reads():
    READS.clear()
    Path("run").mkdir()


def test_an_entry_lasts_for_one_job_in_a_private_folder():
    path = save("a.bmp", scene(0))
    for seed in range(2):
        save(path, scene(seed))  # of the same size
        with data.sample_cache(Path("run"), ""):
            assert all(np.array_equal(read(path), scene(seed)) for _ in range(3))
            assert stat.S_IMODE(Path("run/.samples").stat().st_mode) == 0o700
        assert len(READS) == seed + 1 and list(Path("run").iterdir()) == []


def test_what_a_killed_job_left_is_never_read():
    path = save("a.png", scene(0))
    with data.sample_cache(Path("run"), "run/.samples"):  # kept, as after a kill
        read(path)
    with data.sample_cache(Path("run"), ""):
        assert np.array_equal(read(save(path, scene(1))), scene(1))


def test_a_named_folder_is_kept_for_later_jobs():
    path = save("a.png", scene())
    for _ in range(2):
        with data.sample_cache(Path("run"), "kept"):
            assert np.array_equal(read(path), scene())
    assert len(READS) == 1


def test_equal_arguments_share_an_entry_and_others_do_not():
    path, word = save("a.png", scene()), "word"
    with data.sample_cache(Path("run"), ""):
        read(path, word, word)
        read(Path("a.png"), word, "".join(["wo", "rd"]))
        assert len(READS) == 1
        for last in (0, 1):
            read(path, np.append(np.zeros(5000), last))
        assert len(READS) == 3


@pytest.mark.parametrize(("limit", "value", "kept"), [("MOST_BYTES", 20_000, 3), ("SPARE_BYTES", 1e18, 0)])
def test_the_cache_is_bounded_and_leaves_room_on_the_disk(monkeypatch, limit, value, kept):
    monkeypatch.setattr(f"data.{limit}", value)
    paths = [save(f"{i}.png", scene(i)) for i in range(5)]  # 7 kB each
    with data.sample_cache(Path("run"), ""):
        assert all(np.array_equal(read(paths[i % 5]), scene(i % 5)) for i in range(10))
    assert len(READS) == 10 - kept


def test_a_run_is_the_same_without_the_cache_and_leaves_no_samples(script, monkeypatch):
    monkeypatch.setattr("data.MOST_BYTES", -1)
    script.train("--out_dir=without")
    assert_same_run(script.checkpoint.parent, "without")
    assert not Path("without/.samples").exists()


def test_a_label_that_is_mended_between_jobs_is_read_again(tiny):
    script = tiny("train_shape")
    save("set/train/a.png", scene(0, 32))
    save("set/val/b.png", scene(1, 32))
    Path("set/train/a.csv").write_text("0,0,0\n0,0,250\n")
    for length, error in ((250, 0), (350, 55)):  # 100 mm too long at the tip, and so 55 on average
        Path("set/val/b.csv").write_text(f"0,0,0\n0,0,{length}\n")
        scores = script.train("--data=set", "--max_steps=1", f"--out_dir=run{length}")
        assert scores["baseline_mers_mm"] == pytest.approx(error, abs=1e-6)
