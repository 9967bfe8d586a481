"""The published networks against their authors': parameter counts, outputs on seeded weights, and weight files.

The reference outputs are those of the authors' own networks, with every tensor filled as `seeded` fills it.
"""

import math
import re
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import migrate
import models


def seeded(name, shape, gain=1.0):
    z = torch.tensor(np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape), dtype=torch.float32)
    if len(shape) == 0:
        return torch.tensor(0)
    if len(shape) > 1:
        return gain * z / math.sqrt(z[0].numel())
    return 1 + 0.1 * z if name.endswith(("weight", "running_var")) else 0.1 * z


def picture(shift, height, width):
    c, y, x = torch.meshgrid(torch.arange(3), torch.arange(height), torch.arange(width), indexing="ij")
    return (0.5 + 0.4 * torch.sin(0.3 * (x + shift) + 0.2 * y + c))[None]


def count(tensors):
    return sum(tensor.numel() for tensor in tensors)


def assert_near(found, expected, tolerance=2e-4):
    assert [float(value) for value in found] == pytest.approx(expected, abs=tolerance)


INTERPOLATORS = {name: kind for name, kind in models.INTERPOLATORS.items() if name != "cain"}  # see test_interp.py
HALF = torch.full((1, 1, 1, 1), 0.5)


def rrin_authors_name(key):
    net, part, *rest = key.split(".")
    if part in ("narrow", "up"):
        level = (5 if net == "Flow_L" else 4) - 2 - int(rest[0])
        return ".".join([net, f"up_path.{level}", "up.1" if part == "narrow" else "conv_block.block", *rest[1:]])
    return re.sub(r"\.down\.(\d)", r".down_path.\1.block", key).replace("bottom.0", "midconv")


def authors_tensors(name, net, gain=1.0):
    shapes = {rrin_authors_name(key) if name == "rrin" else key: own.shape for key, own in net.state_dict().items()}
    return {key: seeded(key, shape, gain) for key, shape in shapes.items()}


def under(prefix, tensors):
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def read_file(loaded):
    state = migrate.interp_from_authors(loaded)
    return state["config"]["model"], under("backbone.", state["model"])


def plain_file(name, tensors):
    if name == "superslomo":
        return {"state_dictFC": under("flowComp.", tensors), "state_dictAT": under("arbTimeFlowIntrp.", tensors)}
    if name == "voxelflow":
        return {"epoch": 3, "state_dict": tensors | {"conv1_bn.num_batches_tracked": torch.tensor(0)}}
    return tensors


@pytest.mark.parametrize(
    ("name", "gain", "parameters", "adapted", "reference"),
    [
        ("voxelflow", 1.0, 3_821_891, 3_819_587, [0.4107, 0.2556, 0.4928, 0.1789]),
        ("rrin", 1.0, 19_194_445, 19_194_445 - 2_735_010, [0.5555, 1.0, 0.4779, 0.8261]),
        ("superslomo", 1.7, 39_610_473, 39_610_473, [0.4909, 0.7678, 0.4906, 0.8092]),
        ("sepconv", 1.0, 21_675_452, 18_034_080, [0.0871, -0.1754, 0.6768, 0.5928]),
    ],
)
def test_an_interpolator_gives_its_authors_frame_from_their_file(name, gain, parameters, adapted, reference):
    with torch.device("meta"):
        net = INTERPOLATORS[name](32)
    assert count(net.parameters()) == parameters
    assert count(models.Adaptable(net, F.l1_loss, "fixed", 0, False).adapted_parameters().values()) == adapted
    found, weights = read_file(plain_file(name, authors_tensors(name, net, gain)))
    assert found == name
    net.load_state_dict(weights, assign=True)
    with torch.no_grad():  # still in training mode, which must change nothing
        frame = net(torch.stack([picture(0, 72, 88), picture(2, 72, 88)], 1), HALF)[0]
    assert_near([frame.mean(), frame[0, 2, 3], frame[1, 36, 44], frame[2, 60, 20]], reference)


@pytest.mark.parametrize("name", INTERPOLATORS)
def test_a_meta_trained_file_gives_the_backbone_alone(name):
    net = INTERPOLATORS[name](1)
    tensors = authors_tensors(name, net)
    state = {f"net.{key}": tensor for key, tensor in tensors.items()} | {"inner_loop_optimizer.rate": torch.ones(1)}
    found, weights = read_file({"epoch": 1, "state_dict": state})
    models.load_weights(net, {"model": weights})
    assert found == name
    torch.testing.assert_close(net.state_dict(), read_file(plain_file(name, tensors))[1])


@pytest.mark.parametrize("other", [{}, {"format": 1, "model": {}}, {"state_dict": 3}, {"state_dict": {"net.x": 0}}])
def test_other_files_are_not_taken_for_an_authors(other):
    assert migrate.interp_from_authors(other) is None


@pytest.mark.parametrize("size", [(1, 1), (9, 21)])
@pytest.mark.parametrize("name", INTERPOLATORS)
def test_an_interpolator_takes_any_size_in_half_precision_and_uses_every_tensor(name, size):
    torch.manual_seed(0)
    net = INTERPOLATORS[name](2, taps=5) if name == "sepconv" else INTERPOLATORS[name](2)
    frames = torch.rand(2, 4, 3, *size)
    t = torch.tensor([0.5, 0.25]).view(2, 1, 1, 1)
    weights = {key: tensor + 0.01 for key, tensor in net.named_parameters()}
    with torch.autocast("cpu", torch.bfloat16):
        frame = torch.func.functional_call(net, weights, (frames, t))
    assert (frame.shape, frame.dtype) == ((2, 3, *size), torch.float32)
    gradients = torch.autograd.grad(frame.sum(), list(weights.values()))  # it refuses an unused one, as DDP does
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("name", INTERPOLATORS)
def test_an_interpolator_never_reads_a_value_from_its_device(name):
    net = (INTERPOLATORS[name](1, taps=3) if name == "sepconv" else INTERPOLATORS[name](1)).to("meta")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())  # autocast knows no meta device
        assert net(torch.empty(1, 2, 3, 8, 8, device="meta"), HALF.to("meta")).shape == (1, 3, 8, 8)


def test_superslomo_loss_of_a_known_flow():
    """A constant flow (2.5, 0.5) is, in their warp, a shift by two columns: each term can be written down."""
    torch.manual_seed(0)
    net = INTERPOLATORS["superslomo"](1)
    with torch.no_grad():
        net.flowComp.conv3.weight.zero_()
        net.flowComp.conv3.bias.copy_(torch.tensor([2.5, 0.5, 0.5, 0.5]))
    a, b, target = torch.rand(3, 1, 3, 16, 16)
    frame, _, _, misses = net(torch.stack([a, b], 1), HALF, parts=True)
    torch.testing.assert_close(frame, net(torch.stack([a, b], 1), HALF))
    shifted = F.pad(b, (0, 2, 0, 0), mode="reflect")[..., 2:]
    torch.testing.assert_close(misses, [shifted - a, a - b])

    ramp = torch.arange(16.0).expand(1, 4, 16, 16)  # a slope of 1 along x, in both flows
    parts = (target + 0.1, ramp, [target + 0.2, target - 0.3], misses)
    features = models.vgg_loss(target + 0.1, target, weights="")
    expected = 204 * 0.1 + 102 * (0.5 + F.l1_loss(a, b) + F.l1_loss(shifted, a)) + 0.005 * features + 2
    assert features > 0
    torch.testing.assert_close(models.superslomo_loss(parts, target, weights=""), expected)
    assert count(models.frozen_vgg("", target.device).parameters()) == 7_635_264
