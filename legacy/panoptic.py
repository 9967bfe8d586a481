"""What only earlier releases of panoptic segmentation reach."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import models
from data import Scene
from predict.jobs import Job
from predict.panoptic import segment_file
from toolbox.quality import panoptic_quality
from toolbox.segments import Category, Panoptic

DEFAULTS: dict[str, dict] = {  # by release: the settings that were otherwise in the next one
    "0.1": {"object_size": 0},
    "0.2": {},
}

quality = panoptic_quality


def segment(model: Any, image: np.ndarray, cfg: Any, device: torch.device) -> tuple[Panoptic, Tensor]:
    """The segments at the image's own size, and the class probabilities at the working size."""
    bands = list(models.image_maps(model, image, cfg, device))
    label, _ = models.to_segments(model, bands, image.shape, cfg)
    return label, torch.cat(bands, 1)[: len(model.categories)]


class Labels(NamedTuple):
    shots: list[Scene]
    pool: list[Scene]
    categories: tuple[Category, ...]


def predict_image(script: Any, model: Any, cfg: Any, job: Job) -> dict:
    return segment_file(functools.partial(script.find_objects, model, cfg), model, cfg, {}, job)
