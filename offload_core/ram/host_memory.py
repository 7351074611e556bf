"""Copies weights from the host to the device, each by its route, within the model's share of RAM."""

import contextlib
import functools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ..backends import Backend
from ..backends.base import Event, Piece, Transfer
from ..base.layout import Layout
from ..base.priority import Priority
from ..base.system_ram import anonymous_pages
from ..planner.tiers import Streamed, Tier, choose_tiers, ram_taken
from ..weights.source import Source
from ..weights.weight import Weight
from . import pressure, read_ahead
from .file_cache import FileCache, drop_from_cache
from .locked_pages import LockedPages, Tally, locked_by_all_models
from .locker import Locker, Locks, locked_size
from .share import RamShare, Room
from .stager import Stager

ROUTE_VARIABLE = "SPILLWAY_HOST_ROUTE"
ROUTES = ("direct", "pinned", "staged")
SECONDS_BETWEEN_READINGS = 1.0


class Traffic(NamedTuple):
    """What the coming step will send."""

    order: Sequence[Source] = ()
    streamed: Sequence[Source] = ()  # Those that every step sends, the VBAR's last first.
    in_order: bool = False  # Whether the sends will follow `order` exactly.
    on_demand: Sequence[Source] = ()  # Any step may send them. They get RAM after `streamed`, and no reading ahead.
    residents: Sequence[Source] = ()  # They get the RAM that is left, the first to be evicted first.


class HostMemory:
    """Only the thread that holds `lock` calls it; workers see nothing but their own job."""

    def __init__(self, backend: Backend, lock: threading.RLock, weights: Sequence[Weight]) -> None:
        route = os.environ.get(ROUTE_VARIABLE, "").strip().lower() or ROUTES[0]
        if route not in ROUTES:
            raise ValueError(f"{ROUTE_VARIABLE}: {route!r} is not one of {', '.join(ROUTES)}.")
        self.priority = Priority.normal
        self.weights = weights
        self._is_stepping = False
        self._backend = backend
        self._lock = lock
        self._locks = Locks(backend)
        self.start_from(route)
        self._locker = Locker(self._locks)
        self.share = RamShare(backend, self._locks.tally)
        self._stager: Stager | None = None
        self._traffic = Traffic()
        self._tiers: dict[Source, Tier] = {}
        self._file_cache = FileCache()
        self._uncached: set[Source] = set()
        self._read_at = -math.inf
        self._overlaps = True
        self._is_in_run = False

    def start_from(self, route: str) -> None:
        """Leave out the better routes. Call before `restrict`."""
        self._may_lock, self._locks.allow_direct = route != "staged", route == "direct"

    def restrict(self, locking: bool, overlap: bool) -> None:
        """Call before the first step.

        Without `locking` no RAM is page-locked. Without `overlap` no copy runs beside compute.
        """
        self._may_lock &= locking
        self._locks.may_lock &= locking
        self._overlaps &= overlap

    @property
    def locked_bytes(self) -> int:
        return self._locks.tally.nbytes()

    @property
    def private_bytes(self) -> int:
        """The weights that have no file behind them."""
        return sum(weight.source.private_bytes for weight in self.weights if weight.is_private)

    @property
    def staging_bytes(self) -> int:
        return self._stager.nbytes if self._stager else 0

    @property
    def _holds_ram(self) -> bool:
        return self._stager is not None or Tier.LOCKED in self._tiers.values()

    def room(self) -> Room:
        return self.share.room(sum(weight.form.wire.nbytes for weight in self.weights), self.private_bytes)

    def spare_bytes(self) -> int:
        """What more may be locked, beside all that the plan locks. Safe from any thread."""
        planned = (source for source, tier in self._tiers.items() if tier is Tier.LOCKED)
        return self.room().lockable_bytes - sum(map(locked_size, planned))

    def own_copy(self, name: str, tensor: torch.Tensor) -> Weight:
        """Copy a tensor into page-locked RAM, from which it streams with no second copy. It counts as private."""
        (part,) = Layout([torch.empty_like(tensor, device="meta")]).parts
        pages, locked = anonymous_pages(max(1, part.nbytes)), LockedPages(self._backend, Tally())
        is_locked = self._may_lock and self._locks.lock_private(locked, pages)
        with torch.inference_mode(False):
            weight = Weight(name, part.view(pages).copy_(tensor.detach()), self._backend.device)
        weight.source.locked = locked if is_locked else None
        return weight

    def staged_bytes(self) -> int:
        """What streams and is not locked, or not yet."""
        return sum(source.nbytes for source in self._traffic.streamed if self._locker.pieces(source) is None)

    def streamed_from_files(self) -> int:
        """What the weights that stream would take of the RAM."""
        return sum(locked_size(source) for source in self._traffic.streamed if source.files)

    def routes_taken(self) -> list[str]:
        """By the weights that stream."""
        taken = set(map(self._locker.route_of, self._traffic.streamed))
        return [route for route in ROUTES if route in taken]

    def finish_locking(self) -> None:
        self._locker.finish_locking()

    def disk_bytes(self) -> int:
        on_disk = (source for source in self._traffic.streamed if self._tiers.get(source) is Tier.DISK)
        return sum(source.nbytes - source.private_bytes for source in on_disk)

    def tier_of(self, weight: Weight) -> Tier:
        """Safe from any thread. A weight that has no file is held as surely as a locked one."""
        source = weight.form.sources[0]
        return Tier.LOCKED if 2 * source.private_bytes > source.nbytes else self._tiers.get(source, Tier.DISK)

    def lockable_without_budget(self) -> int:
        """What the system would let this model lock for its weights."""
        by_others = locked_by_all_models() - self.locked_bytes
        return max(0, self.share.of_all_models()[1] - by_others - self.room().staging_bytes) * self._may_lock

    def prepare(self, traffic: Traffic) -> None:
        """Start reading what the coming step needs first."""
        changed, self._traffic = traffic != self._traffic, traffic
        is_due = time.monotonic() > self._read_at + SECONDS_BETWEEN_READINGS
        if is_due or not self._is_in_run:
            changed |= self._locker.retry_direct()
        self._is_in_run = True
        if changed or (is_due and (traffic.order or traffic.on_demand)):
            self._read_at = time.monotonic()
            pressure.look(sparing=self)
            pressure.displace(self, self._lacking_bytes)
            self._plan(changed, idle=False)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        self._is_stepping = True
        try:
            yield
        except BaseException:
            self._locker.cancel_waiting()  # Or a cancelled run would go on reading the whole file.
            raise
        finally:
            self._is_stepping = False

    def fit_budget(self) -> None:
        """Plan again, and return once no more is held than the plan allows."""
        self._read_at = -math.inf
        self._plan(traffic_changed=False, idle=True)
        self._locker.finish_unlocking()

    def give_way(self) -> bool:
        """Unlock RAM after the device has run out of memory. False means that there was none to give.

        Only on Windows does locked RAM take room that the driver needs for VRAM. Idle models pay first.
        """
        if self._backend.adapter is None:
            return False
        before = locked_by_all_models()
        pressure.take_from_idle(sparing=self)
        if locked_by_all_models() < before:
            return True
        locked = [source for source in self._tiers if self._locker.pieces(source) is not None]
        if locked:
            self.share.locking_ceiling = sum(map(locked_size, locked)) // 2
            self.fit_budget()
        return bool(locked)

    def is_ready(self, weight: Weight) -> bool:
        """Whether `send` would not wait for a reader."""
        stager = self._stager
        return stager is None or all(self._locker.pieces(each) or stager.is_ready(each) for each in weight.form.sources)

    def send(self, weight: Weight, target: torch.Tensor, after: Sequence[Event], timed: bool) -> Transfer:
        """Enqueue the copy of a weight's wire into device memory."""
        if self._overlaps:
            return self._enqueue(weight, target, after, timed)
        transfer = self._enqueue(weight, target, [*after, self._backend.record_event()], timed)
        transfer.finished.synchronize()
        return transfer

    def _enqueue(self, weight: Weight, target: torch.Tensor, after: Sequence[Event], timed: bool) -> Transfer:
        self._backend.push_range(weight.copy_label)
        try:
            if (
                self._stager is None
                and len(weight.form.sources) == 1
                and (locked := self._locker.pieces(weight.form.sources[0]))
            ):
                return self._backend.copy(target, locked, after, timed)
            transfers: list[Transfer] = []
            unstaged: list[Piece] = []
            for source in weight.form.sources:
                locked = self._locker.pieces(source)
                if locked is None and self._stager is not None:
                    transfers += self._stager.send(source, target, () if transfers else after, timed)
                else:
                    unstaged += locked or source.sound_pieces()
                self._locker.start(source)
            if unstaged or not transfers:
                transfers.append(self._backend.copy(target, unstaged, () if transfers else after, timed))
            if self._stager is not None:
                self._stager.read_ahead()
            return Transfer(transfers[0].started, transfers[-1].finished)
        finally:
            self._backend.pop_range()

    def end_run(self) -> None:
        """Keep what the next run will stream, and no staging ring that it would not use."""
        self._locker.forget_refusals()
        self.share.locking_ceiling = sys.maxsize
        self._is_in_run = False
        self._traffic = self._traffic._replace(order=self._traffic.streamed, in_order=False)
        if all(self._locker.pieces(source) is not None for source in self._tiers):
            self._resize_staging(0)

    def readings_ahead(self, by_rank: Sequence[Weight]) -> list[read_ahead.Reading]:
        """From any thread: those that bring an idle model's share into RAM."""
        readings: list[read_ahead.Reading] = []

        def find() -> None:
            sources = [source for weight in reversed(by_rank) for source in weight.form.sources]
            readings.extend(self._file_cache.readings(self._choose(Traffic(streamed=sources), self.room())))

        self._if_idle(find)
        return readings

    def release(self) -> None:
        self._traffic, self._file_cache = Traffic(), FileCache()
        self.fit_budget()

    def relieve(self) -> bool:
        self._if_idle(self.fit_budget)
        return self._holds_ram

    def give_up(self) -> None:
        self._if_idle(self.release)

    def _if_idle(self, action: Callable[[], None]) -> None:
        # The lock alone does not tell: a model may run inside another's forward, on the same thread.
        if self._lock.acquire(blocking=False):
            try:
                if not self._is_stepping:
                    action()
            finally:
                self._lock.release()

    def _lacking_bytes(self) -> int:
        """What the budget would let this model lock, and the system does not."""
        room, traffic = self.room(), self._traffic
        streamed = sum(map(locked_size, [*traffic.streamed, *traffic.on_demand])) * self._may_lock
        return min(streamed, room.budgeted_bytes, self.share.planned.lockable_bytes) - max(0, room.lockable_bytes)

    def _plan(self, traffic_changed: bool, idle: bool) -> None:
        room, traffic = self.room(), self._traffic
        by_rank, sent = [*traffic.streamed, *traffic.on_demand], [*traffic.order, *traffic.on_demand]
        places = self._choose(traffic, room)
        tiers = {source: places[source] for source in by_rank}
        changed, self._tiers = traffic_changed or tiers != self._tiers, tiers
        self._locker.want(dict.fromkeys(source for source in sent if tiers.get(source) is Tier.LOCKED))
        staging = room.staging_bytes if any(self._locker.pieces(source) is None for source in sent) else 0
        changed |= self._resize_staging(min(staging, self.staging_bytes) if idle else staging)
        if self._holds_ram:
            pressure.watch(self)
        uncached, stale = self._file_cache.follow(places, tiers, sent if self._is_in_run else ())
        if stale:
            self._locker.after_unlocking(functools.partial(drop_from_cache, stale))
        changed, self._uncached = changed or uncached != self._uncached, uncached
        if changed and self._stager is not None:
            self._stager.follow(traffic.order, tiers, uncached, traffic.in_order)

    def _choose(self, traffic: Traffic, room: Room) -> dict[Source, Tier]:
        """The kept part is chosen first, so that it is the same with a passing part and without."""
        lockable_bytes = room.lockable_bytes * self._may_lock
        sizes = {each: Streamed(None, each.nbytes - each.private_bytes) for each in traffic.residents}
        streamed = (*traffic.streamed, *traffic.on_demand)
        sizes = {each: Streamed(locked_size(each), each.nbytes - each.private_bytes) for each in streamed} | sizes
        kept_bytes = min(room.ram_bytes, self.share.planned.kept_bytes)
        tiers = dict(zip(sizes, choose_tiers([*sizes.values()], lockable_bytes, kept_bytes), strict=True))
        if (passing_bytes := min(self.share.planned.passing_bytes, room.ram_bytes - kept_bytes)) > 0:
            wanted = {*streamed, *traffic.order}
            others = [each for each, tier in tiers.items() if tier is Tier.DISK and each in wanted]
            lockable_bytes -= sum(locked_size(each) for each, tier in tiers.items() if tier is Tier.LOCKED)
            passing_bytes += max(0, kept_bytes) - ram_taken(sizes.values(), tiers.values())  # Too little for a weight.
            chosen = choose_tiers([sizes[each] for each in others], lockable_bytes, passing_bytes)
            tiers.update(zip(others, chosen, strict=True))
        return tiers

    def _resize_staging(self, nbytes: int) -> bool:
        if nbytes == self.staging_bytes:
            return False
        if self._stager is not None:
            self._stager.close()
            self._stager = None
        if nbytes:
            self._stager = Stager(self._locks, nbytes, self._locker.pieces)
        return True
