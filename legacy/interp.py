"""What only earlier releases of interpolation reach: the backbone `motion`, and look-alikes of published ones."""

import functools
import itertools
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from configurator import UserError
from data import Clip, ClipCrop, read_frames
from models import trunk
from predict.interp import Timed, at_new_rate, retime_job
from predict.jobs import Job
from toolbox.cache import stored
from toolbox.flow import backwarp, blur, estimate_flow, mismatch, neighbours, stack_frames, track_images
from toolbox.interpolators import PairNet, blend_visible, flows_to_t
from toolbox.likeness import gaussian_ssim, psnr_and_ssim
from toolbox.tensors import double, halve

DEFAULTS: dict[str, dict] = {  # by release: the settings that were otherwise in the next one
    "0.1": {"model": "motion"},
    "0.2": {"decide_pixels": 0, "find_scrolls": False, "published_layers": False},
}
ssim = gaussian_ssim
quality = psnr_and_ssim


def retime(
    script: Any, model: Any, frames: Iterator[Timed], rate: Fraction, hold: Fraction, cfg: Any, device: torch.device
) -> Iterator[Timed]:
    return at_new_rate(functools.partial(script.inbetween, model, cfg), device, frames, rate, hold)


def retime_clip(
    retime: Callable[..., Iterator[Timed]], factor: int, fps: float, input_fps: float, slow_motion: bool, job: Job
) -> None:
    def counting(frames: Iterator[Timed], rate: Fraction, hold: Fraction, done: Callable) -> Iterator[Timed]:
        for frame in retime(frames, rate, hold):
            yield frame
            done(1)

    retime_job(counting, factor, fps, input_fps, slow_motion, job)


def cubic_quarter(centre: Tensor, near: Tensor, far: Tensor, behind: Tensor) -> Tensor:
    """The bicubic value a quarter of a pixel from `centre`, towards `near` and `far`."""
    value = centre * (225 / 256)
    value.add_(near, alpha=67 / 256)
    value.sub_(far, alpha=9 / 256)
    return value.sub_(behind, alpha=27 / 256)


def enlarge(x: Tensor) -> Tensor:
    """To twice the size, as F.interpolate's bicubic mode does it, in a fifth of its time on a CPU."""
    x = F.pad(x, (2, 2, 2, 2), mode="replicate")
    for axis in (3, 2):
        length = x.shape[axis] - 4
        far_left, left, centre, right, far_right = (x.narrow(axis, start, length) for start in range(5))
        even = cubic_quarter(centre, left, far_left, right)
        odd = cubic_quarter(centre, right, far_right, left)
        x = torch.stack([even, odd], axis + 1).flatten(axis, axis + 1)  # interleaved
    return x


@torch.no_grad()
def estimate_motion(frames: Tensor, t: Tensor) -> Tensor:
    """[B, 3, 2, H / 2, W / 2]: the flows of the three gaps between four frames, along each pixel's path."""
    small = [halve(frame) for frame in frames.unbind(1)]
    if len(small) == 2:
        flow = estimate_flow(small[0], small[1], t)
        return flow[:, None].expand(-1, 3, -1, -1, -1)
    flow = estimate_flow(small[1], small[2], t)
    starts = halve(torch.cat([small[0], small[2]]))  # the two outer gaps as one batch, at a quarter of the size
    ends = halve(torch.cat([small[1], small[3]]))
    before, after = (2 * double(estimate_flow(starts, ends, 0.5), flow)).chunk(2)
    before = backwarp(before, -(t + 0.5) * flow)  # read where the pixel is in the middle of that gap
    after = backwarp(after, (1.5 - t) * flow)
    return torch.stack([before, flow, after], 1)


def motion_of(images: list[np.ndarray], t: float, backbone: str) -> np.ndarray:
    """The motion that a backbone reads, of four whole frames: float16 [..., 2, H / 2, W / 2]."""
    if backbone == "splat":
        return track_images(images)
    frames = stack_frames(images, torch.device("cpu"))
    return estimate_motion(frames, torch.full((1, 1, 1, 1), t))[0].half().numpy()


def whole_motion(clip: Clip, indices: tuple, t: float, backbone: str = "motion") -> np.ndarray:
    return motion_of(read_frames(clip, indices), t, backbone)


cached_motion = stored(whole_motion)


def crop_motion_at_t(crop: ClipCrop) -> np.ndarray:
    """As `data.crop_motion`, for the backbone `motion`. Its flows all point forwards in time."""
    if crop.frames.shape[1] % 2:
        raise UserError("whole_frames needs an even size")
    turn, across, down = crop.signs
    if crop.indices:
        motion = cached_motion(crop.clip, crop.indices, crop.clip_t, "motion")[crop.window]
    else:
        motion = motion_of(list(crop.frames[:4][::turn, ::down, ::across]), crop.clip_t, "motion")
    return motion[::turn, ..., ::down, ::across] * np.array([turn * across, turn * down], np.float32)[:, None, None]


def magnitude(x: Tensor, floor: float) -> Tensor:
    """[B, 1, H, W]: the size of a difference, on a log scale that suits a network's input."""
    return (x.abs().mean(1, keepdim=True) / floor).log1p() / 2


class MotionNet(nn.Module):
    """Four frames, or two, and t to the frame at t. Takes computed motion, and learns how far to trust it.

    Each pixel blends the warps along nine candidate flows: its own, and eight neighbours'. A U-Net at quarter size,
    the planner, weighs these and bends their paths by the acceleration. A small net at half size, the finisher, then
    sharpens, blurs, or borrows from the outer frames.
    """

    # The planner's outputs: a logit for each frame and candidate, a shift in each frame, a gain for each estimate of
    # acceleration, how much the candidates' costs count, and notes to the finisher.
    PLAN = [2 * 9, 2 * 2, 3, 1, 8]

    def __init__(self, width: int = 24) -> None:
        super().__init__()
        self.planner = trunk(48, sum(self.PLAN), 3, width)
        self.finisher = trunk(16, 6, 1, 16)
        nn.init.normal_(self.planner.last.weight[-8:], std=0.1)  # the notes: zeros on both sides would never learn

    @staticmethod
    def accelerations(early: Tensor, late: Tensor, errors: Tensor, real: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Three estimates of acceleration [B, 3, 2, H / 4, W / 4], and cues about them.

        `early` and `late` are the changes of flow at a and at b. They are noisy, so they are averaged over a near
        and a wide neighbourhood, where the frames agree.
        """
        trust = (-2 * blur(errors, 2).mean(1, keepdim=True)).exp()
        pooled = halve(torch.cat([early * trust, late * trust, trust], 1))
        near = blur(pooled, 2)
        wide = double(blur(halve(pooled), 12), pooled)
        near = near[:, :4] / near[:, 4:]  # early, then late: [B, 4, H / 4, W / 4]
        wide = wide[:, :4] / wide[:, 4:]
        agreement = 2 * (wide[:, :2] * wide[:, 2:]).sum(1, keepdim=True)
        steady = agreement / (wide.square().sum(1, keepdim=True) + 0.01)  # 1 if early equals late; -1 in a shake
        count = (real[0] + real[1]).clamp(min=1)
        near_mean = (near[:, :2] + near[:, 2:]) / count
        wide_mean = (wide[:, :2] + wide[:, 2:]) / count
        cues = [
            steady,
            magnitude(near_mean, 0.1),
            magnitude(wide_mean, 0.1),
            magnitude(near - wide, 0.1),
            magnitude(wide[:, :2] - wide[:, 2:], 0.1),
            wide_mean.asinh(),
            (near_mean - wide_mean).asinh(),
            magnitude(near[:, :2] - near[:, 2:], 0.1),
        ]
        return torch.stack([wide_mean, near_mean - wide_mean, steady * wide_mean], 1), cues

    @staticmethod
    @torch.no_grad()
    def inspect(frames: Tensor, t: Tensor, motion: Tensor) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
        """The planner's input, each candidate's cost, the accelerations, and each pixel's path to the four frames."""
        small = [halve(frame) for frame in frames.unbind(1)]
        before, flow, after = motion.unbind(1)
        real = []  # 1 if that outer frame exists, 0 if it repeats its neighbour, as at the ends of a clip
        for first, second in ((small[0], small[1]), (small[2], small[3])):
            differs = (first != second).flatten(1).any(1)
            real.append(differs.view(-1, 1, 1, 1).to(flow.dtype))
        paths = [-t * flow - before * real[0], -t * flow, (1 - t) * flow, (1 - t) * flow + after * real[1]]
        seen = backwarp(torch.cat(small), torch.cat(paths)).chunk(4)
        errors = torch.cat([magnitude(first - second, 0.01) for first, second in itertools.pairwise(seen)], 1)
        options = neighbours(flow, 2, 6)
        costs = blur(mismatch(small[1], small[2], options, t), 2)  # [B, 9, H / 2, W / 2]
        early = (flow - before) * real[0]
        late = (after - flow) * real[1]
        accelerations, acceleration_cues = MotionNet.accelerations(early, late, errors, real)

        differences = [option - flow for option in options[1:]]
        fine_cues = [
            (costs / 0.01).log1p() - 1,
            errors - 0.5,
            torch.cat([flow / 4, *differences], 1).asinh(),
            seen[1] + seen[2] - 1,  # colour
            magnitude(seen[1] - blur(seen[1]), 0.01),  # texture
            magnitude(flow, 0.5),  # speed
        ]
        constants = (torch.cat([*real, t], 1) - 0.5).expand(-1, -1, *accelerations.shape[3:])
        cues = torch.cat([halve(torch.cat(fine_cues, 1)), *acceleration_cues, constants], 1)  # [B, 48, H / 4, W / 4]
        return cues, costs, accelerations, paths

    @staticmethod
    def warp(a: Tensor, b: Tensor, t: Tensor, flow: Tensor, moves: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        """What a and what b add to the blend: each one's warps along the nine candidates, weighted and summed."""
        both = enlarge(torch.cat([a, b]))  # one batch of 2B; enlarged, because a bilinear warp blurs
        reach = torch.cat([-t, 1 - t])
        candidates = neighbours(2 * double(flow, a).repeat(2, 1, 1, 1), 4, 12)
        shares = double(torch.cat(weights.chunk(2, 1)), a).split(1, 1)  # nine of [2B, 1, H, W]
        sums = torch.zeros_like(a).repeat(2, 1, 1, 1)
        for candidate, share in zip(candidates, shares):
            path = torch.addcmul(moves, candidate, reach)
            sums = torch.addcmul(sums, backwarp(both, path), share)
            moves = moves.detach()  # the first candidate's gradient will do
        return sums.chunk(2)

    def finish(self, blend: Tensor, changes: list[Tensor], hints: list[Tensor]) -> Tensor:
        """Add as much of each change as the finisher asks for."""
        sizes = [halve(magnitude(change.detach(), 0.005)) for change in changes]
        amounts = self.finisher(torch.cat([*sizes, *hints], 1)).to(blend.dtype).contiguous() / 4
        for change, amount in zip(changes, double(amounts, blend).split(1, 1)):
            blend = torch.addcmul(blend, change.detach(), amount)
        return blend

    def forward(self, frames: Tensor, t: Tensor, motion: Tensor | None = None) -> Tensor:
        if motion is None and not self.training and torch.equal(frames[:, ::3], frames[:, 1:3]):
            # A clip of two frames: the time saved on outer frames buys a finer level of flow.
            flow = halve(estimate_flow(frames[:, 1], frames[:, 2], t)) / 2
            motion = flow[:, None].expand(-1, 3, -1, -1, -1)
        if motion is None:
            motion = estimate_motion(frames, t)
        if frames.shape[1] == 2:
            frames = frames.repeat_interleave(2, 1)
        a = frames[:, 1]
        b = frames[:, 2]

        # Plan, at quarter size.
        cues, costs, accelerations, paths = self.inspect(frames, t, motion)
        plan = self.planner(cues).to(a.dtype).contiguous()
        logits, nudges, gains, sharpness, notes = plan.split(self.PLAN, 1)
        acceleration = accelerations[:, 0] + (gains[:, :, None] * accelerations).sum(1) / 4
        bend = t * (1 - t) * acceleration  # in pixels of the whole frame
        moves = torch.cat([bend + nudge / 4 for nudge in nudges.chunk(2, 1)])  # in a, then in b
        moves = double(double(moves, costs), a)  # [2B, 2, H, W]
        penalties = 100 * double(sharpness / 4, costs).exp() * costs
        weights = (double(logits, costs) - penalties.repeat(1, 2, 1, 1)).softmax(1)  # [B, 18, H / 2, W / 2]

        # Blend, at full size.
        from_a, from_b = self.warp(a, b, t, motion[:, 1], moves, weights)
        blend = from_a + from_b
        share_of_a = weights[:, :9].sum(1, keepdim=True)

        # Finish.
        outer_frames = torch.cat([frames[:, 0], frames[:, 3]])
        outer_paths = 2 * double(torch.cat([paths[0], paths[3]]), a) + moves.detach()
        from_first, from_last = backwarp(outer_frames, outer_paths).chunk(2)
        soft = blur(blend)
        changes = [
            soft - blend,  # blur, or sharpen
            double(blur(halve(blend)), a) - soft,  # the same, an octave lower
            from_a - double(share_of_a, a) * blend,  # lean towards a
            (from_first - blend) / 4,
            (from_last - blend) / 4,
            (a.lerp(b, t) - blend) / 4,  # stand still
        ]
        hints = [(costs[:, :1] / 0.01).log1p() - 1, 4 * share_of_a - 2, double(notes, costs)]
        return self.finish(blend, changes, hints)


# The published backbones' rules of synthesis, as heads on RRIN's U-Net.


def warp_both(a: Tensor, b: Tensor, flows: Tensor) -> list[Tensor]:
    return [backwarp(a, flows[:, :2]), backwarp(b, flows[:, 2:])]


class VoxelFlow(PairNet):
    """Two frames and t to the frame at t. One U-Net gives a straight path through each pixel, and a mask."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = trunk(inputs=6, outputs=3, depth=4, width=width)

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        flow, mask = self.read(self.net, a - 0.5, b - 0.5).split(2, 1)
        warped = warp_both(a, b, torch.cat([-t * flow, (1 - t) * flow], 1))
        return blend_visible(warped, mask.sigmoid(), (-mask).sigmoid(), t)


class SuperSloMo(PairNet):
    """Two frames and t to the frame at t. One U-Net gives both flows; a second fits them to t and gives a mask."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.flow = trunk(inputs=6, outputs=4, depth=6, width=width)
        self.refine = trunk(inputs=20, outputs=5, depth=6, width=width)

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        both = self.read(self.flow, a - 0.5, b - 0.5)
        flows = flows_to_t(both, t)
        warped = warp_both(a, b, flows)
        change, mask = self.read(self.refine, a, b, both, flows, *warped).split(4, 1)
        warped = warp_both(a, b, flows + change)
        return blend_visible(warped, mask.sigmoid(), (-mask).sigmoid(), t)


class RRIN(PairNet):
    """Two frames and t to the frame at t. Four U-Nets in a row: flows, their correction, masks, and a residual."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.flow = trunk(inputs=6, outputs=4, depth=5, width=width)
        self.refine = trunk(inputs=10, outputs=4, depth=4, width=width)
        self.mask = trunk(inputs=16, outputs=2, depth=4, width=width)
        self.residual = trunk(inputs=9, outputs=3, depth=4, width=width)

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        flows = flows_to_t(self.read(self.flow, a - 0.5, b - 0.5), t)
        flows = flows + self.read(self.refine, flows, a, b)
        warped = warp_both(a, b, flows)
        first, second = self.read(self.mask, flows, a, b, *warped).sigmoid().chunk(2, 1)
        blend = blend_visible(warped, first, second, t)
        return blend + self.read(self.residual, a, b, blend) / 10


class SepConv(PairNet):
    """Two frames to their middle frame, whatever t. Each pixel filters both with separable kernels of its own."""

    def __init__(self, width: int, taps: int) -> None:
        super().__init__()
        self.radius = taps // 2
        self.net = trunk(inputs=6, outputs=4 * (2 * self.radius + 1), depth=6, width=width)

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        height, width = a.shape[2:]
        offsets = torch.arange(-self.radius, self.radius + 1, device=a.device)
        prior = 3 * offsets.abs().log1p()[:, None, None]  # the kernels start narrow
        logits = self.read(self.net, a - 0.5, b - 0.5).unflatten(1, (4, -1))  # [B, 4, taps, H, W]
        kernels = (logits - prior).softmax(2)
        out = torch.zeros_like(a)
        for frame, vertical, horizontal in ((a, kernels[:, 0], kernels[:, 1]), (b, kernels[:, 2], kernels[:, 3])):
            padded = F.pad(frame, (self.radius,) * 4, mode="replicate")
            for i in range(len(offsets)):  # row by row: the taps x taps tensor would not fit
                windows = padded[:, :, i : i + height].unfold(3, width, 1).transpose(2, 3)  # [B, 3, taps, H, W]
                row = (windows * horizontal[:, None]).sum(2)
                out = out + vertical[:, i, None] * row / 2
        return out


def former_backbone(model: str, width: int, taps: int) -> nn.Module:
    if model == "sepconv":
        return SepConv(width, taps)
    return {"motion": MotionNet, "voxelflow": VoxelFlow, "superslomo": SuperSloMo, "rrin": RRIN}[model](width)
