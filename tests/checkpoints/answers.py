"""A checkpoint's answers to fixed inputs. The releases wrote each answers.json with these same functions.

`script` is an imported train_<task> module, of any release. `inputs` is the folder that `write_inputs` filled.
"""

import contextlib
import io
import json
import signal
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image


def write_inputs(task, inputs):
    from tiny_data import save, scene, write_tiny_data  # here, as the earlier releases cannot import it

    write_tiny_data(task, inputs / "data")
    for time in range(4):
        save(inputs / f"frames/{time}.png", scene(11, 64, time))
        save(inputs / f"unlike/{time}.png", scene(20 + time, 96))
    save(inputs / "target.png", np.roll(scene(11, 64, 0), (2, -3), (0, 1)))
    save(inputs / "mask.png", np.pad(np.full((28, 24), 255, np.uint8), ((14, 22), (24, 16))))


def call(script, *flags):
    """main() in this process. Returns its JSON line, if it prints one."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    with (
        mock.patch.object(sys, "argv", ["script", *flags, "--device=cpu"]),
        mock.patch.object(threading, "excepthook"),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        try:
            script.main()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
    return json.loads(out.getvalue().splitlines()[-1]) if out.getvalue().strip() else None


def evaluate(script, ckpt, inputs):
    return call(script, "--mode=eval", f"--ckpt={ckpt}", f"--data={inputs / 'data'}")


def predict(script, ckpt, inputs):
    """Named lists of numbers, from the files that --mode=predict writes."""
    first = f"--input={inputs / 'frames/0.png'}"
    flags = {
        "harmonizer": [first] if "enhancer" in Path(ckpt).name else [first, f"--mask={inputs / 'mask.png'}"],
        "homography": [first, f"--target={inputs / 'target.png'}"],
        "interp": [f"--input={inputs / 'frames'}"],
        "panoptic": [first],
        "shape": [f"--input={inputs / 'data/train/0.png'}"],
    }[script.TASK]
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "result")
        call(script, "--mode=predict", f"--ckpt={ckpt}", f"--output={out}", *flags)
        if script.TASK == "interp":
            middle = pixels(sorted(out.glob("*.png"))[3])
            average = (pixels(inputs / "frames/1.png") + pixels(inputs / "frames/2.png")) / 2
            return listed(means=blocks(middle, 2), from_average=blocks((middle - average).abs().mean(0)[None], 4))
        answer = json.loads((out / ("panoptic.json" if script.TASK == "panoptic" else "0.json")).read_text())
        if script.TASK == "harmonizer":
            answer.setdefault("temperature", 0)  # the enhancer has no such filter
            return listed(**answer, means=blocks(pixels(out / "0.png"), 1))
    if script.TASK == "homography":
        return listed(H=answer["H"], confidence=answer["confidence"])
    if script.TASK == "shape":
        return listed(points_mm=answer["points_mm"][::10])
    segments = answer["annotations"][0]["segments_info"]
    areas = [[segment["area"] for segment in segments if segment["category_id"] == kind] for kind in (1, 2)]
    return listed(counts=list(map(len, areas)), areas=list(map(sum, areas)))


@torch.no_grad()
def forward(script, ckpt, inputs):
    """The network's own output, where predict may hide it: behind a search for H, 8 bits or thresholds."""
    if script.TASK in ("harmonizer", "shape"):
        return {}
    model, cfg = load(script, ckpt)
    if script.TASK == "interp":  # frames so unlike each other that every flow and mask shows
        frames = torch.stack([pixels(inputs / f"unlike/{i}.png") for i in range(4)])[None] / 255
        frame = model.backbone(frames, torch.full((1, 1, 1, 1), 0.5))[0]
        return listed(levels=255 * frame[:, 13::32, 18::32])
    image, target = (pixels(inputs / name)[None] / 255 for name in ("frames/0.png", "target.png"))
    if script.TASK == "homography":
        H = model(image[..., : cfg.size, : cfg.size], target[..., : cfg.size, : cfg.size])[-1].H[0].double()
        corners = torch.tensor([[x, y, 1] for y in (0, cfg.size) for x in (0, cfg.size)]).double()
        moved = corners @ H.T
        return listed(corner_shifts=moved[:, :2] / moved[:, 2:] - corners[:, :2])  # H, in pixels
    if cfg.stage == 1:
        return listed(probabilities=blocks(model.dense(image[..., :56, :56], 28, 28), 2))
    logits, centre, offset = (blocks(maps[0], 2) for maps in model(image[..., :56, :56]))
    return listed(logits=logits, centre=centre, offset=offset)


def load(script, ckpt):
    if hasattr(script, "load"):
        return script.load(ckpt)
    state = torch.load(ckpt, weights_only=True)  # release 0.1 has no `load`
    cfg = script.Config(**state["config"])
    model = script.build_model(cfg, state["facts"], pretrained=False).eval()
    model.load_state_dict(state["model"])
    return model, cfg


def pixels(path):
    """[3, H, W] in 0..255."""
    with Image.open(path) as image:
        return torch.tensor(np.array(image.convert("RGB"))).permute(2, 0, 1).float()


def blocks(maps, side):
    return torch.nn.functional.adaptive_avg_pool2d(maps, side)


def listed(**arrays):
    return {name: [float(f"{x:.6g}") for x in np.ravel(np.asarray(array))] for name, array in arrays.items()}
