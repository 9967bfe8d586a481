import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, assert_same_run, finish, rows, start, torchrun
from skimage.metrics import structural_similarity
from tiny_data import scene
from torch.utils.data import default_collate

import data
import models
import train_interp as interp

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
    cfg = interp.Config(**{"size": 24, "width": 4, "taps": 5, "any_t_share": 0, "lr": 5e-4} | settings)
    model = interp.build_model(cfg, {"trained_inner_steps": cfg.inner_steps}, False)
    return interp.Objective(model, cfg), default_collate([interp.Samples([CLIP], cfg)[i] for i in range(2)])


def test_backwarp_has_no_half_pixel_offset():
    image, flow = torch.rand(1, 3, 7, 9), torch.zeros(1, 2, 7, 9)
    torch.testing.assert_close(models.backwarp(image, flow), image)
    torch.testing.assert_close(
        models.backwarp(image, flow + torch.tensor([2, 1])[:, None, None])[..., :-1, :-2], image[..., 1:, 2:]
    )


def test_enlarge_and_halve_agree_with_torch():
    image = torch.rand(2, 3, 6, 10)
    torch.testing.assert_close(models.enlarge(image), F.interpolate(image, scale_factor=2, mode="bicubic"))
    torch.testing.assert_close(models.halve(image), F.avg_pool2d(image, 2))


@pytest.mark.parametrize(("shifts", "t", "truth"), [((0, 8, 16, 24), 0.25, 10), ((-12, -8, 4, 24), 0.5, -3)])
def test_untrained_motion_follows_velocity_and_acceleration(shifts, t, truth):
    frames = interp.stack_frames(sliding(*shifts), CPU)
    result = models.to_image(models.MotionNet(2)(frames, torch.full((1, 1, 1, 1), t)))
    at, before, after = (error(result, image) for image in sliding(truth, truth - 1, truth + 1))
    assert at < 0.5 * min(before, after)


def test_cached_motion_is_flipped_and_reversed_with_its_frames():
    cfg = interp.Config(size=128, whole_frames=True)
    batch = default_collate([interp.Samples([CLIP], cfg)[i] for i in range(8)])
    fresh = models.estimate_motion(models.to_float(batch["frames"])[:, :4], batch["t"].view(-1, 1, 1, 1))
    assert ((fresh - batch["motion"])[:, 1].abs().mean((1, 2, 3)) < 0.1 * fresh[:, 1].abs().mean((1, 2, 3))).all()


def test_ssim_agrees_with_scikit_image_and_losses_add_up():
    a, b = scene(0, 64), scene(0, 64, 1)
    expected = structural_similarity(
        a, b, channel_axis=2, data_range=255, gaussian_weights=True, use_sample_covariance=False
    )
    terms = interp.loss_terms(
        models.to_tensor(a, CPU), models.to_tensor(b, CPU), interp.Config(loss="2*L1 + 1e-1*SSIM")
    )
    assert terms["loss"].item() == pytest.approx(2 * np.abs(a / 255 - b / 255).mean() + 0.05 * (1 - expected), abs=1e-5)
    with pytest.raises(interp.UserError, match="vgg"):
        interp.loss_weights("1*l1+vgg")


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
        model, frames = objective.model.double(), models.to_float(batch["frames"])[0, :4].double()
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
INNER += [{"attenuate": True}, {"inner_steps": 2, "multi_step": 5}, {"support": "cycle"}]


@pytest.mark.parametrize("settings", BACKBONES + [{"inner_steps": 1} | option for option in INNER], ids=str)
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
    flags = ["--schedule=plateau", "--eval_every=1", "--lr=1e-30", "--max_steps=9", "--batch_size=1"]
    script.train(*flags, "--out_dir=steady")
    script.train(*flags, "--out_dir=resumed", "--max_steps=4")
    script.train(*flags, "--out_dir=resumed")
    assert_same_run("steady", "resumed")
    assert [row["lr"] * 1e30 for row in rows("resumed")] == pytest.approx([1] * 7 + [0.2] * 2)
