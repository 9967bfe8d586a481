"""What a step does to the weights, against closed forms."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from helpers import HALF_PRECISION_FLAGS, TASKS, only, rows

from models import Muon


def weights_before_and_after(script, *flags):
    """The trainable weights around one step, each as one vector."""
    script.train(f"--init_from={script.checkpoint}", "--out_dir=run", "--max_steps=1", *flags)
    before, after = (torch.load(path) for path in (script.checkpoint, "run/last.pt"))
    model = script.module.build_model(script.module.Config(**after["config"]), after["facts"], False)
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return (torch.cat([state["model"][name].flatten().double() for name in names]) for state in (before, after))


@pytest.mark.parametrize("share", [0, 0.25])
@only("homography")
def test_grad_clip_limits_the_norm_of_the_gradient(script, monkeypatch, share):
    monkeypatch.setattr(
        script.module, "build_optimizer", lambda model, cfg: torch.optim.SGD(model.parameters(), cfg.lr)
    )
    weights_before_and_after(script, "--lr=0")
    norm = rows("run")[0]["grad_norm"]
    shutil.rmtree("run")
    before, after = weights_before_and_after(script, f"--lr={0.1 / norm}", f"--grad_clip={share * norm}")
    assert (after - before).norm().item() == pytest.approx(0.1 * (share or 1), rel=1e-2)


@only(*TASKS)
def test_weight_decay_shrinks_the_weights_by_lr_times_decay(script):
    before, plain = weights_before_and_after(script, "--lr=1e-3", "--weight_decay=0")
    shutil.rmtree("run")
    _, decayed = weights_before_and_after(script, "--lr=1e-3", "--weight_decay=50")
    torch.testing.assert_close(plain - decayed, 0.05 * before, rtol=1e-3, atol=1e-6)


def test_the_rate_warms_up_and_follows_a_cosine(script):
    script.train("--out_dir=run", "--lr=1e-3", "--warmup_steps=3", "--max_steps=6", "--batch_size=2")
    cosine = [1, (2 + math.sqrt(3)) / 4, 3 / 4, 1 / 2, 1 / 4, (2 - math.sqrt(3)) / 4]
    warmup = [1 / 4, 2 / 4, 3 / 4, 1, 1, 1]
    assert [row["lr"] for row in rows("run")] == pytest.approx([1e-3 * a * b for a, b in zip(cosine, warmup)])


@pytest.mark.parametrize(
    ("task", "name", "expected"),
    [
        ("harmonizer", "step", {24: 1, 25: 0.1, 49: 0.1, 50: 0.01}),
        ("homography", "step", {19: 1, 20: 0.1, 39: 0.1, 40: 0.01}),
        ("panoptic", "step", {49: 1, 50: 0.1}),
        ("panoptic", "poly", {0: 1, 30: 0.5358867}),
    ],
)
def test_the_published_schedules(tiny, task, name, expected):
    module = tiny(f"train_{task}").module
    cfg = module.Config(schedule=name, lr=1, warmup_steps=0, max_steps=60)
    assert {step: module.schedule(step, cfg, [])["lr"] for step in expected} == pytest.approx(expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_precision_makes_the_update_of_float32(script, monkeypatch, dtype):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *args, **options: scaler(*args, init_scale=8, **options))
    monkeypatch.setattr(
        script.module, "build_optimizer", lambda model, cfg: torch.optim.SGD(model.parameters(), cfg.lr)
    )
    flags = ["--lr=0.01", "--grad_clip=0", *HALF_PRECISION_FLAGS.get(script.task, [])]
    updates = []
    for name in ("float32", dtype):
        before, after = weights_before_and_after(script, f"--dtype={name}", *flags)
        updates.append(after - before)
        Path("run").rename(name)
    exact, rounded = updates
    assert 0 < (rounded - exact).norm() < 0.5 * exact.norm()


def test_muon_agrees_with_torchs_own():
    start, gradients = torch.randn(8, 20), torch.randn(3, 8, 20)
    ours, theirs, bias = (torch.nn.Parameter(x.clone()) for x in (start, start, start[0]))
    optimizers = [
        Muon([{"params": [ours], "muon": True, "like_adamw": True}, {"params": [bias]}], 0.1, weight_decay=0.1),
        torch.optim.Muon([theirs], 0.1, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for gradient in gradients:
        ours.grad, theirs.grad, bias.grad = gradient.clone(), gradient.clone(), gradient[0]
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()  # theirs iterates in bfloat16
    assert not torch.equal(bias, start[0])
