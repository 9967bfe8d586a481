from pathlib import Path

import pytest
from helpers import refusal, rows, shared
from tiny_data import save, scene, write_video

import data


@pytest.fixture
def script(tiny):
    return tiny("train_homography")


def test_real_pairs_from_two_folders_and_from_clips(script):
    for i in range(4):
        save(f"twins/a/{i}.png", scene(i))
        save(f"twins/b/{i}.jpg", scene(i, 48, 1))
    Path("clips").mkdir()
    write_video("clips/a.mp4", [scene(0, 48, time) for time in range(40)])
    assert "no labels" in refusal(script.train, "--data=twins", "--aligned=false")
    for i, flags in enumerate(
        (["--data=twins"], ["--data=twins", "--aligned=false"], ["--data=clips", "--frame_gap=3"])
    ):
        script.train(*flags, "--loss=photometric", f"--out_dir={i}")
    assert len({rows(str(i))[0]["loss"] for i in range(3)}) == 3
    assert [len(split) for split in data.find_pairs(Path("twins"))] == [4, 0]


def test_shared_layouts():
    count = lambda name: tuple(map(len, data.find_pairs(shared(f"data/{name}"))))  # noqa: E731
    assert (count("coco"), count("planar"), count("roadscene")) == ((388, 194), (0, 35), (74, 0))
