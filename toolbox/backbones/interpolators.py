"""Other people's frame interpolators, as SAVFI uses them: VoxelFlow, Super SloMo, SepConv and CAIN.

Each maps frames [B, 2 or 4, 3, H, W] and a time t [B, 1, 1, 1] to the frame [B, 3, H, W] between the middle two, a
and b. Each has its published size at a width of 32. Layers have the names that the authors' weight files give them,
but for CAIN's. UNADAPTED marks the names of what SAVFI's inner loop leaves alone.
"""

import functools
import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SLOMO_MEAN = (0.429, 0.431, 0.397)  # the colour that Super SloMo subtracts from its frames


def middle_pair(frames: Tensor) -> Tensor:
    """a and b, as [B, 6, H, W]."""
    middle = frames.shape[1] // 2
    return frames[:, middle - 1 : middle + 1].flatten(1, 2)


def read_with(net: nn.Module, *inputs: Tensor) -> Tensor:
    """A network's output for the stacked inputs, in their precision: half precision is too coarse for a flow."""
    return net(torch.cat(inputs, 1)).to(inputs[0].dtype)


def flows_to_t(both: Tensor, t: Tensor) -> Tensor:
    """From the flows (a to b, b to a) to the flows (t to a, t to b), as Super SloMo approximates them."""
    forward, backward = both.chunk(2, 1)
    to_a = t * t * backward - t * (1 - t) * forward
    to_b = (1 - t) ** 2 * forward - t * (1 - t) * backward
    return torch.cat([to_a, to_b], 1)


def blend_visible(warped: list[Tensor], first: Tensor, second: Tensor, t: Tensor) -> Tensor:
    """The two warped frames, weighted by nearness in time and by how visible a pixel is in the first and second."""
    total = (1 - t) * first * warped[0] + t * second * warped[1]
    weight = (1 - t) * first + t * second
    return total / (weight + 1e-8)


def _conv(inputs: int, outputs: int, kernel: int = 3, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=bias)


def start_xavier(net: nn.Module) -> None:
    for tensor in net.parameters():
        if tensor.ndim > 1:
            nn.init.xavier_uniform_(tensor)
        else:
            nn.init.zeros_(tensor)


def pad_centred(x: Tensor, multiple: int, reflect: bool = True) -> tuple[Tensor, tuple]:
    """x reflected outwards to a multiple, and the index that crops it back. F.pad would refuse a small frame."""
    crop = []
    for axis in (2, 3):
        side = x.shape[axis]
        extra = -side % multiple
        before = extra // 2
        places = torch.arange(side + extra, device=x.device) - before
        if reflect:
            period = max(2 * (side - 1), 1)  # there and back again
            places = torch.minimum(places % period, -places % period)
        x = x.index_select(axis, places.clamp(0, side - 1))
        crop.append(slice(before, before + side))
    return x, (..., *crop)


def warp_pair(pair: Tensor, flows: Tensor, offset: float = -0.5, padding: str = "zeros") -> list[Tensor]:
    """a and b along their flows. RRIN and Super SloMo were trained half a pixel off, and with zeros outside."""
    height, width = pair.shape[2:]
    columns = torch.arange(width, device=pair.device) + offset
    rows = torch.arange(height, device=pair.device)[:, None] + offset
    warped = []
    for frame, flow in zip(pair.chunk(2, 1), flows.chunk(2, 1)):
        xs = (2 * (columns + flow[:, 0]) + 1) / width - 1  # -1..1 from edge to edge
        ys = (2 * (rows + flow[:, 1]) + 1) / height - 1
        grid = torch.stack([xs, ys], 3).nan_to_num()
        warped.append(F.grid_sample(frame, grid, padding_mode=padding, align_corners=False))
    return warped


class _FrozenNorm(nn.Module):
    """BatchNorm whose statistics never change. It is no BatchNorm2d, which SyncBatchNorm would replace."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.running_mean = nn.Buffer(torch.zeros(width))
        self.running_var = nn.Buffer(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


class PublishedVoxelFlow(nn.Module):
    """Liu et al., 2017. One U-Net gives a straight path through each pixel, and a mask."""

    UNADAPTED = ("_bn.",)
    LAYERS = {  # inputs and outputs in widths, and the kernel
        "conv1": (0, 2, 5),  # it reads the two frames
        "conv2": (2, 4, 5),
        "conv3": (4, 8, 3),
        "bottleneck": (8, 8, 3),
        "deconv1": (8 + 8, 8, 3),
        "deconv2": (8 + 4, 4, 5),
        "deconv3": (4 + 2, 2, 5),
    }

    def __init__(self, width: int) -> None:
        super().__init__()
        for name, (inputs, outputs, kernel) in self.LAYERS.items():
            self.add_module(name, _conv(inputs * width or 6, outputs * width, kernel, bias=False))
            self.add_module(f"{name}_bn", _FrozenNorm(outputs * width))
        self.conv4 = _conv(2 * width, 3, 5)
        for name, tensor in self.named_parameters():
            if "_bn." not in name:
                nn.init.normal_(tensor, std=0.01 if name.endswith("weight") else 0)

    def layer(self, name: str, x: Tensor) -> Tensor:
        return F.relu(getattr(self, f"{name}_bn")(getattr(self, name)(x)))

    def forward(self, frames: Tensor, t: Tensor) -> Tensor:
        pair, crop = pad_centred(middle_pair(frames), 64)
        x = (2 * pair - 1).contiguous(memory_format=torch.channels_last)
        skips = []
        for name in ("conv1", "conv2", "conv3"):
            skips.append(self.layer(name, x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.layer("bottleneck", x)
        for name in ("deconv1", "deconv2", "deconv3"):
            x = F.interpolate(x, scale_factor=2, mode="bilinear")
            x = self.layer(name, torch.cat([x, skips.pop()], 1))
        outputs = self.conv4(x).to(pair.dtype).tanh()
        across, down, mask = outputs.split(1, 1)

        height, width = pair.shape[2:]
        path = torch.cat([across * (width - 1), down * (height - 1)], 1) / 2  # from a grid of -1..1 to pixels
        flows = torch.cat([-t * path, (1 - t) * path], 1)
        warped = warp_pair(pair, flows, offset=0, padding="border")
        return blend_visible(warped, 1 + mask, 1 - mask, t)[crop]


class _SloMoLevel(nn.Module):
    """Two convolutions. On the way down they follow a pooling; on the way up, a skip joins between them."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 3, skip: int = 0) -> None:
        super().__init__()
        self.conv1 = _conv(inputs, outputs, kernel)
        self.conv2 = _conv(outputs + skip, outputs, kernel)

    def forward(self, x: Tensor, *skip: Tensor) -> Tensor:
        x = F.interpolate(x, scale_factor=2, mode="bilinear") if skip else F.avg_pool2d(x, 2)
        x = F.leaky_relu(self.conv1(x), 0.1)
        return F.leaky_relu(self.conv2(torch.cat([x, *skip], 1)), 0.1)


class _SloMoUNet(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int) -> None:
        super().__init__()
        self.conv1 = _conv(inputs, width, 7)
        self.conv2 = _conv(width, width, 7)
        widths = [width * factor for factor in (1, 2, 4, 8, 16, 16)]
        for n, (above, below) in enumerate(itertools.pairwise(widths), 1):
            self.add_module(f"down{n}", _SloMoLevel(above, below, kernel=5 if n == 1 else 3))
            self.add_module(f"up{6 - n}", _SloMoLevel(below, above, skip=above))
        self.conv3 = _conv(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = F.leaky_relu(self.conv1(x.contiguous(memory_format=torch.channels_last)), 0.1)
        x = F.leaky_relu(self.conv2(x), 0.1)
        skips = []
        for n in range(1, 6):
            skips.append(x)
            x = getattr(self, f"down{n}")(x)
        for n in range(1, 6):
            x = getattr(self, f"up{n}")(x, skips.pop())
        return F.leaky_relu(self.conv3(x), 0.1)


class PublishedSuperSloMo(nn.Module):
    """Jiang et al., 2018. One U-Net gives both flows; a second fits them to t and gives a mask."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.flowComp = _SloMoUNet(6, 4, width)
        self.arbTimeFlowIntrp = _SloMoUNet(20, 5, width)
        start_xavier(self)

    def forward(self, frames: Tensor, t: Tensor, parts: bool = False) -> Any:
        """With `parts`, a tuple for its loss: the frame, both flows, a and b taken to t, and the flows' misses."""
        mean = torch.tensor(SLOMO_MEAN, dtype=frames.dtype).view(3, 1, 1)
        mean = mean.to(frames.device, non_blocking=True)
        pair, crop = pad_centred(middle_pair(frames - mean), 64)
        both = read_with(self.flowComp, pair)  # a to b, and b to a
        flows = flows_to_t(both, t)
        rough = warp_pair(pair, flows)
        inputs = [pair, both, flows.roll(2, 1), rough[1], rough[0]]  # in the last three, b comes before a
        change, mask = read_with(self.arbTimeFlowIntrp, *inputs).split(4, 1)
        warped = warp_pair(pair, flows + change)
        frame = blend_visible(warped, mask.sigmoid(), (-mask).sigmoid(), t)[crop] + mean
        if not parts:
            return frame
        crossed = warp_pair(pair.roll(3, 1), both)  # b taken to a, and a to b
        misses = torch.cat(crossed, 1) - pair
        at_t = [picture[crop] + mean for picture in rough]
        return frame, both[crop], at_t, misses[crop].chunk(2, 1)


def _relu_convs(*widths: int) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths):
        layers.extend([_conv(inputs, outputs), nn.ReLU()])
    return layers


def filter_separably(frame: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """Each pixel of the frame by its own two kernels, [B, taps, H, W] each.

    A row's horizontal kernels, each shifted to its column, form a band matrix. That is mostly zeros for a whole row,
    so the frame is filtered in strips of 64 columns.
    """
    taps = vertical.shape[1]
    padded = F.pad(frame, (taps // 2,) * 4, mode="replicate")
    windows = padded.unfold(2, taps, 1).permute(0, 2, 3, 1, 4)  # [B, H, W + taps - 1, 3, taps]: what is above and below
    strips = []
    for left in range(0, frame.shape[3], 64):
        down = vertical[..., left : left + 64].movedim(1, 3)  # [B, H, columns, taps]
        across = horizontal[..., left : left + 64].movedim(1, 3)
        columns = across.shape[2]
        band = F.pad(across, (0, columns)).flatten(2)[..., :-columns]
        band = band.unflatten(2, (columns, -1))  # rows that are one shorter: each starts a place further right
        pixels = windows[:, :, left : left + columns + taps - 1].flatten(3)
        with torch.autocast(frame.device.type, enabled=False):  # half precision is coarser than a grey level
            rows = band.to(frame.dtype) @ pixels
        rows = rows.unflatten(3, (3, taps))  # [B, H, columns, 3, taps]
        strips.append((rows * down[:, :, :, None]).sum(4))
    return torch.cat(strips, 2).movedim(3, 1)


class PublishedSepConv(nn.Module):
    """Niklaus et al., 2017. The middle frame, whatever t: each pixel filters a and b with kernels of its own."""

    UNADAPTED = ("Upsample", "Vertical", "Horizontal")

    def __init__(self, width: int, taps: int = 51) -> None:
        super().__init__()
        self.radius = taps // 2
        up = functools.partial(nn.UpsamplingBilinear2d, scale_factor=2)  # with corners aligned
        widths = [6] + [width * factor for factor in (1, 2, 4, 8, 16, 16)]
        for n in range(1, 6):
            above, own, below = widths[n - 1 : n + 2]
            self.add_module(f"moduleConv{n}", _relu_convs(above, own, own, own))
            if n > 1:
                self.add_module(f"moduleDeconv{n}", _relu_convs(below, own, own, own))
                self.add_module(f"moduleUpsample{n}", nn.Sequential(up(), *_relu_convs(own, own)))
        for name in ("Vertical1", "Horizontal1", "Vertical2", "Horizontal2"):
            layers = _relu_convs(2 * width, 2 * width, 2 * width, taps)
            self.add_module(f"module{name}", nn.Sequential(*layers, up(), _conv(taps, taps)))
        start_xavier(self)

    def forward(self, frames: Tensor, t: Tensor) -> Tensor:
        pair = middle_pair(frames)
        height, width = pair.shape[2:]
        margin = self.radius
        right = margin + -(width + 2 * margin) % 128
        bottom = margin + -(height + 2 * margin) % 128
        x = F.pad(pair, (margin, right, margin, bottom), mode="replicate")
        x = x.contiguous(memory_format=torch.channels_last)
        skips = []
        for n in range(1, 6):
            skips.append(getattr(self, f"moduleConv{n}")(x))
            x = F.avg_pool2d(skips[-1], 2)
        for n in range(5, 1, -1):  # it ends at half size
            x = getattr(self, f"moduleDeconv{n}")(x)
            x = getattr(self, f"moduleUpsample{n}")(x) + skips.pop()

        crop = (..., slice(margin, margin + height), slice(margin, margin + width))
        filtered = []
        for n, frame in enumerate(pair.chunk(2, 1), 1):
            vertical = getattr(self, f"moduleVertical{n}")(x)[crop]
            horizontal = getattr(self, f"moduleHorizontal{n}")(x)[crop]
            filtered.append(filter_separably(frame, vertical, horizontal))
        return filtered[0] + filtered[1]  # the kernels are not normalised: they learn to sum to a half


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class _ChannelGate(nn.Sequential):
    """Scales each channel by what its layers make of all the channels' means."""

    def forward(self, x: Tensor) -> Tensor:
        gates = super().forward(x.mean((2, 3))).sigmoid()  # [B, C]
        return x * gates[..., None, None]


class PublishedCAIN(nn.Module):
    """Choi et al., 2020. The middle frame, whatever t. No motion model: channel attention on 8x8 blocks of pixels."""

    def __init__(self, width: int, padding: Any = "reflect") -> None:
        super().__init__()
        channels = 6 * width
        narrow = math.ceil(channels / 16)
        conv = functools.partial(nn.Conv2d, channels, channels, 3, padding=1, padding_mode=padding)
        body = _Residual()
        for _ in range(5):
            group = _Residual()
            for _ in range(12):
                block = _Residual(conv(), nn.LeakyReLU(0.2), conv())
                gate = nn.Sequential(nn.Linear(channels, narrow), nn.ReLU(), nn.Linear(narrow, channels))
                group.append(block.append(_ChannelGate(gate)))
            body.append(group.append(conv()))
        values = 3 * 8 * 8  # in a block of pixels
        self.net = nn.Sequential(_conv(2 * values, channels), body, _conv(channels, values))
        for tensor in self.net[-1].parameters():
            nn.init.zeros_(tensor)

    def forward(self, frames: Tensor, t: Tensor) -> Tensor:
        pair = middle_pair(frames)
        means = pair.mean((2, 3), keepdim=True)
        is_large = min(pair.shape[2:]) > 64  # the authors' reflection must be smaller than the frame
        pair, crop = pad_centred(pair - means, 128, reflect=is_large)
        frame = F.pixel_shuffle(self.net(F.pixel_unshuffle(pair, 8)), 8)
        return frame[crop] + (means[:, :3] + means[:, 3:]) / 2
