import dataclasses
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CPU, ROOT, assert_same_run, draw_batch, rows, shared
from tiny_data import save, scene

import configurator
import data
import migrate
import models
import train_interp as interp
from models import backwarp, to_float, to_image, track_motion

CLIP = data.Clip("a", "a", 0, range(9))


@pytest.fixture
def script(tiny):
    return tiny("train_interp")


def sliding(*shifts):
    """Views of one picture, moved right by whole pixels."""
    return [scene(0, 160)[40:104, 40 - shift : 136 - shift].copy() for shift in shifts]


def error(a, b):
    return np.abs(np.asarray(a, float) - b)[16:-16, 24:-24].mean()


def objective_and_batch(**settings):
    cfg = interp.Config(**{"size": 24, "width": 2, "any_t_share": 0, "lr": 5e-4, "weights": ""} | settings)
    model = interp.build_model(cfg, {"trained_inner_steps": cfg.inner_steps}, False)
    return interp.Objective(model, cfg), draw_batch(interp, [CLIP], cfg, 1)


def make_lively(model):
    """VoxelFlow starts with weights so small that a narrow one has hardly any gradient."""
    for name, tensor in model.adapted_parameters().items():
        torch.nn.init.normal_(tensor, std=0.02 if "conv4" in name else 0.15)


def test_backwarp_has_no_half_pixel_offset():
    image, flow = torch.rand(1, 3, 7, 9), torch.zeros(1, 2, 7, 9)
    torch.testing.assert_close(backwarp(image, flow), image)
    torch.testing.assert_close(
        backwarp(image, flow + torch.tensor([2, 1])[:, None, None])[..., :-1, :-2], image[..., 1:, 2:]
    )


@pytest.mark.parametrize(("shifts", "t", "truth"), [((0, 8, 16, 24), 0.25, 10), ((-12, -8, 4, 24), 0.5, -3)])
def test_untrained_motion_follows_velocity_and_acceleration(shifts, t, truth):
    frames = models.stack_frames(sliding(*shifts), CPU)
    result = to_image(models.SplatNet(2)(frames, torch.full((1, 1, 1, 1), t)))
    at, before, after = (error(result, image) for image in sliding(truth, truth - 1, truth + 1))
    assert at < 0.5 * min(before, after)


def test_a_small_fast_thing_is_tracked_and_its_background_stands_still():
    a, b = scene(0, 160).copy(), scene(0, 160).copy()
    ball = np.random.default_rng(0).integers(0, 256, (3, 3, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    a[60:72, 60:72], b[52:64, 76:88] = ball, ball
    forward, backward = 2 * track_motion(models.stack_frames([a, b], CPU))[0, :, 0]
    assert forward[:, 33, 33].tolist() == pytest.approx([16, -8], abs=1)
    assert backward[:, 29, 41].tolist() == pytest.approx([-16, 8], abs=1)
    assert forward[:, :12].abs().max() < 0.1


def test_a_ball_that_flies_several_diameters_is_tracked():
    ys, xs = np.indices((200, 320))
    balls = [np.hypot(ys - y, xs - x) < 6 for y, x in ((120, 100), (90, 150))]
    frames = [np.where(ball[..., None], np.uint8([120, 10, 10]), scene(0, 320)[:200] // 2 + 100) for ball in balls]
    frames = models.stack_frames([frames[0], *frames, frames[1]], CPU)
    plain, paired = (track_motion(frames, find_small=flag)[0, 0, 0, :, 60, 50] for flag in (False, True))
    assert paired.tolist() == pytest.approx([25, -15], abs=1) and plain.abs().max() < 10


def test_a_recoded_triplet_is_its_three_frames_a_little_damaged():
    levels = [40 + 20 * i for i in range(7)]
    paths = tuple(save(f"{level}.png", scene(0, 192) // 4 + level) for level in levels)
    frames = data.recoded_triplet(data.Clip("a", "a", paths, range(7)), 3)
    assert np.diff([frame.mean() for frame in frames]) == pytest.approx([20, 20], abs=2)
    assert frames[0].mean() == pytest.approx(100 + scene(0, 192).mean() / 4, abs=10)
    assert np.abs(frames[1] - frames[0].astype(int) - 20).mean() > 0.1


def test_lines_of_text_are_not_taken_for_their_neighbours():
    page = np.full((200, 160, 3), 255, np.uint8)
    for top in range(0, 200, 10):
        page[top : top + 5] = 255 * np.random.default_rng(top).integers(2, size=(5, 160, 1))
    frames = models.stack_frames([page[top : top + 128] for top in (0, 11, 22, 33)], CPU)
    lost, found = (2 * track_motion(frames, scrolls)[0, 0, 0, :, 16:48].flatten(1) for scrolls in (False, True))
    assert (found - torch.tensor([[0], [-11]])).abs().max() < 0.2 and (lost[1] + 11).abs().median() > 5


def test_a_page_scrolls_to_its_target():
    for seed in range(3):
        _, a, b, _, target = data.film_page(scene(), 1.0, np.random.default_rng(seed))
        assert np.array_equal(target, b) and not np.array_equal(a, b)


def test_splatting_moves_values_and_counts_holes_and_crowds():
    values, flow = torch.zeros(1, 1, 12, 20), torch.zeros(1, 2, 12, 20)
    values[..., 2:6], flow[:, 0, :, 2:6] = 1, 8
    moved, landings = models.splat(values, flow, priority=1 + 2 * values)
    assert moved[0, 0, 6, [8, 11, 16]].tolist() == pytest.approx([0, 0.75, 0], abs=1e-4)
    assert landings[0, 0, 6, [3, 8, 11]].tolist() == [0, 1, 2]


def test_stored_motion_is_flipped_and_reversed_with_its_frames():
    cfg = interp.Config(size=128, whole_frames=True)
    batch = draw_batch(interp, [CLIP], cfg, 4)
    frames, stored = to_float(batch["frames"])[:, :4], batch["motion"]
    fresh, stored = track_motion(frames, cfg.find_scrolls)[:, :, 0].flatten(1), stored[:, :, 0].flatten(1)
    assert ((fresh - stored).abs().flatten(1).mean(1) < 0.15 * fresh.abs().flatten(1).mean(1)).all()


def test_a_septuplet_gives_the_inputs_that_validation_has():
    rng = np.random.default_rng(0)
    assert all(data.choose_frames(7, 2, True, rng) == ([0, 2, 4, 6, 3], 0.5) for _ in range(20))
    assert data.choose_frames(3, 2, True, rng) == ([0, 0, 2, 2, 1], 0.5)


def test_a_collages_target_lies_on_the_way_between_its_inputs():
    save("things/images/a.png", np.full((40, 40, 3), (255, 0, 255), np.uint8))
    save("things/masks/a.png", np.pad(np.full((30, 30), 255, np.uint8), 5))
    collages = [data.make_collage(CLIP, number, str(Path("things").resolve()), 0, True) for number in range(4)]
    assert any(abs(t - 0.5) > 0.2 for _, t in collages)
    assert any((np.abs(frames[1] - np.array([255, 0, 255])).max(2) < 20).any() for frames, _ in collages)
    for (_, a, b, _, target), t in collages:
        to_a, to_b = (np.abs(target.astype(int) - frame).mean() for frame in (a, b))
        assert abs(t - 0.5) < 0.2 or (to_a < to_b) == (t < 0.5)
    with pytest.raises(interp.UserError, match="nowhere"):
        interp.load_data(interp.Config(collage_share=0.1, cutouts="nowhere"), {})


def test_meta_sgd_rates_move_by_their_learning_rate_and_follow_the_plateau():
    settings = {"model": "voxelflow", "loss": "mse", "inner_steps": 1, "inner_lr": 1e-5, "rates": "meta_sgd"}
    objective, batch = objective_and_batch(**settings, rates_lr=1.0, schedule="plateau")
    make_lively(objective.model)
    optimizer = interp.build_optimizer(objective.model, objective.cfg)
    objective(batch)["loss"].backward()
    optimizer.step()
    assert (torch.cat([rate.flatten() for rate in objective.model.rates]) - 1).abs().median() > 0.5
    assert not optimizer.param_groups[1]["fixed_lr"]


def test_the_authors_cain_weights_give_their_output():
    known = json.loads(shared("specs/published_weights.json").read_text())["cain"]
    theirs = {}
    for name, shape in known["shapes"].items():
        z = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
        value = known["gain"] * z / np.sqrt(z[0].size) if z.ndim > 1 else 0.1 * z
        theirs[f"module.{name}"] = torch.tensor(value, dtype=torch.float32)
    state = migrate.interp_from_authors({"epoch": 1, "state_dict": theirs})
    model = interp.build_model(interp.Config(**state["config"]), state["facts"], False)
    model.load_state_dict(state["model"])
    frames = torch.tensor(np.load(shared("specs/harmonizer_filters.npz"))["image"]).repeat(1, 1, 3, 4)
    with torch.no_grad():
        frame = interp.interpolate(model, {}, frames[None])[0]
    torch.testing.assert_close(frame[:, ::23, ::19], torch.tensor(known["output"]), atol=1e-3, rtol=1e-3)


def test_an_authors_file_starts_a_run_and_an_untrained_start_is_named(script, capsys):
    theirs = models.INTERPOLATORS["voxelflow"](32).state_dict()
    torch.save({"state_dict": theirs}, "theirs.pth")
    for time in range(3):
        save(f"small/{time}.png", scene(0, 16, time))
    flags = ["--max_steps=1", "--batch_size=1", "--debug", "--lr=0"]
    script.train(*flags, "--init_from=theirs.pth", "--width=32", "--val_data=small", "--out_dir=theirs")
    assert torch.equal(torch.load("theirs/debug/last.pt")["model"]["backbone.conv4.weight"], theirs["conv4.weight"])
    assert "untrained" not in capsys.readouterr().err
    script.train(*flags, "--inner_steps=1", "--model=voxelflow", "--out_dir=fresh")
    assert "untrained backbone" in capsys.readouterr().err


@pytest.mark.parametrize(("model", "fixed"), [("voxelflow", "_bn"), ("rrin", "Mask"), ("sepconv", "moduleVertical")])
def test_only_the_published_tensors_adapt(model, fixed):
    settings = {"width": 1, "inner_steps": 1, "rates": "meta_sgd"}
    objective, batch = objective_and_batch(model=model, **settings)
    (weights,) = interp.adapt(objective.model, to_float(batch["frames"])[0, :4], objective.cfg)
    assert [weight.shape for weight in weights.values()] == [rate.shape for rate in objective.model.rates]
    assert any(fixed in name for name in objective.state_dict()) and not any(fixed in name for name in weights)


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "superslomo"},
        {"whole_frames": True, "model": "rrin"},
        {"whole_frames": True, "size": 25},
        {"page_share": 0.5},
        {"any_t_share": 0.5, "model": "cain"},
        {"weights": "last.pt"},
        {"second_order": True},
        {"compile": True, "inner_steps": 1},
    ],
    ids=str,
)
def test_a_setting_that_would_be_ignored_or_fail_is_refused(settings):
    with pytest.raises(interp.UserError, match=f"^{next(iter(settings))}=.* needs "):
        objective_and_batch(**settings)


@pytest.mark.parametrize("backbone", models.INTERPOLATORS)
def test_a_published_preset_names_the_published_network_and_steps_by_its_rate(backbone):
    presets = [ROOT / "config/interp_savfi.py", *ROOT.glob(f"config/interp_savfi_{backbone}.py")]
    cfg = interp.Config(**configurator.parse(interp.Config, list(map(str, presets))))
    assert cfg.width == 32
    cfg = dataclasses.replace(cfg, width=1, size=16, inner_steps=1, weights="")
    model = interp.build_model(cfg, {"trained_inner_steps": 1}, False)
    assert type(model.backbone).__name__.lower() == f"published{backbone}"
    last = next(reversed(model.adapted_parameters().values()))
    before = last.detach().clone()
    interp.Objective(model, cfg)(draw_batch(interp, [CLIP], cfg, 1))["loss"].backward()
    interp.build_optimizer(model, cfg).step()
    assert 0 < (last - before).abs().max() < 2 * cfg.lr
    assert all(parameter.grad is not None for parameter in model.parameters())  # or DDP would wait for it


def test_the_scores_of_flat_pictures():
    psnr, ssim = interp.psnr_and_ssim(np.full((16, 9, 3), 51, np.uint8), np.full((16, 9, 3), 102, np.uint8))
    assert (psnr, ssim) == pytest.approx((20 * np.log10(5), 0.1601 / 0.2001), abs=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"inner_rule": "sgd", "rates": "meta_sgd", "inner_lr": 0.5},
        {"inner_rule": "adam", "rates": "per_tensor", "multi_step": 10},
        {"inner_rule": "adamax", "support": "cycle"},
    ],
)
def test_second_order_meta_gradients_match_finite_differences(settings):
    objective, batch = objective_and_batch(
        **{"model": "voxelflow", "loss": "mse", "inner_steps": 2, "inner_lr": 1e-3} | settings
    )
    objective, batch = objective.double(), batch | {"t": batch["t"].double()}
    make_lively(objective.model)
    parameters = list(objective.parameters())
    direction, origin = [torch.randn_like(p) for p in parameters], [p.detach().clone() for p in parameters]

    def loss(distance=0.0, second_order=False):
        objective.cfg = dataclasses.replace(objective.cfg, second_order=second_order)
        for parameter, value, step in zip(parameters, origin, direction):
            parameter.data = value + distance * step
        return objective(batch)["loss"]

    numeric = (loss(1e-12) - loss(-1e-12)).item() / 2e-12  # far below Adam's epsilon
    first, second = (
        sum((g * d).sum() for g, d in zip(torch.autograd.grad(loss(0, order), parameters), direction)).item()
        for order in (False, True)
    )
    assert second == pytest.approx(numeric, rel=1e-3) and abs(second - numeric) < abs(first - numeric) / 10


def test_an_inner_step_is_the_optimisers_step():
    for rule, kind in (("sgd", torch.optim.SGD), ("adam", torch.optim.Adam), ("adamax", torch.optim.Adamax)):
        objective, batch = objective_and_batch(model="voxelflow", inner_steps=3, inner_rule=rule)
        model, frames = objective.model.double(), to_float(batch["frames"])[0, :4].double()
        make_lively(model)
        ours = {key: value.detach() for key, value in interp.adapt(model, frames, objective.cfg)[-1].items()}
        optimizer = kind(model.adapted_parameters().values(), 1e-4, **{} if rule == "sgd" else {"betas": (0.9, 0.99)})
        for _ in range(3):
            optimizer.zero_grad()
            interp.support_loss(model, {}, frames, objective.cfg).backward()
            optimizer.step()
        misses = (ours["conv4.weight"] - model.backbone.conv4.weight).abs()
        # Our Adam has its epsilon under the root, which shows only where a gradient is as small as that.
        assert misses.median() < 1e-9 and misses.max() < (5e-6 if rule == "adam" else 1e-12)


def test_a_slight_attenuation_survives_half_precision():
    objective, batch = objective_and_batch(model="voxelflow", inner_steps=1, inner_lr=0, attenuate=True)
    model = objective.model
    models.zeroed(model.attenuator)  # so each gate is a half
    model.attenuation.data.fill_(0.002)
    with torch.autocast("cpu", torch.bfloat16):
        (weights,) = interp.adapt(model, to_float(batch["frames"])[0, :4], objective.cfg)
    torch.testing.assert_close(weights["conv4.weight"], 0.999 * model.backbone.conv4.weight, atol=0, rtol=1e-5)


OPTIONS = [
    {},
    {"inner_steps": 1, "second_order": True},
    {"model": "rrin"},
    {"model": "voxelflow", "inner_steps": 1, "attenuate": True},
]


@pytest.mark.parametrize("settings", OPTIONS, ids=str)
def test_a_few_steps_lower_the_loss_of_a_batch(settings):
    objective, batch = objective_and_batch(**settings, lr=2e-3)
    optimizer, losses = interp.build_optimizer(objective.model, objective.cfg), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(objective(batch)["loss"])
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.002  # log MSE
    assert all(parameter.grad is not None for parameter in objective.parameters())  # or DDP would wait for it


def test_a_meta_trained_model_adapts_by_default(script):
    flags = [f"--init_from={script.checkpoint}", "--inner_steps=1", "--rates=meta_sgd", "--attenuate", "--batch_size=2"]
    flags += ["--max_steps=2"]
    script.train(*flags, "--out_dir=two")
    adapted, plain = (
        script.eval("--ckpt=two/last.pt", "--inner_lr=0.01"),
        script.eval("--ckpt=two/last.pt", "--inner_steps=0"),
    )
    assert adapted["psnr"] != adapted["psnr_unadapted"] == plain["psnr"]


def test_the_plateau_schedule_survives_a_resume(script):
    flags = [
        "--schedule=plateau",
        "--eval_every=1",
        "--lr=1e-30",
        "--max_steps=9",
        "--batch_size=1",
        "--model=voxelflow",
        "--width=1",
    ]
    script.train(*flags, "--out_dir=steady")
    script.train(*flags, "--out_dir=resumed", "--max_steps=4")
    script.train(*flags, "--out_dir=resumed")
    assert_same_run("steady", "resumed")
    assert [row["lr"] * 1e30 for row in rows("resumed")] == pytest.approx([1] * 7 + [0.2] * 2)
