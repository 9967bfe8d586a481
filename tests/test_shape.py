import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import refusal, rows, shared
from tiny_data import save, write_video

import data
import models
import train_shape as shape


@pytest.fixture
def script(tiny):
    return tiny("train_shape")


def label(text, encoding="utf-8"):
    Path("a.csv").write_bytes(text.encode(encoding))
    return data.read_curve(data.RobotFrame("a", "a", Path("a.png"), Path("a.csv")))


def test_kinematics_in_closed_form():
    tips = [1000 * data.robot_curve(bends, [0, 0])[-1] for bends in ([math.pi / 2, 0], [math.pi / 2] * 2, [0, 0])]
    assert np.array(tips) == pytest.approx(np.array([[204.577, 0, 79.577], [159.155, 0, 0], [0, 0, 250]]), abs=1e-3)
    assert all(data.curve_length(data.random_robot(seed)) == pytest.approx(0.25, abs=1e-4) for seed in range(9))


def test_the_tube_is_drawn_where_the_camera_sees_it_and_as_wide():
    curve = data.robot_curve([0, 0], [0, 0])
    x, y, depth = data.MOSS_ROTATION @ curve[25] + data.MOSS_SHIFT
    column, row = np.array([x, y]) / depth * 885.82 + [635.25 - 397, 356.62 - 68]
    dark = np.flatnonzero(data.render_robot(curve, 512)[:, round(column), 2] < 190)
    assert dark.mean() == pytest.approx(row, abs=1) and len(dark) == pytest.approx(0.02 * 885.82 / depth, abs=2)


def test_the_fit_agrees_with_numpy_and_survives_collapsed_votes():
    s, points, weight = torch.rand(1, 99), torch.randn(1, 99, 3), torch.rand(1, 99)
    expected = np.polyfit(s[0].double(), points[0].double(), 4, w=weight[0].double().sqrt())
    ours = models.curve_basis(s.double(), 4) @ models.fit_curve(points, s, weight, 4)
    assert ours[0].numpy() == pytest.approx(np.vander(s[0].double(), 5) @ expected, abs=1e-5)
    assert models.fit_curve(points, 0.5 + s / 1e4, weight * 0, 4).abs().max() < 1e3
    assert torch.autograd.gradcheck(
        lambda *x: models.fit_curve(*x, 3), [x[:, :9].double().requires_grad_() for x in (points, s, weight)]
    )


def test_a_constant_offset_of_1_mm_scores_1_mm():
    curve = data.random_robot(0)
    assert shape.errors_mm(curve + [0.0006, 0, 0.0008], curve) == pytest.approx({"mers_mm": 1, "mert_mm": 1})


def test_the_published_size_and_schedule():
    assert sum(parameter.numel() for parameter in models.CurveVoter(64, 4, 3, 1, 1).parameters()) == 13_535_237
    optimizer, cfg = (
        torch.optim.AdamW([torch.zeros(1, requires_grad=True)]),
        shape.Config(schedule="one_cycle", max_steps=50),
    )
    peer = torch.optim.lr_scheduler.OneCycleLR(optimizer, cfg.lr, total_steps=50)
    for step in range(49):
        ours, theirs = shape.schedule(step, cfg, []), optimizer.param_groups[0]
        assert (ours["lr"], ours["betas"][0]) == pytest.approx((theirs["lr"], theirs["betas"][0]))
        optimizer.step()
        peer.step()


def test_the_voting_model_learns(script):
    script.train(
        "--model=voting", "--size=32", "--patch=1", "--width=4", "--max_steps=60", "--log_every=15", "--out_dir=run"
    )
    assert rows("run")[-1]["loss"] < 0.7 * rows("run")[0]["loss"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("0,0,0\n0.3,0,0.4\n1.5,0,2\n", "utf-8"),
        ("x,y,z\r\n0,0,0,\r\n\r\n1.5,0,2,\r\n,,\r\n", "utf-8-sig"),
        ("Robot 1;;\r\nX (mm);Y (mm);Z (mm)\r\n0,0;0;0\r\n1,5;0,0;2\r\n", "cp1252"),
        ("n\tz\ty\tx\n0\t0\t0\t0\n1\t2\t0\t1.5\n", "utf-16"),
        ('"0","0","0"\n"1,5","0","2"', "utf-8"),
        ("0 0 0\n1.5  0 2e0\n", "utf-8"),
    ],
)
def test_a_csv_as_people_save_it(text, encoding):
    assert label(text, encoding) == pytest.approx(np.linspace([0, 0, 0], [1.5, 0, 2], 51))


@pytest.mark.parametrize("line", ["1,2", "1,two,3", "1,nan,3", "1,,3", "1,5,0,0,2,5"])
def test_a_malformed_label_is_named_with_its_line(line):
    with pytest.raises(data.BadFile, match="a.csv, line 3"):
        label(f"x,y,z\n0,0,0\n{line}\n4,4,4\n5,5,5\n")


def test_a_spreadsheet_error_is_no_comment():
    with pytest.raises(data.BadFile, match="a.csv, line 2"):
        label("# made by a script\n#DIV/0!,0,0\n4,4,4\n5,5,5\n")


def test_a_missing_label_is_named_and_units_are_recognised():
    frame = data.RobotFrame("a", "a", Path("a.png"), Path("a.csv").resolve())
    with pytest.raises(data.BadFile, match="a.csv: the label of a.png is missing"):
        data.read_curve(frame)
    for name, tip, unit in (("m", 0.25, "auto"), ("mm", 250, "auto"), ("cm", 25, "cm")):
        Path(name).write_text(f"0,0,0\n0,0,{tip}\n")
        assert data.read_label(frame._replace(label=Path(name).resolve()), unit)[-1, 2] == 0.25


def test_both_moss_sets_come_into_one_frame():
    (sim,), (real,) = (data.find_robot_frames(shared(f"data/moss/MoSS-{name}"))[1] for name in ("Sim", "Real"))
    assert data.read_curve(sim)[[0, -1]] == pytest.approx(np.array([[0, 0, 0], [0.0167158, -0.122299, 0.200497]]))
    assert data.read_curve(real)[-1] == pytest.approx([-0.0039, 0.0134, 0.2494])
    assert np.array_equal(data.read_view(sim, (), 512), data.read_image(sim.image)[68:580, 397:909])


def test_predict_on_an_image_and_a_video(script):
    image = data.render_robot(data.random_robot(0), 32)
    script.predict(save("a.png", image))
    script.predict(write_video("b.mp4", [image] * 3))
    points = np.array(json.loads(Path("result/a.json").read_text())["points_mm"])
    lines = [json.loads(line) for line in Path("result/b.jsonl").read_text().splitlines()]
    assert points.shape == (51, 3) and len(lines) == 3 and lines[2]["points_mm"] == pytest.approx(points, abs=1)
    assert "a.png: crop" in refusal(script.predict, "a.png", "--crop=0,0,99,99")
