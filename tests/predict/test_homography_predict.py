import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import ROOT, call
from tiny_data import save, scene

import train_homography as homography


def stored(*flags):
    return call(homography, f"--ckpt={ROOT / 'tests/checkpoints/homography.pt'}", *flags)


def test_rotation_zoom_and_different_sizes():
    first = scene(1, 400)[:300]
    H = np.vstack([cv2.getRotationMatrix2D((200, 150), 115, 0.6) + [[0, 0, -40], [0, 0, 20]], [0, 0, 1]])
    save("set/a/1.png", first)
    save("set/a/2.png", cv2.warpPerspective(cv2.GaussianBlur(first, (0, 0), 0.6), H, (330, 350), borderValue=(90,) * 3))
    np.savetxt("set/a/H_1_2", H)
    stored("--mode=predict", "--input=set/a/1.png", "--target=set/a/2.png", "--output=result")
    answer, corners = (
        json.loads(Path("result/1.json").read_text()),
        np.float64([[[0, 0], [399, 0], [399, 299], [0, 299]]]),
    )
    error = np.linalg.norm(
        cv2.perspectiveTransform(corners, np.array(answer["H"])) - cv2.perspectiveTransform(corners, H), axis=2
    )
    assert answer["ok"] and error.mean() < 1.5
    assert stored("--mode=eval", "--data=set")["mace"] == pytest.approx(error.mean())


def test_unrelated_and_blank_images_are_not_ok():
    noise = np.random.default_rng(0).integers(256, size=(2, 128, 128, 3), dtype=np.uint8)
    blank = np.full((90, 70, 3), 128, np.uint8)
    for i, (first, second) in enumerate(
        [(scene(1, 200), scene(2, 200)), noise, (blank, blank), (scene(1, 200), blank)]
    ):
        save(f"a/{i}.png", first)
        save(f"b/{i}.png", second)
    stored("--mode=predict", "--input=a", "--target=b", "--output=result")
    answers = [json.loads(Path(f"result/{i}.json").read_text()) for i in range(4)]
    assert not any(answer["ok"] for answer in answers) and answers[2]["H"] == np.eye(3).tolist()
