"""People's videos and folders of frames at a new rate, with their cuts and repeated frames.

The input is read twice. The first pass measures each step from a frame to the next, from which the timing follows.
The second makes the new frames.
"""

import functools
import io
import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from configurator import UserError
from data import progress
from models import backwarp, blur, match_flow, to_float
from predict.jobs import Job, list_inputs, predict_all, protect
from toolbox.formats import files, video
from toolbox.formats.images import check_sizes, levels_of, read_alpha, read_image, read_planes, resize, write_image
from toolbox.formats.messages import counted, warn_once

STILL = 8  # grey levels: a thumbnail that changes by less may differ only by compression
PAUSE = 12  # frames: a longer gap between two timestamps is a pause in a recording, and no slow motion
FRAMES_AT_ONCE = 16  # new frames that are made from one look at a gap; it bounds the memory
STEP = np.dtype([(name, float) for name in ("peak", "change", "travel", "residual", "likeness")])  # see measure_step


def inside_borders(pair: np.ndarray) -> np.ndarray:
    """Two thumbnails [2, H, W, 3] without the equal margins in which nothing changes."""
    change = np.abs(pair[0] - pair[1].astype(int)).mean(2)
    spans = []
    for profile in (change.mean(1), change.mean(0)):
        changes = profile > 0.05 * profile.max()
        still = min(changes.argmax(), changes[::-1].argmax())
        spans.append(slice(still + 2, -still - 2) if still else slice(None))  # two more, as shrinking smears its edge
    inside = pair[:, spans[0], spans[1]]
    return inside if inside.size > 0.15 * pair.size else pair  # or it is a small thing before a fixed camera


def measure_step(pair: np.ndarray) -> tuple[float, ...]:
    """Of two thumbnails: the largest and the mean change in grey levels; the mean flow in pixels; and once that flow
    is allowed for, the mean difference and the correlation of the detail."""
    first, second = (resize(image, 36, 48).astype(int) for image in pair)  # the noise of compression averages out
    change = np.abs(first - second)
    if change.max() <= 1:  # a repeat, which needs no flow
        return change.max(), change.mean(), 0, 0, 1

    # Each is judged as if it were well lit, so that dark footage is seen and a fade is mere motion.
    pictures = [resize(image, 72, 96) for image in inside_borders(pair)]
    images = to_float(torch.tensor(np.stack(pictures)))  # [2, 3, 72, 96]
    images = images - images.mean((2, 3), keepdim=True)
    contrasts = images.std((2, 3), keepdim=True).mean(1, keepdim=True)
    gains = (0.2 / contrasts).clamp(max=16)  # or noise would become a picture
    a, b = (gains * images).chunk(2)

    flow = blur(match_flow(a, b), 8)  # stiff, or it would bend any picture into any other
    moved = backwarp(b, flow)
    travel = flow.abs().mean().item()
    residual = (a - moved).abs().mean().item()
    detail_a = a - blur(a, 16)
    detail_b = moved - blur(moved, 16)
    likeness = F.cosine_similarity(detail_a.flatten(), detail_b.flatten(), dim=0).item()
    if contrasts.min() < 0.01:  # a blank frame, as at the end of a fade, has no detail to disagree with
        likeness = 1
    return change.max(), change.mean(), travel, residual, likeness


def measure_steps(images: Iterable[np.ndarray]) -> np.ndarray:
    thumbnails = (resize(image, 144, 192) for image in images)
    pairs = map(np.stack, itertools.pairwise(thumbnails))
    return np.array([measure_step(pair) for pair in pairs], STEP)


def largest_beside(values: np.ndarray, reach: int) -> np.ndarray:
    """For each value, the largest of the others within `reach` places; 0 if there is none."""
    from scipy import ndimage

    side = [1] * reach
    return ndimage.maximum_filter(values, footprint=[*side, 0, *side], mode="constant")


def find_pictures(steps: np.ndarray, rate: Fraction) -> np.ndarray:
    """The numbers of the frames, less those that repeat the one before while the shot moves."""
    longest = max(3, round(rate / 4))  # frames: a picture that stays for over a quarter of a second has stopped
    peaks = steps["peak"]
    is_new = (peaks >= STILL) | (8 * peaks + 4 >= largest_beside(peaks, longest))
    starts = np.flatnonzero([True, *is_new])
    holds = np.diff(starts)  # frames
    # One jump alone is no motion: it may be a caption that appears. Nor is a hold much longer than those beside it.
    is_short = holds <= longest
    beside = largest_beside(holds * is_short, 1)
    moves = is_short & (beside > 0) & (holds <= beside + 2)  # for each hold
    is_repeat = np.repeat(moves, holds) & ~is_new[: starts[-1]]  # for each step
    repeats = np.flatnonzero(is_repeat) + 1
    return np.delete(np.arange(len(steps) + 1), repeats)


def find_cuts(steps: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Which steps lead to an unrelated picture, or stand out from the motion around them, as a jump cut does."""
    is_unrelated = (steps["likeness"] < 0.45) & (steps["residual"] > 0.05)
    motion = (steps["travel"] + 0.05) * (steps["residual"] + 0.002) / lengths  # the constants are their noise
    stands_out = motion > 4 * largest_beside(motion, 2)
    stands_out &= steps["change"] > 1.3 * largest_beside(steps["change"], 2)  # the steps of a fade are all as large
    stands_out &= steps["peak"] >= STILL
    if len(steps) < 3:  # one other step cannot tell a jump from a thing that starts to move
        return is_unrelated
    return is_unrelated | stands_out


def even_out(times: np.ndarray, travel: np.ndarray) -> np.ndarray:
    """The times of a moving shot's pictures, evenly spread if the uneven gaps come from a change of rate (pulldown).

    A longer gap then holds no more motion than the others. Where frames were dropped it does, and the times are right.
    """
    from scipy import ndimage

    gaps = np.diff(times)
    longer = np.diff(np.log(gaps))
    farther = np.diff(np.log(travel + 0.01))
    is_even = (np.abs(longer) < 0.2).all()
    if is_even or farther @ longer > 0.5 * longer @ longer:  # the slope of motion against time: 1 if dropped, else 0
        return times
    padded = np.pad(times, 10, mode="reflect", reflect_type="odd")  # so that both ends stay
    shifts = ndimage.gaussian_filter1d(padded, 2.5)[10:-10] - times
    room = 0.49 * np.pad(gaps, 1)  # the order must stay too
    return times + shifts.clip(-room[:-1], room[1:])


def plan_timing(times: np.ndarray, steps: np.ndarray, rate: Fraction, retime: bool) -> tuple[np.ndarray, ...]:
    """Which frames to use, their times, and which gaps between them hold their first picture. Times count frames."""
    pictures = find_pictures(steps, rate)
    arrivals = pictures[1:] - 1  # the steps that lead to them
    is_held = np.zeros(len(steps), bool)
    lengths = np.diff(times[pictures]).clip(1, PAUSE)
    is_held[arrivals] = find_cuts(steps[arrivals], lengths)
    if not retime:
        frames = np.arange(len(times))
        return frames, frames, is_held

    is_held = (is_held | (np.diff(times) > PAUSE))[arrivals]
    steps = steps[arrivals]
    times = times[pictures]
    stops = np.flatnonzero(is_held | (steps["peak"] < STILL))
    for shot in np.split(np.arange(len(times)), stops + 1):
        times[shot] = even_out(times[shot], steps["travel"][shot[:-1]])
    return pictures, times, is_held


def through_fades(inbetween: Callable, window: list[np.ndarray], times: np.ndarray) -> list[np.ndarray]:
    """inbetween(window, times). In a fade, it gets a and b in the same light, or it would take shade for motion."""
    small = np.array([resize(image, 36, 48) for image in window[1:3]], np.float32)
    means = small.mean((1, 2))  # [2, 3]
    contrasts = (small - means[:, None, None]).std((1, 2, 3)) + 1e-3
    dim, clear = np.argsort(contrasts)

    def relit(image: np.ndarray, source: float, target: float) -> np.ndarray:
        """From the light at one time in 0..1 to that at another."""
        old_mean = (1 - source) * means[0] + source * means[1]
        new_mean = (1 - target) * means[0] + target * means[1]
        old_contrast, new_contrast = np.interp([source, target], [0, 1], contrasts)
        levels = (image - old_mean) * float(new_contrast / old_contrast) + new_mean
        return levels.clip(0, 255).round().astype(np.uint8)

    pair = [window[1 + clear]] * 2
    if contrasts[dim] > 0.1 * contrasts[clear]:  # or it is blank, and has no motion to tell
        difference = np.abs(small[dim] - small[clear]).mean()
        remaining = np.abs(relit(small[dim], dim, clear) - small[clear]).mean()
        if remaining >= 0.8 * difference:  # the light explains little: no fade
            return inbetween(window, times)
        pair[dim] = relit(window[1 + dim], dim, clear)
    results = inbetween(pair, times)
    return [relit(image, clear, t) if t else window[1] for t, image in zip(times, results)]


def at_new_rate(inbetween: Callable, images: Iterator, times: np.ndarray, is_held: np.ndarray, total: int) -> Iterator:
    """`total` frames, by inbetween(four images, times). `times` are those of the images, and count the new frames."""
    gaps = np.diff(times)
    # The gap beside another lends it an outer frame, if neither is held and both are as long.
    both_move = ~is_held[1:] & ~is_held[:-1]
    as_long = np.abs(np.diff(np.log(gaps))) < 0.1
    lends = np.pad(both_move & as_long, 1)
    firsts = np.ceil(times).astype(int).clip(max=total)  # of each gap's new frames
    firsts[0] = 0
    before = a = next(images)
    b = next(images, a)
    with progress(total=total, unit="frame", miniters=1) as bar:
        for i, gap in enumerate(gaps):
            after = next(images, b)
            first = before if lends[i] else a
            last = after if lends[i + 1] else b
            window = [a] * 4 if is_held[i] else [first, a, b, last]
            numbers = np.arange(firsts[i], firsts[i + 1])
            fractions = ((numbers - times[i]) / gap).clip(0)
            for start in range(0, len(fractions), FRAMES_AT_ONCE):
                some = fractions[start : start + FRAMES_AT_ONCE]
                yield from through_fades(inbetween, window, some)
                bar.update(len(some))  # one by one, they would upset the time left
            before, a, b = a, b, after
        bar.update(total - firsts[-1])
    yield from itertools.repeat(a, total - firsts[-1])


def read_folder(paths: list[Path], rate: Fraction, as_srgb: bool) -> Iterator[tuple[Fraction, np.ndarray]]:
    """Frames as `read_video` gives them."""
    from PIL import Image, ImageCms

    levels = levels_of(paths)
    first = read_planes(paths[0])
    if first.alpha is not None:
        warn_once(f"{paths[0].parent}: the frames' transparency becomes black")
    for i, path in enumerate(paths):
        image = read_image(path, levels)
        check_sizes(first.pixels, paths[0], image, path)
        alpha = None if first.alpha is None else read_alpha(path)
        if alpha is not None:  # shown over black, as a video's is
            image = np.rint(image * (alpha[..., None] / 255)).astype(np.uint8)
        if as_srgb and first.profile:
            srgb = ImageCms.createProfile("sRGB")
            image = np.array(ImageCms.profileToProfile(Image.fromarray(image), io.BytesIO(first.profile), srgb))
        yield i / rate, image


def write_frames(folder: Path, images: Iterator[np.ndarray], total: int, like: Path | None) -> None:
    """000000.png and so on, with the colour profile of the image `like`. They appear together, at the end."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number:06}.png" for number in range(total)]
    numbered = {path for path in files.list_files(folder) if path.stem[-1].isdigit()}
    if others := numbered - set(paths):
        raise UserError(f"{min(others)}: would seem to be one of the new frames; choose another --output")
    for path in paths:
        files.check_replaceable(path)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
        for path, image in zip(paths, images, strict=True):
            write_image(Path(staging, path.name), image, like)
        for path in paths:
            with files.replacing(path) as partial:
                Path(staging, path.name).replace(partial)


def retime_job(inbetween: Callable, cfg: Any, job: Job) -> None:
    """A video or a folder of frames, to a video or a folder of frames."""
    film = job.inputs.get("video")
    paths = list(job.inputs.values())
    to_video = "video" in job.outputs
    rate = video.video_rate(film) if film else Fraction(cfg.input_fps).limit_denominator(1001)
    new_rate = Fraction(cfg.fps).limit_denominator(1001) or rate * cfg.factor
    factor = new_rate / rate
    stamps: list[Fraction] = []  # in frames

    def read_images() -> Iterator[np.ndarray]:
        stamps.clear()
        for seconds, image in video.read_video(film) if film else read_folder(paths, rate, to_video):
            stamps.append(seconds * rate)
            yield image

    steps = measure_steps(progress(read_images(), desc="finding cuts", unit="frame"))
    pictures, times, is_held = plan_timing(np.array(stamps, float), steps, rate, retime=to_video)
    total = math.floor(len(steps) * factor) + 1  # a folder ends at the last frame
    if to_video:
        total = math.ceil((stamps[-1] + 1) * factor)  # a video keeps its duration
    if repeats := len(stamps) - len(pictures):
        warn_once(f"replaced by motion: {counted(repeats, 'repeated frame')}; a folder as --output keeps repeats")

    images = itertools.compress(read_images(), np.bincount(pictures))
    times = (times * float(factor)).round(6)  # so that a picture on the new beat is used as it is
    results = at_new_rate(inbetween, images, times, is_held, total)
    if to_video:
        played = rate if cfg.slow_motion else new_rate
        timed = ((number / played, image) for number, image in enumerate(results))
        video.write_video(job.outputs["video"], timed, played, like=film, audio=not cfg.slow_motion)
    else:
        if film:
            video.warn_frames_only(film)
        write_frames(job.outputs["frames"], results, total, like=None if film else paths[0])


def interp_jobs(source: str, output: str) -> list[Job]:
    """A video or a folder's frames, to a video or a folder of frames; or a folder's videos, to a folder of videos."""
    out = Path(output)
    outputs = {"video" if video.names_video(out) else "frames": out}
    if not source or not Path(source).is_dir():
        (path,) = list_inputs(source, "input").values()
        if path.suffix.lower() in files.IMAGE_SUFFIXES and not video.is_video(path):
            raise UserError(f"{source}: interpolation needs a video, or a folder of at least two frames")
        return [Job(source, {"video": path}, outputs)]  # whatever its suffix, PyAV may read it

    folder = Path(source)
    protect([folder], [out])
    if sum(not video.is_video(path) for path in files.list_files(folder)) > 1:
        frames = list_inputs(source, "input").values()
        return [Job(source, {f"frame {i}": path for i, path in enumerate(frames)}, outputs)]
    if not any(map(video.is_video, files.list_files(folder, files.VIDEO_SUFFIXES))):
        raise UserError(
            f"{source}: needs to hold videos, or at least two frames; found {files.describe_folder(folder)}"
        )
    if "video" in outputs:
        raise UserError(f"{source}: a folder of videos needs a folder as --output, not {output}")
    videos = list_inputs(source, "input", files.VIDEO_SUFFIXES)
    results = {stem: out / (stem + video.video_suffix(path)) for stem, path in videos.items()}
    return [Job(stem, {"video": videos[stem]}, {"video": results[stem]}) for stem in videos]


def retime_files(inbetween: Callable, cfg: Any) -> None:
    """All that the script's settings `cfg` ask for, by inbetween(four images, times)."""
    jobs = interp_jobs(cfg.input, cfg.output)
    if cfg.fps and (cfg.fps < 0.01 or cfg.factor != type(cfg).factor):
        raise UserError(f"fps={cfg.fps}: a frame rate takes the place of --factor, and must be at least 0.01")
    if "video" in jobs[0].inputs and cfg.input_fps != type(cfg).input_fps:
        raise UserError(f"input_fps={cfg.input_fps} is for a folder of frames; a video states its own rate")
    if "frames" in jobs[0].outputs and cfg.slow_motion:
        raise UserError("slow_motion needs a video as --output; a folder of frames has no rate")
    predict_all(jobs, functools.partial(retime_job, inbetween, cfg))
