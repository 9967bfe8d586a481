import json
from pathlib import Path

import numpy as np
import pytest
from tiny_data import probe, scene, write_video


@pytest.fixture
def script(tiny):
    return tiny("train_harmonizer")


def test_a_video_has_smoothed_arguments_and_keeps_its_rate_and_audio(script):
    write_video("a.mp4", [scene(i % 2) for i in range(10)], 25, audio=True)
    write_video("mask.mp4", [np.pad(np.full((24, 24, 3), 255, np.uint8), ((12, 12), (12, 12), (0, 0)))] * 10, 25)
    runs = []
    for seconds in (0, 1):
        script.predict("a.mp4", "--mask=mask.mp4", f"--smoothing={seconds}")
        runs.append(
            np.array([list(json.loads(line).values()) for line in Path("result/a.jsonl").read_text().splitlines()])
        )
    raw, smooth = runs
    assert smooth[1:] == pytest.approx(0.9608 * smooth[:-1] + 0.0392 * raw[1:], abs=1e-6) and not np.array_equal(
        raw, smooth
    )
    assert len(probe("result/a.mp4")[0]) == 10 and probe("result/a.mp4")[1:] == probe("a.mp4")[1:]
