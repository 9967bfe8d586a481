"""Optical flow that is computed, not learned. A flow is [B, 2, H, W], x first, in pixels of its own grid."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from toolbox.tensors import constant, double, full_precision, halve, pixel_grid, resize_maps, to_float

SEARCH_RADIUS = 8  # pixels of a pyramid level
SEARCHED_SIDES = range(21, 81)  # the shorter sides of the levels that are searched
FLOW_PIXELS = 600_000  # a larger level only inherits the flow of the one below


def stack_frames(images: list[np.ndarray], device: torch.device) -> Tensor:
    """N of uint8 [H, W, 3] to float [1, N, 3, H, W]."""
    return to_float(torch.tensor(np.stack(images), device=device))[None]


@full_precision
def backwarp(image: Tensor, flow: Tensor, mode: str = "bilinear") -> Tensor:
    """image(p + flow(p)) at every pixel p of the flow's grid. The image may be finer than that grid."""
    height, width = flow.shape[2:]
    columns = torch.arange(width, device=flow.device, dtype=flow.dtype)
    rows = torch.arange(height, device=flow.device, dtype=flow.dtype)
    xs = (2 * columns + 1) / width - 1  # pixel centres in -1..1
    ys = (2 * rows + 1) / height - 1
    xs = xs.add(flow[:, 0], alpha=2 / width)  # [B, H, W]
    ys = ys[:, None].add(flow[:, 1], alpha=2 / height)
    grid = torch.stack([xs, ys], 1).nan_to_num_().permute(0, 2, 3, 1)  # faster than stacking along the last axis
    return F.grid_sample(image, grid, mode, padding_mode="border", align_corners=False)


def blur(x: Tensor, times: int = 1) -> Tensor:
    """By the kernel [1, 2, 1] / 4 along both axes."""
    for _ in range(times):
        x = F.pad(x, (1, 1, 1, 1), mode="replicate")
        beside = x[..., 2:] + x[..., :-2]
        x = beside.add_(x[..., 1:-1], alpha=2)
        beside = x[..., 2:, :] + x[..., :-2, :]
        x = beside.add_(x[..., 1:-1, :], alpha=2).div_(16)
    return x


def neighbours(x: Tensor, *distances: int) -> list[Tensor]:
    """x, and x as seen from each distance to the right, left, below and above."""
    height, width = x.shape[2:]
    margin = max(distances)
    padded = F.pad(x, (margin, margin, margin, margin), mode="replicate")
    views = [x]
    for distance in distances:
        for dy, dx in ((0, distance), (0, -distance), (distance, 0), (-distance, 0)):
            top = margin + dy
            left = margin + dx
            views.append(padded[..., top : top + height, left : left + width])
    return views


def refit_flow(from_a: Tensor, from_b: Tensor, flow: Tensor, window: int, prior: float) -> Tensor:
    """Lucas-Kanade: a better flow, from two frames as `flow` aligns them. Flat regions keep their neighbours' flow.

    Every pixel is linearised about its own flow, so that noise does not build up. `window` counts blurs.
    """
    _, right, left, below, above = neighbours(from_a + from_b, 1)
    dx = (right - left) / 4  # the slope of their mean
    dy = (below - above) / 4
    error = from_a - from_b
    trust = 1 / (1 + error.square().mean(1, keepdim=True) / 0.01)  # occluded pixels count for little
    error = error + dx * flow[:, :1] + dy * flow[:, 1:]  # what it would be with no flow

    # Least squares in each window: [[xx, xy], [xy, yy]] @ flow = [xe, ye].
    products = [dx * dx, dx * dy, dy * dy, dx * error, dy * error]
    means = torch.stack([product.mean(1) for product in products], 1)  # over the colours: [B, 5, H, W]
    xx, xy, yy, xe, ye = blur(means * trust, window).unbind(1)
    smooth = blur(flow, 1)
    xx = xx + prior
    yy = yy + prior
    xe = xe + prior * smooth[:, 0]
    ye = ye + prior * smooth[:, 1]
    determinant = xx * yy - xy * xy
    flow_x = yy * xe - xy * ye
    flow_y = xx * ye - xy * xe
    return torch.stack([flow_x, flow_y], 1) / determinant[:, None]


def distance(x: Tensor, y: Tensor) -> Tensor:
    """[B, 1, H, W]: the mean absolute difference over the channels."""
    return (x - y).abs_().mean(1, keepdim=True)


def search_flow(source: Tensor, target: Tensor) -> Tensor:
    """The best of all whole-pixel flows within SEARCH_RADIUS. It finds what a pyramid loses: small, fast things."""
    height, width = source.shape[2:]
    side = 2 * SEARCH_RADIUS + 1
    padded = F.pad(target, (SEARCH_RADIUS,) * 4, mode="replicate")
    rows = []
    for dy in range(side):
        band = padded[:, :, dy : dy + height]
        shifted = band.unfold(3, width, 1).transpose(2, 3)  # [B, 3, side, H, W]
        errors = (shifted - source[:, :, None]).abs_().sum(1)
        errors.clamp_(max=0.45)  # or one edge would decide
        rows.append(halve(errors))
    costs = blur(torch.cat(rows, 1))  # [B, side * side, H / 2, W / 2]
    costs += 0.3 * costs.mean((2, 3), keepdim=True)  # a tie goes to the flow that suits the whole frame
    best = costs.min(1).indices
    flow = torch.stack([best % side, best // side], 1).to(source.dtype) - SEARCH_RADIUS
    return F.interpolate(flow, scale_factor=2)[..., :height, :width]


def match_flow(source: Tensor, target: Tensor, search: bool = True, hops: tuple[int, ...] = (6, 2)) -> Tensor:
    """Where each pixel of `source` is in `target`, coarse to fine.

    On each level, a pixel takes the flow that fits best among its own, those `hops` away, none at all, and a search's.
    """
    height, width = source.shape[2:]
    flow = torch.zeros_like(source[:, :2])
    if min(height, width) > 10:
        small_source = halve(blur(source))
        small_target = halve(blur(target))
        coarse = match_flow(small_source, small_target, search, hops=(8, 3, 1))
        flow = 2 * double(coarse, source)
    if height * width > FLOW_PIXELS:
        return flow
    source = source - 0.4 * blur(source, 3)  # texture counts for more than shade, which changes with the light
    target = target - 0.4 * blur(target, 3)
    fresh = [torch.zeros_like(flow)]
    if search and min(height, width) in SEARCHED_SIDES:
        fresh.append(search_flow(source, target))
    for hop in hops:
        options = neighbours(flow, hop) + fresh
        fresh = []
        errors = [distance(source, backwarp(target, option)) for option in options]
        costs = blur(torch.cat(errors, 1), 3)
        stacked = torch.stack(options, 1)  # [B, options, 2, H, W]
        costs += 0.002 * stacked.abs().sum(2).clamp(max=1)  # what is flat stands still
        weights = (-200 * costs).softmax(1)
        flow = (stacked * weights[:, :, None]).sum(1)
        flow = refit_flow(source, backwarp(target, flow), flow, window=3, prior=5e-5)
    return flow


def _whole_shift(source: Tensor, target: Tensor) -> Tensor:
    """[B, 2, 1, 1]: by how much most of what moves in grey [B, 1, H, W] is shifted. This is phase correlation."""
    height, width = source.shape[2:]
    down = torch.hann_window(height, device=source.device)
    across = torch.hann_window(width, device=source.device)
    window = torch.outer(down, across) ** 0.25  # or the picture's edges would vote
    centred = [x - x.mean((2, 3), keepdim=True) for x in (source, target)]
    first, second = (torch.fft.rfft2(window * x) for x in centred)
    cross = second * first.conj()
    phases = cross / (cross.abs() + 1e-6)
    votes = torch.fft.irfft2(phases, (height, width)).clamp(min=0)
    votes = torch.fft.fftshift(votes, (2, 3))

    # The centroid of the highest peak.
    centre = constant([width // 2, height // 2], votes)
    shifts = (pixel_grid(height, width, votes) - centre).permute(2, 0, 1)  # [2, H, W]
    votes = votes * (shifts.abs().amax(0) > 1)  # not what stands still, such as a window's frame
    peak = blur(votes).flatten(1).argmax(1)
    best = shifts.flatten(1).T[peak]  # [B, 2]
    offsets = (shifts - best[..., None, None]).abs()
    votes = votes * (offsets.amax(1, keepdim=True) <= 1)
    total = votes.sum((2, 3), keepdim=True) + 1e-9
    return (shifts * votes).sum((2, 3), keepdim=True) / total


def _with_scroll(pair: Tensor, flow: Tensor) -> Tensor:
    """The flow, or one shift of the whole picture where that fits better over a wide area. `pair` is twice as fine.

    A pyramid takes one line of text for the next, since they differ only in their finest detail.
    """
    grey = pair.mean(1, keepdim=True)
    shift = _whole_shift(*grey.chunk(2))
    shift = torch.cat([shift, -shift])
    grey = blur(grey)
    own_flow = 2 * double(flow, grey)
    options = [own_flow, shift.expand_as(own_flow)]
    errors = [distance(grey, backwarp(swapped(grey), option)) for option in options]
    costs = halve(torch.cat(errors, 1)).clamp(max=0.1)  # capped, or one edge would decide
    wide = blur(halve(halve(costs)), 8)
    own_cost, shift_cost = resize_maps(wide, flow.shape[2:]).chunk(2, 1)
    return torch.where(shift_cost < own_cost, shift / 2, flow)


def dominant_flow(flow: Tensor) -> Tensor:
    """The median of a wide neighbourhood: mostly the background's motion, also behind a moving thing."""
    coarse = flow[..., ::8, ::8]
    coarse = F.pad(coarse, (4, 4, 4, 4), mode="replicate")
    windows = coarse.unfold(2, 9, 1).unfold(3, 9, 1).flatten(4)  # [B, 2, H / 8, W / 8, 81]
    return resize_maps(windows.sort(4).values[..., 40], flow.shape[2:])


def accelerations_of(own: Tensor, outer: Tensor, flow: Tensor) -> list[Tensor]:
    """By how much a steady speed misses each pixel's place in the outer frame: averaged near, and averaged widely."""
    expected = halve(backwarp(outer, -flow))
    own = halve(own)
    miss = match_flow(own, expected, search=False, hops=(3,))
    trust = 1 / (0.01 + blur(distance(own, backwarp(expected, miss)), 2))
    votes = torch.cat([2 * miss * trust, trust], 1)  # in pixels of the flow's grid
    near = blur(votes, 2)
    wide = double(blur(halve(votes), 12), votes)
    means = [sums[:, :2] / sums[:, 2:] for sums in (near, wide)]
    return [double(mean, flow) for mean in means]


def swapped(pair: Tensor) -> Tensor:
    """Both directions of a gap go through as one batch of 2B, a's first. This puts b's first."""
    return pair.roll(len(pair) // 2, 0)


@torch.no_grad()
@full_precision
def track_motion(frames: Tensor, find_scrolls: bool = False) -> Tensor:
    """[B, 2, 4, 2, H / 2, W / 2]: all the motion of a gap, for any t. Nothing in it is learned.

    For the pixels of a, then of b: the flow to the other one, the dominant flow, and the near and wide acceleration.
    """
    count, _, height, width = frames.shape[1:]
    small = [halve(frame) for frame in frames.unbind(1)]
    pair = torch.cat(small[count // 2 - 1 : count // 2 + 1])  # [2B, 3, H / 2, W / 2]
    whole = torch.cat(frames.unbind(1)[count // 2 - 1 : count // 2 + 1])
    if count == 2 and height * width <= FLOW_PIXELS:  # the time saved on outer frames buys a finer level
        flow = halve(match_flow(whole, swapped(whole))) / 2
    else:
        flow = match_flow(pair, swapped(pair))
    if find_scrolls:
        flow = _with_scroll(whole, flow)
    accelerations = [torch.zeros_like(flow), torch.zeros_like(flow)]
    if count == 4:
        accelerations = accelerations_of(pair, torch.cat([small[0], small[3]]), flow)
    fields = torch.stack([flow, dominant_flow(flow), *accelerations], 1)
    return torch.stack(fields.chunk(2), 1)


def track_images(images: list[np.ndarray], find_scrolls: bool = False) -> np.ndarray:
    """The same for a loader, from four of uint8 [H, W, 3]: float16 [2, 4, 2, H / 2, W / 2]."""
    return track_motion(stack_frames(images, torch.device("cpu")), find_scrolls)[0].half().numpy()


def splat(values: Tensor, flow: Tensor, priority: Tensor) -> tuple[Tensor, Tensor]:
    """Carry each pixel's values along the flow. Returns their mean by priority, and how many pixels land on each."""
    height, width = flow.shape[2:]
    flow = flow.nan_to_num().round().long()
    columns = torch.arange(width, device=flow.device)
    rows = torch.arange(height, device=flow.device)[:, None]
    x = (columns + flow[:, 0]).clamp(0, width - 1)
    y = (rows + flow[:, 1]).clamp(0, height - 1)
    votes = torch.cat([values * priority, priority, torch.ones_like(priority)], 1)
    places = (y * width + x).flatten(1)  # [B, HW]
    places = places[:, None].expand(-1, votes.shape[1], -1)
    sums = torch.zeros_like(votes).flatten(2)
    sums = sums.scatter_add_(2, places, votes.flatten(2)).view_as(votes)
    spread = blur(sums)
    sums = sums + 0.1 * spread + 1e-6 * votes  # a crack takes its neighbours' values; a hole keeps its own
    return sums[:, :-2] / sums[:, -2:-1], spread[:, -1:]


def mismatch(a: Tensor, b: Tensor, flows: list[Tensor], t: Tensor | float) -> Tensor:
    """[B, len(flows), H, W]: how much the two frames differ along each flow."""
    count = len(flows)
    stacked = torch.stack(flows)  # [count, B, 2, H, W]
    paths = torch.cat([-t * stacked, (1 - t) * stacked]).flatten(0, 1)
    frames = torch.cat([a] * count + [b] * count)  # as one batch, which is what grid_sample runs in parallel
    from_a, from_b = backwarp(frames, paths).chunk(2)
    errors = (from_a - from_b).abs().mean(1)  # [count * B, H, W]
    return errors.unflatten(0, (count, -1)).transpose(0, 1)


def lucas_kanade(a: Tensor, b: Tensor, flow: Tensor, t: Tensor | float) -> Tensor:
    """Refit a flow that passes through each pixel at time t."""
    paths = torch.cat([-t * flow, (1 - t) * flow])
    from_a, from_b = backwarp(torch.cat([a, b]), paths).chunk(2)
    return refit_flow(from_a, from_b, flow, window=5, prior=2e-5)


@torch.no_grad()
@full_precision
def estimate_flow(a: Tensor, b: Tensor, t: Tensor | float) -> Tensor:
    """The motion from a to b through each pixel at time t, coarse to fine. Nothing in it is learned."""
    if min(a.shape[2:]) > 10:
        coarse = estimate_flow(halve(blur(a)), halve(blur(b)), t)
        flow = 2 * double(coarse, a)
    else:
        flow = torch.zeros_like(a[:, :1]).repeat(1, 2, 1, 1)
    for distance in (6, 2):  # let good flows spread across the edges that the coarser level blurred
        options = neighbours(flow, distance)
        costs = blur(mismatch(a, b, options, t), 2)  # [B, 5, H, W]
        weights = (-300 * costs).softmax(1)
        flow = (torch.stack(options, 1) * weights[:, :, None]).sum(1)
        flow = lucas_kanade(a, b, flow, t)
    return flow
