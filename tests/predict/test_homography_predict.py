import functools
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
import torch
from helpers import CPU, ROOT, call, refusal
from PIL import Image, ImageCms
from tiny_data import save, scene, write_video

import models
import train_homography as homography
from models import to_tensor
from predict import mosaic, search, views
from predict.views import Pyramid, grid_over
from toolbox.formats.video import read_video

RELEASED = ROOT / "tests/checkpoints/homography.pt"
pretrained = functools.cache(homography.load)


def predict(*flags):
    return call(homography, "--mode=predict", "--ckpt=pretrained", "--output=result", *flags)


def answer(stem):
    return json.loads(Path(f"result/{stem}.json").read_text())


def error(H, truth, width, height):
    corners = np.float64([[[0, 0], [width - 1, 0], [width - 1, height - 1], [0, height - 1]]])
    misses = cv2.perspectiveTransform(corners, np.array(H)) - cv2.perspectiveTransform(corners, np.float64(truth))
    return np.linalg.norm(misses, axis=2).mean()


def shift(x, y):
    return np.float64([[1, 0, x], [0, 1, y], [0, 0, 1]])


def pasted(image, background, degrees, x_scale, y_scale):
    """The image in the middle of the background, drawn by OpenCV four times larger and then averaged; and its H."""
    height, width = background.shape[:2]
    turn = np.vstack([cv2.getRotationMatrix2D((0, 0), degrees, 1), [0, 0, 1]])
    H = shift(width / 2, height / 2) @ turn @ np.diag([x_scale, y_scale, 1]) @ shift(*np.divide(image.shape[1::-1], -2))
    large = cv2.resize(background, None, fx=4, fy=4)
    enlarge = shift(1.5, 1.5) @ np.diag([4, 4, 1])
    cv2.warpPerspective(image, enlarge @ H, large.shape[1::-1], large, borderMode=cv2.BORDER_TRANSPARENT)
    return cv2.resize(large, (width, height), interpolation=cv2.INTER_AREA), H


def test_rotation_zoom_and_different_sizes():
    first = scene(1, 400)[:300]
    second, H = pasted(first, np.full((350, 330, 3), 90, np.uint8), 115, 0.6, 0.6)
    save("set/a/1.png", first)
    save("set/a/2.png", second)
    np.savetxt("set/a/H_1_2", H)
    predict("--input=set/a/1.png", "--target=set/a/2.png")
    found = error(answer(1)["H"], H, 400, 300)
    assert answer(1)["ok"] and found < 0.3
    assert call(homography, "--mode=eval", "--ckpt=pretrained", "--data=set")["mace"] == pytest.approx(found)
    retired = homography.register(*homography.load(RELEASED), first, second)
    assert retired.ok and error(retired.H, H, 400, 300) < 0.3


def test_from_python_the_shipped_weights_align_a_quarter_of_overlap():
    model, cfg = pretrained()
    photo = scene(2, 400)
    H, confidence, ok = homography.register(model, cfg, photo[:300, :228], photo[20:320, 171:] // 2)
    assert ok and confidence > 0.7 and error(H @ shift(171, 20), np.eye(3), 57, 280) < 0.1
    with pytest.raises(homography.UserError, match="uint8"):
        homography.register(model, cfg, photo / 255, photo)


def test_the_shipped_weights_give_their_stored_result():
    model, _ = pretrained()
    fixed, moving = (to_tensor(scene(3, 160)[y : y + 128, x : x + 128], CPU) for x, y in ((20, 9), (0, 0)))
    with torch.no_grad():
        first_round = model(fixed, moving)[0]
    stored = [21.49, 9.3, 150.39, 7.36, 148.61, 137.91, 20.75, 137.09]  # the true corners are at (20, 9) and 128 on
    assert first_round.moved.flatten().tolist() == pytest.approx(stored, abs=0.05)


def test_a_close_up_of_thin_writing_is_found():
    rng = np.random.default_rng(0)
    board = np.full((1000, 1500, 3), 150, np.uint8)
    for x, y in rng.integers([50, 60], [1250, 940], (30, 2)).tolist():
        word = "".join(rng.choice(list("abcdefghiklmnoprstuvw"), 10))
        cv2.putText(board, word, (x, y), cv2.FONT_HERSHEY_SCRIPT_SIMPLEX, 0.9, (40, 40, 90), 1, cv2.LINE_AA)
    cv2.rectangle(board, (30, 30), (1440, 910), (50, 20, 15), 22)
    H = np.vstack([cv2.getRotationMatrix2D((100, 100), 10, 1.6), [0, 0, 1]])
    close_up = cv2.warpPerspective(board, H, (1500, 1000))
    cv2.ellipse(close_up, (500, 1000), (450, 220), 0, 0, 360, (12, 10, 8), -1)  # someone's head
    for photo, x, y in ((board, 600, 300), (close_up, 900, 200), (close_up, 300, 500)):
        glare = cv2.ellipse(np.zeros_like(photo), (x, y), (300, 35), 0, 0, 360, (70, 70, 70), -1)
        photo += cv2.blur(glare, (61, 61))
    found = homography.register(*pretrained(), close_up, board)
    assert found.ok and error(found.H, np.linalg.inv(H), 1500, 1000) < 1.5


@pytest.mark.parametrize("scales", [(1 / 6, 1 / 6), (0.7, 0.35)], ids=["zoom 6", "tilt 2"])
def test_a_photo_is_found_in_clutter(scales):
    photo = scene(1, 400)
    clutter, H = pasted(photo, scene(2, 400), 200, *scales)
    found = homography.register(*pretrained(), photo, clutter)
    assert found.ok and error(found.H, H, 400, 400) < 0.5


def test_large_photos_are_refined_at_full_resolution():
    """Fine grain is shifted half a pixel further than the coarse picture, which is all that a small view shows."""
    coarse = cv2.resize(scene(1, 400), (2000, 1500)) * np.float32(0.5) + 64
    grain = cv2.GaussianBlur(np.random.default_rng(0).normal(0, 100, (1500, 2000)), (0, 0), 1.2)[..., None]
    moved_grain = (grain + np.roll(grain, 1, 1)) / 2
    first, second = ((coarse + layer).clip(0, 255).astype(np.uint8) for layer in (grain, moved_grain))
    found = homography.register(*pretrained(), first, second)
    assert error(found.H, shift(0.5, 0), 2000, 1500) < 0.1


def test_boxes_that_look_alike_by_chance_do_not_vouch_for_an_answer(monkeypatch):
    """Two unrelated patterns, laid on each other as a model trained across modalities might lay them."""
    noise = np.random.default_rng(0).normal(128, 400, (2, 300, 400))
    patterns = [cv2.GaussianBlur(plane, (0, 0), 3).clip(0, 255).astype(np.uint8) for plane in noise]
    near, far = (Pyramid(np.dstack([pattern] * 3), CPU) for pattern in patterns)
    guess = search.Guess(torch.eye(3, dtype=torch.float64)[None], grid_over((300, 400), CPU)[0])
    polish = torch.no_grad()(functools.partial(search.polish, pretrained()[0], near, far, guess, 256))
    assert polish()[1] > search.DOUBTFUL
    monkeypatch.setattr(search, "ALIKE", 0)
    assert polish()[1] < search.DOUBTFUL


def test_unrelated_blank_and_tiny_images_are_not_ok_and_are_named(capsys):
    noise = np.random.default_rng(0).integers(256, size=(1, 64, 3), dtype=np.uint8)
    blank = np.full((90, 70, 3), 128, np.uint8)
    photo = scene(1, 128)
    pairs = [(photo, scene(2, 128)), (blank, blank), (photo, blank), (noise, photo), (photo, photo)]
    for i, (first, second) in enumerate(pairs):
        save(f"a/{i}.png", first)
        save(f"b/{i}.png", second)
    predict("--input=a", "--target=b", "--quick")
    assert [answer(i)["ok"] for i in range(5)] == [False] * 4 + [True]
    assert answer(1)["H"] == np.eye(3).tolist()
    assert '4 of 5 pairs could not be aligned ("ok": false): 0, 1, 2, 3\n' in capsys.readouterr().err


def test_the_canvas_restores_the_whole_photo_and_keeps_profile_and_alpha():
    photo = scene(2, 400)[:200]
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    left = np.dstack([photo[:, :260], np.full((200, 260), 255, np.uint8)])
    left[:20, 200:220, 3] = 0
    save("left.png", left, icc_profile=profile)
    save("right.png", photo[10:, 140:])
    predict("--input=left.png", "--target=right.png", "--canvas")
    canvas, warped = Image.open("result/left_canvas.png"), Image.open("result/left_warped.png")
    assert canvas.info["icc_profile"] == warped.info["icc_profile"] == profile
    assert answer("left")["target_to_canvas"] == pytest.approx(shift(140, 10))
    canvas, warped = np.array(canvas), np.array(warped)
    assert canvas.shape == (200, 400, 4) and np.abs(canvas[10:, :, :3] - photo[10:].astype(int)).mean() < 0.5
    assert [canvas[y, x, 3] for x, y in ((5, 5), (210, 5), (210, 15), (390, 5))] == [255, 0, 255, 0]
    assert [warped[y, x, 3] for x, y in ((30, 5), (70, 5), (200, 5))] == [255, 0, 0]


def test_a_canvas_stays_bounded_when_the_horizon_crosses_the_photo(monkeypatch):
    monkeypatch.setattr(mosaic, "CANVAS_PIXELS", 20_000)
    monkeypatch.setattr(views, "PIECE_SIDE", 64)
    H = np.array([[1, 0, 0], [0, 1, 0], [-1 / 40, 0, 1]])
    canvas, to_canvas = mosaic.draw_mosaic([scene(2), scene(1)], [np.eye(3), H], margin=3)
    assert 19_000 < canvas[..., 0].size <= 20_000 and to_canvas[0, 0] < 1 and canvas[-1, -1, 3] == 255


def test_a_video_is_aligned_frame_by_frame(capsys):
    photo = scene(2, 400)
    frames = [photo[3 * i : 3 * i + 128, 5 * i : 5 * i + 160] for i in range(3)] + [np.zeros((128, 160, 3), np.uint8)]
    write_video("shaky.mp4", frames)
    save("still.png", photo[:120, :150])
    predict("--input=shaky.mp4", "--target=still.png", "--quick")
    rows = [json.loads(line) for line in Path("result/shaky.jsonl").read_text().splitlines()]
    assert [row["ok"] for row in rows] == [True, True, True, False]
    assert all(error(row["H"], shift(5 * i, 3 * i), 160, 128) < 0.5 for i, row in enumerate(rows[:3]))
    steady = [frame for _, frame in read_video(Path("result/shaky_warped.mp4"))]
    assert len(steady) == 4 and np.abs(steady[2][10:, 14:] - photo[10:120, 14:150].astype(int)).mean() < 6
    assert "shaky frame 3" in capsys.readouterr().err
    assert "must be an image" in refusal(predict, "--input=still.png", "--target=shaky.mp4")


def textured(height, width, seed=0):
    """A scene with grain of two sizes, so that no part of it is blank."""
    rng = np.random.default_rng(seed)
    grain = sum(cv2.GaussianBlur(rng.normal(0, 30 * sigma, (height, width)), (0, 0), sigma) for sigma in (1.5, 5))
    return (0.6 * cv2.resize(scene(1, 400), (width, height)) + 50 + grain[..., None]).clip(0, 255).astype(np.uint8)


def test_a_map_of_flat_colours_is_aligned_with_its_photo():
    photo = scene(1, 400)
    bands = np.digitize(cv2.medianBlur(photo, 5).mean(2), [60, 90, 120, 150, 180])
    drawn = np.uint8([[250, 240, 200], [90, 160, 90], [255, 255, 255], [60, 60, 160], [230, 200, 120], [40, 40, 40]])
    chart, H = pasted(drawn[bands], np.full((400, 400, 3), 255, np.uint8), 100, 1.1, 1.1)
    found = homography.register(*pretrained(), photo, chart)
    assert found.ok and error(found.H, H, 400, 400) < 3


def test_tiles_that_share_a_twelfth_are_aligned():
    whole = textured(420, 920)
    found = homography.register(*pretrained(), whole[:400, :480], whole[20:, 440:])
    assert found.ok and error(found.H @ shift(440, 20), np.eye(3), 40, 380) < 0.2


@torch.no_grad()
def test_cells_do_not_know_their_place_in_a_view():
    maps = pretrained()[0].encode(torch.zeros(1, 3, 96, 96), 8)[8]
    assert (maps - maps[..., 6:7, 6:7]).abs().max() < 1e-4


def test_a_few_stars_in_noise_are_aligned():
    rng = np.random.default_rng(0)
    sky = np.zeros((520, 700))
    sky[rng.integers(520, size=30), rng.integers(700, size=30)] = rng.uniform(400, 2500, 30)
    sky = 20 + cv2.GaussianBlur(sky, (0, 0), 1.5)
    frames = [(part + rng.normal(0, 2, part.shape)).astype(np.uint8) for part in (sky[:480, :640], sky[17:497, 50:690])]
    found = homography.register(*pretrained(), *(np.dstack([frame] * 3) for frame in frames))
    assert found.ok and error(found.H, shift(-50, -17), 640, 480) < 0.5


def answer_sheet(seed):
    rng = np.random.default_rng(seed)
    sheet = np.full((700, 560, 3), 220, np.uint8)
    cv2.rectangle(sheet, (60, 100), (500, 620), (60, 60, 60))
    for row in range(34):
        for left in (100, 240, 380):
            chosen = rng.integers(4)
            for column in range(4):
                place = (left + 24 * column, 130 + 14 * row)
                cv2.circle(sheet, place, 5, (30, 30, 30), -1 if column == chosen else 1, cv2.LINE_AA)
    return sheet


def test_a_form_is_aligned_and_the_next_row_has_a_rival():
    found = homography.register(*pretrained(), answer_sheet(0)[20:, 12:], answer_sheet(1))
    assert error(found.H, shift(12, 20), 548, 680) < 1.5
    a_row_off = torch.tensor(shift(12, 34))[None]
    sheets = [Pyramid(sheet, CPU) for sheet in (answer_sheet(0)[20:, 12:], answer_sheet(1))]
    assert search._rival(a_row_off, *sheets) is not None


def test_a_regressors_identity_is_ok_only_where_it_is_right():
    cfg = homography.Config(model="detone")
    model = homography.build_model(cfg, {}, False).eval()
    models.zeroed(model.head)
    photo = cv2.resize(scene(1, 400), (810, 810))
    assert homography.register(model, cfg, photo[:800, :800], photo[:800, :800]).ok
    assert not homography.register(model, cfg, photo[:800, :800], photo[10:, 10:]).ok


def test_a_bare_grid_is_not_ok_even_at_a_lower_threshold(monkeypatch):
    monkeypatch.setattr(search, "PLAUSIBLE", 0.2)
    floor = np.tile(scene(1, 40), (6, 6, 1))
    assert not homography.register(*pretrained(), floor[:200, :200], floor[13:213, 7:207]).ok


def test_a_mirrored_pair_is_not_ok_but_a_nearly_symmetric_scene_is():
    photo = textured(160, 200)
    photo[:, 100:180] = photo[:, 99:19:-1]
    assert not any(homography.register(*pretrained(), photo, np.flip(photo, axis)).ok for axis in (0, 1))
    dimmer = cv2.GaussianBlur(photo, (0, 0), 1) // 2
    assert homography.register(*pretrained(), photo, dimmer).ok


def test_a_page_scrolled_under_fixed_bars_is_right_or_not_ok_but_a_passer_by_does_no_harm():
    page = textured(400, 170, seed=1)
    before = textured(240, 240)
    after = before.copy()
    passed = before.copy()
    before[35:205, 70:] = page[:170]
    after[35:205, 70:] = page[110:280]
    found = homography.register(*pretrained(), after, before)
    assert not found.ok or error(found.H, shift(0, 110), 240, 240) < 1
    passed[80:180, 90:170] = page[:100, :80]
    found = homography.register(*pretrained(), passed, textured(240, 240))
    assert found.ok and error(found.H, np.eye(3), 240, 240) < 0.5


def test_what_was_erased_shows_in_no_output():
    photo = np.dstack([textured(120, 160) // 2, np.full((120, 160), 255, np.uint8)])
    photo[40:70, 60:90] = 255, 255, 255, 0
    save("a.png", photo[:, :140])
    save("b.png", photo[:, 20:])
    predict("--input=a.png", "--target=b.png", "--canvas")
    for name in ("warped", "overlay", "canvas"):
        assert np.array(Image.open(f"result/a_{name}.png"))[..., :3].max() <= 127


def test_a_transparent_neighbour_leaves_no_fringe():
    image = np.zeros((8, 8, 4), np.uint8)
    image[:, :4] = 200, 100, 50, 255
    assert views.warp_photo(image, shift(0.25, 0), (8, 8))[4, 4].tolist() == [200, 100, 50, 64]


@pytest.mark.parametrize("flags", [["--input=tiles"], ["--input=tiles/0.tif", "--target=tiles/1.tif"]])
def test_deep_tiles_share_one_gain(flags):
    counts = 300 + 4 * textured(120, 260)[..., 0].astype(np.uint16)
    counts[:, 190:] += 700
    Path("tiles").mkdir()
    tifffile.imwrite("tiles/0.tif", counts[:, :160])
    tifffile.imwrite("tiles/1.tif", counts[:, 100:])
    predict(*flags, "--canvas")
    (path,) = [*Path("result").glob("mosaic.png"), *Path("result").glob("*_canvas.png")]
    levels = np.array(Image.open(path))[..., 0]
    assert np.corrcoef(levels.ravel(), counts.ravel())[0, 1] > 0.999


def test_the_dark_corners_of_round_fields_darken_nothing_that_another_shows():
    whole = textured(200, 300).clip(60, None)
    field = cv2.GaussianBlur(cv2.circle(np.zeros((200, 200)), (100, 100), 92, 1, -1), (0, 0), 1.5)[..., None]
    photos = [(field * whole[:, left : left + 200] + 10 * (1 - field)).round().astype(np.uint8) for left in (0, 100)]
    canvas, _ = mosaic.draw_mosaic(photos, [np.eye(3), shift(100, 0)])
    y, x = np.indices((200, 300))
    seen = np.minimum(np.hypot(x - 100, y - 100), np.hypot(x - 200, y - 100)) < 85
    assert np.abs(canvas[..., :3] - whole.astype(int))[seen].max() < 8


def place_grid(side, slip=0):
    """Place side x side tiles of 100 pixels by an oracle, whose seam from tile 1 to 0 may slip. Counts its calls."""
    corners = [(80 * x, 80 * y) for y in range(side) for x in range(side)]
    calls = []

    def register(image, target):
        calls.append((image[0, 0, 0], target[0, 0, 0]))
        x, y = np.subtract(corners[calls[-1][0]], corners[calls[-1][1]])
        return shift(x, y + slip * (calls[-1] == (1, 0))), 1.0, abs(x) + abs(y) == 80

    matrices, confidences = mosaic.place(register, [np.full((100, 100, 3), i, np.uint8) for i in range(side**2)])
    errors = [error(np.linalg.inv(matrices[0]) @ matrices[i], shift(*corners[i]), 100, 100) for i in range(side**2)]
    return np.array(errors), confidences, len(calls)


def test_tiles_in_raster_order_cost_two_pairs_each():
    errors, confidences, calls = place_grid(10)
    assert errors.max() < 0.01 and confidences.all() and calls < 220


def test_the_photos_of_a_seam_that_stays_open_are_not_ok():
    _, confidences, _ = place_grid(4, slip=40)
    assert not confidences[:2].all() and confidences[8:].all()


def test_shuffled_tiles_of_uneven_exposure_become_one_mosaic(capsys):
    whole = textured(370, 370)
    corners = dict(zip("dacb", [(x, y) for x in (0, 170) for y in (0, 170)]))
    for (name, (x, y)), gain in zip(corners.items(), (1, 0.8, 0.9, 0.7)):
        save(f"tiles/{name}.png", (gain * whole[y : y + 200, x : x + 200]).astype(np.uint8))
    save("tiles/stray.png", scene(2, 200))
    predict("--input=tiles", "--canvas")
    assert all(error(answer(name)["H"], shift(*corner), 200, 200) < 0.3 for name, corner in corners.items())
    joined = np.array(Image.open("result/mosaic.png"))
    assert joined.shape == (370, 370, 4) and np.abs(joined[:160, :160, :3] - whole[:160, :160].astype(int)).mean() < 1
    assert not answer("stray")["ok"] and '("ok": false): stray' in capsys.readouterr().err


def test_a_mosaic_takes_tilted_photos_and_outlives_a_broken_file():
    whole = textured(300, 560)
    tilt = np.float64([[1, 0.05, 0], [-0.04, 1, 0], [4e-4, 0, 1]])
    views = {"a": shift(-10, -30), "b": tilt @ shift(-130, -30), "c": np.linalg.inv(tilt) @ shift(-290, -30)}
    for name, H in views.items():
        save(f"photos/{name}.png", cv2.warpPerspective(whole, H, (240, 240)))
    Path("photos/broken.png").write_text("no picture")
    assert "broken.png" in refusal(predict, "--input=photos", "--canvas")
    a_to_c = np.linalg.inv(answer("c")["H"]) @ answer("a")["H"]
    assert error(a_to_c, views["c"] @ np.linalg.inv(views["a"]), 240, 240) < 1


def test_a_mosaic_needs_photos_that_overlap_and_spares_its_inputs():
    save("one/mosaic.png", scene(1, 64))
    assert "two or more" in refusal(predict, "--input=one", "--canvas")
    save("one/blank.png", np.zeros((64, 64, 3), np.uint8))
    assert "no two" in refusal(predict, "--input=one", "--canvas")
    assert "overwritten" in refusal(predict, "--input=one", "--canvas", "--output=one")
