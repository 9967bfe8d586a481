"""The recipe of docs/onnx.md, run in onnxruntime."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import ROOT
from plain_robot import random_robot, render_robot, robot_backdrop
from tiny_data import scene

import train_panoptic
import train_shape


def planes(image):
    return (np.moveaxis(image, 2, 0)[None] / 255).astype(np.float32)


def test_the_exported_graphs_answer_as_python_does():
    export, run = re.findall(r"```python\n(.*?)```", (ROOT / "docs/onnx.md").read_text(), re.S)
    names = {}
    exec(export, names)
    assert sorted(path.name for path in Path().glob("*.onnx*")) == ["panoptic.onnx", "shape.onnx"]

    model, cfg = train_shape.load()
    image = render_robot(random_robot(0), names["side"])
    expected, ok = train_shape.sense_shape(model, cfg, image)
    exec(run, names := names | {"image": planes(image)})
    assert names["points_mm"][0] == pytest.approx(expected, abs=0.01) and ok and names["on_robot"].tolist() == [True]
    exec(run, names := names | {"image": planes(robot_backdrop(names["side"]))})
    assert names["on_robot"].tolist() == [False]

    image = planes(scene(0, 256))
    maps = onnxruntime.InferenceSession("panoptic.onnx").run(["classes", "centre", "offset", "scale"], {"image": image})
    with torch.no_grad():
        expected = train_panoptic.load()[0](torch.tensor(image))
    torch.testing.assert_close(list(map(torch.tensor, maps)), list(expected), rtol=0, atol=1e-3)
