import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import call, refusal
from plain_robot import random_robot, render_robot, robot_backdrop
from tiny_data import save, scene, write_video

import models
import train_shape as shape
from toolbox.formats.images import read_image, resize


@pytest.fixture
def script(tiny):
    return tiny("train_shape")


def test_predict_on_an_image_and_a_video(script):
    image = render_robot(random_robot(0), 32)
    script.predict(save("a.png", image))
    script.predict(write_video("b.mp4", [image] * 3))
    points = np.array(json.loads(Path("result/a.json").read_text())["points_mm"])
    lines = [json.loads(line) for line in Path("result/b.jsonl").read_text().splitlines()]
    assert points.shape == (51, 3) and len(lines) == 3 and lines[2]["points_mm"] == pytest.approx(points, abs=1)
    assert "a.png: crop" in refusal(script.predict, "a.png", "--crop=0,0,99,99")


def predict(images, *flags):
    call(shape, "--mode=predict", "--ckpt=pretrained", f"--input={images}", "--output=result", *flags)
    return json.loads(Path("result", Path(images).stem + ".json").read_text())


def test_the_shipped_weights_read_another_renderer_and_give_the_stored_result():
    model, cfg = shape.load("pretrained")
    curves = [random_robot(seed) for seed in range(8)]
    results = [shape.sense_shape(model, cfg, render_robot(curve, 512)) for curve in curves]
    errors = [shape.errors_mm(points / 1000, curve)["mers_mm"] for (points, _), curve in zip(results, curves)]
    assert np.mean(errors) < 6 and all(ok for _, ok in results)
    assert results[0][0][-1] == pytest.approx([126.12, 28.80, 202.42], abs=0.1)


def test_a_frame_at_any_scale_and_its_crop_give_the_curve_of_python_drawn_on_the_robot():
    curve = random_robot(1)
    crop = render_robot(curve, 512)
    frame = np.pad(crop, ((68, 140), (397, 371), (0, 0)), "edge")
    expected, ok = shape.sense_shape(*shape.load(), frame)
    assert ok and predict(save("frame.png", frame)) == {"points_mm": expected.tolist(), "ok": True}
    for image in (crop, resize(frame, 1080, 1920)):
        assert predict(save("other.png", image))["points_mm"] == pytest.approx(expected, abs=4)

    photo = read_image(Path("result/frame.png"))[:, :910].astype(int)
    drawn = photo[..., 1] - photo[..., ::2].max(2) > 150
    near_robot = resize((frame[..., 2] < 180).astype(np.float32), 64, 114).repeat(8, 0).repeat(8, 1)[:, :910] > 0
    assert drawn.sum() > 150 and near_robot[drawn].mean() > 0.98


@pytest.mark.parametrize(("flags", "name"), [([], "a.png"), (["--straight"], "a_straight.png")])
def test_erased_pixels_stay_hidden_in_the_picture(flags, name):
    image = np.dstack([robot_backdrop(64), np.full((64, 64), 255, np.uint8)])
    image[:16, :16] = (255, 0, 255, 0)
    call(shape, "--mode=predict", "--ckpt=pretrained", f"--input={save('a.png', image)}", "--output=result", *flags)
    assert not (read_image(Path("result", name)) == (255, 0, 255)).all(2).any()


def test_an_array_that_is_not_uint8_rgb_is_refused():
    model, cfg = shape.load()
    for image in (scene() / 255, scene()[..., 0], np.zeros((72, 128, 4), np.uint8)):
        with pytest.raises(shape.UserError, match="uint8 RGB"):
            shape.sense_shape(model, cfg, image)


def test_no_robot_is_not_ok(capsys):
    model, cfg = shape.load()
    empty = [robot_backdrop(512), np.zeros((720, 1280, 3), np.uint8), *(scene(i, 256) for i in range(8))]
    assert not any(shape.sense_shape(model, cfg, image)[1] for image in empty)
    assert predict(save("a.png", empty[0]))["ok"] is False
    assert "1 of 1 frames are not ok" in capsys.readouterr().err


def test_a_picture_of_another_camera_is_not_ok(capsys):
    assert predict(save("a.png", resize(render_robot(random_robot(1), 512), 500, 400)))["ok"] is False
    assert "not ok: 400x500 has the proportions of neither" in capsys.readouterr().err


@pytest.mark.parametrize(("stretch", "ok"), [(0.8, False), (1, True), (1.2, False), (np.nan, False)])
def test_an_impossible_length_is_not_ok(script, monkeypatch, stretch, ok):
    model, cfg = shape.load(script.checkpoint)
    curve = torch.tensor(stretch * random_robot(0)[None])
    monkeypatch.setattr(model, "read", lambda image: models.ShapeReading([curve], None, []))
    assert shape.sense_shape(model, cfg, scene())[1] is ok
