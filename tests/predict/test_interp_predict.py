import itertools
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import refusal
from tiny_data import save, scene

import data
import models


@pytest.fixture
def script(tiny):
    return tiny("train_interp")


def sliding(*shifts):
    """Views of one picture, moved right by whole pixels."""
    return [scene(0, 160)[40:104, 40 - shift : 136 - shift].copy() for shift in shifts]


def error(a, b):
    return np.abs(np.asarray(a, float) - b)[16:-16, 24:-24].mean()


def test_frames_keep_their_originals_and_order(script):
    for number, image in zip((1, 2, 10), sliding(0, 6, 12)):
        save(f"in/f{number}.png", image)
    script.predict("in", "--factor=3")
    frames = [data.read_image(path) for path in sorted(Path("result").iterdir())]
    assert len(frames) == 7 and np.array_equal(frames[::3], sliding(0, 6, 12))
    assert max(map(error, frames, sliding(*range(0, 13, 2)))) < 1.5
    assert "longer result" in refusal(script.predict, "in", "--factor=2")


def test_nothing_is_blended_across_a_cut(script):
    for i, image in enumerate([*sliding(0, 4), scene(5, 160)[40:104, 40:136]]):
        save(f"in/{i}.png", image)
    script.predict("in")
    frames = [data.read_image(path) for path in sorted(Path("result").iterdir())]
    assert np.array_equal(frames[3], frames[2]) and error(frames[1], sliding(2)[0]) < 1.5


def test_tiles_leave_no_seams():
    frames = torch.rand(1, 4, 3, 50, 77)
    torch.testing.assert_close(models.in_tiles(lambda tile: tile[:, 1], frames, 32), frames[:, 1])
    counter = itertools.count()
    levels = models.in_tiles(
        lambda tile: torch.full_like(tile[:, 1], next(counter) % 2), torch.zeros(1, 4, 1, 8, 400), 128
    )
    assert levels.diff().abs().max() < 0.07 and levels.max() == 1


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_video_with_dropped_frames_keeps_its_pieces_and_its_times(name):
    places = [*range(3), *range(11, 48)]
    data.write_video(Path(name), ((Fraction(i, 30), scene(0, 32, i)) for i in places), Fraction(30), like=None)
    times, frames = zip(*data.read_video(Path(name)))
    pieces = [data.read_frames(clip, range(len(clip.frames))) for clip in data.find_clips(Path.cwd())[0]]
    assert np.array_equal(np.concatenate(pieces), frames)
    assert [float(30 * time) for time in times] == pytest.approx(places, abs=0.7)
