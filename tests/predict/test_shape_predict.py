import json
from pathlib import Path

import numpy as np
import pytest
from helpers import refusal
from tiny_data import save, write_video

import data


@pytest.fixture
def script(tiny):
    return tiny("train_shape")


def test_predict_on_an_image_and_a_video(script):
    image = data.render_robot(data.random_robot(0), 32)
    script.predict(save("a.png", image))
    script.predict(write_video("b.mp4", [image] * 3))
    points = np.array(json.loads(Path("result/a.json").read_text())["points_mm"])
    lines = [json.loads(line) for line in Path("result/b.jsonl").read_text().splitlines()]
    assert points.shape == (51, 3) and len(lines) == 3 and lines[2]["points_mm"] == pytest.approx(points, abs=1)
    assert "a.png: crop" in refusal(script.predict, "a.png", "--crop=0,0,99,99")
