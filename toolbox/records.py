"""What a run keeps in its folder beside checkpoints: a lock, its settings, source, figures and pictures."""

import contextlib
import math
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from time import monotonic
from typing import IO, Any

import numpy as np

from configurator import RELEASE, UserError
from toolbox.files import plain, to_json, write_text
from toolbox.images import write_image
from toolbox.messages import is_first_rank, say


def save_scores(folder: Path, items: list, rows: list[dict], facts: dict) -> None:
    """What eval leaves in its --output beside the predictions: one line for each item."""
    lines = [to_json({"name": item.name} | plain(row)) + "\n" for item, row in zip(items, rows)]
    write_text(folder / "scores.jsonl", "".join(lines))


def start_records(out: Path, cfg: Any, sources: dict[str, bytes], step: int, log_bytes: int) -> Any:
    """Write down what runs, and drop what was logged after the checkpoint. Returns the TensorBoard writer."""
    from torch.utils.tensorboard import SummaryWriter

    settings = asdict(cfg)
    del settings["out_dir"], settings["max_minutes"]  # a repeat gets a folder of its own, and runs to its end
    lines = [f"{key} = {value!r}\n" for key, value in settings.items()]
    write_text(out / "config.py", f"# Every setting of a run of nanovision {RELEASE}.\n" + "".join(lines))

    folder = out / "source"
    if any((folder / name).exists() and (folder / name).read_bytes() != text for name, text in sources.items()):
        folder = out / f"source-from-step-{step}"
        say(f"the source has changed since this run began; the new one is kept in {folder}")
    for name, text in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text)

    with (out / "metrics.jsonl").open("ab") as log:
        log.truncate(min(log_bytes, log.tell()))
    return SummaryWriter(str(out), purge_step=step + 1)


def add_hparams(writer: Any, settings: dict, metric: str) -> None:
    """A row in TensorBoard's table of runs. The writer's own method would start a second run beside this one."""
    from torch.utils.tensorboard.summary import hparams

    cells = {key: value if isinstance(value, (int, float)) else str(value) for key, value in settings.items()}
    for summary in hparams(cells, {f"val/{metric}": 0}):
        writer.file_writer.add_summary(summary)


def log_length(out: Path) -> int:
    path = out / "metrics.jsonl"
    return path.stat().st_size if path.exists() else 0


class RunLog:
    """Averages the steps' figures, and writes metrics.jsonl, events and preview.png. Silent without a writer."""

    def __init__(self, out: Path, writer: Any, batch_size: int) -> None:
        self.out = out
        self.writer = writer
        self.batch_size = batch_size
        self.restart()

    def restart(self) -> None:
        self.recent: list[dict[str, float]] = []  # the figures of each finite step
        self.busy = 0.0  # seconds spent in steps
        self.since = monotonic()

    def add(self, figures: dict[str, float], began: float) -> None:
        """A step that `began` at that time has just ended."""
        self.busy += monotonic() - began
        if math.isfinite(sum(figures.values())):
            self.recent.append(figures)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Time spent in here does not count against the speed of training."""
        began = monotonic()
        yield
        self.since += monotonic() - began

    def means(self) -> dict[str, float]:
        """Since the last call. Empty if no step was finite."""
        if not self.recent:
            return {}
        seconds = monotonic() - self.since
        means = {key: float(np.mean([row[key] for row in self.recent])) for key in self.recent[-1]}
        means["samples_per_s"] = len(self.recent) * self.batch_size / seconds
        means["idle_share"] = 1 - self.busy / seconds
        self.restart()
        return means

    def write(self, split: str, step: int, values: dict, preview: np.ndarray | None = None) -> None:
        if not self.writer:
            return
        with (self.out / "metrics.jsonl").open("a") as file:
            print(to_json({"step": step, "split": split} | values), file=file)
        for key, value in values.items():
            if isinstance(value, (int, float)):
                self.writer.add_scalar(f"{split}/{key}", value, step)
        if preview is not None:
            self.writer.add_image("preview", preview, step, dataformats="HWC")
            write_image(self.out / "preview.png", preview)
        self.writer.flush()

    def close(self) -> None:
        if self.writer:
            self.writer.close()


class FolderLock:
    """One run at a time in a folder. The system lets go of the lock however its process ends."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self._file: IO | None = None

    def take(self) -> None:
        if not is_first_rank():
            return
        self.out.mkdir(parents=True, exist_ok=True)
        file = (self.out / ".lock").open("w")
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                os.lockf(file.fileno(), os.F_TLOCK, 0)  # unlike flock, it does not pass to loader workers
        except (BlockingIOError, PermissionError) as error:
            raise UserError(f"{self.out}: another run is using it; stop that, or choose another --out_dir") from error
        except OSError as error:  # a lock made of a file's presence would outlive a job on another node
            say(f"{self.out}: cannot be locked ({error.strerror}), so take care that no other run uses it")
        self._file = file

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
            if os.listdir(self.out) == [".lock"]:  # the run never began
                shutil.rmtree(self.out, ignore_errors=True)
