import itertools
from fractions import Fraction
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import CPU, refusal
from PIL import Image, ImageCms
from tiny_data import save, scene
from toolbox.tiles import in_tiles

import data
import models
import train_interp as interp
from predict.interp import cut_between
from toolbox.formats.images import read_image
from toolbox.formats.video import read_video, write_video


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
    frames = [read_image(path) for path in sorted(Path("result").iterdir())]
    assert len(frames) == 7 and np.array_equal(frames[::3], sliding(0, 6, 12))
    assert max(map(error, frames, sliding(*range(0, 13, 2)))) < 1.5
    assert np.array_equal(interp.inbetween(*interp.load(script.checkpoint), frames[::3][:2], [0, 1]), frames[:4:3])


def test_old_frames_are_refused_before_the_work_or_replaced_with_a_notice(script, capsys):
    for i, image in enumerate(sliding(0, 6)):
        save(f"in/{i}.png", image)
    script.predict("in", "--factor=3")
    with mock.patch.object(interp, "inbetween", side_effect=AssertionError):
        assert "longer result" in refusal(script.predict, "in", "--factor=2")
    script.predict("in", "--factor=3")
    assert "replacing 4 earlier" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--tile=1", "--fps=0.0001", "--input_fps=0.0001", "--output=out.gif"])
def test_what_cannot_work_is_refused(script, flag):
    for i, image in enumerate(sliding(0, 6)):
        save(f"in/{i}.png", image)
    assert flag.split("=")[1] in refusal(script.predict, "in", flag)
    assert [path.name for path in Path().iterdir()] == ["in"]


def test_new_frames_have_the_colour_profile_and_the_scale_of_the_old(script):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Path("in").mkdir()
    Path("deep").mkdir()
    for i, image in enumerate(sliding(0, 6)):
        Image.fromarray(image).save(f"in/{i}.png", icc_profile=profile)
        Image.fromarray(sliding(0)[0][..., 1].astype(np.uint16) * (i + 1) * 4).save(f"deep/{i}.png")
    script.predict("in")
    assert [Image.open(path).info["icc_profile"] for path in Path("result").iterdir()] == [profile] * 3
    script.predict("deep")
    first, last = (read_image(Path(f"result/00000{i}.png")).mean() for i in (0, 2))
    assert last > 1.5 * first


def test_the_motion_is_found_once_a_gap(script):
    for i, image in enumerate(sliding(0, 6, 12)):
        save(f"in/{i}.png", image)
    script.checkpoint  # noqa: B018
    with mock.patch.object(models, "track_motion", wraps=models.track_motion) as track:
        script.predict("in", "--factor=8")
    assert track.call_count == 2


def test_tiles_share_the_motion_of_the_whole_frame(script):
    model, cfg = interp.load(script.checkpoint, tile=49)
    (frame,) = interp.inbetween(model, cfg, [image[:63, :95] for image in sliding(0, 8)])
    assert error(frame, sliding(4)[0][:63, :95]) < 1.5


@pytest.mark.parametrize("darker", [1, 5])
def test_nothing_is_blended_across_a_cut(script, darker):
    for i, image in enumerate([*sliding(0, 4), scene(5, 160)[40:104, 40:136]]):
        save(f"in/{i}.png", image // darker)
    script.predict("in")
    frames = [read_image(path) for path in sorted(Path("result").iterdir())]
    assert np.array_equal(frames[3], frames[2]) and error(frames[1], sliding(2)[0] // darker) < 1.5 / darker + 0.2


@pytest.mark.parametrize(("margins", "colour", "darker"), [((40, 0), 0, 1), ((0, 110), 0, 1), ((20, 60), 255, 6)])
def test_a_cut_is_judged_inside_the_borders(margins, colour, darker):
    shots = [*sliding(0, 4), scene(5, 160)[40:104, 40:136]]
    padding = [(margin, margin) for margin in (*margins, 0)]
    a, b, c = (np.pad(shot // darker, padding, constant_values=colour) for shot in shots)
    assert cut_between(CPU, b, c) and not cut_between(CPU, a, b)


def test_a_thing_that_appears_before_a_fixed_camera_is_no_cut():
    a, b = sliding(0, 0)
    b[22:42, 38:58] = scene(5, 160)[:20, :20]
    assert not cut_between(CPU, a, b)


@pytest.mark.parametrize(("pixels", "tile"), [(7000, 1280), (3000, 1280), (7000, 48)])
def test_deciding_small_keeps_the_detail_of_the_full_size(pixels, tile):
    grain = np.random.default_rng(0).integers(-20, 20, (192, 192, 1))  # which shrinking would lose
    picture = (scene(0, 192) + grain).clip(0, 255).astype(np.uint8)
    *images, truth = (picture[:127, shift : shift + 155] for shift in (0, 12, 24, 36, 16))
    model, cfg = interp.load(decide_pixels=pixels, tile=tile)
    with mock.patch.object(models, "track_motion", wraps=models.track_motion) as track:
        (frame,) = interp.inbetween(model, cfg, images, [1 / 3])
    assert track.call_args.args[0][0, 0, 0].numel() <= pixels
    assert error(frame, truth) < 4  # the grain alone is 10


def test_a_thin_caption_survives_the_shrinking():
    picture = scene(0, 288) // 2
    images = [picture[:144, shift : shift + 216].copy() for shift in (0, 18, 36, 54)]
    for image in images:
        image[50:90, 100] = 255
    (frame,) = interp.inbetween(*interp.load(decide_pixels=3500), images)
    assert frame[54:86, 100].min() > 240


def test_the_rule_for_captions_can_be_turned_off():
    images = sliding(0, 8, 16, 24)
    for image in images:
        image[20:44, 48] = 255
    for wanted in (True, False):
        with mock.patch.object(models, "overlay_logits", wraps=models.overlay_logits) as rule:
            interp.inbetween(*interp.load(pin_captions=wanted), images)
        assert rule.called == wanted


def test_tiles_leave_no_seams():
    frames = torch.rand(1, 4, 3, 50, 77)
    torch.testing.assert_close(in_tiles(lambda tile: tile[:, 1], frames, 32), frames[:, 1])
    counter = itertools.count()
    levels = in_tiles(lambda tile: torch.full_like(tile[:, 1], next(counter) % 2), torch.zeros(1, 4, 1, 8, 400), 128)
    assert levels.diff().abs().max() < 0.07 and levels.max() == 1


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_video_with_dropped_frames_keeps_its_pieces_and_its_times(name):
    places = [*range(3), *range(11, 48)]
    write_video(Path(name), ((Fraction(i, 30), scene(0, 32, i)) for i in places), Fraction(30), like=None)
    times, frames = zip(*read_video(Path(name)))
    pieces = [data.read_frames(clip, range(len(clip.frames))) for clip in data.find_clips(Path.cwd())[0]]
    assert np.array_equal(np.concatenate(pieces), frames)
    assert [float(30 * time) for time in times] == pytest.approx(places, abs=0.7)


def psnr(image, truth):
    return 10 * np.log10(255**2 / np.mean((image.astype(float) - truth) ** 2))


def test_the_shipped_weights_give_their_stored_result():
    model, cfg = interp.load()
    (frame,) = interp.inbetween(model, cfg, [scene(3, 96, time) for time in (-3, 0, 3, 6)], times=[1 / 3])
    assert psnr(frame, scene(3, 96, 1)) == pytest.approx(27.75, abs=0.05)


def test_the_shipped_weights_keep_still_things_still():
    model, cfg = interp.load()
    *panned, truth = sliding(0, 8, 16, 24, 12)
    for image in (*panned, truth):
        image[20:44, 48] = 255  # a thin line over a pan
    (frame,) = interp.inbetween(model, cfg, panned)
    assert frame[20:44, 48].min() > 245 and np.abs(frame.astype(int) - truth)[20:44, [44, 52]].mean() < 10

    a, b = sliding(0, 0)
    a[8:24, 8:24] = b[8:24, 14:30] = 255  # a mover before a fixed camera
    (frame,) = interp.inbetween(model, cfg, [a, b])
    assert np.abs(frame.astype(int) - a)[:, 48:].max() <= 1
