"""The harmonizer on people's pictures and videos."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from configurator import UserError
from data import check_arguments, whole_mask
from models import ALL_FILTERS, colour_map, filter_names, harmonize
from predict.jobs import Job, list_inputs, match_inputs, predict_all, without_stray_videos
from toolbox.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, BadFile, read_json, to_json, write_text
from toolbox.images import as_mask, check_sizes, read_image, read_mask, write_image
from toolbox.messages import progress
from toolbox.video import is_video, read_video, video_length, video_rate, video_suffix, write_video


def mask_frames(path: Path, image_path: Path) -> Iterator[np.ndarray]:
    """The mask of each frame: one image for all, or the frames of a mask video."""
    if not is_video(path):
        yield from itertools.repeat(read_mask(path))
    for _, frame in read_video(path):
        mask = frame.max(2)
        mask[mask <= 8] = 0  # codecs leave noise
        yield as_mask(path, mask)
    raise BadFile(f"{path}: has fewer frames than {image_path}")


def read_masked(path: Path, mask_path: Path | None) -> Iterator[tuple[Fraction, np.ndarray, np.ndarray]]:
    """(time, image, mask) for an image, or for each frame of a video. Without a mask, all is foreground."""
    masks = mask_frames(mask_path, path) if mask_path else None
    frames = read_video(path) if is_video(path) else [(Fraction(0), read_image(path))]
    for seconds, image in frames:
        mask = next(masks) if masks else whole_mask(image)
        check_sizes(image, path, mask, mask_path)
        yield seconds, image, mask


def harmonizer_jobs(source: str, mask: str | None, arguments: str, output: Path, cube: bool) -> list[Job]:
    """One job for each image or video. `mask` is None where none is needed, and `arguments` may be empty."""
    media = IMAGE_SUFFIXES | VIDEO_SUFFIXES
    images = without_stray_videos(list_inputs(source, "input", media), mask or "", "mask")
    found = {"image": images}  # by role, then by stem
    if mask is not None:
        found["mask"] = match_inputs(images, mask, "mask", media)
    if arguments:
        found["arguments"] = match_inputs(images, arguments, "arguments", {".json"})

    jobs = []
    for stem, path in images.items():
        inputs = {role: paths[stem] for role, paths in found.items()}
        if is_video(path):
            outputs = {"result": output / f"{stem}{video_suffix(path)}", "arguments": output / f"{stem}.jsonl"}
        else:
            outputs = {"result": output / f"{stem}.png", "arguments": output / f"{stem}.json"}
            if cube:
                outputs["cube"] = output / f"{stem}.cube"
        if arguments and outputs["arguments"].exists() and outputs["arguments"].samefile(inputs["arguments"]):
            del outputs["arguments"]  # the user edited it in place, so it is an input now
        jobs.append(Job(stem, inputs, outputs))
    return jobs


def read_arguments(path: Path, names: Sequence[str]) -> list[float]:
    """The filters' arguments from a JSON object. One that is left out is 0."""
    try:
        given = read_json(path)
    except UserError as error:
        raise BadFile(str(error)) from error
    return check_arguments(given, names, path)


def write_arguments(path: Path, frames: list[dict[str, float]]) -> None:
    """One JSON object a line: an image has one, and a video one for each frame."""
    write_text(path, "".join(to_json(arguments) + "\n" for arguments in frames))


def colour_cube(image: np.ndarray, arguments: Tensor, side: int = 33) -> np.ndarray:
    """That map on a lattice: [side, side, side, 3], indexed blue, green, red."""
    axis = torch.linspace(0, 1, side, device=arguments.device)
    blue, green, red = torch.meshgrid(axis, axis, axis, indexing="ij")
    lattice = torch.stack([red, green, blue])  # [3, side, side, side]
    apply = colour_map(image, arguments)
    colours = apply(lattice.view(1, 3, side, -1)).view_as(lattice)
    return colours.permute(1, 2, 3, 0).cpu().numpy()


def write_cube(path: Path, colours: np.ndarray) -> None:
    """A 3D look-up table from colours [N, N, N, 3], indexed blue, green, red."""
    rows = "".join(f"{r:.6f} {g:.6f} {b:.6f}\n" for r, g, b in colours.reshape(-1, 3))
    write_text(path, f"LUT_3D_SIZE {len(colours)}\n{rows}")


def _with_arguments(
    estimate: Callable, frames: Iterator, edited: Path | None, cfg: Any, device: torch.device
) -> Iterator[tuple[Fraction, np.ndarray, np.ndarray, Tensor]]:
    """Each (time, image, mask) with its arguments: the edited file's, or the model's, smoothed over time."""
    arguments = None
    if edited:
        arguments = cfg.strength * torch.tensor([read_arguments(edited, ALL_FILTERS)], device=device)
    then = -math.inf  # seconds: when the model last saw the object
    for now, image, mask in frames:
        if arguments is None:
            arguments = estimate(image, mask)
        elif not edited and mask.any():
            memory = math.exp((then - now) / cfg.smoothing) if cfg.smoothing else 0
            arguments = estimate(image, mask).lerp(arguments, memory)
        if mask.any():
            then = now
        yield now, image, mask, arguments


def harmonize_video(path: Path, result: Path, frames: Iterator) -> list[Tensor]:
    """Write what `_with_arguments` gives as a video like `path`. Returns the arguments of every frame."""
    applied = []

    def harmonized() -> Iterator[tuple[Fraction, np.ndarray]]:
        for now, image, mask, arguments in progress(frames, total=video_length(path), unit="frame"):
            applied.append(arguments)
            yield now, harmonize(image, mask, arguments)

    write_video(result, harmonized(), video_rate(path), like=path)
    return applied


def _harmonize_file(on_image: Callable, estimate: Callable, cfg: Any, device: torch.device, job: Job) -> None:
    path = job.inputs["image"]
    frames = read_masked(path, job.inputs.get("mask"))
    edited = job.inputs.get("arguments")
    if is_video(path):
        rows = harmonize_video(path, job.outputs["result"], _with_arguments(estimate, frames, edited, cfg, device))
        applied = [dict(zip(filter_names(row), row[0].tolist())) for row in rows]
    else:
        _, image, mask = next(frames)
        given = dict(zip(ALL_FILTERS, read_arguments(edited, ALL_FILTERS))) if edited else None
        result, arguments = on_image(image, mask, given)
        write_image(job.outputs["result"], result, like=path)  # with its alpha and colour profile
        if "cube" in job.outputs:
            write_cube(job.outputs["cube"], colour_cube(image, torch.tensor([list(arguments.values())])))
        applied = [arguments]
    if "arguments" in job.outputs:
        write_arguments(job.outputs["arguments"], applied)


def harmonize_files(on_image: Callable, estimate: Callable, cfg: Any, device: torch.device) -> None:
    """on_image(image, mask, arguments) is the script's `harmonize`; estimate(image, mask) gives the arguments alone."""
    mask = None if cfg.enhancer and not cfg.mask else cfg.mask
    jobs = harmonizer_jobs(cfg.input, mask, cfg.arguments, Path(cfg.output), cfg.cube)
    predict_all(jobs, functools.partial(_harmonize_file, on_image, estimate, cfg, device))
