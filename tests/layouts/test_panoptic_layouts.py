import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import refusal
from tiny_data import save, scene

import data


@pytest.fixture
def script(tiny):
    return tiny("train_panoptic")


def test_an_unknown_label_id_names_its_file(script):
    shutil.copytree(script.data, "set")
    save("set/classes/3.png", np.full((48, 48), 9, np.uint8))
    assert "set/classes/3.png: unknown label id 9" in refusal(script.train, "--data=set")


STREETS = {
    "cityscapes": (
        "leftImg8bit/{0}/ulm/ulm_00000{1}_000019_leftImg8bit.png",
        "gtFine/{0}/ulm/ulm_00000{1}_000019_gtFine_instanceIds.png",
    ),
    "kitti": (
        "data_2d_raw/2013_05_28_drive_00{1}0_sync/image_00/data_rect/0000000250.png",
        "data_2d_semantics/train/2013_05_28_drive_00{1}0_sync/image_00/instance/0000000250.png",
    ),
}


@pytest.mark.parametrize(
    ("layout", "values", "expected"),
    [
        ("cityscapes", [1, 7, 26, 26000, 26001, 33000], [None, "road", "crowd of car", "car", "car", "bicycle"]),
        (
            "kitti",
            [0, 11001, 34002, 32001, 33001, 26000],
            [None, "building", "building", "two-wheeler", "two-wheeler", "crowd of car"],
        ),
    ],
)
def test_street_layouts(script, layout, values, expected):
    for number, split in enumerate(("train", "val")):
        for pattern, content in zip(STREETS[layout], (scene()[:6, :6], np.uint16([values] * 6))):
            save(Path(layout, pattern.format(split, number)), content)
    (_,), (item,) = data.find_scenes(Path(layout))
    categories = data.read_categories(Path(layout))
    ids, classes, crowd = data.read_panoptic(item, categories)
    assert [("crowd of " * bool(crowd[i]) + categories[classes[i]].name) if i else None for i in ids[0]] == expected
    assert len(categories) == {"cityscapes": 19, "kitti": 14}[layout] and ids[0, 3] != ids[0, 4]
    assert (ids[0, 1] == ids[0, 2]) == (layout == "kitti") and script.train(f"--data={layout}")["step"] == 4
