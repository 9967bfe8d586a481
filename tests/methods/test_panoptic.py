import json
import shutil
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CPU, ROOT, assert_same_run, call, finish, last_json, refusal, rows, shared, start
from huggingface_hub.errors import LocalEntryNotFoundError
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.measure import label as peer_components
from tiny_data import save, scene
from toolbox.augment import paste_objects
from toolbox.targets import relative_depths

import configurator
import data
import models
import train_panoptic as panoptic
from configurator import UserError
from toolbox.backbones.dino import Dino
from toolbox.backbones.spino import SpinoNet
from toolbox.formats.coco import write_panoptic
from toolbox.formats.files import read_json
from toolbox.formats.images import read_ids
from toolbox.formats.labels import (
    Category,
    components,
    flood,
    from_maps,
    fuse,
    group,
    group_in_blobs,
    nearest,
    snap_to_edges,
)

CATEGORIES = [Category(1, "backdrop", 0), Category(7, "object", 1)]
IS_THING = np.array([False, True])


@pytest.fixture
def script(tiny):
    return tiny("train_panoptic")


def same_partition(a, b):
    return len(np.unique(a)) == len(np.unique(b)) == len(np.unique(a.astype(np.int64) << 32 | b))


def test_dinov2_matches_its_reference_values():
    try:
        dino = Dino("small", "facebook/dinov2-small")
    except UserError as error:
        if not isinstance(error.__cause__, LocalEntryNotFoundError):  # the hub's word for: not cached, and no network
            raise
        pytest.skip("DINOv2's weights cannot be downloaded")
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
    guesses, truths = (
        [
            data.read_coco_label(data.Scene(s, s, 0, **fields), categories, ())
            for s, fields in sorted(data.coco_labels(root / f"{n}.json")[0].items())
        ]
        for n in (name, "gt")
    )
    ours, expected = (
        data.panoptic_quality(list(map(data.count_matches, guesses, truths)), categories),
        read_json(root / "expected.json")[name],
    )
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


@pytest.mark.parametrize("seed", range(5))
def test_components_agree_with_scikit_image(seed):
    values = np.random.default_rng(seed).integers(3, size=(40, 50))
    assert same_partition(components(values), peer_components(values + 1, connectivity=1))


def test_fusion_gives_each_pixel_the_nearest_core():
    classes, interior = np.zeros((30, 60), int), np.zeros((30, 60), bool)
    classes[2:28, 2:40] = classes[5:9, 50:55] = 1
    interior[5:12, 5:10] = interior[15:25, 25:36] = interior[20, 5] = True
    instances = fuse(classes, interior, IS_THING, 4)
    first = ndimage.distance_transform_edt(~np.pad(np.ones((7, 5), bool), ((5, 18), (5, 50))))
    second = ndimage.distance_transform_edt(~np.pad(np.ones((10, 11), bool), ((15, 5), (25, 24))))
    expected = np.where(np.arange(60) > 45, 3, 1 + (second < first)) * classes
    assert same_partition(instances[first != second], expected[first != second])


def test_more_than_255_instances_survive_targets_grouping_and_files():
    instances = np.pad(np.arange(1, 301).reshape(15, 20).repeat(8, 0).repeat(8, 1), 3)
    classes = np.sign(instances)
    targets = data.student_targets(classes, instances, np.s_[:, :], 2)
    found = group(classes, torch.tensor(targets["centre"])[None], 2 * torch.tensor(targets["offset"]), IS_THING, 2000)
    entry = write_panoptic(
        Path("out"), "a", np.zeros((*classes.shape, 3), np.uint8), from_maps(classes, found, IS_THING), CATEGORIES
    )
    assert same_partition(read_ids(Path("out/panoptic/a.png")), instances)
    assert [s["category_id"] for s in entry["segments_info"]] == [1] + [7] * 300 and entry["segments_info"][1]["bbox"][
        2:
    ] == [8, 8]


def test_the_hardest_pixel_loss_is_per_image_and_safe_on_void():
    logits, classes = torch.randn(2, 3, 10) * torch.tensor([1, 9])[:, None, None], torch.randint(3, (2, 10))
    each = [
        torch.nn.functional.cross_entropy(x.T, y, reduction="none").sort().values[-2:].mean()
        for x, y in zip(logits, classes)
    ]
    assert panoptic.hardest_pixel_loss(logits, classes, 0.2) == pytest.approx(sum(each) / 2)
    assert panoptic.hardest_pixel_loss(logits, torch.full((2, 10), -1), 0.2) == 0


def test_the_chain_never_reads_labels_outside_the_shots(script, monkeypatch):
    Path("shots.txt").write_text("0.png\n3\n")
    validation = {
        scene.name for scene in panoptic.load_data(panoptic.Config(data=str(script.data), shots="shots.txt"), {})[1]
    }
    shutil.copytree(script.data, "set")
    for path in [*Path("set").glob("classes/*"), *Path("set").glob("instances/*")]:
        if path.stem not in {"0", "3"} | validation:
            path.write_text("must not be read")
    monkeypatch.setattr(data, "warn_once", lambda text: ": found " in text or pytest.fail(text))
    flags = [f"--data={Path('set').resolve()}", "--shots=shots.txt"]
    script.train(*flags, "--out_dir=teacher")
    script.predict("set", "--ckpt=teacher/last.pt", "--output=pseudo")
    assert len(json.loads(Path("pseudo/panoptic.json").read_text())["annotations"]) == 7

    drawn, draw = [], data.draw_view
    monkeypatch.setattr(data, "draw_view", lambda scene, *rest: drawn.append(scene.name in "03") or draw(scene, *rest))
    script.train(*flags, "--stage=2", "--pseudo_labels=pseudo", "--width=2", "--labelled_share=0.33")
    assert drawn == [True, True, False, False, False, False] * 4


@pytest.mark.parametrize("backbone", ["none", "tiny"])
def test_the_student_learns(script, backbone):
    script.train(
        "--stage=2",
        f"--backbone={backbone}",
        "--width=4",
        "--depth=2",
        "--max_steps=60",
        "--log_every=20",
        "--out_dir=run",
    )
    assert all(rows("run")[-1][term] < rows("run")[0][term] for term in ("semantic", "centre", "offset"))


def test_the_feature_cache_changes_nothing(script):
    script.train("--cache_gb=0", "--out_dir=run")
    assert_same_run("run", script.checkpoint.parent)


def test_freezing_holds_weights_and_statistics(script):
    script.train("--stage=2", "--width=2", "--freeze=unet.down", "--out_dir=run", "--keep_every=1")
    first, last = (torch.load(f"run/step_000000{step}.pt")["model"] for step in (1, 4))
    assert all(
        torch.equal(first[key], last[key]) == key.startswith(("unet.down", "backbone"))
        for key in first
        if key.endswith(("weight", "mean"))
    )
    assert "'unit'" in refusal(script.train, "--freeze=unit")


def test_the_nearest_site_is_exact_in_a_large_field():
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 20_000, (20_000, 2))
    sites = rng.uniform(0, 20_000, (2000, 2))
    distances = np.linalg.norm(points - sites[nearest(points, sites)], axis=1)
    assert distances == pytest.approx(KDTree(sites).query(points)[0], abs=0.05)


def test_a_pixel_joins_no_peak_outside_its_blob():
    on_thing = np.zeros((10, 40), bool)
    on_thing[2:8, 0:20] = on_thing[2:8, 22:26] = True
    centre = torch.zeros(1, 10, 40)
    centre[0, 5, [4, 15]] = 1
    expected = np.digitize(np.arange(40), [0, 10, 21]) * on_thing
    assert same_partition(group_in_blobs(on_thing, centre, torch.zeros(2, 10, 40), 7), expected)


def test_the_published_heads_have_the_published_sizes():
    given = configurator.parse(panoptic.Config, [str(ROOT / "config/panoptic_cityscapes.py")])
    with torch.device("meta"):
        model = panoptic.build_model(panoptic.Config(**given), {"categories": [[i, "", 0] for i in range(19)]}, False)
    sizes = [sum(p.numel() for p in head.parameters()) for head in (model.semantic, model.boundary)]
    assert sizes == [385_019, 1_062_801]


def test_the_boundary_head_has_its_own_scales():
    cfg = panoptic.Config(backbone="tiny", view=(28, 28), detail=0, scales=(1,), boundary_scales=(2,))
    model = panoptic.build_model(cfg, {"categories": CATEGORIES}, False)
    maps = models.network_maps(model, scene(), [28, 28], [28, 28], cfg, CPU)
    coarse, fine = (model.probabilities(scene(), [28, 28], [28, 28], [n], CPU) for n in (1, 2))
    assert torch.equal(maps, torch.cat([coarse[:2], fine[2:]])) and not torch.equal(coarse, fine)


def test_the_plain_boundary_loss_counts_all_but_void():
    instances = np.array([[0, 0, 0, 1, 1, 1, 2, -1]])
    points = np.stack([np.zeros(8, int), np.arange(8)], 1)
    plain, touching = (data.teacher_targets(instances, instances, points, 1, flag) for flag in (True, False))
    assert plain["interior"].tolist() == [1, 1, 0, 0, 1, 0, 0, 0]
    assert plain["weight"].tolist() == [1, 1, 1, 1, 1, 1, 1, 0]
    assert touching["weight"].tolist() == [0, 0, 1, 1, 1, 5, 5, 0]


def test_small_instances_and_rare_classes_count_more(script):
    def sample(**settings):
        cfg = panoptic.Config(stage=2, data=str(script.data), view=(48, 48), crop=0, max_samples=1, **settings)
        return panoptic.make_sample(panoptic.load_data(cfg, {})[0], cfg, 0, 0, np.random.default_rng(0))

    instances = sample()["instances"]
    numbers, areas = np.unique(instances[instances > 0], return_counts=True)
    weight = sample(small_area=(areas.min() + 0.5) / 48**2)["semantic_weight"]
    assert np.array_equal(weight, np.where(instances == numbers[areas.argmin()], 3, 1))
    weight = sample(balance=1, min_zoom=1)
    assert weight["semantic_weight"][weight["classes"] == 1].sum() == pytest.approx(48**2 / 2, rel=0.02)


def test_other_classes_may_start_from_a_checkpoint_but_not_resume_it(script):
    shutil.copytree(script.data, "set")
    script.train("--data=set", "--out_dir=run")
    Path("set/classes.txt").write_text("2, object, thing\n3, dust, thing\n1, backdrop, stuff\n")
    assert "categories" in refusal(script.train, "--data=set", "--out_dir=run", "--max_steps=5")

    script.train("--data=set", "--init_from=run/last.pt", "--lr=0", "--max_steps=1", "--out_dir=next")
    old, new = (torch.load(f"{name}/last.pt")["model"] for name in ("run", "next"))
    assert torch.equal(new["semantic.rest.4.weight"][[2, 0]], old["semantic.rest.4.weight"])
    assert torch.equal(new["detail.last.weight"], old["detail.last.weight"])


def test_the_shipped_recipe_resumes_exactly(script):
    flags = ["--stage=2", "--backbone=none", "--width=2", "--muon=3", "--exposure=1", "--contrast_window=16"]
    flags += ["--pixel_scale=0.5", "--keep_every=2"]  # the images are then smaller than a window
    script.train(*flags, "--out_dir=whole")
    shutil.copytree("whole", "resumed")
    shutil.copy("whole/step_0000002.pt", "resumed/last.pt")
    script.train(*flags, "--out_dir=resumed")
    assert_same_run("whole", "resumed")


def test_snapping_moves_an_outline_onto_the_edge():
    columns = torch.arange(40.0).expand(1, 12, 40)
    image = (columns >= 20).float().expand(3, -1, -1)
    blurred = ((columns - 21.5) / 4).sigmoid()  # two pixels too far to the right
    assert torch.equal(snap_to_edges(blurred, image, 3) > 0.5, columns >= 20)


def test_tiles_and_the_presets_options_keep_cudas_rules_and_a_step_never_waits(script):
    options = "--pixel_scale=0.7 --contrast_window=16 --exposure=1 --muon=3 --mirror=true --snap=1 --max_steps=2"
    stages = [
        "--view_jitter=0.2 --balance=0.4 --boundary_scales=2 --boundary_loss=depth --interior=None --shots=1",
        "--stage=2 --backbone=none --width=2",
    ]
    flags = [[*script.flags, *options.split(), *stage.split()] for stage in stages]
    save("in/a.png", scene())
    arguments = [script.path.stem, json.dumps(flags), json.dumps(script.predict_flags("in"))]
    out, _ = finish(start([sys.executable, ROOT / "tests/pretend_cuda.py", *arguments]))
    assert last_json(out) == [0, 0]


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
    depths = relative_depths(instances)
    assert not depths[instances == 0].any()
    for number in (1, 2, 3):
        exact = ndimage.distance_transform_edt(instances == number)[instances == number] - 0.5
        assert np.abs(depths[instances == number] - exact / exact.max()).mean() < 0.06


def test_flooding_parts_a_small_faint_object_from_a_large_one_in_their_valley():
    instances = discs((30, 30, 25), (30, 60, 9))
    depths = relative_depths(instances) * np.where(instances == 2, 0.7, 1)
    found = flood(np.sign(instances), depths, IS_THING, 0.8, 4)
    assert len(np.unique(found)) == 3
    assert np.mean(found[instances == 1] == found[30, 30]) > 0.98
    assert np.mean(found[instances == 2] == found[30, 60]) > 0.9


def test_pasted_objects_touch_others_and_bring_their_labels():
    def view(instances, level):
        return (level * np.sign(instances)).astype(np.uint8)[..., None].repeat(3, 2), np.sign(instances), instances

    own, donor = discs((30, 50, 14)), discs((20, 20, 8), (0, 70, 20))  # the second is cut by the edge
    touching = 0
    for seed in range(8):
        image, classes, instances = paste_objects(view(own, 100), view(donor, 200), np.random.default_rng(seed), 0.3)
        assert np.array_equal(image[..., 0], np.array([0, 100, 200])[instances.clip(max=2)])
        assert np.array_equal(classes, np.sign(instances))
        assert np.bincount(instances.ravel())[2:].max() <= (donor == 1).sum()
        touching += (instances[ndimage.binary_dilation(instances == 1)] > 1).any()
    assert touching >= 6 and own.max() == 1


def test_the_strictest_thresholds_that_cost_the_shots_nothing_are_chosen(monkeypatch):
    truth = discs((15, 15, 10), (40, 30, 10))
    probability = np.where(truth > 0, 0.87, 0.01)
    probability[5:25, 70:90] = 0.72  # false, large and unsure
    probability[50:53, 80:83] = 0.99  # false, small and sure
    maps = torch.tensor(np.stack([1 - probability, probability, probability > 0.5]), dtype=torch.float32)
    monkeypatch.setattr(models, "image_maps", lambda *_: [maps])
    cfg = panoptic.Config(backbone="tiny", min_confidence=None, min_area=None)
    model = panoptic.build_model(cfg, {"categories": CATEGORIES}, False)
    models.fit_thresholds(model, [(None, from_maps(np.sign(truth), truth, IS_THING))], cfg, CPU)
    assert model.thresholds == {"min_confidence": 0.85, "min_area": 1 / 256}  # an eighth of a disc is 1 / 157
    found, _ = models.to_segments(model, [maps], truth.shape, cfg)
    assert same_partition(found.ids, np.where((probability > 0.5) & (truth == 0), 9, truth))  # the false are void


def test_the_preset_keeps_its_thresholds_resumes_exactly_and_reports_in_objects(script, capsys):
    flags = [PRESET, *script.flags, "--shots=2", "--crop=20", "--keep_every=2", "--mirror=false"]
    call(panoptic, *flags, "--out_dir=whole")
    said = capsys.readouterr().err
    _, (scored,), _ = panoptic.load_data(panoptic.Config(data=str(script.data)), {})
    kinds = read_ids(scored.label)
    assert f"of the {len(np.unique(read_ids(scored.segments)[kinds == 2]))} labelled objects" in said

    model, cfg = panoptic.load("whole/last.pt", min_area=0.5)
    assert len(model.thresholds) == 3 and f"--interior={model.thresholds['interior']}" in said
    assert models.thresholds_of(model, cfg) == model.thresholds | {"min_area": 0.5}
    call(panoptic, "--mode=eval", "--ckpt=whole/last.pt", "--min_confidence=1")
    assert "100% of the pixels came out void" in capsys.readouterr().err

    shutil.copytree("whole", "resumed")
    shutil.copy("whole/step_0000002.pt", "resumed/last.pt")
    call(panoptic, *flags, "--out_dir=resumed")
    assert_same_run("whole", "resumed")
    assert panoptic.load("resumed/last.pt")[0].thresholds == model.thresholds


def test_scoring_many_objects_takes_little_memory():
    instances = np.arange(1, 10_001).reshape(100, 100).repeat(2, 0).repeat(2, 1)
    label = from_maps(np.ones_like(instances), instances, IS_THING)
    tracemalloc.start()
    counts = data.count_matches(label, label)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert counts == {1: [10_000, 10_000, 0, 0, 40_000, 40_000]} and peak < 10e6


@pytest.mark.parametrize("stage", [1, 2])
def test_a_backbone_of_one_s_own_trains_and_predicts(script, monkeypatch, stage):
    def build_backbone(cfg, pretrained):
        layers = [torch.nn.Conv2d(3, 5, 4, stride=4), torch.nn.BatchNorm2d(5, affine=False), torch.nn.Dropout()]
        backbone = torch.nn.Sequential(*layers)
        backbone.width = 5
        return backbone

    monkeypatch.setattr(panoptic, "build_backbone", build_backbone)
    script.train(f"--stage={stage}", "--backbone=none", "--width=2", "--out_dir=run", "--keep_every=1")
    first, last = (torch.load(f"run/step_000000{step}.pt")["model"] for step in (1, 4))
    assert all(torch.equal(first[key], last[key]) == (stage == 1) for key in first if key.startswith("backbone"))
    call(panoptic, "--mode=predict", "--ckpt=run/last.pt", *script.predict_flags(save("a.png", scene())))
    assert read_ids(Path("result/panoptic/a.png")).shape == (48, 48)


# The paper


def settings(*presets, **changes):
    paths = [str(ROOT / f"config/panoptic_{name}.py") for name in presets]
    return panoptic.Config(**configurator.parse(panoptic.Config, paths) | changes)


@pytest.mark.parametrize(
    "presets", ["cityscapes", "kitti360", "cityscapes spino_student", "paper_cpu", "paper_cpu paper_student_cpu"]
)
def test_each_published_preset_takes_a_step_at_its_real_width(presets):
    cfg = settings(*presets.split(), view=(56, 70), points=64, shots="1")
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
    theirs = SpinoNet(Dino("tiny"), 14, adapter=False)
    theirs.semantic_head.semconv_guda.bias.data[8] = 50  # the sky of KITTI-360
    torch.save({"state_dict": {name: part.state_dict() for name, part in theirs.named_children()}}, "student.pth")
    model, cfg = panoptic.load("student.pth", view=(28, 28))
    assert [segment["category_id"] for segment in panoptic.find_objects(model, cfg, scene()).segments] == [23]
