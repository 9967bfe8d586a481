"""What only earlier releases of homography estimation reach."""

import heapq
import itertools

import torch
from torch import Tensor

from models import Matcher
from toolbox.alignment import Guess, grow, guesses_by_stage, merit
from toolbox.geometry import Pyramid, grid_over, stretch

DEFAULTS: dict[str, dict] = {  # by release: the settings that were otherwise in the next one
    "0.1": {"model": "matcher", "hard": 0.0, "batch_stats": False},
    "0.2": {},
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
