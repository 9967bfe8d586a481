"""What only earlier releases of homography estimation reach."""

import functools
import heapq
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from models import Matcher
from predict.homography import _align_files, _align_frame
from predict.jobs import Job
from toolbox.alignment import Guess, grow, guesses_by_stage, merit
from toolbox.geometry import Pyramid, grid_over, stretch

DEFAULTS: dict[str, dict] = {  # by release: the settings that were otherwise in the next one
    "0.1": {"model": "matcher", "hard": 0.0, "batch_stats": False},
    "0.2": {"repaint": 0.0, "quick": False},
}


def search(model: Matcher, near: Pyramid, far: Pyramid, keep: int = 6) -> Tensor:
    """The search alone: [N, 3, 3] rough guesses from `near` to `far`, best first. The last lays frame on frame."""
    guesses = itertools.chain.from_iterable(guesses_by_stage(model, near, far, keep))
    best = heapq.nlargest(keep - 1, guesses, key=lambda guess: len(guess.support))
    return torch.cat([*(guess.H for guess in best), stretch(near.size, far.size, near.device)])


def refine(model: Matcher, near: Pyramid, far: Pyramid, H: Tensor, side: int, strides: tuple) -> tuple[Tensor, float]:
    """Grow guesses H [N, 3, 3] of your own, on a view of that side. Returns the best, and its confidence."""
    everywhere = grid_over(near.size, near.device)[0]
    grown = [grow(model, near, far, Guess(start, everywhere), side, strides) for start in H.split(1)]
    best = max(grown, key=merit)
    return best.H, best.confidence


def align_frame(script: Any, model: nn.Module, cfg: Any, frame: np.ndarray, target: np.ndarray) -> tuple:
    return _align_frame(functools.partial(script.register, model, cfg), next(model.parameters()).device, frame, target)


def align_files(script: Any, model: nn.Module, cfg: Any, device: torch.device, job: Job) -> dict[str, bool]:
    return _align_files(functools.partial(script.register, model, cfg), device, job)
