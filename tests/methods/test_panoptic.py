import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CPU, ROOT, assert_same_run, call, needs_dinov2, refusal, rows, shared
from scipy import ndimage
from tiny_data import save, scene

import configurator
import data
import models
import train_panoptic as panoptic
from configurator import UserError
from toolbox.backbones.pretrained import Dino
from toolbox.formats.files import read_json
from toolbox.formats.images import read_ids
from toolbox.formats.labels import Category, from_maps
from toolbox.synthetic import microscopy

CATEGORIES = [Category(1, "backdrop", 0), Category(7, "object", 1)]
IS_THING = np.array([False, True])
FACTS = {"categories": CATEGORIES, "pixel_scale": 1.0, "tiled": False, "grey": False}
STUDENT = ["--stage=2", "--backbone=none", "--width=2"]


@pytest.fixture
def script(tiny):
    return tiny("train_panoptic")


def same_partition(a, b):
    return len(np.unique(a)) == len(np.unique(b)) == len(np.unique(a.astype(np.int64) << 32 | b))


def untrained(**settings):
    cfg = panoptic.Config(**{"backbone": "none" if settings.get("stage") == 2 else "tiny"} | settings)
    return panoptic.build_model(cfg, FACTS | {"thresholds": {}}, False).eval(), cfg


def test_dinov2_matches_its_reference_values():
    needs_dinov2()
    dino = Dino("small", "facebook/dinov2-small")
    tokens = dino.tokens((0.01 * torch.arange(3 * 56 * 84.0)).sin().view(1, 3, 56, 84))[0, [0, -1], :3]
    assert tokens.flatten().tolist() == pytest.approx([0.8485, 1.2109, 1.1987, -1.1930, 1.2684, 1.9537], abs=2e-3)


def test_weights_load_from_a_file_and_a_missing_one_says_what_to_do(script):
    from safetensors.torch import save_file

    save_file((first := Dino("tiny")).state_dict(), "w.safetensors")
    torch.testing.assert_close(Dino("tiny", "w.safetensors").state_dict(), first.state_dict())
    assert "give its path as --weights" in refusal(script.train, "--weights=none.safetensors")
    assert "do not fit" in refusal(script.train, "--weights=w.safetensors", "--backbone=small")


@pytest.mark.parametrize("name", ["pred_same", "pred_shifted", "pred_mixed"])
def test_quality_equals_the_official_evaluator(name):
    root = shared("data/panopticapi_sample")
    categories = [Category(c["id"], c["name"], c["isthing"]) for c in read_json(root / "panoptic_coco_categories.json")]

    def labels(name):
        listed, _ = data.coco_labels(root / f"{name}.json")
        return [data.read_coco_label(data.Scene(s, 0, **listed[s]), categories, None) for s in sorted(listed)]

    ours = data.panoptic_quality(list(map(data.count_matches, labels(name), labels("gt"))), categories)
    expected = read_json(root / "expected.json")[name]
    wanted = [*(expected["All"][key] for key in ("pq", "sq", "rq")), expected["Things"]["pq"], expected["Stuff"]["pq"]]
    assert [ours[key] / 100 for key in ("pq", "sq", "rq", "pq_things", "pq_stuff")] == pytest.approx(wanted, abs=1e-6)


def test_quality_in_closed_form_and_with_nothing_to_count():
    def scores(guess, truth):
        labels = (from_maps(np.sign(np.array([ids])), np.array([ids]).clip(min=0), IS_THING) for ids in (guess, truth))
        return data.panoptic_quality([data.count_matches(*labels)], CATEGORIES)

    result = scores([1, 1, 1, 0, 0, 0, 0, 0, 3, 3], [1, 1, 1, 1, 2, 0, 0, 0, -1, -1])  # a match, a miss, one on void
    assert (result["pq_things"], result["pq_stuff"], result["miou"]) == pytest.approx((50, 60, 60))
    assert [scores(ids, ids)[key] for ids in ([0, 0], [1, 2]) for key in ("pq_things", "pq_stuff")] == [0, 100, 100, 0]
    assert scores([0, 1], [-1, -1])["pq"] == scores([0, 1], [-1, -1])["miou"] == 0


def test_fusion_gives_each_pixel_the_nearest_core():
    classes, interior = np.zeros((30, 60), int), np.zeros((30, 60), bool)
    classes[2:28, 2:40] = classes[5:9, 50:55] = 1
    interior[5:12, 5:10] = interior[15:25, 25:36] = interior[20, 5] = True
    instances = models.fuse_cores(ndimage.label(classes)[0], interior, 4)
    first = ndimage.distance_transform_edt(~np.pad(np.ones((7, 5), bool), ((5, 18), (5, 50))))
    second = ndimage.distance_transform_edt(~np.pad(np.ones((10, 11), bool), ((15, 5), (25, 24))))
    expected = np.where(np.arange(60) > 45, 3, 1 + (second < first)) * classes
    assert same_partition(instances[first != second], expected[first != second])


def test_more_than_255_instances_survive_targets_grouping_and_files():
    instances = np.pad(np.arange(1, 301).reshape(15, 20).repeat(8, 0).repeat(8, 1), 3)
    classes = np.sign(instances)
    targets = data.student_targets(classes, instances, np.s_[:, :], 2)
    maps = np.concatenate([[1 - classes, classes, targets["centre"]], targets["offset"]])
    model, cfg = untrained(stage=2, width=1, sigma=2)
    label, confidences = models.to_segments(model, [torch.tensor(maps).float()], classes.shape, cfg)
    objects = data.describe_objects(label, confidences, CATEGORIES, 1)
    data.save_objects(Path("out"), data.Scene("a", 0), np.zeros((*classes.shape, 3), np.uint8), objects)
    assert same_partition(read_ids(Path("out/panoptic/a.png")), instances)
    assert [segment["category_id"] for segment in objects.segments] == [1] + [7] * 300
    assert objects.segments[1]["bbox"][2:] == [8, 8]


def test_the_hardest_pixel_loss_is_per_image_and_safe_on_void():
    logits, classes = torch.randn(2, 3, 10) * torch.tensor([1, 9])[:, None, None], torch.randint(3, (2, 10))
    each = [
        torch.nn.functional.cross_entropy(x.T, y, reduction="none").sort().values[-2:].mean()
        for x, y in zip(logits, classes)
    ]
    assert panoptic.hardest_pixel_loss(logits, classes, 0.2) == pytest.approx(sum(each) / 2)
    assert panoptic.hardest_pixel_loss(logits, torch.full((2, 10), -1), 0.2) == 0


def test_the_chain_never_reads_labels_outside_the_shots(script, monkeypatch, capsys):
    Path("shots.txt").write_text("0.png\n3\n")
    validation = {
        scene.name for scene in panoptic.load_data(panoptic.Config(data=str(script.data), shots="shots.txt"), {})[1]
    }
    shutil.copytree(script.data, "set")
    for path in [*Path("set").glob("classes/*"), *Path("set").glob("instances/*")]:
        if path.stem not in {"0", "3"} | validation:
            path.write_text("must not be read")
    flags = [f"--data={Path('set').resolve()}", "--shots=shots.txt"]
    script.train(*flags, "--out_dir=teacher")
    script.predict("set", "--ckpt=teacher/last.pt", "--output=pseudo")
    assert len(json.loads(Path("pseudo/panoptic.json").read_text())["annotations"]) == 7

    drawn, draw = [], data.draw_view
    monkeypatch.setattr(data, "draw_view", lambda scene, *rest: drawn.append(scene.name in "03") or draw(scene, *rest))
    script.train(*flags, *STUDENT, "--pseudo_labels=pseudo")
    assert drawn == [True, True, False, False, False, False] * 4
    assert "left out" not in capsys.readouterr().err


def test_the_student_learns(script):
    script.train(*STUDENT, "--width=4", "--max_steps=30", "--log_every=10", "--out_dir=run")
    assert all(rows("run")[-1][term] < rows("run")[0][term] for term in ("semantic", "centre", "offset"))


def test_the_feature_cache_changes_nothing(script):
    script.train("--cache_gb=0", "--out_dir=run")
    assert_same_run("run", script.checkpoint.parent)


def test_the_nearest_site_is_exact_in_a_large_field():
    rng = np.random.default_rng(0)
    aims = rng.uniform(0, 4000, (2000, 2))
    sites = rng.integers(4000, size=(200, 2))
    owners = models.nearest_owners(np.zeros((4000, 4000), np.uint8), aims.astype(int), aims, sites, np.arange(200))
    assert np.array_equal(owners, np.linalg.norm(aims[:, None] - sites, axis=2).argmin(1))


def test_in_tiles_a_pixel_joins_no_peak_outside_its_blob():
    classes = np.zeros((10, 40), int)
    classes[2:8, 0:20] = classes[2:8, 22:26] = 1
    maps = torch.zeros(3, 10, 40)
    maps[0, 5, [4, 15]] = 1
    model, cfg = untrained(stage=2, width=1, pixel_scale=1)
    assert same_partition(model.instances(classes, maps, 0, cfg), np.digitize(np.arange(40), [0, 10, 21]) * classes)


def test_the_published_heads_have_the_published_sizes():
    given = configurator.parse(panoptic.Config, [str(ROOT / "config/panoptic_cityscapes.py")])
    with torch.device("meta"):
        model = panoptic.build_model(panoptic.Config(**given), {"categories": [[i, "", 0] for i in range(19)]}, False)
    sizes = [sum(p.numel() for p in head.parameters()) for head in (model.semantic, model.boundary)]
    assert sizes == [385_019, 1_062_801]


@torch.no_grad()
def test_the_boundary_head_has_its_own_scales():
    model, cfg = untrained(view=(28, 28), detail=0, scales=(1,), boundary_scales=(2,))
    maps = model.maps(scene(), [28, 28], [28, 28], cfg)
    coarse, fine = (model.probabilities(scene(), [28, 28], [28, 28], [n]) for n in (1, 2))
    assert torch.equal(maps, torch.cat([coarse[:2], fine[2:]])) and not torch.equal(coarse, fine)


@torch.no_grad()
def test_a_mirrored_student_answers_a_mirrored_scene_alike():
    model, cfg = untrained(stage=2, width=2, view=(48, 48))
    maps, mirrored = (models.scene_maps(model, image, cfg) for image in (scene(), scene()[:, ::-1]))
    torch.testing.assert_close(mirrored.flip(2), maps * torch.tensor([1, 1, 1, 1, -1])[:, None, None])


def test_rims_lie_on_both_sides_of_an_outline_and_only_instances_touch():
    points = np.stack([np.zeros(8, int), np.arange(8)], 1)
    interior, touching = data.boundary_targets(np.array([[0, 0, 0, 1, 1, 1, 2, -1]]), points, 1)
    assert interior.tolist() == [1, 1, 0, 0, 1, 0, 0, 0]
    assert touching.tolist() == [0, 0, 0, 0, 0, 1, 1, 0]


def test_small_instances_and_rare_classes_count_more(script, monkeypatch):
    def sample(**settings):
        cfg = panoptic.Config(stage=2, data=str(script.data), view=(48, 48), crop=0, max_samples=1, **settings)
        return panoptic.make_sample(panoptic.load_data(cfg, {})[0], cfg, 0, 0, np.random.default_rng(0))

    instances = sample()["instances"]
    numbers, areas = np.unique(instances[instances > 0], return_counts=True)
    monkeypatch.setattr(data, "SMALL_INSTANCE", (areas.min() + 0.5) / 48**2)
    weight = sample(student="decoders")["semantic_weight"]
    assert np.array_equal(weight, np.where(instances == numbers[areas.argmin()], 3, 1))
    balanced = sample(balance=1, min_zoom=1)
    assert balanced["semantic_weight"][balanced["classes"] == 1].sum() == pytest.approx(48**2 / 2, rel=0.02)


def test_other_classes_may_start_from_a_checkpoint_but_not_resume_it(script):
    shutil.copytree(script.data, "set")
    script.train("--data=set", "--out_dir=run")
    Path("set/classes.txt").write_text("2, object, thing\n3, dust, thing\n1, backdrop, stuff\n")
    assert "holds a run with other" in refusal(script.train, "--data=set", "--out_dir=run", "--max_steps=5")

    script.train("--data=set", "--init_from=run/last.pt", "--lr=0", "--max_steps=1", "--out_dir=next")
    old, new = (torch.load(f"{name}/last.pt")["model"] for name in ("run", "next"))
    assert torch.equal(new["semantic.rest.4.weight"][[2, 0]], old["semantic.rest.4.weight"])
    assert torch.equal(new["detail.last.weight"], old["detail.last.weight"])


def test_the_shipped_recipe_resumes_exactly(script):
    flags = [*STUDENT, "--pixel_scale=0.5", "--keep_every=2"]  # the images are then smaller than a window
    script.train(*flags, "--out_dir=whole")
    shutil.copytree("whole", "resumed")
    shutil.copy("whole/step_0000002.pt", "resumed/last.pt")
    script.train(*flags, "--out_dir=resumed")
    assert_same_run("whole", "resumed")


def test_snapping_moves_an_outline_onto_the_edge():
    columns = torch.arange(40.0).expand(1, 12, 40)
    image = (columns >= 20).float().expand(3, -1, -1)
    blurred = ((columns - 21.5) / 4).sigmoid()  # two pixels too far to the right
    assert torch.equal(models.snap_to_edges(blurred, image, 3) > 0.5, columns >= 20)


# Objects of any size

PRESET = ROOT / "config/panoptic_cpu.py"


def discs(*circles, size=(60, 100)):
    ys, xs = np.indices(size)
    numbers = np.zeros(size, np.int32)
    for number, (y, x, radius) in enumerate(circles, 1):
        numbers[np.hypot(ys - y, xs - x) < radius] = number
    return numbers


def test_depths_follow_the_distance_transform_whatever_an_object_s_size():
    instances = discs((30, 30, 25), (30, 60, 9), (0, 90, 8))  # two touch, and the edge cuts one
    depths = data.relative_depths(instances)
    assert not depths[instances == 0].any()
    for number in (1, 2, 3):
        exact = ndimage.distance_transform_edt(instances == number)[instances == number] - 0.5
        assert np.abs(depths[instances == number] - exact / exact.max()).mean() < 0.06


def test_flooding_parts_a_small_faint_object_from_a_large_one_in_their_valley():
    instances = discs((30, 30, 25), (30, 60, 9))
    depths = data.relative_depths(instances) * np.where(instances == 2, 0.7, 1)
    found = models.flood_cores(np.sign(instances), np.sign(instances), depths, 0.8, 4)
    assert len(np.unique(found)) == 3
    assert np.mean(found[instances == 1] == found[30, 30]) > 0.98
    assert np.mean(found[instances == 2] == found[30, 60]) > 0.9


def test_pasted_objects_touch_others_and_bring_their_labels():
    def view(instances, level):
        return (level * np.sign(instances)).astype(np.uint8)[..., None].repeat(3, 2), np.sign(instances), instances

    own, donor = discs((30, 50, 14)), discs((20, 20, 8), (0, 70, 20))  # the second is cut by the edge
    touching = 0
    for rng in map(np.random.default_rng, range(8)):
        image, classes, instances = data.paste_objects(view(own, 100), view(donor, 200), rng, 0.3)
        assert np.array_equal(image[..., 0], np.array([0, 100, 200])[instances.clip(max=2)])
        assert np.array_equal(classes, np.sign(instances))
        assert np.bincount(instances.ravel())[2:].max() <= (donor == 1).sum()
        touching += (instances[ndimage.binary_dilation(instances == 1)] > 1).any()
    assert touching >= 6 and own.max() == 1


@pytest.mark.parametrize(("tile_scale", "unit"), [(0, 60 * 100), (2, 4 * 168 * 168)])
def test_the_least_area_follows_from_the_labelled_objects_alone(monkeypatch, tile_scale, unit):
    truth = np.zeros((60, 100), int)
    truth[:10, :10], truth[20:40, 20:50] = 1, 2  # a tenth of the way from 100 to 600 pixels is 150
    monkeypatch.setattr(data, "read_scenes", lambda *_: [(None, from_maps(np.sign(truth), truth, IS_THING))])
    model, cfg = untrained()
    rule = data.ViewRule(tuple(CATEGORIES), cfg.view, 1, False, tile_scale)
    chosen = panoptic.calibrate(model, data.SceneSet([], [], rule, None), cfg, CPU)["thresholds"]
    assert chosen["min_area"] == pytest.approx(150 / unit)


def test_a_sample_s_octaves_give_the_size_of_its_objects():
    numbers = discs(*[(y, x, 14) for y in range(32, 512, 64) for x in range(32, 512, 64)], size=(512, 512))
    save("set/images/a.png", np.uint8(100 * (numbers > 0)))
    save("set/masks/a.png", numbers.astype(np.uint8))
    cfg = panoptic.Config(
        data="set", stage=2, backbone="none", student="any_scale", object_size=14, pasting=0, crop=160
    )
    train_set, _, _ = panoptic.load_data(cfg, {})
    samples = [panoptic.make_sample(train_set, cfg, 0, 0, np.random.default_rng(seed)) for seed in range(40)]
    for sample in samples:
        largest = np.bincount(ndimage.label(sample["size_weight"])[0].ravel())[1:].max()
        assert 2 * np.sqrt(largest / np.pi) == pytest.approx(14 * 2 ** sample["octaves"], rel=0.1, abs=1)
    assert np.ptp([sample["octaves"] for sample in samples]) > 3


def test_a_stain_is_darkest_on_the_objects_and_a_fluorescence_brightest():
    numbers = discs((30, 25, 12), (30, 70, 12))
    bright = np.float32(0.05 + 0.5 * (numbers > 0))[..., None].repeat(3, 2)
    steps = []
    for seed in range(30):
        source = bright if seed % 2 else 1 - bright
        picture = microscopy.restain(source, data.relative_depths(numbers), np.random.default_rng(seed))
        steps.append(picture[numbers > 0].mean() - picture[numbers == 0].mean())
    assert np.abs(steps).min() > 0.01 and 15 < sum(step < 0 for step in steps) < 30


def test_what_a_defect_hides_becomes_background():
    numbers = discs((15, 15, 10), (30, 50, 10), (45, 85, 10))
    view = np.uint8(200 * (numbers > 0))[..., None].repeat(3, 2), np.sign(numbers).astype(np.int16), numbers
    rule = data.ViewRule(tuple(CATEGORIES), numbers.shape, 1, False, 1)
    left = set()
    for seed in range(40):
        _, classes, instances = data.with_defects(view, 1, rule, np.random.default_rng(seed))
        assert np.array_equal(classes, np.sign(instances)) and (instances == numbers)[instances > 0].all()
        left.add(len(np.unique(instances)) - 1)
    assert {0, 1, 3} <= left


def test_the_preset_keeps_its_thresholds_resumes_exactly_and_reports_in_objects(script, capsys):
    flags = [PRESET, *script.flags, "--shots=2", "--crop=20", "--keep_every=2", "--interior=None", "--min_area=None"]
    call(panoptic, *flags, "--out_dir=whole")
    said = capsys.readouterr().err
    _, (scored,), _ = panoptic.load_data(panoptic.Config(data=str(script.data)), {})
    kinds = read_ids(scored.label)
    assert f"of the {len(np.unique(read_ids(scored.segments)[kinds == 2]))} labelled objects" in said

    model, cfg = panoptic.load("whole/last.pt", min_area=0.5)
    chosen = dict(model.facts["thresholds"])
    assert len(chosen) == 3 and chosen["min_area"] > 0
    assert model.thresholds(cfg) == chosen | {"min_area": 0.5}
    assert call(panoptic, "--mode=eval", "--ckpt=whole/last.pt", "--min_confidence=1")["miou"] == 0

    shutil.copytree("whole", "resumed")
    shutil.copy("whole/step_0000002.pt", "resumed/last.pt")
    call(panoptic, *flags, "--out_dir=resumed")
    assert_same_run("whole", "resumed")
    assert panoptic.load("resumed/last.pt")[0].facts["thresholds"] == chosen


def test_scoring_many_objects_takes_little_memory():
    instances = np.arange(1, 10_001).reshape(100, 100).repeat(2, 0).repeat(2, 1)
    label = from_maps(np.ones_like(instances), instances, IS_THING)
    tracemalloc.start()
    counts = data.count_matches(label, label)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert counts == {1: [10_000, 10_000, 0, 0, 40_000, 40_000]} and peak < 10e6


def test_a_backbone_of_one_s_own_stays_frozen_and_predicts(script, monkeypatch):
    def build_backbone(cfg, pretrained):
        layers = [torch.nn.Conv2d(3, 5, 4, stride=4), torch.nn.BatchNorm2d(5, affine=False), torch.nn.Dropout()]
        backbone = torch.nn.Sequential(*layers)
        backbone.width = 5
        return backbone

    monkeypatch.setattr(panoptic, "build_backbone", build_backbone)
    script.train("--out_dir=run", "--keep_every=1")
    first, last = (torch.load(f"run/step_000000{step}.pt")["model"] for step in (1, 4))
    assert all(torch.equal(first[key], last[key]) for key in first if key.startswith("backbone"))
    call(panoptic, "--mode=predict", "--ckpt=run/last.pt", *script.predict_flags(save("a.png", scene())))
    assert read_ids(Path("result/panoptic/a.png")).shape == (48, 48)


def test_a_model_of_timm_is_a_backbone_and_a_misfit_is_refused(script):
    import timm
    from safetensors.torch import save_file

    theirs = timm.create_model("test_resnet").eval()
    save_file(theirs.state_dict(), "w.safetensors")
    script.train("--backbone=test_resnet", "--weights=w.safetensors", "--max_steps=1", "--shots=1", "--out_dir=run")
    image = torch.rand(1, 3, 32, 32)
    expected = theirs.forward_intermediates(image, intermediates_only=True)[-2]
    torch.testing.assert_close(panoptic.load("run/last.pt")[0].backbone(image), expected)
    assert "nor a model of timm" in refusal(script.train, "--backbone=smal")
    assert "nor a model of timm" in refusal(script.train, "--backbone=test_resnet.no_such_tag")
    assert "--backbone=none" in refusal(script.train, "--stage=2")
    assert "do not fit" in refusal(script.train, "--backbone=test_byobnet", "--weights=w.safetensors")
    save_file(timm.create_model("test_vit").state_dict(), "vit.safetensors")
    assert "only one size" in refusal(script.train, "--backbone=test_vit", "--weights=vit.safetensors")


# The paper


def settings(*presets, **changes):
    paths = [str(ROOT / f"config/panoptic_{name}.py") for name in presets]
    return panoptic.Config(**configurator.parse(panoptic.Config, paths) | changes)


@pytest.mark.parametrize(
    "presets", ["cityscapes", "kitti360", "cityscapes spino_student", "paper_cpu", "paper_cpu paper_student_cpu"]
)
def test_each_published_preset_takes_a_step_at_its_real_width(presets):
    cfg = settings(*presets.split(), backbone="tiny", view=(56, 70), points=64, shots="1")
    train_set, _, facts = panoptic.load_data(cfg, {})
    model = panoptic.build_model(cfg, facts, False)
    samples = [panoptic.make_sample(train_set, cfg, 0, i, np.random.default_rng(i)) for i in range(cfg.stage)]
    before = model.get_submodule(model.class_layer).weight.clone()
    panoptic.Objective(model, cfg)(torch.utils.data.default_collate(samples))["loss"].backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
    panoptic.build_optimizer(model, cfg).step()
    assert not torch.equal(before, model.get_submodule(model.class_layer).weight)


def test_the_authors_two_heads_predict_once_they_are_joined():
    heads = []
    for widths in ((64, 300, 300, 200, 19), (64, 600, 600, 400, 1)):
        layers = {str(2 * i): torch.nn.Conv2d(*widths[i : i + 2], 1) for i in range(4)}
        heads.append({"state_dict": torch.nn.ModuleDict(layers).state_dict(prefix="head.")})
    heads[0]["state_dict"]["head.6.bias"][10] = 50  # the sky
    torch.save(heads[0], "semantic.ckpt")
    torch.save({"heads": heads}, "both.pt")
    with pytest.raises(UserError, match="two heads"):
        panoptic.load("semantic.ckpt")
    model, cfg = panoptic.load("both.pt", view=(28, 28), scales=(1,), boundary_scales=(1,))
    assert [segment["category_id"] for segment in panoptic.find_objects(model, cfg, scene()).segments] == [23]


def test_an_authors_student_predicts():
    theirs = models.PublishedStudent({"categories": [[0, "", 0]] * 14}, Dino("tiny"), False, 16, 8)
    theirs.semantic_head.semconv_guda.bias.data[8] = 50  # the sky of KITTI-360
    torch.save({"state_dict": {name: part.state_dict() for name, part in theirs.named_children()}}, "student.pth")
    model, cfg = panoptic.load("student.pth", view=(28, 28))
    assert [segment["category_id"] for segment in panoptic.find_objects(model, cfg, scene()).segments] == [23]
