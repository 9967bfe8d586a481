"""Running a network on a picture of any size, in tiles that fade into each other."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor


def equal_spans(length: int, count: int) -> list[tuple[int, int]]:
    """Start and stop of `count` nearly equal parts of a length, less the empty ones."""
    edges = [round(i * length / count) for i in range(count + 1)]
    return [(start, stop) for start, stop in itertools.pairwise(edges) if start < stop]


def fading_spans(length: int, tile: int, overlap: int) -> list[tuple[slice, Tensor]]:
    """Overlapping parts of a length, each about `tile` long, with weights that fade to their ends and sum to 1."""
    count = max(math.ceil((length - overlap) / (1.3 * tile - overlap)), 1)  # a little over saves a whole row of tiles
    spans = [slice(start, stop + overlap) for start, stop in equal_spans(length - overlap, count)]
    if count == 1:
        return [(slice(0, length), torch.ones(length))]
    fades = []
    total = torch.zeros(length)
    for span in spans:
        steps = torch.arange(1.0, span.stop - span.start + 1)
        fades.append(torch.minimum(steps, steps.flip(0)).clamp(max=overlap) ** 2)  # a tile's rim is least sure
        total[span] += fades[-1]
    return [(span, fade / total[span]) for span, fade in zip(spans, fades)]


def blend_tiles(
    run: Callable[[np.ndarray], Tensor], image: np.ndarray, tile: Sequence[int], overlap: int
) -> Iterator[Tensor]:
    """Blend the maps [C, h, w] that `run` gives for each tile. Yields finished rows [C, n, W], from the top down."""
    height, width = image.shape[:2]
    row_spans = fading_spans(height, tile[0], overlap)
    column_spans = fading_spans(width, tile[1], overlap)
    unfinished = None  # the rows that this band shares with the one above
    for rows, row_weights in row_spans:
        band = torch.empty(0)
        for columns, column_weights in column_spans:
            maps = run(image[rows, columns])
            if columns.start == 0:
                band = maps.new_zeros(len(maps), maps.shape[1], width)
            band[:, :, columns] += maps * (row_weights[:, None] * column_weights).to(maps.device)
        if unfinished is not None:
            band[:, :overlap] += unfinished
        unfinished = band[:, -overlap:]
        yield band if rows.stop == height else band[:, :-overlap]


def tile_spans(length: int, tile: int, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """Along one axis: each tile's span, and the weight of each place in it. Tiles overlap by a quarter."""
    count = math.ceil(max(length - tile, 0) / (0.75 * tile)) + 1
    side = math.ceil(length / (0.75 * count + 0.25))  # no larger than needed, to spare time and memory
    ramp = torch.arange(1, side + 1, device=device) / side
    fade = torch.minimum(ramp, ramp.flip(0)) ** 2
    for start in np.linspace(0, length - side, count).astype(int):
        yield slice(start, start + side), fade


def in_tiles(network: Callable[..., Tensor], frames: Tensor, tile: int, motion: Tensor | None = None) -> Tensor:
    """A backbone on frames of any size, in tiles that fade into each other. It gets its part of `motion`, if any."""
    height, width = frames.shape[3:]
    if max(height, width) <= tile:
        return network(frames) if motion is None else network(frames, motion)
    total = torch.zeros_like(frames[:, 1])
    coverage = torch.zeros_like(frames[:, 1, :1])
    for rows, down in tile_spans(height, tile, frames.device):
        for columns, across in tile_spans(width, tile, frames.device):
            inputs = [frames[..., rows, columns]]
            if motion is not None:  # it has half the size, rounded up
                part = motion[..., rows.start // 2 :, columns.start // 2 :]
                inputs.append(part[..., : (len(down) + 1) // 2, : (len(across) + 1) // 2])
            total[..., rows, columns] += network(*inputs) * down[:, None] * across
            coverage[..., rows, columns] += down[:, None] * across
    return total / coverage
