"""Checkpoints that others wrote: earlier releases, and the papers' authors. No other file knows of them.

    python migrate.py OLD/last.pt > preset.py    # a preset that repeats that run with today's settings

A checkpoint holds every setting of its day, so only newer ones need a value. Weights cannot be converted between
networks, so a network that is no longer trained keeps its forward pass here: it still predicts and is scored.
"""

import argparse
import functools
import importlib
import itertools
import re
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
from configurator import UserError
from models import (
    Adaptable,
    CurveVoter,
    MoSSNet,
    PublishedCAIN,
    PublishedHarmonizer,
    load_weights,
    region_colours,
    trunk,
)
from toolbox.backbones import Dino, ResNet
from toolbox.flow import backwarp, blur, estimate_flow, mismatch, neighbours
from toolbox.interpolators import PairNet, PublishedRRIN, blend_visible, flows_to_t
from toolbox.messages import warn_on_rank_0
from toolbox.rig import MOSS_RIG, curve_length, facts_of_labels, straight_robot
from toolbox.simulator import grey_scene, paint_scene
from toolbox.spino import SpinoNet
from toolbox.tensors import double, halve, imagenet_normalize, mlp, to_tensor, zeroed
from toolbox.weights import rename_by

# The authors' files hold their flags, and scores as NumPy scalars, which NumPy 1 and 2 name differently.
HARMLESS: list = [argparse.Namespace, np.dtype, np.dtypes.Float32DType, np.dtypes.Float64DType]
HARMLESS += [(np.float64().__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
torch.serialization.add_safe_globals(HARMLESS)

KINDS = {"format": int, "task": str, "step": int, "config": dict, "facts": dict, "model": dict}  # in every checkpoint
RETIRED = "release 0.3 is the last that trains {}; here it can only predict and be scored"


def upgrade(state: dict, task: str, path: Path) -> dict:
    """What torch.load gave, as a checkpoint of today.

    One that can no longer be trained says so under "retired". If no script builds its network, "network"() does.
    """
    for read in (harmonizer_from_authors, interp_from_authors, spino_checkpoint, mossnet_from_authors):
        if converted := read(state):
            state = converted | {"format": 1, "step": 0, "release": data.RELEASE}
            break
    if missing := [key for key, kind in KINDS.items() if not isinstance(state.get(key), kind)]:
        raise UserError(f"{path}: is no whole checkpoint; it lacks {', '.join(missing)}")
    if (state["task"], state["format"]) != (task, 1):
        found = f"a {state['task']} checkpoint of format {state['format']}"
        raise UserError(f"{path}: {found}; this script reads {task}, format 1")
    if state.get("release") == data.RELEASE:
        return state

    state["digests"] = {"data": state["files"]["hash"]} if state.get("files") else {}
    state["extras"] = {key.replace("/", "."): tensor for key, tensor in state.get("extras", {}).items()}
    if task in UPGRADES:
        UPGRADES[task](state)
    return state


# ---- Harmonization


def upgrade_harmonizer(state: dict) -> None:
    config = state["config"]
    config.setdefault("unchanged_share", 0.0)
    state["facts"].setdefault("enhancer", config.get("enhancer", False))
    if config["model"] == "resnet18":
        state["retired"] = RETIRED.format("--model=resnet18")
        state["network"] = functools.partial(CascadeNet, 6)


class CascadeNet(nn.Module):
    """A composite [B, 3, H, W] and its mask [B, 1, H, W] to unbounded arguments [B, outputs].

    ResNet-18, pooled inside and outside the mask, feeds Harmonizer's cascade regressor, in which each argument
    sees the state of the one before.
    """

    def __init__(self, outputs: int, width: int = 160) -> None:
        super().__init__()
        self.encoder = ResNet(18)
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


HARMONIZER_NAMES = (  # ours for theirs; the first pattern that fits counts
    (r"^_conv_(fg|bg)", r"stem_\1.conv"),
    (r"^_bn_(fg|bg)", r"stem_\1.norm"),
    (r"^_conv\.", "stem.conv."),
    (r"^_bn\.", "stem.norm."),
    (r"^_conv_head", "top.conv"),
    (r"^_bn1", "top.norm"),
    (r"_(expand|depthwise|project)_conv", r"\1.conv"),
    (r"_bn0", "expand.norm"),
    (r"_bn1", "depthwise.norm"),
    (r"_bn2", "project.norm"),
    (r"_se_reduce", "squeeze"),
    (r"_se_expand", "excite"),
    (r"^regressor\.f", "shared"),
    (r"^regressor\.g", "first"),
    (r"^regressor\.headers\.(\d)\.0", r"links.\1"),
    (r"^regressor\.headers\.(\d)\.1", r"heads.\1"),
)


def harmonizer_from_authors(loaded: dict) -> dict | None:
    """The content of the authors' harmonizer.pth or enhancer.pth as a checkpoint of ours. None for anything else."""
    is_enhancer = "backbone._conv.weight" in loaded
    if "backbone._conv_fg.weight" not in loaded and not is_enhancer:
        return None
    counts = [stage[0] for stage in PublishedHarmonizer.STAGES]
    blocks = [f"blocks.{stage}.{i}" for stage, count in enumerate(counts) for i in range(count)]  # their 0..15
    weights = {}
    for key, value in loaded.items():
        name = re.sub(r"^_blocks\.(\d+)", lambda match: blocks[int(match[1])], key.removeprefix("backbone."))
        if not name.startswith("_fc."):  # ImageNet's classifier
            weights[rename_by(HARMONIZER_NAMES, name)] = value
    config = {"model": "enhancer" if is_enhancer else "efficientnet", "size": 256, "enhancer": is_enhancer}
    return {"task": "harmonizer", "config": config, "facts": {"enhancer": is_enhancer}, "model": weights}


# ---- Homography


def upgrade_homography(state: dict) -> None:
    pass


# ---- Interpolation


def upgrade_interp(state: dict) -> None:
    config = state["config"]
    config.setdefault("decide_pixels", 0)
    config.setdefault("find_scrolls", False)
    is_look_alike = not config.pop("published_layers", False) and config["model"] in LOOK_ALIKES
    if config["model"] == "motion" or is_look_alike:
        state["retired"] = RETIRED.format(f"this form of --model={config['model']}")
        state["network"] = functools.partial(retired_interpolator, config, state["facts"])


def retired_interpolator(config: dict, facts: dict) -> nn.Module:
    sizes = (config["width"], config["taps"]) if config["model"] == "sepconv" else (config["width"],)
    backbone = (LOOK_ALIKES | {"motion": MotionNet})[config["model"]](*sizes)
    return Adaptable(backbone, config["rates"], facts["trained_inner_steps"], config["attenuate"])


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


LOOK_ALIKES: dict[str, type] = {"voxelflow": VoxelFlow, "superslomo": SuperSloMo, "rrin": RRIN, "sepconv": SepConv}


def interpolator_from_authors(loaded: dict) -> tuple[str, dict[str, Tensor]] | None:
    """An authors' file, plain or meta-trained, as the backbone's name and its tensors. None for any other file."""
    theirs = loaded.get("state_dict", loaded)
    if "state_dictFC" in loaded and "state_dictAT" in loaded:
        theirs = {f"flowComp.{key}": tensor for key, tensor in loaded["state_dictFC"].items()}
        theirs |= {f"arbTimeFlowIntrp.{key}": tensor for key, tensor in loaded["state_dictAT"].items()}
    if not isinstance(theirs, dict):
        return None
    is_meta = any(str(key).startswith("net.") for key in theirs)  # what lies beside `net` is the inner loop's
    weights = {}
    for key, tensor in theirs.items():
        key = str(key)
        if (key.startswith("net.") or not is_meta) and not key.endswith("num_batches_tracked"):
            weights[PublishedRRIN.rename(key.removeprefix("net.").removeprefix("module."))] = tensor
    marks = {
        "voxelflow": "bottleneck_bn.weight",
        "rrin": "Flow_L.last.weight",
        "superslomo": "flowComp.conv1.weight",
        "sepconv": "moduleVertical1.0.weight",
    }
    return next(((name, weights) for name, mark in marks.items() if mark in weights), None)


def cain_from_authors(loaded: dict) -> dict | None:
    """The file that CAIN's authors released, as a checkpoint of ours. None for any other file."""
    theirs = loaded.get("state_dict")
    if not isinstance(theirs, dict) or "module.encoder.interpolate.headConv.weight" not in theirs:
        return None
    with torch.device("meta"):  # only the names and shapes are wanted
        ours = PublishedCAIN(32).state_dict()
    if [tensor.numel() for tensor in theirs.values()] != [tensor.numel() for tensor in ours.values()]:
        return None
    weights = {}
    for (name, own), tensor in zip(ours.items(), theirs.values()):  # the layers come in the same order
        weights[name] = tensor.reshape(own.shape)  # their gates are 1x1 convolutions
    return _backbone_checkpoint("cain", weights, authors_cain=True)


def interp_from_authors(loaded: dict) -> dict | None:
    """The same for any published backbone."""
    found = interpolator_from_authors(loaded)
    return _backbone_checkpoint(*found) if found else cain_from_authors(loaded)


def _backbone_checkpoint(model: str, tensors: dict[str, Tensor], **settings: bool) -> dict:
    config = {"model": model, "width": 32, **settings}
    facts = {"trained_inner_steps": 0}
    weights = {f"backbone.{name}": tensor for name, tensor in tensors.items()}
    return {"task": "interp", "config": config, "facts": facts, "model": weights}


# ---- Panoptic segmentation


def upgrade_panoptic(state: dict) -> None:
    state["config"].setdefault("object_size", 0)


def spino_from_authors(loaded: dict) -> dict[str, Tensor] | None:
    """An authors' file as our tensors: a SpinoNet's, or those of one head of stage 1. None for any other file.

    The frozen DINOv2 is left out: it is the one that `Dino` loads by name.
    """
    theirs = loaded.get("state_dict")
    if not isinstance(theirs, dict):
        return None
    if "head.6.bias" in theirs:
        head = "boundary" if len(theirs["head.6.bias"]) == 1 else "semantic"
        layers = {"head.0": "first", "head.2": "rest.0", "head.4": "rest.2", "head.6": "rest.4"}
        weights = {}
        for key, tensor in theirs.items():
            layer, _, kind = key.rpartition(".")
            if layer in layers:  # after the first, their 1x1 convolutions are our linear layers
                is_linear = layer != "head.0" and kind == "weight"
                weights[f"{head}.{layers[layer]}.{kind}"] = tensor.flatten(1) if is_linear else tensor
        return weights

    weights = {}
    for part, content in theirs.items():  # a part's tensors lie in a dict of their own, or under its name as a prefix
        named = {f"{part}.{key}": content[key] for key in content} if isinstance(content, dict) else {part: content}
        for key, tensor in named.items():
            name = re.sub(r"^backbone_panoptic(?=\.(level_embed|spm|interactions|up|norm\d)\b)", "adapter", str(key))
            if name.startswith(("adapter.", "semantic_head.", "instance_head.")):
                weights[name.replace(".net.", ".")] = tensor
    return weights if f"{SpinoNet.class_layer}.weight" in weights else None


def spino_checkpoint(loaded: dict) -> dict | None:
    """An authors' student, or {"heads": [the contents of their two files of stage 1]}, as a checkpoint of ours."""
    weights: dict[str, Tensor] = {}
    for content in loaded.get("heads", [loaded]):
        weights |= spino_from_authors(content) or {}
    if not weights:
        return None
    config: dict = {"object_size": 0, "crop": 0}
    if "semantic_head.semconv_guda.bias" in weights:
        features = weights["semantic_head.upconvs_0.4.0.weight"].shape[1]
        classes = len(weights["semantic_head.semconv_guda.bias"])
        config |= {"stage": 2, "width": 16, "sigma": 8, "max_instances": 200, "min_area": 0.0}
        config |= {"student": "decoders", "view": (504, 1008) if classes == 19 else (378, 1400)}
        if "adapter.level_embed" in weights:
            config |= {"student": "adapter", "view": (448, 896) if classes == 19 else (448, 1344)}
    elif "semantic.first.weight" in weights and "boundary.first.weight" in weights:
        features = weights["semantic.first.weight"].shape[1]
        classes = len(weights["semantic.rest.4.bias"])
        config |= {"semantic_widths": (300, 300, 200), "boundary_widths": (600, 600, 400), "detail": 0, "normed": False}
        config |= {"scales": (1, 2, 3), "boundary_scales": (3, 4, 5), "interior": 0.93, "boundary_loss": "plain"}
        config["view"] = (1008, 2016) if classes == 19 else (378, 1400)
    else:
        raise UserError("this is one of SPINO's two heads; docs/panoptic.md shows how to join them in one file")
    sizes = {width: size for size, (width, _) in Dino.SIZES.items()}
    if classes not in (19, 14) or features not in sizes:
        raise UserError("of SPINO's files, only those for Cityscapes' 19 classes or KITTI-360's 14 can be read")
    config["backbone"] = size = sizes[features]
    backbone = Dino(size, "" if size == "tiny" else f"facebook/dinov2-{size}")
    weights |= backbone.state_dict(prefix="backbone.")
    categories = data.street_categories(data.CITYSCAPES if classes == 19 else data.KITTI_360)
    facts = {"categories": [list(category) for category in categories]}
    return {"task": "panoptic", "config": config, "facts": facts, "model": weights}


# ---- Shape


def upgrade_shape(state: dict) -> None:
    config = state["config"]
    length = curve_length(state["facts"]["mean_curve"])
    state["facts"].setdefault("lengths", [length, 1.3 * length])  # the mean of bent curves is shorter than they are
    if config.get("simulator", "plain") == "plain":
        config["simulator"] = "varied"  # with labelled frames and no rig, neither renders anything
        if not config["data"]:
            state["retired"] = RETIRED.format("on --simulator=plain")


MOSSNET_NAMES = (
    (r"inc\.conv1", "entry.0"),
    (r"inc\.conv2", "stem.0"),
    (r"inc\.bn1", "stem.2"),
    (r"inc\.conv3", "stem.3"),
    (r"inc\.bn2", "stem.5"),
    *((f"down{n + 1}", f"blocks.{n}") for n in range(4)),
    *((f"up{n + 1}_{name}", f"decoders.{i}.blocks.{n}") for n in range(4) for i, name in enumerate("abc")),
    *((f"outc_{name}", f"decoders.{i}.last") for i, name in enumerate("abc")),
)


@torch.no_grad()
def mossnet_from_authors(loaded: dict) -> dict | None:
    """The content of the authors' model_best.pth.tar as a checkpoint of ours. None if it is something else."""
    if "depth_net.inc.conv1.weight" not in loaded.get("model", ()):
        return None
    weights = {}
    for key, value in loaded["model"].items():
        name = key.removeprefix("depth_net.").replace(".net.", ".main.").replace(".downsample.", ".skip.")
        weights[rename_by(MOSSNET_NAMES, name)] = value
    settings = {"width": 64, "degree": 4, "decoders": 3, "patch": 1, "vote_stride": 1}
    net = MoSSNet(CurveVoter(**settings), 128).eval()
    load_weights(net.voter, {"model": weights})

    # The file does not say which set it learnt from, but MoSS-Real's robot lies along +x, and MoSS-Sim's along +z.
    cpu = torch.device("cpu")
    rendering = paint_scene(grey_scene(MOSS_RIG, 0, 128, np.random.default_rng(0)), cpu)
    _, (weight, _, _, points) = net(to_tensor(rendering, cpu))
    x, _, z = weight.flatten() @ points[0]
    warn_on_rank_0(f"the authors' MoSSNet, whose answers lie along the axes of MoSS-{'Real' if x > z else 'Sim'}")
    if x > z:
        for parameter in net.voter.get_submodule("decoders.0.last").parameters():
            parameter.copy_(parameter[[1, 2, 0]])  # as the labels are turned
    return {
        "task": "shape",
        "config": settings | {"model": "mossnet", "size": 128, "passes": 0, "loss": "mse"},
        "facts": facts_of_labels([straight_robot(MOSS_RIG)], is_moss=True),
        "model": net.state_dict(prefix="net."),
    }


UPGRADES = {
    "harmonizer": upgrade_harmonizer,
    "homography": upgrade_homography,
    "interp": upgrade_interp,
    "panoptic": upgrade_panoptic,
    "shape": upgrade_shape,
}


def print_preset(path: Path) -> None:
    with data.opening_checkpoint(path):
        loaded = dict(torch.load(path, map_location="cpu", weights_only=True))
        script = importlib.import_module(f"train_{loaded['task']}")
    state = upgrade(loaded, script.TASK, path)
    if "retired" in state:
        raise UserError(f"{path}: {state['retired']}")
    known = vars(script.Config())
    print(data.as_preset({key: value for key, value in state["config"].items() if key in known}), end="")


if __name__ == "__main__":
    with data.plain_errors():
        if len(sys.argv) != 2:
            raise UserError("usage: python migrate.py CHECKPOINT > preset.py")
        print_preset(Path(sys.argv[1]))
