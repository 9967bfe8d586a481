"""People's videos and folders of frames at a new rate, with their cuts and held frames."""

import collections
import functools
import itertools
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from tqdm import tqdm

from configurator import UserError
from models import backwarp, blur, match_flow, to_tensor
from predict.jobs import Job, list_inputs, predict_all, protect
from toolbox.formats.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, describe_folder, list_files
from toolbox.formats.images import check_sizes, levels_of, read_channels, read_image, resize, write_image
from toolbox.formats.video import (
    is_video,
    names_video,
    read_video,
    video_length,
    video_rate,
    video_suffix,
    warn_frames_only,
    write_video,
)
from toolbox.messages import counted, progress, warn_once

LONGEST_HOLD = 3  # frames: animation is drawn on twos or threes; a picture that stays for longer has stopped
_PAUSE = 12  # frames: a longer gap between two timestamps is a pause in a recording, and no slow motion
FRAMES_AT_ONCE = 16  # new frames that are made from one look at a gap; it bounds the memory
Timed = tuple[Fraction, np.ndarray]  # a frame, after its time in seconds


def clip_job(name: str, inputs: dict[str, Path], out: Path) -> Job:
    if names_video(out):
        return Job(name, inputs, {"video": out})
    earlier = {path.name: path for path in sorted(out.glob("*.png")) if re.fullmatch(r"[0-9]{6,}", path.stem)}
    return Job(name, inputs, {"frames": out} | earlier)


def interp_jobs(source: str, output: str) -> list[Job]:
    """A video or a folder's frames, to a video or a folder of frames; or a folder's videos, to a folder of videos."""
    out = Path(output)
    if not source or not Path(source).is_dir():
        (path,) = list_inputs(source, "input").values()
        if path.suffix.lower() in IMAGE_SUFFIXES and not is_video(path):
            raise UserError(f"{source}: interpolation needs a video, or a folder of at least two frames")
        return [clip_job(source, {"video": path}, out)]  # whatever its suffix, PyAV may read it

    protect([Path(source)], [out])
    if sum(not is_video(path) for path in list_files(Path(source))) > 1:
        frames = list_inputs(source, "input").values()
        return [clip_job(source, {f"frame {i}": path for i, path in enumerate(frames)}, out)]
    if not any(map(is_video, list_files(Path(source), VIDEO_SUFFIXES))):
        raise UserError(
            f"{source}: interpolation needs videos, or at least two frames; found {describe_folder(Path(source))}"
        )
    videos = list_inputs(source, "input", VIDEO_SUFFIXES)
    if names_video(out):
        raise UserError(f"{source}: a folder of videos needs a folder as --output, not {output}")
    return [Job(stem, {"video": path}, {"video": out / (stem + video_suffix(path))}) for stem, path in videos.items()]


def read_folder(paths: list[Path], rate: Fraction) -> Iterator[Timed]:
    """Frames as `read_video` gives them."""
    levels = levels_of(paths)
    first = read_image(paths[0], levels)
    for i, path in enumerate(paths):
        image = read_image(path, levels) if i else first
        check_sizes(first, paths[0], image, path)
        yield i / rate, image


def _inside_borders(a: np.ndarray, b: np.ndarray) -> tuple[slice, slice]:
    """The rows and columns of two frames without their borders: equal margins in which nothing changes."""
    small_a = resize(a, 144, 192).astype(int)
    small_b = resize(b, 144, 192).astype(int)
    change = np.abs(small_a - small_b).mean(2)
    spans = []
    for side, profile in zip(a.shape, (change.mean(1), change.mean(0))):
        changes = profile > 0.05 * profile.max()
        still = min(changes.argmax(), changes[::-1].argmax())
        margin = math.ceil((still + 2) * side / len(profile)) if still else 0  # two more, as shrinking smears its edge
        spans.append(slice(margin, side - margin))
    rows, columns = spans
    if a[rows, columns].size < 0.15 * a.size:  # no picture in a border, but a small thing before a fixed camera
        return np.s_[:, :]
    return rows, columns


def is_cut(first: np.ndarray, second: np.ndarray, device: torch.device) -> bool:
    """Do two frames still disagree in their structure once motion is allowed for?"""
    inside = _inside_borders(first, second)
    pair = torch.cat([to_tensor(resize(image[inside], 72, 96), device) for image in (first, second)])
    contrast = pair.std((2, 3)).mean(1).max()
    gain = (0.2 / contrast).clamp(1, 16)  # dark footage is judged as if it were well lit; mere noise is not
    a, b = (gain * pair).chunk(2)
    flow = blur(match_flow(a, b), 8)  # stiff, or it would bend any picture into any other
    moved = backwarp(b, flow)
    detail_a = a - blur(a, 16)
    detail_b = moved - blur(moved, 16)
    likeness = F.cosine_similarity(detail_a.flatten(), detail_b.flatten(), dim=0)
    difference = (a - moved).abs().mean()
    return bool(likeness < 0.45 and difference > 0.05)


def is_repeat(changes: dict[int, int], index: int) -> bool:
    """Whether a frame belongs to a short hold in a moving shot. changes[i] is from frame i - 1 to frame i."""
    if index == 0 or changes[index] >= 8:
        return False
    jumps = [i for i, change in changes.items() if change > 8 * changes[index] + 4]
    start = max((i for i in jumps if i < index), default=0)
    ends = [i for i in jumps if i > index]
    if not ends or ends[0] - start > LONGEST_HOLD:
        return False
    # One jump alone is no motion: it may be a caption that appears.
    return start > 0 or (len(ends) > 1 and ends[1] - ends[0] <= LONGEST_HOLD)


def drop_repeats(frames: Iterator[Timed]) -> Iterator[Timed]:
    """Leave out frames that repeat the one before while the picture moves, so that their time is interpolated."""
    waiting: collections.deque[tuple[int, Timed]] = collections.deque()  # until enough later frames have been seen
    changes = {}  # the largest, in grey levels
    last = None
    dropped = 0
    for count, frame in enumerate(itertools.chain(frames, [None])):
        if frame:
            small = resize(frame[1], 36, 48).astype(int)  # so that the noise of compression averages out
            changes[count] = 0 if last is None else np.abs(small - last).max()
            changes.pop(count - 4 * LONGEST_HOLD, None)
            last = small
            waiting.append((count, frame))
        while len(waiting) > (2 * LONGEST_HOLD if frame else 0):
            index, oldest = waiting.popleft()
            if is_repeat(changes, index):
                dropped += 1
            else:
                yield oldest
    if dropped:
        warn_once(f"replaced by motion: {counted(dropped, 'repeated frame')}; a folder as --output keeps repeats")


def hold_pauses(frames: Iterator[Timed], rate: Fraction, new_rate: Fraction, bar: tqdm) -> Iterator[Timed]:
    """Repeat the picture before a pause, one frame before its end."""
    last = None
    for time, image in frames:
        if last and time - last[0] > _PAUSE / rate:
            bar.total += round((time - last[0] - 1 / rate) * new_rate)  # the count of frames did not tell of it
            yield time - 1 / rate, last[1]
        last = time, image
        yield last


class Gap(NamedTuple):
    start: Fraction  # seconds
    end: Fraction
    a: np.ndarray  # the frame at its start
    b: np.ndarray  # the frame at its end, or `a` itself if that is to be held


def find_gaps(frames: Iterator[Timed], hold: Fraction, device: torch.device) -> Iterator[Gap]:
    """The frame before a cut is held, and so is the last one, for `hold` seconds."""
    start, a = next(frames)
    for end, b in frames:
        yield Gap(start, end, a, a if is_cut(a, b, device) else b)
        start = end
        a = b
    yield Gap(start, start + hold, a, a)


def continues(gap: Gap, other: Gap) -> bool:
    """Whether the gap beside this one can lend an outer frame: with no cut in either, and of the same length."""
    is_held = gap.b is gap.a or other.b is other.a
    return not is_held and abs((other.end - other.start) / (gap.end - gap.start) - 1) < 0.1


def at_new_rate(inbetween: Callable[..., list], gaps: Iterator[Gap], rate: Fraction, bar: tqdm) -> Iterator[Timed]:
    """The frames at a new rate, by inbetween(four images, times)."""
    count = 0
    before = None
    gap: Gap | None = next(gaps)
    while gap:
        after = next(gaps, None)
        first = before.a if before and continues(gap, before) else gap.a
        last = after.b if after and continues(gap, after) else gap.b
        numbers = range(count, math.ceil(gap.end * rate))  # of the new frames in this gap
        for start in range(0, len(numbers), FRAMES_AT_ONCE):
            seconds = [number / rate for number in numbers[start : start + FRAMES_AT_ONCE]]
            times = [max(float((second - gap.start) / (gap.end - gap.start)), 0) for second in seconds]
            yield from zip(seconds, inbetween([first, gap.a, gap.b, last], times))
            bar.update(len(seconds))  # one by one, they would upset the time left
        count += len(numbers)
        before = gap
        gap = after


def check_no_leftover(folder: Path, count: int) -> None:
    """Frames past the first `count` would seem to belong to the new result."""
    leftover = folder / f"{count:06}.png"
    if leftover.exists():
        raise UserError(f"{leftover}: frames of a longer result lie here; choose another --output")


def write_frames(folder: Path, frames: Iterator[Timed], like: Path | None) -> None:
    """000000.png and so on, with the colour profile of the image `like`. They appear together, at the end."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as partial:
        count = 0
        for _, image in frames:
            write_image(Path(partial, f"{count:06}.png"), image, like, alpha=False)
            count += 1
        check_no_leftover(folder, count)
        for path in list(Path(partial).iterdir()):
            path.replace(folder / path.name)


def retime_job(inbetween: Callable[..., list], cfg: Any, device: torch.device, job: Job) -> None:
    """A video or a folder of frames, to a video or a folder of frames."""
    video = job.inputs.get("video")
    paths = list(job.inputs.values())
    rate = video_rate(video) if video else Fraction(cfg.input_fps or 24).limit_denominator(1001)
    length = video_length(video) if video else len(paths)
    frames = read_video(video) if video else read_folder(paths, rate)
    new_rate = Fraction(cfg.fps).limit_denominator(1001) or rate * cfg.factor

    if "video" in job.outputs:
        if not video and read_channels(paths[0]).profile:
            warn_once(f"{job.name}: the frames' colour profile is dropped in a video; a folder keeps it")
        stretch = new_rate / rate if cfg.slow_motion else 1
        with progress(total=math.ceil(length * new_rate / rate), unit="frame", miniters=1) as bar:
            frames = hold_pauses(drop_repeats(frames), rate, new_rate, bar)
            results = at_new_rate(inbetween, find_gaps(frames, 1 / rate, device), new_rate, bar)
            timed = ((seconds * stretch, image) for seconds, image in results)
            write_video(job.outputs["video"], timed, new_rate / stretch, like=video, audio=not cfg.slow_motion)
    else:
        total = math.floor((length - 1) * new_rate / rate) + 1
        check_no_leftover(job.outputs["frames"], total)
        if video:
            warn_frames_only(video)
        numbered = ((i / rate, image) for i, (_, image) in enumerate(frames))
        instant = Fraction(1, 10**9)  # so that the result ends at the last frame
        with progress(total=total, unit="frame", miniters=1) as bar:
            results = at_new_rate(inbetween, find_gaps(numbered, instant, device), new_rate, bar)
            write_frames(job.outputs["frames"], results, like=None if video else paths[0])


def retime_files(inbetween: Callable[..., list], cfg: Any, device: torch.device) -> None:
    """All that the script's settings `cfg` ask for, by inbetween(four images, times)."""
    for name, rate in (("fps", cfg.fps), ("input_fps", cfg.input_fps)):
        if rate and not 0.01 <= rate <= 50_000:
            raise UserError(f"{name}={rate}: a frame rate must be between 0.01 and 50000")
    predict_all(interp_jobs(cfg.input, cfg.output), functools.partial(retime_job, inbetween, cfg, device))
