import json
from pathlib import Path

import numpy as np
import pytest
import skimage
from helpers import call, needs_dinov2, refusal
from PIL import Image, ImageCms, ImageFilter
from tiny_data import forget_notices, save, scene

import data
import models
import train_harmonizer as harmonizer
from configurator import UserError
from toolbox.formats.images import ERASED, read_image

SQUARE = np.pad(np.full((24, 24), 255, np.uint8), 12)


@pytest.fixture
def script(tiny):
    return tiny("train_harmonizer")


def test_edited_arguments_and_the_cube_give_the_same_picture(script):
    flags = [f"--mask={save('mask.png', np.full((48, 48), 255, np.uint8))}", "--cube"]
    script.predict(save("a.png", scene()), *flags)
    assert list(json.loads(Path("result/a.json").read_text())) == list(models.ALL_FILTERS)
    Path("result/a.json").write_text(edit := '{"brightness": -0.5}')
    script.predict("a.png", *flags, "--arguments=result/a.json")
    assert np.abs(read_image(Path("result/a.png")) - scene() / 2).max() <= 0.5
    assert Path("result/a.json").read_text() == edit

    Path("result/a.json").unlink()  # an edited result is never replaced
    Path("edit.json").write_text(json.dumps(dict(zip(models.ALL_FILTERS, [0.3, 0.1, -0.2, 0.25, 0.3, -0.15, 0.2]))))
    script.predict("a.png", *flags, "--arguments=edit.json")
    table = ImageFilter.Color3DLUT(33, np.loadtxt("result/a.cube", skiprows=1).ravel().tolist())
    through_cube = np.asarray(Image.fromarray(scene()).filter(table), float)
    assert np.abs(through_cube - read_image(Path("result/a.png"))).mean() < 0.5
    Path("edit.json").write_text('{"brightness": "high"}')
    assert "edit.json: brightness" in refusal(script.predict, "a.png", *flags, "--arguments=edit.json")


def test_an_empty_mask_returns_the_photo_and_another_size_is_named(script):
    script.predict(save("a.png", scene()), f"--mask={save('empty.png', np.zeros((48, 48), np.uint8))}")
    assert np.array_equal(read_image(Path("result/a.png")), scene())
    message = refusal(script.predict, "a.png", f"--mask={save('small.png', np.ones((8, 9), np.uint8))}")
    assert "a.png is 48x48 but small.png is 9x8" in message


def test_the_enhancer_needs_no_mask(script):
    script.train("config/harmonizer_enhancer.py", "--weights=", "--max_steps=1", "--out_dir=run")
    call(harmonizer, "--mode=predict", "--out_dir=run", f"--input={save('a.png', scene())}", "--output=result")
    arguments = json.loads(Path("result/a.json").read_text())
    assert list(arguments) == ["brightness", "contrast", "saturation", "highlight", "shadow"] and all(
        arguments.values()
    )


def test_strength_scales_the_arguments_and_python_gives_what_predict_writes(script):
    script.predict(save("a.png", scene()), f"--mask={save('mask.png', SQUARE)}", "--strength=0.5")
    _, whole = harmonizer.harmonize(*harmonizer.load(script.checkpoint), scene(), SQUARE > 0)
    result, half = harmonizer.harmonize(*harmonizer.load(script.checkpoint, strength=0.5), scene(), SQUARE)
    assert json.loads(Path("result/a.json").read_text()) == half == {name: x / 2 for name, x in whole.items()}
    assert np.array_equal(result, read_image(Path("result/a.png"))) and all(whole.values())
    assert np.array_equal(
        harmonizer.harmonize(*harmonizer.load(script.checkpoint, strength=0), scene(), SQUARE)[0], scene()
    )
    assert "strength" in refusal(script.predict, "a.png", "--mask=mask.png", "--strength=1.5")
    with pytest.raises(UserError, match="uint8 RGB"):
        harmonizer.harmonize(*harmonizer.load(script.checkpoint), scene() / 255, SQUARE)


def test_a_mask_with_no_background_changes_nothing_and_says_so(script, capsys):
    forget_notices()
    script.predict(save("a.png", scene()), f"--mask={save('all.png', np.full((48, 48), 255, np.uint8))}")
    assert np.array_equal(read_image(Path("result/a.png")), scene()) and "no background" in capsys.readouterr().err


def test_alpha_and_the_colour_profile_reach_the_output(script):
    alpha = np.pad(np.full((40, 40), 200, np.uint8), 4)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(np.dstack([scene(), alpha])).save("a.png", icc_profile=profile)
    script.predict("a.png", f"--mask={save('mask.png', SQUARE)}")
    with Image.open("result/a.png") as result:
        assert np.array_equal(result.getchannel("A"), alpha) and result.info["icc_profile"] == profile


def test_a_transparent_cut_out_is_a_soft_mask(script):
    alpha = np.array(Image.fromarray(SQUARE).filter(ImageFilter.GaussianBlur(4)))
    Image.fromarray(np.dstack([scene(1), alpha])).save("cutout.png")
    Path("edit.json").write_text('{"brightness": -0.5}')
    script.predict(save("a.png", scene()), "--mask=cutout.png", "--arguments=edit.json")
    assert np.abs(read_image(Path("result/a.png")) - scene() * (1 - alpha[..., None] / 510)).max() <= 0.51


def dim_cut_out(feather):
    """A scene whose largest thing is a stop too dark, and its mask."""
    real, mask = data.built_in_photo(7)
    alpha = np.array(Image.fromarray(mask).filter(ImageFilter.GaussianBlur(feather)))
    return real, (real * (1 - 0.3 * alpha[..., None] / 255)).round().astype(np.uint8), alpha


def test_the_shipped_weights_give_their_stored_result():
    needs_dinov2()
    _, composite, mask = dim_cut_out(feather=0)
    _, arguments = harmonizer.harmonize(*harmonizer.load("pretrained"), composite, mask)
    assert list(arguments.values()) == pytest.approx([0.003, 0.015, 0.167, 0.08, -0.052, 0.292, 0.003], abs=0.005)


@pytest.mark.parametrize("feather", [0, 1, 3])
def test_the_shipped_weights_mend_a_cut_out_at_any_soft_edge(feather):
    needs_dinov2()
    real, composite, mask = dim_cut_out(feather)
    result, _ = harmonizer.harmonize(*harmonizer.load("pretrained"), composite, mask)
    before, after = (harmonizer.compare(x, real, mask)["fmse"] for x in (composite, result))
    assert after < 0.6 * before


def paste(script, cutout, *flags):
    Path("half.json").write_text('{"brightness": -0.5}')
    call(harmonizer, "--mode=predict", f"--ckpt={script.checkpoint}", f"--input={cutout}", "--output=result", *flags)


def test_a_paste_blends_the_recoloured_cut_out_and_leaves_what_shows_through(script):
    alpha = np.array(Image.fromarray(SQUARE).filter(ImageFilter.GaussianBlur(4)))
    alpha[alpha <= ERASED] = 0
    background = scene(1, 96)
    flags = [f"--background={save('room.png', background)}", "--place=0.125,0.5", "--arguments=half.json"]
    paste(script, save("a.png", np.dstack([scene(), alpha])), *flags)
    for name, gain in (("composite/a.png", 1), ("a.png", 0.5)):
        expected = background.astype(float)
        part = expected[24:72, :36]  # a quarter of the cut-out lies beyond the left edge
        part += (gain * scene()[:, 12:] - part) * alpha[:, 12:, None] / 255
        assert np.abs(read_image(Path("result", name)) - expected).max() <= 1


def test_a_paste_gets_the_arguments_of_its_composite(script):
    paste(
        script, save("a.png", scene()), f"--mask={save('mask.png', SQUARE)}", f"--background={save('b.png', scene(1))}"
    )
    composite = np.where(SQUARE[..., None], scene(), scene(1))
    result, arguments = harmonizer.harmonize(*harmonizer.load(script.checkpoint), composite, SQUARE)
    assert json.loads(Path("result/a.json").read_text()) == arguments
    assert np.array_equal(read_image(Path("result/a.png")), result)


@pytest.mark.parametrize(("flags", "side"), [([], 12), (["--scale=0.25"], 6), (["--scale=10"], 24)])
def test_a_cut_out_is_scaled_without_a_fringe_of_its_hidden_colour(script, flags, side):
    cutout = np.where(SQUARE[..., None], [255, 0, 0, 255], [0, 255, 0, 0]).astype(np.uint8)
    paste(script, save("a.png", cutout), f"--background={save('b.png', np.zeros((24, 24, 3), np.uint8))}", *flags)
    red, green, _ = read_image(Path("result/composite/a.png")).sum((0, 1)) / 255
    assert red == pytest.approx(side**2, rel=0.01) and green == 0


def test_erased_pixels_decide_nothing_and_stay_erased(script):
    room = np.full((48, 72, 4), (150, 120, 90, 255), np.uint8)
    mask = np.pad(SQUARE, ((0, 0), (24, 0)))
    room[mask > 0, :3] = scene()[SQUARE > 0]
    save("in/whole.png", room)
    room[:, :30] = (0, 255, 0, 0)
    save("in/erased.png", room)
    script.predict("in", f"--mask={save('mask.png', mask)}")
    assert Path("result/erased.json").read_text() == Path("result/whole.json").read_text()
    assert np.array_equal(np.array(Image.open("result/erased.png"))[..., 3], room[..., 3])

    script.predict("in/erased.png", f"--mask={save('alpha.png', room[..., 3])}")  # all that is visible
    assert not any(json.loads(Path("result/erased.json").read_text()).values())


def test_a_paste_shows_nothing_that_was_erased_from_either_picture(script):
    cutout = np.dstack([scene(), SQUARE])
    room = np.dstack([scene(1), np.full((48, 48), 255, np.uint8)])
    room[:20, :, 3] = 0
    flags = [f"--background={save('room.png', room)}", f"--mask={save('all.png', np.full((48, 48), 255, np.uint8))}"]
    paste(script, save("a.png", cutout), *flags, "--strength=0")
    for name in ("result/a.png", "result/composite/a.png"):
        result = np.array(Image.open(name))
        expected = np.where(SQUARE[..., None], cutout, room)
        assert np.array_equal(result, expected * (expected[..., 3:] > 0))


@pytest.mark.parametrize("is_premultiplied", [False, True])
@pytest.mark.parametrize("colour", [(230, 200, 60), (40, 30, 20)])
@pytest.mark.parametrize("feather", [0.5, 4])
def test_a_cut_out_has_no_ring_however_it_stores_its_edge(script, feather, colour, is_premultiplied):
    alpha = np.array(Image.fromarray(SQUARE).filter(ImageFilter.GaussianBlur(feather)))
    cover = alpha[..., None] / 255
    stored = (colour * (cover if is_premultiplied else cover > 0)).round().astype(np.uint8)
    room = save("room.png", np.full((48, 48, 3), 240, np.uint8))
    paste(script, save("a.png", np.dstack([stored, alpha])), f"--background={room}", "--strength=0")
    assert np.abs(read_image(Path("result/a.png")) - (cover * colour + (1 - cover) * 240)).max() <= 2


@pytest.mark.parametrize("tagged", ["a.png", "room.png"])
def test_a_paste_converts_the_cut_out_to_the_backgrounds_profile(script, tagged):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")  # red shows as blue
    cutout = np.where(SQUARE[..., None], [200, 70, 50, 255], 0).astype(np.uint8)
    for name, picture in (("a.png", cutout), ("room.png", scene())):
        Image.fromarray(picture).save(name, icc_profile=swapped if name == tagged else None)
    paste(script, "a.png", "--background=room.png", "--strength=0")
    assert np.abs(read_image(Path("result/a.png")) - np.where(SQUARE[..., None], [50, 70, 200], scene())).max() <= 1
    assert Image.open("result/a.png").info.get("icc_profile") == (swapped if tagged == "room.png" else None)


def test_a_paste_that_makes_no_sense_is_refused(script):
    cutout, room = save("a.png", np.dstack([scene(), SQUARE])), save("room.png", scene(1))
    assert "needs a --mask" in refusal(paste, script, room, "--background=room.png")
    assert "lies outside" in refusal(paste, script, cutout, "--background=room.png", "--place=20,30")
    assert "too large" in refusal(paste, script, cutout, "--background=room.png", "--scale=1000")
    assert "need a --background" in refusal(script.predict, room, "--scale=2")


def test_a_cut_out_is_no_mask_for_the_bare_background(script):
    photo, room = np.random.default_rng(0).integers(256, size=(2, 48, 48, 3), dtype=np.uint8)
    save("cutout.png", np.dstack([photo, SQUARE]))
    assert "--background" in refusal(script.predict, save("room.png", room), "--mask=cutout.png")
    script.predict(save("pasted.png", np.where(SQUARE[..., None], photo // 2, room)), "--mask=cutout.png")
    script.predict("room.png", f"--mask={save('painted.png', np.dstack([SQUARE] * 4))}")


def test_weights_that_are_no_enhancer_are_refused_as_one(script):
    assert "does not fit" in refusal(script.predict, save("a.png", scene()), "--model=enhancer")


@pytest.mark.parametrize("backdrop", [(0, 0, 0), (20, 20, 20), (255, 255, 255), (30, 170, 60)])
def test_the_shipped_weights_leave_an_object_on_a_flat_backdrop_as_it_is(backdrop):
    needs_dinov2()
    real, mask = data.built_in_photo(7)
    composite = np.where(mask[..., None], real, np.uint8(backdrop))
    result, _ = harmonizer.harmonize(*harmonizer.load("pretrained"), composite, mask)
    assert result[mask > 0].mean(0) == pytest.approx(real[mask > 0].mean(0), abs=25)


def test_strength_scales_an_evaluation_but_not_the_scores_that_choose_best_pt(tiny):
    script = tiny("train_harmonizer")
    trained = script.train("--strength=0", "--out_dir=run")
    assert trained["fmse"] == script.eval()["fmse"] != trained["baseline_fmse"]
    assert script.eval("--strength=0")["fmse"] == trained["baseline_fmse"]


def test_the_shipped_weights_take_the_colour_out_of_an_object_in_a_grey_photo():
    needs_dinov2()
    mask = np.hypot(*(np.indices((300, 451)) - [[[150]], [[225]]])) < 90
    composite = np.where(mask[..., None], skimage.data.chelsea(), skimage.data.camera()[:300, :451, None])
    result, _ = harmonizer.harmonize(*harmonizer.load("pretrained"), composite, mask)
    assert np.ptp(composite[mask], axis=1).mean() > 50 and np.ptp(result[mask], axis=1).mean() < 10
