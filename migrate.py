"""Checkpoints that others wrote: earlier releases, and the papers' authors. No other file knows of them.

    python migrate.py OLD/last.pt > preset.py    # a preset that repeats that run with today's settings

A checkpoint holds every setting of its day, so only newer ones need a value. Weights cannot be converted between
networks, so a network that is no longer trained keeps its forward pass here: it still predicts and is scored.
"""

import argparse
import collections
import functools
import importlib
import itertools
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
import models
from configurator import UserError
from models import (
    CornerRegressor,
    Estimate,
    Matcher,
    UNet,
    backwarp,
    blur,
    constant,
    content_net,
    double,
    halve,
    imagenet_normalize,
    mlp,
    neighbours,
    offset_head,
    pixel_grid,
    resize_maps,
    sample,
    to_tensor,
)
from toolbox.backbones import interpolators
from toolbox.backbones.interpolators import blend_visible, flows_to_t, middle_pair, read_with
from toolbox.backbones.pretrained import Dino
from toolbox.formats.images import resize
from toolbox.formats.messages import warn_on_rank_0

# The authors' files hold their flags, and scores as NumPy scalars, which NumPy 1 and 2 name differently.
HARMLESS: list = [argparse.Namespace, np.dtype, np.dtypes.Float32DType, np.dtypes.Float64DType]
HARMLESS += [(np.float64().__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
torch.serialization.add_safe_globals(HARMLESS)

KINDS = {"format": int, "task": str, "step": int, "config": dict, "facts": dict, "model": dict}  # in every checkpoint
RETIRED = "release 0.3 is the last that trains {}; here it can only predict and be scored"


def upgrade(state: dict, task: str, path: Path) -> dict:
    """What torch.load gave, as a checkpoint of today.

    One that can no longer be trained says so under "retired". If no script builds its network, "network"() does.
    "methods" replace those of the model that it fills.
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

RELEASED_FILTERS = ["tint", "temperature", "brightness", "contrast", "saturation", "highlight", "shadow"]
IGNORED_BY_OURS = ["loss_stride", "weights"]  # settings
IGNORED_BY_THE_PAPERS = ["width", "rounds", "unchanged_share", "regrade_share", "region_share", "backdrop_share"]


def released_filters(model: str) -> models.Filters:
    first = {"survey": "tint", "dino": "tint", "enhancer": "brightness"}.get(model, "temperature")
    return {name: models.ALL_FILTERS[name] for name in RELEASED_FILTERS[RELEASED_FILTERS.index(first) :]}


def released_facts(model: str) -> dict:
    return {"filters": list(released_filters(model)), "backbone": models.PUBLISHED_BACKBONE}  # from any first weights


def with_timms_names(tensors: Iterable[Tensor], model: str) -> dict[str, Tensor]:
    """The authors, the releases and timm name EfficientNet's tensors differently, so they are matched by order."""
    with torch.device("meta"):
        net = models.PublishedHarmonizer(released_filters(model), models.PUBLISHED_BACKBONE, "", model == "enhancer")
    return dict(zip(net.state_dict(), tensors))


def harmonizer_from_authors(loaded: dict) -> dict | None:
    """The content of the authors' harmonizer.pth or enhancer.pth as a checkpoint of ours. None for anything else."""
    is_enhancer = "backbone._conv.weight" in loaded
    if "backbone._conv_fg.weight" not in loaded and not is_enhancer:
        return None
    model = "enhancer" if is_enhancer else "efficientnet"
    stems = [key for key in loaded if re.match(r"backbone\._(conv|bn)(_fg|_bg)?\.", key)]  # ours come first
    heads = [key for key in loaded if re.match(r"regressor\.headers\.\d\.1", key)]  # and last
    rest = [key for key in loaded if key not in stems + heads and "._fc." not in key]  # no classifier
    weights = with_timms_names((loaded[key] for key in stems + rest + heads), model)
    config = {"model": model, "size": 256}
    return {"task": "harmonizer", "config": config, "facts": released_facts(model), "model": weights}


def upgrade_harmonizer(state: dict) -> None:
    config = state["config"]
    model = config["model"]
    state["facts"] = released_facts(model)
    config["rounds"] = 1
    is_published = model in ("efficientnet", "enhancer")
    if is_published:
        state["model"] = with_timms_names(state["model"].values(), model)
    if model == "enhancer":
        config["pasted_share"] = 0.0  # it has no background to shift
    if is_published and (config["transfer_share"] or config["pasted_share"]):
        state["retired"] = RETIRED.format(f"--model={model} with a transfer_share or a pasted_share")

    if model == "dino" and not config["enhancer"]:
        state["retired"] = RETIRED.format("--model=dino with one colour cast for each side")
        state["network"] = functools.partial(CastNet, released_filters(model), config["width"])
        return
    if model in ("seam", "resnet18"):
        what = f"--model={model}"
    elif config["enhancer"] and model != "enhancer":
        what = f"--model={model} as an enhancer"
    elif is_published and config["size"] % 32:
        what = f"--model={model} with its padding at --size={config['size']}"
    else:  # a new run refuses settings that its model ignores, so it must not inherit them
        for key in IGNORED_BY_THE_PAPERS if is_published else IGNORED_BY_OURS:
            config.pop(key, None)
        return
    state["retired"] = RETIRED.format(what)
    state["network"] = functools.partial(RetiredHarmonizer, dict(config))
    state["model"] = {f"net.{key}": value for key, value in state["model"].items()}
    config["model"] = "enhancer" if config["enhancer"] else "efficientnet"  # the one that it now stands in for


class CastNet(models.SurveyNet):
    """`dino`, where all that the features tell is the colour cast of each side, and how sure that is."""

    def __init__(self, filters: models.Filters, width: int) -> None:
        super().__init__(filters, width, uses_dino=False)
        self.expected: Any = nn.Linear(384, 3)
        self.knowledge = mlp(6, width, 2 * width + 2 * (width // 2) + 4)

    def forward(self, colours: Tensor, area: Tensor, features: Tensor, expectation: list | None = None) -> Tensor:
        expected, log_precision = self.expected(features.float() / 8).split(2, 3)
        surprise = self.spot_colours(colours)[..., 1:] - expected
        cast = (log_precision.softmax(2) * surprise).sum(2)
        summary = torch.cat([2 * cast, log_precision.mean(2)], 2).flatten(1)
        evidence = self.evidence(colours, area, features[..., :0].float()) + self.knowledge(summary)
        return 0.95 * (self.head(evidence) / 2).tanh()


class RetiredHarmonizer(nn.Module):
    """A network that is no longer trained, used as models.PublishedHarmonizer is."""

    def __init__(self, config: dict) -> None:
        super().__init__()
        self.config = config
        model = config["model"]
        self.filters = released_filters(model)
        self.net: Any
        if model == "seam":
            self.net = SeamNet(len(self.filters), config["width"])
        elif model == "resnet18":
            self.net = CascadeNet(len(self.filters))
        elif model == "survey":
            self.net = models.SurveyNet(self.filters, config["width"], uses_dino=False)
        elif model == "dino":
            self.net = CastNet(self.filters, config["width"])
        else:
            self.net = models.PublishedHarmonizer(self.filters, models.PUBLISHED_BACKBONE, enhancer=model == "enhancer")
            for layer in self.net.modules():
                if isinstance(layer, nn.Conv2d) and layer.stride == (2, 2):
                    layer.register_forward_hook(convolve_as_if_even)

    def estimate(self, image: np.ndarray, mask: np.ndarray, size: int) -> Tensor:
        device = next(self.parameters()).device
        if isinstance(self.net, models.PublishedHarmonizer):
            arguments = self.net.estimate(image, mask, size)
        elif isinstance(self.net, models.SurveyNet):
            weights = self.config["weights"] if self.config["model"] == "dino" else ""
            weights = "facebook/dinov2-small" if weights == "auto" else weights
            arguments = self.net.estimate(*models.take_survey(image, mask, size, weights, device))
        else:
            small_image = to_tensor(resize(image, size, size), device)
            small_mask = to_tensor(resize(mask, size, size)[..., None], device)
            arguments = 0.95 * self.net(small_image, small_mask).tanh()
        if self.config["enhancer"]:
            white_balance = list(self.filters).index("brightness")  # the filters before it
            arguments[:, :white_balance] = 0
        return arguments


def convolve_as_if_even(conv: nn.Conv2d, inputs: tuple[Tensor], _: Tensor) -> Tensor:
    """The releases padded a map with an odd side as TensorFlow pads an even one."""
    padding = conv.kernel_size[0] - 2
    x = F.pad(inputs[0], (padding // 2, padding - padding // 2) * 2)
    return F.conv2d(x, conv.weight, stride=2, groups=conv.groups)


def opponent_colours(rgb: Tensor) -> Tensor:
    """Brightness and two colour differences, each of about unit spread. [B, 3, ...] to [B, ..., 3]."""
    red, green, blue = rgb.unbind(1)
    brightness = (red + green + blue) * 1.3 - 1.8
    warmth = (red - blue) * 6
    greenness = (2 * green - red - blue) * 6
    return torch.stack([brightness, warmth, greenness], -1)


def region_colours(image: Tensor, region: Tensor, count: int) -> Tensor:
    """Opponent colours [B, count, 3] of pixels spread evenly over a region."""
    pixels = sample(image, models.pick_pixels(region, count))  # [B, 3, count, 1]
    return opponent_colours(pixels[..., 0])


class SeamNet(nn.Module):
    """Unbounded arguments, from the colours inside the mask, outside it, and along short lines across its edge."""

    OFFSETS = (-6.0, -3.0, -1.8, -0.7, 0.7, 1.8, 3.0, 6.0)  # pixels along the edge's normal
    POINTS = 192

    def __init__(self, outputs: int, width: int) -> None:
        super().__init__()
        moments = 12  # deviation and mean of three channels, inside and outside
        stops = len(self.OFFSETS)
        line = 3 * stops + 3 * (stops - 1) + stops  # colours, the steps between them, and the mask
        self.seam = models.SetPool(line + moments, width)
        self.inside = models.SetPool(3, width // 2)
        self.outside = models.SetPool(3, width // 2)
        self.head = mlp(2 * width + moments, 2 * width, 2 * width, outputs)

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        inside = region_colours(image, mask, self.POINTS)  # [B, points, 3]
        outside = region_colours(image, 1 - mask, self.POINTS)
        moments = torch.cat(torch.std_mean(inside, 1) + torch.std_mean(outside, 1), 1)  # [B, 12]

        lines = models.edge_lines(mask, self.POINTS, self.OFFSETS)
        colours = opponent_colours(sample(image, lines))  # [B, points, offsets, 3]
        steps = 3 * colours.diff(dim=2)
        cover = sample(mask, lines)[:, 0] - 0.5  # [B, points, offsets]
        context = moments[:, None].expand(-1, self.POINTS, -1)
        seam = torch.cat([colours.flatten(2), steps.flatten(2), cover, context], 2)

        pooled = [self.seam(seam), self.inside(inside), self.outside(outside), moments]
        return self.head(torch.cat(pooled, 1))


class CascadeNet(nn.Module):
    """Unbounded arguments, from ResNet-18 pooled inside and outside the mask, through the paper's cascade."""

    def __init__(self, outputs: int, width: int = 160) -> None:
        import timm

        super().__init__()
        conv1, bn1, relu, pool, *stages = list(timm.create_model("resnet18").children())[:8]
        parts = {"conv1": conv1, "bn1": bn1, "relu": relu, "pool": pool, "layers": nn.Sequential(*stages)}
        self.encoder = nn.Sequential(collections.OrderedDict(parts))  # under the names that the releases gave them
        self.shared = nn.Linear(3 * 512, width)
        self.first = nn.Linear(3 * 512, width)
        self.colours = mlp(24, width, width)  # ImageNet taught the encoder to ignore the very casts that matter here
        self.links = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(outputs))
        self.heads = nn.ModuleList(nn.Linear(width, 1) for _ in range(outputs))

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        features = self.encoder(imagenet_normalize(image))  # [B, 512, H / 32, W / 32]

        # Colour statistics inside, outside, and on both sides of the edge.
        near = F.avg_pool2d(mask, 3, 1, 1, count_include_pad=False)
        moments: list[Tensor] = []
        for region in (mask, 1 - mask, mask * (1 - near), (1 - mask) * near):
            moments += torch.std_mean(region_colours(image, region, 256), 1)
        colours = self.colours(2 * torch.cat(moments, 1))

        cover = F.adaptive_avg_pool2d(mask, features.shape[2:])
        sides = torch.stack([cover, 1 - cover])  # [2, B, 1, h, w]
        totals = (features * sides).sum((3, 4))
        inside, outside = totals / (sides.sum((3, 4)) + 1e-3)
        pooled = torch.cat([inside, outside, inside - outside], 1)  # [B, 3 * 512]

        shared = self.shared(pooled / 4) + 4 * colours  # the factors let the few colours weigh as much as the rest
        state = self.first(pooled / 4)
        arguments = []
        for link, head in zip(self.links, self.heads):
            state = F.silu(link(torch.cat([shared, state], 1)))  # without an activation the cascade is one matrix
            arguments.append(head(state))
        return torch.cat(arguments, 1)


# ---- Homography


def upgrade_homography(state: dict) -> None:
    config = state["config"]
    config.setdefault("hard", 0.0)
    config.setdefault("repaint", 0.0)
    state["model"] = {timm_homography_key(key): tensor for key, tensor in state["model"].items()}
    state["extras"] = {timm_homography_key(key): tensor for key, tensor in state["extras"].items()}

    has_loss_net = config["loss"] in ("perceptual", "cosine", "ihome", "bihome")
    batch_stats = config.get("batch_stats", False)
    if has_loss_net and batch_stats == config["normalize"]:  # the script has exactly one of the two on
        state["retired"] = RETIRED.format(f"--batch_stats={batch_stats} with --normalize={batch_stats}")
    if any(key.startswith("content.mask_net.") for key in state["model"]):
        state["retired"] = RETIRED.format("--learn_mask")
        if config["model"] in ("detone", "zhang"):
            state["network"] = functools.partial(CornerRegressor, config["depth"], "", MaskedContent())
            return
        state["model"] = without_prefix(state["model"], "content.mask_net.")
    state["model"] = {key.replace("content.features.", "content."): x for key, x in state["model"].items()}
    if config["model"] in ("matcher", "deep_matcher"):
        state["retired"] = RETIRED.format(f"--model={config['model']}")
        state["network"] = functools.partial(UprightMatcher, config["width"], deep=config["model"] == "deep_matcher")
        state["model"] = without_prefix(state["model"], "content.")  # only the triplet loss read it


def without_prefix(weights: dict, prefix: str) -> dict:
    return {key: tensor for key, tensor in weights.items() if not key.startswith(prefix)}


def timm_homography_key(key: str) -> str:
    """encoder.layers.0.1.conv1.weight becomes encoder.layer1.1.conv1.weight."""
    return re.sub(r"\.layers\.(\d)", lambda stage: f".layer{int(stage[1]) + 1}", key)


class MaskedContent(nn.Module):
    """Zhang's feature image of grey [B, 1, H, W], times a learned mask of what to trust."""

    def __init__(self) -> None:
        super().__init__()
        self.features = content_net()
        self.mask_net = content_net((1, 4, 8, 16, 32, 1))[:-1]  # a sigmoid for the last ReLU

    def forward(self, grey: Tensor) -> Tensor:
        return self.features(grey) * self.mask_net(grey).sigmoid()


def upright_layer(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    kernel = 2 + stride  # 4 at stride 2, so that a cell is centred on its pixels
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=1, bias=False)
    return nn.Sequential(conv, nn.GroupNorm(outputs, outputs), nn.ReLU(inplace=True))


class UprightMatcher(Matcher):
    """`matcher` and `deep_matcher`: the same rounds, on the features of plain convolutions."""

    TURNS = False

    def __init__(self, width: int, deep: bool) -> None:
        super().__init__()
        del self.stem, self.down, self.narrow
        self.to_4 = nn.Sequential(
            upright_layer(3, width // 2, stride=2),
            upright_layer(width // 2, width, stride=2),
            upright_layer(width, width),
        )
        self.to_8 = nn.Sequential(upright_layer(width, 2 * width, stride=2), upright_layer(2 * width, 2 * width))
        self.context = nn.ModuleList(upright_layer(2 * width, 2 * width) for _ in range(2 if deep else 0))
        self.outputs["4"] = nn.Conv2d(width, width, 1)
        self.outputs["8"] = nn.Conv2d(2 * width, 2 * width, 1)
        self.heads["4"] = offset_head(self.RADII[4], width)
        self.heads["8"] = offset_head(self.RADII[8], 3 * width // 2)

    def encode(self, image: Tensor, *strides: int) -> dict[int, Tensor]:
        """Unit-length features by stride, blind to the order of the colour channels and to gain and offset."""
        high = image.amax(1)
        low = image.amin(1)
        median = image.sum(1) - high - low
        x = torch.stack([high, median, low], -1)  # [B, H, W, 3]
        x = F.layer_norm(x, x.shape[1:], eps=1e-4)
        maps = {4: self.to_4(x.permute(0, 3, 1, 2))}  # channels last
        if 8 in strides:
            maps[8] = self.to_8(maps[4])
            for layer in self.context:
                maps[8] = maps[8] + layer(maps[8])
        features = {}
        for stride in set(strides):
            raw = self.outputs[str(stride)](maps[stride])
            if self.context:
                raw = raw - raw.mean((2, 3), keepdim=True)  # what all cells share tells none apart
            features[stride] = F.normalize(raw.float(), dim=1)
        return features

    def forward(self, fixed: Tensor, moving: Tensor) -> list[Estimate]:
        return self.iterate(fixed, moving)


# ---- Interpolation


def upgrade_interp(state: dict) -> None:
    config = state["config"]
    model = config["model"]
    config["loss"] = config["loss"].lower().replace(" ", "").removeprefix("1*")
    # Settings that were accepted and not read go back to their defaults.
    if model != "splat":
        config.update(decide_pixels=320_000, find_scrolls=True, whole_frames=False)
    if not config["inner_steps"]:
        config.update(second_order=False, multi_step=0)
    if not config.get("collage_share"):
        config.update(page_share=0.0, cutouts="")
    if model in ("sepconv", "cain") and config["any_t_share"] != 0.15:
        config["any_t_share"] = 0.0
    if not re.search("vgg|superslomo", config["loss"]):
        config.pop("weights", None)
    config.setdefault("decide_pixels", 0)
    config.setdefault("find_scrolls", False)
    config["find_small"] = config["deep"] = model != "splat"  # the default, for a backbone that does not read it

    is_published = config.get("authors_cain" if model == "cain" else "published_layers")
    is_retired = model in ("motion", "dain") or (model != "splat" and not is_published)
    taps = config["taps"] // 2 * 2 + 1  # SepConv makes it odd
    if is_retired:
        what = f"this form of --model={model}"
    elif model == "sepconv" and taps != 51:
        what = f"with --taps={taps}"
    elif config["loss"] not in ("log_mse", "l1", "mse", "superslomo"):
        what = f"with --loss={config['loss']}"
    else:
        return

    def network() -> nn.Module:
        kinds: dict = RETIRED_INTERPOLATORS if is_retired else models.INTERPOLATORS | {"splat": models.SplatNet}
        options = {"sepconv": [taps], "splat": [config["find_scrolls"]]}.get(model, [])
        backbone = kinds[model](config["width"], *options)
        loss = functools.partial(summed_loss, config["loss"], config.get("weights", ""))
        steps = state["facts"]["trained_inner_steps"]
        return models.Adaptable(backbone, loss, config["rates"], steps, config["attenuate"])

    state.update(retired=RETIRED.format(what), network=network)


def summed_loss(text: str, vgg_weights: str, answer: Tensor, target: Tensor) -> Tensor:
    """A loss such as "l1+0.1*ssim". A meta-trained network adapts by it, so its predictions depend on it."""
    frame = answer[0] if isinstance(answer, tuple) else answer  # Super SloMo's answer may hold its flows too
    squares = (frame - target) ** 2
    losses = {
        "l1": lambda: F.l1_loss(frame, target),
        "mse": lambda: squares.mean(),
        "log_mse": lambda: (squares.mean((1, 2, 3)) + 1e-4).log().mean(),
        "charbonnier": lambda: (squares + 1e-6).sqrt().mean(),
        "ssim": lambda: (1 - gaussian_ssim(frame, target)) / 2,
        "vgg": lambda: models.vgg_loss(frame, target, vgg_weights),
        "superslomo": lambda: models.superslomo_loss(answer, target, vgg_weights),
    }
    total = target.new_zeros(())
    for term in text.split("+"):
        weight, _, name = term.rpartition("*")
        total = total + float(weight or 1) * losses[name]()
    return total


def gaussian_ssim(first: Tensor, second: Tensor) -> Tensor:
    """With an 11x11 Gaussian window and no padding. Unlike scikit-image's, it has a gradient."""
    taps = min(11, *first.shape[2:])
    offsets = constant(range(taps), first) - (taps - 1) / 2
    window = (-(offsets**2) / (2 * 1.5**2)).softmax(0)
    moments = torch.cat([first, second, first * first, second * second, first * second], 1)  # [B, 15, H, W]
    kernel = window.outer(window).expand(15, 1, -1, -1)
    a, b, aa, bb, ab = F.conv2d(moments, kernel, groups=15).chunk(5, 1)  # local means
    covariance = ab - a * b
    variances = aa + bb - a * a - b * b
    structure = (2 * covariance + 9e-4) / (variances + 9e-4)
    brightness = (2 * a * b + 1e-4) / (a * a + b * b + 1e-4)
    return (brightness * structure).mean()


# `motion`, the default backbone of 0.1, with its own optical flow.


def warp_to_t(a: Tensor, b: Tensor, flow: Tensor, t: Tensor | float) -> tuple[Tensor, Tensor]:
    return backwarp(a, -t * flow), backwarp(b, (1 - t) * flow)


def flow_costs(a: Tensor, b: Tensor, flows: list[Tensor], t: Tensor | float) -> Tensor:
    """[B, len(flows), H, W]: how much the two frames differ along each flow."""
    errors = [models.distance(*warp_to_t(a, b, flow, t)) for flow in flows]
    return blur(torch.cat(errors, 1), 2)


def estimate_flow(a: Tensor, b: Tensor, t: Tensor | float) -> Tensor:
    """The motion from a to b through each pixel at time t, coarse to fine."""
    flow = torch.zeros_like(a[:, :2])
    if min(a.shape[2:]) > 10:
        coarse = estimate_flow(halve(blur(a)), halve(blur(b)), t)
        flow = 2 * double(coarse, a)
    for hop in (6, 2):  # let good flows spread across the edges that the coarser level blurred
        options = neighbours(flow, hop)
        weights = (-300 * flow_costs(a, b, options, t)).softmax(1)  # [B, 5, H, W]
        flow = (torch.stack(options, 1) * weights[:, :, None]).sum(1)
        from_a, from_b = warp_to_t(a, b, flow, t)
        flow = models.refit_flow(from_a, from_b, flow, window=5, prior=2e-5)
    return flow


@torch.no_grad()
def estimate_motion(frames: Tensor, t: Tensor) -> list[Tensor]:
    """The flows [B, 2, H / 2, W / 2] of the three gaps between four frames, along each pixel's path."""
    small = [halve(frame) for frame in frames.unbind(1)]
    if len(small) == 2:
        return [estimate_flow(small[0], small[1], t)] * 3
    if torch.equal(frames[:, ::3], frames[:, 1:3]):  # the time saved on outer frames buys a finer level of flow
        return [halve(estimate_flow(frames[:, 1], frames[:, 2], t)) / 2] * 3
    flow = estimate_flow(small[1], small[2], t)
    starts = halve(torch.cat([small[0], small[2]]))  # the two outer gaps as one batch, at a quarter of the size
    ends = halve(torch.cat([small[1], small[3]]))
    before, after = (2 * double(estimate_flow(starts, ends, 0.5), flow)).chunk(2)
    before = backwarp(before, -(t + 0.5) * flow)  # read where the pixel is in the middle of that gap
    after = backwarp(after, (1.5 - t) * flow)
    return [before, flow, after]


def log_size(x: Tensor, floor: float) -> Tensor:
    """[B, 1, H, W]: the size of a difference, on a log scale that suits a network's input."""
    return (x.abs().mean(1, keepdim=True) / floor).log1p() / 2


class MotionNet(nn.Module):
    """Four frames, or two, and t to the frame at t. Takes computed motion, and learns how far to trust it.

    Each pixel blends the warps along nine candidate flows: its own, and eight neighbours'. A U-Net at quarter size,
    the planner, weighs these and bends their paths by the acceleration. A small net at half size, the finisher, then
    sharpens, blurs, or borrows from the outer frames. What is detached decides how it adapts to a scene.
    """

    # The planner's outputs: a logit for each frame and candidate, a shift in each frame, a gain for each estimate of
    # acceleration, how much the candidates' costs count, and notes to the finisher.
    PLAN = [2 * 9, 2 * 2, 3, 1, 8]

    def __init__(self, width: int) -> None:
        super().__init__()
        self.planner = UNet(48, sum(self.PLAN), 3, width)
        self.finisher = UNet(16, 6, 1, 16)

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
        near_early, near_late = near.chunk(2, 1)
        wide_early, wide_late = wide.chunk(2, 1)
        agreement = 2 * (wide_early * wide_late).sum(1, keepdim=True)
        steady = agreement / (wide.square().sum(1, keepdim=True) + 0.01)  # 1 if early equals late; -1 in a shake
        count = (real[0] + real[1]).clamp(min=1)
        near_mean = (near_early + near_late) / count
        wide_mean = (wide_early + wide_late) / count
        cues = [
            steady,
            log_size(near_mean, 0.1),
            log_size(wide_mean, 0.1),
            log_size(near - wide, 0.1),
            log_size(wide_early - wide_late, 0.1),
            wide_mean.asinh(),
            (near_mean - wide_mean).asinh(),
            log_size(near_early - near_late, 0.1),
        ]
        return torch.stack([wide_mean, near_mean - wide_mean, steady * wide_mean], 1), cues

    @staticmethod
    @torch.no_grad()
    def inspect(frames: Tensor, t: Tensor, motion: list[Tensor]) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
        """The planner's input, each candidate's cost, the accelerations, and each pixel's path to the four frames."""
        small = [halve(frame) for frame in frames.unbind(1)]
        before, flow, after = motion
        real = []  # 1 if that outer frame exists, 0 if it repeats its neighbour, as at the ends of a clip
        for first, second in (small[:2], small[2:]):
            differs = (first != second).flatten(1).any(1)
            real.append(differs.view(-1, 1, 1, 1).to(flow.dtype))
        into_a = -t * flow
        into_b = (1 - t) * flow
        paths = [into_a - before * real[0], into_a, into_b, into_b + after * real[1]]
        seen = backwarp(torch.cat(small), torch.cat(paths)).chunk(4)
        misses = [log_size(first - second, 0.01) for first, second in itertools.pairwise(seen)]
        errors = torch.cat(misses, 1)
        options = neighbours(flow, 2, 6)
        costs = flow_costs(small[1], small[2], options, t)  # [B, 9, H / 2, W / 2]
        early = (flow - before) * real[0]
        late = (after - flow) * real[1]
        accelerations, acceleration_cues = MotionNet.accelerations(early, late, errors, real)

        differences = [option - flow for option in options[1:]]
        fine_cues = [
            (costs / 0.01).log1p() - 1,
            errors - 0.5,
            torch.cat([flow / 4, *differences], 1).asinh(),
            seen[1] + seen[2] - 1,  # colour
            log_size(seen[1] - blur(seen[1]), 0.01),  # texture
            log_size(flow, 0.5),  # speed
        ]
        constants = torch.cat([*real, t], 1) - 0.5
        constants = constants.expand(-1, -1, *accelerations.shape[3:])
        cues = torch.cat([halve(torch.cat(fine_cues, 1)), *acceleration_cues, constants], 1)  # [B, 48, H / 4, W / 4]
        return cues, costs, accelerations, paths

    def forward(self, frames: Tensor, t: Tensor) -> Tensor:
        motion = estimate_motion(frames, t)
        if frames.shape[1] == 2:
            frames = frames.repeat_interleave(2, 1)
        a = frames[:, 1]
        b = frames[:, 2]

        # Plan, at quarter size.
        cues, costs, accelerations, paths = self.inspect(frames, t, motion)
        plan = self.planner(cues)
        logits, nudges, gains, sharpness, notes = plan.split(self.PLAN, 1)
        acceleration = accelerations[:, 0] + (gains[:, :, None] * accelerations).sum(1) / 4
        bend = t * (1 - t) * acceleration  # in pixels of the whole frame
        moves = torch.cat([bend + nudge / 4 for nudge in nudges.chunk(2, 1)])  # in a, then in b
        moves = double(double(moves, costs), a)  # [2B, 2, H, W]
        penalties = 100 * double(sharpness / 4, costs).exp() * costs
        weights = (double(logits, costs) - penalties.repeat(1, 2, 1, 1)).softmax(1)  # [B, 18, H / 2, W / 2]

        # Blend, at full size: a and b as one batch of 2B, enlarged because a bilinear warp blurs.
        both = F.interpolate(torch.cat([a, b]), scale_factor=2, mode="bicubic")
        flow = 2 * double(motion[1], a)
        candidates = neighbours(torch.cat([flow, flow]), 4, 12)
        shares = double(torch.cat(weights.chunk(2, 1)), a).split(1, 1)  # nine of [2B, 1, H, W]
        sums = torch.zeros_like(a).repeat(2, 1, 1, 1)
        for candidate, share in zip(candidates, shares):
            path = moves + candidate * torch.cat([-t, 1 - t])
            sums = sums + backwarp(both, path) * share
            moves = moves.detach()  # the first candidate's gradient will do
        from_a, from_b = sums.chunk(2)
        blend = from_a + from_b
        share_of_a = weights[:, :9].sum(1, keepdim=True)

        # Finish: add as much of each change as the finisher asks for.
        outer_frames = torch.cat([frames[:, 0], frames[:, 3]])
        outer_paths = 2 * double(torch.cat([paths[0], paths[3]]), a) + moves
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
        own_cost = (costs[:, :1] / 0.01).log1p() - 1
        hints = [own_cost, 4 * share_of_a - 2, double(notes, costs)]
        sizes = [halve(log_size(change.detach(), 0.005)) for change in changes]
        amounts = self.finisher(torch.cat([*sizes, *hints], 1)) / 4
        for change, amount in zip(changes, double(amounts, blend).split(1, 1)):
            blend = blend + change.detach() * amount
        return blend


# The published backbones' rules of synthesis, as heads on RRIN's U-Net.


class LookAlike(nn.Module):
    UNETS: dict[str, tuple[int, int, int]] = {}  # inputs, outputs and depth

    def __init__(self, width: int) -> None:
        super().__init__()
        for name, (inputs, outputs, depth) in self.UNETS.items():
            self.add_module(name, UNet(inputs, outputs, depth, width))

    def run(self, name: str, *inputs: Tensor) -> Tensor:
        return read_with(self.get_submodule(name), *inputs)

    @staticmethod
    def warp(pair: Tensor, flows: Tensor) -> list[Tensor]:
        return interpolators.warp_pair(pair, flows, offset=0, padding="border")


class VoxelFlow(LookAlike):
    UNETS = {"net": (6, 3, 4)}

    def forward(self, frames: Tensor, t: Tensor) -> Tensor:
        pair = middle_pair(frames)
        flow, mask = self.run("net", pair - 0.5).split(2, 1)
        flows = torch.cat([-t * flow, (1 - t) * flow], 1)
        warped = self.warp(pair, flows)
        return blend_visible(warped, mask.sigmoid(), (-mask).sigmoid(), t)


class SuperSloMo(LookAlike):
    UNETS = {"flow": (6, 4, 6), "refine": (20, 5, 6)}

    def forward(self, frames: Tensor, t: Tensor) -> Tensor:
        pair = middle_pair(frames)
        both = self.run("flow", pair - 0.5)
        flows = flows_to_t(both, t)
        rough = self.warp(pair, flows)
        change, mask = self.run("refine", pair, both, flows, *rough).split(4, 1)
        warped = self.warp(pair, flows + change)
        return blend_visible(warped, mask.sigmoid(), (-mask).sigmoid(), t)


class RRIN(LookAlike):
    UNETS = {"flow": (6, 4, 5), "refine": (10, 4, 4), "mask": (16, 2, 4), "residual": (9, 3, 4)}

    def forward(self, frames: Tensor, t: Tensor) -> Tensor:
        pair = middle_pair(frames)
        flows = flows_to_t(self.run("flow", pair - 0.5), t)
        flows = flows + self.run("refine", flows, pair)
        warped = self.warp(pair, flows)
        first, second = self.run("mask", flows, pair, *warped).sigmoid().chunk(2, 1)
        blend = blend_visible(warped, first, second, t)
        return blend + self.run("residual", pair, blend) / 10


class SepConv(nn.Module):
    def __init__(self, width: int, taps: int) -> None:
        super().__init__()
        self.net = UNet(6, 4 * taps, 6, width)

    def forward(self, frames: Tensor, t: Tensor) -> Tensor:
        pair = middle_pair(frames)
        logits = self.net(pair - 0.5).unflatten(1, (4, -1))  # [B, 4, taps, H, W]
        taps = logits.shape[2]
        offsets = constant(range(taps), pair) - taps // 2
        prior = 3 * offsets.abs().log1p()[:, None, None]  # the kernels start narrow
        kernels = (logits - prior).softmax(2).unbind(1)
        from_a = interpolators.filter_separably(pair[:, :3], *kernels[:2])
        from_b = interpolators.filter_separably(pair[:, 3:], *kernels[2:])
        return (from_a + from_b) / 2


class DAIN(LookAlike):
    """One U-Net gives each frame's flow, depth and filters, in place of PWC-Net and MegaDepth."""

    UNETS = {"net": (6, 2 * (2 + 1 + 16), 6), "rectify": (3 + 6 + 4, 3, 2)}

    @staticmethod
    def project(flow: Tensor, log_depth: Tensor) -> Tensor:
        """Carry each pixel's flow to where it lands, and turn it round. Near things win; holes keep their own."""
        height, width = flow.shape[2:]
        landing = pixel_grid(height, width, flow).permute(2, 0, 1) + flow
        x, y = landing.nan_to_num().floor().long().flatten(2).chunk(2, 1)  # [B, 1, HW] each
        votes = torch.cat([-flow, torch.ones_like(log_depth)], 1)  # the ones sum the weights
        nearness = (-log_depth.clamp(-8, 8)).exp()
        votes = (votes * nearness).flatten(2)  # [B, 3, HW]
        sums = 1e-6 * votes
        for v, u in itertools.product((y, y + 1), (x, x + 1)):
            inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
            places = torch.where(inside, v * width + u, 0)
            sums = sums.scatter_add(2, places.expand_as(votes), votes * inside)
        return (sums[:, :2] / sums[:, 2:]).view_as(flow)

    @staticmethod
    def adaptive_warp(image: Tensor, flow: Tensor, filters: Tensor) -> Tensor:
        """4x4 taps, each weighted by its filter value and by the bilinear weight of its quadrant."""
        base = flow.floor()
        part_x, part_y = (flow - base).chunk(2, 1)
        out = torch.zeros_like(image)
        for k, (dy, dx) in enumerate(itertools.product(range(-1, 3), repeat=2)):
            along_x = part_x if dx > 0 else 1 - part_x
            along_y = part_y if dy > 0 else 1 - part_y
            start = 1 if dx in (0, 1) and dy in (0, 1) else 0  # untrained, this is a bilinear warp
            offset = constant([dx, dy], flow)[:, None, None]
            tap = backwarp(image, base.detach() + offset)
            out = out + tap * (along_x * along_y * (filters[:, k, None] / 20 + start))
        return out

    def forward(self, frames: Tensor, t: Tensor) -> Tensor:
        pair = middle_pair(frames)
        outputs = self.run("net", pair - 0.5).chunk(2, 1)  # for each frame: flow, log depth, filters
        flows = []
        warped = []
        for frame, out, reach in zip(pair.chunk(2, 1), outputs, (t, 1 - t)):
            flow = self.project(reach * out[:, :2], out[:, 2:3])
            flows.append(flow)
            warped.append(self.adaptive_warp(frame, flow, out[:, 3:]))
        blend = (warped[0] + warped[1]) / 2
        return blend + self.run("rectify", blend, *warped, *flows) / 10


class CAIN(interpolators.PublishedCAIN):
    """It pads with zeros, and its output is added to the average frame."""

    def __init__(self, width: int) -> None:
        super().__init__(width, padding="zeros")

    def forward(self, frames: Tensor, t: Tensor) -> Tensor:
        pair = middle_pair(frames)
        height, width = pair.shape[2:]
        average = (pair[:, :3] + pair[:, 3:]) / 2
        pair = pair - pair.mean((2, 3), keepdim=True)
        pair = F.pad(pair, (0, -width % 8, 0, -height % 8), mode="replicate")
        blocks = self.net(F.pixel_unshuffle(pair, 8))  # [B, 192, H / 8, W / 8]
        return average + F.pixel_shuffle(blocks, 8)[..., :height, :width] / 10


LOOK_ALIKES = (VoxelFlow, SuperSloMo, RRIN, SepConv, DAIN, CAIN)
RETIRED_INTERPOLATORS: dict = {"motion": MotionNet, **{kind.__name__.lower(): kind for kind in LOOK_ALIKES}}


# The authors' files.

BACKBONE_MARKS = {  # a tensor that only this backbone has
    "bottleneck_bn.weight": "voxelflow",
    "Flow_L.last.weight": "rrin",
    "flowComp.conv1.weight": "superslomo",
    "moduleVertical1.0.weight": "sepconv",
    "encoder.interpolate.headConv.weight": "cain",
}


def rename_rrin(key: str) -> str:
    """Inside a U-Net, our names are UNet's. It counts the levels on the way up from the finest; they do not."""
    coarsest = 3 if key.startswith("Flow_L") else 2
    key = re.sub(r"down_path\.(\d)\.block", r"down.\1", key).replace("midconv", "bottom.0")
    key = re.sub(r"up_path\.(\d)\.up\.1", lambda match: f"narrow.{coarsest - int(match[1])}", key)
    return re.sub(r"up_path\.(\d)\.conv_block\.block", lambda match: f"up.{coarsest - int(match[1])}", key)


def interp_from_authors(loaded: dict) -> dict | None:
    """A published backbone's file, plain or meta-trained, as a checkpoint of ours. None for any other file."""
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
            name = key.removeprefix("net.").removeprefix("module.")
            weights[rename_rrin(name)] = tensor
    model = next((model for mark, model in BACKBONE_MARKS.items() if mark in weights), None)
    if model is None:
        return None

    if model == "cain":  # the layers come in the same order, and their gates are 1x1 convolutions
        with torch.device("meta"):  # only the names and shapes are wanted
            ours = interpolators.PublishedCAIN(32).state_dict()
        sizes = [tensor.numel() for tensor in weights.values()]
        if sizes != [tensor.numel() for tensor in ours.values()]:
            return None
        weights = {name: tensor.reshape_as(ours[name]) for name, tensor in zip(ours, weights.values())}
    weights = {f"backbone.{name}": tensor for name, tensor in weights.items()}
    config = {"model": model, "width": 32}
    return {"task": "interp", "config": config, "facts": {"trained_inner_steps": 0}, "model": weights}


# ---- Panoptic segmentation

# What a release did before it had these settings.
PANOPTIC_BEFORE: dict = {"object_size": 0, "pixel_scale": 0.0, "exposure": 0.0, "contrast_window": 0, "balance": 0.0}
PANOPTIC_BEFORE |= {"snap": 0, "muon": 0.0, "view_jitter": 0.0, "normed": True, "boundary_loss": "touching"}
PANOPTIC_BEFORE |= {"semantic_widths": (), "boundary_widths": (), "boundary_scales": (), "pasting": 0.0}
PANOPTIC_BEFORE |= {"student": "unet", "small_area": 0.0, "defect_share": 0.0}
PANOPTIC_FACTS: dict = {"pixel_scale": 1.0, "tiled": False, "diameter": 0.0, "grey": False, "thresholds": {}}


class StudentWithBackbone(models.UNetStudent):
    """A backbone's features join the U-Net at its bottom."""

    def __init__(self, backbone: Any, facts: dict, width: int, contrast_window: int, depth: int) -> None:
        super().__init__(facts, width, contrast_window, depth)
        self.backbone = backbone
        channels = min(width * 2 ** (depth - 1), 512)
        self.unet.bottom[0] = nn.Conv2d(channels + backbone.width, channels, 3, padding=1)
        if isinstance(backbone, Dino):
            self.tile_side = 0

    def forward(self, image: Tensor) -> list[Tensor]:
        features = self.backbone(image if isinstance(self.backbone, Dino) else imagenet_normalize(image))

        def join(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            (own,) = inputs
            return torch.cat([own, resize_maps(features, own.shape[2:])], 1)

        with self.unet.bottom.register_forward_pre_hook(join):
            return super().forward(image)


def retired_student(config: dict, facts: dict) -> nn.Module:
    """One that today's settings cannot give."""
    name = config["backbone"]
    unet = (facts, config["width"], config["contrast_window"], config["depth"])
    model: models.Student
    if config["student"] != "unet":
        adapter = config["student"] == "adapter"
        model = models.PublishedStudent(facts, Dino(name), adapter, config["width"], config["sigma"])
    elif name == "none":
        model = models.UNetStudent(*unet)
    else:
        model = StudentWithBackbone(Dino(name) if name in Dino.SIZES else models.TimmBackbone(name, "", False), *unet)
    model.max_instances = config["max_instances"]
    return model


def looks_blank(image: np.ndarray) -> bool:
    """Whether its levels spread as noise does, in one bell, as an empty well's do once they have been stretched."""
    if min(image.shape[:2]) < 32:  # too few pixels to tell
        return False
    brightest = torch.tensor(image.max(2)).float()
    levels = F.avg_pool2d(brightest[None], 4).numpy()
    quantiles = np.quantile(levels, [0.0062, 0.1587, 0.5, 0.8413, 0.9938])
    median = quantiles[2]
    deviation = (quantiles[3] - quantiles[1]) / 2
    expected = median + deviation * np.array([-2.5, -1, 0, 1, 2.5])  # of a normal distribution
    is_bell = np.abs(quantiles - expected).max() < 0.5 * deviation
    has_outlier = np.abs(levels - median).max() >= 6 * deviation
    return bool(is_bell and not has_outlier)


def without_blank_fields(model: models.Segmenter, image: np.ndarray, cfg: Any) -> tuple[np.ndarray, float]:
    """The `prepare` of a model that never saw an empty field, and would find objects in its noise."""
    image, scale = models.Segmenter.prepare(model, image, cfg)
    return np.zeros_like(image) if looks_blank(image) else image, scale


def upgrade_panoptic(state: dict) -> None:
    config = state["config"] = PANOPTIC_BEFORE | state["config"] | {"channel": 0}  # training read every channel
    facts = state["facts"] = PANOPTIC_FACTS | state["facts"]
    if facts.get("skips_blank"):
        state["methods"] = {"prepare": without_blank_fields}
    if config["stage"] == 2 and not facts["tiled"]:
        config["mirror"] = False  # a student mirrored only its tiles
    if config["backbone"] == "resnet18":  # to timm's names
        renamed = {}
        for key, tensor in state["model"].items():
            key = re.sub(r"^backbone\.layers\.(\d)", lambda stage: f"backbone.layer{int(stage[1]) + 1}", key)
            renamed[re.sub(r"^backbone\.", "backbone.net.", key)] = tensor
        state["model"] = renamed

    # The values that removed settings must have had for the script to build this network, and to train it.
    network: dict = {}
    training: dict = {"freeze": (), "min_zoom": max(config["min_zoom"], 0.1)}
    if config["pseudo_labels"]:
        training["labelled_share"] = 1 / 4
    if config["stage"] == 1:
        training["boundary_loss"] = config["boundary_loss"].replace("touching", "plain")  # both were grouped alike
    elif config["student"] == "unet":
        network = {"backbone": "none", "depth": 4, "max_instances": 2000}
        training["small_area"] = 0
    else:
        network = {"max_instances": 200}
        training["small_area"] = 1 / 512
    if others := [f"{key}={config[key]}" for key, value in (training | network).items() if config[key] != value]:
        state["retired"] = RETIRED.format(f"a stage {config['stage']} with {', '.join(others)}")
    if any(config[key] != value for key, value in network.items()):
        state["network"] = functools.partial(retired_student, config, facts)
    config["boundary_loss"] = training.get("boundary_loss", "depth")


def spino_from_authors(loaded: dict) -> dict[str, Tensor] | None:
    """An authors' file as our tensors: a student's, or those of one head of stage 1. None for any other file.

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
    return weights if "semantic_head.semconv_guda.weight" in weights else None


def spino_checkpoint(loaded: dict) -> dict | None:
    """An authors' student, or {"heads": [the contents of their two files of stage 1]}, as a checkpoint of ours."""
    weights: dict[str, Tensor] = {}
    for content in loaded.get("heads", [loaded]):
        weights |= spino_from_authors(content) or {}
    if not weights:
        return None
    config: dict = {"object_size": 0, "crop": 0, "mirror": False, "min_confidence": 0.0, "hardest": 0.2}
    if "semantic_head.semconv_guda.bias" in weights:
        features = weights["semantic_head.upconvs_0.4.0.weight"].shape[1]
        classes = len(weights["semantic_head.semconv_guda.bias"])
        config |= {"stage": 2, "width": 16, "sigma": 8, "min_area": 0.0}
        config |= {"student": "decoders", "view": (504, 1008) if classes == 19 else (378, 1400)}
        if "adapter.level_embed" in weights:
            config |= {"student": "adapter", "view": (448, 896) if classes == 19 else (448, 1344)}
    elif "semantic.first.weight" in weights and "boundary.first.weight" in weights:
        features = weights["semantic.first.weight"].shape[1]
        classes = len(weights["semantic.rest.4.bias"])
        config |= {"boundary_loss": "plain", "normed": False, "detail": 0}
        config |= {"semantic_widths": (300, 300, 200), "boundary_widths": (600, 600, 400)}
        config |= {"scales": (1, 2, 3), "boundary_scales": (3, 4, 5), "interior": 0.93, "min_area": 0.00024}
        config["view"] = (1008, 2016) if classes == 19 else (378, 1400)
    else:
        raise UserError("this is one of SPINO's two heads; docs/panoptic.md shows how to join them in one file")
    sizes = {width: size for size, (width, _) in Dino.SIZES.items()}
    if classes not in (19, 14) or features not in sizes:
        raise UserError("of SPINO's files, only those for Cityscapes' 19 classes or KITTI-360's 14 can be read")
    config["backbone"] = size = sizes[features]
    backbone = models.dinov2(size, "", pretrained=True)
    weights |= backbone.state_dict(prefix="backbone.")
    categories = data.street_categories(data.CITYSCAPES if classes == 19 else data.KITTI_360)
    facts = PANOPTIC_FACTS | {"categories": [list(category) for category in categories]}
    return {"task": "panoptic", "config": config, "facts": facts, "model": weights}


# ---- Shape


class CurveVoter(models.MoSSNet):
    """Its first layer reads patches, and one decoder may give all five outputs. --model=voting votes for offsets."""

    def __init__(self, config: dict) -> None:
        super().__init__(config["width"], config["degree"], config["size"], config["vote_stride"])
        self.in_metres = config["model"] == "mossnet"
        patch = config["patch"]
        self.entry[0] = nn.Conv2d(5, config["width"], patch, stride=patch)
        if config["decoders"] == 1:
            self.decoders = nn.ModuleList([models.VoteDecoder(self.widths, config["vote_stride"], 5)])

    def forward(self, image: Tensor) -> tuple[Tensor, models.Votes]:
        if self.in_metres:
            return super().forward(image)
        u = torch.linspace(-1, 1, image.shape[3], device=image.device)
        points, s, weight = self.vote(models.with_coordinates(image, u, -u))
        s = (4 * s).sigmoid()
        return models.fit_curve(points / 8, s, weight.sigmoid(), self.degree, ridge=1e-6)


def upgrade_shape(state: dict) -> None:
    config = {"simulator": "plain", "passes": 3, "zoom": 2} | state["config"]
    facts = state["facts"]
    state["config"] = config
    state["model"] = {key.replace("net.voter.", "net."): tensor for key, tensor in state["model"].items()}
    length = models.curve_length(facts["mean_curve"])
    facts.setdefault("lengths", [length, 1.3 * length])  # the mean of bent curves is shorter than they are

    if config["simulator"] == "plain":
        config["simulator"] = "varied" if config["data"] else "grey"  # with labelled frames it rendered nothing
        if not config["data"]:
            state["retired"] = RETIRED.format("on --simulator=plain")
    if facts.get("rig") and config["passes"] and (config["teach"] != 1 or not config["muon"]):
        state["retired"] = RETIRED.format("strip readers with --teach or --muon changed")
    if config["schedule"] == "one_cycle" and config["warmup_steps"]:
        config["warmup_steps"] = 100  # it was ignored
    if config["model"] == "direct":
        config |= {"vote_stride": 2, "vote_weight": 0.0}  # it ignored them
    elif config["model"] == "voting" or config["patch"] != 1 or config["decoders"] != 3:
        state["retired"] = RETIRED.format("--model=voting, or votes from patches or from one decoder")
        sizes = [config[key] for key in ("passes", "zoom", "width", "degree")]
        state["network"] = lambda: models.ShapeModel(CurveVoter(config), facts, *sizes)


MOSSNET_NAMES = (
    ("inc.conv1", "entry.0"),
    ("inc.conv2", "stem.0"),
    ("inc.bn1", "stem.2"),
    ("inc.conv3", "stem.3"),
    ("inc.bn2", "stem.5"),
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
        for theirs, ours in MOSSNET_NAMES:
            name = name.replace(theirs, ours)
        weights[name] = value
    net = models.MoSSNet(width=64, degree=4, size=128, stride=1).eval()
    models.load_weights(net, {"model": weights})

    # The file does not say which set it learnt from, but MoSS-Real's robot lies along +x, and MoSS-Sim's along +z.
    rendering, _ = data.render_robot_frame(data.SimulatedFrame("grey", 0, None), None, 128)
    _, votes = net(models.to_tensor(rendering, torch.device("cpu")))
    x, _, z = votes.weight.flatten() @ votes.points[0]
    warn_on_rank_0(f"the authors' MoSSNet, whose answers lie along the axes of MoSS-{'Real' if x > z else 'Sim'}")
    if x > z:
        for parameter in net.get_submodule("decoders.0.last").parameters():
            parameter.copy_(parameter[[1, 2, 0]])  # as the labels are turned
    config = {"model": "mossnet", "width": 64, "degree": 4, "size": 128, "vote_stride": 1, "passes": 0, "loss": "mse"}
    straight = data.MOSS_RIG.straight_curve().tolist()
    facts = {"mean_curve": straight, "lengths": [0.25, 0.25], "is_moss": True}
    return {"task": "shape", "config": config, "facts": facts, "model": net.state_dict(prefix="net.")}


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
    settings = {key: value for key, value in state["config"].items() if key in known}
    print(data.as_preset(settings), end="")


if __name__ == "__main__":
    with data.plain_errors():
        if len(sys.argv) != 2:
            raise UserError("usage: python migrate.py CHECKPOINT > preset.py")
        print_preset(Path(sys.argv[1]))
