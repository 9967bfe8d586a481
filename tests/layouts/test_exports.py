"""Labelling tools' exports as they come, and what is said about a folder."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from tiny_data import forget_notices, save, scene

import data
from configurator import UserError
from data import write_json
from predict.panoptic import list_scene_inputs
from toolbox.formats.files import read_json, write_text
from toolbox.formats.labels import list_photos
from toolbox.formats.tables import read_class_list, read_table

SQUARE = [4, 8, 24, 8, 24, 28, 4, 28]  # 400 pixels
MASK = np.pad(np.full((20, 20), 255, np.uint8), ((8, 20), (4, 24)))
NOISE = np.random.default_rng(0).integers(256, size=(48, 48, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def fresh_notices():
    forget_notices()


def write_coco(path, names, shapes=([SQUARE],), size=(48, 48)):
    images = [{"id": i, "file_name": name, "width": size[0], "height": size[1]} for i, name in enumerate(names)]
    entry = {"category_id": 1, "area": 400, "bbox": [30, 30, 10, 10]}
    things = [entry | {"image_id": i, "segmentation": shape} for i in range(len(names)) for shape in shapes]
    write_json(Path(path), {"images": images, "annotations": things, "categories": [{"id": 1, "name": "tile"}]})


def write_labelme(stem, *names):
    save(f"{stem}.png", scene())
    write_json(Path(f"{stem}.json"), {"shapes": [{"label": name, "points": SQUARE} for name in names]})


def photos_in(folder):
    return data.find_photos(Path(folder))[0]


def classes_in(folder):
    """The class of each pixel of the first image."""
    scenes, _, categories = data.find_scenes(Path(folder))
    _, label = data.read_scene(scenes[0], categories)
    return label.classes[label.ids]


@pytest.mark.parametrize(
    ("file", "name", "image"),
    [
        ("labels.json", "a.png", "data/a.png"),
        ("export/whatever.json", "a.png", "photos/june/a.png"),
        ("result.json", "..\\..\\label-studio\\media\\upload\\4\\a.png", "images/a.png"),
        ("result.json", "/no/such/home/june/a.png", "images/june/a.png"),
    ],
)
def test_a_coco_file_is_found_by_its_content_and_an_image_by_its_name(file, name, image):
    save(f"set/{image}", scene())
    save("set/labels/a.png", MASK)
    write_coco(f"set/{file}", [name])
    (photo,) = photos_in("set")
    assert photo.real == Path("set", image) and np.array_equal(data.read_photo(photo)[1], MASK)


def test_two_images_are_not_taken_for_one_by_their_last_name():
    save("set/images/a.png", scene())
    write_coco("set/result.json", ["upload/4/a.png", "upload/5/a.png"])
    with pytest.raises(UserError, match="such as upload/4/a.png"):
        photos_in("set")


def test_files_beside_the_usual_coco_file_are_named_and_not_read(capsys):
    save("set/train/a.png", scene())
    write_coco("set/annotations/instances_train.json", ["a.png"])
    write_coco("set/annotations/person_keypoints_train.json", ["a.png"])
    assert len(photos_in("set")) == 1 and "person_keypoints_train.json" in capsys.readouterr().err


def test_a_box_is_void_and_an_unnested_polygon_is_drawn():
    save("set/a.png", scene())
    write_coco("set/annotations.json", ["a.png"], [[], SQUARE])
    assert np.bincount(classes_in("set").ravel() + 1).tolist() == [100, 400, 48**2 - 500]
    assert [np.array_equal(data.read_photo(photo)[1], MASK) for photo in photos_in("set")] == [True]


@pytest.mark.parametrize(
    "counts", [[10**30], [2**62] * 4, [-5, 10], [-(10**12), 10**12], "o" * 999 + "1", "1o", [0.5, "a"]]
)
def test_absurd_runs_get_one_line(counts):
    save("set/a.png", scene())
    write_coco("set/annotations.json", ["a.png"], [{"size": [48, 48], "counts": counts}])
    with pytest.raises(UserError, match="annotations.json: an outline in a.png cannot be drawn"):
        data.read_photo(photos_in("set")[0])


@pytest.mark.parametrize("counts", [[48, 3], "`13"])
def test_runs_may_stop_early(counts):
    save("set/a.png", scene())
    write_coco("set/annotations.json", ["a.png"], [{"size": [48, 48], "counts": counts}])
    assert np.argwhere(classes_in("set") == 0).tolist() == [[0, 1], [1, 1], [2, 1]]


@pytest.mark.parametrize(("height", "hint"), [(40, "EXIF turn"), (30, "result.json$")])
def test_a_photo_of_another_size_is_refused(height, hint):
    exif = Image.Exif()
    exif[274] = 6
    save("set/a.jpg", scene()[:40], exif=exif)
    write_coco("set/result.json", ["a.jpg"], size=(48, height))
    with pytest.raises(UserError, match=rf"are \(48, 40\), but \({height}, 48\).*{hint}"):
        classes_in("set")


@pytest.mark.parametrize("as_part", [False, True])
def test_a_hole_is_no_part_of_its_object(as_part):
    hole = [10, 10, 15, 10, 15, 20, 10, 20]  # 50 pixels
    if as_part:
        save("set/a.png", scene())
        write_coco("set/annotations.json", ["a.png"], [[hole, SQUARE]])
    else:
        write_labelme("set/a")
        shapes = [{"label": "Background", "points": hole}, {"label": "tile", "points": SQUARE}]
        write_json(Path("set/a.json"), {"shapes": shapes})
    _, _, categories = data.find_scenes(Path("set"))
    assert (classes_in("set") == [category.name for category in categories].index("tile")).sum() == 350
    assert [np.count_nonzero(data.read_photo(photo)[1]) for photo in photos_in("set")] == [350]


def test_numbered_names_are_no_classes_unless_listed():
    write_labelme("set/a", "cell-1", "cell_2", "cell 3")
    with pytest.raises(UserError, match="differ only in a number"):
        classes_in("set")
    write_text(Path("set/classes.txt"), "1, cell, thing")
    assert (classes_in("set") == 0).sum() == 400
    write_labelme("typed/a", "cell", "Cell")
    with pytest.raises(UserError, match="differ only in case"):
        classes_in("typed")
    write_labelme("grades/a", "grade 1", "grade 1", "grade 2", "grade 2")
    assert [category.name for category in data.find_scenes(Path("grades"))[2]] == ["grade 1", "grade 2", "background"]


@pytest.mark.parametrize("splits", [("train", "test"), ("train", "val", "test")])
def test_a_test_split_validates_if_no_other_does_and_never_trains(splits):
    for split in splits:
        save(f"set/images/{split}.png", scene())
        write_coco(f"set/annotations/instances_{split}.json", [f"{split}.png"])
    assert [[item.name for item in items] for items in data.find_scenes(Path("set"))[:2]] == [["train"], [splits[1]]]


def test_labelme_files_count_at_any_depth_and_by_how_their_names_look(capsys):
    write_labelme("set/day1/a", "thé vert", "__ignore__")
    write_labelme("set/day2/plot/b", " the\N{COMBINING ACUTE ACCENT}\N{NO-BREAK SPACE}vert")
    write_json(Path("set/day2/lost.json"), read_json(Path("set/day1/a.json")))
    assert [photo.real.name for photo in photos_in("set")] == ["a.png", "b.png"]
    assert [category.name for category in data.find_scenes(Path("set"))[2]] == ["thé vert", "background"]
    assert "day2/lost.json" in capsys.readouterr().err


@pytest.mark.parametrize(("values", "refused"), [([1, 1, 1, 2, 2, 2], True), ([1, 2, 3, 4, 5, 5], False)])
def test_masks_that_hold_classes_are_refused(values, refused):
    mask = np.zeros((48, 48), np.uint8)
    for i, value in enumerate(values):
        mask[10:20, 8 * i : 8 * i + 6] = value
    save("set/images/a.png", scene())
    save("set/masks/a.png", mask)
    if refused:
        with pytest.raises(UserError, match="masks/a.png: a few values each cover several separate parts"):
            classes_in("set")
    else:
        assert np.array_equal(classes_in("set") == 0, mask > 0)


@pytest.mark.parametrize(
    "text",
    [
        "1 big thing thing\n2 stuff stuff",
        "id name kind\n1 big thing thing\n2 stuff stuff",
        ";1;;big thing;thing\n;;;;\n;2;;stuff;stuff",
        "1,\tbig thing,\tthing\n2,\tstuff,\tstuff",
        "id,name,thing\n1,big thing,thing\n2,stuff,stuff",
        "Class ID list\n1, big thing, thing\n2, stuff, stuff",
        "1.0, big thing, thing, #ff0000\n2.0, stuff, stuff, #00ff00",
        'kind;name;red;id\nthing;"big thing";255;1\nStuff;stuff;0;2',
        "My classes\n,class_name,isthing,class_id\n0,big thing,True,1.0\n1,stuff,False,2.0",
        "id\tname\tnote\ttype\n1\tbig\N{NO-BREAK SPACE}thing\tround\tthing\n2\tstuff\t\tstuff\t",
    ],
)
def test_class_lists_as_spreadsheets_write_them(text):
    write_text(Path("classes.txt"), text)
    assert read_class_list(Path("classes.txt")) == [(1, "big thing", 1), (2, "stuff", 0)]


@pytest.mark.parametrize(
    "text", ["1.5, a, thing", "1, a, thing\n1, b, thing", "id,name\n1,a", "#N/A, a, thing\n2, b, thing"]
)
def test_unclear_class_lists_are_refused(text):
    write_text(Path("classes.txt"), text)
    with pytest.raises(UserError, match="classes.txt.*an id"):
        read_class_list(Path("classes.txt"))


def test_a_trackers_lost_marker_is_no_point():
    with pytest.raises(UserError, match="a.csv, line 3"):
        read_table(Path("a.csv"), "x,y,z\n0,0,0\n-3.697314E28,-3.697314E28,-3.697314E28\n1,2,3")


def test_a_row_of_totals_is_no_point():
    rows = [f"{i},{i},{i * i},{10 * i}" for i in range(8)]
    with pytest.raises(UserError, match="a.csv, line 10: a row of totals"):
        read_table(Path("a.csv"), "\n".join(["n,x,y,z", *rows, "Total,28,140,280"]))


def test_a_plain_frame_named_gt_is_a_photo_and_a_photos_gt_is_not():
    for name in ("clip/frame_00", "clip/frame_01_gt", "clip/frame_02", "photos/a_gt", "gt/0"):
        save(f"set/{name}.png", MASK)
    for name in ("photos/a", "gt/1"):
        save(f"set/{name}.png", NOISE)
    assert [path.stem for path in list_photos(Path("set"))] == ["frame_00", "frame_01_gt", "frame_02", "0", "1", "a"]


def test_cellposes_pictures_are_no_images():
    for stem in ("a", "a_cp_output", "a_cellprob", "a_flows", "river_flows"):
        save(f"set/{stem}.png", NOISE)
    assert [path.stem for path in list_photos(Path("set"))] == list(list_scene_inputs("set")) == ["a", "river_flows"]


def test_label_pictures_are_no_photos_and_photos_of_masks_are(capsys):
    photos = ["a.png", "face_mask.bmp", "gt/a.png", "masks/venice/b.png"]
    for name in photos:
        save(f"set/{name}", NOISE)
    for name in ("a_mask.png", "mask/a.jpg", "SegmentationClass/a.png", "gtFine/val/ulm/a_labelIds.png"):
        save(f"set/{name}", MASK)
    assert list_photos(Path("set")) == [Path("set", name) for name in photos]
    assert "skipped 4" in capsys.readouterr().err


def test_a_folder_of_masks_is_no_twin_and_no_clip():
    for i in range(3):
        save(f"set/images/{i}.png", scene(i))
        save(f"set/masks/{i}.png", MASK)
    assert [(pair.first.parent.name, pair.second) for pair in data.find_pairs(Path("set"))[0]] == [("images", None)] * 3
    assert {path.parent.name for clip in data.find_clips(Path("set"))[0] for path in clip.source} == {"images"}


@pytest.mark.parametrize("folder", ["", "run", "."])
def test_a_runs_own_files_are_no_photos(tiny, folder):
    for i in range(4):
        save(f"{i}.png", scene(i))
    tiny("train_homography").train("--data=.", "--max_steps=1", f"--out_dir={folder}")
    assert list(Path().rglob("preview.png"))
    assert len(photos_in(".")) == len(data.find_pairs(Path())[0]) == 4


@pytest.mark.parametrize(("label", "layout"), [("labels/train/a.txt", "YOLO"), ("SegmentationClass/a.png", "VOC")])
def test_labels_that_are_not_read_are_named(label, layout):
    save("set/images/train/a.jpg", scene())
    save(f"set/{label}", MASK, format="png")
    with pytest.raises(UserError, match=layout):
        data.require_scenes("set", for_eval=False)


def test_every_script_says_what_it_found(script, capsys):
    script.module.load_data(script.module.Config(data=str(script.data)), {})
    assert capsys.readouterr().err.startswith(f"{script.data}: found 7 ")


def test_the_line_covers_both_folders_and_items_of_ones_own(capsys):
    def find(root):
        return [SimpleNamespace(name=str(i), group=i) for i in range(5 if root.name == "a" else 2)], []

    Path("a").mkdir()
    Path("b").mkdir()
    data.load_splits(find, SimpleNamespace(data="a", val_data="b", max_samples=3, mode="train"))
    assert capsys.readouterr().err == "a: found 5 items; b: found 2 items; 3 for training, 2 for validation\n"
