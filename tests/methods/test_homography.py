import cv2
import numpy as np
import pytest
import timm
import torch
from helpers import CPU, ROOT, draw_batch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from tiny_data import scene

import configurator
import data
import models
import train_homography as homography
from models import cell_centres, fit_homography, project, to_image, to_tensor, warp
from predict.search import Evidence, _turn_cells, cells_in_view, expected_error
from predict.views import Pyramid

CORNERS = np.float32([[0, 0], [128, 0], [128, 128], [0, 128]])
LABEL_FREE = ["photometric", "perceptual", "cosine", "triplet", "ihome", "bihome"]
offsets = st.lists(st.floats(-30, 30, width=32), min_size=8, max_size=8).map(lambda d: np.float32(d).reshape(4, 2))


def objective_and_batch(**settings):
    cfg = homography.Config(**{"size": 32, "rho": 4, "width": 4, "weights": "", "hard": 0, "repaint": 0} | settings)
    batch = draw_batch(homography, [data.Pair("a", "a", 0), data.Pair("b", "b", 1)], cfg, 3)
    return homography.Objective(homography.build_model(cfg, {}, True), cfg), batch


@settings(derandomize=True, deadline=None, database=None, max_examples=15)
@given(offsets)
def test_solves_and_warps_agree_with_opencv(d):
    H = fit_homography(torch.tensor(CORNERS[None]), torch.tensor((CORNERS + d)[None]), 128)
    expected = cv2.getPerspectiveTransform(CORNERS, CORNERS + d)
    inner = np.float64([[[10, 20], [100, 64], [64, 120]]])
    assert project(H, torch.tensor(inner)).numpy() == pytest.approx(cv2.perspectiveTransform(inner, expected), abs=1e-3)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    theirs = cv2.warpPerspective(scene(0, 128)[:100], expected, (120, 90), flags=flags)
    ours = to_image(warp(to_tensor(scene(0, 128)[:100], CPU), H, (90, 120)))
    assert np.abs(ours.astype(int) - theirs).mean() < 0.3


def test_weights_leave_outliers_out_and_degenerate_corners_stay_finite():
    points = torch.rand(1, 50, 2) * 128
    moved, weight = points * 1.1 + 3, torch.ones(1, 50)
    moved[:, :10], weight[:, :10] = 0, 0
    assert project(fit_homography(points, moved, 128, weight), points) == pytest.approx(points * 1.1 + 3, abs=1e-3)
    for flat in (torch.zeros(1, 4, 2), torch.arange(4.0)[None, :, None].repeat(1, 1, 2)):
        H = fit_homography(torch.tensor(CORNERS[None]), flat.requires_grad_(), 128)
        warp(torch.rand(1, 1, 8, 8), H, (8, 8)).sum().backward()
        assert H.isfinite().all() and flat.grad.isfinite().all()


def test_correlation_is_the_dot_product_at_each_shift():
    fixed, moving = torch.randn(2, 2, 5, 11, 9)
    padded = torch.nn.functional.pad(moving, (2,) * 4)
    expected = [(fixed * padded[..., y : y + 11, x : x + 9]).sum(1) for y in range(5) for x in range(5)]
    torch.testing.assert_close(models.correlate(fixed, moving, 2), torch.stack(expected, -1))


def test_the_distortion_agrees_with_opencvs_hsv():
    image = np.random.default_rng(0).random((8, 8, 3), np.float32)
    hsv = cv2.cvtColor((image + np.float32(0.1)) * np.float32(0.8), cv2.COLOR_RGB2HSV) * np.float32(
        [1, 0.7, 1]
    ) + np.float32([15, 0, 0])
    hsv[..., 0] %= 360
    ours = models.distort(
        torch.tensor(image).permute(2, 0, 1)[None], torch.tensor([[0.1, -0.2, -0.3, 0.25, 2, 0, 1]]), False
    )
    assert ours[0].permute(1, 2, 0).numpy() == pytest.approx(
        cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)[..., [2, 0, 1]], abs=1e-4
    )


def test_the_true_h_maps_the_fixed_patch_onto_the_moving_one():
    objective, batch = objective_and_batch(distortion=0, clip=False)
    fixed, window, H = homography.synthesize(batch, objective.cfg)
    warped = warp(homography.middle(window, objective.cfg.rho), H, (32, 32))
    torch.testing.assert_close(warped[..., 6:-6, 6:-6], fixed[..., 6:-6, 6:-6], atol=1e-4, rtol=0)
    assert objective_and_batch(porosity=0.25)[1]["blobs"].float().mean() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("loss", ["l1", *LABEL_FREE])
def test_label_free_losses_never_see_the_truth(loss, monkeypatch):
    objective, batch = objective_and_batch(loss=loss)
    honest, (fixed, window, H) = objective(batch)["loss"], homography.synthesize(batch, objective.cfg)
    monkeypatch.setattr(homography, "synthesize", lambda *_: (fixed, window, H * torch.nan))
    assert torch.equal(objective({})["loss"], honest) == (loss != "l1")


@pytest.mark.parametrize("loss", LABEL_FREE)
def test_a_loss_is_a_mean_and_its_network_stays_frozen(loss):
    objective, batch = objective_and_batch(loss=loss)
    frozen = {key: value.clone() for key, value in objective.state_dict().items() if key.startswith("loss_net")}
    once, twice = objective.train()(batch)["loss"], objective({k: torch.cat([v, v]) for k, v in batch.items()})["loss"]
    once.backward()
    assert once.item() == pytest.approx(twice.item(), rel=1e-3, abs=1e-4)
    assert all(torch.equal(value, objective.state_dict()[key]) for key, value in frozen.items())
    assert all((p.grad is None) == name.startswith("loss_net") for name, p in objective.named_parameters())


# The published Zhang has 21,292,556, with a mask net that none of its recipes uses.
MASK_NET = 9 * (1 * 4 + 4 * 8 + 8 * 16 + 16 * 32 + 32 * 1) + 2 * (4 + 8 + 16 + 32 + 1)


@pytest.mark.parametrize(
    ("model", "count"), [("detone", 21_285_640), ("zeng", 10_574_178), ("zhang", 21_292_556 - MASK_NET)]
)
def test_published_estimators_have_the_published_size_and_fit_a_batch(model, count):
    with torch.device("meta"):
        built = homography.build_model(homography.Config(model=model, depth=34), {}, False)
    assert sum(parameter.numel() for parameter in built.parameters()) == count
    objective, batch = objective_and_batch(model=model)
    optimizer, losses = torch.optim.Adam(objective.parameters(), 2e-3, fused=True), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(objective(batch)["loss"])
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]


def test_a_match_along_an_edge_counts_only_across_it():
    rng = np.random.default_rng(0)
    points, angles = rng.uniform(0, 128, (1, 40, 2)), rng.uniform(0, np.pi, (1, 40))
    truth = cv2.perspectiveTransform(points, cv2.getPerspectiveTransform(CORNERS, CORNERS**1.02))
    across = np.stack([np.cos(angles), np.sin(angles)], -1)
    slid = truth + across[..., ::-1] * [1, -1] * rng.normal(0, 0.5, (1, 40, 1))
    weight = torch.tensor(across[..., None] * across[..., None, :])
    H = fit_homography(torch.tensor(points), torch.tensor(slid), 128, weight)
    assert project(H, torch.tensor(points)).numpy() == pytest.approx(truth, abs=0.02)


def test_expected_error_is_the_scatter_of_noisy_fits():
    rng = np.random.default_rng(0)
    points, corner = rng.uniform(0, 200, (60, 2)), np.float64([[[400, 400]]])
    fits = [cv2.findHomography(points, points + rng.normal(0, 0.5, points.shape))[0] for _ in range(300)]
    scatter = np.sqrt(np.mean([np.square(cv2.perspectiveTransform(corner, H) - corner).sum() for H in fits]))
    evidence = Evidence(torch.tensor(points), torch.tensor(points), torch.eye(2).double().repeat(60, 1, 1) * 4)
    assert expected_error([evidence], torch.tensor(corner[0]), 400) == pytest.approx(scatter, rel=0.15)


def test_the_search_loss_rewards_the_true_cell_and_ignores_hidden_ones():
    features = torch.eye(16).view(1, 16, 4, 4)  # every cell is unlike every other
    cells = cell_centres(features, 8)
    found = models.Matches(None, 8, cells, None, None, None, None, (features, features.roll(1, 3)))
    right, left = (torch.tensor([[[1, 0, x], [0, 1, 0], [0, 0, 1]]]).double() for x in (8, -8))
    assert homography.search_loss(found, right, None) < 1e-4 < 1 < homography.search_loss(found, left, None)
    assert homography.search_loss(found, left, torch.ones(1, 1, 32, 32, dtype=torch.bool)) == 0


def test_hard_pairs_move_further_and_are_partly_hidden():
    cfg = homography.Config(size=32, rho=4, hard=1.0)
    batch = draw_batch(homography, [data.Pair("a", "a", 0)], cfg, 24)
    assert batch["offsets"].abs().max() > 2 * cfg.rho
    assert 0 < batch["blobs"].flatten(1).any(1).sum() < 24


def preset(*names):
    files = [f"{ROOT}/config/homography_{name}.py" for name in names]
    return homography.Config(**configurator.parse(homography.Config, files))


def test_published_recipes_weigh_and_normalise_as_the_original():
    assert preset("pdscoco", "zhang").mu == 0.01 / 64
    published = preset("pdscoco", "zhang", "bihome")
    assert (published.mu, published.normalize, published.hard, published.repaint) == (0.01, False, 0, 0)
    grey = torch.randn(4, 1, 32, 32, generator=torch.Generator().manual_seed(0))
    objective, _ = objective_and_batch(loss="bihome", normalize=False)
    # With the batch's statistics, lost contrast does not change the features.
    assert torch.allclose(objective.features(grey), objective.features(grey / 2), atol=0.02)


def test_resnet_stages_are_timms_and_refuse_other_weights():
    resnet = timm.create_model("resnet18", zero_init_last=False).eval()
    save_file(resnet.state_dict(), "resnet.safetensors")
    image = torch.randn(1, 3, 32, 32)
    stages = models.ResNetStages(18, 3, 4, "resnet.safetensors").eval()
    torch.testing.assert_close(stages(image), resnet.forward_features(image), atol=1e-3, rtol=1e-3)
    with pytest.raises(configurator.UserError, match="do not fit resnet34"):
        models.ResNetStages(34, 2, 1, "resnet.safetensors")


@pytest.mark.parametrize("names", ["nguyen", "zeng bihome", "zhang"])
def test_every_published_recipe_takes_a_step_at_its_real_width(names):
    cfg = preset("pdscoco", *names.split())
    assert (cfg.depth, cfg.weights) == (34, "timm/resnet34.tv_in1k")
    objective, batch = objective_and_batch(**vars(cfg) | {"size": 32, "rho": 4, "weights": ""})
    optimizer = homography.build_optimizer(objective.model, cfg)
    before = objective.model.encoder.conv1.weight.clone()
    objective(batch)["loss"].backward()
    optimizer.step()
    assert 0 < (objective.model.encoder.conv1.weight - before).abs().max() < 2 * cfg.lr


@pytest.mark.parametrize("loss", ["mse", "photometric", "bihome"])
def test_a_training_batch_reports_its_mace_beside_the_loss(loss):
    objective, batch = objective_and_batch(model="detone", loss=loss)
    models.zeroed(objective.model.head)  # so it answers with the identity
    terms = objective(batch)
    assert terms["mace"].item() == pytest.approx(np.linalg.norm(batch["offsets"], axis=2).mean(), abs=1e-4)
    assert terms["loss"].item() == pytest.approx(terms[loss].item())


@torch.no_grad()
def test_turning_the_cells_equals_looking_at_the_turned_photo():
    torch.manual_seed(0)
    model = models.Matcher(8).eval()
    photo = Pyramid(scene(1, 160)[:40].repeat(2, 0), CPU)
    seen, turned = (cells_in_view(model, photo, 113.137, turn) for turn in (0, 90))  # at its own 160 x 80 pixels
    spared = _turn_cells(seen)
    places = [project(cells.to_photo, cells.points[None])[0] for cells in (spared, turned)]
    gaps, twins = torch.cdist(*places).min(1)
    same = gaps < 0.01
    assert same.float().mean() > 0.95
    torch.testing.assert_close(spared.points[same], turned.points[twins[same]])
    assert (spared.features * turned.features[twins]).sum(1)[same].min() > 0.98


def test_repainting_keeps_an_edge_in_place_but_not_which_side_is_brighter():
    window = np.full((64, 64, 3), 60, np.uint8)
    window[:, 40:] = 200
    looks = np.stack([data.repaint(window, np.random.default_rng(seed)) for seed in range(60)]).mean(3)
    assert np.abs(np.diff(looks, axis=2)).mean((0, 1)).argmax() == 39
    assert 10 < (looks[..., 42:46].mean((1, 2)) < looks[..., 34:38].mean((1, 2))).sum() < 40
