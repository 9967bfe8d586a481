"""Speed and memory of the five scripts, on generated data, with OpenCV timed beside them. About 25 minutes.

    python bench.py [task ...]

It trains each default once, in a temporary folder. Nothing else should be running. Figures: docs/speed.md.
"""

import contextlib
import dataclasses
import functools
import importlib
import io
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import default_collate

import data
import models

CPU, ROOT = torch.device("cpu"), Path(__file__).resolve().parent
# A child inherits its parent's peak memory, so a small process in between does the measuring.
PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == 'darwin' else 1024))"
)


def seconds(work: Callable[[], Any], repeats: int = 5) -> float:
    """The median, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def run(task: str, *flags: str, ranks: int = 0) -> tuple[float, dict]:
    """Peak memory in GB, and the script's JSON line. With `ranks`, under torchrun at one thread each."""
    torchrun = ["-m", "torch.distributed.run", f"--nproc_per_node={ranks}", "--master_addr=127.0.0.1"]
    command = [sys.executable, *torchrun * bool(ranks), str(ROOT / f"train_{task}.py"), "--device=cpu", *flags]
    environment = os.environ | ({"OMP_NUM_THREADS": "1"} if ranks else {})
    done = subprocess.run([sys.executable, "-c", PEAK, *command], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    *printed, peak = done.stdout.splitlines()
    return int(peak) / 1e9, json.loads(printed[-1]) if printed else {}


def train_rows(folder: str) -> list[dict]:
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["split"] == "train"]


def rank_rate(task: str, ranks: int) -> float:
    """Samples/s on a few items, so that filling the caches does not count."""
    few = ["--max_samples=4", "--views=1"] if task == "panoptic" else ["--max_samples=4"]
    with tempfile.TemporaryDirectory() as folder:
        run(task, *few, "--max_minutes=0.25", "--log_every=5", f"--out_dir={folder}", ranks=ranks)
        return statistics.median(row["samples_per_s"] for row in train_rows(folder))


def predict_peak(task: str, *flags: str) -> str:
    return f"{run(task, '--mode=predict', f'--out_dir={task}', f'--output={task}-result', *flags)[0]:.2f} GB"


def picture(height: int, width: int, time: float = 0) -> np.ndarray:
    side = min(max(height, width), 1000)
    return data.cover(data.draw_scene(data.make_scene(1, side), side, time)[0], height, width)


def harmonizer(script: ModuleType, model: torch.nn.Module, cfg: Any) -> tuple[float, dict]:
    small = picture(256, 256)
    mask = data.whole_mask(small)
    one_image = seconds(lambda: models.harmonize(small, mask, script.image_arguments(model, small, mask, cfg, CPU)))

    frame = picture(2160, 3840)
    everywhere = data.whole_mask(frame)
    arguments = torch.full((1, 6), 0.2)
    filters = seconds(lambda: models.harmonize(frame, everywhere, arguments))

    large = picture(2832, 4256)
    data.write_image(Path("large.jpg"), large)
    data.write_image(Path("large_mask.png"), data.whole_mask(large))
    peak = predict_peak("harmonizer", "--input=large.jpg", "--mask=large_mask.png")
    return one_image, {"filters on a whole 4K frame": filters, "predicting 12 megapixels": peak}


def sift(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """SIFT, a ratio test of 0.8, and MAGSAC at 3 px. The identity if that fails."""
    here, ours = cv2.SIFT.create().detectAndCompute(first, None)
    there, theirs = cv2.SIFT.create().detectAndCompute(second, None)
    if len(here) == 0 or len(there) < 2:
        return np.eye(3)
    matches = []
    for best, runner_up in cv2.BFMatcher().knnMatch(ours, theirs, k=2):
        if best.distance < 0.8 * runner_up.distance:
            matches.append((here[best.queryIdx].pt, there[best.trainIdx].pt))
    if len(matches) < 4:
        return np.eye(3)
    points = np.array(matches)  # [N, 2 images, 2]
    H, _ = cv2.findHomography(points[:, 0], points[:, 1], cv2.USAC_MAGSAC, 3.0)
    return np.eye(3) if H is None else H


def homography(script: ModuleType, model: torch.nn.Module, cfg: Any) -> tuple[float, dict]:
    align = functools.partial(script.align, model, cfg=cfg, device=CPU)
    patch = picture(128, 128)
    first = picture(700, 1000)
    turned = cv2.warpAffine(first, cv2.getRotationMatrix2D((500, 350), 70, 1.5), (1000, 700))
    return seconds(lambda: align(patch, patch)), {
        "a 1000x700 pair, turned by 70 degrees": seconds(lambda: align(first, turned)),
        "the same with SIFT + MAGSAC": seconds(lambda: sift(first, turned)),
    }


def dis_middle(flow: Any, a: np.ndarray, b: np.ndarray) -> None:
    """The peer's work for one frame: OpenCV's DIS flow both ways, and two warps."""
    grey_a = cv2.cvtColor(a, cv2.COLOR_RGB2GRAY)
    grey_b = cv2.cvtColor(b, cv2.COLOR_RGB2GRAY)
    grid = models.pixel_grid(*a.shape[:2], torch.zeros(0)).numpy()
    for image, start, end in ((a, grey_b, grey_a), (b, grey_a, grey_b)):
        places = grid + flow.calc(start, end, None) / 2
        cv2.remap(image, places, None, cv2.INTER_LINEAR)  # type: ignore[call-overload]


def middle_frame(script: Any, model: Any, frames: torch.Tensor, cfg: Any) -> torch.Tensor:
    return script.render(model, script.scene_weights(model, frames, cfg), frames, 0.5, cfg)


def interp(script: Any, model: Any, cfg: Any) -> tuple[float, dict]:
    images = [picture(256, 448, time) for time in range(4)]
    frame = functools.partial(middle_frame, script, model, script.stack_frames(images, CPU))
    adapting = dataclasses.replace(cfg, inner_steps=1, support_size=512)
    flow = cv2.DISOpticalFlow.create(2)  # the medium preset
    for i in range(2):
        data.write_image(Path(f"4k/{i}.jpg"), picture(2160, 3840, i))
    for count in (15, 150):
        timed = ((Fraction(i, 24), np.roll(images[0], 3 * i, 1)) for i in range(count))
        data.write_video(Path(f"{count}.mp4"), timed, Fraction(24), like=None)
    return seconds(lambda: frame(cfg), 50), {
        "a 448x256 frame, adapted": seconds(lambda: frame(adapting)),
        "the same frame with DIS": seconds(lambda: dis_middle(flow, images[1], images[2])),
        "a 4K pair": predict_peak("interp", "--input=4k"),
        "a 448x256 video of 15 frames": predict_peak("interp", "--input=15.mp4", "--output=a.mp4"),
        "the same of 150 frames": predict_peak("interp", "--input=150.mp4", "--output=b.mp4"),
    }


def panoptic_step_seconds(script: ModuleType, cfg: Any) -> float:
    """One training step on one sample, whose features are cached after the first."""
    train_set, _, facts = script.load_data(cfg)
    model = script.build_model(cfg, facts, False)
    objective = script.Objective(model, cfg)
    optimizer = script.build_optimizer(model, cfg)
    batch = default_collate([script.Samples(train_set, cfg)[0]])

    @torch.enable_grad()
    def step() -> None:
        objective(batch)["loss"].backward()
        optimizer.step()

    return seconds(step)


def fusion_seconds() -> float:
    """30 overlapping discs in a frame of Cityscapes' size."""
    classes = np.zeros((1024, 2048), np.uint8)
    interior = np.ones((1024, 2048), np.uint8)
    for x, y, radius in np.random.default_rng(0).integers([0, 400, 30], [2048, 800, 90], (30, 3)).tolist():
        cv2.circle(classes, (x, y), radius, (1,), -1)
        cv2.circle(interior, (x, y), radius, (1,), -1)
        cv2.circle(interior, (x, y), radius, (0,), 6)
    is_thing = np.array([False, True])
    return seconds(lambda: models.fuse(classes, interior > 0, is_thing, 500))


def panoptic(script: Any, model: Any, cfg: Any) -> tuple[float, dict]:
    image = picture(256, 256)
    small = dataclasses.replace(cfg, stage=2, backbone="none", view=(256, 256))
    student = script.build_model(small, {"categories": model.categories}, False).eval()
    wide = dataclasses.replace(cfg, view=(448, 896), crop=0)
    published = dataclasses.replace(wide, detail=0, hidden=300, points=8192)
    return seconds(lambda: script.segment(model, image, cfg, CPU)), {
        "the same image with an (untrained) student": seconds(lambda: script.segment(student, image, small, CPU)),
        "a step on a cached 448x896 view, default heads": panoptic_step_seconds(script, wide),
        "the same with the published heads": panoptic_step_seconds(script, published),
        "fusion of 30 instances at 1024x2048": fusion_seconds(),
    }


def shape(script: Any, model: Any, cfg: Any) -> tuple[float, dict]:
    frame = picture(720, 1280)

    def read_frame() -> None:
        view = data.robot_view(frame, "", (), True, cfg.size)
        script.sense(model, view, CPU)

    each = seconds(read_frame, 200)
    return each, {"1280x720 frames at batch 1": f"{1 / each:.0f} a second"}


def start_up(script: Any, count: int) -> str:
    """Time and memory to list a data set of `count` images, laid out so that every task can read it."""
    root = Path(f"many{count}")
    if not root.exists():
        for i in range(count):
            if i % 1000 == 0:  # a file's number of links is limited
                data.write_image(Path("seed.png"), np.zeros((32, 32), np.uint8))
                data.write_text(Path("seed.csv"), "0,0,0\n0,0,250\n")
                data.write_text(root / "classes.txt", "0, ground, stuff\n")
            for name in (f"images/{i}.png", f"images/{i}.csv", f"classes/{i}.png"):
                (root / name).parent.mkdir(exist_ok=True)
                (root / name).hardlink_to(Path(name).with_stem("seed").name)
    cfg = script.Config(data=str(root if script.TASK == "panoptic" else root / "images"))
    with contextlib.redirect_stderr(io.StringIO()):
        took = seconds(lambda: script.load_data(cfg), 1)
        tracemalloc.start()
        script.load_data(cfg)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{took:.2f} s, {peak / 1e6:.0f} MB"


def measure(task: str) -> tuple[list[str], dict]:
    """A row of the table, and the task's own figures."""
    script, began = importlib.import_module(f"train_{task}"), time.perf_counter()
    peak, result = run(task, f"--out_dir={task}")
    minutes, rows, key = (time.perf_counter() - began) / 60, train_rows(task), script.BEST_METRIC
    spent = [1 / row["samples_per_s"] for row in rows]
    idle = np.average([row["idle_share"] for row in rows], weights=spent)
    one, two = np.mean([[rank_rate(task, ranks) for ranks in (1, 2)] for _ in range(2)], 0)  # in turn: speeds drift

    state = script.read_checkpoint(Path(task, "last.pt"))
    cfg = script.Config(**state["config"])
    model = script.build_model(cfg, state["facts"], False).eval()
    model.load_state_dict(state["model"])
    script.set_up_device(cfg)
    with torch.no_grad():
        each, extras = TASKS[task](script, model, cfg)
    extras["listing 3,000 images; and 30,000"] = "; ".join(start_up(script, count) for count in (3000, 30000))
    cells = [task, f"{key} {result[key]:.3g} ({result['baseline_' + key]:.3g})", f"{minutes:.1f}"]
    cells += [f"{1 / np.mean(spent):.0f}", f"{100 * idle:.0f} %", f"{two / one:.2f}"]
    return [*cells, f"{1000 * each:.0f}", f"{peak:.2f}"], extras


TASKS = {task.__name__: task for task in (harmonizer, homography, interp, panoptic, shape)}


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(TASKS):
        sys.exit(f"{__doc__}\nunknown task {unknown.pop()!r}; the tasks are {', '.join(TASKS)}")
    matrix, extras = torch.randn(2048, 2048), []
    rate = 2 * 2048**3 / seconds(lambda: matrix @ matrix) / 1e9
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}, {rate:.0f} GFLOP/s\n")
    print("| task | score (baseline) | minutes | samples/s | idle | 2 ranks / 1 | predict, ms | peak GB |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for task in sys.argv[1:] or TASKS:
            cells, own = measure(task)
            print("|", " | ".join(cells), "|", flush=True)
            extras += [f"| {task} | {k} | {v if isinstance(v, str) else f'{v:.3f} s'} |" for k, v in own.items()]
        os.chdir(ROOT)
    print("\n| task | what | measured |\n|---|---|---|", *extras, sep="\n")


if __name__ == "__main__":
    main()
