"""As the leader: which snapshots are whole, and which to keep, copy, save or call for.

None of this is in the record, so it goes on while the store is out. A new leader works it out
again from the nodes' reports. If it errs or is late, a snapshot is missed; a wrong one cannot be
restored, since the ranks check for themselves that theirs is whole.
"""

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from elasticd.agent.core import saving
from elasticd.agent.core.record import Job, Stamp
from elasticd.agent.core.rescue import RescueScheduler
from elasticd.agent.core.stock import (
    Call,
    Census,
    Copy,
    Directive,
    Key,
    RescueRequest,
    Series,
    Stock,
)

HOLD_S = 2.0  # for all ranks to answer a call
_CALL_AGAIN_S = 30.0
_COPY_AGAIN_S, _ARRIVAL_S = 5.0, 2.0
_MAX_DIRECTORIES = 16
_LAST_TRIES = 2  # of a save that a node or the job is waiting for


@dataclass(frozen=True)
class Scene:
    job: Job
    stocks: Mapping[str, Stock]  # of every node that is present
    training: Collection[str]  # the nodes that have begun a live generation
    leavers: tuple[str, ...]

    @property
    def is_open(self) -> bool:
        """Does every rank have a Checkpointer?"""
        everyone = len(self.training) == self.job.size > 0
        return everyone and all(self.stocks[name].is_open for name in self.training)

    @property
    def is_stopping(self) -> bool:
        return bool(self.job.winding_down) or any(name in self.training for name in self.leavers)

    @property
    def is_resting(self) -> bool:
        """No further step is in sight, so the last one belongs on disk."""
        job = self.job
        return not job.live and bool(
            job.ending or job.paused or job.is_stop_requested or self.leavers
        )


class Ledger:
    def __init__(self, stamp: Stamp, now: float) -> None:
        # No two leaders of a job have a token in common, and a later one's are higher.
        term = int(stamp.lineage.partition("-")[0]) * 10**6 + stamp.epoch
        self._tokens = itertools.count(term * 10**9)
        self._saving = saving.Saving(self._tokens, now)
        self._rescue = RescueScheduler(self._tokens)
        self.wants_automatic_rescue = self.has_tried_automatic_rescue = False
        self.directive = self._last_sweep = Directive()
        self.wake_at = math.inf
        self.can_park = self.is_parked = False
        self._census = Census({})
        self._leavers: tuple[str, ...] = ()
        self._began_at = self._called_at = self._sent_at = now
        self._generations: set[int] = set()
        self._series_by_directory: dict[str, Series] = {}  # each with its newest step on disk
        self._later_stage: Series | None = None
        self._wants_save = False
        self._call: Call | None = None
        self._called_step: int | None = None
        self._call_at = self._copy_at = -math.inf  # not before
        self._copy: Copy | None = None
        self._copied: tuple[Key, tuple[str, ...]] | None = None
        self._senders: set[str] = set()
        self._failures_at_rest: int | None = None  # of saves, when the job came to rest

    @property
    def unsaved(self) -> Key | None:
        """The newest complete snapshot, if it is not in the checkpoint directory."""
        newest = self.directive.newest
        return None if newest is None or self._saving.has(newest) else newest

    @property
    def last_save_has_failed(self) -> bool:
        """Whether saves have failed repeatedly since the workers stopped. They are still tried."""
        if self._failures_at_rest is None:
            return False
        return self._saving.failures - self._failures_at_rest >= _LAST_TRIES

    def needs(self, leaver: str, job_goes_on: bool) -> bool:
        """Should that node stay, for the sake of what it has in memory?"""
        newest = self.directive.newest
        if newest is None or leaver not in self._census.holders[newest]:
            return False
        if self._census.copies(newest, without=self._leavers):
            return self.unsaved is not None and not (job_goes_on or self.last_save_has_failed)
        return self.unsaved is not None or self._copy is not None

    def want_rescue(self, request: RescueRequest) -> None:
        if self._rescue.submit(request) and request.min_step:
            self.want_save()  # for a snapshot of the next step

    def want_save(self) -> None:
        self._wants_save, self._call_at = True, -math.inf

    def review(self, scene: Scene, now: float) -> None:
        known = [self.directive.series, *(stock.series for stock in scene.stocks.values())]
        series = max(filter(None, known), key=lambda series: series.age, default=None)
        if series is None:
            return
        self.wake_at, self._leavers = math.inf, scene.leavers
        self._census = census = Census(scene.stocks)
        # A report may be older than the order to drop what it lists.
        copies = {
            k: census.copies(k) for k in sorted(census.holders) if not self._last_sweep.drops(k)
        }
        whole = [key for key in copies if copies[key] and not series.has_left(key)]
        series = self._series_to_follow(scene, series, whole)
        elsewhere = [key for key in whole if key.directory != series.directory]
        whole = [key for key in whole if key.directory == series.directory]
        newest = whole[-1] if whole else None
        self._saving.follow(series, scene.stocks, now)
        self._remember(series)
        self._follow_rest(scene, newest, now)
        self._plan_call(scene, series, newest, now)
        self._plan_copy(scene, newest, now)
        self._rescue.review(census, scene.stocks, newest, scene.is_open)
        if self._rescue.result and self._rescue.result.request.is_automatic:
            self.has_tried_automatic_rescue = True
        safe = next((key for key in reversed(whole) if copies[key] > 1), None)
        if safe and safe.step < (self._saving.durable_step or 0):
            safe = None
        active = [scene.stocks[name] for name in scene.training]
        slots = min((stock.slots for stock in active if stock.slots), default=None)
        keep = self._plan_slots(scene, whole, safe, slots, now)
        # After a restart, a script may pass through one Checkpointer on its way to the next.
        if slots != 1 and not any(series.has(key) and not key.final for key in whole):
            keep += tuple(key for key in elsewhere if key.generation < series.generation)[-1:]
        self.can_park = scene.is_open
        self.is_parked = scene.is_open and all(stock.is_parked for stock in active)
        self.directive = Directive(
            series=series,
            newest=newest,
            safe=safe,
            keep=keep,
            settled=_settled(scene, series),
            every=None if slots is None else 0 if slots == 1 else max(s.every for s in active),
            call=self._call,
            copy=self._copy,
            save=self._saving.order,
            durable_step=self._saving.durable_step,
            setback=self._saving.setback,
            called_step=self._called_step,
            rescue=self._rescue.order,
            rescue_result=self._rescue.result,
            wants_automatic_rescue=self.wants_automatic_rescue,
        )
        if self.directive.settled:
            self._last_sweep = self.directive
        self._wake(self._saving.retry_at, now)

    def _remember(self, series: Series) -> None:
        known = self._series_by_directory
        known.pop(series.directory, None)
        known[series.directory] = replace(series, disk_step=self._saving.durable_step)
        if len(known) > _MAX_DIRECTORIES:
            del known[next(iter(known))]

    def _series_to_follow(self, scene: Scene, newest: Series, whole: list[Key]) -> Series:
        """Returns the newest series, or a later stage that has an unsaved snapshot.

        After a restart, a script passes through its finished stages again. If the job stops
        meanwhile, the snapshot to save is that of the stage which the restart interrupted.
        """
        if not scene.is_resting:
            self._later_stage = None
        elif self._later_stage is None:
            earlier = [key for key in whole if key.generation < newest.generation]
            has_trained = any(newest.has(key) and key.step > (newest.start or 0) for key in whole)
            if earlier and earlier[-1].directory != newest.directory and not has_trained:
                stage = self._series_by_directory.get(earlier[-1].directory)
                if stage and earlier[-1].step > (stage.disk_step or 0):
                    self._later_stage = stage
        return self._later_stage or newest

    def _follow_rest(self, scene: Scene, newest: Key | None, now: float) -> None:
        if not scene.is_resting:
            self._failures_at_rest = None
        elif self._failures_at_rest is None:
            self._failures_at_rest, self._saving.retry_at = self._saving.failures, now
        else:
            self._saving.retry_at = min(self._saving.retry_at, now + 1)
        if newest and (scene.is_resting or (self._wants_save and not scene.is_open)):
            self._saving.settle_for(newest.step)
            self._wants_save = False

    def _plan_call(self, scene: Scene, series: Series, newest: Key | None, now: float) -> None:
        before = self.directive.series
        if before and before.age[:2] != series.age[:2]:  # another Checkpointer counts its own steps
            self._call = self._called_step = None
        if not scene.is_open:
            self._call = None
            return
        call, active = self._call, [scene.stocks[name] for name in scene.training]
        if call and call.step is None:
            answers = [s.holding[1] for s in active if s.holding and s.holding[0] == call.token]
            if len(answers) == len(active):
                self._call = call = replace(call, step=max(answers) + 1)
                self._called_step = call.step
                self._saving.owe(max(answers) + 1)
            elif not self._wake(self._called_at + HOLD_S, now):
                # Some rank or agent is held up. The others must not be.
                self._call, self._call_at, call = None, now + _CALL_AGAIN_S, None
                self._saving.owe(newest.step if newest else 0)
        if scene.is_stopping:
            if call is None or not call.stop:
                self._call, self._called_at = Call(next(self._tokens), stop=True), now
        elif call is None or call.step is not None:
            due_at = now if self._wants_save else self._next_save_at(series, now)
            reached = _settled(scene, series)
            is_open = call and not (reached and reached.step >= (call.step or 0))
            if not self._wake(max(due_at, self._call_at), now) and (
                self._wants_save or not is_open
            ):
                self._call, self._called_at = Call(next(self._tokens), stop=False), now
                self._wants_save = False

    def _next_save_at(self, series: Series, now: float) -> float:
        self._generations.add(series.generation)
        if series.period_s is None or self._saving.order:
            return math.inf
        watched = (now - self._began_at, len(self._generations) - 1)
        period_s = series.period_s or saving.period_s(self._saving.cost_s, *watched)
        last_call_at = self._called_at if self._call else -math.inf
        return max(self._saving.ordered_at, last_call_at) + period_s

    def _plan_copy(self, scene: Scene, newest: Key | None, now: float) -> None:
        if self._copy and self._is_over(self._copy, scene, now):
            self._copy = None
        stayers = len(scene.stocks) - len(scene.leavers)
        if self._copy or newest is None or self._copied == (newest, scene.leavers):
            return
        if scene.leavers:
            if not stayers or self._census.copies(newest, without=scene.leavers):
                return
        elif (
            stayers < 2
            or newest.generation != scene.job.generation
            or not all(stock.replicates for stock in scene.stocks.values())
            or self._wake(self._copy_at, now)
        ):
            return
        holders = self._census.holders[newest]
        self._senders = {*self._census.homes[newest], *(n for n in scene.leavers if n in holders)}
        self._copy = Copy(next(self._tokens), newest, scene.leavers)
        self._copied, self._sent_at = (newest, scene.leavers), now

    def _is_over(self, copy: Copy, scene: Scene, now: float) -> bool:
        if copy.leavers != scene.leavers or not self._senders <= scene.stocks.keys():
            return True
        outcomes = [scene.stocks[name].copied for name in self._senders]
        if not all(outcome and outcome.token == copy.token for outcome in outcomes):
            self._sent_at = now
            return False
        if any(outcome and outcome.error for outcome in outcomes):
            self._copy_at = now + _COPY_AGAIN_S
            return True
        # The receivers' reports may come after the senders'.
        has_arrived = self._census.copies(copy.key, without=copy.leavers) > (not copy.leavers)
        return has_arrived or not self._wake(self._sent_at + _ARRIVAL_S, now)

    def _plan_slots(
        self, scene: Scene, whole: list[Key], safe: Key | None, slots: int | None, now: float
    ) -> tuple[Key, ...]:
        """Returns what to keep. One slot is left for the next snapshot, unless these fill all."""

        def needed() -> set[Key]:
            order, copy = self._saving.order, self._copy
            keys = {order and order.key, copy and copy.key, safe}
            if whole and not (slots == 1 and self._is_spent(whole[-1])):
                keys.add(whole[-1])
            if scene.is_stopping and slots and len(keys - {None}) >= slots:
                last_step = self._call.step if self._call and self._call.stop else None
                has_room = whole and (slots > 1 or whole[-1].step >= (last_step or math.inf))
                keys = {order and order.key, whole[-1] if has_room else None}
            keys.add(self._rescue.order and self._rescue.order.key)
            return {key for key in keys if key}

        room = (slots or math.inf) - 1 - len(needed())
        queue = self._saving.plan(self._census, whole, int(min(room, 1000)), now)
        return tuple(sorted({*needed(), *queue}))

    def _is_spent(self, key: Key) -> bool:
        return key not in self._census.due or self._saving.has(key)

    def _wake(self, at: float, now: float) -> bool:
        """Is that still to come? Then the leader is woken for it."""
        if at > now:
            self.wake_at = min(self.wake_at, at)
        return at > now


def _settled(scene: Scene, series: Series) -> Key | None:
    """Between generations nothing is dropped: a node that has the missing parts may come back."""
    seen = [scene.stocks[name].seen for name in scene.training]
    if (
        not scene.is_open
        or series.start is None
        or not all(key and series.has(key) for key in seen)
    ):
        return None
    return min(filter(None, seen))
