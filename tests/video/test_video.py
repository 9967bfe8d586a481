"""Reading and writing video files."""

from pathlib import Path

import numpy as np
import pytest
from tiny_data import probe, scene, write_video

import data
from configurator import UserError

PHOTO = scene()[:37, :45]


@pytest.mark.parametrize("colorspace", [None, 1])
def test_a_video_keeps_its_colours_audio_and_rate(colorspace):
    colour = np.full((35, 47, 3), (200, 40, 90), np.uint8)
    source = write_video("in.mp4", [colour] * 12, 25, audio=True, colorspace=colorspace)
    data.write_video(Path("out.mp4"), data.read_video(source), data.video_rate(source), like=source)
    frames, rate, seconds, sound = probe("out.mp4")
    assert (len(frames), rate, seconds) == (12, 25, pytest.approx(0.48)) and sound == probe(source)[3] != b""
    assert np.abs(frames[5].astype(int) - colour).max() <= 3


def test_a_rotated_video_is_read_as_players_show_it():
    import cv2

    source = write_video("in.mp4", [PHOTO] * 3, rotation=90)
    shown = cv2.VideoCapture(str(source)).read()[1][..., ::-1]
    assert shown.shape == (45, 37, 3) and np.abs(next(data.read_video(source))[1].astype(int) - shown).mean() < 3


@pytest.mark.parametrize("name", ["in.mp4", "in.mkv"])
def test_a_torn_video_is_an_error_and_leaves_no_output(name):
    source = write_video(name, [scene(i, 64) for i in range(30)])
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 2 // 3])
    with pytest.raises(UserError, match=name):
        data.write_video(Path("out/a.mp4"), data.read_video(source), data.video_rate(source), like=source)
    assert not list(Path("out").glob("*"))
