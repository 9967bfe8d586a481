"""MoSSNet as published: the authors' checkpoints, their input and votes, and the paper's presets."""

import functools
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, call, draw_batch, refusal, rows
from tiny_data import save, scene

import configurator
import data
import models
import train_shape as shape


def authors_shapes():
    """The name and shape of each tensor of the published network."""
    shapes = {}

    def layer(name, inputs, outputs, kernel, norm=None):
        shapes.update({f"{name}.weight": (outputs, inputs, kernel, kernel), f"{name}.bias": (outputs,)})
        if norm:
            shapes.update({f"{norm}.{part}": (outputs,) for part in ("weight", "bias", "running_mean", "running_var")})
            shapes[f"{norm}.num_batches_tracked"] = ()

    def block(name, inputs, outputs):
        layer(f"{name}.net.0", inputs, outputs, 3, f"{name}.net.1")
        layer(f"{name}.net.3", outputs, outputs, 3, f"{name}.net.4")
        if inputs != outputs:
            layer(f"{name}.downsample.0", inputs, outputs, 1, f"{name}.downsample.1")

    layer("inc.conv1", 5, 64, 1)
    layer("inc.conv2", 64, 64, 3, "inc.bn1")
    layer("inc.conv3", 64, 64, 3, "inc.bn2")
    for n, widths in enumerate([(64, 128), (128, 256), (256, 256), (256, 256)], 1):
        block(f"down{n}", *widths)
    for head, outputs in zip("abc", (3, 1, 1)):
        for n, widths in enumerate([(320, 256), (320, 256), (192, 128), (96, 64)], 1):
            block(f"up{n}_{head}", *widths)
        layer(f"outc_{head}", 64, outputs, 1)
    return {f"depth_net.{name}": size for name, size in shapes.items()}


@functools.cache
def authors_weights():
    """Each tensor is seeded by its name, as it was for the reference outputs."""
    weights = {}
    for name, size in authors_shapes().items():
        z = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(size)
        if z.ndim > 1:
            weights[name] = torch.tensor(z / np.sqrt(z[0].size)).float()
        elif z.ndim:
            weights[name] = torch.tensor(name.endswith(("weight", "running_var")) + 0.1 * z).float()
        else:
            weights[name] = torch.tensor(0)
    return weights


def authors_file(weights, numpy_1=False):
    content = {"model": weights, "optimizer": {}, "progress": {"epoch": 149}, "best_results": np.float64(0.002)}
    path = Path("model_best.pth.tar")
    torch.save(content, path, _use_new_zipfile_serialization=not numpy_1)
    if numpy_1:
        path.write_bytes(path.read_bytes().replace(b"numpy._core.multiarray", b"numpy.core.multiarray"))
    return path


def pattern():
    channel, y, x = np.ogrid[:3, :128, :128]
    return torch.tensor(0.5 + 0.4 * np.sin(0.3 * x + 0.2 * y + channel))[None].float()


@pytest.mark.parametrize("axes", ["Sim", "Real"])
def test_the_authors_checkpoint_gives_their_votes_and_their_curve_in_our_axes(axes):
    weights = dict(authors_weights())
    assert len(weights) == 344
    if axes == "Real":  # the same model, had it learnt from labels whose x is our z
        weights |= {key: value[[2, 0, 1]] for key, value in weights.items() if "outc_a" in key}
    model, _ = shape.load(authors_file(weights, numpy_1=axes == "Real"))
    assert sum(parameter.numel() for parameter in model.parameters()) == 13_535_237
    with torch.no_grad():
        (curve,), (weight, s, _, points), _ = model(pattern())
    vote = [*points.view(128, 128, 3)[36, 44], s[0, 0, 36, 44], weight[0, 0, 36, 44]]
    assert np.array(vote) == pytest.approx([-0.0396, -0.0782, 0.3830, 0.6054, 0.5253], abs=2e-4)

    fit = np.polyfit(s.flatten().double(), points[0].double(), 4, w=weight.flatten().double().sqrt())
    expected = np.vander(np.linspace(0, 1, 51), 5) @ fit
    among_votes = slice(round(50 * s.quantile(0.05).item()), round(50 * s.quantile(0.95).item()) + 1)
    assert curve[0, among_votes].numpy() == pytest.approx(expected[among_votes], abs=1e-3)


def test_the_authors_checkpoint_sees_every_fourth_pixel_of_the_crop_in_predict_and_eval():
    frame = np.random.default_rng(0).integers(256, size=(720, 1280, 3), dtype=np.uint8)
    save("set/img/0.png", frame)
    Path("set/state").mkdir()
    np.savetxt("set/state/0.csv", data.MOSS_RIG.straight_curve(), delimiter=",")
    path = authors_file(authors_weights())
    with torch.no_grad():
        expected = shape.load(path)[0](torch.tensor(frame[68:580:4, 397:909:4]).permute(2, 0, 1)[None] / 255)
    call(shape, "--mode=predict", f"--ckpt={path}", "--input=set/img", "--output=predict")
    call(shape, "--mode=eval", f"--ckpt={path}", "--val_data=set", "--output=eval")
    for folder in ("predict", "eval"):
        points_mm = json.loads(Path(folder, "0.json").read_text())["points_mm"]
        assert points_mm == pytest.approx(1000 * expected.curves[0][0].numpy(), rel=1e-3, abs=0.1)


def test_an_authors_checkpoint_of_another_network_is_refused():
    path = authors_file({"depth_net.inc.conv1.weight": torch.zeros(32, 5, 1, 1)})
    assert "does not fit" in refusal(call, shape, "--mode=eval", f"--ckpt={path}")


def test_training_skips_pixels_too():
    image = scene(0, 64)
    save("set/a.png", image)
    np.savetxt("set/a.csv", data.MOSS_RIG.straight_curve(), delimiter=",")
    cfg = shape.Config(model="mossnet", size=16, data="set", val_data="set")
    sample = shape.make_sample(shape.load_data(cfg, {})[0], cfg, 0, 0, np.random.default_rng(0))
    assert np.array_equal(sample["image"], image[::4, ::4])


@pytest.mark.parametrize("labelled", [False, True])
def test_the_small_preset_has_the_three_published_terms_alone(labelled, tiny):
    flags = [f"--data={tiny('train_shape').data}"] if labelled else ["--shapes=8"]
    call(shape, ROOT / "config/shape_paper_cpu.py", *flags, "--max_steps=2", "--debug", "--out_dir=run")
    row = rows("run/debug")[0]
    assert row["loss"] == pytest.approx(row["key_points"] + row["tip"] + row["dense"], rel=1e-5)
    model, _ = shape.load("run/debug/last.pt")
    assert isinstance(model.net, models.MoSSNet) and not model.readers


@pytest.mark.parametrize("preset", ["sim", "real"])
def test_a_published_preset_takes_a_step_at_its_real_width(preset, tiny):
    argv = [str(ROOT / f"config/shape_moss_{preset}.py"), "--size=32", f"--data={tiny('train_shape').data}"]
    cfg = shape.Config(**configurator.parse(shape.Config, argv))
    frames, _, facts = shape.load_data(cfg, {})
    model = shape.build_model(cfg, facts, False)
    before = torch.nn.utils.parameters_to_vector(model.parameters())
    shape.Objective(model, cfg)(draw_batch(shape, frames, cfg, 2))["loss"].backward()
    shape.build_optimizer(model, cfg).step()
    after = torch.cat([parameter.flatten() for parameter in model.parameters()])
    assert isinstance(model.net, models.MoSSNet)
    assert len(after) == 13_535_237 and after.isfinite().all() and (after != before).float().mean() > 0.9


def test_the_grey_simulator_has_one_look_in_training_and_validation():
    cfg = shape.Config(simulator="grey", passes=0, size=48, shapes=8)
    simulation, val, facts = shape.load_data(cfg, {})
    batch = draw_batch(shape, simulation, cfg, 3)
    images = 255 * data.robot_images(batch).mean(1)
    wall, robot = (images[batch["geometry"][:, 0] == level] for level in (0, 255))
    assert wall.std() < 3 and robot.mean() < wall.mean() - 30
    assert all(np.median(shape.read_item(item, cfg, facts)[0]) == pytest.approx(wall.mean(), abs=2) for item in val[:3])
    save("photos/a.png", scene())
    assert "need --simulator=varied" in refusal(call, shape, "--simulator=grey", "--backgrounds=photos")
