"""A script as a process: its signals, its allocator, and errors in one line."""

import contextlib
import ctypes
import io
import multiprocessing
import os
import platform
import re
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import torch

from configurator import UserError
from toolbox.messages import say

SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")  # Ctrl-C, kill, a closed terminal, a scheduler's warning
STOP_SIGNALS = tuple(getattr(signal, name) for name in SIGNAL_NAMES if hasattr(signal, name))  # Windows has two


def on_stop_signals(handler: Callable) -> None:
    for number in STOP_SIGNALS:
        under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, handler)


def ignore_signals(worker: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def avoid_forkserver() -> None:
    """Python 3.14 starts loader workers from a server, which a stop signal ends along with them. Earlier ones fork."""
    if multiprocessing.get_start_method() == "forkserver":
        multiprocessing.set_start_method("fork", force=True)


def why_no_cuda() -> str:
    """Empty if every rank on this machine can have a GPU."""
    gpus = torch.cuda.device_count()
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if gpus and not torch.cuda.is_available():
        return (
            f"CUDA cannot start on the {gpus} GPU(s); if the driver is too old for CUDA {torch.version.cuda}, "
            "install a torch built for the CUDA that nvidia-smi names (see docs/running.md)"
        )
    return f"{gpus} GPU(s) for {ranks} rank(s)" if gpus < ranks else ""


def takes_cuda(cfg: Any, task: str, store: Any = None) -> bool:
    """Whether the settings and every machine allow it. The ranks must agree, and do so through their `store`."""
    problem = "" if cfg.device == "cpu" else why_no_cuda()
    if store is not None:
        store.set(f"cuda/{os.environ['RANK']}", f"{problem} on {platform.node()}" if problem else "")
        problem = max(store.get(f"cuda/{rank}").decode() for rank in range(int(os.environ["WORLD_SIZE"])))
    if problem and cfg.device == "cuda":
        raise UserError(f"--device=cuda needs a GPU for each rank: {problem}")
    if problem:
        say(f"using the CPU: {problem}")
    elif cfg.device != "cpu" and cfg.mode == "train" and not any(word.endswith(".py") for word in sys.argv[1:]):
        say(f"the defaults are sized for a laptop; config/{task}_gpu.py is made for GPUs")
    return cfg.device != "cpu" and not problem


def keep_freed_memory() -> None:
    """Tell the C library not to hand memory back after each step: the page faults cost a quarter of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 1 << 25)  # M_MMAP_THRESHOLD


class Unbreakable:
    """A stream for messages. If its reader goes away, as a closed terminal or pipe does, they go nowhere."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> None:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())


def _report_thread_crash(crash: threading.ExceptHookArgs) -> None:
    if not type(crash.thread).__module__.startswith("tensorboard"):  # its writer hands its error to our thread
        threading.__excepthook__(crash)


@contextlib.contextmanager
def plain_errors() -> Iterator[types.SimpleNamespace]:
    """Exit with one line for what the user can mend, unless `debug` is set on the value."""
    options = types.SimpleNamespace(debug=False)
    threading.excepthook = _report_thread_crash
    on_stop_signals(signal.default_int_handler)  # as Ctrl-C, so that partial files are removed
    stderr: Any = Unbreakable(sys.stderr or io.StringIO())  # None if the process began without one
    try:
        with contextlib.redirect_stderr(stderr):
            yield options
    except KeyboardInterrupt:
        sys.exit("interrupted")
    except Exception as error:
        line = one_line(error)
        if options.debug or not line:
            raise
        sys.exit(f"error: {line}")


def one_line(error: Exception) -> str:
    """The cause of an error in the user's terms. Empty for a bug, which keeps its traceback."""
    text = str(error).strip().rpartition("UserError: ")[2]  # a loader worker's error comes wrapped in its traceback
    first_line = text.partition("\n")[0]
    if isinstance(error, (UserError, OSError)):
        return first_line
    is_runtime = isinstance(error, RuntimeError)
    lacks_memory = re.search("out of memory|can't allocate memory|bad_alloc", text)
    if isinstance(error, MemoryError) or (is_runtime and lacks_memory):
        return "out of memory; use smaller pictures, tiles or batches (--grad_accum splits a batch)"
    if is_runtime and "derivative for aten::grid_sampler_2d_backward" in text:
        return f"torch {torch.__version__} cannot differentiate a warp twice; upgrade it, or leave out --second_order"
    if is_runtime and "NCCL" in text:
        return " ".join(text.partition("Exception raised from")[0].split())  # its cause comes on a later line
    if is_runtime and "gloo" in text:
        return f"lost contact with another rank ({first_line})"
    return ""
