import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import call, refusal
from PIL import Image, ImageFilter
from tiny_data import save, scene

import data
import models
import train_harmonizer as harmonizer

ARGUMENTS = torch.tensor([[0.1, -0.2, 0.25, 0.3, -0.15, 0.2]])


@pytest.fixture
def script(tiny):
    return tiny("train_harmonizer")


def test_edited_arguments_and_the_cube_give_the_same_picture(script):
    flags = [f"--mask={save('mask.png', np.full((48, 48), 255, np.uint8))}", "--cube"]
    script.predict(save("a.png", scene()), *flags)
    assert list(json.loads(Path("result/a.json").read_text())) == list(models.FILTERS)
    Path("result/a.json").write_text(edit := '{"brightness": -0.5}')
    script.predict("a.png", *flags, "--arguments=result/a.json")
    assert np.abs(data.read_image(Path("result/a.png")) - scene() / 2).max() <= 0.5
    assert Path("result/a.json").read_text() == edit

    Path("edit.json").write_text(json.dumps(dict(zip(models.FILTERS, ARGUMENTS[0].tolist()))))
    script.predict("a.png", *flags, "--arguments=edit.json")
    table = ImageFilter.Color3DLUT(33, np.loadtxt("result/a.cube", skiprows=1).ravel().tolist())
    through_cube = np.asarray(Image.fromarray(scene()).filter(table), float)
    assert np.abs(through_cube - data.read_image(Path("result/a.png"))).mean() < 0.5
    Path("edit.json").write_text('{"brightness": "high"}')
    assert "edit.json: brightness" in refusal(script.predict, "a.png", *flags, "--arguments=edit.json")


def test_an_empty_mask_returns_the_photo_and_another_size_is_named(script):
    script.predict(save("a.png", scene()), f"--mask={save('empty.png', np.zeros((48, 48), np.uint8))}")
    assert np.array_equal(data.read_image(Path("result/a.png")), scene())
    message = refusal(script.predict, "a.png", f"--mask={save('small.png', np.ones((8, 9), np.uint8))}")
    assert "a.png is 48x48 but small.png is 9x8" in message


def test_the_enhancer_needs_no_mask(script):
    script.train("--enhancer", "--out_dir=run")
    call(harmonizer, "--mode=predict", "--out_dir=run", f"--input={save('a.png', scene())}", "--output=result")
    arguments = json.loads(Path("result/a.json").read_text())
    assert arguments["temperature"] == 0 != arguments["brightness"]
