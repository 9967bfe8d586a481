import dataclasses
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, ROOT, assert_same_run, draw_batch, finish, rows, shared, start, torchrun
from skimage.metrics import structural_similarity
from tiny_data import save, scene
from toolbox.flow import backwarp, track_motion

import configurator
import data
import migrate
import models
import train_interp as interp
from migrate import MotionNet, enlarge
from models import halve, to_float, to_image, to_tensor
from toolbox.backbones.interpolators import PublishedVoxelFlow

CLIP = data.Clip("a", "a", 0, range(9))
PLAIN = {"weights": ""}


@pytest.fixture
def script(tiny):
    return tiny("train_interp")


def sliding(*shifts):
    """Views of one picture, moved right by whole pixels."""
    return [scene(0, 160)[40:104, 40 - shift : 136 - shift].copy() for shift in shifts]


def error(a, b):
    return np.abs(np.asarray(a, float) - b)[16:-16, 24:-24].mean()


def objective_and_batch(**settings):
    cfg = interp.Config(**{"size": 24, "width": 4, "taps": 5, "any_t_share": 0, "lr": 5e-4} | PLAIN | settings)
    model = interp.build_model(cfg, {"trained_inner_steps": cfg.inner_steps}, False)
    return interp.Objective(model, cfg), draw_batch(interp, [CLIP], cfg, 2)


def test_backwarp_has_no_half_pixel_offset():
    image, flow = torch.rand(1, 3, 7, 9), torch.zeros(1, 2, 7, 9)
    torch.testing.assert_close(backwarp(image, flow), image)
    torch.testing.assert_close(
        backwarp(image, flow + torch.tensor([2, 1])[:, None, None])[..., :-1, :-2], image[..., 1:, 2:]
    )


def test_enlarge_and_halve_agree_with_torch():
    image = torch.rand(2, 3, 6, 10)
    torch.testing.assert_close(enlarge(image), F.interpolate(image, scale_factor=2, mode="bicubic"))
    torch.testing.assert_close(halve(image), F.avg_pool2d(image, 2))


@pytest.mark.parametrize("backbone", [models.SplatNet, MotionNet])
@pytest.mark.parametrize(("shifts", "t", "truth"), [((0, 8, 16, 24), 0.25, 10), ((-12, -8, 4, 24), 0.5, -3)])
def test_untrained_motion_follows_velocity_and_acceleration(backbone, shifts, t, truth):
    frames = models.stack_frames(sliding(*shifts), CPU)
    result = to_image(backbone(2)(frames, torch.full((1, 1, 1, 1), t)))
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


def test_lines_of_text_are_not_taken_for_their_neighbours():
    page = np.full((200, 160, 3), 255, np.uint8)
    for top in range(0, 200, 10):
        page[top : top + 5] = 255 * np.random.default_rng(top).integers(2, size=(5, 160, 1))
    frames = models.stack_frames([page[top : top + 128] for top in (0, 11, 22, 33)], CPU)
    lost, found = (2 * track_motion(frames, scrolls)[0, 0, 0, :, 16:48].flatten(1) for scrolls in (False, True))
    assert (found - torch.tensor([[0], [-11]])).abs().max() < 0.2 and (lost[1] + 11).abs().median() > 5


def test_a_page_scrolls_to_its_target():
    for seed in range(3):
        _, a, b, _, target = data.make_collage(CLIP, (), seed, 1.0, True)
        assert np.array_equal(target, b) and not np.array_equal(a, b)
    cfg = interp.Config(page_share=1)
    assert data.choose_collage(CLIP, cfg, np.random.default_rng(0))[0].source.is_page


def test_splatting_moves_values_and_counts_holes_and_crowds():
    values, flow = torch.zeros(1, 1, 12, 20), torch.zeros(1, 2, 12, 20)
    values[..., 2:6], flow[:, 0, :, 2:6] = 1, 8
    moved, landings = models.splat(values, flow, priority=1 + 2 * values)
    assert moved[0, 0, 6, [8, 11, 16]].tolist() == pytest.approx([0, 0.75, 0], abs=1e-4)
    assert landings[0, 0, 6, [3, 8, 11]].tolist() == [0, 1, 2]


def test_stored_motion_is_flipped_and_reversed_with_its_frames():
    cfg = interp.Config(size=128, whole_frames=True)
    batch = draw_batch(interp, [CLIP], cfg, 6)
    frames, stored = to_float(batch["frames"])[:, :4], batch["motion"]
    fresh, stored = track_motion(frames, cfg.find_scrolls)[:, :, 0].flatten(1), stored[:, :, 0].flatten(1)
    assert ((fresh - stored).abs().flatten(1).mean(1) < 0.15 * fresh.abs().flatten(1).mean(1)).all()


def test_a_septuplet_gives_the_inputs_that_validation_has():
    cfg, rng = interp.Config(any_t_share=0), np.random.default_rng(0)
    assert all(data.choose_frames(7, cfg, rng) == ([0, 2, 4, 6], 3, 0.5) for _ in range(20))
    assert data.choose_frames(3, cfg, rng) == ([0, 0, 2, 2], 1, 0.5)


def test_a_collages_target_lies_on_the_way_between_its_inputs():
    save("things/images/a.png", np.full((40, 40, 3), (255, 0, 255), np.uint8))
    save("things/masks/a.png", np.pad(np.full((30, 30), 255, np.uint8), 5))
    cutouts = tuple(data.list_cutouts(str(Path("things").resolve())))
    seen = False
    for seed in range(3):
        _, a, b, _, early = data.make_collage(CLIP, cutouts, seed, 0.1).astype(float)
        assert np.abs(early - a).mean() < 0.6 * np.abs(early - b).mean()
        seen |= (np.abs(a - (255, 0, 255)).max(2) < 20).any()
    assert seen
    with pytest.raises(interp.UserError, match="nowhere"):
        interp.load_data(interp.Config(cutouts="nowhere"), {})


def test_meta_sgd_rates_move_by_their_learning_rate_and_follow_the_plateau():
    settings = {"model": "voxelflow", "loss": "mse", "inner_steps": 1, "inner_lr": 1e-5, "rates": "meta_sgd"}
    objective, batch = objective_and_batch(**settings, rates_lr=1.0, schedule="plateau")
    torch.nn.init.normal_(objective.model.backbone.net.last.weight, std=0.3)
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
    state = migrate.cain_from_authors({"epoch": 1, "state_dict": theirs})
    model = interp.build_model(interp.Config(**state["config"]), state["facts"], False)
    model.load_state_dict(state["model"])
    frames = torch.tensor(np.load(shared("specs/harmonizer_filters.npz"))["image"]).repeat(1, 1, 3, 4)
    with torch.no_grad():
        frame = interp.interpolate(model, {}, frames[None])[0]
    torch.testing.assert_close(frame[:, ::23, ::19], torch.tensor(known["output"]), atol=1e-3, rtol=1e-3)
    assert migrate.cain_from_authors({"state_dict": {"module.other": torch.zeros(1)}}) is None


def test_an_authors_file_starts_a_run_and_an_untrained_start_is_named(script, capsys):
    theirs = PublishedVoxelFlow(32).state_dict()
    torch.save({"state_dict": theirs}, "theirs.pth")
    for time in range(3):
        save(f"small/{time}.png", scene(0, 16, time))
    flags = ["--inner_steps=1", "--max_steps=1", "--batch_size=1", "--debug", "--lr=0"]
    script.train(*flags, "--init_from=theirs.pth", "--width=32", "--val_data=small", "--out_dir=theirs")
    assert torch.equal(torch.load("theirs/debug/last.pt")["model"]["backbone.conv4.weight"], theirs["conv4.weight"])
    assert "untrained" not in capsys.readouterr().err
    script.train(*flags, "--model=voxelflow", "--out_dir=fresh")
    assert "untrained backbone" in capsys.readouterr().err


@pytest.mark.parametrize(("model", "fixed"), [("voxelflow", "_bn"), ("rrin", "Mask"), ("sepconv", "moduleVertical")])
def test_only_the_published_tensors_adapt(model, fixed):
    settings = {"width": 1, "inner_steps": 1, "rates": "meta_sgd"}
    objective, batch = objective_and_batch(model=model, **settings)
    (weights,) = interp.adapt(objective.model, to_float(batch["frames"])[0, :4], objective.cfg)
    assert [weight.shape for weight in weights.values()] == [rate.shape for rate in objective.model.rates]
    assert any(fixed in name for name in objective.state_dict()) and not any(fixed in name for name in weights)


def test_superslomos_loss_reads_its_flows_and_no_other_backbones():
    objective, batch = objective_and_batch(model="superslomo", loss="superslomo+2*vgg", width=1)
    frames = to_float(batch["frames"])
    parts = objective.model.backbone(frames[:, :4], batch["t"].view(-1, 1, 1, 1), parts=True)
    terms = objective(batch)
    torch.testing.assert_close(terms["superslomo"], models.superslomo_loss(parts, frames[:, 4], ""))
    torch.testing.assert_close(terms["vgg"], 2 * models.vgg_loss(parts.frame, frames[:, 4], ""))
    with pytest.raises(interp.UserError, match="--model=superslomo"):
        objective_and_batch(loss="superslomo")


@pytest.mark.parametrize("backbone", ["voxelflow", "superslomo", "rrin", "sepconv", "cain", "dain"])
def test_a_published_preset_takes_a_step_at_its_real_width(backbone):
    presets = [ROOT / "config/interp_savfi.py", *ROOT.glob(f"config/interp_savfi_{backbone}.py")]
    flags = [*map(str, presets), "--size=16", "--inner_steps=1", "--weights="]
    cfg = interp.Config(**configurator.parse(interp.Config, flags))
    model = interp.build_model(cfg, {"trained_inner_steps": 1}, False)
    first = next(reversed(models.adapted_parameters(model.backbone).values()))
    before = first.detach().clone()
    interp.Objective(model, cfg)(draw_batch(interp, [CLIP], cfg, 1))["loss"].backward()
    interp.build_optimizer(model, cfg).step()
    assert (cfg.model, cfg.width) == (backbone, 32) and 0 < (first - before).abs().max() < 2 * cfg.lr
    assert all(parameter.grad is not None for parameter in model.parameters())  # or DDP would wait for it


def test_ssim_agrees_with_scikit_image_and_losses_add_up():
    a, b = scene(0, 64), scene(0, 64, 1)
    expected = structural_similarity(
        a, b, channel_axis=2, data_range=255, gaussian_weights=True, use_sample_covariance=False
    )
    terms = interp.loss_terms(to_tensor(a, CPU), to_tensor(b, CPU), interp.Config(loss="2*L1 + 1e-1*SSIM"))
    assert terms["loss"].item() == pytest.approx(2 * np.abs(a / 255 - b / 255).mean() + 0.05 * (1 - expected), abs=1e-5)
    with pytest.raises(interp.UserError, match="gan"):
        interp.loss_weights("1*l1+gan")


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
    torch.nn.init.normal_(objective.model.backbone.net.last.weight, std=0.3)
    parameters = list(objective.parameters())
    direction, origin = [torch.randn_like(p) for p in parameters], [p.detach().clone() for p in parameters]

    def loss(distance=0.0, second_order=False):
        objective.cfg = dataclasses.replace(objective.cfg, second_order=second_order)
        for parameter, value, step in zip(parameters, origin, direction):
            parameter.data = value + distance * step
        return objective(batch)["loss"]

    numeric = (loss(1e-9) - loss(-1e-9)).item() / 2e-9
    first, second = (
        sum((g * d).sum() for g, d in zip(torch.autograd.grad(loss(0, order), parameters), direction)).item()
        for order in (False, True)
    )
    assert second == pytest.approx(numeric, rel=1e-3) and abs(second - numeric) < abs(first - numeric) / 10


def test_an_inner_step_is_the_optimisers_step():
    for rule, kind in (("sgd", torch.optim.SGD), ("adam", torch.optim.Adam), ("adamax", torch.optim.Adamax)):
        objective, batch = objective_and_batch(model="voxelflow", inner_steps=3, inner_rule=rule)
        model, frames = objective.model.double(), to_float(batch["frames"])[0, :4].double()
        torch.nn.init.normal_(model.backbone.net.last.weight, std=0.3)
        ours = {key: value.detach() for key, value in interp.adapt(model, frames, objective.cfg)[-1].items()}
        optimizer = kind(model.parameters(), 1e-4, **{} if rule == "sgd" else {"betas": (0.9, 0.99)})
        for _ in range(3):
            optimizer.zero_grad()
            interp.support_loss(model, {}, frames, objective.cfg).backward()
            optimizer.step()
        torch.testing.assert_close(ours["net.last.weight"], model.backbone.net.last.weight, atol=2e-6, rtol=0)


BACKBONES = [{"model": name} for name in interp.Backbone.__args__]
INNER = [
    {"inner_rule": "sgd"},
    {"inner_rule": "adamax", "rates": "per_tensor"},
    {"rates": "meta_sgd", "second_order": True},
]
INNER += [
    {"model": "splat", "second_order": True},
    {"attenuate": True},
    {"inner_steps": 2, "multi_step": 5},
    {"support": "cycle"},
]


@pytest.mark.parametrize(
    "settings", BACKBONES + [{"model": "voxelflow", "inner_steps": 1} | option for option in INNER], ids=str
)
def test_every_backbone_and_inner_loop_option_fits_a_batch(settings):
    objective, batch = objective_and_batch(**settings)
    optimizer, losses = interp.build_optimizer(objective.model, objective.cfg), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(objective(batch)["loss"])
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.005  # log MSE
    assert all(parameter.grad is not None for parameter in objective.parameters())  # or DDP would wait for it


def test_meta_training_under_torchrun_and_adaptation_by_default(script):
    flags = [f"--init_from={script.checkpoint}", "--inner_steps=1", "--rates=meta_sgd", "--attenuate", "--batch_size=2"]
    finish(start([*torchrun(2), script.path, *script.flags, *flags, "--out_dir=two"]))
    script.train(*flags, "--out_dir=one")
    assert [row["loss"] for row in rows("two")] == pytest.approx([row["loss"] for row in rows("one")], abs=0.01)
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
    ]
    script.train(*flags, "--out_dir=steady")
    script.train(*flags, "--out_dir=resumed", "--max_steps=4")
    script.train(*flags, "--out_dir=resumed")
    assert_same_run("steady", "resumed")
    assert [row["lr"] * 1e30 for row in rows("resumed")] == pytest.approx([1] * 7 + [0.2] * 2)
