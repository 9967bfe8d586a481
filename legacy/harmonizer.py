"""What only earlier releases of the harmonizer reach."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data import Photo, outlined_photos
from models import region_colours
from predict.harmonizer import _follower, _harmonize_file
from predict.jobs import Job
from toolbox.backbones import ResNet
from toolbox.outlines import coco_images
from toolbox.tensors import imagenet_normalize, mlp, zeroed

DEFAULTS: dict[str, dict] = {  # by release: the settings that were otherwise in the next one
    "0.1": {
        "model": "seam",
        "weights": "timm/resnet18.a1_in1k",
        "loss": "fmse",
        "unchanged_share": 0.0,
        "transfer_share": 0.8,
        "max_steps": 1500,
    },
    "0.2": {},
}


def with_arguments(
    script: Any, model: nn.Module, frames: Iterator, edited: Path | None, cfg: Any, device: torch.device
) -> Iterator:
    estimate = functools.partial(script.image_arguments, model, cfg=cfg, device=device)
    follow = _follower(estimate, edited, cfg, device)
    return ((*frame, follow(*frame)) for frame in frames)


def predict_file(script: Any, model: nn.Module, cfg: Any, device: torch.device, job: Job) -> None:
    estimate = functools.partial(script.image_arguments, model, cfg=cfg, device=device)
    _harmonize_file(functools.partial(script.harmonize, model, cfg), estimate, cfg, device, job)


def coco_photos(annotations: Path) -> list[Photo]:
    return outlined_photos(coco_images(annotations, annotations.parents[1], "train"))


class CascadeNet(nn.Module):
    """A composite [B, 3, H, W] and its mask [B, 1, H, W] to unbounded arguments [B, outputs].

    ResNet-18, pooled inside and outside the mask, feeds Harmonizer's cascade regressor, in which each argument
    sees the state of the one before.
    """

    def __init__(self, outputs: int, weights: str = "", width: int = 160) -> None:
        super().__init__()
        self.encoder = ResNet(18, weights=weights)
        self.shared = nn.Linear(3 * 512, width)
        self.first = nn.Linear(3 * 512, width)
        self.colours = mlp(24, width, width)  # ImageNet taught the encoder to ignore the very casts that matter here
        self.links = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(outputs))
        self.heads = nn.ModuleList(zeroed(nn.Linear(width, 1)) for _ in range(outputs))

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        features = self.encoder(imagenet_normalize(image))  # [B, 512, H / 32, W / 32]

        # Colour statistics inside, outside, and on both sides of the edge.
        near = F.avg_pool2d(mask, 3, 1, 1, count_include_pad=False)
        moments: list[Tensor] = []
        for region in (mask, 1 - mask, mask * (1 - near), (1 - mask) * near):
            moments += torch.std_mean(region_colours(image, region, 256), 1)
        colours = self.colours(2 * torch.cat(moments, 1))

        cover = F.adaptive_avg_pool2d(mask, features.shape[2:])
        inside = (features * cover).sum((2, 3)) / (cover.sum((2, 3)) + 1e-3)
        outside = (features * (1 - cover)).sum((2, 3)) / ((1 - cover).sum((2, 3)) + 1e-3)
        pooled = torch.cat([inside, outside, inside - outside], 1)  # [B, 3 * 512]

        shared = self.shared(pooled / 4) + 4 * colours  # the factors let the few colours weigh as much as the rest
        state = self.first(pooled / 4)
        arguments = []
        for link, head in zip(self.links, self.heads):
            state = F.silu(link(torch.cat([shared, state], 1)))  # without an activation the cascade is one matrix
            arguments.append(head(state))
        return torch.cat(arguments, 1)
