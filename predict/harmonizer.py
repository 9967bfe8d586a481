"""The harmonizer on people's files. A picture is a video of one frame."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from configurator import UserError
from data import check_arguments, whole_mask
from models import Filters, colour_map, recolour
from predict.jobs import Job, list_inputs, match_inputs, predict_all, without_stray_videos
from toolbox.formats.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, BadFile, read_json, to_json, write_text
from toolbox.formats.images import (
    as_mask,
    check_sizes,
    hard_mask,
    read_alpha,
    read_image,
    read_mask,
    resize,
    write_image,
)
from toolbox.formats.video import (
    is_video,
    read_video,
    video_length,
    video_rate,
    video_suffix,
    warn_frames_only,
    write_video,
)
from toolbox.messages import progress, warn_of_kind

CODEC_NOISE = 8  # levels by which a video's black, or its transparency, may be off
Frames = Iterator[tuple[Fraction, np.ndarray]]  # each with its time in seconds


def read_frames(path: Path, alpha: bool = False) -> Frames:
    """RGB, or with `alpha` RGBA."""
    if is_video(path):
        return read_video(path, alpha)
    image = read_image(path)
    if alpha:
        opacity = read_alpha(path)
        image = np.dstack([image, whole_mask(image) if opacity is None else opacity])
    return iter([(Fraction(0), image)])


def write_frames(path: Path, frames: Frames, like: Path, alpha: bool) -> None:
    """`like` gives a video its timing and sound, and a picture its colour profile and perhaps its alpha."""
    if is_video(like):
        counted = progress(frames, total=video_length(like), unit="frame")
        write_video(path, iter(counted), video_rate(like), like)
    else:
        write_image(path, next(frames)[1], like, alpha)


def read_masks(path: Path, image_path: Path) -> Iterator[np.ndarray]:
    """The mask of each frame: one image for all, or the frames of a mask video."""
    if not is_video(path):
        yield from itertools.repeat(read_mask(path))
    for _, frame in read_frames(path, alpha=True):
        mask = frame[..., 3] if frame[..., 3].min() < 255 else frame[..., :3].max(2)
        yield as_mask(path, np.where(mask > CODEC_NOISE, mask, 0))
    raise BadFile(f"{path}: has fewer frames than {image_path}")


def read_masked(path: Path, mask_path: Path | None) -> Iterator[tuple[Fraction, np.ndarray, np.ndarray]]:
    """(time, image, mask). Without a mask, all is foreground."""
    masks = read_masks(mask_path, path) if mask_path else None
    for now, image in read_frames(path):
        mask = next(masks) if masks else whole_mask(image)
        check_sizes(image, path, mask, mask_path)
        yield now, image, mask


def check_is_pasted(path: Path, mask_path: Path) -> None:
    """A cut-out is a mask only for a picture that shows it. On the bare background it would recolour that."""
    if not is_video(mask_path) and read_alpha(mask_path) is None:
        return
    _, cutout = next(read_frames(mask_path, alpha=True))
    solid = cutout[..., 3] > 255 - CODEC_NOISE
    own = cutout[..., 1][solid]
    is_photo = np.sort(np.bincount(own))[-8:].sum() < 0.8 * len(own)  # a painted mask has a few flat colours
    if is_photo and not solid.all():
        _, image, _ = next(read_masked(path, mask_path))
        shown = image[..., 1][solid]
        if np.cov(own, shown)[0, 1] <= 0.3 * own.std() * shown.std():
            raise BadFile(
                f"{mask_path}: is a cut-out that {path} does not show; to paste it, give it as --input with "
                "--background, or else save its alpha as a grey mask"
            )


# ---- Pasting a cut-out


def read_cutouts(path: Path, mask_path: Path | None) -> Frames:
    """RGBA, with the mask for its alpha if there is one."""
    if mask_path:
        yield from ((now, np.dstack([image, mask])) for now, image, mask in read_masked(path, mask_path))
        return
    for i, (now, cutout) in enumerate(read_frames(path, alpha=True)):
        if i == 0 and cutout[..., 3].min() == 255:
            raise BadFile(f"{path}: has no transparency, so pasting it needs a --mask")
        if is_video(path):
            cutout[..., 3] *= cutout[..., 3] > CODEC_NOISE
        yield now, cutout


def looped(path: Path) -> Iterator[tuple[Fraction | float, np.ndarray]]:
    """A background's frames, over and over, each with the time at which it ends."""
    if not is_video(path):
        yield math.inf, read_image(path)
    warn_frames_only(path)
    frame_time = 1 / video_rate(path)
    end = Fraction(0)
    while True:
        start = end
        for now, image in read_video(path):
            end = start + now + frame_time
            yield end, image


def over_background(cutouts: Frames, path: Path, is_moving: bool) -> Iterator[tuple[Fraction, np.ndarray, np.ndarray]]:
    """(time, cut-out, background). A moving cut-out sets the length; a still one lasts as long as its background."""
    if not is_moving:
        _, cutout = next(cutouts)
        yield from ((now, cutout, image) for now, image in read_frames(path))
        return
    backgrounds = looped(path)
    end, image = next(backgrounds)
    for now, cutout in cutouts:
        while end <= now:
            end, image = next(backgrounds)
        yield now, cutout, image


def placed(cutout: np.ndarray, size: tuple, place: tuple, given_scale: float, path: Path) -> np.ndarray:
    """The cut-out at its place and scale, on a transparent layer of `size` (height, width)."""
    own_size = np.array(cutout.shape[:2])
    scale = given_scale or min(1, *(size / own_size))
    if scale < 1 and not given_scale:
        warn_of_kind(path, "is larger than its background, so it is shrunk to fit; --scale sets its size")
    new_size = (own_size * scale).round().clip(min=1)
    corner = (np.multiply(size, place[::-1]) - new_size / 2).round()  # (y, x), perhaps outside the frame
    visible = np.array([corner, corner + new_size]).clip(0, size)
    (top, left), (bottom, right) = visible.astype(int).tolist()
    if top == bottom or left == right:
        raise BadFile(f"{path}: lies outside its background; --place is two shares of the frame, such as 0.5,0.7")
    box = (visible - corner) * own_size / new_size  # the same part, in the cut-out's own pixels
    layer = np.zeros((*size, 4), np.uint8)
    if scale == 1:  # resampling would round the colours of a soft edge
        (y0, x0), (y1, x1) = box.astype(int)
        layer[top:bottom, left:right] = cutout[y0:y1, x0:x1]
    else:
        layer[top:bottom, left:right] = resize(cutout, bottom - top, right - left, tuple(box[:, ::-1].ravel()))
    return layer


def blend(colours: np.ndarray, alpha: np.ndarray, background: np.ndarray) -> np.ndarray:
    return np.array(Image.composite(*map(Image.fromarray, (colours, background, alpha))))


def read_composites(inputs: dict[str, Path], place: tuple, scale: float) -> Iterator[tuple]:
    """(time, composite, mask, parts). The parts of a paste are its colours and its background; otherwise None."""
    path = inputs["image"]
    if "background" not in inputs:
        yield from ((*frame, None) for frame in read_masked(path, inputs.get("mask")))
        return
    cutouts = read_cutouts(path, inputs.get("mask"))
    for now, cutout, background in over_background(cutouts, inputs["background"], is_video(path)):
        layer = placed(cutout, background.shape[:2], place, scale, path)
        colours = layer[..., :3]
        alpha = layer[..., 3]
        yield now, blend(colours, alpha, background), alpha, (colours, background)


# ---- Harmonizing


def write_cube(path: Path, apply: Callable[[Tensor], Tensor], device: torch.device, side: int = 33) -> None:
    """A map from colour to colour as a 3D look-up table, in which red changes fastest."""
    axis = torch.linspace(0, 1, side, device=device)
    lattice = torch.cartesian_prod(axis, axis, axis).flip(1)  # [side^3, 3]
    colours = apply(lattice.T[None, :, None])[0, :, 0].T
    rows = "".join(f"{r:.6f} {g:.6f} {b:.6f}\n" for r, g, b in colours.tolist())
    write_text(path, f"LUT_3D_SIZE {side}\n{rows}")


def harmonize_file(estimate: Callable, filters: Filters, cfg: Any, device: torch.device, job: Job) -> None:
    path = job.inputs["image"]
    is_paste = "background" in job.inputs
    edited = None
    if source := job.inputs.get("arguments"):
        values = check_arguments(read_json(source), filters, source)
        edited = cfg.strength * torch.tensor([values], device=device)
    elif "mask" in job.inputs and not is_paste:
        check_is_pasted(path, job.inputs["mask"])
    lines = []  # each frame's arguments, as JSON

    def harmonized() -> Frames:
        arguments = edited
        then = -math.inf  # seconds: when the model last saw the object
        for now, composite, mask, parts in read_composites(job.inputs, cfg.place, cfg.scale):
            if arguments is None:
                arguments = estimate(composite, mask)
            elif edited is None and mask.any():
                memory = math.exp((then - now) / cfg.smoothing) if cfg.smoothing else 0
                arguments = estimate(composite, mask).lerp(arguments, memory)
            if mask.any():
                then = now
            lines.append(to_json(dict(zip(filters, arguments[0].tolist()))) + "\n")

            apply = colour_map(composite, arguments, filters)
            if "cube" in job.outputs:
                write_cube(job.outputs["cube"], apply, device)
            if parts:  # recolour before blending, or the background that shows through a soft edge would change too
                colours, background = parts
                colours = recolour(colours, hard_mask(mask > 0), apply, device)
                yield now, blend(colours, mask, background)
            else:
                yield now, recolour(composite, mask, apply, device)

    like = job.inputs["background"] if is_paste and not is_video(path) else path
    write_frames(job.outputs["result"], harmonized(), like, alpha=not is_paste)
    if is_paste:
        composites = read_composites(job.inputs, cfg.place, cfg.scale)
        write_frames(job.outputs["composite"], (frame[:2] for frame in composites), like, alpha=False)
    if "arguments" in job.outputs:
        write_text(job.outputs["arguments"], "".join(lines))


def harmonizer_jobs(
    source: str, mask: str | None, arguments: str, output: Path, cube: bool, background: str = ""
) -> list[Job]:
    """One job for each image or video. `mask` is None where none is needed, and the other inputs may be empty."""
    media = IMAGE_SUFFIXES | VIDEO_SUFFIXES
    images = without_stray_videos(list_inputs(source, "input", media), mask or "", "mask")
    found = {"image": images}  # by role, then by stem
    if mask is not None:
        found["mask"] = match_inputs(images, mask, "mask", media)
    if arguments:
        found["arguments"] = match_inputs(images, arguments, "arguments", {".json"})
    if background:
        found["background"] = match_inputs(images, background, "background", media)

    jobs = []
    for stem, path in images.items():
        inputs = {role: paths[stem] for role, paths in found.items()}
        if videos := [file for file in (path, inputs.get("background", path)) if is_video(file)]:
            outputs = {"result": output / f"{stem}{video_suffix(videos[0])}", "arguments": output / f"{stem}.jsonl"}
        else:
            outputs = {"result": output / f"{stem}.png", "arguments": output / f"{stem}.json"}
            if cube:
                outputs["cube"] = output / f"{stem}.cube"
        if background:
            outputs["composite"] = output / "composite" / outputs["result"].name
        if arguments and outputs["arguments"].exists() and outputs["arguments"].samefile(inputs["arguments"]):
            del outputs["arguments"]  # the user edited it in place, so it is an input now
        jobs.append(Job(stem, inputs, outputs))
    return jobs


def harmonize_files(estimate: Callable, filters: Filters, cfg: Any, device: torch.device) -> None:
    """estimate(image, mask) gives the arguments [1, filters] of one frame."""
    needs_mask = cfg.model != "enhancer" and not cfg.background
    mask = cfg.mask if cfg.mask or needs_mask else None
    jobs = harmonizer_jobs(cfg.input, mask, cfg.arguments, Path(cfg.output), cfg.cube, cfg.background)
    if not cfg.background and (cfg.scale or cfg.place != (0.5, 0.5)):
        raise UserError("--place and --scale need a --background to paste onto")
    predict_all(jobs, functools.partial(harmonize_file, estimate, filters, cfg, device))
