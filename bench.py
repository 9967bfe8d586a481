"""Speed and memory of the five scripts, on generated data, with OpenCV timed beside them. About ten minutes.

    python bench.py [task ...]
    NANOVISION_SHARED=FOLDER python bench.py homography  # also on Oxford's photos, in FOLDER/data/planar

Training is each script's default, and one input is timed with the shipped weights. It uses a GPU if there is one.
Nothing else should be running. Figures: docs/results.md.
"""

import contextlib
import dataclasses
import functools
import importlib
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

import data
from toolbox.formats.images import cover, write_image
from toolbox.synthetic.scenes import draw_scene, make_scene

ROOT = Path(__file__).resolve().parent
SHARED = os.environ.get("NANOVISION_SHARED")  # real data, as in the tests
OXFORD = Path(SHARED, "data/planar").resolve() if SHARED else None  # HPatches' layout
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A child inherits its parent's peak memory, so a small process in between does the measuring.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def median_time(work: Callable[[], object], repeats: int = 5) -> float:
    """In seconds, after one run to warm up. The work must end with its result on the CPU."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def seconds(work: Callable[[], object], repeats: int = 5) -> str:
    return f"{median_time(work, repeats):.3f} s"


def run(task: str, *flags: str, ranks: int = 0) -> float:
    """Run a script, and return its peak memory in GB. With `ranks`, under torchrun at one thread each."""
    command = [sys.executable]
    environment = dict(os.environ)
    if ranks:
        command += ["-m", "torch.distributed.run", f"--nproc_per_node={ranks}", "--master_addr=127.0.0.1"]
        environment["OMP_NUM_THREADS"] = "1"
    command += [str(ROOT / f"train_{task}.py"), *flags]
    done = subprocess.run([sys.executable, "-c", PEAK, *command], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return int(done.stdout.splitlines()[-1]) / 1e9


def training_rate(task: str, ranks: int) -> float:
    """Samples/s on one item, so that decoding it and caching its features hardly count."""
    with tempfile.TemporaryDirectory() as folder:
        run(task, "--max_samples=1", "--max_minutes=0.4", "--log_every=5", f"--out_dir={folder}", ranks=ranks)
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    rates = [row["samples_per_s"] for row in rows if row["split"] == "train"]
    return statistics.median(rates[len(rates) // 2 :])


def predict_cost(task: str, *flags: str) -> str:
    """From file to file, start-up included."""
    began = time.perf_counter()
    peak = run(task, "--mode=predict", "--ckpt=pretrained", f"--output={task}", *flags)
    return f"{time.perf_counter() - began:.0f} s, {peak:.2f} GB"


def picture(height: int, width: int, time: float = 0, seed: int = 1) -> np.ndarray:
    side = min(max(height, width), 1000)
    image, _ = draw_scene(make_scene(seed, side), side, time)
    return cover(image, height, width)


def harmonizer(script: Any, model: Any, cfg: Any) -> dict[str, str]:
    small = picture(256, 256)
    mask = np.pad(np.full((128, 128), 255, np.uint8), 64)
    frame = picture(2160, 3840)
    everywhere = np.ones(frame.shape[:2], bool)
    _, names = script.harmonize(model, cfg, small, mask)
    arguments = dict.fromkeys(names, 0.2)
    write_image(Path("large.jpg"), picture(2832, 4256))
    write_image(Path("large_mask.png"), data.resize(mask, 2832, 4256))
    return {
        "a 256x256 composite": seconds(lambda: script.harmonize(model, cfg, small, mask)),
        "the filters on a 4K frame": seconds(lambda: script.harmonize(model, cfg, frame, everywhere, arguments)),
        "a file of 12 megapixels": predict_cost("harmonizer", "--input=large.jpg", "--mask=large_mask.png"),
    }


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


def time_against_sift(register: Callable, folder: Path) -> str:
    """Our time over SIFT's on one thread each: the median over the first pair of every scene."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    ratios = []
    for matrix in sorted(folder.glob("*/H_1_2")):
        first, second = map(data.read_image, data.list_files(matrix.parent)[:2])
        ours = median_time(functools.partial(register, first, second), 3)
        theirs = median_time(functools.partial(sift, first, second), 3)
        ratios.append(ours / theirs)
    torch.set_num_threads(threads)
    cv2.setNumThreads(-1)  # its default
    return f"{statistics.median(ratios):.2f} ({len(ratios)} pairs)" if ratios else f"no pairs in {folder}"


def homography(script: Any, model: Any, cfg: Any) -> dict[str, str]:
    register = functools.partial(script.register, model, cfg)
    first = picture(700, 1000)
    figures = {}
    for name, degrees, zoom in (("upright", 4, 1.05), ("turned by 70 degrees", 70, 1.5)):
        second = cv2.warpAffine(first, cv2.getRotationMatrix2D((400, 300), degrees, zoom), (1000, 700))
        figures[f"a 1000x700 pair, {name}"] = seconds(functools.partial(register, first, second))
        figures[f"SIFT + MAGSAC, {name}"] = seconds(functools.partial(sift, first, second))
    unrelated = picture(700, 1000, seed=2)
    figures["refusing an unrelated pair"] = seconds(functools.partial(register, first, unrelated))
    if OXFORD:
        figures["our time over SIFT's, on real photos"] = time_against_sift(register, OXFORD)

    wide = picture(5800, 13000)
    write_image(Path("left.jpg"), wide[:, :8640])
    write_image(Path("right.jpg"), wide[:, -8640:])
    flags = ["--input=left.jpg", "--target=right.jpg", "--canvas"]
    figures["two files of 50 megapixels, with a canvas"] = predict_cost("homography", *flags)
    return figures


def dis_middle(a: np.ndarray, b: np.ndarray) -> None:
    """The peer's work for one frame: OpenCV's DIS flow both ways, and two warps."""
    flow: Any = cv2.DISOpticalFlow.create(2)  # the medium preset
    grey_a = cv2.cvtColor(a, cv2.COLOR_RGB2GRAY)
    grey_b = cv2.cvtColor(b, cv2.COLOR_RGB2GRAY)
    rows, columns = np.indices(grey_a.shape, np.float32)
    for image, start, end in ((a, grey_b, grey_a), (b, grey_a, grey_b)):
        half = flow.calc(start, end, None) / 2
        cv2.remap(image, columns + half[..., 0], rows + half[..., 1], cv2.INTER_LINEAR)


def interp(script: Any, model: Any, cfg: Any) -> dict[str, str]:
    images = [picture(720, 1280, time) for time in range(4)]
    full_hd = [picture(1080, 1920, time) for time in range(4)]
    eighths = [i / 8 for i in range(1, 8)]
    inbetween = functools.partial(script.inbetween, model)
    adapting = dataclasses.replace(cfg, inner_steps=1)
    for moment in range(2):
        write_image(Path(f"4k/{moment}.jpg"), picture(2160, 3840, moment))
    return {
        "a 720p gap at factor 2": seconds(lambda: inbetween(cfg, images)),
        "the same, adapted to the scene": seconds(lambda: inbetween(adapting, images)),
        "the same with DIS": seconds(lambda: dis_middle(images[1], images[2])),
        "a 720p gap at factor 8": seconds(lambda: inbetween(cfg, images, eighths), 3),
        "a 1080p gap at factor 8": seconds(lambda: inbetween(cfg, full_hd, eighths), 1),
        "two 4K files": predict_cost("interp", "--input=4k"),
    }


def panoptic(script: Any, model: Any, cfg: Any) -> dict[str, str]:
    field = np.full((4000, 4000), 6, np.uint8)
    nuclei = np.random.default_rng(0).integers([0, 0, 5, 60], [4000, 4000, 10, 200], (6000, 4))
    for x, y, radius, level in nuclei.tolist():
        cv2.circle(field, (x, y), radius, (level,), -1)
    write_image(Path("field.png"), cv2.GaussianBlur(field, (0, 0), 1))
    corner = data.read_image(Path("field.png"))[:256, :256]
    return {
        "a 256x256 field": seconds(lambda: script.find_objects(model, cfg, corner)),
        "a file of 16 megapixels, with 6,000 nuclei": predict_cost("panoptic", "--input=field.png"),
    }


def shape(script: Any, model: Any, cfg: Any) -> dict[str, str]:
    frame = picture(720, 1280)
    return {"a 1280x720 frame": seconds(lambda: script.sense_shape(model, cfg, frame), 200)}


TASKS = {task.__name__: task for task in (harmonizer, homography, interp, panoptic, shape)}


def measure(task: str) -> dict[str, str]:
    figures = {"training, samples/s": f"{training_rate(task, ranks=0):.0f}"}
    if torch.cuda.device_count() != 1:  # or the second rank would have none
        figures["two ranks against one"] = f"{training_rate(task, ranks=2) / training_rate(task, ranks=1):.2f}"
    script = importlib.import_module(f"train_{task}")
    return figures | TASKS[task](script, *script.load("pretrained", DEVICE))


def main() -> None:
    tasks = sys.argv[1:] or list(TASKS)
    if unknown := set(tasks) - set(TASKS):
        sys.exit(f"{__doc__}\nunknown task {unknown.pop()!r}; the tasks are {', '.join(TASKS)}")
    data.keep_freed_memory()  # as the scripts do
    processor = torch.cuda.get_device_name() if DEVICE == "cuda" else platform.machine()
    print(f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| task | what | measured |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for task in tasks:
            for name, figure in measure(task).items():
                print(f"| {task} | {name} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
