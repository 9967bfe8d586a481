"""Speed and memory of the five scripts, on generated data, with OpenCV timed beside them. About 25 minutes.

    python bench.py [task ...]            # trains each default once, in a temporary folder
    python bench.py loaders [task ...]    # only the loaders of the _gpu presets
    python bench.py hd                    # only slow motion at 1080p and 4K, beside release 0.2 from git

It uses a GPU if there is one. Nothing else should be running. Figures: docs/results.md.
"""

import contextlib
import dataclasses
import functools
import importlib
import io
import json
import os
import platform
import shutil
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
from unittest import mock

import cv2
import numpy as np
import torch
from torch.utils.data import default_collate

import configurator
import data
import models
import toolbox.cache
from toolbox.files import write_text
from toolbox.rig import MOSS_RIG, straight_robot
from toolbox.video import write_video

ROOT = Path(__file__).resolve().parent
CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU
# A child inherits its parent's peak memory, so a small process in between does the measuring.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The median, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        work()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def run(task: str, *flags: str, ranks: int = 0) -> tuple[float, dict]:
    """Peak memory in GB, and the script's JSON line. With `ranks`, under torchrun at one thread each."""
    command = [sys.executable]
    environment = dict(os.environ)
    if ranks:
        command += ["-m", "torch.distributed.run", f"--nproc_per_node={ranks}", "--master_addr=127.0.0.1"]
        environment["OMP_NUM_THREADS"] = "1"
    command += [str(ROOT / f"train_{task}.py"), *flags]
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
    flags = ["--max_samples=4", "--max_minutes=0.25", "--log_every=5"]
    if task == "panoptic":
        flags.append("--views=1")
    with tempfile.TemporaryDirectory() as folder:
        run(task, *flags, f"--out_dir={folder}", ranks=ranks)
        return statistics.median(row["samples_per_s"] for row in train_rows(folder))


def predict_peak(task: str, *flags: str) -> str:
    peak, _ = run(task, "--mode=predict", f"--out_dir={task}", f"--output={task}-result", *flags)
    return f"{peak:.2f} GB"


def picture(height: int, width: int, time: float = 0) -> np.ndarray:
    side = min(max(height, width), 1000)
    image, _ = data.draw_scene(data.make_scene(1, side), side, time)
    return data.cover(image, height, width)


def harmonizer(script: ModuleType, model: torch.nn.Module, cfg: Any) -> tuple[float, dict]:
    small = picture(256, 256)
    mask = np.pad(np.full((128, 128), 255, np.uint8), 64)
    one_image = seconds(lambda: script.harmonize(model, cfg, small, mask))

    frame = picture(2160, 3840)
    everywhere = data.whole_mask(frame)
    arguments = torch.full((1, len(models.ALL_FILTERS)), 0.2, device=DEVICE)
    filters = seconds(lambda: models.harmonize(frame, everywhere, arguments))

    data.write_image(Path("large.jpg"), picture(2832, 4256))
    data.write_image(Path("large_mask.png"), data.resize(mask, 2832, 4256))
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
    # The search stops sooner the better its features are, so whole photos are timed with the shipped weights.
    register = functools.partial(script.register, *script.load("pretrained", DEVICE.type))
    patch = picture(128, 128)
    first = picture(700, 1000)
    figures: dict[str, float | str] = {}
    for name, degrees, zoom in (("upright", 4, 1.05), ("turned by 70 degrees", 70, 1.5)):
        second = cv2.warpAffine(first, cv2.getRotationMatrix2D((400, 300), degrees, zoom), (1000, 700))
        figures[f"a 1000x700 pair, {name}"] = seconds(functools.partial(register, first, second))
        figures[f"SIFT + MAGSAC, {name}"] = seconds(functools.partial(sift, first, second))
    unrelated = data.cover(data.draw_scene(data.make_scene(2, 1000), 1000)[0], 700, 1000)
    figures["refusing an unrelated 1000x700 pair"] = seconds(functools.partial(register, first, unrelated))

    wide = picture(5800, 13000)
    data.write_image(Path("left.jpg"), wide[:, :8640])
    data.write_image(Path("right.jpg"), wide[:, -8640:])
    flags = ["--input=left.jpg", "--target=right.jpg", "--canvas"]
    figures["peak memory for two photos of 50 megapixels, with a canvas"] = predict_peak("homography", *flags)
    return seconds(lambda: script.register(model, cfg, patch, patch)), figures


def dis_middle(flow: Any, a: np.ndarray, b: np.ndarray) -> None:
    """The peer's work for one frame: OpenCV's DIS flow both ways, and two warps."""
    grey_a = cv2.cvtColor(a, cv2.COLOR_RGB2GRAY)
    grey_b = cv2.cvtColor(b, cv2.COLOR_RGB2GRAY)
    grid = models.pixel_grid(a.shape[0], a.shape[1], torch.zeros(0)).numpy()
    for image, start, end in ((a, grey_b, grey_a), (b, grey_a, grey_b)):
        places = grid + flow.calc(start, end, None) / 2
        cv2.remap(image, places, None, cv2.INTER_LINEAR)  # type: ignore[call-overload]


def interp(script: Any, model: Any, cfg: Any) -> tuple[float, dict]:
    images = [picture(256, 448, time) for time in range(4)]
    hd_images = [picture(720, 1280, time) for time in range(4)]
    eighths = [i / 8 for i in range(1, 8)]
    inbetween = functools.partial(script.inbetween, model)
    adapting = dataclasses.replace(cfg, inner_steps=1, support_size=512)
    flow = cv2.DISOpticalFlow.create(2)  # the medium preset
    for i in range(2):
        data.write_image(Path(f"4k/{i}.jpg"), picture(2160, 3840, i))
    for count in (15, 150):
        timed = ((Fraction(i, 24), np.roll(images[0], 3 * i, 1)) for i in range(count))
        write_video(Path(f"{count}.mp4"), timed, Fraction(24), like=None)
    return seconds(lambda: inbetween(cfg, images), 50), {
        "a 448x256 frame, adapted": seconds(lambda: inbetween(adapting, images)),
        "the same frame with DIS": seconds(lambda: dis_middle(flow, images[1], images[2])),
        "a 720p gap at factor 2": seconds(lambda: inbetween(cfg, hd_images)),
        "a 720p gap at factor 8": seconds(lambda: inbetween(cfg, hd_images, eighths), 3),
        "a 4K pair": predict_peak("interp", "--input=4k"),
        "a 448x256 video of 15 frames": predict_peak("interp", "--input=15.mp4", "--output=a.mp4"),
        "the same of 150 frames": predict_peak("interp", "--input=150.mp4", "--output=b.mp4"),
    }


_HD_GAP = """
import time, numpy, data, train_interp
data.keep_freed_memory()
model, cfg = train_interp.load()
images = list(numpy.load("hd.npy"))
began = time.process_time()
train_interp.inbetween(model, cfg, images, [i / 8 for i in range(1, 8)])
print(time.process_time() - began)
"""


def _slow_motion_costs(root: Path) -> list[float]:
    """With the code and weights at `root`, on one thread: CPU seconds of a gap and of a file, and GB at 4K."""

    def printed(*arguments: str) -> str:
        environment = os.environ | {"PYTHONPATH": str(root), "OMP_NUM_THREADS": "1"}
        return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)

    predict = [str(root / "train_interp.py"), "--mode=predict", "--device=cpu"]
    gap = float(printed("-c", _HD_GAP))
    before = os.times()
    printed(*predict, "--input=hd.mp4", "--output=slow.mp4", "--factor=8")
    after = os.times()
    file = after.children_user + after.children_system - before.children_user - before.children_system
    peak = int(printed("-c", PEAK, sys.executable, *predict, "--input=4k.mp4", "--output=slow.mp4")) / 1e9
    return [gap, file, peak]


def _compare_slow_motion() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        subprocess.run(["git", "-C", ROOT, "archive", f"--output={folder}/release.tar", "8fd3c5e"], check=True)
        shutil.unpack_archive("release.tar", "release")
        images = [picture(1080, 1920, time) for time in range(4)]
        np.save("hd.npy", images)
        for name, frames in (("hd.mp4", images), ("4k.mp4", [data.resize(image, 2160, 3840) for image in images[:3]])):
            timed = ((Fraction(i, 24), frame) for i, frame in enumerate(frames))
            write_video(Path(name), timed, Fraction(24), like=None)
        costs = zip(_slow_motion_costs(Path(folder, "release")), _slow_motion_costs(ROOT))
        names = ["a 1080p gap at factor 8, CPU s", "four such frames from file to file, CPU s", "a 4K video, GB"]
        print("| what | release 0.2 | now | ratio |\n|---|---|---|---|")
        for name, (old, new) in zip(names, costs):
            print(f"| {name} | {old:.2f} | {new:.2f} | {old / new:.1f} |")


def panoptic_step_seconds(script: ModuleType, cfg: Any) -> float:
    """One training step on one sample, whose features are cached after the first."""
    with contextlib.redirect_stderr(io.StringIO()):
        train_set, _, facts = script.load_data(cfg)
    model = script.build_model(cfg, facts, False).to(DEVICE)
    objective = script.Objective(model, cfg)
    optimizer = script.build_optimizer(model, cfg)
    batch = default_collate([script.Samples(train_set, cfg)[0]])
    batch = {key: value.to(DEVICE) if torch.is_tensor(value) else value for key, value in batch.items()}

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


def large_field_figures() -> str:
    """Predict with the shipped weights on 16 megapixels that hold about 6,000 nuclei, start-up included."""
    field = np.full((4000, 4000), 6, np.uint8)
    for x, y, radius, level in (
        np.random.default_rng(0).integers([0, 0, 5, 60], [4000, 4000, 10, 200], (6000, 4)).tolist()
    ):
        cv2.circle(field, (x, y), radius, (level,), -1)
    data.write_image(Path("field.png"), cv2.GaussianBlur(field, (0, 0), 1))
    began = time.perf_counter()
    peak, _ = run("panoptic", "--mode=predict", "--ckpt=pretrained", "--input=field.png", "--output=field")
    return f"{time.perf_counter() - began:.0f} s, {peak:.2f} GB"


def panoptic(script: Any, model: Any, cfg: Any) -> tuple[float, dict]:
    image = picture(256, 256)
    shipped, shipped_cfg = script.load("pretrained", DEVICE.type)
    wide = dataclasses.replace(cfg, mode="train", view=(448, 896), crop=0)
    published = dataclasses.replace(wide, detail=0, hidden=300, points=8192)
    return seconds(lambda: script.find_objects(model, cfg, image)), {
        "the same image with the shipped student": seconds(lambda: script.find_objects(shipped, shipped_cfg, image)),
        "16 megapixels with the shipped student": large_field_figures(),
        "a step on a cached 448x896 view, default heads": panoptic_step_seconds(script, wide),
        "the same with heads 300 wide and no U-Net": panoptic_step_seconds(script, published),
        "fusion of 30 instances at 1024x2048": fusion_seconds(),
    }


def shape(script: Any, model: Any, cfg: Any) -> tuple[float, dict]:
    frame = picture(720, 1280)
    each = seconds(lambda: script.sense_shape(model, cfg, frame), 200)
    return each, {"1280x720 frames at batch 1": f"{1 / each:.0f} a second"}


def write_like_the_real_set(task: str, root: Path) -> str:
    """Eight items in the layout, formats and sizes of the task's published data set. Returns that set's name."""
    if task == "harmonizer":
        photo = picture(2832, 4256)
        mask = np.zeros(photo.shape[:2], np.uint8)
        mask[700:2100, 1000:2600] = 255
        files = {"real_images/a{}.jpg": photo, "composite_images/a{}_1_1.jpg": photo, "masks/a{}_1.png": mask}
        name = "HAdobe5k, 12 megapixels"
    elif task == "homography":
        files = {"{}.jpg": picture(480, 640)}
        name = "COCO, 640x480"
    elif task == "interp":
        files = {f"sequences/0000{{}}/0001/im{time + 1}.png": picture(256, 448, time) for time in range(7)}
        write_text(root / "sep_trainlist.txt", "".join(f"0000{i}/0001\n" for i in range(8)))
        name = "Vimeo septuplets, 448x256"
    elif task == "panoptic":
        blocks = data.resize(np.arange(48, dtype=np.uint8).reshape(6, 8), 480, 640, nearest=True)
        files = {"images/{}.jpg": picture(480, 640), "classes/{}.png": blocks % 2 + 1, "instances/{}.png": blocks}
        write_text(root / "classes.txt", "1, ground, stuff\n2, block, thing\n")
        name = "COCO, 640x480"
    else:
        files = {"img/{}_0.png": picture(720, 1280)}
        rows = [f"{x},{y},{z}\n" for x, y, z in straight_robot(MOSS_RIG)]
        for i in range(8):
            write_text(root / f"state/{i}.csv", "".join(rows))
        name = "MoSS, 1280x720"
    for pattern, image in files.items():
        for i in range(8):
            data.write_image(root / pattern.format(i), image)
    return name


def loader_rates(task: str) -> dict[str, str]:
    """Samples/s of one worker of the _gpu preset, with nothing kept in memory, as on a data set that outgrows it."""
    script = importlib.import_module(f"train_{task}")
    root = Path(f"{task}-files")
    name = write_like_the_real_set(task, root)
    cfg = script.Config(**configurator.parse(script.Config, [str(ROOT / f"config/{task}_gpu.py"), f"--data={root}"]))
    with contextlib.redirect_stderr(io.StringIO()):
        train_set, _, _ = script.load_data(cfg)
    samples = script.Samples(train_set, cfg)

    def rate(count: int) -> str:
        took = seconds(lambda: default_collate([samples[i] for i in range(count)]), 3)
        return f"{count / took:.1f} samples/s"

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a worker
    with mock.patch.object(toolbox.cache, "CACHE_BYTES", 0):
        with mock.patch.dict(os.environ, NANOVISION_CACHE="unused", NANOVISION_CACHE_GB="0"):
            first = rate(4)
        later = rate(cfg.batch_size)
    torch.set_num_threads(threads)
    return {f"loader on {name}: first pass; later": f"{first}; {later}"}


def start_up(script: Any, count: int) -> str:
    """Time and memory to list a data set of `count` images, laid out so that every task can read it."""
    root = Path(f"many{count}")
    if not root.exists():
        for i in range(count):
            if i % 1000 == 0:  # a file's number of links is limited
                data.write_image(Path("seed.png"), np.zeros((32, 32), np.uint8))
                write_text(Path("seed.csv"), "0,0,0\n0,0,250\n")
                write_text(root / "classes.txt", "0, ground, stuff\n")
            for name in (f"images/{i}.png", f"images/{i}.csv", f"classes/{i}.png"):
                (root / name).parent.mkdir(exist_ok=True)
                (root / name).hardlink_to(Path(name).with_stem("seed").name)
    cfg = script.Config(data=str(root if script.TASK == "panoptic" else root / "images"))
    with contextlib.redirect_stderr(io.StringIO()):
        took = seconds(lambda: script.load_data(cfg), 1)
        tracemalloc.start()
        script.load_data(cfg)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return f"{took:.2f} s, {peak / 1e6:.0f} MB"


def two_ranks_against_one(task: str) -> str:
    if torch.cuda.device_count() == 1:
        return "one GPU"
    rates = [[rank_rate(task, ranks) for ranks in (1, 2)] for _ in range(2)]  # in turn, since speeds drift
    one, two = np.mean(rates, 0)
    return f"{two / one:.2f}"


def measure(task: str) -> tuple[list[str], dict]:
    """A row of the table, and the task's own figures."""
    script = importlib.import_module(f"train_{task}")
    began = time.perf_counter()
    peak, result = run(task, f"--out_dir={task}")
    minutes = (time.perf_counter() - began) / 60
    rows = train_rows(task)
    spent = [1 / row["samples_per_s"] for row in rows]  # seconds a sample
    idle = np.average([row["idle_share"] for row in rows], weights=spent)

    model, cfg = script.load(Path(task, "last.pt"), DEVICE.type)
    with torch.no_grad():
        each, extras = TASKS[task](script, model, cfg)
    extras["listing 3,000 images; and 30,000"] = "; ".join(start_up(script, count) for count in (3000, 30000))
    key = script.BEST_METRIC
    cells = [
        task,
        f"{key} {result[key]:.3g} ({result['baseline_' + key]:.3g})",
        f"{minutes:.1f}",
        f"{1 / np.mean(spent):.0f}",
        f"{100 * idle:.0f} %",
        two_ranks_against_one(task),
        f"{1000 * each:.0f}",
        f"{peak:.2f}",
    ]
    return cells, extras


TASKS = {task.__name__: task for task in (harmonizer, homography, interp, panoptic, shape)}


def describe_machine() -> str:
    matrix = torch.randn(2048, 2048, device=DEVICE)
    gflops = 2 * 2048**3 / seconds(lambda: matrix @ matrix) / 1e9
    processor = torch.cuda.get_device_name() if DEVICE.type == "cuda" else platform.machine()
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}, {gflops:.0f} GFLOP/s"


def main() -> None:
    if sys.argv[1:] == ["hd"]:
        return _compare_slow_motion()
    only_loaders = "loaders" in sys.argv[1:]
    tasks = [word for word in sys.argv[1:] if word != "loaders"] or list(TASKS)
    if unknown := set(tasks) - set(TASKS):
        sys.exit(f"{__doc__}\nunknown task {unknown.pop()!r}; the tasks are {', '.join(TASKS)}")
    data.keep_freed_memory()  # as the scripts do
    print(describe_machine())
    if not only_loaders:
        print("\n| task | score (baseline) | minutes | samples/s | idle | 2 ranks / 1 | predict, ms | peak GB |")
        print("|---" * 8 + "|")
    lines = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["NANOVISION_CACHE"] = str(Path(folder, "store"))
        for task in tasks:
            figures: dict = loader_rates(task)
            if not only_loaders:
                cells, own = measure(task)
                print("|", " | ".join(cells), "|", flush=True)
                figures |= own
            for name, value in figures.items():
                text = value if isinstance(value, str) else f"{value:.3f} s"
                lines.append(f"| {task} | {name} | {text} |")
    print("\n| task | what | measured |\n|---|---|---|", *lines, sep="\n")


if __name__ == "__main__":
    main()
