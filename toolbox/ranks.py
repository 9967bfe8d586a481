"""Work that is shared out among ranks and threads, and may meet a bad file."""

import collections
import itertools
import math
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch.distributed as dist

from configurator import UserError
from toolbox.files import BadFile
from toolbox.messages import say

T = TypeVar("T")


def check_batch(batch_size: int, ranks: int, grad_accum: int) -> None:
    pieces = ranks * grad_accum
    if batch_size % pieces:
        raise UserError(
            f"batch_size={batch_size} does not split into {ranks} ranks x {grad_accum} grad_accum; "
            f"--batch_size={pieces * math.ceil(batch_size / pieces)} would"
        )


def meet_ranks() -> dist.Store:
    """Where the ranks leave their addresses. torchrun's store outlives a restart, so each start has its own keys.

    Rank 0 names the start, and tells it to each rank that calls. The calls of ranks that have died go unconfirmed.
    """
    # Imported later, as an optimiser would, this keeps the process group in its default arguments. The group's threads
    # would then outlive it, and now and then abort the process as Python exits.
    import torch.distributed.nn  # noqa: F401

    store, rank, world = next(dist.rendezvous("env://"))
    own = uuid.uuid4().hex
    if rank > 0:
        store.set(f"call/{rank}", own)
        start = store.get(f"answer/{own}").decode()  # waits for it
        store.add(f"confirmed/{start}", 1)
        return dist.PrefixStore(start, store)
    while store.add(f"confirmed/{own}", 0) < world - 1:
        for other in range(1, world):
            caller = store.get(f"call/{other}").decode()
            store.set(f"answer/{caller}", own)
        time.sleep(0.05)
    return dist.PrefixStore(own, store)


def gather(work: Callable[..., T], *args: object) -> list[T]:
    """What work(*args) returns on each rank. One rank's failure is raised on all, so that none is left waiting."""
    try:
        outcomes: list = [work(*args)]
    except (UserError, OSError, KeyboardInterrupt) as error:
        outcomes = [error]
    if dist.is_initialized():
        outcomes *= dist.get_world_size()
        dist.all_gather_object(outcomes, outcomes[0])
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


def own_share(items: Sequence[T]) -> Sequence[T]:
    """This rank's. Nothing is padded, so each item is in one share."""
    return items[dist.get_rank() :: dist.get_world_size()] if dist.is_initialized() else items


def interleave(shares: list[list[T]]) -> list[T]:
    """Every rank's `own_share`, back in the order of the items."""
    items = list(itertools.chain(*shares))
    for rank, share in enumerate(shares):
        items[rank :: len(shares)] = share
    return items


def attempt(work: Callable[[Any], T], item: object) -> T | BadFile:
    """The result, or the bad file that was met."""
    try:
        return work(item)
    except BadFile as error:
        return BadFile(str(error))  # without its traceback, which holds pictures


def read_ahead(read: Callable[[Any], T], items: Iterable, workers: int) -> Iterator[T | BadFile]:
    """Attempt each item in order, with `workers` of them under way. Threads will do, as decoders free the GIL."""
    if not workers:
        yield from (attempt(read, item) for item in items)
        return
    with ThreadPoolExecutor(workers) as pool:
        under_way: collections.deque[Future] = collections.deque()
        for item in items:
            under_way.append(pool.submit(attempt, read, item))
            if len(under_way) > workers:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()


def bad_files_among(outcomes: Iterable) -> list[BadFile | None]:
    return [outcome if isinstance(outcome, BadFile) else None for outcome in outcomes]


def report_bad_files(outcomes: list) -> None:
    """Name every bad file among the outcomes, and then fail."""
    causes = [str(outcome) for outcome in outcomes if isinstance(outcome, BadFile)]
    if not causes:
        return
    first, *others = dict.fromkeys(causes)
    for cause in others:
        say(cause)
    count = f" ({len(causes)} of {len(outcomes)} failed)" if len(outcomes) > 1 else ""
    raise BadFile(first + count)
