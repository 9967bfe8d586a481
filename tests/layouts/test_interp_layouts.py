import itertools
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from helpers import shared
from tiny_data import save, scene

import data
import train_interp as interp
from toolbox.formats.video import read_video, write_video


def test_layouts():
    for name in ("vimeo/sequences/00001/0001", "vimeo/sequences/00002/0001"):
        for i in range(7):
            save(f"{name}/im{i + 1}.png", scene(0, 32, i))
    for kind, count in (("tri", 3), ("sep", 7)):
        Path(f"vimeo/{kind}_trainlist.txt").write_text("00001/0001\n\n")
        Path(f"vimeo/{kind}_testlist.txt").write_text("00002/0001\n")
        (clip,), (window,), _ = interp.load_data(interp.Config(data="vimeo"), {})
        assert (len(clip.frames), window.name, window.target) == (count, f"00002_0001_{count // 2}", count // 2)
    paths = [save(f"snu/test/GOPRO_test/scene/{i:06}.png", scene(0, 32, i)) for i in range(7)]
    Path("snu/test-easy.txt").write_text(" ".join(f"data/SNU-FILM/{path.relative_to('snu')}" for path in paths[2:5]))
    (clip,) = data.find_clips(Path("snu"))[1]
    assert np.array_equal(data.read_frames(clip, [0, 2, 3, 4, 6]), [scene(0, 32, i) for i in (0, 2, 3, 4, 6)])
    for name, i in itertools.product(("bear", "camel"), range(3)):
        save(f"davis/JPEGImages/480p/{name}/{i:05}.jpg", scene())
        save(f"davis/Annotations/480p/{name}/{i:05}.png", scene())
    assert [clip.name for clip in data.find_clips(Path("davis"))[0]] == ["bear", "camel"]


def test_snu_film_levels_are_scored_apart(tiny):
    paths = [save(f"snu/test/GOPRO_test/scene/{i:06}.png", scene(0, 32, i)).relative_to("snu") for i in range(7)]
    Path("snu/eval_modes").mkdir()
    for level, triplet in (("easy", paths[:3]), ("hard", paths[::3])):
        Path(f"snu/eval_modes/test-{level}.txt").write_text(" ".join(f"data/SNU-FILM/{path}" for path in triplet))
    scores = tiny("train_interp").eval("--data=snu")
    assert scores["psnr_easy"] > scores["psnr_hard"] and "psnr_medium" not in scores
    assert scores["psnr"] == pytest.approx((scores["psnr_easy"] + scores["psnr_hard"]) / 2)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_video_with_dropped_frames_keeps_its_pieces_and_its_times(name):
    places = [*range(3), *range(11, 48)]
    write_video(Path(name), ((Fraction(i, 30), scene(0, 32, i)) for i in places), Fraction(30), like=None)
    times, frames = zip(*read_video(Path(name)))
    pieces = [data.read_frames(clip, range(len(clip.frames))) for clip in data.find_clips(Path.cwd())[0]]
    assert np.array_equal(np.concatenate(pieces), frames)
    assert [float(30 * time) for time in times] == pytest.approx(places, abs=0.7)


def test_ucf101_is_read_as_published():
    for number, level in ((1, 100), (11, 120)):
        for name, step in (("00", 0), ("01_gt", 10), ("01_ours", 13), ("02", 20)):
            save(f"ucf/{number}/frame_{name}.png", np.full((8, 8, 3), level + step, np.uint8))
    cfg = interp.Config(val_data="ucf", mode="eval")
    levels = [[frame[0, 0, 0] for frame in interp.read_item(clip, cfg, {})] for clip in interp.load_data(cfg, {})[1]]
    assert levels == [[100, 100, 120, 120, 110], [120, 120, 140, 140, 130]]


def test_shared_layouts():
    counts = [
        len(interp.load_data(interp.Config(data=str(shared(f"data/{n}")), mode="eval"), {})[1])
        for n in ("clips", "middlebury")
    ]
    assert counts == [120, 12]


def test_deep_frames_of_a_clip_share_one_scale():
    for name, i in itertools.product("ab", range(3)):
        save(f"clips/{name}/{i}.png", scene()[..., 1].astype(np.uint16) * 4 * (i + 1))
    first, last = data.read_frames(data.find_clips(Path("clips"))[0][0], [0, 2])
    assert last.mean() > 2.5 * first.mean()
