"""The one thread on which a learner computes. Jobs queue for it, so each gets a step in its turn."""

import asyncio
import gc
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from millrace_learner.checkpoint.checkpoints import Start
from millrace_learner.distributed.launch import Failure, RankPlace, RanksLost
from millrace_schemas.config.train import TrainSpec
from millrace_services.chat.model_files import BUILDING_A_MODEL
from millrace_services.process.settings import Settings
from millrace_services.process.waiting import happened

if TYPE_CHECKING:  # torch is imported only once there is work, or there are other ranks
    from millrace_learner.loop.lockstep import Lockstep
    from millrace_learner.training.trainer import Trainer

T = TypeVar("T")
LOOK_SECONDS = 0.25
RENEW_SECONDS = 60
NOTICE_SECONDS = 1  # a few heartbeats
RECORD_SECONDS = 5  # for the job to note why the ranks were lost
LEAVE_SECONDS = 10  # on top of the drain


class Compute:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._thread = ThreadPoolExecutor(1, "learner")
        self._trainers: dict[str, Trainer] = {}
        self._lockstep: Lockstep | None = None
        self._beating: threading.Thread | None = None

    @property
    def failure(self) -> Failure | None:
        """Why the ranks are lost, if they are."""
        return (
            (self._lockstep.heartbeat.failure or self._lockstep.heartbeat.own.failure)
            if self._lockstep
            else None
        )

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.queue(work))

    def queue(self, work: Callable[[], T]) -> Future[T]:
        return self._thread.submit(work)

    def load(self, owner: str, base_model: str, train: TrainSpec, start: Start) -> "Trainer":
        """Call it through `run`."""
        from millrace_learner.loop.lockstep import LeadingTrainer
        from millrace_learner.training.trainer import Trainer

        with BUILDING_A_MODEL:
            self._trainers[owner] = (
                LeadingTrainer(base_model, train, start, self._lockstep)
                if self._lockstep
                else Trainer(base_model, train, start, self._settings.cores_path, guest=bool(self._trainers))
            )
        return self._trainers[owner]

    def free(self, owner: str) -> None:
        """Queued, so it follows a load that is still under way, and comes before the next."""

        def close() -> None:
            if trainer := self._trainers.pop(owner, None):
                trainer.close()
            else:
                gc.collect()  # what a failed load left

        self._thread.submit(close)

    async def join(self, place: RankPlace) -> None:
        def join() -> "Lockstep":
            from millrace_learner.loop.lockstep import Lockstep

            return Lockstep(place, self._settings.cores_path)

        self._lockstep = await self.run(join)
        grace = self._settings.drain_seconds + LEAVE_SECONDS
        self._beating = threading.Thread(target=self._lockstep.heartbeat.run, args=[grace], daemon=True)
        self._beating.start()

    async def lead(self, stopping: asyncio.Event) -> None:
        """Keeps idle ranks waiting, and sets `stopping` where a rank is told to stop, or is lost."""
        assert self._lockstep
        renew_at = 0.0
        while not (self.failure or self._lockstep.heartbeat.stopping or stopping.is_set()):
            if time.monotonic() > renew_at:
                self._thread.submit(self._lockstep.keep_waiting)
                renew_at = time.monotonic() + RENEW_SECONDS
            await asyncio.sleep(LOOK_SECONDS)
        if self.failure:
            await happened(stopping, RECORD_SECONDS)
        stopping.set()

    async def leave(self) -> None:
        """Lets the other ranks end."""
        assert self._lockstep and self._beating
        self._lockstep.heartbeat.own.leaving = True
        await asyncio.to_thread(self._beating.join, 2 * NOTICE_SECONDS)

    async def watch_ranks(self) -> None:
        """Never returns: it raises once the ranks are lost."""
        while not self.failure:
            await asyncio.sleep(LOOK_SECONDS if self._lockstep else RENEW_SECONDS)
        raise RanksLost(self.failure)

    async def is_whole(self) -> bool:
        """A launcher that sees a rank die sends SIGTERM to the rest, often before they know of the death."""
        await asyncio.sleep(NOTICE_SECONDS if self._lockstep else 0)
        return not self.failure
