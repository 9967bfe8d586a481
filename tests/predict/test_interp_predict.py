import itertools
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import refusal
from PIL import Image, ImageCms
from tiny_data import save, scene

import models
import train_interp as interp
from models import in_tiles
from predict.interp import measure_steps, plan_timing, read_folder
from toolbox.formats.images import read_image, resize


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
    frames = [read_image(path) for path in sorted(Path("result").glob("*.png"))]
    assert len(frames) == 7 and np.array_equal(frames[::3], sliding(0, 6, 12))
    assert max(map(error, frames, sliding(*range(0, 13, 2)))) < 1.5
    assert np.array_equal(interp.inbetween(*interp.load(script.checkpoint), frames[::3][:2], [0, 1]), frames[:4:3])


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_a_folder_is_made_again_but_never_mixed_or_left_half_done(script):
    for i, image in enumerate(sliding(0, 6)):
        save(f"in/{i}.png", image)
    script.predict("in", "--factor=2")
    script.predict("in", "--factor=3")
    earlier = contents("result")
    with mock.patch.object(interp, "inbetween", side_effect=[sliding(2, 4), interp.UserError("stopped")]):
        assert "000003.png" in refusal(script.predict, "in", "--factor=2")  # it would be left over
        assert "stopped" in refusal(script.predict, "in", "--factor=18")
    assert contents("result") == earlier


@pytest.mark.parametrize("name", ["000001.png", "000001.jpg", "frame_7.png"])
def test_a_users_frames_are_neither_replaced_nor_joined(script, name):
    for i, image in enumerate(sliding(0, 6)):
        save(f"in/{i}.png", image)
    save(f"result/{name}", scene())
    own = contents("result")
    assert name in refusal(script.predict, "in") and contents("result") == own


def test_erased_pixels_stay_hidden(script):
    for i, image in enumerate(sliding(0, 6)):
        alpha = np.full_like(image[..., 0], 255)
        alpha[:32] = 0
        save(f"in/{i}.png", np.dstack([image, alpha]))
    script.predict("in")
    assert [np.array(Image.open(path))[:24, :, :3].max() < 8 for path in Path("result").glob("*.png")] == [True] * 3


@pytest.mark.parametrize(
    "flag", ["--tile=1", "--fps=0.0001", "--input_fps=0.0001", "--output=out.gif", "--slow_motion=true"]
)
def test_what_cannot_work_is_refused(script, flag):
    for i, image in enumerate(sliding(0, 6)):
        save(f"in/{i}.png", image)
    assert any(part in refusal(script.predict, "in", flag) for part in flag[2:].split("="))
    assert [path.name for path in Path().iterdir()] == ["in"]


def test_new_frames_have_the_colour_profile_and_the_scale_of_the_old(script):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Path("in").mkdir()
    Path("deep").mkdir()
    for i, image in enumerate(sliding(0, 6)):
        Image.fromarray(image).save(f"in/{i}.png", icc_profile=profile)
        Image.fromarray(sliding(0)[0][..., 1].astype(np.uint16) * (i + 1) * 4).save(f"deep/{i}.png")
    script.predict("in")
    assert [Image.open(path).info["icc_profile"] for path in Path("result").glob("*.png")] == [profile] * 3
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
    frames = [read_image(path) for path in sorted(Path("result").glob("*.png"))]
    assert np.array_equal(frames[3], frames[2]) and error(frames[1], sliding(2)[0] // darker) < 1.5 / darker + 0.2


def cuts(images):
    """The gaps that are held."""
    _, _, is_held = plan_timing(np.arange(float(len(images))), measure_steps(images), 24, retime=False)
    return np.flatnonzero(is_held).tolist()


@pytest.mark.parametrize(("margins", "colour", "darker"), [((40, 0), 0, 1), ((0, 110), 0, 1), ((20, 60), 255, 6)])
def test_a_cut_is_judged_inside_the_borders(margins, colour, darker):
    shots = [*sliding(0, 4), scene(5, 160)[40:104, 40:136]]
    padding = [(margin, margin) for margin in (*margins, 0)]
    assert cuts([np.pad(shot // darker, padding, constant_values=colour) for shot in shots]) == [1]


def test_a_thing_that_appears_before_a_fixed_camera_is_no_cut():
    a, b = sliding(0, 0)
    b[22:42, 38:58] = scene(5, 160)[:20, :20]
    assert cuts([a, b]) == []


def test_a_cut_within_one_scene_stands_out_from_the_motion_around_it():
    assert cuts([scene(1, 96, time / 2) for time in (-8, -7, -6, 6, 7, 8)]) == [2]  # a jump cut
    assert cuts(sliding(0, 2, 4) + [resize(image[8:-8, 12:-12], 64, 96) for image in sliding(6, 8)]) == [2]  # closer
    assert cuts(sliding(0, 0, 2, 2, 4, 4, 24, 24, 26, 26, 28)) == [5]  # in animation on twos
    assert cuts(sliding(0, 2, 4) + [np.zeros((64, 96, 3), np.uint8)] * 2) == [2]
    assert cuts(sliding(-30, -15, 0, 15, 30)) == cuts(sliding(0, 0, 0, 6, 12, 18)) == []  # fast, and starting at once


@pytest.mark.parametrize(
    ("ground", "limit"), [(0, 0.25), (255, 0.25), (scene(5, 96)[:64], 0.6)], ids=["black", "white", "dissolve"]
)
def test_a_fade_stays_smooth(script, ground, limit):
    shares = np.clip(np.arange(-2, 11) / 8, 0, 1)
    views = sliding(*range(13))
    truth = [(share * view + (1 - share) * ground).round().astype(np.uint8) for share, view in zip(shares, views)]
    for i, image in enumerate(truth[::2]):
        save(f"in/{i}.png", image)
    script.predict("in", "--ckpt=pretrained")
    for i in (3, 5, 7, 9):
        assert error(read_image(Path(f"result/{i:06}.png")), truth[i]) < limit * error(truth[i - 1], truth[i])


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
    assert levels.diff().abs().max() < 2 / (128 // 5) and levels.max() == 1  # twice the slope of a linear fade


def psnr(image, truth):
    return 10 * np.log10(255**2 / np.mean((image.astype(float) - truth) ** 2))


def test_the_shipped_weights_give_their_stored_result():
    model, cfg = interp.load()
    (frame,) = interp.inbetween(model, cfg, [scene(3, 96, time) for time in (-3, 0, 3, 6)], times=[1 / 3])
    assert psnr(frame, scene(3, 96, 1)) == pytest.approx(27.64, abs=0.05)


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


def test_half_transparent_frames_are_shown_over_black():
    for time in range(2):
        save(f"in/{time}.png", np.full((8, 8, 4), (200, 100, 50, 51), np.uint8))
    (_, image), _ = read_folder(sorted(Path("in").iterdir()), rate=24, as_srgb=False)
    assert (image == (40, 20, 10)).all()
