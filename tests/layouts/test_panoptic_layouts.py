import base64
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import refusal
from skimage.measure import points_in_poly
from tiny_data import save, scene

import data
from configurator import UserError
from data import write_json
from predict.panoptic import list_scene_inputs
from toolbox.formats.files import read_json
from toolbox.formats.labels import read_instances


@pytest.fixture
def script(tiny):
    return tiny("train_panoptic")


def test_a_bad_label_is_named_and_left_out(script, capsys):
    shutil.copytree(script.data, "set")
    save("set/classes/3.png", np.full((48, 48), 9, np.uint8))
    assert script.train("--data=set")["step"] == 4
    assert capsys.readouterr().err.count("left out: set/classes/3.png: unknown label id 9") == 1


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
    (_,), (item,), categories = data.find_scenes(Path(layout))
    _, (ids, classes, crowd) = data.read_scene(item, categories)
    assert [("crowd of " * bool(crowd[i]) + categories[classes[i]].name) if i else None for i in ids[0]] == expected
    assert len(categories) == {"cityscapes": 19, "kitti": 14}[layout] and ids[0, 3] != ids[0, 4]
    assert (ids[0, 1] == ids[0, 2]) == (layout == "kitti")
    assert script.train(f"--data={layout}", "--shots=@0", "--out_dir=run")["step"] == 4
    if layout == "cityscapes":
        script.eval("--ckpt=run/last.pt", "--output=result")
        written = read_json(Path("result/panoptic.json"))
        assert [entry["image_id"] for entry in written["annotations"]] == ["ulm_000001_000019"]
        assert [c["id"] for c in written["categories"] if c["name"] in ("road", "car")] == [7, 26]


# Two objects in a picture of 16 x 20: a box of 4 x 5 pixels, and one of 6 x 3.
OBJECTS = np.zeros((16, 20), np.uint8)
OBJECTS[2:6, 3:8] = 1
OBJECTS[9:15, 12:15] = 2
POLYGONS = [[[3, 2, 8, 2, 8, 6, 3, 6]], [[12, 9, 15, 9, 15, 15, 12, 15]]]
RUNS = [[50, 4, 12, 4, 12, 4, 12, 4, 12, 4, 202], [201, 6, 10, 6, 10, 6, 81]]  # down the columns
COMPRESSED = ["b14<0000000n5", "Y66:000W2"]


def write_coco(path, folder, shapes=POLYGONS, prefix="", numbers=range(3), parent=()):
    images = [{"id": i, "file_name": f"{prefix}{i}.png", "height": 16, "width": 20} for i in numbers]
    annotations = [
        {"id": 2 * i + k, "image_id": i, "category_id": 1, "area": 20, "segmentation": shape}
        for i in numbers
        for k, shape in enumerate(shapes)
    ]
    categories = [*parent, {"id": 1, "name": "cell", "supercategory": "cells"}]
    write_json(Path(path), {"images": images, "annotations": annotations, "categories": categories})
    for i in numbers:
        save(f"{folder}/{i}.png", scene(i)[:16, :20])


def write_labelme(path, shapes):
    write_json(Path(path), {"version": "5.4.1", "shapes": shapes, "imageHeight": 16, "imageWidth": 20})


def first_label():
    scenes, _, categories = data.find_scenes(Path("set"))
    return data.read_scene(scenes[0], categories)[1]


def write_export(layout):
    rles = {"rle": RUNS, "compressed": COMPRESSED}
    if layout in rles:
        shapes = [{"size": [16, 20], "counts": counts} for counts in rles[layout]]
        write_coco("set/annotations/instances_train.json", "set/train", shapes)
    elif layout == "cvat":
        write_coco("set/annotations/instances_default.json", "set/images/default")
    elif layout == "labelme2coco":
        write_coco("set/annotations.json", "set/JPEGImages", prefix="JPEGImages\\")
        save("set/Visualization/0.png", scene())
    elif layout == "roboflow":
        parent = [{"id": 0, "name": "cells", "supercategory": "none"}]
        write_coco("set/train/_annotations.coco.json", "set/train", numbers=[0, 1], parent=parent)
        write_coco("set/valid/_annotations.coco.json", "set/valid", numbers=[2], parent=parent)
    elif layout == "labelme":
        box = {"label": "cell", "shape_type": "rectangle", "points": [[8, 6], [3, 2]]}
        polygon = {"label": "cell", "shape_type": "polygon", "points": [[12, 9], [15, 9], [15, 15], [12, 15]]}
        for i in range(3):
            save(f"set/{i}.png", scene(i)[:16, :20])
            write_labelme(f"set/{i}.json", [box, polygon])
    else:
        image, mask, values = {
            "cellpose": ("{}.tif", "{}_masks.png", OBJECTS.astype(np.uint16) * 300),
            "instances": ("images/{}.png", "instances/{}.png", OBJECTS),
            "0/1": ("images/{}.png", "masks/{}.png", np.sign(OBJECTS)),
            "0/255": ("images/{}.png", "masks/{}_mask.png", np.sign(OBJECTS) * 255),
        }[layout]
        for i in range(3):
            save("set/" + image.format(i), scene(i)[:16, :20])
            save("set/" + mask.format(i), values)


EXPORTS = ["rle", "compressed", "cvat", "labelme2coco", "roboflow", "labelme", "cellpose", "instances", "0/1", "0/255"]


@pytest.mark.parametrize("layout", EXPORTS)
def test_each_export_is_read_to_the_pixel(layout):
    write_export(layout)
    train, val, categories = data.find_scenes(Path("set"))
    assert [item.name for item in train + val] == ["0", "1", "2"] and len(val) == (layout == "roboflow")
    assert [(c.id, c.isthing) for c in categories] == [(1, 1), (0, 0)]
    _, label = data.read_scene(train[0], categories)
    assert np.array_equal(label.classes[label.ids], OBJECTS == 0)
    assert len(set(zip(label.ids.ravel(), OBJECTS.ravel()))) == len(np.unique(label.ids)) == 3


@pytest.mark.parametrize("layout", ["roboflow", "labelme", "cellpose"])
def test_exports_train(script, layout, capsys):
    write_export(layout)
    assert script.train("--data=set", "--max_steps=1")["step"] == 1
    said = capsys.readouterr().err
    assert re.search(r"(cell|object) +11.88% +4\n", said) and "validating on 1 image" in said


@pytest.mark.parametrize("seed", range(3))
def test_polygons_hold_the_pixels_whose_centres_lie_inside(seed):
    corners = np.random.default_rng(seed).uniform(-50, 350, (7, 2))  # it crosses itself, and leaves the picture
    save("set/a.png", np.zeros((240, 300), np.uint8))
    write_json(Path("set/a.json"), {"shapes": [{"label": "a", "points": corners}]})
    label = first_label()
    mask = label.classes[label.ids].ravel() == 0
    centres = np.indices((240, 300))[::-1].reshape(2, -1).T + 0.5
    inside = points_in_poly(centres, corners)
    assert (mask & inside).sum() > 0.99 * (mask | inside).sum()


def test_things_lie_on_stuff_and_background_makes_a_hole():
    save("set/a.png", scene()[:16, :20])
    Path("set/classes.txt").write_text("1, ring, thing\n2, grass, stuff\n3, _background_, stuff")
    boxes = [("_background_", [4, 4, 6, 6]), ("ring", [0, 0, 10, 10]), ("grass", [8, 0, 12, 2])]
    boxes += [("_background_", [0, 0, 20, 16])]
    write_labelme("set/a.json", [{"label": name, "shape_type": "rectangle", "points": box} for name, box in boxes])
    label = first_label()
    assert np.bincount(label.classes[label.ids].ravel()).tolist() == [96, 4, 220]


def test_a_damaged_labelme_file_spoils_only_its_own_image(capsys):
    write_export("labelme")
    Path("set/0.json").write_text('{"shapes": [')
    assert [item.name for item in data.find_scenes(Path("set"))[0] if item.label] == ["1", "2"]
    assert "left out: set/0.json" in capsys.readouterr().err
    with pytest.raises(UserError, match="0.json: not a labelme file"):
        data.find_scenes(Path("set"), for_eval=True)


def test_labelme_groups_circles_masks_and_ignored_regions():
    save("set/a.png", scene()[:16, :20])
    save("set/unlabelled.png", scene())
    patch = base64.b64encode(save("patch.png", np.eye(3, dtype=bool)).read_bytes()).decode()
    shapes = [
        {"label": "b", "shape_type": "rectangle", "points": [[0, 0], [2, 2]], "group_id": 0},
        {"label": "b", "shape_type": "mask", "points": [[4, 0], [6, 2]], "mask": patch, "group_id": 0},
        {"label": "a", "shape_type": "rectangle", "points": [[9, 9], [11, 11]]},
        {"label": "b", "shape_type": "circle", "points": [[10, 10], [14, 10]]},  # drawn later, but the small box stays
        {"label": "__ignore__", "shape_type": "rectangle", "points": [[19, 0], [20, 16]]},
        {"label": "c", "shape_type": "point", "points": [[1, 9]], "group_id": 0},  # a keypoint
    ]
    write_labelme("set/a.json", shapes)
    (item, unlabelled), _, categories = data.find_scenes(Path("set"))
    _, label = data.read_scene(item, categories)
    assert [c.name for c in categories] == ["a", "b", "background"] and unlabelled.label is None
    assert sorted(zip(label.classes, np.bincount(label.ids.ravel())))[:4] == [(-1, 16), (0, 4), (1, 7), (1, 48)]


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"size": [20, 16], "counts": [320]}, "not for an image of 20x16"),
        ([[1]], "drawn"),
        ([[0, 0, 9, 0, 1e9, 1e9]], "less than 2,000,000"),
        ([[0, 0, 9000, 9000] * 200], "less than 2,000,000"),  # few points, and long edges
    ],
)
def test_outlines_that_cannot_be_drawn_are_refused(shape, cause):
    write_coco("set/annotations.json", "set", [shape])
    with pytest.raises(UserError, match=cause):
        first_label()


def write_class_maps(values, classes):
    for i in range(3):
        save(f"set/images/{i}.png", scene(i)[:16, :20])
        save(f"set/classes/{i}.png", values)
        save(f"set/instances/{i}.png", np.sign(OBJECTS) * 255)
    Path("set/classes.txt").write_text(classes)


@pytest.mark.parametrize(
    ("values", "classes", "cause"),
    [
        (np.sign(OBJECTS) * 255, "0, background, stuff\n1, nucleus, thing", "no label holds nucleus"),
        (np.sign(OBJECTS), "1, nucleus, thing\n2, background, stuff", "no label holds background, and 88% is void"),
        (np.sign(OBJECTS)[..., None] * np.uint8([48, 112, 32]), "1, nucleus, thing", "ids, not colours"),
    ],
)
def test_class_maps_that_would_teach_nothing_are_refused(script, values, classes, cause):
    write_class_maps(values, classes)
    assert cause in refusal(script.train, "--data=set")


def test_things_alone_get_a_background_and_binary_instances_are_split():
    write_class_maps(np.sign(OBJECTS), "1, nucleus, thing")
    assert np.bincount(first_label().ids.ravel()).tolist() == [0, 20, 18, 282]


def test_absent_classes_void_and_validation_on_the_shots_are_said(script, capsys):
    write_class_maps(OBJECTS, "1, nucleus, thing\n2, dish, stuff\n3, dust, thing")
    Path("shots.txt").write_text("0\n1\n2\n")
    script.train("--data=set", "--shots=shots.txt", "--max_steps=1")
    said = capsys.readouterr().err
    assert "will not be learned: dust" in said and "88% of the shots' pixels are void" in said
    assert "3 image(s) that are also trained on" in said


def test_an_unknown_folder_is_described(script):
    save("set/a.png", scene())
    save("set/masks/b.png", OBJECTS)
    message = refusal(script.train, "--data=set")
    assert "masks/ with the same stems" in message and ".png file" in message


@pytest.mark.parametrize("kind", ["instances", "panoptic"])
def test_eval_leaves_the_training_labels_unopened(script, kind):
    if kind == "instances":
        write_coco("set/annotations/instances_val.json", "set/val")
    else:
        script.predict(script.data / "images", "--output=set/annotations")
        Path("set/annotations/panoptic.json").rename("set/annotations/panoptic_val.json")
        Path("set/annotations/panoptic").rename("set/annotations/panoptic_val")
        shutil.copytree(script.data / "images", "set/val")
    Path(f"set/annotations/{kind}_train.json").write_text("must not be read")
    _, items, _ = data.split_scenes(script.module.Config(mode="eval", data="set"))
    assert len(items) == {"instances": 3, "panoptic": 7}[kind]


@pytest.mark.parametrize(("attributes", "objects"), [({"occluded": False}, 2), ({}, 0)])
def test_cvats_brush_draws_objects_and_not_crowds(attributes, objects):
    write_export("rle")
    path = Path("set/annotations/instances_train.json")
    labels = read_json(path)
    for entry in labels["annotations"]:
        entry |= {"iscrowd": 1, "attributes": attributes}
    write_json(path, labels)
    label = first_label()
    assert ((label.classes == 0) & ~label.crowd).sum() == objects


def test_a_binary_mask_with_soft_edges_holds_two_objects():
    ys, xs = np.indices((40, 60))
    distance = np.minimum(np.hypot(ys - 20.3, xs - 15.2), np.hypot(ys - 19.6, xs - 45.1))
    soft = (255 * (8.5 - distance).clip(0, 1)).round().astype(np.uint8)
    instances = read_instances(save("mask.png", soft))
    assert np.array_equal(instances > 0, distance < 8) and len(np.unique(instances)) == 3
    assert np.array_equal(read_instances(save("two.png", OBJECTS // 2 * 253 + OBJECTS)) == 1, OBJECTS == 1)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_mask_with_an_inverting_look_up_table_is_read_as_stored(compression):
    tifffile.imwrite("mask.tif", np.sign(OBJECTS) * 255, photometric="miniswhite", compression=compression)
    assert np.array_equal(read_instances(Path("mask.tif")), OBJECTS)


def test_names_stay_apart_and_an_image_labelled_twice_is_refused(script):
    images = [{"id": i, "file_name": f"{day}/well/1.png", "height": 16, "width": 20} for i, day in enumerate("ab")]
    for image in images:
        save(f"set/{image['file_name']}", scene()[:16, :20])
    annotations = [{"image_id": 0, "category_id": 1, "segmentation": POLYGONS[0]}]
    labels = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "cell"}]}
    write_json(Path("set/annotations.json"), labels)
    kinds = {item.name: item.kind for item in data.find_scenes(Path("set"))[0]}
    assert kinds == {"a_well_1.png": "images with outlines", "b_well_1.png": "unlabelled images"}
    write_json(Path("set/train.json"), labels)
    assert "both label" in refusal(script.train, "--data=set")


def test_labels_that_enclose_nothing_are_refused(script):
    for i in range(3):
        save(f"set/{i}.png", scene(i)[:16, :20])
        write_labelme(f"set/{i}.json", [])
    assert "name no class" in refusal(script.train, "--data=set")


@pytest.mark.parametrize("kind", ["point", "linestrip"])
def test_an_object_marked_by_a_point_or_a_line_never_trains_as_background(kind, capsys):
    box = {"label": "crack", "shape_type": "rectangle", "points": [[8, 6], [3, 2]]}
    for name, shapes in (("a", [box]), (kind, [box, box | {"shape_type": kind}])):
        save(f"set/{name}.png", scene()[:16, :20])
        write_labelme(f"set/{name}.json", shapes)
    train, _, _ = data.find_scenes(Path("set"))
    assert [item.name for item in train if item.label] == ["a"] and "encloses nothing" in capsys.readouterr().err
    with pytest.raises(UserError, match=f"{kind}.json: a point or a line"):
        data.find_scenes(Path("set"), for_eval=True)


def test_predict_takes_a_folders_own_pictures_whatever_lies_below_them():
    write_export("roboflow")
    for name in ("new", "old", "old_masks"):
        save(f"set/{name}.png", OBJECTS)
    Path("set/result.json").write_text("no JSON")
    assert list(list_scene_inputs("set")) == ["new", "old"]
