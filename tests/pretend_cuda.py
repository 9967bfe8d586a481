"""CPU tensors that call themselves cuda:0, so that CUDA's autocast lists and device rules apply to real values.

    python pretend_cuda.py '{"name": ["train_shape", FLAGS, PREDICT_FLAGS], ...}'

For each of these runs, this runs a training step's forward pass, an evaluation and predict, and prints the number of
times that the step waited for the device. Backward passes cannot run this way. It changes torch's global state through
private names, so it has a process of its own.
"""

import collections
import importlib
import json
import math
import sys

import torch
import torch.nn.functional as F
from helpers import draw_batch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import configurator
import models
from predict import search

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
COUNTS = collections.Counter()
MIXING_IS_ALLOWED = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
WAITING = (
    aten._local_scalar_dense.default,
    aten.equal.default,
    aten.nonzero.default,
    aten._linalg_check_errors.default,
)


class OnCuda(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        options = {"strides": values.stride(), "dtype": values.dtype, "device": CUDA}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, **options)
        tensor.values_on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run(op, args, kwargs or {})

    def tolist(self):
        COUNTS["waits"] += 1
        return self.values_on_cpu.tolist()


class PretendCuda(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return run(op, args, kwargs or {})


def wrap(x):
    return OnCuda(x) if isinstance(x, torch.Tensor) else x


def unwrap(x):
    return x.values_on_cpu if isinstance(x, OnCuda) else x


def run(op, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    on_cuda = any(isinstance(x, OnCuda) for x in tensors)
    if on_cuda and any(not isinstance(x, OnCuda) and x.dim() for x in tensors):
        if op not in MIXING_IS_ALLOWED:
            raise RuntimeError(f"two devices meet in {op}")
        COUNTS["waits"] += 1
    if on_cuda and op is aten.index.Tensor and any(x.dtype == torch.bool for x in tensors[1:]):
        COUNTS["waits"] += 1  # the size of the result depends on the mask
    if (device := kwargs.get("device")) is not None:
        on_cuda = device.type == "cuda"
        kwargs = dict(kwargs, device=torch.device("cpu"))
        if op is aten._to_copy.default and on_cuda != isinstance(args[0], OnCuda) and not kwargs.get("non_blocking"):
            COUNTS["waits"] += 1
    COUNTS["waits"] += on_cuda and op in WAITING
    if op in (aten._softmax.default, aten._log_softmax.default) and args[2]:  # half_to_float exists on CUDA only
        args = (unwrap(args[0]).float(), args[1], False)
    result = op(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
    if op._schema.is_mutable and args and isinstance(result, torch.Tensor) and result is unwrap(args[0]):
        return args[0]
    return tree_map(wrap, result) if on_cuda else result


def plain_attention(query, key, value):
    return (query @ key.mT / math.sqrt(query.shape[-1])).softmax(-1) @ value


def pretend():
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.cuda._lazy_init = lambda: None
    torch.cuda.is_bf16_supported = lambda **_: True
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.backends.cudnn.enabled = False
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    F.scaled_dot_product_attention = plain_attention  # the fused call asks the driver


def check_the_pretence():
    """The faults that this file is for must show."""
    x = torch.ones(2, 2, device=CUDA)
    with torch.autocast("cuda", torch.bfloat16):
        assert (x @ x).dtype == torch.bfloat16 and (x @ x).softmax(0).dtype == torch.float32
    COUNTS.clear()
    x.sum().item()
    assert COUNTS["waits"] == 1
    try:
        x + torch.ones(2)
    except RuntimeError:
        return
    raise AssertionError("two devices met unnoticed")


def waits_in_a_step(script, flags, predict_flags):
    cfg = script.Config(**configurator.parse(script.Config, flags))
    train_set, items, facts = script.load_data(cfg, {})
    model = script.build_model(cfg, facts, False)
    objective = script.Objective(model, cfg)
    batch = draw_batch(script, train_set, cfg, 2)
    with PretendCuda(), torch.no_grad():
        objective.to(CUDA)
        batch = {key: value.to(CUDA) if isinstance(value, torch.Tensor) else value for key, value in batch.items()}
        COUNTS.clear()
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast("cuda", dtype):
                loss = objective(batch)["loss"]
            assert loss.is_cuda and unwrap(loss).isfinite()
        waits = COUNTS["waits"]
        metrics, _ = script.evaluate(model, items[:1], cfg, facts, CUDA)
        assert math.isfinite(metrics[script.BEST_METRIC])
        cfg = script.Config(**configurator.parse(script.Config, [*flags, "--mode=predict", *predict_flags]))
        script.predict(model.eval(), cfg, facts, CUDA)
    return waits


if __name__ == "__main__":
    pretend()
    models.load_pretrained = lambda *_, **__: None  # random weights will do, and need no download
    search.STAGES = search.STAGES[:1]  # an untrained matcher would try every view
    with PretendCuda():
        check_the_pretence()
    waits = {}
    for name, (stem, flags, predict_flags) in json.loads(sys.argv[1]).items():
        print(name, file=sys.stderr)
        waits[name] = waits_in_a_step(importlib.import_module(stem), flags, predict_flags)
    print(json.dumps(waits))
