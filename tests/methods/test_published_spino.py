"""SPINO's networks against their authors': parameter counts, outputs on seeded weights, and weight files.

The reference outputs are those of the authors' own networks, with every tensor filled as `seeded` fills it.
"""

import math
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import needs_dinov2

import migrate
import models
from models import resize_maps
from toolbox.backbones.pretrained import Dino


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


def under(prefix, tensors):
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


@pytest.mark.parametrize("other", [{}, {"format": 1, "model": {}}, {"state_dict": 3}, {"state_dict": {"net.x": 0}}])
def test_other_files_are_not_taken_for_an_authors(other):
    assert migrate.spino_from_authors(other) is None


def student(backbone, classes, adapter, width=16):
    return models.PublishedStudent({"categories": [[i, "", 0] for i in range(classes)]}, backbone, adapter, width, 1)


def student_file(net):
    """A seeded file for this network. Each part has a dict of its own, and the backbone's also holds the ViT."""
    state = {"backbone_panoptic": {"cls_token": torch.ones(1), "norm.weight": torch.ones(1)}}
    for key, own in net.state_dict().items():
        part, _, name = key.partition(".")
        if part == "instance_head":
            name = name.replace(".", ".net.", 1)
        if part != "backbone":
            state.setdefault(part.replace("adapter", "backbone_panoptic"), {})[name] = seeded(name, own.shape)
    return {"state_dict": state}


def seeded_student(backbone, adapter):
    net = student(backbone, 19, adapter).eval()
    frozen = {f"backbone.{key}": tensor for key, tensor in backbone.state_dict().items()}
    models.load_weights(net, {"model": frozen | migrate.spino_from_authors(student_file(net))})
    return net


def read_decoders(net, maps):
    """Three classes' probabilities, the centre and the offset, at one pixel."""
    outputs = [net.semantic_head(maps).softmax(1)[:, :3], *net.instance_head(maps)]
    return torch.cat([resize_maps(output, (224, 224)) for output in outputs], 1)[0, :, 36, 44]


def test_spino_has_the_published_parameter_counts():
    with torch.device("meta"):
        plain = student(Dino("base"), 19, adapter=False)
        adapted = student(Dino("base"), 19, adapter=True)
        small = student(Dino("small"), 19, adapter=True)
    assert [count(part.parameters()) for part in (plain.semantic_head, plain.instance_head)] == [2_988_867, 442_723]
    assert [count(part.parameters()) for part in (adapted.semantic_head, adapted.instance_head)] == [6_306_627, 558_611]
    assert [count(net.adapter.parameters()) for net in (adapted, small)] == [18_586_064, 5_830_160]


@torch.no_grad()
def test_the_decoders_give_their_authors_outputs():
    backbone = Dino("tiny")
    backbone.width = 384  # it does not run
    net = seeded_student(backbone, adapter=False)
    features = (0.01 * torch.arange(384 * 16 * 16)).sin().view(1, 384, 16, 16)
    assert_near(read_decoders(net, [features]), [0.0399, 0.0436, 0.0348, -0.0650, 0.1018, 0.2053])


@torch.no_grad()
def test_the_adapter_gives_its_authors_outputs():
    needs_dinov2()
    net = seeded_student(Dino("small", "facebook/dinov2-small"), adapter=True)
    maps = net.adapter(net.backbone, picture(0, 224, 224))
    assert_near([level[0, 0, 3, 5] for level in maps], [-0.0032, -3.1557, -1.1547, -2.7571])
    assert_near(read_decoders(net, maps), [0.0157, 0.0102, 0.0026, -0.2108, 0.1920, 0.3823])


@pytest.mark.parametrize("adapter", [False, True])
def test_spino_takes_any_size_in_half_precision_and_uses_every_tensor(adapter):
    torch.manual_seed(0)
    net = student(Dino("tiny"), 3, adapter, width=2)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = net(torch.rand(1, 3, 23, 101))
    assert [(*output.shape, output.dtype) for output in outputs] == [(1, n, 23, 101, torch.float32) for n in (3, 1, 2)]
    trained = [tensor for tensor in net.parameters() if tensor.requires_grad]
    gradients = torch.autograd.grad(sum(output.square().mean() for output in outputs), trained)
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_a_student_file_may_be_flat_and_its_offsets_are_in_pixels():
    net = student(Dino("tiny"), 3, adapter=True, width=1).eval()
    nested = student_file(net)
    flat = {f"{part}.{key}": tensor for part, own in nested["state_dict"].items() for key, tensor in own.items()}
    torch.testing.assert_close(migrate.spino_from_authors({"state_dict": flat}), migrate.spino_from_authors(nested))
    in_pixels = net(picture(0, 28, 28))[2]
    net.sigma = 8
    torch.testing.assert_close(8 * net(picture(0, 28, 28))[2], in_pixels)


@pytest.mark.parametrize(("name", "outputs"), [("semantic", 5), ("boundary", 1)])
def test_an_authors_head_gives_what_their_convolutions_give(name, outputs):
    torch.manual_seed(0)
    layers = torch.nn.Sequential()
    for inputs, width in ((64, 6), (6, 6), (6, 4), (4, outputs)):
        layers.extend([torch.nn.Conv2d(inputs, width, 1), torch.nn.ReLU()])
    theirs = layers[:-1]
    state = {f"head.{key}": seeded(key, own.shape) for key, own in theirs.state_dict().items()}
    theirs.load_state_dict(under("head.", state))
    weights = migrate.spino_from_authors({"state_dict": state | {"encoder.cls_token": torch.ones(1)}})
    head = models.PointHead(64, 0, (6, 6, 4), outputs)
    head.load_state_dict(under(f"{name}.", weights))
    assert len(weights) == 8

    features = torch.randn(1, 64, 2, 2)
    expected = theirs(F.interpolate(features, scale_factor=4, mode="bilinear"))[0, :, 3, 5]
    found = head(head.first(features), torch.tensor([[[5.5 / 8, 3.5 / 8]]]), None)
    torch.testing.assert_close(found[0, 0], expected)
