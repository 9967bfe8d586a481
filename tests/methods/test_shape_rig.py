"""Rigs, the varied simulator and the strips, against OpenCV, closed forms and a ray tracer."""

import json
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import ROOT, assert_same_run, call, draw_batch, refusal, rows
from plain_robot import random_robot, render_robot
from tiny_data import save, scene

import data
import models
import train_shape as shape
from configurator import UserError
from data import MOSS_RIG, read_rig
from models import curve_length
from toolbox.formats.images import read_image, resize
from toolbox.synthetic import robot

# Another camera, with a strong lens, below a shorter robot of three segments that points up the picture.
SECOND = {
    "K": [[610, 0, 331.5], [0, 604, 228], [0, 0, 1]],
    "distortion": [[-0.28, 0.09, 0.002, -0.001, 0.01]],
    "rotation": [[1.25], [0.2], [-0.15]],
    "translation_mm": [[-10], [70], [330]],
    "image_size": [640, 480],
    "length_mm": 140,
    "radius_mm": 7,
    "segments": 3,
    "max_bend_degrees": 35,
}
RATIONAL = [3, 1, 0.01, 0, 0.1, 3.2, 2, 0.3]


def write_rig(**changes):
    Path("rig.json").write_text(json.dumps({k: v for k, v in (SECOND | changes).items() if v is not None}))
    return Path("rig.json")


def opencv(points, **changes):
    given = {key: np.array(value, float) for key, value in (SECOND | changes).items()}
    pose = given["rotation"], given["translation_mm"]
    return cv2.projectPoints(1000 * np.asarray(points), *pose, given["K"], given["distortion"])[0][:, 0]


def snippet(heading):
    section = (ROOT / "docs/shape.md").read_text().split(f"# {heading}\n")[1]
    return re.search(r"```python\n(.*?)```", section, re.S)[1]


def planes_of(rig, seed, size):
    parts = data.robot_scene(rig, seed, None, size, np.random.default_rng(0))
    return parts["curve"], parts["geometry"] / 255


@pytest.fixture
def exact(monkeypatch):
    """The simulator with no calibration error and a bare tube with flat ends."""
    monkeypatch.setattr(robot, "miscalibrate", lambda rig, rng: rig)

    def outline(rig, rng):
        return np.array([[0, 0], [0, rig.radius], [rig.length, rig.radius], [rig.length, 0]])

    monkeypatch.setattr(robot, "random_outline", outline)


@pytest.mark.parametrize(
    "distortion",
    [
        SECOND["distortion"],
        [0.1, -0.05, 0.01, 0.02],
        RATIONAL,
        [*RATIONAL, 0.02, -0.01, 0.03, 0.015],
        [*RATIONAL, 0.02, -0.01, 0.03, 0.015, 0.1, -0.2],
    ],
)
def test_projection_agrees_with_opencv(distortion):
    rig = read_rig(write_rig(distortion=distortion))
    points = np.random.default_rng(0).uniform([-0.1, -0.1, 0], [0.1, 0.1, 0.14], (200, 3))
    expected = opencv(points, distortion=distortion)
    assert np.stack(rig.to_pixels(points), 1) == pytest.approx(expected, abs=1e-6)
    assert torch.stack(rig.to_pixels(torch.tensor(points)), 1).numpy() == pytest.approx(expected, abs=1e-6)


def test_the_zeros_after_a_rational_model_make_no_other_rig():
    assert read_rig(write_rig(distortion=[RATIONAL + [0] * 6])) == read_rig(write_rig(distortion=RATIONAL))


ROS_YAML = """image_width: 640
image_height: 480
camera_name: narrow_stereo
camera_matrix:
  rows: 3
  cols: 3
  data: [610.,   0., 331.5,
           0., 604., 228.,
           0.,   0.,   1.]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [-0.28, 0.09, 2e-3, -0.001, 0.01]
"""


@pytest.mark.parametrize("writer", ["ROS", "OpenCV", "OpenCV 4"])
def test_the_snippet_in_the_docs_converts_a_calibration_in_yaml(writer):
    path = Path("camera.yaml")
    path.write_text(ROS_YAML)
    if writer != "ROS":
        storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
        storage.write("image_width", 640)
        storage.write("image_height", 480)
        storage.write("camera_matrix", np.array(SECOND["K"], float))
        storage.write("distortion_coefficients", np.array(SECOND["distortion"]).T)
        storage.release()
    if writer == "OpenCV 4":  # its first line is no YAML
        path.write_text("%YAML:1.0\n" + path.read_text().partition("\n")[2])
    heading = "A calibration in YAML"
    expected = read_rig(write_rig())
    write_rig(K=None, distortion=None, image_size=None)
    exec(snippet(heading), {})
    assert read_rig(Path("rig.json")) == expected

    path.write_text(ROS_YAML.replace("plumb_bob", "equidistant"))
    with pytest.raises(AssertionError, match="fisheye"):
        exec(snippet(heading), {})


def test_the_live_loop_in_the_docs_reads_every_frame_as_rgb(monkeypatch, capsys):
    frames = [render_robot(random_robot(seed), 256) for seed in range(2)]
    for i, frame in enumerate(frames):
        save(f"camera/{i}.png", frame)
    camera = cv2.VideoCapture("camera/%d.png", cv2.CAP_IMAGES)
    monkeypatch.setattr(cv2, "VideoCapture", lambda number: camera)
    names = {}
    exec(snippet("From Python, and live"), names)
    expected, ok = shape.sense_shape(*shape.load(), frames[-1])
    assert ok and np.array_equal(names["points_mm"], expected) and len(capsys.readouterr().out.splitlines()) == 2


def test_the_rig_in_the_docs_is_the_default():
    Path("rig.json").write_text(re.search(r"```json\n(.*?)```", (ROOT / "docs/shape.md").read_text(), re.S)[1])
    for ours, theirs in zip(read_rig(Path("rig.json")), MOSS_RIG):
        assert ours == pytest.approx(theirs, abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"K": None}, "needs 'K'"),
        ({"K": np.transpose(SECOND["K"]).tolist()}, "'K' must be"),
        ({"length": 140}, "not 'length'"),
        ({"length_mm": "long"}, "needs 'length_mm'"),
        ({"length_mm": float("nan")}, "needs 'length_mm'"),
        ({"radius_mm": 0}, "over a pixel wide"),
        ({"segments": 1.5}, "whole 'segments'"),
        ({"max_bend_degrees": 0.6}, "in degrees"),
        ({"distortion": [0] * 6}, "4, 5, 8, 12 or 14"),
        ({"rotation": [1] * 9}, "no rotation"),
        ({"translation_mm": [-0.01, 0.07, 0.33]}, "in millimetres"),
        ({"length_mm": 0.14, "radius_mm": 0.007}, "in millimetres"),
        ({"translation_mm": [900, 70, 330]}, "leaves the picture"),
        ({"crop": [0, 0, 641, 480]}, "crop="),
        ({"crop": [0, 0, 40, 40]}, "leaves the picture or 'crop'"),
        ({"length_mm": 0.14}, "longer than it is wide"),
    ],
)
def test_a_rig_that_cannot_be_right_is_refused(changes, cause):
    with pytest.raises(UserError, match=f"rig.json: .*{cause}"):
        read_rig(write_rig(**changes))


def test_shapes_have_the_rigs_length_and_bends_that_drift():
    rig = read_rig(write_rig(segments=1))
    bends, drifts = [], []
    for seed in range(60):
        curve = robot.bend_robot(rig, np.random.default_rng(seed))[0][::2]
        assert curve_length(curve) == pytest.approx(0.14, rel=1e-3) and not curve[0].any()
        tangents = np.diff(curve, axis=0) / 0.0028
        bends.append(np.degrees(np.arccos(min(tangents[0] @ tangents[-1], 1))))
        drifts.append(np.ptp(np.linalg.norm(np.diff(tangents, axis=0), axis=1)))
    assert 30 < max(bends) < 36 and np.median(drifts) > 3e-4


def test_the_tube_is_rendered_as_a_ray_tracer_sees_it(exact):
    """A straight cylinder in closed form, along OpenCV's undistorted rays, at 4 x 4 rays a pixel."""
    rig, size = read_rig(write_rig(crop=[200, 80, 440, 400]))._replace(max_bend=0), 96
    _, (coverage, *_, s) = planes_of(rig, 0, size)
    along = (np.arange(4 * size) + 0.5) / (4 * size)
    pixels = np.stack(np.meshgrid(200 + 240 * along - 0.5, 80 + 320 * along - 0.5), -1).reshape(-1, 1, 2)
    rays = cv2.undistortPoints(pixels, np.array(SECOND["K"]), np.array(SECOND["distortion"]))[:, 0]
    rotation = cv2.Rodrigues(np.array(SECOND["rotation"]))[0]
    rays, eye = np.c_[rays, np.ones(len(rays))] @ rotation, -np.ravel(SECOND["translation_mm"]) @ rotation
    a, b, c = (rays[:, :2] ** 2).sum(1), rays[:, :2] @ eye[:2], eye[:2] @ eye[:2] - 7**2
    root = np.sqrt(np.maximum(b * b - a * c, 0))
    enters, leaves = (eye[2] + rays[:, 2] * (-b + sign * root) / a for sign in (-1, 1))
    hit = (root > 0) & (np.maximum(enters, leaves) > 0) & (np.minimum(enters, leaves) < 140)
    mask = resize(hit.reshape(4 * size, -1).astype(np.float32), size, size)
    assert np.abs(coverage - mask).max() < 0.15 and coverage.sum() == pytest.approx(mask.sum(), rel=0.03)
    true_s = resize((enters.clip(0, 140) / 140).reshape(4 * size, -1).astype(np.float32), size, size)
    assert np.abs(1.5 * s - 0.25 - true_s)[mask > 0.99].max() < 0.012  # the far side would be 0.03 off


def test_a_strip_along_the_true_curve_holds_a_band_of_one_radius(exact):
    rig = read_rig(write_rig())
    curve, planes = planes_of(rig, 3, 192)
    grid, axes = models.StripReader(rig, 2, 3).follow(torch.tensor(curve[None]).float())
    strip = torch.nn.functional.grid_sample(torch.tensor(planes[None, :1]).float(), grid, align_corners=False)[0, 0]
    radii = torch.linspace(-3, 3, 32)
    assert (strip[14:106].sum(1) * 6 / 31).numpy() == pytest.approx(2, abs=0.06)
    assert (strip[14:106] @ radii / strip[14:106].sum(1)).abs().max() < 0.04
    assert strip[:4].max() == strip[-8:].max() == 0
    assert (axes @ axes.mT).numpy() == pytest.approx(np.broadcast_to(np.eye(3), (1, 51, 3, 3)), abs=1e-5)


def test_a_scene_is_painted_the_same_in_any_batch_and_differently_each_time():
    cfg = shape.Config(size=16, shapes=1)
    batch = draw_batch(shape, shape.load_data(cfg, {})[0], cfg, 4)
    parts = [batch[key] for key in ("geometry", "background", "grain", "look")]
    images = robot.paint_scenes(*parts)
    torch.testing.assert_close(images[2:3], robot.paint_scenes(*(part[2:3] for part in parts)))
    on_robot = batch["geometry"][0, 0] > 250
    assert on_robot.any() and images[:, :, on_robot].mean((1, 2)).std() > 0.05


def test_backgrounds_come_from_photos_and_the_empty_rig_stays_in_place():
    photo = np.zeros((480, 640, 3), np.uint8)
    photo[:, 300:] = (250, 0, 9)
    for i in range(20):
        save(f"photos/{i}.png", photo)
    train, val = data.find_robot_backgrounds("photos")
    assert (len(train), len(val), len({*train, *val})) == (18, 2, 20)
    cfg = shape.Config(size=8, shapes=2, rig=str(write_rig(crop=[320, 0, 640, 320])), backgrounds="photos")
    simulation = shape.load_data(cfg, {})[0]
    backgrounds = [shape.make_sample(simulation, cfg, 0, 0, np.random.default_rng(i))["background"] for i in range(30)]
    assert 12 < sum((background.T == (250, 0, 9)).all() for background in backgrounds) < 30


def test_a_second_rig_trains_from_its_json_alone(monkeypatch):
    monkeypatch.setattr(shape, "SIMULATED_VALIDATION", 40)
    monkeypatch.setattr(shape, "THRESHOLD_SCENES", 32)
    flags = ["--size=32", "--width=8", "--batch_size=16", "--max_steps=120", "--warmup_steps=10", "--shapes=200"]
    result = call(shape, f"--rig={write_rig()}", *flags, "--passes=1", "--out_dir=run")
    assert result["mers_mm"] < 0.85 * result["baseline_mers_mm"]

    Path("rig.json").unlink()  # the checkpoint brings it
    save("a.png", np.zeros((480, 640, 3), np.uint8))
    call(shape, "--mode=predict", "--out_dir=run", "--input=a.png", "--output=result")
    points = json.loads(Path("result/a.json").read_text())["points_mm"]
    assert curve_length(points) == pytest.approx(140, rel=0.15)
    other = ["--mode=predict", "--out_dir=run", "--input=a.png", "--output=result", f"--rig={write_rig(length_mm=99)}"]
    assert "trained for another rig" in refusal(call, shape, *other)


def test_a_run_sets_its_own_threshold_for_ok_and_its_checkpoint_keeps_it(monkeypatch):
    """The shipped model, with every logit lowered by 9: as unsure as a thin robot's, and as good at telling."""
    monkeypatch.setattr(shape, "SIMULATED_VALIDATION", 20)
    monkeypatch.setattr(shape, "THRESHOLD_SCENES", 64)
    state = torch.load(ROOT / "weights/shape.pt")
    state["model"]["readers.2.last.bias"][0] -= 9
    torch.save(state, "unsure.pt")
    robots = [render_robot(random_robot(seed), 192) for seed in range(10)]
    empty = [scene(seed, 192) for seed in range(10)]

    def count_ok(checkpoint, images):
        model, cfg = shape.load(checkpoint)
        return sum(shape.sense_shape(model, cfg, image)[1] for image in images)

    assert count_ok("unsure.pt", robots) == 0
    result = call(shape, "--init_from=unsure.pt", "--max_steps=1", "--lr=0", "--shapes=32", "--out_dir=run")
    assert result["ok_share"] >= 0.7 and count_ok("run/best.pt", robots) >= 7 and count_ok("run/best.pt", empty) == 0
    assert call(shape, "--mode=eval", "--out_dir=run")["ok_share"] == result["ok_share"]


def test_a_model_that_cannot_tell_a_robot_calls_almost_nothing_ok(monkeypatch):
    monkeypatch.setattr(shape, "SIMULATED_VALIDATION", 40)
    monkeypatch.setattr(shape, "THRESHOLD_SCENES", 96)
    result = call(shape, "--size=16", "--width=2", "--max_steps=2", "--shapes=40", "--out_dir=run")
    assert result["ok_share"] <= 0.1


def test_the_straight_robot_is_drawn_where_opencv_puts_it():
    save("a.png", np.zeros((480, 640, 3), np.uint8))
    flags = ["--mode=predict", "--ckpt=pretrained", "--straight", f"--rig={write_rig()}", "--output=check"]
    call(shape, *flags, "--input=a.png")
    green = (read_image(Path("check/a_straight.png")) == (0, 255, 0)).all(2)
    spots = opencv(np.linspace([0, 0, 0.04], [0, 0, 0.14], 9)).round().astype(int)
    assert all(green[y - 1 : y + 2, x - 1 : x + 2].any() for x, y in spots)
    assert np.flatnonzero(green.any(1))[0] == pytest.approx(spots[-1, 1], abs=4)
    assert "proportions" in refusal(call, shape, *flags, f"--input={save('b.png', np.zeros((90, 400, 3), np.uint8))}")


def test_labelled_frames_fine_tune_the_simulated_model_with_its_rig(capsys, monkeypatch):
    """The labels lie 12 mm to one side of what the calibration says, which only they can teach."""
    monkeypatch.setattr(shape, "THRESHOLD_SCENES", 32)
    for i in range(10):
        curve = random_robot(i)
        save(f"frames/{'val' if i < 2 else 'train'}/{i}.png", render_robot(curve, 192))
        np.savetxt(f"frames/{'val' if i < 2 else 'train'}/{i}.csv", 1000 * curve + [12, 0, 0], delimiter=",")
    before = call(shape, "--mode=eval", "--ckpt=pretrained", "--data=frames")
    flags = ["--init_from=pretrained", "--data=frames", "--shapes=8", "--batch_size=8", "--lr=5e-4", "--warmup_steps=0"]
    after = call(shape, *flags, "--max_steps=30", "--log_every=30", "--out_dir=run")
    assert after["mers_mm"] < 0.85 * before["mers_mm"] and rows("run")[-1]["band"] > 0
    assert "start fresh" not in capsys.readouterr().err
    assert "250 mm long, and the robot 140 mm" in refusal(call, shape, *flags, f"--rig={write_rig()}")


def test_settings_that_would_be_ignored_are_refused(tiny):
    assert "add --mode=predict" in refusal(call, shape, "--straight")
    assert "for --model=mossnet" in refusal(call, shape, "--vote_weight=1")
    assert "for --schedule=cosine" in refusal(call, shape, "--schedule=one_cycle", "--warmup_steps=50")
    assert "needs --rig" in refusal(tiny("train_shape").train, f"--backgrounds={tiny('train_shape').data}")


def test_with_a_rig_a_step_reaches_every_parameter():
    cfg = shape.Config(size=16, width=2, shapes=4, batch_size=2)
    simulation, _, facts = shape.load_data(cfg, {})
    objective = shape.Objective(shape.build_model(cfg, facts, False), cfg)
    objective(draw_batch(shape, simulation, cfg, 2))["loss"].backward()
    assert all(parameter.grad is not None for parameter in objective.parameters())


def test_a_run_with_a_rig_resumes_exactly_but_not_on_another_rig(tiny, monkeypatch):
    monkeypatch.setattr(shape, "THRESHOLD_SCENES", 32)
    script = tiny("train_shape")
    moss = re.search(r"```json\n(.*?)```", (ROOT / "docs/shape.md").read_text(), re.S)[1]
    Path("rig.json").write_text(moss)
    flags = ["--rig=rig.json", "--shapes=4", "--passes=1"]
    script.train(*flags, "--out_dir=whole")
    assert script.train(*flags, "--out_dir=parts", "--max_minutes=1e-9")["stopped"]
    script.train(*flags, "--out_dir=parts")
    assert_same_run("whole", "parts")
    Path("rig.json").write_text(moss.replace("885.82", "900"))
    assert "rig" in refusal(script.train, *flags, "--out_dir=parts", "--max_steps=6")
