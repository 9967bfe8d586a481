"""The data sets: their layouts, items, labels and samples. An image is uint8 RGB [H, W, 3].

Contents, each under a `# ----` banner:

    Batches                  a run's samples, and the workers that read them
    Decoded samples          kept on disk for one job
    Splits                   from --data and --val_data to training and validation items
    Runs                     a run's name and log, and the process that it lives in
    Clips                    frames in folders and videos, for homography and interpolation
    Harmonization            photos, masks and composites
    Homography               photos, pairs of them, and the draws that make a training pair
    Interpolation            clips and collages
    Panoptic segmentation    scenes, their labels, and views of them
    Shape                    labelled and simulated frames of a robot
"""

from __future__ import annotations

import collections
import contextlib
import csv
import ctypes
import functools
import hashlib
import io
import json
import math
import multiprocessing
import os
import pickle
import platform
import random
import re
import shutil
import signal
import sys
import threading
import time
import uuid
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from filelock import FileLock
from torch import Tensor
from torch.utils.data import DataLoader, default_collate
from tqdm import tqdm

import models
from configurator import UserError, read_preset, read_text
from models import (
    LEVELS,
    LINES,
    QUANTILES,
    SPOTS,
    constant,
    curve_length,
    full_precision,
    has_robots_length,
    jitter_colours,
    rig_from_facts,
    to_float,
    to_image,
)
from toolbox.formats.files import (
    VIDEO_SUFFIXES,
    BadFile,
    by_stem,
    check_replaceable,
    child,
    describe_folder,
    file_version,
    find_folder,
    if_present,
    list_files,
    names_in_line,
    read_json,
    read_list,
    read_matrix,
    replacing,
    sparing_users_files,
    split_folders,
    stable_order,
    stem_of,
    subfolders,
    visible_entries,
    walk,
    warn_of_skipped,
    write_text,
)
from toolbox.formats.images import (
    Levels,
    check_sizes,
    cover,
    hard_mask,
    is_deep,
    levels_of,
    read_ids,
    read_image,
    read_mask,
    resize,
    shrunk,
    to_bytes,
    write_image,
)
from toolbox.formats.labels import (
    BACKGROUND_NAMES,
    Category,
    Panoptic,
    from_maps,
    holds_classes,
    list_photos,
    look_up,
    pair_masks,
    read_instances,
    thing_flags,
    without_labels,
)
from toolbox.formats.messages import is_first_rank, some, warn_on_rank_0, warn_once
from toolbox.formats.outlines import VOID_NAME, Outlined, draw_outlines, read_export, refusing, single_objects
from toolbox.formats.tables import UNITS_PER_METRE, class_name, read_class_list, read_fibre_record, read_table
from toolbox.formats.video import frame_stamps, is_video, video_piece
from toolbox.synthetic import microscopy, robot
from toolbox.synthetic.collages import COLLAGE_SIDE, film_collage, film_page, limbs_mask, recoded
from toolbox.synthetic.robot import CURVE_POINTS, Rig
from toolbox.synthetic.scenes import SCENE_CLASSES, TRAIN_SEED, VAL_SEED, draw_scene, make_scene

# ---- Batches

Sampler = Callable[[int, int, np.random.Generator], dict]  # a step, a position in its batch and a generator to a sample


def draw_sample(sampler: Sampler, seed: int, batch_size: int, index: int) -> dict:
    """Sample number `index` of a run follows from the seed alone, whatever the ranks, workers and restarts."""
    global_seed = hash((seed, index)) % 2**32  # for torchvision's transforms and their like
    torch.default_generator.manual_seed(global_seed)
    np.random.seed(global_seed)
    random.seed(global_seed)
    rng = np.random.default_rng([seed, index])
    step, position = divmod(index, batch_size)
    for _ in range(200):  # after an unreadable file, draw again
        try:
            return sampler(step, position, rng)
        except BadFile as error:
            warn_once(f"left out: {error}")
    raise UserError("hardly any training file can be read")


def draw_batch(sampler: Sampler, seed: int, batch_size: int, count: int, first: int) -> dict:
    return default_collate([draw_sample(sampler, seed, batch_size, index) for index in range(first, first + count)])


def _ignore_stop_signals(worker: int) -> None:
    for number in STOP_SIGNALS:  # a rank must outlive a signal to save, and so must its loader
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def in_workers(work: Callable, items: Any, workers: int, pin: bool = False) -> Iterator[Iterator]:
    """work(item) for each item in order, with that many processes working ahead."""
    if multiprocessing.get_start_method() == "forkserver":  # Python 3.14's default: a stop signal would end the server
        multiprocessing.set_start_method("fork", force=True)
    options: dict = {"num_workers": workers, "pin_memory": pin, "worker_init_fn": _ignore_stop_signals}
    results = iter(DataLoader(items, batch_size=None, collate_fn=work, **options))
    try:
        yield results
    finally:
        if hasattr(results, "_shutdown_workers"):
            results._shutdown_workers()  # they ignore SIGTERM, so an exit would wait for them for ever


@contextlib.contextmanager
def load_batches(sampler: Sampler, cfg: Any, first_step: int, device: torch.device) -> Iterator[Iterator[dict]]:
    """This rank's micro-batches on its device, from `first_step` on. The ranks take them in turn."""
    rank = int(os.environ.get("RANK", 0))
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    pieces = ranks * cfg.grad_accum
    if cfg.batch_size % pieces:
        raise UserError(
            f"batch_size={cfg.batch_size} does not split into {ranks} ranks x {cfg.grad_accum} grad_accum; "
            f"--batch_size={pieces * math.ceil(cfg.batch_size / pieces)} would"
        )
    size = cfg.batch_size // pieces
    starts = range(first_step * cfg.batch_size + rank * size, cfg.max_steps * cfg.batch_size, ranks * size)
    work = functools.partial(draw_batch, sampler, cfg.seed, cfg.batch_size, size)

    def moved(batch: dict) -> dict:
        return {key: x.to(device, non_blocking=True) if torch.is_tensor(x) else x for key, x in batch.items()}

    with in_workers(work, starts, cfg.num_workers, pin=device.type == "cuda") as batches:
        yield map(moved, batches)


def attempt(work: Callable, item: object) -> Any:
    """The result, or the bad file that was met."""
    try:
        return work(item)
    except BadFile as error:
        return BadFile(str(error))  # without its traceback, which holds pictures


def until_bad_file(outcomes: Iterable, count: int) -> Iterator:
    """Pass on the results of `count` attempts. After a bad file, look through the rest, name all bad ones, and fail."""
    causes = []
    for outcome in outcomes:
        if isinstance(outcome, BadFile):
            causes.append(str(outcome))
        elif not causes:
            yield outcome
    if causes:
        first, *others = dict.fromkeys(causes)
        for cause in others:
            warn_once(cause)
        raise BadFile(f"{first} ({len(causes)} of {count} failed)" if count > 1 else first)


@contextlib.contextmanager
def read_ahead(read: Callable, items: list, workers: int) -> Iterator[Iterator]:
    """read(item) for each validation item."""
    with in_workers(functools.partial(attempt, read), items, workers) as outcomes:
        yield until_bad_file(progress(outcomes, total=len(items), desc="validation", leave=False), len(items))


def check_files(read: Callable, items: list, workers: int) -> None:
    with read_ahead(read, items, workers) as contents:
        for _ in contents:
            pass


# ---- Decoded samples

T = TypeVar("T")

FOLDER_VARIABLE = "NANOVISION_SAMPLES"  # set by sample_cache; loader workers inherit the environment
MOST_BYTES = 50e9
SPARE_BYTES = 5e9  # of the disk, for checkpoints
BLOCK_BYTES = 4096


@contextlib.contextmanager
def sample_cache(out: Path, kept: str) -> Iterator[None]:
    """Within, `stored` functions keep their results: in a private folder that goes with the job, or in `kept`."""
    folder = Path(kept or out / ".samples").absolute()
    is_ours = is_first_rank() and not kept  # rank 0 holds the run's lock
    if is_ours:
        shutil.rmtree(folder, ignore_errors=True)  # of a job that was killed
    if is_ours or kept:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    os.environ[FOLDER_VARIABLE] = str(folder)
    try:
        yield
    finally:
        del os.environ[FOLDER_VARIABLE]
        if is_ours:
            shutil.rmtree(folder, ignore_errors=True)
        if is_first_rank() and os.listdir(out) == [".lock"]:  # the run never began
            shutil.rmtree(out, ignore_errors=True)


def stored(function: Callable[..., T]) -> Callable[..., T]:
    """Remember a function's results while a training job lasts."""

    @functools.wraps(function)
    def remembered(*arguments: object) -> T:
        folder = os.environ.get(FOLDER_VARIABLE, "")
        if not os.path.isdir(folder):
            return function(*arguments)
        key = io.BytesIO()
        pickler = pickle.Pickler(key)
        pickler.fast = True  # equal arguments give equal bytes, also where they are not the same objects
        pickler.dump((function.__module__, function.__qualname__, arguments))
        path = Path(folder, hashlib.sha256(key.getvalue()).hexdigest())
        with contextlib.suppress(FileNotFoundError):
            return pickle.loads(path.read_bytes())
        value = function(*arguments)
        with contextlib.suppress(OSError):  # training goes on without the entry
            _keep(path, pickle.dumps(value))
        return value

    return remembered


def _keep(path: Path, content: bytes) -> None:
    with path.with_name("ledger").open("ab") as ledger:  # it grows by a byte for each block, which needs no lock
        if ledger.tell() * BLOCK_BYTES > MOST_BYTES or shutil.disk_usage(path.parent).free < SPARE_BYTES:
            return
        ledger.write(bytes(len(content) // BLOCK_BYTES + 1))
    partial = path.with_suffix(f".{os.urandom(8).hex()}")  # another process may be writing the same entry
    partial.write_bytes(content)
    partial.replace(path)


# ---- Splits

HOLD_OUT_ONE_IN = 10  # of the groups, where a data set has no validation split

Finder = Callable[[Path | None], tuple[list, list]]  # a folder's training and validation items; None: built-in data


def find_splits(find: Finder, name: str, may_be_video: bool) -> tuple[list, list]:
    if may_be_video and Path(name).is_file() and is_video(Path(name)):
        train, val = find(Path(name))
        if not train and not val:
            raise UserError(f"{name}: this video is too short to train or validate on")
        return train, val
    train, val = find(find_folder(name) if name else None)
    if not train and not val:
        found = describe_folder(Path(name))
        raise UserError(f"{name}: no data in a layout that this script reads (see its page under docs/); found {found}")
    return train, val


def hold_out(items: list, may_hold_out: Callable[[Any], bool]) -> tuple[list, list]:
    """Training and validation items. Those with one `group`, such as a photo or a clip, stay on one side."""
    groups = stable_order({item.group for item in items if may_hold_out(item)}, key=str)
    held_out = set(groups[: math.ceil(len(groups) / HOLD_OUT_ONE_IN)])
    train = [item for item in items if item.group not in held_out]
    val = [item for item in items if item.group in held_out]
    return train, val


def _found_in(name: str, items: list) -> str:
    """Such as "set: found 4 photos with masks". Each item tells its layout as `kind`, in the plural."""
    kinds = collections.Counter(getattr(item, "kind", "items") for item in items)
    return f"{name}: found " + " and ".join(f"{count} {kind}" for kind, count in kinds.items())


def say_found(cfg: Any, own: list, others: list, use: str) -> None:
    """The layouts and counts of --data and --val_data, and the `use` that is made of them, in one line."""
    parts = [_found_in(cfg.data, own) if cfg.data else "no --data, so the built-in data is used"] if own else []
    parts += [_found_in(cfg.val_data, others)] if others else []
    warn_on_rank_0("; ".join([*parts, use] if use else parts))


def load_splits(
    find: Finder, cfg: Any, may_hold_out: Callable[[Any], bool] = bool, may_be_video: bool = False
) -> tuple[list, list]:
    """The training and validation items that the settings ask for. `find` reads a folder, or one video file."""
    train: list = []
    val: list = []
    if cfg.mode == "train" or not cfg.val_data:
        train, val = find_splits(find, cfg.data, may_be_video)
    own = train + val
    if cfg.val_data:
        other_train, other_val = find_splits(find, cfg.val_data, may_be_video)
        val = other_val or other_train
    source = "for validation"
    if not val:
        train, val = hold_out(train, may_hold_out)
        source = "held out for validation"
    if cfg.max_samples:
        train = stable_order(train, key=lambda item: item.name)[: cfg.max_samples]
    use = f"{len(train)} for training, {len(val)} {source}" if own and cfg.data else ""
    say_found(cfg, own, val if cfg.val_data else [], use)
    if cfg.mode == "train" and not train:
        raise UserError(
            f"{cfg.data}: nothing is left to train on beside the validation set; add data or give --val_data"
        )
    return train, val


# ---- Runs

RELEASE = "0.4"  # in each checkpoint, for migrate.py
# Settings of every script that do not change what a run computes.
OPERATIONAL = {"mode", "out_dir", "ckpt", "max_minutes", "device", "compile", "num_workers", "cache_dir"}
OPERATIONAL |= {"log_every", "eval_every", "save_every", "keep_every", "input", "output"}
SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")  # Ctrl-C, kill, a closed terminal, a scheduler's warning
STOP_SIGNALS = tuple(getattr(signal, name) for name in SIGNAL_NAMES if hasattr(signal, name))  # Windows has two


def say(text: str) -> None:
    """A message for the user, once however many ranks there are."""
    if is_first_rank():
        tqdm.write(text, file=sys.stderr)


class LogLines:
    """Where a bar goes when stderr is a file: each redraw becomes a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)


def progress(items: Iterable | None = None, **options: Any) -> tqdm:
    """A bar with the time left, on the first rank. In a log file it stays out of short work and is seldom redrawn."""
    if not sys.stderr.isatty():
        options = {"file": LogLines(), "position": 0, "mininterval": 30, "maxinterval": 30, "delay": 5} | options
    return tqdm(items, disable=not is_first_rank(), **options)


def write_bytes(path: Path, content: bytes) -> None:
    """For a locked folder, as a run's is. Its one writer keeps one temporary name, so killed saves do not pile up."""
    with replacing(path, writer=path.stem) as partial:
        partial.write_bytes(content)


def plain(value: Any) -> Any:
    """Python's own numbers and lists in place of NumPy's and torch's, which would make a checkpoint unloadable."""
    if isinstance(value, dict):
        return {plain(key): plain(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(part) for part in value]
    return value.tolist() if hasattr(value, "tolist") else value


def to_json(value: object, indent: int | None = None) -> str:
    """With null for NaN and the infinities, which JSON lacks."""
    finite = json.loads(json.dumps(plain(value)), parse_constant=lambda name: None)
    return json.dumps(finite, indent=indent)


def write_json(path: Path, value: object) -> None:
    write_text(path, to_json(value, indent=1) + "\n")


def loaded_sources(script: Path) -> dict[str, bytes]:
    """The text of the script, and of each imported module that is ours or the user's, by its path for import."""
    sources = {script.name: script.read_bytes()}
    for name, module in sorted(sys.modules.items()):
        path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        package = name.partition(".")[0]
        is_library = package in sys.stdlib_module_names or {"site-packages", "dist-packages"} & set(path.parts)
        is_ours = package in ("configurator", "data", "migrate", "models", "toolbox")  # wherever it is installed
        if (is_ours or not is_library) and path.suffix == ".py" and path.is_file() and not name.endswith("main__"):
            ending = "/__init__.py" if path.name == "__init__.py" else ".py"
            sources[name.replace(".", "/") + ending] = path.read_bytes()
    return sources


def name_run(runs: Path, settings: dict, sources: dict[str, bytes]) -> Path:
    """runs/<presets>,<flags>-<hash of the settings and the source>. Only the hash finds it again."""
    content = repr((settings, sorted(sources.items())))
    digest = hashlib.sha256(content.encode()).hexdigest()[:10]
    keys = [word.partition("=")[0] for word in sys.argv[1:]]
    typed = [key.removeprefix("--").replace("-", "_") for key in keys]
    words = [Path(word).stem for word in typed if word.endswith(".py")]
    words += [f"{key}={Path(str(value)).name[:24]}" for key, value in settings.items() if key in typed]
    label = re.sub(r"[^\w=,.-]", "", ",".join(words), flags=re.ASCII)[:160] or "defaults"
    return min(runs.glob(f"*-{digest}"), default=runs / f"{label}-{digest}")


def digest_files(settings: dict) -> dict[str, str]:
    """A hash of the names and sizes of the files that each setting names; `data` and `val_data` share one.

    It holds no times, since a cluster copies its data anew for each job.
    """
    digests: dict = {}
    for key, name in settings.items():
        if key in ("init_from", "weights") or not isinstance(name, str) or not os.path.exists(name):
            continue
        root = Path(name)
        paths = [root]
        if root.is_dir():
            paths = [path for folder in walk(root) for path in sorted(visible_entries(folder)[0])]
        if Path.cwd().is_relative_to(root.resolve()):  # work in the data's folder leaves these there
            paths = [path for path in paths if path.suffix not in (".py", ".pyc", ".log", ".out", ".err", ".jsonl")]
        digest = digests.setdefault(key.removeprefix("val_"), hashlib.sha256())
        for path in filter(Path.is_file, paths):  # a link may lead nowhere
            digest.update(os.fsencode(f"{path.relative_to(root)} {path.stat().st_size}\n"))
    return {key: digest.hexdigest() for key, digest in digests.items()}


def only_checkpoint(runs: Path, out_dir: str, mode: str) -> str:
    """For eval and predict without --ckpt: the only checkpoint that can be meant. It is never a guess."""
    if out_dir:
        return str(Path(out_dir, "best.pt"))
    folders = sorted(path.parent for path in runs.glob("*/config.py"))
    if not folders:
        return "pretrained"
    choices = [str(if_present(folder / "best.pt") or folder / "last.pt") for folder in folders]
    settings = read_preset(str(folders[0] / "config.py"))
    knows_your_data = settings.get("data") or settings.get("rig")
    is_serious = choices[0].endswith("best.pt") and not settings.get("debug")
    if len(choices) == 1 and is_serious and (knows_your_data or mode == "eval"):
        return choices[0]
    raise UserError("say which weights to use: " + " or ".join(f"--ckpt={name}" for name in ["pretrained", *choices]))


@contextlib.contextmanager
def opening_checkpoint(path: Path) -> Iterator[None]:
    """Whatever is wrong with the file gets one line."""
    try:
        if zipfile.is_zipfile(path):  # torch wrote no archives before 1.6
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load does not look at the checksums
                    raise ValueError("damaged")
        yield
    except Exception as error:  # unpickling raises many kinds
        cause = getattr(error, "strerror", None) or "it is damaged, or no checkpoint"
        raise UserError(f"{path}: cannot be loaded ({cause})") from error


@contextlib.contextmanager
def writing_results(output: str, *data_folders: str) -> Iterator[None]:
    """For eval and predict: results stay out of the data, and replace only earlier results."""
    for folder in data_folders:
        if folder and output and Path(output).resolve().is_relative_to(Path(folder).resolve()):
            raise UserError(f"{output}: lies inside the data; choose another --output")
    with sparing_users_files():
        yield


def save_scores(folder: Path, items: list, rows: list[dict], facts: dict) -> None:
    """What eval leaves in its --output beside the predictions: one line for each of them, earlier ones included."""
    path = folder / "scores.jsonl"
    check_replaceable(path)
    earlier = path.read_text().splitlines() if path.exists() else []
    names = {item.name for item in items}
    lines = [row for row in map(json.loads, earlier) if row["name"] not in names]
    lines += [{"name": item.name} | row for item, row in zip(items, rows)]
    write_text(path, "".join(to_json(line) + "\n" for line in lines))


def as_preset(settings: dict) -> str:
    """A preset that repeats a run: in a folder of its own, and to its end."""
    return "".join(f"{key} = {value!a}\n" for key, value in settings.items() if key not in ("out_dir", "max_minutes"))


def picture_row(pictures: Sequence[np.ndarray], height: int = 160) -> np.ndarray:
    """The pictures side by side at one height. A panorama is squeezed to four times that."""
    resized = []
    for picture in pictures:
        width = height * picture.shape[1] // picture.shape[0]
        resized.append(resize(picture, height, np.clip(width, 1, 4 * height)))
    return np.hstack(resized)


def titled_row(pictures: dict[str, np.ndarray], height: int = 160) -> np.ndarray:
    """The pictures side by side at one height, each under its title."""
    from PIL import Image, ImageDraw

    columns = []
    for title, picture in pictures.items():
        resized = picture_row([picture], height)
        banner = Image.new("RGB", (resized.shape[1], 24), "black")
        ImageDraw.Draw(banner).text((4, 4), title, "white", font_size=14)
        columns.append(np.vstack([np.array(banner), resized]))
    return np.hstack(columns)


def stack_rows(rows: Sequence[np.ndarray]) -> np.ndarray:
    """The rows one below another, each with a black line under it and black to its right."""
    widest = max(row.shape[1] for row in rows)
    padded = []
    for row in rows:
        right = widest - row.shape[1]
        padded.append(np.pad(row, ((0, 2), (0, right), (0, 0))))
    return np.vstack(padded)


class Log(contextlib.AbstractContextManager):
    """On rank 0: config.py and the source, and then the bar, metrics.jsonl, TensorBoard's events and preview.png."""

    def __init__(self, out: Path, step: int, history: list, settings: dict, sources: dict, metric: str) -> None:
        self.out = out
        self.batch_size = settings["batch_size"]
        self.board: Any = None
        if is_first_rank():
            write_text(out / "config.py", as_preset(settings))
            self._copy_source(sources, step)
            self._drop_rows_after(step, history)
            self._open_board(step, settings, metric)
        self.bar = progress(total=settings["max_steps"], initial=step)
        self.recent: list[dict] = []  # the figures of each finite step since the last row
        self.since = time.monotonic()

    def _copy_source(self, sources: dict[str, bytes], step: int) -> None:
        folder = self.out / "source"
        copied = [name for name in sources if (folder / name).exists()]
        if any((folder / name).read_bytes() != sources[name] for name in copied):
            folder = self.out / f"source-from-step-{step}"
            say(f"the source has changed since this run began; the new one is kept in {folder}")
        for name, text in sources.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text)

    def _drop_rows_after(self, step: int, history: list[dict]) -> None:
        """A job that was killed has logged more than its checkpoint holds."""
        scored = {row["step"] for row in history}
        with (self.out / "metrics.jsonl").open("a+b") as file:
            file.seek(0)
            length = 0
            for line in file:
                row = json.loads(line) if line.endswith(b"\n") else {"step": math.inf}
                if row["step"] > step or (row["split"] == "val" and row["step"] not in scored):
                    break
                length += len(line)
            file.truncate(length)

    def _open_board(self, step: int, settings: dict, metric: str) -> None:
        from torch.utils.tensorboard import SummaryWriter
        from torch.utils.tensorboard.summary import hparams

        self.board = SummaryWriter(str(self.out), purge_step=step + 1)
        cells = {key: value if isinstance(value, (int, float)) else str(value) for key, value in settings.items()}
        for summary in hparams(cells, {f"val/{metric}": 0}):  # add_hparams would start a second run beside this one
            self.board.file_writer.add_summary(summary)

    def add(self, figures: dict[str, float]) -> None:
        self.bar.update()
        if math.isfinite(sum(figures.values())):
            self.recent.append(figures)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Time spent in here does not count against the speed of training."""
        began = time.monotonic()
        yield
        self.since += time.monotonic() - began

    def write_means(self, step: int, **others: float) -> None:
        if self.recent:
            means = {key: float(np.mean([row[key] for row in self.recent])) for key in self.recent[-1]}
            means["samples_per_s"] = len(self.recent) * self.batch_size / (time.monotonic() - self.since)
            self.write("train", step, means | others)
            self.bar.set_postfix(loss=means["loss"], refresh=False)
        self.recent = []
        self.since = time.monotonic()

    def write(self, split: str, step: int, values: dict, preview_rows: Sequence[np.ndarray] = ()) -> None:
        if not self.board:
            return
        with (self.out / "metrics.jsonl").open("a") as file:
            print(to_json({"step": step, "split": split} | values), file=file)
        for key, value in values.items():
            if isinstance(value, (int, float)):
                self.board.add_scalar(f"{split}/{key}", value, step)
        if preview_rows:
            preview = stack_rows(preview_rows)
            self.board.add_image("preview", preview, step, dataformats="HWC")
            write_image(self.out / "preview.png", preview)
        self.board.flush()

    def __exit__(self, *_: object) -> None:
        self.bar.close()
        if self.board:
            self.board.close()


def meet_ranks(device: torch.device) -> dist.Store:
    """Where the ranks leave their addresses. torchrun's store outlives a restart, so each start has its own keys.

    Its count of restarts would not do, as only the machine that failed counts one. So rank 0 names the start, and tells
    it to each rank that calls. The calls of ranks that have died go unconfirmed.
    """
    # Imported later, as an optimiser would, this keeps the process group in its default arguments. The group's threads
    # would then outlive it, and now and then abort the process as Python exits.
    import torch.distributed.nn  # noqa: F401

    store, rank, world = next(dist.rendezvous("env://"))
    start = uuid.uuid4().hex
    if rank > 0:
        store.set(f"call/{rank}", start)
        start = store.get(f"answer/{start}").decode()  # waits for it
        store.add(f"confirmed/{start}", 1)
    while rank == 0 and store.add(f"confirmed/{start}", 0) < world - 1:
        for other in range(1, world):
            caller = store.get(f"call/{other}").decode()
            store.set(f"answer/{caller}", start)
        time.sleep(0.05)
    if store.compare_set(f"device/{start}", "", device.type).decode() != device.type:  # the first to come sets it
        raise UserError("only some of the machines have a usable GPU for each rank; --device=cuda names the others")
    return dist.PrefixStore(start, store)


def point_to_gpu_preset(task: str, mode: str) -> None:
    preset = f"config/{task}_gpu.py"
    has_preset = any(word.endswith(".py") for word in sys.argv[1:])
    if mode == "train" and not has_preset and (Path(__file__).parent / preset).exists():
        say(f"the defaults are sized for a laptop; {preset} is made for GPUs")


def _on_stop_signals(handler: Callable) -> None:
    for number in STOP_SIGNALS:
        under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, handler)


def stop_on_signals() -> threading.Event:
    stop = threading.Event()
    _on_stop_signals(lambda *_: stop.set())
    return stop


def keep_freed_memory() -> None:
    """Tell the C library not to hand memory back after each step: the page faults cost a quarter of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 1 << 25)  # M_MMAP_THRESHOLD


class Unbreakable:
    """A stream for messages. If its reader goes away, as a closed terminal or pipe does, they go nowhere."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> None:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())


def _report_thread_crash(crash: threading.ExceptHookArgs) -> None:
    if not type(crash.thread).__module__.startswith("tensorboard"):  # its writer hands its error to our thread
        threading.__excepthook__(crash)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """A script's whole life. What the user can mend ends it with one line, unless --debug is on."""
    keep_freed_memory()
    threading.excepthook = _report_thread_crash
    _on_stop_signals(signal.default_int_handler)  # as Ctrl-C, so that partial files are removed
    stderr: Any = Unbreakable(sys.stderr or io.StringIO())  # None if the process began without one
    try:
        with contextlib.redirect_stderr(stderr):
            yield
    except KeyboardInterrupt:
        sys.exit("interrupted")
    except Exception as error:
        if torch.is_anomaly_enabled() or not one_line(error):
            raise
        sys.exit(f"error: {one_line(error)}")


def one_line(error: Exception) -> str:
    """The cause of an error in the user's terms. Empty for a bug, which keeps its traceback."""
    text = str(error).strip().rpartition("UserError: ")[2]  # a loader worker's error comes wrapped in its traceback
    first_line = text.partition("\n")[0]
    if isinstance(error, (UserError, OSError)):
        return first_line
    is_runtime = isinstance(error, RuntimeError)
    lacks_memory = re.search("out of memory|can't allocate memory|bad_alloc", text)
    if isinstance(error, MemoryError) or (is_runtime and lacks_memory):
        return "out of memory; use smaller pictures, tiles or batches (--grad_accum splits a batch)"
    if is_runtime and "derivative for aten::grid_sampler_2d_backward" in text:
        return f"torch {torch.__version__} cannot differentiate a warp twice; upgrade it, or leave out --second_order"
    if is_runtime and "NCCL" in text:
        return " ".join(text.partition("Exception raised from")[0].split())  # its cause comes on a later line
    if is_runtime and "gloo" in text:
        return f"lost contact with another rank ({first_line})"
    return ""


# ---- Clips
# Interpolation trains on them, and so may homography.

PIECE_FRAMES = 16  # a video is cut into pieces this long, which are quick to decode


class Clip(NamedTuple):
    name: str
    group: str  # clips of one group stay on one side of a split
    source: tuple[Path, ...] | Path | int  # frames, a video file, or a built-in scene
    frames: range  # which of the source's frames
    kind: str = "clips in folders of frames"  # in the message that counts what was found
    target: int = 0  # in a validation item, the place of the frame to predict
    stamp: int = 0  # of a video's piece, the timestamp at which it starts
    level: str = ""  # of SNU-FILM, whose levels are also scored apart


def video_clips(path: Path, root: Path) -> list[Clip]:
    """A video's pieces, found without decoding it."""
    try:
        stamps = frame_stamps(path)
    except BadFile:
        stamps = [0] * PIECE_FRAMES  # named when it is read, like any other bad file
    name = path.relative_to(root).as_posix().replace("/", "_")
    clips = []
    for start in range(0, len(stamps), PIECE_FRAMES):
        length = min(PIECE_FRAMES, len(stamps) - start)
        clips.append(Clip(f"{name}_{start}", name, path, range(length), "pieces of video", stamp=stamps[start]))
    return clips


def clips_below(root: Path) -> list[Clip]:
    """Every folder of frames and every video."""
    clips = []
    photos = set(list_photos(root))  # without masks and their like
    for folder in walk(root):
        name = folder.relative_to(root).as_posix().replace("/", "_").lstrip(".") or "clip"
        frames = [path for path in list_files(folder) if path in photos and not is_video(path)]  # as a GIF may be
        clips.append(Clip(name, name, tuple(frames), range(len(frames))))
        for path in filter(is_video, list_files(folder, VIDEO_SUFFIXES)):
            clips += video_clips(path, root)
    return [clip for clip in clips if len(clip.frames) > 1]


def vimeo_clips(root: Path, split: str) -> list[Clip]:
    """Septuplets if they are listed, or else triplets."""
    prefix, count = ("sep", 7) if (root / f"sep_{split}list.txt").exists() else ("tri", 3)
    listing = root / f"{prefix}_{split}list.txt"
    clips = []
    for line in read_list(listing) if listing.exists() else []:
        frames = tuple(root / "sequences" / line / f"im{i + 1}.png" for i in range(count))
        video = line.split("/")[0]
        clips.append(Clip(line.replace("/", "_"), video, frames, range(count), "clips of Vimeo-90K"))
    return clips


def snu_film_clip(root: Path, listing: Path, line: str) -> Clip:
    """A line's three frames; with one more gap on each side, to adapt on, if those frames exist."""
    paths = [root / "test" / f"/{part}".split("/test/", 1)[-1] for part in line.split()]  # whatever their prefix
    if len(paths) != 3:
        raise UserError(f"{listing}: expected three paths a line, not {line!r}")
    name = f"{listing.stem}_{paths[0].parent.name}_{paths[0].stem}"
    if all(path.stem.isdecimal() for path in paths):
        first, middle, _ = (int(path.stem) for path in paths)
        digits = len(paths[1].stem)
        wider = [paths[1].with_stem(f"{middle + k * (middle - first):0{digits}}") for k in range(-3, 4)]
        if wider[2:5] == paths and wider[0].exists() and wider[6].exists():
            paths = wider
    level = listing.stem.removeprefix("test-")
    return Clip(name, name, tuple(paths), range(len(paths)), "clips of SNU-FILM", level=level)


def middlebury_clip(root: Path, truth: Path) -> Clip:
    """Frames 10 and 11 around their true middle; with 09 and 12 too where the eight-frame set has them."""
    scene = find_folder(child(root, f"other-data-all/{truth.name}") or root / "other-data" / truth.name)
    frames = [scene / "frame10.png", truth / "frame10i11.png", scene / "frame11.png"]
    before = scene / "frame09.png"
    after = scene / "frame12.png"
    if before.exists() and after.exists():
        frames = [before, before, *frames, after, after]  # the odd places are never read
    return Clip(truth.name, truth.name, tuple(frames), range(len(frames)), "clips of Middlebury")


def ucf101_clip(middle: Path) -> Clip:
    """As Deep Voxel Flow's authors published it, with their own result beside the truth."""
    frames = (middle.with_stem("frame_00"), middle, middle.with_stem("frame_02"))
    return Clip(middle.parent.name, middle.parent.name, frames, range(3), "triplets of UCF101")


def in_pieces(clips: list[Clip]) -> list[Clip]:
    """The clips in pieces, each a group of its own."""
    pieces = []
    for clip in clips:
        for start in range(0, len(clip.frames) - 1, PIECE_FRAMES):
            name = f"{clip.name}_{start}"
            frames = clip.frames[start : start + PIECE_FRAMES]
            pieces.append(clip._replace(name=name, group=name, frames=frames))
    return pieces


def scene_clips(first_seed: int, count: int, length: int) -> list[Clip]:
    seeds = range(first_seed, first_seed + count)
    return [Clip(str(seed), str(seed), seed, range(length)) for seed in seeds]


def find_clips(root: Path | None) -> tuple[list[Clip], list[Clip]]:
    """The training and the validation clips of a folder or a video, or the built-in ones."""
    if root is None:
        return scene_clips(TRAIN_SEED, count=100, length=9), scene_clips(VAL_SEED, count=16, length=7)
    if root.is_file():
        return in_pieces(video_clips(root, root.parent)), []
    if child(root, "sequences"):
        return vimeo_clips(root, "train"), vimeo_clips(root, "test")
    levels = [f"test-{level}.txt" for level in ("easy", "medium", "hard", "extreme")]
    listings = [(child(root, "eval_modes") or root) / name for name in levels]
    if listings := [path for path in listings if path.exists()]:
        return [], [snu_film_clip(root, listing, line) for listing in listings for line in read_list(listing)]
    if truths := child(root, "other-gt-interp"):
        return [], [middlebury_clip(root, truth) for truth in subfolders(truths)]
    if middles := sorted(root.glob("*/frame_01_gt.png")):
        return [], [ucf101_clip(middle) for middle in middles]
    train_folder, val_folder = split_folders(root)
    if train_folder and val_folder:
        return clips_below(train_folder), clips_below(val_folder)
    top = child(root, "JPEGImages/480p", "JPEGImages") or root  # DAVIS, or any folder
    clips = clips_below(top)
    if len({clip.group for clip in clips}) == 1:  # one clip: only a stretch of it can be held out
        return in_pieces(clips), []
    return clips, []


@stored
def scene_frames(seed: int, frames: range) -> np.ndarray:
    layers = make_scene(seed, 128)
    times = np.array(frames) - len(frames) / 2
    return np.stack([draw_scene(layers, 128, time)[0] for time in times])


@functools.lru_cache(maxsize=1)
def latest_piece(version: tuple, path: Path, stamp: int, count: int) -> np.ndarray:
    """A sample's frames lie in one piece, which is decoded once for all of them, or anew if the file has changed."""
    return video_piece(path, stamp, count)


@stored
def video_frame(path: Path, stamp: int, count: int, index: int, shrink: int) -> np.ndarray:
    return shrunk(latest_piece(file_version(path), path, stamp, count)[index], shrink)


@stored
def stored_frame(path: Path, shrink: int, levels: Levels | None) -> np.ndarray:
    return shrunk(read_image(path, levels), shrink)


@functools.lru_cache(maxsize=1024)
def clip_levels(version: tuple, first: Path) -> Levels | None:
    """One scale for all frames in the folder of a clip that has more than 8 bits, so that it does not flicker."""
    return levels_of([first, *list_files(first.parent)]) if is_deep(first) else None


def read_frames(clip: Clip, indices: Iterable[int], shrink: int = 1) -> list[np.ndarray]:
    """The clip's frames at these places, counted from its own start, and so many times smaller."""
    if isinstance(clip.source, int):
        return [shrunk(scene_frames(clip.source, clip.frames)[i], shrink) for i in indices]
    if isinstance(clip.source, Path):
        return [video_frame(clip.source, clip.stamp, len(clip.frames), int(i), shrink) for i in indices]
    paths = [clip.source[clip.frames[i]] for i in indices]
    levels = clip_levels(file_version(clip.source[0]), clip.source[0])
    images = [stored_frame(path, shrink, levels) for path in paths]
    for image, path in zip(images, paths):
        check_sizes(images[0], paths[0], image, path)
    return images


# ---- Harmonization


class Photo(NamedTuple):
    name: str
    group: str  # items of one photo stay on one side of a split
    real: Path | int  # the true photo; a number is a built-in scene
    mask: Path | Outlined | None = None  # None: a mask is invented
    composite: Path | None = None
    seed: int = 0  # in validation: of the mask and the composite that it may lack

    @property
    def kind(self) -> str:
        if self.composite:
            return "composites with their masks and real photos"
        return "photos with masks" if self.mask else "photos without masks"


def listed_stems(subset: Path, split: str) -> list[str]:
    """The composites that iHarmony4's `*_train.txt` or `*_test.txt` names."""
    lists = [path for path in list_files(subset, {".txt"}) if path.stem.endswith(f"_{split}")]
    return [stem_of(Path(line)) for path in lists for line in read_list(path)]


def iharmony_photos(subset: Path) -> tuple[list[Photo], list[Photo]]:
    """The training and test triplets of one subset. A composite's stem is <photo>_<mask>_<variant>."""
    reals = by_stem(list_files(find_folder(subset / "real_images")))
    masks = by_stem(list_files(find_folder(subset / "masks")))
    composites = by_stem(list_files(find_folder(subset / "composite_images")))

    def triplet(stem: str) -> Photo:
        real_stem = stem.rsplit("_", 2)[0]
        mask_stem = stem.rsplit("_", 1)[0]
        # A missing file is named when it is read.
        real = reals.get(real_stem, subset / f"real_images/{real_stem}.jpg")
        mask = masks.get(mask_stem, subset / f"masks/{mask_stem}.png")
        composite = composites.get(stem, subset / f"composite_images/{stem}.jpg")
        return Photo(stem, real_stem, real, mask, composite)

    train = [triplet(stem) for stem in listed_stems(subset, "train")]
    test = [triplet(stem) for stem in listed_stems(subset, "test")]
    if not train:
        tested = {photo.group for photo in test}
        train = [photo for photo in map(triplet, composites) if photo.group not in tested]
    return train, test


def outlined_photos(items: list[Outlined], split: str) -> list[Photo]:
    """One item for each object that covers 2 to 60 % of its photo, or whose area is not stated."""
    objects = [alone for item in items if item.split == split for alone in single_objects(item)]
    photos = []
    for alone in objects:
        outline = alone.outlines[0]
        if math.isnan(outline.share) or 0.02 <= outline.share <= 0.6:
            photos.append(Photo(f"{alone.image.stem}_{outline.id}", alone.image.stem, alone.image, alone))
    if len(photos) < len(objects):
        warn_on_rank_0(f"{objects[0].file}: {len(photos)} of {len(objects)} objects cover 2 to 60 %, and are used")
    return photos


def masked_photos(root: Path) -> list[Photo]:
    """Photos and their masks, matched by stem."""
    masks = by_stem(list_files(root / "masks"))
    images = by_stem(list_files(child(root, "images", "photos") or root))
    if not masks.keys() & images.keys():
        raise UserError(f"{root / 'masks'}: no mask has the same stem as a photo")
    warn_of_skipped(root, [masks[stem] for stem in masks.keys() - images.keys()], "no photo has the same stem")
    return [Photo(stem, stem, path, masks.get(stem)) for stem, path in images.items()]


def is_labelled_set(folder: Path) -> bool:
    if child(folder, "real_images", "annotations"):
        return True
    return bool(child(folder, "masks") and (child(folder, "images", "photos") or list_files(folder)))


def find_photos(root: Path | None, for_eval: bool = False) -> tuple[list[Photo], list[Photo]]:
    """Training and validation items, in whichever layout `root` has. None: the built-in scenes.

    `for_eval` leaves the training labels unopened, where the layout has a validation split.
    """
    if root is None:
        seeds = [*range(TRAIN_SEED, TRAIN_SEED + 150), *range(VAL_SEED, VAL_SEED + 64)]
        scenes = [Photo(str(seed), str(seed), seed) for seed in seeds]
        return scenes[:150], scenes[150:]
    if child(root, "real_images"):
        return iharmony_photos(root)
    if items := read_export(root, for_eval)[0]:
        return outlined_photos(items, "train"), outlined_photos(items, "val")
    train_folder, val_folder = split_folders(root)
    if train_folder and val_folder:
        others, listed = find_photos(val_folder)
        return find_photos(train_folder)[0], listed or others
    if child(root, "masks"):
        return masked_photos(root), []
    if sets := [folder for folder in subfolders(root) if is_labelled_set(folder)]:  # such as iHarmony4's subsets
        warn_of_skipped(root, list(set(subfolders(root)) - set(sets)), "no real photos with their masks")
        splits = [find_photos(folder, for_eval) for folder in sets]
        train = [photo for part, _ in splits for photo in part]
        val = [photo for _, part in splits for photo in part]
        return train, val
    names = [path.relative_to(root).as_posix() for path in list_photos(root)]
    return [Photo(name.replace("/", "_"), name, root / name) for name in names], []


def built_in_photo(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A scene, and the mask of its largest thing."""
    image, owner = draw_scene(make_scene(seed, 128), 128)
    backdrop_layers = 2  # sky and ground
    largest = backdrop_layers + np.bincount(owner.ravel())[backdrop_layers:].argmax()
    return image, hard_mask(owner == largest)


def read_photo(photo: Photo) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """The real image, and its mask and composite where it has them."""
    if isinstance(photo.real, int):
        return *built_in_photo(photo.real), None
    levels = levels_of([photo.real, photo.composite]) if photo.composite else None  # one scale for a deep pair
    real = read_image(photo.real, levels)
    mask = None
    if isinstance(photo.mask, Outlined):
        mask = hard_mask(draw_outlines(photo.mask, real.shape[:2]) == 1)
    elif photo.mask:
        mask = read_mask(photo.mask)
        check_sizes(real, photo.real, mask, photo.mask)
    composite = None
    if photo.composite:
        composite = read_image(photo.composite, levels)
        check_sizes(real, photo.real, composite, photo.composite)
    return real, mask, composite


def parse_arguments(given: object, names: Collection[str], source: object) -> Tensor:
    """The filters' arguments as a user wrote them, as [1, names]. One that is left out is 0."""
    if not isinstance(given, dict) or set(given) - set(names):
        raise BadFile(f"{source}: expected one object whose keys are among {', '.join(names)}")
    for name, value in given.items():
        if type(value) not in (int, float) or not -1 <= value <= 1:
            raise BadFile(f"{source}: {name} must be a number from -1 to 1, not {value!r}")
    return torch.tensor([float(given.get(name, 0)) for name in names])[None]


def whole_mask(image: np.ndarray) -> np.ndarray:
    return np.full(image.shape[:2], 255, np.uint8)


def invent_mask(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A blob that tends to follow colour edges, as the outline of an object does."""
    colours = resize(image, 64, 64).astype(np.float32) / 255
    y, x = rng.integers(12, 52, 2)  # the blob grows from here
    down = np.arange(64)[:, None] - y
    across = (np.arange(64) - x) * rng.uniform(0.6, 1.6)
    distance = np.hypot(down, across) / 32
    centre = colours[y - 2 : y + 3, x - 2 : x + 3]
    own_colour = centre.mean((0, 1))
    unlike = np.linalg.norm(colours - own_colour, axis=2)

    # The blob is the pixels of lowest cost. A coarse and noisy cost gives it a smooth, wandering outline.
    cost = (distance + rng.uniform(1, 5) * unlike).astype(np.float32)
    noise = rng.normal(0, 0.05, (24, 24))
    cost = resize(cost, 24, 24) + noise.astype(np.float32)
    cost = resize(cost, *image.shape[:2])
    area = rng.uniform(0.05, 0.4)
    threshold = np.quantile(cost[::4, ::4], area)
    return hard_mask(cost <= threshold)


# The paper's samples: small uint8 pictures. The script makes the composites from them, in batch on the device.


@stored
def small_photo(photo: Photo, size: int) -> list:
    """The real image, its mask and its composite as [size, size, C]. None for what the photo lacks."""
    return [None if part is None else models.shrink_as_published(part, size) for part in read_photo(photo)]


def picture_sample(photo: Photo, is_synthetic: bool, cfg: Any, rng: np.random.Generator) -> dict:
    # The cache's key: the files that are needed, and no name, so that the items of one photo share an entry.
    files = Photo("", "", photo.real, photo.mask, None if is_synthetic else photo.composite)
    real, mask, composite = small_photo(files, cfg.size)
    if cfg.model == "enhancer":
        mask = whole_mask(real)
    elif mask is None or (is_synthetic and rng.random() < cfg.invented_share):
        mask = invent_mask(real, rng)

    layers = np.dstack([real, real if is_synthetic else composite, mask])  # [size, size, 7]
    layers = np.rot90(layers, int(rng.integers(4)))
    if rng.random() < 0.5:
        layers = layers[:, ::-1]
    log_gain = rng.normal(0, 1) + rng.normal(0, 0.25, 3)  # exposure, and a little white balance
    gain = np.exp(cfg.jitter * log_gain).astype(np.float32)
    return {"layers": layers.copy(), "gain": gain, "is_synthetic": is_synthetic}


# Our changes of colour, which make a composite of a photo: another camera, another object's colours, a retouching.

RGB_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])
GAMMA = 2.2  # pixel values are about light ** (1 / GAMMA)
CAMERA_SPREADS = {  # how far two cameras' pictures of one thing lie apart, as standard deviations
    "exposure": 0.7,  # stops
    "warmth": 0.22,  # log gain of red light, and of blue the other way; tungsten to daylight is about 0.45
    "green": 0.1,  # log gain of green light
    "gamma": 0.17,  # log of the tone curve's exponent
    "contrast": 0.3,  # of an S-curve
    "black": 0.02,  # flare, or crushed shadows
    "saturation": 0.15,  # log factor
}
CHANNEL_SPREAD = 0.25  # each channel's gamma and black level stray by this share of those spreads


def draw_camera(rng: np.random.Generator, severity: float) -> np.ndarray:
    """The settings [7, 3] of `change_camera`, for each channel."""
    settings = rng.standard_normal((len(CAMERA_SPREADS), 1)).repeat(3, 1)
    for name in ("gamma", "black"):
        settings[list(CAMERA_SPREADS).index(name)] += CHANNEL_SPREAD * rng.standard_normal(3)
    spreads = np.array(list(CAMERA_SPREADS.values()))[:, None]
    return (severity * spreads * settings).astype(np.float32)


def draw_nightfall(rng: np.random.Generator) -> np.ndarray:
    """What dusk or night adds to those settings: it is darker, harder, and blue or lit by lamps."""
    means = np.array([-1.8, 0, 0, 0.15, 0, 0, 0])  # in the order of CAMERA_SPREADS
    spreads = np.array([0.8, 0.5, 0.12, 0.15, 0.2, 0.01, 0.2])
    return rng.normal(means, spreads).astype(np.float32)[:, None]


def draw_toning(rng: np.random.Generator) -> np.ndarray:
    """The settings that leave a grey picture grey, or in one case of three make it sepia."""
    settings = np.zeros((len(CAMERA_SPREADS), 3), np.float32)
    settings[list(CAMERA_SPREADS).index("warmth")] = rng.choice([0, 0, rng.uniform(0.1, 0.5)])
    return settings


def change_camera(image: Tensor, settings: Tensor) -> Tensor:
    """Colours [B, 3, H, W] as a camera with other settings [B, 7, 3] would have recorded them."""
    exposure, warmth, green, gamma, contrast, black, saturation = settings[..., None, None].unbind(1)
    red_to_blue = constant([1, 0, -1], image).view(3, 1, 1)
    green_to_magenta = constant([-0.5, 1, -0.5], image).view(3, 1, 1)
    log_gain = math.log(2) * exposure + warmth * red_to_blue + green * green_to_magenta
    image = (image * (log_gain / GAMMA).exp()).clamp(max=1)
    image = models.raise_to(image, gamma.exp())
    image = image + contrast * image * (1 - image) * (2 * image - 1)
    image = image + black * (1 - image)
    grey = image.mean(1, keepdim=True)
    return grey.lerp(image, saturation.exp()).clamp(0, 1)


def transfer_colours(colours: Tensor, donor: Tensor, basis: Tensor, limit: Tensor) -> Tensor:
    """Give one side of a survey [B, 3, rows, 4] the mean and deviation of a donor's spots, along basis [B, 3, 3].

    `limit` [B] bounds the root mean square change.
    """
    some = np.s_[..., SPOTS.start : SPOTS.stop : 2, ::2]  # statistics need only a quarter of the spots' pixels
    own = torch.einsum("bij,bjhw->bihw", basis, colours)
    wanted = torch.einsum("bij,bjhw->bihw", basis, donor)
    variance, mean = torch.var_mean(own[some], (2, 3), correction=0, keepdim=True)
    new_variance, new_mean = torch.var_mean(wanted, (2, 3), correction=0, keepdim=True)
    gain = ((new_variance + 1e-4) / (variance + 1e-4)).sqrt().clamp(0.4, 2.5)
    back = torch.linalg.inv_ex(basis).inverse  # unlike inv, it does not wait for the device
    change = torch.einsum("bij,bjhw->bihw", back, (own - mean) * gain + new_mean) - colours
    rms = change[some].square().mean((1, 2, 3)).sqrt()  # [B]
    strength = (limit / (rms + 1e-6)).clamp(max=1)
    return (colours + change * strength.view(-1, 1, 1, 1)).clamp(0, 1)


def apply_curves(colours: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Colours [..., 3] through a curve for each channel, which leads from the levels `before` to `after` [N, 3]."""
    channels = np.moveaxis(colours, -1, 0)
    curved = map(np.interp, channels, before.T, after.T)
    return np.stack(list(curved), -1)


def match_histogram(colours: np.ndarray, levels: np.ndarray, donor: np.ndarray, limit: float) -> np.ndarray:
    """Move uint8 colours, whose quantiles are `levels` [N, 3], towards a donor's, by `limit` (0..1) at most."""
    change = apply_curves(colours, levels, donor) - colours
    rms = np.sqrt(np.mean(change**2)) / 255
    strength = min(limit / (rms + 1e-6), 1)
    return (colours + change * strength).round().astype(np.uint8)


def retouch(colours: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """uint8 colours as another retoucher would leave them: a free tone curve, split toning, and other saturation."""
    bends = rng.normal(0, 0.2, (6, 1))  # of the log slope, from one sixth of the range to the next
    bends = bends + rng.normal(0, 0.04, (6, 3))  # each channel strays a little
    slopes = np.exp(bends.cumsum(0))
    curves = np.insert(slopes.cumsum(0), 0, 0, axis=0)  # [7, 3], rising from 0
    knots = np.linspace([0, 0, 0], 255, 7)
    toned = apply_curves(colours, knots, 255 * curves / curves[-1])
    grey = toned.mean(-1, keepdims=True)
    saturation = rng.lognormal(-0.1, 0.3)
    retouched = grey + (toned - grey) * saturation
    return retouched.clip(0, 255).round().astype(np.uint8)


# Our samples: surveys (models.take_survey), and the random numbers from which their composites are made.

SURVEY_VARIANTS = 4  # invented masks for each photo; each has a survey of its own
FOREIGN_SHARE = 0.3  # of pasted samples: the whole background is another photo's
CANDIDATES = 24  # objects among which a similar one is sought

survey_picture = stored(models.take_survey)  # for a validation picture, which every evaluation meets again


@stored
def photo_survey(photo: Photo, variant: int | None, size: int, dino_weights: str) -> tuple:
    """The survey of the real photo (colours, area, features), and then the colours of its composite if it has one.

    `variant` is the number of an invented mask, or None for the photo's own mask.
    """
    real, mask, composite = read_photo(photo)
    if variant is not None or mask is None:
        mask = invent_mask(real, np.random.default_rng(variant or 0))
    given = None if composite is None else models.take_survey(composite, mask, size)[0]
    return *models.take_survey(real, mask, size, dino_weights), given


def load_survey(photo: Photo, is_synthetic: bool, cfg: Any, rng: np.random.Generator) -> tuple:
    """A training photo's survey, from only the files that are needed, under the photo's own mask or an invented one."""
    variant = None
    has_mask = photo.mask is not None or isinstance(photo.real, int)  # a built-in scene knows its own
    if is_synthetic and (not has_mask or rng.random() < cfg.invented_share):
        variant = int(rng.integers(SURVEY_VARIANTS))
    mask = photo.mask if variant is None else None
    files = Photo("", "", photo.real, mask, None if is_synthetic else photo.composite)
    return photo_survey(files, variant, cfg.size, cfg.dino_weights)


@functools.lru_cache(2**15)  # 2 kB each, and a sample reads two dozen
@stored
def describe_object(photo: Photo, size: int, dino_weights: str) -> tuple[np.ndarray, np.ndarray]:
    """An object's quantiles [16, 3], and an embedding in which similar objects are near."""
    files = Photo("", "", photo.real, photo.mask)
    colours, _, features, _ = photo_survey(files, None, size, dino_weights)
    levels = colours[0, LEVELS].reshape(-1, 3)
    return levels, features[0].mean(0, np.float32) if dino_weights else levels.ravel() / 255


def levels_of_similar_object(photo: Photo, photos: list[Photo], cfg: Any, rng: np.random.Generator) -> np.ndarray:
    _, own = describe_object(photo, cfg.size, cfg.dino_weights)
    others = [photos[i] for i in rng.integers(len(photos), size=CANDIDATES)]
    others = [other for other in others if other.group != photo.group] or others
    described = [describe_object(other, cfg.size, cfg.dino_weights) for other in others]
    distances = np.linalg.norm([embedding - own for _, embedding in described], axis=1)
    return described[distances.argmin()][0]


def cut_edge(survey: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Nothing continues across the edge of a real cut-out. It meets another part of the background, perhaps softly."""
    survey = survey.copy()
    if rng.random() < 0.5:
        elsewhere = survey[1, LINES]
    else:
        elsewhere = survey[1, SPOTS].repeat(2, axis=0)
    survey[1, LINES] = np.roll(elsewhere, rng.integers(20, 108), axis=0)
    feathered = rng.choice(4, p=(0.7, 0.1, 0.1, 0.1))  # this many points of a line lie in the soft edge
    survey[:, LINES, :feathered] = survey[:, LINES, feathered, None]
    return survey


def flat_backdrop(rng: np.random.Generator) -> np.ndarray:
    """One side of a survey [rows, 4, 3]: a studio's backdrop, black, white, grey or coloured, and perhaps shaded."""
    grey = rng.uniform(-0.25, 1.25)  # so that many are pure black or white
    tint = rng.choice([0, 0.03, 0.3])
    colour = grey + tint * rng.standard_normal(3)
    shade = rng.uniform(-1, 1, (LEVELS.stop, 1, 1)).repeat(4, 1)
    shade[LEVELS] = 2 * np.reshape(QUANTILES, (4, 4, 1)) - 1
    shading = rng.choice([0, 0.02, 0.1])
    shaded = colour.clip(0, 1) + shading * shade
    return (255 * shaded.clip(0, 1)).round().astype(np.uint8)


def blur_edge(survey: Tensor, amounts: Tensor) -> Tensor:
    """Mix the two sides [B, 2, 3, rows, 4] next to the edge, as resampling and JPEG do. amounts: [B, 2]."""
    of_brightness, of_colour = amounts.T[..., None, None, None, None]
    lines = survey[:, :, :, LINES]
    fading = constant([1, 0.3, 0, 0], lines)  # with depth
    other_side = (lines.flip(1) - lines) * fading
    brightness = other_side.mean(2, keepdim=True)
    lines = lines + of_brightness * brightness + of_colour * (other_side - brightness)
    rest = survey[:, :, :, LINES.stop :]
    return torch.cat([lines.clamp(0, 1), rest], 3)


def survey_sample(photo: Photo, is_synthetic: bool, photos: list[Photo], cfg: Any, rng: np.random.Generator) -> dict:
    """What `synthesize_survey` needs. A survey is uint8 [2, rows, 4, 3]; a donor is a photo that lends its colours."""

    def happens(share: float) -> bool:
        return share > 0 and is_synthetic and rng.random() < share

    is_region = happens(cfg.region_share)
    real, area, features, given = load_survey(photo, is_synthetic, cfg, rng)
    if is_region:  # people also paste all that lies behind an object, so the two sides swap
        real, area, features = real[[1, 0]], np.float32(1) - area, features[[1, 0]]
    transfer = happens(cfg.transfer_share)
    pasted = happens(cfg.pasted_share)
    foreign = pasted and rng.random() < FOREIGN_SHARE
    donor = real
    if transfer or foreign:
        donor, _, donor_features, _ = load_survey(photos[rng.integers(len(photos))], True, cfg, rng)
    if foreign:  # the object keeps its own colours before a background that has nothing to do with it
        real = np.stack([real[0], donor[1]])
        features = np.stack([features[0], donor_features[1]])
    if pasted:
        real = cut_edge(real, rng)
    on_backdrop = happens(cfg.backdrop_share)
    if on_backdrop:
        real = np.stack([real[0], flat_backdrop(rng)])

    # Either camera may be the odd one: a dim cut-out in a good photo, or a good cut-out in a dim photo.
    difference = draw_camera(rng, severity=rng.lognormal(0.1, 0.4))
    if is_synthetic:
        given = real.copy()
    if happens(cfg.regrade_share):  # iHarmony4's two kinds of change
        if rng.random() < 0.5:
            given[0] = retouch(real[0], rng)
            difference *= 0.7
        else:
            own_levels = real[0, LEVELS].reshape(-1, 3)
            donor_levels = levels_of_similar_object(photo, photos, cfg, rng)
            given[0] = match_histogram(real[0], own_levels, donor_levels, limit=rng.uniform(0.08, 0.3))
            difference *= 0
    scene_share = rng.uniform(0, 1) if is_synthetic else 0  # the scene's part in the difference
    scene_camera = draw_camera(rng, severity=2.5 * cfg.jitter) - scene_share * difference
    object_camera = scene_camera + difference
    if happens(cfg.mood_share):
        if rng.random() < 0.3:  # black and white, or toned, as sepia is
            real = real.mean(3, keepdims=True).round().astype(np.uint8).repeat(3, 3)
            scene_camera = draw_toning(rng)
        elif rng.random() < 0.7:
            scene_camera = scene_camera + draw_nightfall(rng)
        else:
            object_camera = object_camera + draw_nightfall(rng)
    return {
        "real": real,
        "composite": given,
        "is_synthetic": is_synthetic,
        "area": area,
        "features": features,
        "scene_camera": scene_camera,
        "object_camera": object_camera,
        "unchanged": rng.random() < cfg.unchanged_share or on_backdrop,
        "transfer": transfer,
        "donor": donor[0, SPOTS],
        "basis": np.float32(RGB_TO_YCBCR if rng.random() < 0.4 else np.eye(3)),  # of a transfer
        "limit": np.float32(rng.uniform(0.05, 0.25)),  # on the root mean square change that a transfer makes
        "blur": (0.25 * rng.random(2) ** [3, 1]).astype(np.float32),  # across the edge, of brightness and of colour
    }


@full_precision
def synthesize_survey(real: Tensor, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """From a batch of those samples, on the device: the surveys [B, 2, 3, rows, 4] of a composite and of its truth."""
    given = to_float(batch["composite"])  # the data's own composite, a regraded one, or the real photo
    other_camera = change_camera(given[:, 0], batch["object_camera"])
    scene_camera = batch["scene_camera"].repeat_interleave(2, 0)  # for both sides alike
    real = change_camera(real.flatten(0, 1), scene_camera).view_as(real)
    given = change_camera(given.flatten(0, 1), scene_camera).view_as(real)

    inside, outside = real.unbind(1)
    transferred = transfer_colours(inside, to_float(batch["donor"]), batch["basis"], batch["limit"])
    changed = torch.where(batch["transfer"].view(-1, 1, 1, 1), transferred, other_camera)
    changed = torch.where(batch["unchanged"].view(-1, 1, 1, 1), inside, changed)
    synthetic = blur_edge(torch.stack([changed, outside], 1), batch["blur"])
    is_synthetic = batch["is_synthetic"].view(-1, 1, 1, 1, 1)
    return torch.where(is_synthetic, synthetic, given), real


# ---- Homography


class Pair(NamedTuple):
    name: str
    group: str  # pairs of one group stay on one side of a split
    first: Path | Clip | int  # a number is a built-in scene
    second: Path | None = None  # the same view in another folder, or another view with its `matrix`
    matrix: Path | None = None
    seed: int = 0  # of the warp by which it is scored, if it has no matrix

    @property
    def kind(self) -> str:
        if self.second:
            return "pairs with homographies (HPatches)" if self.matrix else "pairs in twin folders"
        return self.first.kind if isinstance(self.first, Clip) else "single photos"


def built_in_pairs(first_seed: int, count: int) -> list[Pair]:
    return [Pair(str(seed), str(seed), seed) for seed in range(first_seed, first_seed + count)]


def hpatches_pair(matrix: Path) -> Pair:
    """The pair of a file <scene>/H_1_<k>."""
    scene = matrix.parent
    other = matrix.stem.removeprefix("H_1_")
    images = by_stem(list_files(scene))
    first = images.get("1", scene / "1.ppm")  # a missing file is named when it is read
    second = images.get(other, scene / f"{other}.ppm")
    return Pair(f"{scene.name}_{other}", scene.name, first, second, matrix)


def twin_pairs(root: Path) -> list[Pair]:
    """Images with one stem in exactly two subfolders, if most of them have such a twin."""
    folders = subfolders(root)
    if len(folders) != 2:
        return []
    firsts = by_stem(without_labels(list_files(folders[0]), root))
    seconds = by_stem(without_labels(list_files(folders[1]), root))
    twins = [Pair(stem, stem, path, seconds[stem]) for stem, path in firsts.items() if stem in seconds]
    return twins if 2 * len(twins) > max(len(firsts), len(seconds)) else []


def find_pairs(root: Path | None) -> tuple[list[Pair], list[Pair]]:
    """Training and validation items: built in, HPatches, split folders, twin folders, or any photos."""
    if root is None:
        return built_in_pairs(TRAIN_SEED, 150), built_in_pairs(VAL_SEED, 32)
    if matrices := sorted(root.glob("*/H_1_*")):
        return [], [hpatches_pair(matrix) for matrix in matrices]
    train_folder, val_folder = split_folders(root)
    if train_folder and val_folder:
        return find_pairs(train_folder)[0], find_pairs(val_folder)[0]
    if twins := twin_pairs(root):
        return twins, []
    photos = []
    for path in list_photos(root):
        name = path.relative_to(root).as_posix()
        photos.append(Pair(name.replace("/", "_"), name, path))
    return photos, []


def find_clip_pairs(root: Path | None) -> tuple[list[Pair], list[Pair]]:
    train_clips, val_clips = find_clips(root)
    train = [Pair(clip.name, clip.group, clip) for clip in train_clips]
    val = [Pair(clip.name, clip.group, clip) for clip in val_clips]
    return train, val


def read_whole_pair(pair: Pair) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both photos of a pair that has a matrix, and that true H [3, 3]."""
    assert isinstance(pair.first, Path) and pair.second and pair.matrix
    return read_image(pair.first), read_image(pair.second), read_matrix(pair.matrix)


@stored
def read_covering(source: Path | Clip | int, frame: int, height: int, width: int) -> np.ndarray:
    """A photo, a built-in scene or a frame of a clip, as uint8 [height, width, 3]."""
    if isinstance(source, Path):
        return cover(read_image(source), height, width)
    if isinstance(source, int):
        return cover(draw_scene(make_scene(source, 256), 256)[0], height, width)
    return cover(read_frames(source, [frame])[0], height, width)


def draw_distortion(rng: np.random.Generator, strength: float) -> np.ndarray:
    """[7]: brightness, contrast, saturation, hue in sixths of a turn, channel order. Each is on half the time."""
    amounts = rng.uniform(-strength, strength, 4)
    is_on = rng.random(4) < 0.5
    changes = amounts * is_on / [255, 64, 64, 120]  # at 32: 32 grey levels, 50 %, 50 % and 16 degrees
    order = rng.permutation(3) if strength and rng.random() < 0.5 else np.arange(3)
    return np.concatenate([changes, order]).astype(np.float32)


def draw_windows(pair: Pair, size: int, rho: int, frame_gap: int, real: bool, rng: np.random.Generator) -> np.ndarray:
    """uint8 [2, side, side, 3]: one place in both images of a pair. The side is a patch's `size`, and `rho` around it.

    Of a clip they show one frame, or for a `real` pair two that lie at most `frame_gap` apart.
    """
    side = size + 2 * rho
    height = max(side, size * 15 // 8)  # 240x320 for a patch of 128
    width = max(side, size * 5 // 2)
    first_frame = second_frame = 0
    if isinstance(pair.first, Clip):
        last_frame = len(pair.first.frames) - 1
        first_frame = int(rng.integers(last_frame))
        gap = int(rng.integers(1, frame_gap + 1))
        second_frame = min(first_frame + gap, last_frame) if real else first_frame
    first = read_covering(pair.first, first_frame, height, width)
    second = first
    if pair.second or second_frame != first_frame:
        second = read_covering(pair.second or pair.first, second_frame, height, width)
    top = rng.integers(height - side + 1)
    left = rng.integers(width - side + 1)
    photos = (second, first) if rng.random() < 0.5 else (first, second)
    return np.stack([photo[top : top + side, left : left + side] for photo in photos])


def turn_by(degrees: float) -> np.ndarray:
    """[2, 2]: a rotation of points (x, y), clockwise on the screen."""
    angle = math.radians(degrees)
    cos = math.cos(angle)
    sin = math.sin(angle)
    return np.array([[cos, -sin], [sin, cos]])


def draw_viewpoint(rng: np.random.Generator, size: int) -> np.ndarray:
    """Offsets [4, 2] of a patch's corners, under a tilt, and the turn and zoom left between the search's views."""
    turn = rng.uniform(-25, 25)  # degrees
    zoom = 2 ** rng.uniform(-0.5, 0.5)
    tilt = 2 ** rng.uniform(0, 1)
    axes = turn_by(rng.uniform(0, 180))
    lengths = np.diag([tilt**0.5, tilt**-0.5])  # one axis grows and the other shrinks, which keeps the area
    change = zoom * (turn_by(turn) @ axes @ lengths @ axes.T)
    corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * size / 2
    return corners @ change.T - corners


def degrade(window: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sometimes blur, sometimes noise: two real photos never share their finest grain."""
    side = len(window)
    if rng.random() < 0.35:
        smaller = round(side / rng.uniform(1.2, 3.5))
        window = resize(resize(window, smaller, smaller), side, side)
    if rng.random() < 0.5:
        amount = rng.integers(2, 13)  # grey levels
        noise = rng.integers(-amount, amount + 1, (side, side, 1), np.int16)
        window = (window + noise).clip(0, 255).astype(np.uint8)
    return window


def draw_blobs(rng: np.random.Generator, size: int, cells: int, share: float) -> np.ndarray:
    """Bool [1, size, size], true on that share of the pixels, in blobs of about size / cells."""
    noise = resize(rng.random((cells, cells), np.float32), size, size)
    return noise[None] < np.quantile(noise, share)


def _smooth_noise(rng: np.random.Generator, side: int, cells: int) -> np.ndarray:
    """Float [side, side] of about unit spread, in patches of side / cells pixels."""
    return resize(rng.standard_normal((cells, cells), np.float32), side, side)


def repaint(window: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Another look of a square picture, as a map, a radar, another season or the night gives. Only its shapes stay."""
    side = len(window)
    planes = np.moveaxis(window, 2, 0).astype(np.float32, order="C") / 255  # [3, side, side]
    grey = planes.mean(0)
    if rng.random() < 0.8:  # each colour goes to that of the nearest of a few pixels, which get new ones at random
        smaller = round(side / rng.uniform(1, 3))  # without the finest texture
        blurred = resize(resize(window, smaller, smaller), side, side)
        colours = np.moveaxis(blurred, 2, 0) / (255 * grey.std() + 5)
        drift = _smooth_noise(rng, side, 4) * rng.uniform(0, 1)  # so one colour may change otherwise elsewhere
        pixels = np.concatenate([colours, drift[None]], dtype=np.float32).reshape(4, -1)
        count = rng.integers(3, 9)
        anchors = pixels[:, rng.integers(side * side, size=count)].T  # [count, 4]
        nearness = anchors @ pixels - (anchors**2).sum(1, keepdims=True) / 2  # [count, side * side]
        sharpness = 2 ** rng.uniform(-0.5, 4)  # from a smooth curve to flat areas
        logits = sharpness * (nearness - nearness.max(0))
        weights = np.exp(logits.clip(min=-30))
        palette = rng.random(count, np.float32) + 0.15 * rng.standard_normal((3, count), np.float32)  # tinted greys
        painted = (palette @ weights / weights.sum(0)).reshape(planes.shape)
        planes = painted + rng.normal(0, 0.3) * (planes - grey.mean())
    if rng.random() < 0.3:  # outlines, dark or bright
        slope = np.hypot(*np.gradient(grey))
        outlines = np.tanh(slope / (4 * slope.mean() + 1e-3))
        planes = planes + rng.uniform(-0.6, 0.6) * outlines
    if rng.random() < 0.35:  # pools of light, and lamps
        light = np.exp(_smooth_noise(rng, side, int(rng.integers(3, 12))) - 0.7)
        lamps = _smooth_noise(rng, side, side // 5) - rng.uniform(1.5, 3)
        planes = planes.clip(min=0) ** rng.uniform(1, 2) * light + 2 * lamps.clip(min=0)
    if rng.random() < 0.4:  # speckle, or a texture that the other look lacks
        grain = _smooth_noise(rng, side, round(side / 2 ** rng.uniform(0, 2)))
        planes = planes * (1 + rng.uniform(0.05, 0.35) * grain)
    if rng.random() < 0.4:
        planes = planes.mean(0, keepdims=True).repeat(3, 0)
    levels = (255 * planes.clip(0, 1)).astype(np.uint8)
    return np.stack(list(levels), 2)


def overlay_of(warped: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Grey where the two pictures agree, and magenta and green where they do not."""
    return np.dstack([warped[..., 1], target[..., 1], warped[..., 1]])


# ---- Interpolation
# A sample is four evenly spaced inputs, and a target that lies between the middle two at a time t in 0..1.


@functools.cache
def list_cutouts(folder: str) -> list[tuple[Path, Path]]:
    """images/<stem> with masks/<stem>."""
    if not folder:
        return []
    images = by_stem(list_files(find_folder(Path(folder, "images"))))
    masks = by_stem(list_files(find_folder(Path(folder, "masks"))))
    if bare := [path.name for stem, path in images.items() if stem not in masks]:
        raise UserError(f"{folder}: no mask of the same stem for {some(bare)}")
    if not images:
        raise UserError(f"{folder}: no cut-outs in images/")
    return [(path, masks[stem]) for stem, path in images.items()]


@stored
def make_collage(clip: Clip, number: int, folder: str, page_share: float, any_t: bool) -> tuple[list, float]:
    """Four inputs and a target, and its time t: things that move in front of a photo, or a page that scrolls.

    Real clips seldom have a fixed camera, large movers, text or flat colours. The things are two of the folder's
    cut-outs, and strokes cut from the clip's own frames.
    """
    rng = np.random.default_rng([number, *clip.name.encode(errors="replace")])
    known = list_cutouts(folder)
    cutouts = [known[i] for i in rng.integers(len(known), size=2)] if known else []
    t = rng.uniform(0.1, 0.9) if any_t and rng.random() >= 0.5 else 0.5
    film_rng = np.random.default_rng(rng.integers(2**31))
    photos = read_frames(clip, film_rng.integers(len(clip.frames), size=2))
    if rng.random() < page_share:
        return film_page(photos[0], t, film_rng), t
    masks = [limbs_mask(photo.shape[0], photo.shape[1], film_rng) for photo in photos]
    for image_path, mask_path in cutouts:
        photos.append(read_image(image_path))
        masks.append(read_mask(mask_path))
        check_sizes(photos[-1], image_path, masks[-1], mask_path)
    return film_collage(photos, masks, t, film_rng), t


@stored
def recoded_triplet(clip: Clip, first: int) -> list[np.ndarray]:
    """Three frames in a row, as a video site or an old camera leaves them: small, and through a real codec.

    Only a lively part is kept, since its motion is computed at full size.
    """
    rng = np.random.default_rng([first, *clip.name.encode(errors="replace")])
    start = max(first - int(rng.integers(5)), 0)  # of the codec, at any distance before them
    frames = read_frames(clip, range(start, first + 3))
    scale = rng.uniform(COLLAGE_SIDE, 1.6 * COLLAGE_SIDE) / min(frames[0].shape[:2])
    height, width = models.scaled_size(frames[0].shape[:2], scale)
    frames = [resize(frame, height, width) for frame in frames]
    top, left = lively_corner(frames[-3], frames[-1], COLLAGE_SIDE, 3, rng)
    crops = [frame[top : top + COLLAGE_SIDE, left : left + COLLAGE_SIDE] for frame in frames]
    return recoded(crops, rng)[-3:]


def window_around(first: int, gap: int, length: int) -> tuple[int, ...]:
    """Four evenly spaced frames, `first` the second of them. Past an end of the clip, the neighbour repeats."""
    second = first + gap
    before = first - gap if first >= gap else first
    after = second + gap if second + gap < length else second
    return before, first, second, after


def choose_frames(length: int, gap: int, wants_outer: bool, rng: np.random.Generator) -> tuple[list[int], float]:
    """The places of four inputs `gap` frames apart, and of any frame between the middle two; and its time t."""
    has_room = length > 3 * gap  # for four distinct inputs, as in validation and in the middle of a video
    margin = gap if has_room and wants_outer else 0
    first = int(rng.integers(margin, length - gap - margin))
    offset = int(rng.integers(1, gap))
    return [*window_around(first, gap, length), first + offset], offset / gap


def enlarge_small(frames: list[np.ndarray], size: int) -> list[np.ndarray]:
    """Frames that are too small for a crop of this size become one."""
    is_small = min(frames[0].shape[:2]) < size
    return [cover(frame, size, size) for frame in frames] if is_small else frames


@stored
def whole_motion(images: list[np.ndarray], find_scrolls: bool, find_small: bool) -> np.ndarray:
    """The motion of two or four uint8 [H, W, 3], as float16 [2, 4, 2, H / 2, W / 2]."""
    frames = models.stack_frames(images, torch.device("cpu"))
    return models.track_motion(frames, find_scrolls, find_small)[0].half().numpy()


def lively_corner(a: np.ndarray, b: np.ndarray, size: int, tries: int, rng: np.random.Generator) -> tuple[int, int]:
    """The (top, left) of that one of `tries` random crops in which two frames differ most."""
    height, width = a.shape[:2]
    changes = {}
    for _ in range(tries):
        top = 2 * int(rng.integers((height - size) // 2 + 1))  # even, since the motion has half the size
        left = 2 * int(rng.integers((width - size) // 2 + 1))
        probe = np.s_[top : top + size : 4, left : left + size : 4]
        changes[top, left] = np.abs(a[probe].astype(int) - b[probe]).sum()
    return max(changes, key=changes.__getitem__)


def crop_and_flip(
    frames: list[np.ndarray], t: float, motion: np.ndarray | None, size: int, tries: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """A training sample: a lively crop, flipped, and perhaps played backwards."""
    top, left = lively_corner(frames[1], frames[2], size, tries, rng)
    crops = np.stack([frame[top : top + size, left : left + size] for frame in frames])

    turn, across, down = rng.choice([1, -1], 3)  # -1 reverses time, x or y
    order = [*range(4)[::turn], 4]  # the target stays last
    crops = crops[order, ::down, ::across].copy()
    t = t if turn > 0 else 1 - t
    sample = {"frames": crops, "t": np.array(t, np.float32)}
    if motion is not None:
        motion = motion[..., top // 2 :, left // 2 :]
        motion = motion[..., : size // 2, : size // 2]
        signs = np.array([across, down], np.float32)[:, None, None]
        sample["motion"] = motion[::turn, ..., ::down, ::across] * signs
    return sample


# ---- Panoptic segmentation

SCENE_SIZE = 224  # pixels across a built-in scene


class Scene(NamedTuple):
    """Where an image and its label are."""

    name: str
    image: Path | int  # a number is a built-in scene
    label: Any = None  # a file, or a built-in scene's number; None: unlabelled
    layout: str = "COCO panoptic labels"  # a key of LAYOUTS
    segments: Any = None  # what else the layout's reader needs: COCO's list of them, a map of instances, or outlines
    channel: int = 0  # of the image, counted from 1; 0: all

    @property
    def group(self) -> str:
        return self.name  # each scene may be held out on its own

    @property
    def kind(self) -> str:
        return "unlabelled images" if self.label is None else f"images with {self.layout}"


FoundScenes = tuple[list[Scene], list[Scene], list[Category]]  # for training, for validation, and their classes


def with_background(categories: list[Category]) -> list[Category]:
    """With a class for what no object covers, unless one is named so."""
    if any(category.name.lower() in BACKGROUND_NAMES for category in categories):
        return [c._replace(isthing=0) if c.name.lower() in BACKGROUND_NAMES else c for c in categories]
    ids = [category.id for category in categories]
    free_id = max(ids) + 1 if 0 in ids else 0
    return [*categories, Category(free_id, "background", 0)] if categories else []


def listed_categories(root: Path, default: list[Category]) -> list[Category]:
    categories = read_class_list(root / "classes.txt") if (root / "classes.txt").exists() else default
    return with_background(categories) if thing_flags(categories).all() else categories


def places_by_id(categories: Sequence[Category]) -> dict[int, int]:
    return {category.id: place for place, category in enumerate(categories)}


# COCO panoptic


def coco_labels(file: Path) -> tuple[dict[str, dict], list[Category]]:
    """The label fields of a Scene, by stem, and the classes. `segments` is JSON, which takes the least memory."""
    labels = read_json(file)
    fields = {}
    with refusing(f"{file}: not a COCO panoptic file"):
        for entry in labels["annotations"]:
            png = file.with_suffix("") / entry["file_name"]
            rows = []
            for segment in entry["segments_info"]:
                is_crowd = bool(segment.get("iscrowd"))
                rows.append((int(segment["id"]), int(segment["category_id"]), is_crowd))
            segments = json.dumps([entry.get("image_id"), rows])
            fields[stem_of(png)] = {"label": png, "segments": segments}
        kinds = labels.get("categories", [])
        return fields, [Category(kind["id"], kind["name"], int(kind["isthing"])) for kind in kinds]


def coco_scenes(root: Path, for_eval: bool) -> FoundScenes:
    files = sorted(root.glob("annotations/panoptic_[tv]*.json"))
    val_files = [file for file in files if "val" in file.stem]
    train: list[Scene] = []
    val: list[Scene] = []
    categories: list[Category] = []
    for file in val_files if for_eval and val_files else files:
        folder = find_folder(root / file.stem.removeprefix("panoptic_"))
        fields, listed = coco_labels(file)
        categories = listed or categories
        images = by_stem(list_files(folder))
        for stem in fields:
            images.setdefault(stem, folder / f"{stem}.jpg")  # a missing image is named when it is read
        split = val if file in val_files else train
        split += [Scene(stem, image, **fields.get(stem, {})) for stem, image in images.items()]
    return train, val, categories


def coco_image_id(scene: Scene) -> int | str | None:
    """The image's id in its COCO panoptic file, if it has one."""
    return json.loads(scene.segments)[0] if isinstance(scene.segments, str) else None


def read_coco_label(scene: Scene, categories: Sequence[Category], size: tuple) -> Panoptic:
    _, rows = json.loads(scene.segments)
    segment_ids, category_ids, crowd = np.array(rows, np.int64).reshape(-1, 3).T
    numbers = {0: 0} | {segment: number for number, segment in enumerate(segment_ids, 1)}
    ids = look_up(read_ids(scene.label), numbers, scene.label)
    classes = look_up(category_ids, places_by_id(categories), scene.label)
    return Panoptic(ids, np.append(-1, classes), np.append(False, crowd > 0))


# Cityscapes and KITTI-360

# In these tables a class is its name and the label ids that it covers; the first of them is its category id.
CITYSCAPES = (
    "road 7, sidewalk 8, building 11, wall 12, fence 13, pole 17, traffic-light 19, traffic-sign 20, vegetation 21, "
    "terrain 22, sky 23, person 24, rider 25, car 26, truck 27, bus 28, train 31, motorcycle 32, bicycle 33"
)
KITTI_360 = (
    "road 7, sidewalk 8, building 11 12 34, fence 13 35, pole 17 37, traffic-sign 20, vegetation 21, terrain 22, "
    "sky 23, person 24, rider 25, car 26, truck 27, two-wheeler 32 33"
)
STREET_THINGS = ("person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle", "two-wheeler")


def street_classes(table: str) -> dict[str, list[int]]:
    rows = [row.split() for row in table.split(",")]
    return {name: list(map(int, ids)) for name, *ids in rows}


def street_categories(table: str) -> list[Category]:
    classes = street_classes(table).items()
    return [Category(ids[0], name, int(name in STREET_THINGS)) for name, ids in classes]


def cityscapes_scenes(root: Path, for_eval: bool) -> FoundScenes:
    scenes = collections.defaultdict(list)
    for image in sorted(root.glob("leftImg8bit/*/*/[!.]*_leftImg8bit.png")):
        split, city = image.parts[-3:-1]
        label = root / "gtFine" / split / city / image.name.replace("leftImg8bit", "gtFine_instanceIds")
        scenes[split].append(Scene(image.stem, image, if_present(label), "Cityscapes' labels"))
    return scenes["train"] + scenes["train_extra"], scenes["val"], street_categories(CITYSCAPES)


def kitti_360_scenes(root: Path, for_eval: bool) -> FoundScenes:
    scenes = collections.defaultdict(list)
    for image in sorted(root.glob("data_2d_raw/*/image_00/data_rect/[!.]*.png")):
        drive = image.parts[-4]
        name = f"{drive}_{image.stem}"
        label = root / "data_2d_semantics/train" / drive / "image_00/instance" / image.name
        split = "val" if "_0010_" in drive else "train"
        scenes[split].append(Scene(name, image, if_present(label), "KITTI-360's labels"))
    return scenes["train"], scenes["val"], street_categories(KITTI_360)


def read_street_label(scene: Scene, categories: Sequence[Category], size: tuple) -> Panoptic:
    """A value is a label id, or 1000 times that plus an instance's number."""
    is_kitti = scene.layout == "KITTI-360's labels"
    values = read_ids(scene.label)
    places = places_by_id(categories)
    known = dict.fromkeys(range(-1, 45 if is_kitti else 34), -1)  # the data set's other labels are void
    for label_ids in street_classes(KITTI_360 if is_kitti else CITYSCAPES).values():
        known |= dict.fromkeys(label_ids, places.get(label_ids[0], -1))
    labels = np.where(values < 1000, values, values // 1000)
    classes = look_up(labels, known, scene.label)
    has_instance = values % 1000 > 0 if is_kitti else values >= 1000  # Cityscapes counts from 0
    return from_maps(classes, np.where(has_instance, values, 0), thing_flags(categories))


# Class maps, and instance masks alone


def class_map_scenes(root: Path, for_eval: bool) -> FoundScenes:
    if not (child(root, "images") and child(root, "classes")):
        return [], [], []
    classes = by_stem(list_files(root / "classes"))
    instances = by_stem(list_files(root / "instances")) if child(root, "instances") else {}
    images = by_stem(list_files(root / "images"))
    scenes = [Scene(stem, images[stem], classes.get(stem), "class maps", instances.get(stem)) for stem in images]
    return scenes, [], listed_categories(root, [])


def read_class_map(scene: Scene, categories: Sequence[Category], size: tuple) -> Panoptic:
    is_thing = thing_flags(categories)
    values = read_ids(scene.label)
    grey_as_rgb = 0x010101
    if values.max() > 65535 and not (values % grey_as_rgb).any():
        values //= grey_as_rgb
    classes = look_up(values, {0: -1, 255: -1} | places_by_id(categories), scene.label)
    if not scene.segments and is_thing[classes[classes >= 0]].any():
        raise BadFile(f"{scene.label}: holds things, but instances/ has no image of the same stem")
    instances = read_instances(scene.segments) if scene.segments else np.zeros_like(values)
    check_sizes(values, scene.label, instances, scene.segments)
    return from_maps(classes, instances, is_thing)


def masks_in(folder: Path) -> list[Scene]:
    return [Scene(stem_of(image), image, mask, "instance masks") for image, mask in pair_masks(folder).items()]


def mask_scenes(root: Path, for_eval: bool) -> FoundScenes:
    train_folder, val_folder = split_folders(root)
    train = masks_in(train_folder or root)
    val = masks_in(val_folder) if val_folder else []
    categories = listed_categories(root, [Category(1, "object", 1)]) if train or val else []
    return train, val, categories


def read_mask_label(scene: Scene, categories: Sequence[Category], size: tuple) -> Panoptic:
    """Objects are of the thing class, and the rest is the first stuff class."""
    is_thing = thing_flags(categories)
    advice = "put maps of classes in classes/, and instance or binary masks in instances/"
    if is_thing.sum() != 1 or is_thing.all():
        raise BadFile(f"{scene.label}: instance masks alone need one thing class and a stuff class; {advice}")
    instances = read_instances(scene.label)
    if holds_classes(instances):
        raise BadFile(f"{scene.label}: a few values each cover several separate parts, as classes do; {advice}")
    classes = np.where(instances > 0, is_thing.argmax(), is_thing.argmin())
    return from_maps(classes, instances, is_thing)


# A labelling tool's export


def unnumbered(name: str) -> str:
    return re.sub(r"[-_ #.]*\d+$", "", name)  # cell-12 is a cell


def check_class_names(root: Path, items: list[Outlined], categories: list[Category]) -> None:
    """Refuse typed names that would make several classes of one: cell and Cell, or cell-1 and cell-2."""
    if len({category.name.lower() for category in categories}) < len(categories):
        raise UserError(f"{root}: its labels' names differ only in case; spell them alike, or list them in classes.txt")
    siblings = 0  # names that differ from another of their image only in the number
    repeats = 0
    for item in items:
        names = [outline.name for outline in item.outlines if outline.name[-1:].isdecimal()]
        siblings += len(set(names)) - len(set(map(unnumbered, names)))
        repeats += len(names) - len(set(names))
    if siblings > repeats:
        advice = "list the classes in classes.txt, where the line `1, cell, thing` makes cell-1 and cell-2 one class"
        raise UserError(f"{root}: its labels' names differ only in a number; {advice}")


def outlined_scenes(root: Path, for_eval: bool) -> FoundScenes:
    items, categories = read_export(root, for_eval)
    if not items:
        return [], [], []
    if not for_eval and not (root / "classes.txt").exists():
        check_class_names(root, items, categories)
    scenes = collections.defaultdict(list)
    files: dict[Path, Path] = {}  # by image
    stems = collections.Counter((stem_of(item.image), item.split) for item in items)
    for item in items:
        if files.setdefault(item.image, item.file) != item.file:
            raise UserError(f"{files[item.image]} and {item.file} both label {item.image}; keep only one of them")
        name = stem_of(item.image)
        is_labelled = item.outlines or stem_of(item.file) == name  # COCO also lists the images that nobody has got to
        if stems[name, item.split] > 1:
            name = os.path.relpath(item.image, root).replace(os.sep, "_").lstrip("._")
        label = item.file if is_labelled else None
        scenes[item.split].append(Scene(name, item.image, label, "outlines", item))

    # The images beside them are unlabelled too.
    for folder in sorted({item.image.parent for item in items if item.split == "train"}):
        for stem, image in by_stem(list_files(folder)).items():
            if image not in files and not stems[stem, "train"]:
                stems[stem, "train"] += 1
                scenes["train"].append(Scene(stem, image))
    return scenes["train"], scenes["val"], with_background(listed_categories(root, categories))


def read_outlined_label(scene: Scene, categories: Sequence[Category], size: tuple) -> Panoptic:
    """What no outline covers is background."""
    places = {class_name(category.name): place for place, category in enumerate(categories)} | {VOID_NAME: -1}
    background = next((place for name, place in places.items() if name.lower() in BACKGROUND_NAMES), -1)
    classes = [background]
    instances = [0]
    stuff = set()
    for number, outline in enumerate(scene.segments.outlines, 1):
        place = places.get(outline.name, places.get(unnumbered(outline.name)))
        if outline.name.lower() in BACKGROUND_NAMES:
            place = background
        elif place is None:
            raise BadFile(f"{scene.label}: {outline.name!r} in {scene.name} is none of the model's classes")
        elif place >= 0 and not categories[place].isthing:
            stuff.add(outline.name)
        classes.append(place)
        instances.append(0 if outline.crowd else number)
    top = draw_outlines(scene.segments, size, stuff)  # [H, W]: indices into those two lists
    return from_maps(np.array(classes)[top], np.array(instances)[top], thing_flags(categories))


# Scenes in any layout

LAYOUTS: dict[str, tuple[Callable, Callable]] = {  # how scenes are found, and how a label is read
    "COCO panoptic labels": (coco_scenes, read_coco_label),
    "Cityscapes' labels": (cityscapes_scenes, read_street_label),
    "KITTI-360's labels": (kitti_360_scenes, read_street_label),
    "class maps": (class_map_scenes, read_class_map),
    "outlines": (outlined_scenes, read_outlined_label),
    "instance masks": (mask_scenes, read_mask_label),
}


def find_scenes(root: Path | None, for_eval: bool = False) -> FoundScenes:
    """In the first layout that fits. Training scenes may be unlabelled. None: the built-in scenes.

    `for_eval` leaves the training labels unopened, where the layout has a validation split.
    """
    if root is None:
        train = [Scene(str(seed), seed, seed) for seed in range(TRAIN_SEED, TRAIN_SEED + 100)]
        val = [Scene(str(seed), seed, seed) for seed in range(VAL_SEED, VAL_SEED + 32)]
        stuff = ("sky", "ground")
        return train, val, [Category(i, name, int(name not in stuff)) for i, name in enumerate(SCENE_CLASSES, 1)]
    for find, _ in LAYOUTS.values():
        train, val, categories = find(root, for_eval)
        if train or val:
            return train, [scene for scene in val if scene.label], categories
    return [], [], []


def require_scenes(name: str, for_eval: bool) -> FoundScenes:
    train, val, categories = find_scenes(find_folder(name) if name else None, for_eval)
    if not train and not val:
        problem = f"no data in a layout that this script reads: it holds {describe_folder(Path(name))}"
        advice = (
            "images/ needs masks/ with the same stems; export YOLO's or VOC's labels as COCO, with polygons or masks"
        )
        raise UserError(f"{name}: {problem}; {advice} (see docs/panoptic.md)")
    if not categories and not for_eval:
        raise UserError(f"{name}: its labels name no class; outline some objects, or give class maps a classes.txt")
    return train, val, categories


def read_scene(scene: Scene, categories: Sequence[Category]) -> tuple[np.ndarray, Panoptic]:
    if isinstance(scene.image, int):
        layers = make_scene(scene.image, SCENE_SIZE)
        image, owner = draw_scene(layers, SCENE_SIZE)
        if isinstance(scene.label, int):  # and not a pseudo-label
            classes = np.array([layer.label for layer in layers])[owner]
            return image, from_maps(classes, owner, thing_flags(categories))
    else:
        image = read_image(scene.image, channel=scene.channel)
    _, read_label = LAYOUTS[scene.layout]
    label = read_label(scene, categories, image.shape[:2])
    check_sizes(image, scene.image, label.ids, scene.label)
    return image, label


def read_scenes(scenes: Iterable[Scene], categories: Sequence[Category]) -> Iterator[tuple[np.ndarray, Panoptic]]:
    """Those that can be read. Training names the others."""
    for scene in scenes:
        with contextlib.suppress(BadFile):
            yield read_scene(scene, categories)


# Which scenes train, and which validate


def choose_shots(scenes: list[Scene], shots: str) -> list[Scene]:
    """`shots` is all, a number, a file that lists names, or places in the images sorted by path, such as @0,12."""
    labelled = [scene for scene in scenes if scene.label is not None]
    if re.fullmatch(r"@\d+(,\d+)*", shots):
        places = [int(place) for place in shots[1:].split(",")]
        by_path = sorted(scenes, key=lambda scene: str(scene.image))
        if max(places) >= len(by_path) or any(by_path[place].label is None for place in places):
            raise UserError(f"--shots={shots}: not all of these are labelled, among {len(scenes)} training images")
        return [by_path[place] for place in places]
    if shots == "all" or shots.isdecimal():
        shuffled = stable_order(labelled, lambda scene: scene.name)
        return shuffled if shots == "all" else shuffled[: int(shots)]
    by_name = {scene.name: scene for scene in labelled}
    chosen = {}
    for line in read_list(Path(shots)):
        known = [name for name in names_in_line(line) if name in by_name]
        if not known:
            raise UserError(f"{shots}: {line!r} is not a labelled training image")
        chosen[known[0]] = by_name[known[0]]
    return list(chosen.values())


def split_scenes(cfg: Any) -> FoundScenes:
    """All training scenes, the labelled validation scenes, and the classes. Says which those are."""
    for remembering in (read_scaled, measure_objects):
        remembering.cache_clear()  # the files may have changed since an earlier job of this process
    for_eval = cfg.mode != "train"
    needs_data = not (for_eval and cfg.val_data)
    train, val, categories = require_scenes(cfg.data, for_eval) if needs_data else ([], [], [])
    own = train + val
    source = "of the validation split"
    if cfg.val_data:
        other_train, other_val, _ = require_scenes(cfg.val_data, for_eval=True)
        val = other_val or [scene for scene in other_train if scene.label is not None]
        source = f"of {cfg.val_data}"
    elif not val:
        spare = {scene.name for scene in train if scene.label is not None}
        if cfg.shots != "all" and not cfg.shots.isdecimal():
            spare -= {shot.name for shot in choose_shots(train, cfg.shots)}
        elif len(spare) == 1:
            spare = set()
        train, val = hold_out(train, lambda scene: scene.name in spare)
        source = f"held out from training ({some([scene.name for scene in val])})"
        if not val:
            val = choose_shots(train, cfg.shots)
            source = "that are also trained on, so the scores flatter; label one more, or give --val_data"
    if not val:
        raise UserError(f"{cfg.val_data or cfg.data}: none of its images has a label")
    say_found(cfg, own, val if cfg.val_data else [], f"validating on {len(val)} image(s) {source}")
    return train, val, categories


def shots_and_pool(scenes: list[Scene], cfg: Any) -> tuple[list[Scene], list[Scene]]:
    """The scenes that train with their true labels, and the others that have pseudo-labels."""
    limit = cfg.max_samples or None
    shots = choose_shots(scenes, cfg.shots)[:limit]
    if not shots:
        raise UserError(f"{cfg.data}: --shots={cfg.shots} gives no labelled training image")
    if not cfg.pseudo_labels:
        return shots, []
    if cfg.stage == 1:
        raise UserError("pseudo-labels are for the student; add --stage=2")
    taken = {shot.name for shot in shots}
    others = stable_order([scene for scene in scenes if scene.name not in taken], lambda scene: scene.name)
    labels, _ = coco_labels(find_folder(cfg.pseudo_labels) / "panoptic.json")
    others = [scene for scene in others if scene.name in labels]
    pool = [Scene(scene.name, scene.image, channel=scene.channel, **labels[scene.name]) for scene in others]
    if not pool:
        raise UserError(f"{cfg.pseudo_labels}: labels none of the unlabelled training images")
    return shots, pool[:limit]


# What the shots, the labelled training images, hold

MEASURED_SHOTS = 256  # at most this many are read before training
SMALL_OBJECT = 1 / 8  # of the image's shorter side: objects under this, on one background, are seen in tiles


def as_categories(rows: Sequence[Sequence]) -> tuple[Category, ...]:
    """From the plain lists that a checkpoint holds."""
    return tuple(Category(*row) for row in rows)


def object_areas(label: Panoptic, categories: Sequence[Category]) -> np.ndarray:
    """[segments + 1]: the pixels of each single object; 0 for void, stuff and crowds."""
    is_object = thing_flags(categories)[label.classes] & (label.classes >= 0) & ~label.crowd
    return is_object * np.bincount(label.ids.ravel(), minlength=len(is_object))


def measure_shots(shots: list[Scene], categories: Sequence[Category]) -> tuple[dict, np.ndarray]:
    """The facts about its data that a model keeps, and each class's fraction of the pixels."""
    pixels = np.zeros(len(categories) + 1)  # the last is void
    objects = np.zeros(len(categories), int)
    areas: list[int] = []
    sizes: list[tuple] = []
    grey = True
    problems = []
    for shot in shots[:MEASURED_SHOTS]:
        try:
            image, label = read_scene(shot, categories)
        except BadFile as error:
            problems.append(error)
            continue
        segment_areas = np.bincount(label.ids.ravel(), minlength=len(label.classes))
        np.add.at(pixels, label.classes, segment_areas)
        own_areas = object_areas(label, categories)
        np.add.at(objects, label.classes[own_areas > 0], 1)
        areas.extend(own_areas[own_areas > 0])
        grey = grey and models.is_colourless(image)
        sizes.append(label.ids.shape)
    if not sizes:
        raise UserError(f"no labelled training image can be read: {problems[0]}")
    for problem in problems:
        warn_on_rank_0(f"left out: {problem}")
    frequencies = pixels / pixels.sum()
    report_classes(categories, frequencies, objects, len(sizes))
    return {
        "categories": [list(category) for category in categories],
        "size": np.median(sizes, axis=0).tolist(),  # (height, width)
        "diameter": 2 * math.sqrt(np.median(areas) / math.pi) if areas else 0.0,  # of the median object, as a disc
        "grey": grey,  # it has seen no colour
        "thresholds": {},  # see the script's `calibrate`
    }, frequencies


def report_classes(categories: Sequence[Category], frequencies: np.ndarray, objects: np.ndarray, shots: int) -> None:
    """Print what the shots hold, and refuse labels from which nothing can be learned."""
    width = max(len("class"), *(len(category.name) for category in categories))
    say(f"{'class':{width}}   pixels  objects  (in {shots} labelled images)")
    for category, frequency, count in zip(categories, frequencies, objects):
        if frequency:
            say(f"{category.name:{width}}  {frequency:7.2%}  {count if category.isthing else 'stuff':>7}")
    void = frequencies[-1]
    say(f"{'void':{width}}  {void:7.2%}")

    absent = [category.name for category, frequency in zip(categories, frequencies) if not frequency]
    advice = "an instance mask needs 0 on the background; in a class map, 0 and 255 are void unless they are listed"
    if len(categories) - len(absent) < min(len(categories), 2):
        raise UserError(f"nothing to tell apart: no label holds {some(absent)}, and {void:.0%} is void; {advice}")
    if absent:
        say(f"{len(absent)} class(es) occur in none of these labels, and will not be learned: {', '.join(absent)}")
    if void > 0.5:
        say(f"{void:.0%} of the shots' pixels are void, which is neither learned nor scored; {advice}")


def choose_scale(facts: dict, cfg: Any) -> dict:
    """Two more facts: the view's pixels for each of a training image's, and whether any image is seen so, in tiles."""
    to_cover_view = models.scale_to_cover(facts["size"], cfg.view)
    backgrounds = sum(not isthing for _, _, isthing in facts["categories"])
    diameter = facts["diameter"]
    are_small = backgrounds <= 1 and diameter < SMALL_OBJECT * min(facts["size"])
    if cfg.pixel_scale:
        scale = cfg.pixel_scale
    elif cfg.object_size and diameter and (are_small or cfg.student == "any_scale"):
        scale = min(cfg.object_size / diameter, 4)
        if cfg.stage == 1:
            scale = max(scale, to_cover_view)  # DINOv2 runs on a whole view, so let the image fill it
        scale = 2 ** (round(2 * math.log2(scale)) / 2)  # in half octaves, so that nearly 1 needs no resampling
    else:
        say(f"images are seen whole, at about {to_cover_view:.3g} times their size")
        return {"pixel_scale": to_cover_view, "tiled": False}
    say(f"objects are about {diameter:.0f} pixels across: images are seen at {scale:.3g} times, in tiles")
    return {"pixel_scale": scale, "tiled": True}


# Training views: pixels [H, W, 3], classes [H, W] (-1 on void) and instances [H, W] (0 on stuff, -1 if unknown)


class ViewRule(NamedTuple):
    """How views are cut from scenes."""

    categories: tuple[Category, ...]
    size: tuple[int, ...]  # (height, width)
    min_zoom: float
    turns: bool  # also transpose and flip upside down
    tile_scale: float  # the view's pixels for each of the image's; 0: a view shows most of a scene


@functools.lru_cache(16)  # a small window should not cost the reading of a large field
@stored
def read_scaled(scene: Scene, rule: ViewRule) -> tuple[np.ndarray, Panoptic]:
    """A scene, no larger than the closest view can use."""
    image, label = read_scene(scene, rule.categories)
    usual = rule.tile_scale or models.scale_to_cover(image.shape, rule.size)
    scale = min(usual / rule.min_zoom, 1)
    height, width = (math.ceil(side * scale) for side in image.shape[:2])
    ids = resize(label.ids, height, width, nearest=True)
    ids = ids.astype(np.uint8) if len(label.classes) <= 256 else ids  # a quarter of the bytes to turn and cut
    return resize(image, height, width), label._replace(ids=ids)


def turn_at_random(pictures: list[np.ndarray], rng: np.random.Generator, turns: bool) -> list[np.ndarray]:
    """Mirrored or not; with `turns`, in any of the eight ways to lay a picture down."""
    mirror, upside_down, transpose = rng.random(3) < 0.5
    across = -1 if mirror else 1
    down = -1 if turns and upside_down else 1
    flipped = [picture[::down, ::across] for picture in pictures]
    return [picture.swapaxes(0, 1) for picture in flipped] if turns and transpose else flipped


def cut_scene(image: np.ndarray, ids: np.ndarray, rule: ViewRule, rng: np.random.Generator) -> tuple:
    """Most of the picture, flipped and zoomed, as in the paper."""
    image, ids = turn_at_random([image, ids], rng, rule.turns)
    height, width = rule.size
    widest = min(ids.shape[0] / height, ids.shape[1] / width)  # image pixels for a pixel of the view
    step = widest * rng.uniform(rule.min_zoom, 1) * 0.9999  # rounding must not push the box over the edge
    top = rng.uniform(0, ids.shape[0] - step * height)
    left = rng.uniform(0, ids.shape[1] - step * width)
    box = (left, top, left + step * width, top + step * height)
    return resize(image, height, width, box), resize(ids, height, width, box, nearest=True)


def corner_around(values: np.ndarray, is_wanted: Callable, size: Any, tries: int, rng: np.random.Generator) -> Any:
    """The (top, left) of a window around the first of some random pixels whose value is wanted, if any is."""
    pixels = rng.integers(values.shape, size=(tries, 2))
    first = is_wanted(values[*pixels.T]).argmax()
    corner = pixels[first] - rng.integers(size)
    return corner.clip(0, np.maximum(values.shape - size, 0))


def cut_window(
    image: np.ndarray, ids: np.ndarray, is_thing: Any, rule: ViewRule, zoom: float, rng: np.random.Generator
) -> tuple:
    """For small objects: a part of the picture, at `zoom` times the tiles' scale. `is_thing` has a flag for each id."""
    height, width = rule.size
    stored_scale = min(rule.tile_scale / rule.min_zoom, 1)
    shown = np.array(rule.size) * stored_scale / (rule.tile_scale * zoom)  # (height, width) of the window
    shown = np.ceil(shown).astype(int)
    top, left = corner_around(ids, is_thing.take, shown, 16, rng)  # objects may be rare
    window = np.s_[top : top + shown[0], left : left + shown[1]]
    image, ids = turn_at_random([image[window], ids[window]], rng, rule.turns and height == width)

    if ids.shape != tuple(shown):  # a small image: beyond its edge is void
        padding = [(0, missing) for missing in shown - ids.shape]
        image = np.pad(image, [*padding, (0, 0)], "symmetric")
        ids = np.pad(ids, padding)
    return resize(image, height, width), resize(ids, height, width, nearest=True)


def draw_view(scene: Scene, rule: ViewRule, rng: np.random.Generator, zoom: float = 1) -> tuple[np.ndarray, ...]:
    image, (ids, classes, crowd) = read_scaled(scene, rule)
    is_thing = thing_flags(rule.categories)[classes] & (classes >= 0)  # [segments + 1]
    if rule.tile_scale:
        if rng.random() < 0.5:  # the other half keep the labels' exact outlines
            zoom *= rule.min_zoom ** rng.uniform(-1, 1)
        image, ids = cut_window(image, ids, is_thing, rule, zoom, rng)
    else:
        image, ids = cut_scene(image, ids, rule, rng)
    instances = np.arange(len(classes), dtype=np.int32) * is_thing
    instances[crowd | (classes < 0)] = -1
    return image, classes.astype(np.int16).take(ids), instances.take(ids)


def _shift_against(pixels: np.ndarray, host: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The (dy, dx) that lays pixels [N, 2] against a random side of host [M, 2], and a little over it."""
    angle = rng.uniform(0, 2 * math.pi)
    direction = np.array([math.sin(angle), math.cos(angle)])  # from the host to the copy
    smaller = min(len(pixels), len(host))
    overlap = rng.uniform(0.1, 0.6) * math.sqrt(smaller)  # pixels
    host_front = host[(host @ direction).argmax()]
    own_back = pixels[(pixels @ direction).argmin()]
    shift = host_front - own_back - overlap * direction
    return shift.round().astype(int)


def paste_objects(drawn: tuple, donor: tuple, rng: np.random.Generator, amount: float) -> tuple[np.ndarray, ...]:
    """Copy-paste another view's objects, most of them against this one's: a few labels show too few that touch."""
    image, classes, instances = (part.copy() for part in drawn)
    source_image, source_classes, source = donor
    hosts = np.setdiff1d(instances, [-1, 0])
    cut = np.union1d(source[[0, -1]], source[:, [0, -1]])  # by the view's edge
    whole = np.setdiff1d(source[source > 0], cut)
    count = rng.integers(2, int(5 + amount * len(hosts))) if len(whole) else 0
    for _ in range(count):
        pixels = np.argwhere(source == rng.choice(whole))  # [N, 2]: (y, x)
        host = rng.integers(instances.shape, size=(1, 2))  # anywhere
        if len(hosts) and rng.random() < 2 / 3:
            host = np.argwhere(drawn[2] == rng.choice(hosts))
        places = pixels + _shift_against(pixels, host, rng)
        in_view = ((places >= 0) & (places < instances.shape)).all(1)
        origin = tuple(pixels[in_view].T)
        target = tuple(places[in_view].T)

        numbers = instances.clip(min=0)
        areas = np.bincount(numbers.ravel())
        hidden = np.bincount(numbers[target], minlength=len(areas))
        if (hidden <= areas / 2)[1:].all():  # no object may vanish
            image[target] = source_image[origin]
            classes[target] = source_classes[origin]
            instances[target] = len(areas)
    return image, classes, instances


def vary_exposure(image: np.ndarray, rng: np.random.Generator, amount: float) -> np.ndarray:
    """As another instrument would record it: another gamma, gain, black level and noise."""
    gamma = math.exp(0.15 * amount * rng.uniform(-1, 1))
    levels = (image / np.float32(255)) ** gamma
    gain = math.exp(amount * rng.uniform(-0.8, 1.6))
    brightest = max(float(levels.max()), 0.01)
    levels *= min(gain, max(1.2 / brightest, 1))  # little of it burns out
    black = 0.2 * amount * rng.random() ** 3  # this and the noise are mostly slight
    noise = 0.1 * amount * rng.random() ** 3 * float(levels.max())
    grain = rng.standard_normal((*image.shape[:2], 1), np.float32)
    levels = black + (1 - black) * levels + noise * grain
    return (255 * levels).round().clip(0, 255).astype(np.uint8)


def with_defects(view: tuple, share: float, rule: ViewRule, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """A share of views get shading, noise, and perhaps margins, lettering or few objects. What is hidden is stuff."""
    if not share or rng.random() >= share:
        return view
    image, classes, instances = view
    picture, erased = microscopy.add_defects(image / np.float32(255), instances, rng)
    background = thing_flags(rule.categories).argmin()
    return to_bytes(255 * picture), np.where(erased, np.int16(background), classes), instances * ~erased


def draw_colour_jitter(rng: np.random.Generator, amount: float) -> np.ndarray:
    """Changes of brightness, contrast, saturation and hue, which the training step applies on its device."""
    changes = amount * rng.uniform(-1, 1, 4)
    changes[3] *= 0.25
    return changes.astype(np.float32)


def vary_pixels(pixels: np.ndarray, rng: np.random.Generator, jitter: float, exposure: float) -> dict:
    amounts = draw_colour_jitter(rng, jitter)
    return {"pixels": vary_exposure(pixels, rng, exposure) if exposure else pixels.copy(), "jitter": amounts}


# Samples and their targets

TOUCHING_WEIGHT = 5  # in our teacher's loss on depths, of a pixel where two instances meet
OFF_SCALE_SHARE = 0.25  # of the samples of a student that finds the scale
SMALL_INSTANCE = 1 / 512  # of a view, which is 4096 pixels of Cityscapes: SPINO's student counts these three times


class SceneSet(NamedTuple):
    shots: list[Scene]  # with true labels
    pool: list[Scene]  # with the teacher's labels
    rule: ViewRule
    class_weights: np.ndarray  # [classes + 1], in the semantic loss; the last is void's


def relative_depths(instances: np.ndarray) -> np.ndarray:
    """Each pixel's distance from its instance's outline, as a fraction of the largest in that instance. 0 outside."""
    from scipy.ndimage import distance_transform_edt
    from skimage.segmentation import find_boundaries

    numbers = instances.clip(min=0)
    rims = find_boundaries(numbers, mode="inner")  # the picture's edge is no outline
    from_rim = distance_transform_edt(~rims) if rims.any() else 0
    distances = (from_rim + 0.5) * (numbers > 0)
    largest = np.full(numbers.max() + 1, 0.5)
    np.maximum.at(largest, numbers.ravel(), distances.ravel())
    return distances / largest[numbers]


@stored  # a run draws each view many times; 11 bytes a pixel
def fixed_view(
    scene: Scene, donor: Scene, rule: ViewRule, seed: tuple, pasting: float, defect_share: float, with_depths: bool
) -> tuple:
    """The view that a seed gives, and its depths or None. With `pasting`, half have objects of `donor` too."""
    rng = np.random.default_rng(seed)
    view = draw_view(scene, rule, rng)
    if pasting and rng.random() < 0.5:
        view = paste_objects(view, draw_view(donor, rule, rng), rng, pasting)
    view = with_defects(view, defect_share, rule, rng)
    return view, relative_depths(view[2]).astype(np.float16) if with_depths else None


def boundary_targets(instances: np.ndarray, points: np.ndarray, rim: int) -> tuple[np.ndarray, np.ndarray]:
    """For points [N, 2], given as (y, x): whether no outline is within `rim`; and whether two objects meet there."""
    height, width = instances.shape
    ys, xs = points.T
    steps = np.array([-rim, 0, rim])
    rows = (ys + steps[:, None, None]).clip(0, height - 1)  # [3, 1, N]
    columns = (xs + steps[:, None]).clip(0, width - 1)  # [3, N]
    around = instances[rows, columns].reshape(9, -1)
    own = instances[ys, xs]  # [N]: 0 on stuff, -1 if unknown
    differs = around != own
    beside_another = (differs & (around > 0)).any(0)
    return ~differs.any(0), (own > 0) & beside_another


def teacher_sample(scenes: SceneSet, shot: int, variant: int, size: Any, cfg: Any, rng: np.random.Generator) -> dict:
    """Targets at random points of a crop. Each shot has a few fixed views, so that their features can be cached."""
    shots, _, rule, class_weights = scenes
    seed = (cfg.seed, shot, variant)
    donor = shot if rule.tile_scale else (shot + variant) % len(shots)  # cells of another exposure would not fit in
    with_depths = cfg.boundary_loss == "depth"
    view, depths = fixed_view(shots[shot], shots[donor], rule, seed, cfg.pasting, cfg.defect_share, with_depths)
    image, classes, instances = view
    if with_depths:
        corner = corner_around(depths, lambda depth: (depth > 0) & (depth < 0.3), size, 8, rng)  # near an outline
    else:
        corner = rng.integers(cfg.view - size + 1)
    crop = tuple(map(slice, corner, corner + size))
    sample = vary_pixels(image[crop], rng, cfg.jitter, cfg.exposure)

    points = corner + rng.integers(size, size=(cfg.points, 2))  # (y, x) in the view
    kinds = classes[*points.T]  # [N]: -1 on void
    interior, touching = boundary_targets(instances, points, cfg.rim)
    weight = instances[*points.T] >= 0  # neither void nor crowd
    if with_depths:  # the valley between two objects is as wide as they are large, where a rim is thin
        interior = depths[*points.T]
        weight = np.where(touching, TOUCHING_WEIGHT, kinds >= 0)  # stuff counts too, so that it has no depth
    return sample | {
        "key": f"{shot} {variant}",  # names the view in the cache of features
        "view": np.ascontiguousarray(image),
        "view_jitter": draw_colour_jitter(np.random.default_rng([*seed, 1]), cfg.view_jitter),
        "places": ((points + 0.5) / cfg.view)[:, ::-1].astype(np.float32),  # (x, y) in 0..1 of the view
        "pixel_places": ((points - corner + 0.5) / size)[:, ::-1].astype(np.float32),  # the same, of the crop
        "classes": kinds,
        "semantic_weight": class_weights[kinds],
        "interior": interior.astype(np.float32),  # the boundary head's target
        "boundary_weight": weight.astype(np.float32),
    }


def student_targets(classes: np.ndarray, instances: np.ndarray, crop: tuple, sigma: int) -> dict:
    """In the crop: a peak at each instance's centre of mass, and each pixel's offset to it, as (dy, dx) in sigmas."""
    numbers = instances.clip(min=0)
    places = np.indices(instances.shape)  # [2, H, W]: y and x
    areas = np.bincount(numbers.ravel())
    sums = np.stack([np.bincount(numbers.ravel(), axis.ravel()) for axis in places])
    centres = sums / areas.clip(min=1)  # [2, instances + 1], of the whole view: the crop does not move them

    numbers = numbers[crop]
    places = places[:, *crop]
    ys = places[0, :, :1]  # [h, 1]
    xs = places[1, :1]  # [1, w]
    spread = 2 * sigma**2
    heat = np.zeros(numbers.shape, np.float32)
    for number in np.setdiff1d(numbers, [0]):
        y, x = centres[:, number].round()
        down = np.exp(-((ys - y) ** 2) / spread, dtype=np.float32)
        across = np.exp(-((xs - x) ** 2) / spread, dtype=np.float32)
        np.maximum(heat, down * across, out=heat)
    offsets = ((centres[:, numbers] - places) / sigma).astype(np.float32)
    return {"classes": classes[crop].copy(), "instances": instances[crop].copy(), "centre": heat, "offset": offsets}


def student_sample(scenes: SceneSet, scene: Scene, size: np.ndarray, cfg: Any, rng: np.random.Generator) -> dict:
    """Targets at every pixel of a crop, from a fresh view."""
    _, _, rule, class_weights = scenes
    if rule.tile_scale:  # a window may as well be the crop
        rule = rule._replace(size=tuple(size.tolist()))
    image, classes, instances = with_defects(draw_view(scene, rule, rng), cfg.defect_share, rule, rng)
    corner = rng.integers(classes.shape - size + 1)
    crop = tuple(map(slice, corner, corner + size))
    sample = vary_pixels(image[crop], rng, cfg.jitter, cfg.exposure)
    sample |= student_targets(classes, instances, crop, cfg.sigma)
    sample["semantic_weight"] = class_weights[sample["classes"]]
    if cfg.student != "unet":
        areas = np.bincount(instances.clip(min=0).ravel())
        is_small = areas[instances[crop]] < SMALL_INSTANCE * math.prod(cfg.view)
        sample["semantic_weight"][is_small & (instances[crop] > 0)] *= 3
    return sample


@functools.lru_cache(2**15)
def measure_objects(scene: Scene, categories: tuple[Category, ...]) -> tuple[float, float]:
    """The fraction of a scene that objects cover, and the median one's diameter in pixels; 0 if there is none."""
    _, label = read_scene(scene, categories)
    areas = object_areas(label, categories)
    diameter = 2 * math.sqrt(np.median(areas[areas > 0]) / math.pi) if areas.any() else 0
    return areas.sum() / label.ids.size, diameter


def any_scale_sample(scenes: SceneSet, scene: Scene, size: np.ndarray, cfg: Any, rng: np.random.Generator) -> dict:
    """As `student_sample`, with objects of about cfg.object_size, or of a size at which only their scale is learned."""
    rule = scenes.rule._replace(size=tuple(size.tolist()), min_zoom=1, tile_scale=1)
    is_restained = rng.random() < cfg.restain_share
    if is_restained:  # tissue is crowded, so take the fuller of two scenes
        other = scenes.shots[rng.integers(len(scenes.shots))]
        scene = max(scene, other, key=lambda scene: measure_objects(scene, rule.categories))
    diameter = measure_objects(scene, rule.categories)[1] or cfg.object_size
    octaves = math.log2(diameter / cfg.object_size)  # by which the scene's objects are too large
    is_off_scale = rng.random() < OFF_SCALE_SHARE
    if is_off_scale:
        shrink = octaves - rng.uniform(-2.6, 2)  # octaves
    elif rng.random() < 0.5:
        shrink = round(octaves)  # mostly 0, which keeps the labels' exact outlines
    else:
        shrink = octaves - rng.uniform(-0.9, 0.9)
    view = draw_view(scene, rule, rng, 2.0**-shrink)
    if not is_off_scale and rng.random() < cfg.pasting:
        view = paste_objects(view, draw_view(scene, rule, rng, 2.0**-shrink), rng, amount=1)

    image, classes, instances = view
    is_photo = rng.random() < cfg.photo_share
    if is_photo:
        image = to_bytes(255 * microscopy.draw_photo(rule.size[0], rule.size[1], rng))
        classes = np.full_like(classes, thing_flags(rule.categories).argmin())
        instances = np.zeros_like(instances)
    elif is_restained:
        image = to_bytes(255 * microscopy.restain(image / np.float32(255), relative_depths(instances), rng))
    if not is_photo:
        image, classes, instances = with_defects((image, classes, instances), cfg.defect_share, rule, rng)

    sample = vary_pixels(image, rng, cfg.jitter, cfg.exposure)
    ungrouped = np.full_like(instances, -1) if is_off_scale else instances
    sample |= student_targets(classes, ungrouped, np.s_[:, :], cfg.sigma)
    sample["semantic_weight"] = scenes.class_weights[classes] * (0.3 if is_off_scale else 1)
    sample["size_weight"] = np.float32(instances > 0) * (1 if is_off_scale else 0.1)  # so that no size is favoured
    return sample | {"octaves": np.float32(octaves - shrink), "is_photo": is_photo}


# Panoptic quality and mean IoU, by panopticapi's rules


def count_matches(guess: Panoptic, truth: Panoptic) -> dict[int, list[float]]:
    """For each class: the summed IoU of its matches, TP, FP, FN, and its pixels' intersection and union."""
    # Only the pairs of segments that overlap are listed, so memory is linear in their number.
    keys = truth.ids.astype(np.int64) * len(guess.classes) + guess.ids
    pairs, overlap = np.unique(keys, return_counts=True)
    of_truth, of_guess = np.divmod(pairs, len(guess.classes))  # each pair's two segments; 0 is void
    true_area = np.bincount(of_truth, overlap, len(truth.classes))
    guessed_area = np.bincount(of_guess, overlap, len(guess.classes))
    on_void = np.bincount(of_guess, overlap * (of_truth == 0), len(guess.classes))  # a guess is not blamed for these
    unions = true_area[of_truth] + guessed_area[of_guess] - overlap - on_void[of_guess]
    iou = overlap / unions.clip(min=1)
    same_class = truth.classes[of_truth] == guess.classes[of_guess]
    matched = same_class & (iou > 0.5) & ~truth.crowd[of_truth]
    has_match = np.bincount(of_guess, matched, len(guess.classes)) > 0

    counts = {}
    present = set(truth.classes[true_area > 0]) | set(guess.classes[guessed_area > 0])
    for kind in present - {-1}:
        true = (truth.classes == kind) & (true_area > 0)
        guessed = (guess.classes == kind) & (guessed_area > 0)
        last_crowd = np.flatnonzero(true & truth.crowd)[-1:]  # panopticapi counts no other
        on_crowd = np.bincount(of_guess, overlap * np.isin(of_truth, last_crowd), len(guess.classes))
        excused = on_void + on_crowd > guessed_area / 2
        false = guessed & ~has_match & ~excused
        summed_iou = iou[matched & true[of_truth]].sum()
        hits = (guessed & has_match).sum()
        missed = (true & ~truth.crowd).sum() - hits
        both = overlap[true[of_truth] & guessed[of_guess]].sum()
        either = true_area[true].sum() + (guessed_area - on_void)[guessed].sum() - both
        figures = (summed_iou, hits, false.sum(), missed, both, either)
        counts[int(kind)] = [float(figure) for figure in figures]
    return counts


def all_background(truth: Panoptic, categories: Sequence[Category]) -> Panoptic:
    """The baseline's answer: every pixel has the first class of stuff."""
    first_stuff = thing_flags(categories).argmin()
    classes = np.array([-1, first_stuff])  # of void, and of the one segment
    return Panoptic(np.ones_like(truth.ids), classes, np.zeros(2, bool))


def mean_percent(values: np.ndarray) -> float:
    return float(100 * values.sum() / max(len(values), 1))


def panoptic_quality(counts: list[dict], categories: Sequence[Category]) -> dict:
    """PQ, SQ, RQ and mIoU from each image's `count_matches`. A mean is over the classes that occur."""
    totals = np.zeros((len(categories), 6))
    for image_counts in counts:
        for kind, values in image_counts.items():
            totals[kind] += values
    summed_iou, hits, false, missed, both, either = totals.T  # each [classes]
    cases = hits + false / 2 + missed / 2
    by_class = {
        "pq": summed_iou / cases.clip(min=0.5),
        "sq": summed_iou / hits.clip(min=1),
        "rq": hits / cases.clip(min=0.5),
        "iou": both / either.clip(min=1),
    }
    per_class = {}
    for kind in np.flatnonzero(cases + either).tolist():
        name = categories[kind].name
        per_class[name] = {key: float(100 * by_class[key][kind]) for key in by_class}

    occurs = cases > 0
    is_thing = thing_flags(categories)
    return {
        "pq": mean_percent(by_class["pq"][occurs]),
        "sq": mean_percent(by_class["sq"][occurs]),
        "rq": mean_percent(by_class["rq"][occurs]),
        "miou": mean_percent(by_class["iou"][either > 0]),
        "pq_things": mean_percent(by_class["pq"][occurs & is_thing]),
        "pq_stuff": mean_percent(by_class["pq"][occurs & ~is_thing]),
        "per_class": per_class,
    }


def say_outcome(counts: list[dict], categories: Sequence[Category]) -> None:
    """The scores in a user's terms."""
    of_things = [values for image in counts for kind, values in image.items() if categories[kind].isthing]
    if of_things:
        _, hits, false, missed, _, _ = np.sum(of_things, 0)
        say(f"found {hits:.0f} of the {hits + missed:.0f} labelled objects, and {false:.0f} that match no label")


# What predict and eval write: COCO's panoptic format, instance images, overlays and a table

SEGMENT_COLUMNS = "image,segment,instance,class,area,centre_x,centre_y,left,top,width,height,confidence,scale"


class Objects(NamedTuple):
    instances: np.ndarray  # int32 [H, W]: the things, numbered from 1; 0 elsewhere
    segments: list[dict]  # things and stuff, as in panoptic.json: category_id, instance, area, centre, bbox, score
    label: Panoptic  # each pixel's segment, and each segment's index into the categories
    confidences: np.ndarray  # for each segment of `label`
    scale: float  # at which the image was seen in tiles; 0: it was seen whole


def describe_objects(label: Panoptic, confidences: np.ndarray, categories: Sequence[Category], scale: float) -> Objects:
    from scipy.ndimage import find_objects

    segments = []
    instances = np.zeros(len(label.classes), np.int32)  # each segment's number among the things
    things = 0
    for number, box in enumerate(find_objects(label.ids), 1):
        if box is None:  # it has become void
            continue
        rows, columns = box
        inside = label.ids[box] == number
        area = int(inside.sum())
        x = inside.sum(0) @ np.r_[columns] / area  # regionprops would list each pixel of a large background
        y = inside.sum(1) @ np.r_[rows] / area
        category = categories[label.classes[number]]
        things += category.isthing
        segment = {"id": number, "category_id": category.id, "iscrowd": 0, "area": area}
        segment["bbox"] = [columns.start, rows.start, inside.shape[1], inside.shape[0]]
        segment["centre"] = [round(float(x), 2), round(float(y), 2)]
        segment["instance"] = things if category.isthing else 0
        instances[number] = segment["instance"]
        segment["score"] = round(float(confidences[number]), 4)
        segments.append(segment)
    return Objects(instances[label.ids], segments, label, confidences, scale)


def paint_segments(image: np.ndarray, label: Panoptic) -> np.ndarray:
    """A colour for each class over the image, and white lines between segments."""
    colours = (label.classes[:, None] + 1) * [97, 173, 53] % 256  # odd steps, so that no two classes share one
    picture = image // 2 + (colours // 2).astype(np.uint8)[label.ids]
    differs_from_above = label.ids[1:, 1:] != label.ids[:-1, 1:]
    differs_from_left = label.ids[1:, 1:] != label.ids[1:, :-1]
    picture[1:, 1:][differs_from_above | differs_from_left] = 255
    return picture


def as_colours(ids: np.ndarray) -> np.ndarray:
    """id = R + 256 G + 65536 B."""
    channels = [(ids >> shift).astype(np.uint8) for shift in (0, 8, 16)]
    return np.dstack(channels)


def object_files(folder: Path, stem: str) -> dict[str, Path]:
    suffixes = {"panoptic": ".png", "instances": ".png", "overlay": ".jpg"}
    return {kind: folder / kind / (stem + suffix) for kind, suffix in suffixes.items()}


def save_objects(folder: Path, scene: Scene, image: np.ndarray, objects: Objects) -> dict:
    """Write one image's pictures. Returns its annotation in panoptic.json, with its "image" entry inside."""
    stem = scene.name
    paths = object_files(folder, stem)
    fits_16_bits = objects.instances.max() < 2**16
    instances = objects.instances.astype(np.uint16) if fits_16_bits else as_colours(objects.instances)
    write_image(paths["panoptic"], as_colours(objects.label.ids))
    write_image(paths["instances"], instances)
    write_image(paths["overlay"], paint_segments(image, objects.label))

    image_id = coco_image_id(scene)  # COCO's evaluator needs the label's own
    if image_id is None:
        image_id = int(stem) if stem.isdecimal() else stem.removesuffix("_leftImg8bit")  # as COCO and Cityscapes do
    name = scene.image.name if isinstance(scene.image, Path) else f"{stem}.png"
    described = {"file_name": name, "height": image.shape[0], "width": image.shape[1], "scale": objects.scale}
    return {"image_id": image_id, "file_name": f"{stem}.png", "segments_info": objects.segments, "image": described}


def with_earlier(path: Path, categories: Sequence[Category], entries: list[dict]) -> tuple[list[Category], list[dict]]:
    """Add the other images of an earlier panoptic.json. Its classes are matched by name, or get an id that is free."""
    check_replaceable(path)
    earlier = read_json(path)
    earlier_categories = {row["id"]: Category(**row) for row in earlier["categories"]}
    by_name = {category.name: category for category in categories}
    listed = list(categories)
    remade = {entry["file_name"]: entry for entry in entries}
    merged = {}  # by file name
    for image, annotation in zip(earlier["images"], earlier["annotations"]):
        merged[annotation["file_name"]] = annotation | {"image": image}
        if annotation["file_name"] in remade:
            continue
        for segment in annotation["segments_info"]:
            category = earlier_categories[segment["category_id"]]
            if category.name not in by_name:
                free_id = max(other.id for other in listed) + 1
                listed.append(category._replace(id=free_id))
                by_name[category.name] = listed[-1]
            segment["category_id"] = by_name[category.name].id
    return listed, list((merged | remade).values())


def as_cell(name: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, and may start one after any separator or line break."""
    name = re.sub(r"[\x00-\x1f\x85\u2028\u2029]", lambda control: ascii(control[0])[1:-1], name)
    return re.sub(r'(^|[,;"])(?=\s*[-=+@])', r"\1'", name)


def save_object_tables(folder: Path, categories: Sequence[Category], entries: list[dict]) -> None:
    """Bring panoptic.json and segments.csv up to date with what `save_objects` returned."""
    say_counts(categories, entries)
    with FileLock(folder / ".tables.lock"):  # another predict may be adding its images
        if (folder / "panoptic.json").exists():
            categories, entries = with_earlier(folder / "panoptic.json", categories, entries)
        ids = [entry["image_id"] for entry in entries]
        if len(set(ids)) < len(ids):  # as with 01.png and 1.png
            ids = [entry["file_name"].removesuffix(".png") for entry in entries]
        names = {category.id: as_cell(category.name) for category in categories}
        images = []
        annotations = []
        table = io.StringIO()
        writer = csv.writer(table, lineterminator="\n")
        for image_id, entry in zip(ids, entries):
            segments = entry["segments_info"]
            images.append(entry["image"] | {"id": image_id})
            annotations.append({"image_id": image_id, "file_name": entry["file_name"], "segments_info": segments})
            name = as_cell(entry["image"]["file_name"])
            for segment in segments:
                which = [name, segment["id"], segment["instance"], names[segment["category_id"]]]
                where = [segment["area"], *segment["centre"], *segment["bbox"]]
                writer.writerow([*which, *where, segment["score"], entry["image"].get("scale")])
        listed = [category._asdict() for category in categories]
        write_json(folder / "panoptic.json", {"images": images, "annotations": annotations, "categories": listed})
        write_text(folder / "segments.csv", f"{SEGMENT_COLUMNS}\n{table.getvalue()}")


def say_counts(categories: Sequence[Category], entries: list[dict]) -> None:
    """The objects of each class: in each image if there are few, and in all."""
    if not thing_flags(categories).any():
        return
    names = {category.id: category.name for category in categories}
    groups = {entry["image"]["file_name"]: [entry] for entry in entries} if len(entries) <= 20 else {}
    groups[f"in all {len(entries)} image(s)"] = entries
    for title, group in groups.items():
        objects = [segment for entry in group for segment in entry["segments_info"] if segment["instance"]]
        counts = collections.Counter(names[segment["category_id"]] for segment in objects)
        found = ", ".join(f"{count} {kind}" for kind, count in counts.most_common())
        say(f"{title}: {found or 'no objects'}")


# ---- Shape. A curve is [51, 3] from base to tip, in metres in the frame of the robot's base
# A Rig is OpenCV's camera model, the robot's measures and a crop. The crop, resized, is the "view" that a model takes.

CURVES_IN_MEAN = 256  # training curves that make the mean curve
MOSS_RIG = Rig(  # of the MoSS data sets, with the published crop
    focal=(885.82, 885.82),
    centre=(635.25, 356.62),
    distortion=(0.0,) * 8,
    rotation=(-0.050404, 0.223569, -0.973384, 0.949343, 0.313411, 0.022826, 0.310173, -0.922925, -0.228041),
    shift=(0.156329, -0.042987, 0.598890),
    image_size=(1280, 720),
    crop=(397, 68, 909, 580),
    length=0.25,
    radius=0.01,
    segments=2,
    max_bend=math.radians(60),
)
RIG_KEYS = {  # of a rig's JSON: how many numbers each may hold, and what they are
    "K": ((9,), "OpenCV's 3x3 camera matrix"),
    "distortion": ((0, 4, 5, 8, 12, 14), "OpenCV's 4, 5, 8, 12 or 14 coefficients"),
    "rotation": ((3, 9), "OpenCV's rvec, or a 3x3 matrix"),
    "translation_mm": ((3,), "OpenCV's tvec"),
    "image_size": ((2,), "[width, height]"),
    "crop": ((0, 4), "[left, top, right, bottom]"),
    "length_mm": ((1,), "a number"),
    "radius_mm": ((1,), "a number"),
    "segments": ((1,), "a number"),
    "max_bend_degrees": ((1,), "a number"),
}


def check_box(box: tuple, frame_size: tuple, name: Path | str) -> None:
    width, height = frame_size
    left, top, right, bottom = box if len(box) == 4 else (0, 0, 0, 0)
    if not (0 <= left < right <= width and 0 <= top < bottom <= height):
        raise BadFile(f"{name}: crop={box} is no left, top, right, bottom within its {width}x{height} pixels")


def reach_box(rig: Rig) -> tuple[int, ...]:
    """The box of the frame that holds nearly every shape the robot can take."""
    rng = np.random.default_rng(0)
    curves = np.stack([robot.bend_robot(rig, rng)[0] for _ in range(200)])
    pixels = np.stack(rig.to_pixels(curves), -1)  # [shapes, points, 2]
    margin = 2 * rig.radius * max(rig.focal) / np.linalg.norm(rig.shift)  # the tube's width in pixels
    first = np.quantile(pixels.min(1), 0.01, axis=0) - margin
    last = np.quantile(pixels.max(1), 0.99, axis=0) + margin
    corners = np.clip([first, last], 0, rig.image_size).round()
    return tuple(corners.astype(int).ravel().tolist())


def read_rig(name: str) -> Rig:
    """A rig's JSON, or "moss". Only a photo can show that a calibration is right; this refuses the usual slips."""
    if name == "moss":
        return MOSS_RIG
    given = read_json(Path(name))
    unknown = sorted(given.keys() - RIG_KEYS.keys()) if isinstance(given, dict) else [given]
    if unknown:
        raise UserError(f"{name}: a rig is a JSON object with the keys {', '.join(RIG_KEYS)}; not {unknown[0]!r:.40}")
    numbers = {}
    for key, (counts, meaning) in RIG_KEYS.items():
        try:
            numbers[key] = np.asarray_chkfinite(given.get(key, []), float).ravel().tolist()  # OpenCV's come nested
            if len(numbers[key]) not in counts:
                raise ValueError
        except (ValueError, TypeError) as error:
            raise UserError(f"{name}: needs {key!r}: {meaning}") from error

    fx, skew, cx, _, fy, cy, *last_row = numbers["K"]
    if min(fx, fy) <= 0 or skew or last_row != [0, 0, 1]:
        raise UserError(f"{name}: 'K' must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]")
    rotation = np.array(numbers["rotation"])
    rotation = robot.rotation_matrices(rotation) if len(rotation) == 3 else rotation.reshape(3, 3)
    is_orthonormal = np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01)
    if not is_orthonormal or np.linalg.det(rotation) < 0:
        raise UserError(f"{name}: 'rotation' is no rotation matrix, or a mirrored one")
    (segments,) = numbers["segments"]
    (degrees,) = numbers["max_bend_degrees"]
    if segments not in range(1, 21) or segments * degrees < 2 * math.pi:  # less is likely to be in radians
        raise UserError(f"{name}: needs 1 to 20 whole 'segments', and 'max_bend_degrees' in degrees")
    distortion = tuple(numbers["distortion"] + [0.0] * 14)[:14]
    rig = Rig(
        focal=(fx, fy),
        centre=(cx, cy),
        distortion=distortion if any(distortion[8:]) else distortion[:8],
        rotation=tuple(rotation.ravel().tolist()),
        shift=tuple(value / 1000 for value in numbers["translation_mm"]),
        image_size=tuple(map(round, numbers["image_size"])),
        crop=tuple(map(round, numbers["crop"])),
        length=numbers["length_mm"][0] / 1000,
        radius=numbers["radius_mm"][0] / 1000,
        segments=round(segments),
        max_bend=math.radians(degrees),
    )

    straight = rig.straight_curve()
    depths = straight @ rotation[2] + rig.shift[2]
    pixel = depths.max() / fx  # in metres, at the robot's far end
    if not 0 < pixel < 2 * rig.radius < min(rig.length, depths.min() / 2):
        raise UserError(
            f"{name}: the robot must be before the camera, over a pixel wide, and longer than it is wide; "
            "are 'translation_mm', 'length_mm' and 'radius_mm' all in millimetres?"
        )
    crop = rig.crop or reach_box(rig)
    last_quarter = np.stack(rig.to_pixels(straight[-CURVE_POINTS // 4 :]), 1)  # the rest may be hidden
    if not np.all((last_quarter >= crop[:2]) & (last_quarter < crop[2:])):
        raise UserError(
            f"{name}: the straight robot's last quarter leaves the picture or 'crop' (left, top, right, bottom); "
            "the pose must be solvePnP's, from the base to the camera, and in millimetres"
        )
    check_box(crop, rig.image_size, name)
    return rig._replace(crop=crop)


def is_same_rig(first: Rig, second: Rig) -> bool:
    """But for the last bits of a rotation, which depend on the machine and the library that computed it."""
    return np.array_equal(np.hstack(first).round(9), np.hstack(second).round(9))


def choose_rig(name: str, known: dict, crop: tuple, default: Rig | None) -> Rig | None:
    """The named rig, or else that of a checkpoint's `known` facts, or else the default."""
    known_rig = rig_from_facts(known)
    rig = read_rig(name) if name else known_rig or default
    if rig and crop:
        check_box(crop, rig.image_size, "the rig")
        rig = rig._replace(crop=crop)
    return known_rig if rig and known_rig and is_same_rig(rig, known_rig) else rig


def check_same_rig(name: str, facts: dict) -> None:
    """A checkpoint brings its rig. `name` may be left from training, so the file need not be there any more."""
    if not name:
        return
    trained_for = rig_from_facts(facts)
    if name != "moss" and not Path(name).is_file():
        warn_on_rank_0(f"{name} is not here, so the checkpoint's own rig is used")
    elif not trained_for or not is_same_rig(read_rig(name)._replace(crop=trained_for.crop), trained_for):
        raise UserError(f"{name}: the checkpoint was trained for another rig; train one with --rig={name}")


def facts_of_rig(rig: Rig) -> dict:
    """What a checkpoint keeps of its data, to crop a frame and to judge a curve."""
    say(f"the rig: a robot of {1000 * rig.length:.0f} mm, {1000 * np.linalg.norm(rig.shift):.0f} mm from the camera")
    generators = map(np.random.default_rng, range(CURVES_IN_MEAN))
    mean_curve = np.mean([robot.bend_robot(rig, rng)[0] for rng in generators], 0)[::2]  # of 101 points
    return {"mean_curve": mean_curve, "lengths": [rig.length] * 2, "is_moss": False, "rig": rig._asdict()}


# What a model sees of a frame


def rig_box(rig: Rig, image: np.ndarray) -> tuple | None:
    """Where the rig's crop lies in a picture: a whole frame, or the crop alone, at any scale. None for any other."""
    height, width = image.shape[:2]
    left, top, right, bottom = rig.crop
    frame_width, frame_height = rig.image_size
    crop_size = (right - left, bottom - top)
    if (width, height) != crop_size and math.isclose(width / height, frame_width / frame_height, rel_tol=0.01):
        left, right = (x * width / frame_width for x in (left, right))
        top, bottom = (y * height / frame_height for y in (top, bottom))
        return (left, top, right, bottom)
    is_crop = math.isclose(width / height, crop_size[0] / crop_size[1], rel_tol=0.01)
    return (0, 0, width, height) if is_crop else None


def rig_misfit(rig: Any, image: np.ndarray) -> str:
    height, width = image.shape[:2]
    left, top, right, bottom = rig.crop
    return (
        f"{width}x{height} has the proportions of neither the rig's frame ({rig.image_size[0]}x{rig.image_size[1]}) "
        f"nor its crop ({right - left}x{bottom - top})"
    )


class Framing(NamedTuple):
    """What a model expects of a frame: the same in training, evaluation and predict."""

    size: int  # the view's side
    rig: Rig | None
    crop: tuple  # left, top, right, bottom; empty: the rig's or MoSS's, else the whole frame
    lengths: list[float]  # the robot's shortest and longest
    is_moss: bool  # the model learnt from frames in MoSS's layout
    unfiltered: bool  # shrink by skipping pixels, as published

    def view(self, image: np.ndarray, name: Path | str) -> tuple[np.ndarray, tuple | None]:
        """The model's input [size, size, 3], and its box in the frame: None if this is not the rig's camera."""
        size = self.size
        if self.rig and self.crop in ((), self.rig.crop):
            box = rig_box(self.rig, image)
            return resize(image, size, size, box), box
        frame_size = image.shape[1::-1]
        is_moss_frame = self.is_moss and frame_size == MOSS_RIG.image_size
        crop = self.crop or (MOSS_RIG.crop if is_moss_frame else (0, 0, *frame_size))
        check_box(crop, frame_size, name)
        if not self.unfiltered:
            return resize(image, size, size, crop), crop
        left, top, right, bottom = crop
        rows = top + np.arange(size) * (bottom - top) // size
        columns = left + np.arange(size) * (right - left) // size
        return image[np.ix_(rows, columns)], crop


# Labelled frames


class RobotFrame(NamedTuple):
    name: str
    group: str
    image: Path
    label: Path
    is_moss: bool = False  # in MoSS's layout: evenly spaced points, and the published crop

    @property
    def kind(self) -> str:
        return "frames in MoSS's layout" if self.is_moss else "frames, each with its curve in a table"


def robot_frames_in(folder: Path | None) -> list[RobotFrame]:
    if folder is None:
        return []
    images = child(folder, "img", "images") or folder
    labels = child(folder, "state", "labels") or folder
    is_moss = labels.name == "state"
    label_of = by_stem(list_files(labels, {".csv", ".txt"}))
    frames = []
    for stem, path in by_stem(list_files(images)).items():
        number, _, camera = stem.partition("_")
        if is_moss and camera and stem not in label_of:  # MoSS-Sim: img/<id>_<camera>.png, and only camera 0 counts
            if camera != "0":
                continue
            stem = number
        label = label_of.get(stem, labels / f"{stem}.csv")  # a missing one is named when it is read
        frames.append(RobotFrame(stem, stem, path, label, is_moss))
    return frames


def find_robot_frames(root: Any) -> tuple[list[RobotFrame], list[RobotFrame]]:
    """Training and validation frames."""
    train, val = split_folders(root)
    return robot_frames_in(train if train or val else root), robot_frames_in(val)


def read_robot_curve(frame: RobotFrame, unit: str) -> tuple[np.ndarray, bool]:
    """The curve, resampled evenly, and whether it jumps: a step is over twice the median. A unit in the file wins."""
    try:
        text = read_text(frame.label)
    except FileNotFoundError as error:
        raise BadFile(f"{frame.label}: the label of {frame.image} is missing") from error
    except (UserError, OSError) as error:
        raise BadFile(str(error)) from error
    if "Shape x [cm]" in text:  # MoSS-Real's fibre-optic sensor
        points = read_fibre_record(frame.label, text)
        stated = "m"
    else:
        points, stated = read_table(frame.label, text)
    steps = np.linalg.norm(np.diff(points, axis=0), axis=1)
    if not steps.sum() > 0:
        raise BadFile(f"{frame.label}: a curve needs at least two different points")
    jumps = steps.max() > 2 * np.median(steps)
    if frame.is_moss:
        steps = np.ones_like(steps)  # evenly spaced already; measuring would add the sensor's rounding
    lengths = np.concatenate([[0], np.cumsum(steps)])
    even = np.linspace(0, lengths[-1], CURVE_POINTS)
    curve = np.stack([np.interp(even, lengths, axis) for axis in points.T], 1)

    if stated:
        unit = stated
    elif frame.is_moss and math.isclose(curve_length(curve), MOSS_RIG.length, rel_tol=0.02):
        unit = "m"  # MoSS-Sim itself, whatever the unit of the run's other labels
    elif unit == "auto":
        unit = "m" if curve_length(curve) < 5 else "mm"
    return curve / UNITS_PER_METRE[unit], jumps


@stored
def read_robot_frame(frame: RobotFrame, framing: Framing, unit: str) -> tuple[np.ndarray, np.ndarray]:
    """The frame's view and its curve."""
    curve, jumps = read_robot_curve(frame, unit)
    rig = framing.rig
    if (rig or jumps) and not has_robots_length(curve, framing.lengths):  # with no rig, a robot may extend
        raise BadFile(
            f"{frame.label}: the curve is {1000 * curve_length(curve):.4g} mm long, and the robot "
            f"{1000 * framing.lengths[1]:.4g} mm; look for a lost marker, a row of totals, or another --unit or --rig"
        )
    if rig and np.linalg.norm(curve[5] / rig.length - [0, 0, 0.1]) > 0.1:  # a tenth along, it has hardly bent
        raise BadFile(f"{frame.label}: with a rig (--rig, or the checkpoint's), a curve must leave 0, 0, 0 along +z")
    image = read_image(frame.image)
    view, box = framing.view(image, frame.image)
    if box is None:
        raise BadFile(f"{frame.image}: {rig_misfit(rig, image)}")
    return view, curve


def facts_of_labels(frames: list[RobotFrame], unit: str) -> dict:
    """As `facts_of_rig`, from curves all over the set."""
    some_frames = frames[:: math.ceil(len(frames) / CURVES_IN_MEAN)]
    outcomes = [attempt(functools.partial(read_robot_curve, unit=unit), frame) for frame in some_frames]
    labels = [label for label in outcomes if not isinstance(label, BadFile)]  # bad ones are named in training
    if not labels:
        raise outcomes[0]
    unevenly_marked = all(jumps for _, jumps in labels)  # otherwise a jump may be a lost marker
    curves = [curve for curve, jumps in labels if unevenly_marked or not jumps]
    lengths = [curve_length(curve) for curve in curves]
    say(f"the robot is {1000 * lengths[0]:.0f} mm long (if not, set --unit)")
    say("with no --rig, nothing is rendered or corrected: --simulator, --shapes, --passes and --zoom do not apply")
    extremes = [min(lengths), max(lengths)]
    return {"mean_curve": np.mean(curves, 0), "lengths": extremes, "is_moss": frames[0].is_moss}


# Samples: labelled frames, renderings of the rig, or both

LABELLED_SHARE = 0.5  # of the samples, when there are labelled frames as well as a rig
EMPTY_SHARE = 0.06  # of the simulated samples: no robot in view
PHOTO_SHARE = 0.7  # of the backgrounds, when there are photos
SHAPES_PER_BACKDROP = 8  # so many shapes are rendered for each generated background

stored_shape = stored(robot.render_shape)


def find_robot_backgrounds(name: str) -> tuple[list[Path], list[Path]]:
    """A folder's photos for training, and a stable tenth for validation. Fewer than ten serve both."""
    if not name:
        return [], []
    photos = stable_order(list_photos(find_folder(name)), lambda path: path.name)
    if not photos:
        raise UserError(f"{name}: no images in this folder of backgrounds")
    held_out = len(photos) // 10
    return photos[held_out:], photos[:held_out] or photos


@stored
def read_backdrop(source: Path | int, rig: Rig, size: int) -> np.ndarray:
    """uint8 [3, side, side] to cut backgrounds of this size from: a photo, or the clutter of a seed."""
    side = 3 * size // 2
    if isinstance(source, int):
        image = robot.draw_clutter(source, side)
    else:
        image = read_image(source)
        is_empty_rig = image.shape[1::-1] == rig.image_size  # so it stays as the model will see it
        image = resize(image, size, size, rig.crop) if is_empty_rig else cover(image, side, side)
    return np.ascontiguousarray(np.moveaxis(image, 2, 0))


def robot_scene(rig: Rig, shape: int | None, backdrop: np.ndarray | None, size: int, rng: np.random.Generator) -> dict:
    """The shape of this seed, or else an empty rig, as the layers that `robot_images` paints.

    With no backdrop the look is always the same, much as MoSS-Sim's: a grey tube, lit from the camera, before a wall.
    """
    curve = rig.straight_curve()
    geometry = np.zeros((5, size * size), np.uint8)
    if shape is not None:
        curve, pixels, values = stored_shape(rig, shape, size)
        geometry[:, pixels] = values
    wall = np.broadcast_to(np.uint8(255), (3, size, size))
    return {
        "curve": curve,
        "geometry": geometry.reshape(5, size, size),  # uint8: the robot's mask, surface normal (3) and arc length
        "background": robot.random_window(wall if backdrop is None else backdrop, size, rng),
        "grain": robot.random_window(robot.grain(size), size, rng),  # sensor noise
        "look": np.full(64, 0.5, np.float32) if backdrop is None else rng.random(64, np.float32),  # colours, light...
    }


class RobotSet(NamedTuple):
    framing: Framing
    frames: list[RobotFrame]
    unit: str
    shapes: int  # how many different ones are rendered
    photos: list[Path]  # backgrounds
    is_grey: bool  # one look

    def sample(self, rng: np.random.Generator) -> dict:
        """With no rig, an "image" and its "curve". With one, a `robot_scene` and two flags, both false if it is empty.

        "simulated": it shows a rendered robot. "labelled": its background is a labelled frame, to be used as it is.
        """
        framing, frames, unit, shapes, photos, is_grey = self
        rig = framing.rig
        if rig is None or (frames and rng.random() < LABELLED_SHARE):
            view, curve = read_robot_frame(frames[rng.integers(len(frames))], framing, unit)
            if rig is None:
                return {"image": view, "curve": curve}
            scene = robot_scene(rig, None, np.moveaxis(view, 2, 0), framing.size, rng)
            return scene | {"curve": curve, "labelled": True, "simulated": False}

        shape = int(rng.integers(shapes)) if rng.random() > EMPTY_SHARE else None
        backdrop = None
        if not is_grey:
            source: Path | int = int(rng.integers(math.ceil(shapes / SHAPES_PER_BACKDROP)))  # the seed of some clutter
            if photos and rng.random() < PHOTO_SHARE:
                source = photos[rng.integers(len(photos))]
            backdrop = read_backdrop(source, rig, framing.size)
        scene = robot_scene(rig, shape, backdrop, framing.size, rng)
        return scene | {"labelled": False, "simulated": shape is not None}


def robot_images(batch: dict[str, torch.Tensor], has_labels: bool = False) -> torch.Tensor:
    """A batch to images [B, 3, H, W], made on its device. Without `has_labels`, a pass over the pixels is saved."""
    if "image" in batch:
        images = to_float(batch["image"])
    else:
        paint = full_precision(robot.paint_scenes)
        images = paint(batch["geometry"], batch["background"], batch["grain"], batch["look"])
        if has_labels:
            images = torch.where(batch["labelled"][:, None, None, None], batch["background"] / 255, images)
    return jitter_colours(images, batch["jitter"]) if "jitter" in batch else images


class SimulatedFrame(NamedTuple):
    """A validation item of the simulator."""

    name: str
    seed: int
    backdrop: Path | int | None  # a photo, the seed of some clutter, or the grey look's wall


def simulated_frames(count: int, backgrounds: str, is_grey: bool) -> list[SimulatedFrame]:
    """Shapes that training never sees, before the held-out photos in turn or else before new clutter."""
    _, photos = find_robot_backgrounds(backgrounds)
    frames = []
    for seed in range(VAL_SEED, VAL_SEED + count):
        backdrop = photos[seed % len(photos)] if photos else seed
        frames.append(SimulatedFrame(str(seed), seed, None if is_grey else backdrop))
    return frames


def render_robot_frame(frame: SimulatedFrame, rig: Rig | None, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The view, in bytes as a camera would deliver it, and its curve."""
    rig = rig or MOSS_RIG
    backdrop = None if frame.backdrop is None else read_backdrop(frame.backdrop, rig, size)
    scene = robot_scene(rig, frame.seed, backdrop, size, np.random.default_rng([frame.seed, 1]))
    return to_image(robot_images(default_collate([scene]))), scene["curve"]


# Pictures of a curve


def draw_robot(image: np.ndarray, box: tuple, rig: Rig, curve: np.ndarray, colour: str) -> np.ndarray:
    """The curve, its robot's outline and the base's x and y, on a picture in which `box` is the rig's crop."""
    from PIL import Image, ImageDraw

    left, top, right, bottom = box
    picture = Image.fromarray(image)
    pen = ImageDraw.Draw(picture)
    thickness = math.ceil(len(image) / 720)

    def line(points: np.ndarray, colour: str, width: int) -> tuple[float, float]:
        columns, rows = rig.to_view(points, right - left, bottom - top)
        pixels = np.stack([columns + left, rows + top], 1)
        pixels = np.nan_to_num(pixels).clip(-1e5, 1e5).round()  # a failed curve may be anywhere
        pen.line(pixels.ravel().tolist(), colour, width)
        return tuple(pixels[-1])

    for name, direction in zip("xy", np.eye(3)):
        end = line(np.outer([0, rig.length / 4], direction), "deepskyblue", thickness)
        pen.text(end, name, "deepskyblue", font_size=max(len(image) / 30, 10))
    across = np.cross(np.gradient(curve, axis=0), curve - rig.camera_position())
    across *= rig.radius / (np.linalg.norm(across, axis=1, keepdims=True) + 1e-12)
    outline = np.vstack([curve + across, (curve - across)[::-1]])  # up one side and down the other
    line(np.vstack([outline, outline[0]]), colour, thickness)
    line(curve, colour, 2 * thickness)
    pen.rectangle([left, top, right - 1, bottom - 1], outline="yellow", width=thickness)
    return np.array(picture)


def plot_curves(curves: Sequence[np.ndarray], size: int) -> np.ndarray:
    """Two views side by side, x and then y against z. The first curve is red, the second green."""
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (2 * size, size), "white")
    pen = ImageDraw.Draw(picture)
    points = np.vstack(curves)
    middle = (points.max(0) + points.min(0)) / 2
    scale = 0.85 * size / max(np.ptp(points, axis=0).max(), 1e-9)  # pixels a metre
    strokes = list(zip(curves, ("red", "green"), (2, 6)))
    for axis, name in enumerate("xy"):
        pen.text((axis * size + 6, 4), f"{name} right, z up; {1000 * size / scale:.0f} mm across", "grey")
        panel_centre = [(axis + 0.5) * size, size / 2]
        for curve, colour, width in reversed(strokes):  # the thin line on top
            line = (curve - middle)[:, [axis, 2]] * [scale, -scale] + panel_centre
            pen.line(line.ravel().tolist(), colour, width)
            pen.circle(tuple(line[0]), 4, "black")  # the base
    return np.array(picture)
