import json
import math
import os
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from helpers import CPU, ROOT, call, draw_batch, import_file, refusal, rows, shared
from PIL import Image, ImageFilter
from safetensors.torch import save_file
from tiny_data import save, scene

import data
import migrate
import models
import train_harmonizer as harmonizer
from models import resize_maps, to_image, to_tensor
from toolbox.backbones.pretrained import Dino
from toolbox.formats.images import resize

SQUARE = np.pad(np.full((24, 24), 255, np.uint8), 12)
PUBLISHED = {name: function for name, function in models.ALL_FILTERS.items() if name != "tint"}
PAPER = "--model=efficientnet --weights= --loss=dynamic"
ARGUMENTS = torch.tensor([[0.1, -0.2, 0.25, 0.3, -0.15, 0.2]])


@pytest.fixture
def script(tiny):
    return tiny("train_harmonizer")


@pytest.fixture
def reference():
    return {key: torch.tensor(value) for key, value in np.load(shared("specs/harmonizer_filters.npz")).items()}


def one_filter(name, image, x):
    return models.filter_stages(image, torch.as_tensor(x).view(1, 1), {name: models.ALL_FILTERS[name]})[-1]


@pytest.mark.parametrize("name", PUBLISHED)
def test_filters_agree_with_the_published_ones(reference, name):
    image = reference["image"]
    for x, expected in zip(reference["args"], reference[name]):
        out, tolerance = one_filter(name, image, x), 2e-5
        if name == "contrast" and x > 0:  # smooth, where the published gain is a staircase
            tolerance = 2 / 255 if x <= 0.5 else 0.1
        if name == "temperature":  # the gain has a floor, where the published one turns a channel black
            expected = torch.maximum(expected, 0.1 * image)
        torch.testing.assert_close(out, expected, atol=tolerance, rtol=0)


def test_synthesis_and_stage_losses_agree_with_the_published_ones(reference):
    real, mask = reference["image"], reference["mask"]
    synthetic, targets = harmonizer.synthesize(real, mask, reference["synth_args"].T, PUBLISHED)
    torch.testing.assert_close(synthetic, reference["composite"], atol=0.01, rtol=0)
    composite = reference["composite"]
    stages = models.filter_stages(composite, reference["restore_args"].T, PUBLISHED)[1:]
    errors = [composite.lerp(stage, mask) - real.lerp(target, mask) for stage, target in zip(stages, targets)]
    losses = torch.stack([harmonizer.criterion(error, mask) for error in errors])
    torch.testing.assert_close(losses, reference["stage_loss"], atol=0, rtol=0.04)  # our contrast is smooth


@pytest.mark.parametrize("name", models.ALL_FILTERS)
@pytest.mark.parametrize("value", [-0.95, 0.0, 0.3, 0.95])
def test_every_filter_has_a_finite_slope_and_is_the_identity_at_zero(name, value):
    image, x = torch.rand(1, 3, 8, 8), torch.tensor(value, requires_grad=True)
    image[..., 0, 0], image[..., 0, 1], image[0, :, 0, 2] = 0, 1, torch.tensor([0.5, 0.5, 0.51])
    out = one_filter(name, image.requires_grad_(), x)
    (out * torch.randn_like(out)).sum().backward()
    assert x.grad.isfinite() and x.grad != 0 and image.grad.isfinite().all()
    assert value != 0 or torch.allclose(out, image, atol=1e-5)


def test_the_dynamic_loss_ignores_a_stage_that_lowered_the_error():
    losses = torch.tensor([[1.0], [3.0], [2.0], [2.5]], requires_grad=True)
    harmonizer.dynamic_loss(losses).backward()
    assert losses.grad[:, 0].tolist() == pytest.approx([1 / 3.5, 1 / 3.5, 0, 1 / 3.5])


def test_the_metrics_of_flat_pictures_follow_their_formulas():
    real, image = np.full((2, 48, 48, 3), np.reshape([100, 50], (2, 1, 1, 1)), np.uint8)
    assert harmonizer.compare(image, real, SQUARE)["ssim"] == pytest.approx((10_000 + 6.5) / (12_500 + 6.5), abs=1e-4)
    scores = harmonizer.compare(np.where(SQUARE[..., None], image, real), real, SQUARE)
    assert [scores[key] for key in ("fmse", "mse", "psnr")] == pytest.approx([2500, 625, 20 * np.log10(255 / 25)])


def test_strips_equal_the_whole_frame():
    image, mask = resize(scene(), 700, 600), resize(scene(1)[..., 0], 700, 600)
    mask[:, :100] = 0
    whole = models.filter_stages(to_tensor(image, CPU), ARGUMENTS, PUBLISHED)
    expected = to_image(whole[0].lerp(whole[-1], to_tensor(mask[..., None], CPU)))
    result = models.harmonize(image, mask, ARGUMENTS, PUBLISHED)
    assert np.abs(result.astype(int) - expected).max() <= 1 and np.array_equal(result[:, :100], image[:, :100])


@pytest.mark.parametrize(
    "flags",
    [
        "--width=32 --real_share=1 --loss=fmse --max_steps=30",
        "--width=32 --real_share=0 --unchanged_share=0 --max_steps=120",
        f"{PAPER} --lr=3e-4 --real_share=0.8 --max_steps=12",
    ],
)
def test_each_stream_and_each_network_learns(script, flags):
    for i in range(4):
        save(f"set/real_images/p{i}.png", scene(i))
        save(f"set/masks/p{i}_1.png", SQUARE)
        save(f"set/composite_images/p{i}_1_1.png", np.where(SQUARE[..., None], scene(i) // 2, scene(i)))
    extra = ["--data=set", "--out_dir=run", "--invented_share=0"]
    script.train(*extra, *flags.split())
    errors = [row["fmse"] for row in rows("run")]
    quarter = len(errors) // 4
    assert np.mean(errors[-quarter:]) < 0.8 * np.mean(errors[:quarter])


def test_the_tint_moves_green_against_red_and_blue():
    red, green, blue = one_filter("tint", torch.full((1, 3, 1, 1), 0.5), 0.4).flatten().tolist()
    assert (red, green, blue) == pytest.approx(0.5 * np.exp([0.1, -0.2, 0.1]))


FADE = """
def fade(image, x, mean):
    return image + x / 4 * (1 - image)


FILTERS["fade"] = fade
"""


def test_a_copy_trains_its_own_filter_and_the_stock_script_refuses_that_checkpoint(script):
    copy = import_file(script.edited(FADE), "train_fade")
    call(copy, *script.flags, f"--init_from={script.checkpoint}", "--out_dir=run")
    model, cfg = copy.load("run/last.pt")
    _, arguments = copy.harmonize(model, cfg, scene(), SQUARE)
    assert list(arguments) == [*models.ALL_FILTERS, "fade"] and arguments["fade"] != 0

    black = np.zeros_like(scene())
    assert copy.harmonize(model, cfg, black, SQUARE, {"fade": 0.8})[0][24, 24].tolist() == [51] * 3
    flags = [f"--input={save('a.png', scene())}", f"--mask={save('mask.png', SQUARE)}", "--output=result"]
    call(copy, "--mode=predict", "--ckpt=run/last.pt", *flags)
    assert json.loads(Path("result/a.json").read_text()) == arguments
    assert "fade" in refusal(call, harmonizer, "--mode=predict", "--ckpt=run/last.pt", *flags)
    assert "fade" in refusal(script.train, "--init_from=run/last.pt")

    call(copy, *script.flags, *PAPER.split(), "--max_steps=1", "--out_dir=paper")
    assert rows("paper")[0]["fade"] > 0  # its stage's loss


def test_a_new_filter_does_not_shift_an_earlier_checkpoints_outputs(script, capsys):
    copy = import_file(script.edited(FADE + 'FILTERS = {"fade": fade} | FILTERS'), "train_fade")  # now the first
    expected_image, expected = harmonizer.harmonize(*harmonizer.load(script.checkpoint), scene(), SQUARE)
    image, arguments = copy.harmonize(*copy.load(script.checkpoint), scene(), SQUARE)
    assert arguments == expected and np.array_equal(image, expected_image) and "fade" in capsys.readouterr().err
    assert "must begin with" in refusal(call, copy, *script.flags, f"--init_from={script.checkpoint}")


def test_every_model_and_loss_is_scored_on_the_same_composites():
    def composites(**settings):
        cfg = harmonizer.Config(size=32, **settings)
        return np.stack([harmonizer.read_item(photo, cfg, {})[2] for photo in harmonizer.load_data(cfg, {})[1][:2]])

    ours = composites()
    assert np.array_equal(ours, composites(model="efficientnet", loss="dynamic", jitter=0, seed=1))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--loss=dynamic", "--model=efficientnet"),
        (f"{PAPER} --transfer_share=0.5", "no use for --transfer_share"),
        ("--loss_stride=3", "no use for --loss_stride"),
        (f"{PAPER} --width=8", "no use for --width"),
        ("--weights=dino.safetensors", "no use for --weights"),
        (f"{PAPER} --weights=model.safetensors", "tf_efficientnet_b0 or efficientnet_b0"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused(script, flags, named):
    assert named in refusal(script.train, *flags.split())


def test_an_old_run_passes_on_no_setting_that_its_model_ignored():
    for name in ("survey", "efficientnet"):
        state = torch.load(ROOT / f"tests/checkpoints/0.3/harmonizer_{name}.pt")
        state["config"] |= {"width": 8, "loss_stride": 2, "transfer_share": 0, "pasted_share": 0, "loss": "root"}
        settings = migrate.upgrade(state, "harmonizer", Path("old.pt"))["config"]
        harmonizer.check_settings(harmonizer.Config(**dict(harmonizer.identity(settings))))


def test_one_stop_of_exposure_doubles_the_light():
    settings = torch.zeros(1, 7, 3)
    settings[:, 0] = 1
    image = 0.7 * torch.rand(1, 3, 4, 4)
    torch.testing.assert_close(data.change_camera(image, settings) ** 2.2, 2 * image**2.2)


@pytest.mark.parametrize("feather", [0, 1, 6])
def test_a_survey_never_mixes_the_object_with_its_background(feather):
    mask = np.array(Image.fromarray(np.pad(SQUARE, 24).repeat(2, 0).repeat(2, 1)).filter(ImageFilter.BoxBlur(feather)))
    alpha = mask[..., None] / 255
    image = (alpha * [200, 120, 40] + (1 - alpha) * [100, 60, 90]).round().astype(np.uint8)
    colours, area, _ = models.take_survey(image, mask, 64)
    errors = np.abs(colours - np.array([[200, 120, 40], [100, 60, 90]])[:, None, None])
    assert errors.max() <= 13 and errors.mean() < 3  # a pixel that is a tenth blended still counts
    assert area == pytest.approx(1 / 16, rel=0.02)


def test_recolouring_a_survey_gives_the_survey_of_the_recoloured_photo():
    image, mask = data.built_in_photo(3)
    gains = np.array([0.5, 0.7, 0.9])
    recoloured = np.where(mask[..., None], image * gains, image).round().astype(np.uint8)
    before, after = (models.take_survey(x, mask, 96)[0].astype(float) for x in (image, recoloured))
    assert np.abs(after[0] - before[0] * gains).mean() < 1 and np.array_equal(after[1], before[1])
    assert np.abs(models.ranked_grey(image, mask) - models.ranked_grey(recoloured, mask)).mean() < 0.04


def test_eval_reports_the_harm_to_a_good_photo_and_whether_it_made_things_worse():
    class Darkens:
        filters = {"brightness": models.brightness_filter}

        def estimate(self, *_):
            return torch.tensor([[-0.1]])

    real, cfg = np.full((48, 48, 3), 100, np.uint8), harmonizer.Config(eval_size=0)
    for level, error, worse in ((120, 8**2, 0), (90, 19**2, 1)):
        loaded = real, SQUARE, np.where(SQUARE[..., None], np.uint8(level), real), [None], [None]
        row, _ = harmonizer.score(Darkens(), data.Photo("a", "a", 0), 0, cfg, CPU, loaded)
        assert (row["fmse"], row["untouched_fmse"], row["made_worse"]) == pytest.approx((error, 10**2, worse))


@pytest.fixture
def passes(monkeypatch):
    """Of a stand-in for DINOv2, which reads the three photos in set/."""
    passes = []
    dino = Dino("small")
    del dino.layer[1:]
    dino.register_forward_hook(lambda *_: passes.append(1))
    monkeypatch.setattr(models, "frozen_dino", lambda weights, device: dino)
    for i in range(3):
        save(f"set/{i}.png", scene(i))
        save(f"set/masks/{i}.png", SQUARE)
    return passes


@pytest.mark.parametrize("muon", [0, 3])
def test_fine_tuning_on_fewer_photos_keeps_the_expected_colours(script, passes, muon):
    def train(name, photos, *flags):
        script.train(
            "--model=dino", "--data=set", f"--max_samples={photos}", f"--muon={muon}", *flags, "--out_dir", name
        )
        weights = torch.load(f"{name}/last.pt")["model"]
        return weights["expected.0.weight"], weights["head.0.weight"]

    expected, head = train("first", 2)
    train("fewer", 1, "--init_from=first/last.pt")
    kept, tuned = train("fewer", 1, "--init_from=first/last.pt", "--max_steps=6")  # resumed
    assert torch.equal(kept, expected) and not torch.equal(tuned, head)
    assert not torch.equal(train("as_many", 2, "--init_from=fewer/last.pt")[0], expected)


def test_dino_runs_once_for_each_photo_and_stays_out_of_the_checkpoint(script, passes):
    script.train("--model=dino", f"--weights={Path.cwd()}", "--data=set", "--invented_share=0", "--out_dir=run")
    assert len(passes) == 2 + 2  # two training photos; one validation photo, changed and untouched
    weights = torch.load("run/last.pt")["model"]
    assert "expected.0.weight" in weights and sum(value.numel() for value in weights.values()) < 120_000


def test_the_published_network_gives_the_authors_outputs_from_their_file(reference):
    expected = json.loads(shared("specs/published_weights.json").read_text())["harmonizer"]
    torch.save(seeded_weights(expected["shapes"], expected["gain"]), "harmonizer.pth")
    model, cfg = harmonizer.load("harmonizer.pth")
    assert sum(parameter.numel() for parameter in model.parameters()) == 4_726_882
    image, mask = (resize_maps(reference[key], (cfg.size, cfg.size)) for key in ("image", "mask"))
    torch.testing.assert_close(model(image, mask), torch.tensor(expected["output"]), atol=1e-3, rtol=0)

    _, arguments = harmonizer.harmonize(model, cfg, scene(), SQUARE)
    assert list(arguments) == list(PUBLISHED) and max(map(abs, arguments.values())) == 1
    assert np.array_equal(harmonizer.harmonize(model, cfg, scene(), np.zeros((48, 48), bool))[0], scene())
    flags = ["--init_from=harmonizer.pth", "--size=32", "--batch_size=2", "--max_steps=1", "--lr=0", "--debug"]
    call(harmonizer, *flags, "--eval_size=32", "--out_dir=run")
    assert torch.equal(torch.load("run/debug/last.pt")["model"]["heads.5.weight"], model.heads[5].weight)


def seeded_weights(shapes, gain):
    weights = {}
    for name, shape in shapes.items():
        z = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
        if len(shape) >= 2:
            value = gain * z / np.sqrt(z[0].size)
        else:
            value = 0.1 * z + name.endswith(("weight", "running_var"))
        weights[name] = torch.tensor(value, dtype=torch.float32) if shape else torch.tensor(0)
    return weights


@pytest.mark.parametrize("name", ["tf_efficientnet_b0", "efficientnet_b0"])
def test_either_form_of_timms_weights_gives_timms_features_also_with_sync_batchnorm(name):
    theirs = timm.create_model(name, bn_momentum=1.0)
    image = torch.rand(4, 3, 64, 64)
    with torch.no_grad():
        theirs(image)  # BatchNorm's statistics, without which the features would fade to nothing
    save_file(theirs.state_dict(), f"{name}.safetensors")
    cfg = harmonizer.Config(model="efficientnet", weights=f"{name}.safetensors")
    facts = harmonizer.load_data(cfg, {})[2]
    trained = harmonizer.build_model(cfg, facts, pretrained=True)
    restored = harmonizer.build_model(harmonizer.Config(model="efficientnet"), facts, pretrained=False)
    restored.load_state_dict(trained.state_dict())
    ours = torch.nn.SyncBatchNorm.convert_sync_batchnorm(restored.body).eval()
    theirs.eval()
    expected = theirs.forward_head(theirs.forward_features(image), pre_logits=True)
    torch.testing.assert_close(ours(theirs.bn1(theirs.conv_stem(image))), expected)
    assert expected.std(0).mean() > 0.01


def authors_enhancer_shapes():
    """The names and shapes of enhancer.pth: EfficientNet-B0 as the authors name it, and five heads."""
    shapes = {}

    def add(conv, norm, *shape):
        shapes[f"backbone.{conv}.weight"] = shape
        shapes.update(
            {f"backbone.{norm}.{part}": shape[:1] for part in ("weight", "bias", "running_mean", "running_var")}
        )
        shapes[f"backbone.{norm}.num_batches_tracked"] = ()

    def add_biased(name, *shape):
        shapes.update({f"{name}.weight": shape, f"{name}.bias": shape[:1]})

    add("_conv", "_bn", 32, 3, 3, 3)
    widths = [32, 16, 24, 24, 40, 40, 80, 80, 80, 112, 112, 112, 192, 192, 192, 192, 320]
    for i, kernel in enumerate(map(int, "3335533355555553")):
        block, narrow, wide = f"_blocks.{i}", widths[i], widths[i] * (6 if i else 1)
        if i:
            add(f"{block}._expand_conv", f"{block}._bn0", wide, narrow, 1, 1)
        add(f"{block}._depthwise_conv", f"{block}._bn1", wide, 1, kernel, kernel)
        add_biased(f"backbone.{block}._se_reduce", narrow // 4, wide, 1, 1)
        add_biased(f"backbone.{block}._se_expand", wide, narrow // 4, 1, 1)
        add(f"{block}._project_conv", f"{block}._bn2", widths[i + 1], wide, 1, 1)
    add("_conv_head", "_bn1", 1280, 320, 1, 1)
    add_biased("regressor.f", 160, 1280)
    add_biased("regressor.g", 160, 1280)
    for i in range(5):
        add_biased(f"regressor.headers.{i}.0", 160, 320)
        add_biased(f"regressor.headers.{i}.1", 1, 160)
    return shapes


def test_the_published_enhancer_gives_the_authors_outputs_from_their_file():
    torch.save(seeded_weights(authors_enhancer_shapes(), 1.4), "enhancer.pth")
    model, cfg = harmonizer.load("enhancer.pth")
    assert sum(parameter.numel() for parameter in model.parameters()) == 4_675_073
    channel, y, x = torch.meshgrid(torch.arange(3), torch.arange(256), torch.arange(256), indexing="ij")
    picture = 0.5 + 0.4 * torch.sin(0.3 * x + 0.2 * y + channel)
    expected = [[-0.0202, -1.0222, -0.4975, -0.3226, 0.9485], [-0.0168, -1.0322, -0.4805, -0.3452, 0.9432]]
    torch.testing.assert_close(
        model(torch.stack([picture, picture / 2]), None), torch.tensor(expected), atol=1e-3, rtol=0
    )
    _, arguments = harmonizer.harmonize(model, cfg, to_image(picture[None]))
    assert list(arguments) == list(PUBLISHED)[1:]
    assert list(arguments.values()) == pytest.approx(np.clip(expected[0], -1, 1), abs=0.01)


@pytest.mark.parametrize(
    "flags",
    ["iharmony4.py", "paper_cpu.py --loss=last"],
)
def test_each_published_preset_takes_a_step_at_its_real_width(flags):
    for i in range(2):
        save(f"set/{i}.png", scene(i))
    small = "--data=set --weights= --size=64 --eval_size=32 --batch_size=2 --max_steps=1 --num_workers=0 --out_dir=run"
    call(harmonizer, *f"config/harmonizer_{flags} {small}".split())
    (row,) = rows("run")
    assert row["grad_norm"] > 0 and row["skipped"] == 0
    assert row["loss"] == pytest.approx(10 * row["shadow"] if "last" in flags else 1, rel=1e-4)


def test_eval_gives_each_subset_apart(script):
    for subset, errors in (("HCOCO", [10, 20]), ("HFlickr", [30])):
        real = np.full((48, 48, 3), 100, np.uint8)
        save(f"sets/{subset}/real_images/{subset}.png", real)
        save(f"sets/{subset}/masks/{subset}_1.png", SQUARE)
        for error in errors:
            save(f"sets/{subset}/composite_images/{subset}_1_{error}.png", real + error * (SQUARE[..., None] // 255))
    scores = script.eval("--val_data=sets", "--strength=0", "--eval_size=0")
    assert [scores[key] for key in ("fmse_HCOCO", "fmse_HFlickr", "fmse")] == pytest.approx([250, 900, 1400 / 3])
    assert scores["mse_HFlickr"] == pytest.approx(900 / 4)


def test_validation_surveys_are_taken_once_and_by_the_workers(script, monkeypatch):
    split_layers = models.split_layers

    def noted(*arguments):
        with Path("surveyors").open("a") as file:
            print(os.getpid(), file=file)
        return split_layers(*arguments)

    model, cfg = harmonizer.load(script.checkpoint, num_workers=1)
    photos = data.find_photos(None)[0][:2]
    monkeypatch.setattr(models, "split_layers", noted)
    with data.sample_cache(Path("."), "kept"):
        first, second = (harmonizer.evaluate(model, photos, cfg, {}, CPU)[0] for _ in range(2))
    surveyors = Path("surveyors").read_text().split()
    assert first == second and len(surveyors) == 2 * 2 and str(os.getpid()) not in surveyors


def test_a_matched_histogram_is_the_donors_unless_the_limit_binds():
    own, donor = np.random.default_rng(0).beta([[[2]], [[5]]], 2, (2, 4000, 3)) * 255
    own = own.round().astype(np.uint8)
    levels = [np.quantile(colours, models.QUANTILES, axis=0) for colours in (own, donor)]
    matched = data.match_histogram(own, *levels, limit=1)
    assert np.abs(np.sort(matched, 0) - np.sort(donor, 0)).mean() < 1
    assert np.sqrt(np.mean((data.match_histogram(own, *levels, limit=0.1) - own.astype(float)) ** 2)) == pytest.approx(
        25.5, 0.01
    )


@pytest.mark.parametrize("basis", [np.eye(3), data.RGB_TO_YCBCR])
def test_a_transfer_gives_the_donors_mean_and_deviation_unless_the_limit_binds(basis):
    spots = 0.2 + 0.2 * torch.rand(1, 3, 32, 2).repeat_interleave(2, 2).repeat_interleave(2, 3)
    colours = torch.cat([spots, spots, spots], 2)  # the last third lies where a survey has its spots
    donor = 1.5 * spots + 0.1
    basis = torch.tensor(basis).float()[None]
    transferred = data.transfer_colours(colours, donor, basis, torch.ones(1))
    torch.testing.assert_close(transferred[:, :, models.SPOTS], donor, atol=0.005, rtol=0)
    change = data.transfer_colours(colours, donor, basis, torch.tensor([0.1])) - colours
    assert change.square().mean().sqrt() == pytest.approx(0.1, abs=1e-4)


def test_retouching_keeps_black_white_and_the_order_of_tones():
    ramp = np.arange(256, dtype=np.uint8)[:, None].repeat(3, 1)
    tones = np.stack([data.retouch(ramp, np.random.default_rng(seed)).mean(1) for seed in range(20)])
    assert (tones[:, [0, -1]] == [0, 255]).all() and (np.diff(tones[:, ::8]) > 0).all() and tones[:, 128].std() > 10


def test_a_mood_is_the_scene_s_and_the_object_lacks_it():
    photos = data.find_photos(None)[0][:2]
    cfg = harmonizer.Config(size=32, mood_share=1, unchanged_share=0, transfer_share=0, invented_share=0)
    with data.sample_cache(Path("."), "kept"):
        batch = draw_batch(harmonizer, (photos, []), cfg, 60)
    composite, real = data.synthesize_survey(models.to_float(batch["real"]), batch)
    is_grey = real.std(2).amax((1, 2, 3)) < 1e-3
    assert 4 < is_grey.sum() < 25 and composite[is_grey, 0].std(1).mean() > 0.05
    stops = batch["scene_camera"][:, 0, 0]
    assert (stops < -1.5).sum() > 8 and (batch["object_camera"][stops < -1.5, 0, 0] > -1.5).float().mean() > 0.8


def test_dino_starts_from_a_survey_network_s_answers():
    plain, knowing = (models.SurveyNet(models.ALL_FILTERS, 8, uses_dino) for uses_dino in (False, True))
    torch.nn.init.normal_(plain.head[-1].weight)
    models.load_weights(knowing, {"model": plain.state_dict(), "facts": {"filters": list(plain.filters)}}, adopt=True)
    colours, area, features = torch.rand(2, 2, 3, 196, 4), torch.rand(2), torch.randn(2, 2, 64, 384)
    torch.testing.assert_close(knowing(colours, area, features), plain(colours, area, features[..., :0]))


def test_samples_show_flat_backdrops_large_regions_and_regraded_objects():
    photos = data.find_photos(None)[0][:4]

    def draw(**shares):
        cfg = harmonizer.Config(size=32, invented_share=0, pasted_share=0, **shares)
        with data.sample_cache(Path("."), "kept"):
            samples = [data.survey_sample(photos[0], True, photos, cfg, np.random.default_rng(i)) for i in range(24)]
        return {key: np.stack([sample[key] for sample in samples]) for key in ("real", "composite", "area")}

    plain, backdrops, regraded = draw(), draw(backdrop_share=1)["real"], draw(regrade_share=1)
    assert np.array_equal(backdrops[:, 0], plain["real"][:, 0]) and backdrops[:, 1].std((1, 2)).max() < 20
    assert backdrops[:, 1].max((1, 2, 3)).min() < 10 and backdrops[:, 1].min((1, 2, 3)).max() > 245
    assert 1 - plain["area"][0] in draw(region_share=1)["area"]
    assert np.array_equal(regraded["real"], plain["real"])
    changed = (regraded["composite"] != plain["real"]).any((2, 3, 4))  # [samples, sides]
    assert changed[:, 0].all() and not changed[:, 1].any()


def test_a_survey_is_filtered_as_the_picture_that_it_samples():
    inside, outside = torch.rand(1, 3, 196, 4), torch.tensor([0.2, 0.5, 0.7]).view(1, 3, 1, 1).expand(1, 3, 196, 4)
    arguments = torch.tensor([[0.1, 0.3, -0.2, 0.3, 0.2, -0.1, 0.1]])
    colours = torch.stack([inside, outside], 1)
    found = models.filter_object(colours, torch.tensor([0.25]), arguments, models.ALL_FILTERS, models.SPOTS)
    picture = torch.cat([inside[:, :, models.SPOTS], outside[:, :, :192]], 2)  # the object is a quarter of it
    expected = models.filter_stages(picture, arguments, models.ALL_FILTERS)[-1][:, :, :64]
    torch.testing.assert_close(found[:, :, models.SPOTS], expected)


def test_a_second_round_sees_the_first_ones_result():
    net = models.SurveyNet({"brightness": models.brightness_filter}, 8, uses_dino=False, rounds=2)
    torch.nn.init.constant_(net.head[-1].bias, -1)
    colours = torch.rand(1, 2, 3, 196, 4)
    with mock.patch.object(net, "evidence", wraps=net.evidence) as evidence:
        arguments = net(colours, torch.tensor([0.3]), torch.zeros(1, 2, 64, 0))
    first, second = (call.args[0] for call in evidence.call_args_list)
    torch.testing.assert_close(second[:, 0], first[:, 0] * (1 + 0.95 * math.tanh(-0.5)))
    assert torch.equal(second[:, 1], colours[:, 1]) and arguments.item() == pytest.approx(0.95 * math.tanh(-1))
