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


def _summing_to_one(spans: list[tuple[slice, Tensor]]) -> list[tuple[slice, Tensor]]:
    total = torch.zeros(spans[-1][0].stop)
    for span, fade in spans:
        total[span] += fade
    return [(span, fade / total[span]) for span, fade in spans]


def fading_spans(length: int, tile: int, overlap: int) -> list[tuple[slice, Tensor]]:
    """Overlapping parts of a length, each about `tile` long, with weights that fade to their ends and sum to 1."""
    count = max(math.ceil((length - overlap) / (1.3 * tile - overlap)), 1)  # a little over saves a whole row of tiles
    spans = [slice(start, stop + overlap) for start, stop in equal_spans(length - overlap, count)]
    if count == 1:
        return [(slice(0, length), torch.ones(length))]
    fades = []
    for span in spans:
        steps = torch.arange(1.0, span.stop - span.start + 1)
        fades.append(torch.minimum(steps, steps.flip(0)).clamp(max=overlap) ** 2)  # a tile's rim is least sure
    return _summing_to_one(list(zip(spans, fades)))


def tile_spans(length: int, tile: int, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """The same for parts of at most `tile` that overlap by a quarter, as things that move need; but of any sum."""
    count = math.ceil(max(length - tile, 0) / (0.75 * tile)) + 1
    side = math.ceil(length / (0.75 * count + 0.25))  # no larger than needed, to spare time and memory
    ramp = torch.arange(1, side + 1, device=device) / side
    fade = torch.minimum(ramp, ramp.flip(0)) ** 2
    for start in np.linspace(0, length - side, count).astype(int):
        yield slice(start, start + side), fade


def _blend_bands(run: Callable[[slice, slice], Tensor], row_spans: list, column_spans: list) -> Iterator[Tensor]:
    """The weighted sum of the maps [..., h, w] that run(rows, columns) gives. Yields finished rows, from the top."""
    width = column_spans[-1][0].stop
    height = row_spans[-1][0].stop
    next_starts = [rows.start for rows, _ in row_spans[1:]] + [height]
    unfinished = None  # the rows that this band shares with the one above
    for (rows, row_weights), next_start in zip(row_spans, next_starts):
        band = torch.empty(0)
        for columns, column_weights in column_spans:
            maps = run(rows, columns)
            if columns.start == 0:
                band = maps.new_zeros(*maps.shape[:-1], width)
            band[..., columns] += maps * (row_weights[:, None] * column_weights).to(maps.device)
        if unfinished is not None:
            band[..., : unfinished.shape[-2], :] += unfinished
        unfinished = band[..., next_start - rows.start :, :]
        yield band[..., : next_start - rows.start, :]


def blend_tiles(
    run: Callable[[np.ndarray], Tensor], image: np.ndarray, tile: Sequence[int], overlap: int
) -> Iterator[Tensor]:
    """Blend the maps [C, h, w] that `run` gives for each tile. Yields finished rows [C, n, W], from the top down."""
    row_spans = fading_spans(image.shape[0], tile[0], overlap)
    column_spans = fading_spans(image.shape[1], tile[1], overlap)
    return _blend_bands(lambda rows, columns: run(image[rows, columns]), row_spans, column_spans)


def in_tiles(network: Callable[..., Tensor], frames: Tensor, tile: int, motion: Tensor | None = None) -> Tensor:
    """The same for a network on frames [B, N, 3, H, W], all at once. It gets its part of `motion`, if any."""

    def run(rows: slice, columns: slice) -> Tensor:
        part = frames[..., rows, columns]
        if motion is None:
            return network(part)
        height, width = part.shape[3:]
        own_motion = motion[..., rows.start // 2 :, columns.start // 2 :]  # it has half the size, rounded up
        return network(part, own_motion[..., : (height + 1) // 2, : (width + 1) // 2])

    if max(frames.shape[3:]) <= tile:
        return run(slice(0, None), slice(0, None))
    spans = [list(tile_spans(length, tile, torch.device("cpu"))) for length in frames.shape[3:]]
    row_spans, column_spans = map(_summing_to_one, spans)
    bands = _blend_bands(run, row_spans, column_spans)
    return torch.cat(list(bands), 2)
