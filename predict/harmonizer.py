"""The harmonizer on people's pictures and videos."""

import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from configurator import UserError
from data import check_arguments, whole_mask
from models import colour_map
from predict.jobs import Job, list_inputs, match_inputs, without_stray_videos
from toolbox.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, BadFile, read_json, to_json, write_text
from toolbox.images import as_mask, check_sizes, read_image, read_mask
from toolbox.video import is_video, read_video, video_suffix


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
