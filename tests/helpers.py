"""Running the scripts, in a process of their own or, where start-up time would dominate, through main()."""

import contextlib
import functools
import importlib
import importlib.util
import io
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import torch
from tiny_data import save

import data
from data import STOP_SIGNALS
from predict import search

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = sorted(path.stem for path in ROOT.glob("train_*.py"))
TASKS = ["harmonizer", "homography", "interp", "panoptic", "shape"]
CPU = torch.device("cpu")
TINY = {
    "harmonizer": "--size=32 --eval_size=32 --num_workers=0",
    "homography": "--size=32 --rho=4 --width=4 --val_pairs=2",
    "interp": "--size=16 --width=2",
    "panoptic": "--backbone=tiny --view=28,28 --crop=0 --views=2 --hidden=8 --detail=2 --points=64 --muon=1 "
    "--mirror=false --interior=0.5 --min_area=0",
    "shape": "--size=16 --width=2",
    "template": "--size=16 --width=2",
}
# With AMX, torch's bfloat16 gives a wrong gradient for a strided convolution of a 1x1 map, which size 16 leads to.
HALF_PRECISION_FLAGS = {"shape": ["--size=32"]}


def shared(name):
    if not os.environ.get("NANOVISION_SHARED"):
        pytest.skip("needs real data: NANOVISION_SHARED is not set")
    return Path(os.environ["NANOVISION_SHARED"], name)


def needs_dinov2():
    """Skip if, and only if, the download fails."""
    try:
        huggingface_hub.hf_hub_download("facebook/dinov2-small", "model.safetensors")
    except OSError as error:
        pytest.skip(f"facebook/dinov2-small cannot be downloaded ({type(error).__name__})")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *options, port=None):
    address = ["--master_addr=127.0.0.1", f"--master_port={port or free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}", *address, *options]


def start(command, pythonpath=ROOT, **options):
    paths = os.pathsep.join([str(pythonpath), str(ROOT / "tests/startup")])
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    return subprocess.Popen(list(map(str, command)), env=environment, **pipes | options)


def finish(process, ok=True):
    """Its stdout and stderr. The time limit only turns a hang into a failure."""
    try:
        out, err = process.communicate(timeout=600)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    assert (process.returncode == 0) == ok, err
    return out, err


def last_json(out):
    """Without the run's folder, so that two runs can be compared."""
    if not out.strip():
        return None
    result = json.loads(out.splitlines()[-1])
    return {key: value for key, value in result.items() if key != "out_dir"} if isinstance(result, dict) else result


def only(*tasks):
    """For a test of the skeleton, whose text the scripts share: these of them, and any copy."""
    others = {f"train_{task}" for task in TINY if task not in tasks}
    return pytest.mark.parametrize("script", [stem for stem in SCRIPTS if stem not in others], indirect=True)


def call(module, *args):
    """main() in this process. Returns the JSON line; an error raises SystemExit with its message."""
    handlers, out = {n: signal.getsignal(n) for n in STOP_SIGNALS}, io.StringIO()
    try:
        with (
            mock.patch.object(sys, "argv", ["script", *map(str, args)]),
            mock.patch.object(threading, "excepthook"),
            contextlib.redirect_stdout(out),
        ):
            module.main()
    finally:
        torch.set_anomaly_enabled(False)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return last_json(out.getvalue())


def draw_batch(module, train_set, cfg, count):
    """A run's first samples."""
    return data.draw_batch(functools.partial(module.make_sample, train_set, cfg), cfg.seed, cfg.batch_size, count, 0)


def import_file(path, name):
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def refusal(function, *args):
    with pytest.raises(SystemExit) as caught:
        function(*args)
    message = caught.value.code
    assert message.startswith("error: ") and "\n" not in message
    return message


def rows(folder, split="train"):
    logged = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [row for row in logged if row["split"] == split]


def assert_same_run(first, second):
    a, b = (torch.load(Path(folder, "last.pt"), weights_only=True) for folder in (first, second))
    assert (a["step"], a["history"], a["skipped"]) == (b["step"], b["history"], b["skipped"])
    torch.testing.assert_close(a["model"], b["model"], rtol=0, atol=0)
    torch.testing.assert_close(a["optimizer"]["state"], b["optimizer"]["state"], rtol=0, atol=0)
    assert [row["step"] for row in rows(first)] == [row["step"] for row in rows(second)]


class Script:
    def __init__(self, stem, home):
        self.path, self.module, self.home = ROOT / f"{stem}.py", importlib.import_module(stem), home
        self.task, self.data = self.module.TASK, home / "data"
        if self.task not in TINY:
            pytest.skip(f"add {self.task!r} to TINY in tests/helpers.py and to tests/tiny_data.py")
        short = [f"--data={self.data}", "--batch_size=6", "--max_steps=4", "--log_every=1", "--warmup_steps=0"]
        self.flags = [*TINY[self.task].split(), *short]

    def train(self, *args):
        return call(self.module, *self.flags, *args)

    @functools.cached_property
    def checkpoint(self):
        self.train(f"--out_dir={self.home / 'run'}", "--device=cpu")
        return self.home / "run/last.pt"

    def eval(self, *args):
        return call(self.module, "--mode=eval", f"--ckpt={self.checkpoint}", *args)

    def predict_flags(self, images):
        """For a folder of images, which also serve as their own targets. The harmonizer's mask is 48x48."""
        second = [f"--target={images}"] if self.task == "homography" else []
        if self.task == "harmonizer":
            second = [f"--mask={save(self.home / 'mask.png', np.pad(np.full((24, 24), 255, np.uint8), 12))}"]
        return [f"--input={images}", "--output=result", *second]

    def predict(self, images, *args):
        flags = ["--mode=predict", f"--ckpt={self.checkpoint}", *self.predict_flags(images), *args]
        with mock.patch.object(search, "STAGES", search.STAGES[:1]):  # an untrained matcher would try every view
            return call(self.module, *flags)

    def edited(self, code, name="train_copy.py"):
        """A copy of the script with `code` added before its guard."""
        guard = 'if __name__ == "__main__":'
        Path(name).write_text(self.path.read_text().replace(guard, f"{code}\n\n{guard}"))
        return name
