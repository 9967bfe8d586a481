import csv
import dataclasses
import itertools
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import skimage
import tifffile
import torch
from helpers import ROOT, call, refusal
from PIL import Image, ImageDraw
from scipy import ndimage
from skimage.measure import regionprops
from tiny_data import forget_notices, save, scene

import data
import models
import train_panoptic as panoptic
from toolbox.formats.files import read_json
from toolbox.formats.images import read_ids
from toolbox.formats.labels import Category, from_maps

CATEGORIES = [Category(1, "=cell", 1), Category(2, "background", 0)]


@pytest.fixture
def script(tiny):
    return tiny("train_panoptic")


def field(height, width, radius=6, brightness=120):
    """Blurred, noisy discs, one in each cell of a grid. Returns the image and the discs' numbers."""
    rng = np.random.default_rng(0)
    ys, xs = np.indices((height, width))
    pitch = 4 * radius
    cells = ys // pitch * (width // pitch + 1) + xs // pitch
    shifts = rng.uniform(1.3 * radius, 2.7 * radius, (2, cells.max() + 1))
    inside = np.hypot(ys % pitch - shifts[0, cells], xs % pitch - shifts[1, cells]) < radius
    grey = 6 + brightness * ndimage.gaussian_filter(inside.astype(float), radius / 7) + rng.normal(0, 1, inside.shape)
    return grey.clip(0, 255).astype(np.uint8)[..., None].repeat(3, 2), (cells + 1) * inside


@pytest.mark.parametrize("size", [(1, 1), (7, 200), (41, 42), (131, 97)])
def test_tiles_blend_back_into_the_picture(size):
    image = np.random.default_rng(0).random((*size, 3), np.float32)
    seen = []

    def run(rows, columns):
        seen.append(max(image[rows, columns].shape))
        return torch.tensor(image[rows, columns]).permute(2, 0, 1)

    bands = list(models.blend_tiles(run, size, (42, 42), 8))
    assert torch.cat(bands, 1).permute(1, 2, 0).numpy() == pytest.approx(image, abs=1e-6)
    assert max(seen) <= 42 and max(band.shape[1] for band in bands) <= 42


def test_tiles_that_disagree_leave_no_seam():
    levels = itertools.cycle([0, 1])

    def run(rows, columns):
        return torch.full((4, columns.stop - columns.start), next(levels) * 1.0)

    (band,) = models.blend_tiles(run, (4, 300), (64, 64), 16)
    assert band.max() == 1 and band.diff().abs().max() < 0.15


def test_small_objects_are_learned_and_predicted_at_one_pixel_scale(script, monkeypatch):
    image, discs = field(72, 72, radius=3)
    for i in range(2):
        save(f"set/{i}.png", image)
        save(f"set/{i}_masks.png", discs.astype(np.uint8))
    script.train("--data=set", "--object_size=12", "--out_dir=run", "--max_steps=1")
    facts = torch.load("run/last.pt")["facts"]
    assert (facts["pixel_scale"], facts["tiled"]) == (2, True)

    enlargements = []
    probabilities = models.Teacher.probabilities

    def spy(self, image, view, *rest):
        enlargements.append(view[0] / image.shape[0])
        assert max(view) <= 1.3 * 28 + 1
        return probabilities(self, image, view, *rest)

    monkeypatch.setattr(models.Teacher, "probabilities", spy)
    save("wide/a.png", image[:30, :60])
    for flags, expected in (([], 2), (["--pixel_scale=1"], 1)):
        enlargements.clear()
        call(panoptic, "--mode=predict", "--ckpt=run/last.pt", "--input=wide", "--output=result", *flags)
        assert set(enlargements) == {expected} and len(enlargements) > 1


def test_a_scene_model_says_when_it_shrinks_a_field(script, capsys):
    forget_notices()
    script.predict(save("a.png", scene()))
    assert "--pixel_scale" not in capsys.readouterr().err
    script.predict(save("b.png", np.tile(scene(), (4, 4, 1))))
    assert "--pixel_scale=0.583" in capsys.readouterr().err


def write_results(stems, instances, categories=CATEGORIES):
    """As predict would for these images, if it found these instances of the first class."""
    label = from_maps((instances == 0).astype(int), instances, np.array([True, False]))
    objects = data.describe_objects(label, np.full(len(label.classes), 0.75), categories, 1)
    image = np.zeros((*instances.shape, 3), np.uint8)
    scenes = [data.Scene(stem, Path(f"{stem}.tif")) for stem in stems]
    entries = [data.save_objects(Path("out"), one, image, objects) for one in scenes]
    data.save_object_tables(Path("out"), categories, entries)


def read_table():
    with open("out/segments.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_the_table_agrees_with_scikit_image_and_ids_never_collide(capsys):
    _, discs = field(48, 72)
    write_results(["01", "1", "@1"], discs)

    assert [entry["id"] for entry in read_json(Path("out/panoptic.json"))["images"]] == ["01", "1", "@1"]
    assert "01.tif: 6 =cell" in capsys.readouterr().err
    instances = np.array(Image.open("out/instances/01.png"))
    assert instances.dtype == np.uint16 and np.array_equal(instances > 0, discs > 0)
    table = read_table()
    assert [(row["image"], row["class"]) for row in table[-2:]] == [("'@1.tif", "'=cell"), ("'@1.tif", "background")]
    for row, region in zip(table[:6], regionprops(instances), strict=True):
        top, left, bottom, right = region.bbox
        expected = [region.label, region.area, *region.centroid[::-1], left, top, right - left, bottom - top, 0.75]
        columns = ["instance", "area", "centre_x", "centre_y", "left", "top", "width", "height", "confidence"]
        assert [float(row[column]) for column in columns] == pytest.approx(expected, abs=0.006)


def test_more_objects_than_16_bits_hold_keep_their_numbers():
    instances = np.arange(1, 260 * 260 + 1).reshape(260, 260)
    label = from_maps(np.zeros_like(instances), instances, np.array([True, False]))
    objects = data.Objects(instances, [], label, None, 1)
    data.save_objects(Path("out"), data.Scene("a", 0), np.zeros((260, 260, 3), np.uint8), objects)
    assert np.array_equal(read_ids(Path("out/instances/a.png")), instances)


@pytest.mark.parametrize("name", ["a\r=2+2", "a\n@b", "\t=1", " +1", "a;=1", 'a",-1', "a\u2028=1"])
def test_no_name_starts_a_cell_with_a_formula_whatever_the_separator(name):
    write_results([name], np.array([[0, 1]]), [Category(1, name, 1), CATEGORIES[1]])
    text = Path("out/segments.csv").read_bytes().decode()
    assert len(text.splitlines()) == 3 and all(row["confidence"] == "0.75" for row in read_table())
    assert not any(cell.strip().startswith(tuple("=+-@")) for cell in re.split(r'[,;"\t\n]', text))


def test_later_images_join_the_tables_and_each_keeps_the_classes_of_its_own_weights():
    other = [Category(2, "balloon", 1), Category(1, "background", 0)]  # the same ids, for other things
    write_results(["a", "b"], np.array([[0, 1, 2]]))
    write_results(["b", "c"], np.array([[0, 1, 1]]), other)
    expected = [("a", "'=cell")] * 2 + [("a", "background")]
    expected += [(stem, name) for stem in "bc" for name in ("balloon", "background")]
    assert [(row["image"][0], row["class"]) for row in read_table()] == expected

    listed = read_json(Path("out/panoptic.json"))
    names = {category["id"]: category["name"] for category in listed["categories"]}
    assert names == {2: "balloon", 1: "background", 3: "=cell"}
    assert [image["id"] for image in listed["images"]] == ["a", "b", "c"]
    found = [(a["image_id"], names[s["category_id"]]) for a in listed["annotations"] for s in a["segments_info"]]
    assert found == [(stem, name.lstrip("'")) for stem, name in expected]


def test_a_failed_predict_loses_nothing_and_a_second_one_adds_its_rows(script):
    def contents():
        return {path: path.read_bytes() for path in Path("result").rglob("[!.]*.*")}

    script.predict(save("a.png", scene()))
    before = contents()
    Path("a.png").write_bytes(Path("a.png").read_bytes()[:200])
    refusal(script.predict, "a.png")
    assert contents() == before
    script.predict(save("b.png", scene(1)))
    assert Path("result/segments.csv").read_bytes().startswith(before[Path("result/segments.csv")])
    assert [image["id"] for image in read_json(Path("result/panoptic.json"))["images"]] == ["a", "b"]


def test_an_overlay_shows_nothing_of_what_was_erased(script):
    alpha = np.full((48, 48), 255, np.uint8)
    alpha[:, :24] = 0
    for seed in range(2):
        save(f"in/{seed}.png", np.dstack([np.where(alpha[..., None], scene(5), scene(seed)), alpha]))
    script.predict("in")
    assert Path("result/overlay/0.jpg").read_bytes() == Path("result/overlay/1.jpg").read_bytes()


def test_a_channel_is_read_in_training_in_eval_and_by_the_checkpoint_s_predict(script):
    for name in ("stains", "green"):
        shutil.copytree(script.data, name)
    for path in Path("green/images").iterdir():
        save(path, data.read_image(path)[..., 1])
    flags = ["--shots=2", "--max_steps=2", "--mirror=false"]
    scores = script.train(*flags, "--data=green", "--out_dir=plain")
    assert script.train(*flags, "--data=stains", "--channel=2", "--out_dir=picked") == scores
    again = call(panoptic, "--mode=eval", "--ckpt=plain/last.pt", "--data=stains", "--channel=2")
    assert again["val_loss"] == scores["val_loss"]
    assert panoptic.load("picked/last.pt")[1].channel == 2
    assert "for predict" in refusal(script.eval, "--void_mask=a.png")


def test_eval_writes_what_predict_does(script):
    script.eval("--output=scored")
    (entry,) = read_json(Path("scored/panoptic.json"))["images"]
    script.predict(script.data / "images" / entry["file_name"])
    for name in ("panoptic.json", "segments.csv"):
        assert Path("scored", name).read_text() == Path("result", name).read_text()


def test_predict_does_not_write_over_a_data_set_s_instances(script):
    shutil.copytree(script.data, "set")
    refusal(script.predict, "set/images", "--output=set")
    assert Path("set/instances/0.png").read_bytes() == (script.data / "instances/0.png").read_bytes()


# The shipped weights


def pq_of_discs(instances, discs):
    guess, truth = (from_maps((x == 0).astype(int), x, np.array([True, False])) for x in (instances, discs))
    return data.panoptic_quality([data.count_matches(guess, truth)], CATEGORIES)["per_class"]["=cell"]


def test_three_lines_of_python_give_what_predict_writes():
    image, discs = field(96, 120)
    model, cfg = panoptic.load()
    objects = panoptic.find_objects(model, cfg, image)
    assert objects.instances.max() == 20
    assert pq_of_discs(objects.instances, discs)["pq"] == pytest.approx(94.63, abs=0.3)  # the stored result
    with pytest.raises(panoptic.UserError, match="uint8"):
        panoptic.find_objects(model, cfg, image / 255)

    flags = [f"--ckpt={ROOT / 'weights/panoptic.pt'}", f"--input={save('a.png', image)}", "--output=out"]
    call(panoptic, "--mode=predict", *flags)
    assert np.array_equal(read_ids(Path("out/instances/a.png")), objects.instances)
    assert read_json(Path("out/panoptic.json"))["annotations"][0]["segments_info"] == objects.segments


@pytest.mark.parametrize(("radius", "brightness", "scale"), [(6, 30, 0), (6, 240, 0), (18, 120, 0.33), (3, 120, 2)])
def test_no_object_is_cut_doubled_or_too_small_in_a_field_of_many_tiles(monkeypatch, radius, brightness, scale):
    monkeypatch.setattr(models.UNetStudent, "tile_side", 96)
    image, discs = field(28 * radius, 36 * radius, radius, brightness)
    model, cfg = panoptic.load()
    objects = panoptic.find_objects(model, dataclasses.replace(cfg, pixel_scale=scale), image)
    assert pq_of_discs(objects.instances, discs)["rq"] == 100


def test_the_shipped_weights_start_a_run_on_masks_of_another_class():
    image, discs = field(144, 144, radius=8)
    for i in range(2):
        save(f"set/{i}.png", image)
        save(f"set/{i}_masks.png", discs.astype(np.uint8))
    call(panoptic, "--init_from=pretrained", "--data=set", "--max_steps=1", "--batch_size=1", "--lr=0", "--out_dir=run")
    model, _ = panoptic.load("run/last.pt")
    shipped, _ = panoptic.load()
    assert [category.name for category in model.categories] == ["object", "background"] and model.facts["tiled"]
    assert torch.equal(model.offset.weight, shipped.offset.weight)
    assert torch.equal(model.semantic.weight[1], shipped.semantic.weight[1])


def counts(*flags):
    """Of the shipped weights' objects, in each picture of the folder `in`."""
    call(panoptic, "--mode=predict", "--ckpt=pretrained", "--input=in", "--output=out", *flags)
    entries = read_json(Path("out/panoptic.json"))["annotations"]
    return {entry["image_id"]: sum(s["instance"] > 0 for s in entry["segments_info"]) for entry in entries}


def deep(name, pixels, **options):
    Path("in").mkdir(exist_ok=True)
    tifffile.imwrite(f"in/{name}.tif", pixels.astype(np.uint16), **options)


def test_any_one_colour_is_read_and_a_flag_picks_a_channel():
    image, _ = field(48, 72)
    save("in/blue.png", image * np.uint8([0, 0, 1]))
    assert counts() == {"blue": 6}

    other = field(48, 72, radius=4)[0][..., 0]
    deep("stains", 10.0 * np.stack([other, other, image[..., 0], other]), imagej=True, metadata={"axes": "CYX"})
    assert counts("--channel=3") == {"blue": 6, "stains": 6}
    assert "blue.png: has 3 channels" in refusal(counts, "--channel=4")


def test_an_empty_well_has_no_nuclei_and_debris_hides_none():
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(128, 128)), 2)
    deep("empty", 110 + 40 * noise)
    well = 100.0 + field(96, 120)[0][..., 0]
    well[:2, :6] = 15_000
    deep("dusty", well)
    found = counts()
    assert found["empty"] == 0 and found["dusty"] in (20, 21)


def test_the_scale_is_found_for_each_picture_and_stands_in_the_table():
    for radius in (4, 7, 28, 56):
        save(f"in/{radius}.png", field(12 * radius, 16 * radius, radius)[0])
    assert counts() == {4: 12, 7: 12, 28: 12, 56: 12}
    scales = {
        row["image"]: float(row["scale"]) for row in csv.DictReader(Path("out/segments.csv").read_text().splitlines())
    }
    assert (scales["7.png"], scales["28.png"], scales["56.png"]) == (1, 1 / 4, 1 / 8)
    counts("--pixel_scale=0.3")
    assert {row["scale"] for row in csv.DictReader(Path("out/segments.csv").read_text().splitlines())} == {"0.3"}


def test_stains_margins_and_lettering_change_no_count():
    image, _ = field(96, 144)
    save("in/stained.png", np.uint8(240 * np.exp(image / np.array([-110, -90, -230]))))
    for level in (0, 255):
        save(f"in/margin_{level}.png", np.pad(image + 40, ((20, 30), (25, 0), (0, 0)), constant_values=level))
    lettered = Image.fromarray(np.pad(image, ((0, 40), (0, 0), (0, 0)), constant_values=6))
    ImageDraw.Draw(lettered).text((60, 100), "20 um", "white", font_size=16)
    ImageDraw.Draw(lettered).line((50, 125, 120, 125), "white", 4)
    save("in/lettered.png", np.array(lettered))
    assert set(counts().values()) == {24}


def test_a_photo_has_no_nuclei_and_is_said_to_be_one(capsys):
    forget_notices()
    save("in/motorcycle.png", skimage.data.stereo_motorcycle()[0])  # not among the photos of training
    assert counts() == {"motorcycle": 0} and "everyday photos" in capsys.readouterr().err


def test_a_released_grey_model_keeps_its_rules_for_colour_and_for_noise():
    state = torch.load(ROOT / "tests/checkpoints/0.3/panoptic_unet.pt")
    state["facts"] |= {"grey": True, "skips_blank": True}
    torch.save(state, "old.pt")
    model, cfg = panoptic.load("old.pt")
    image, _ = field(48, 72)
    noise = np.random.default_rng(0).normal(128, 20, (128, 128, 1)).astype(np.uint8).repeat(3, 2)
    assert np.array_equal(model.prepare(image * np.uint8([0, 0, 1]), cfg)[0], image)
    assert not model.prepare(noise, cfg)[0].any()


def test_thin_pictures_are_segmented_and_cellpose_s_files_are_not():
    image, _ = field(48, 48)
    for name in ("a", "a_cp_output", "a_cellprob", "a_flows", "river_flows"):
        save(f"in/{name}.png", image)
    save("in/column.png", image[:, :1])
    save("in/row.png", image[:1])
    assert counts().keys() == {"a", "river_flows", "column", "row"}


def test_predict_says_what_a_threshold_removed_and_a_mask_voids_its_part(capsys):
    save("in/a.png", field(48, 72)[0])
    assert counts("--min_area=0.1") == {"a": 0}
    assert "6 objects under --min_confidence=0.57 or --min_area=0.1" in capsys.readouterr().err
    assert counts("--min_confidence=1") == {"a": 0}
    assert "6 objects under --min_confidence=1" in capsys.readouterr().err

    save("bonnet.png", np.uint8([[0, 0], [255, 255]]))
    assert counts("--void_mask=bonnet.png") == {"a": 3} and "not counted" not in capsys.readouterr().err
    ids = read_ids(Path("out/panoptic/a.png"))
    assert ids[:24].all() and not ids[24:].any()
