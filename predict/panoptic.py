"""Segmenting people's pictures."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from configurator import UserError
from data import Scene, describe_image, find_scenes, is_mask, masks_in
from predict.jobs import Job, list_inputs, predict_all
from toolbox.coco import panoptic_outputs, panoptic_summaries, write_panoptic, write_panoptic_summaries
from toolbox.files import child, list_files, warn_of_skipped
from toolbox.images import read_image
from toolbox.labels import cellpose_pictures
from toolbox.messages import say
from toolbox.segments import Category

_Finder = Callable[[np.ndarray], Any]  # the script's `find_objects`, with its model and settings


def list_scene_inputs(name: str) -> dict[str, Path]:
    """Images to predict. Of a whole data set, the training images, under the names that stage 2 looks for."""
    root = Path(name)
    if not name or not root.is_dir():
        return list_inputs(name, "input")
    if list_files(root) and not child(root, "annotations", "images", "leftImg8bit", "data_2d_raw"):
        inputs = list_inputs(name, "input")  # its own pictures, whatever lies beside or below them
        masks = [path for stem, path in inputs.items() if is_mask(stem)] if masks_in(root) else []
        masks = masks or cellpose_pictures(inputs.values())
        warn_of_skipped(root, masks, "they are labels of the other pictures")
        return {stem: path for stem, path in inputs.items() if path not in masks}
    scenes, _ = find_scenes(root)
    if scenes:
        say(f"{name} is a data set: segmenting its {len(scenes)} training images")
    return {scene.name: Path(str(scene.image)) for scene in scenes} or list_inputs(name, "input")


def panoptic_jobs(name: str, folder: Path) -> list[Job]:
    is_data_set = child(folder, "images", "classes") and not (folder / "segments.csv").exists()
    if is_data_set and child(folder, "instances"):
        raise UserError(
            f"{folder / 'instances'}: seems to hold your labels, and would be overwritten; choose another --output"
        )
    inputs = list_scene_inputs(name)
    return [Job(stem, {"image": path}, panoptic_outputs(folder, stem)) for stem, path in inputs.items()]


def segment_file(find: _Finder, categories: Sequence[Category], cfg: Any, job: Job) -> dict:
    """Write one image's pictures. Returns what panoptic.json and segments.csv say of it."""
    path = job.inputs["image"]
    image = read_image(path)
    objects = find(image)
    entry = write_panoptic(Path(cfg.output), job.name, image, objects.label, categories, objects.confidences)
    return entry | describe_image(Scene(job.name, job.name, path), image)


def segment_files(find: _Finder, categories: Sequence[Category], cfg: Any) -> None:
    folder = Path(cfg.output)
    jobs = panoptic_jobs(cfg.input, folder)
    work = functools.partial(segment_file, find, categories, cfg)
    finish = functools.partial(write_panoptic_summaries, folder, categories)
    predict_all(jobs, work, finish, panoptic_summaries(folder))
