import numpy as np
import pytest
import torch
from helpers import CPU, rows, shared
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from tiny_data import save, scene

import data
import models
import train_harmonizer as harmonizer

ARGUMENTS = torch.tensor([[0.1, -0.2, 0.25, 0.3, -0.15, 0.2]])


@pytest.fixture
def script(tiny):
    return tiny("train_harmonizer")


@pytest.fixture
def reference():
    return {key: torch.tensor(value) for key, value in np.load(shared("specs/harmonizer_filters.npz")).items()}


def one_filter(name, image, x):
    return models.apply_filter(name, image, torch.as_tensor(x).view(1, 1, 1, 1), image.mean((2, 3), keepdim=True))


@pytest.mark.parametrize("name", models.FILTERS)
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
    *targets, changed = models.filter_stages(real, reference["synth_args"].T, models.FILTERS[::-1])
    torch.testing.assert_close(real.lerp(changed, mask), reference["composite"], atol=0.01, rtol=0)
    composite = reference["composite"]
    stages = models.filter_stages(composite, reference["restore_args"].T)[1:]
    errors = [composite.lerp(stage, mask) - real.lerp(target, mask) for stage, target in zip(stages, targets[::-1])]
    losses = torch.stack([harmonizer.criterion(error, mask) for error in errors])
    torch.testing.assert_close(losses, reference["stage_loss"], atol=0, rtol=0.04)  # our contrast is smooth


@pytest.mark.parametrize("name", models.FILTERS)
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


def test_metrics_agree_with_scikit_image():
    real, mask = scene(0, 64), np.zeros((64, 64), np.uint8)
    mask[:16] = 255
    image = real.copy()
    image[:16] = scene(1, 64)[:16]
    scores = harmonizer.compare(image, real, mask, CPU)
    assert scores["ssim"] == pytest.approx(structural_similarity(image, real, channel_axis=2, data_range=255), abs=1e-4)
    assert scores["psnr"] == pytest.approx(peak_signal_noise_ratio(real, image)) and scores["fmse"] == pytest.approx(
        4 * scores["mse"]
    )


def test_strips_equal_the_whole_frame():
    image, mask = data.resize(scene(), 700, 600), data.resize(scene(1)[..., 0], 700, 600)
    mask[:, :100] = 0
    whole = models.filter_stages(models.to_tensor(image, CPU), ARGUMENTS)
    expected = models.to_image(whole[0].lerp(whole[-1], models.to_tensor(mask[..., None], CPU)))
    result = models.harmonize(image, mask, ARGUMENTS)
    assert np.abs(result.astype(int) - expected).max() <= 1 and np.array_equal(result[:, :100], image[:, :100])


@pytest.mark.parametrize("flags", ["--real_share=1", "--real_share=0", "--model=resnet18 --weights= --loss=dynamic"])
def test_each_stream_alone_and_the_dynamic_loss_learn(script, flags):
    mask = np.pad(np.full((24, 24), 255, np.uint8), 12)
    for i in range(4):
        save(f"set/real_images/p{i}.png", scene(i))
        save(f"set/masks/p{i}_1.png", mask)
        save(f"set/composite_images/p{i}_1_1.png", np.where(mask[..., None], scene(i) // 2, scene(i)))
    extra = ["--data=set", "--max_steps=80", "--log_every=20", "--out_dir=run", "--width=32", "--invented_share=0"]
    script.train(*flags.split(), *extra, *["--lr=3e-4", "--real_share=0.8", "--max_steps=40"] * ("resnet" in flags))
    assert rows("run")[-1]["fmse"] < 0.8 * rows("run")[0]["fmse"]
