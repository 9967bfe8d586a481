"""What only earlier releases of panoptic segmentation reach."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import models
from toolbox.segments import Panoptic

DEFAULTS: dict[str, dict] = {  # by release: the settings that were otherwise in the next one
    "0.1": {"object_size": 0},
    "0.2": {},
}


def segment(model: Any, image: np.ndarray, cfg: Any, device: torch.device) -> tuple[Panoptic, Tensor]:
    """The segments at the image's own size, and the class probabilities at the working size."""
    bands = list(models.image_maps(model, image, cfg, device))
    label, _ = models.to_segments(model, bands, image.shape, cfg)
    return label, torch.cat(bands, 1)[: len(model.categories)]
