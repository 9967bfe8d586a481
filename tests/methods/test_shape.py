import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import rows
from plain_robot import random_robot

import models
import train_shape as shape


@pytest.fixture
def script(tiny):
    return tiny("train_shape")


def test_the_fit_agrees_with_numpy_and_survives_collapsed_votes():
    def fit(points, s, weight, degree=4):
        return models.fit_curve(points, s, weight, degree)[0]

    points, s, weight = (torch.rand(1, channels, 9, 11).double() for channels in (3, 1, 1))
    expected = np.polyfit(s.flatten(), points[0].flatten(1).T, 4, w=weight.flatten().sqrt())
    ours = models.curve_basis(s.flatten(), 4) @ fit(points, s, weight)[0]
    assert ours.numpy() == pytest.approx(np.vander(s.flatten(), 5) @ expected, abs=1e-5)
    assert fit(points, 0.5 + s / 1e4, weight * 0).abs().max() < 1e3
    assert torch.autograd.gradcheck(fit, [x[..., :1].requires_grad_() for x in (points, s, weight)])


def test_a_constant_offset_of_1_mm_scores_1_mm():
    curve = random_robot(0)
    assert list(shape.errors_mm(curve + [0.0006, 0, 0.0008], curve).values()) == pytest.approx([1, 1, 1])


def test_the_published_schedule_is_torchs():
    optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
    cfg = shape.Config(schedule="one_cycle", max_steps=50)
    peer = torch.optim.lr_scheduler.OneCycleLR(optimizer, cfg.lr, total_steps=50)
    for step in range(49):
        ours, theirs = shape.schedule(step, cfg, []), optimizer.param_groups[0]
        assert (ours["lr"], ours["betas"][0]) == pytest.approx((theirs["lr"], theirs["betas"][0]))
        optimizer.step()
        peer.step()


def test_mossnet_learns(script):
    script.train("--model=mossnet", "--width=4", "--max_steps=45", "--log_every=15", "--out_dir=run")
    assert rows("run")[-1]["loss"] < 0.7 * rows("run")[0]["loss"]


def test_another_network_trains_and_is_scored(script, monkeypatch):
    layers = [torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 12), torch.nn.Unflatten(1, (4, 3))]
    monkeypatch.setattr(shape, "build_network", lambda cfg: torch.nn.Sequential(*layers))
    result = script.train("--out_dir=run")
    assert result["step"] == 4 and result["mers_mm"] != result["baseline_mers_mm"]
    assert torch.load("run/last.pt")["model"]["net.1.weight"].shape == (12, 768)


def test_the_largest_error_is_that_of_the_worst_frame(script):
    result = script.eval(f"--val_data={script.data / 'train'}", "--output=scores")
    guesses = [json.loads(Path(f"scores/{i}.json").read_text())["points_mm"] for i in range(6)]
    misses = [np.linalg.norm(guess - 1000 * random_robot(i), axis=1)[5::5] for i, guess in enumerate(guesses)]
    assert (result["max_mm"], result["mers_mm"]) == pytest.approx((np.max(misses), np.mean(misses)), abs=0.01)
