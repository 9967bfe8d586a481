from pathlib import Path

import numpy as np
import pytest
from helpers import shared
from tiny_data import save, scene

import data
import toolbox.formats.images
import train_harmonizer as harmonizer
from data import write_json


def test_layouts():
    count = lambda name: tuple(map(len, data.find_photos(shared(f"data/{name}"))))  # noqa: E731
    assert (count("recolored"), count("iharmony"), count("iharmony/HCOCO")) == ((313, 157), (0, 10), (0, 4))
    assert count("coco/train2017") == (388, 0)
    photo = data.find_photos(shared("data/coco"))[0][0]
    assert 0.02 < data.read_photo(photo)[1].mean() / 255 < 0.65


MASK = np.pad(np.full((10, 20), 255, np.uint8), ((8, 30), (4, 24)))  # 48 x 48
CORNERS = [4, 8, 24, 8, 24, 18, 4, 18]


def write_coco(path, file_name, segmentations):
    things = [
        {"id": i, "image_id": 1, "category_id": 1, "area": 200, "segmentation": outline, "iscrowd": int(i == 2)}
        for i, outline in enumerate(segmentations)
    ]
    images = [{"id": 1, "file_name": file_name, "width": 48, "height": 48}]
    write_json(Path(path), {"images": images, "annotations": things, "categories": [{"id": 1, "name": "box"}]})


def test_coco_polygons_and_rle_give_the_same_mask_and_crowds_are_left_out():
    runs = [4 * 48 + 8, *[10, 38] * 19, 10, 30 + 24 * 48]  # down the columns
    rle = {"size": [48, 48], "counts": runs}
    save("set/train2017/a.png", scene())
    write_coco("set/annotations/instances_train2017.json", "a.png", [[CORNERS], rle, rle])
    photos, _ = data.find_photos(Path("set"))
    assert [np.array_equal(data.read_photo(photo)[1], MASK) for photo in photos] == [True, True]


def test_labelmes_coco_export_is_read_without_its_painted_pictures():
    save("set/JPEGImages/a.jpg", scene())
    save("set/Visualization/a.jpg", scene(1))
    write_coco("set/annotations.json", "JPEGImages/a.jpg", [[CORNERS]])
    (photo,), _ = data.find_photos(Path("set"))
    assert photo.real == Path("set/JPEGImages/a.jpg") and np.array_equal(data.read_photo(photo)[1], MASK)


def test_eval_does_not_open_the_training_labels():
    save("set/val2017/a.png", scene())
    write_coco("set/annotations/instances_val2017.json", "a.png", [[CORNERS]])
    Path("set/annotations/instances_train2017.json").write_text("cut short")
    assert len(harmonizer.load_data(harmonizer.Config(mode="eval", data="set"), {})[1]) == 1


def write_triplet(folder):
    save(f"{folder}/real_images/p.png", scene())
    save(f"{folder}/masks/p_1.png", MASK)
    save(f"{folder}/composite_images/p_1_1.png", scene() // 2)


def test_data_sets_side_by_side_are_joined():
    write_triplet("sets/triplets")
    save("sets/objects/images/a.png", scene())
    save("sets/objects/masks/a.png", MASK)
    photos, _ = data.find_photos(Path("sets"))
    assert [(photo.name, photo.mask.name) for photo in photos] == [("a", "a.png"), ("p_1_1", "p_1.png")]


@pytest.mark.parametrize("model", ["survey", "efficientnet"])
def test_a_sample_decodes_only_what_it_uses_and_only_once(model, monkeypatch):
    write_triplet("set")
    photos, _ = data.find_photos(Path("set"))
    opened = []
    read_planes = toolbox.formats.images.read_planes
    monkeypatch.setattr(
        toolbox.formats.images, "read_planes", lambda path: opened.append(path.parent.name) or read_planes(path)
    )
    cfg = harmonizer.Config(model=model, size=32, real_share=0, transfer_share=0, invented_share=0)
    with data.sample_cache(Path("."), "kept"):
        for seed in range(5):
            harmonizer.make_sample((photos, photos), cfg, 0, 0, np.random.default_rng(seed))
    assert opened == ["real_images", "masks"]
