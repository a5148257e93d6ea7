"""Rank 0 leads: before each call on its trainer, it orders the other ranks to make the same call."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import structlog

from millrace_learner.algorithms.examples import TrainingExample
from millrace_learner.autoconfig.memory import return_memory
from millrace_learner.checkpoint.checkpoints import Start, TrainerSnapshot
from millrace_learner.data.packing import Pack
from millrace_learner.data.random_adapter import RandomAdapter
from millrace_learner.distributed.heartbeat import Heartbeat
from millrace_learner.distributed.launch import RankPlace, RanksLost, SharedFailure
from millrace_learner.distributed.ranks import join
from millrace_learner.distributed.start_files import share_start
from millrace_learner.training.trainer import Trainer
from millrace_schemas.codec import Stored, from_msgpack, to_msgpack
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.records.job_progress import Phase
from millrace_schemas.records.stored import Checksum
from millrace_services.storage.blobs import Content
from millrace_services.storage.checksums import Hasher
from millrace_services.storage.own_folder import scratch_folder

log = structlog.get_logger()


class Order(Stored):
    call: Literal[
        "load",
        "begin",
        "update",
        "logprobs",
        "reset_optimizer",
        "drop_momentum",
        "snapshot",
        "optimizer",
        "close",
        "wait",
    ]
    base_model: str = ""
    train: dict[str, Any] = {}
    examples: list[TrainingExample] = []
    phase: Phase = "rl"
    pack_tokens: int = 0
    packs: list[Pack] = []
    adapter: RandomAdapter | None = None


class Lockstep:
    """The ranks of one learner, which train one job at a time. Build and use it from one thread."""

    def __init__(self, place: RankPlace, cores_folder: Path) -> None:
        self.ranks, self.cores_folder = join(place), cores_folder
        self.heartbeat = Heartbeat(place)
        self._followed: Trainer | None = None

    @contextlib.contextmanager
    def leading(self, order: Order) -> Iterator[None]:
        """Around rank 0's own share of the order."""
        if failure := self.heartbeat.failure or self.heartbeat.own.failure:
            raise RanksLost(failure)
        with self._reporting():
            self.ranks.broadcast(to_msgpack(order))
            yield

    def keep_waiting(self) -> None:
        """A follower's wait for an order has a deadline, which this renews."""
        with contextlib.suppress(RanksLost), self.leading(Order("wait")):
            pass

    def follow(self) -> None:
        """Returns only when the ranks are lost."""
        with contextlib.suppress(RanksLost):
            while True:
                with contextlib.suppress(SharedFailure), self._reporting():  # rank 0 tells the user
                    self._obey(from_msgpack(self.ranks.broadcast(), Order))

    def _obey(self, order: Order) -> None:
        match order.call, self._followed:
            case "load", _:
                return_memory()  # of a load that failed
                train, start = TrainSpec.model_validate(order.train), share_start(Start(), self.ranks)
                self._followed = Trainer(order.base_model, train, start, self.cores_folder, self.ranks)
            case "begin", Trainer() as trainer:
                trainer.pack_tokens = order.pack_tokens
                trainer.begin(order.examples, order.phase)
            case "update", Trainer() as trainer:
                trainer.pack_tokens = order.pack_tokens
                trainer.update(order.examples, order.phase)
            case "logprobs", Trainer() as trainer:
                trainer.logprobs(order.packs, order.adapter)  # under ZeRO 3, a pass needs every rank
            case "reset_optimizer", Trainer() as trainer:
                trainer.reset_optimizer()
            case "drop_momentum", Trainer() as trainer:
                trainer.drop_momentum()
            case "snapshot", Trainer() as trainer:
                for content in trainer.snapshot().files.values():
                    if isinstance(content, Iterator):
                        deque(content, 0)  # reading it is what gathers each tensor
            case "optimizer", Trainer() as trainer:
                deque(trainer.snapshot().optimizer, 0)
            case "close", Trainer() as trainer:
                self._followed = None
                trainer.close()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except SharedFailure:
            raise
        except Exception as error:
            log.exception("this rank fell out of step", rank=self.ranks.place.rank)
            self.heartbeat.own.failure = failure = self.ranks.failure(error)
            raise RanksLost(failure) from error


class LeadingTrainer(Trainer):
    def __init__(self, base_model: str, train: TrainSpec, start: Start, lockstep: Lockstep) -> None:
        self._leading, ranks = lockstep.leading, lockstep.ranks
        self._spool = scratch_folder()
        with self._leading(Order("load", base_model, train.model_dump())):
            super().__init__(base_model, train, share_start(start, ranks), lockstep.cores_folder, ranks)

    def begin(self, examples: list[TrainingExample], phase: Phase) -> None:
        with self._leading(Order("begin", examples=examples, phase=phase, pack_tokens=self.pack_tokens)):
            super().begin(examples, phase)

    def update(self, examples: list[TrainingExample], phase: Phase = "rl") -> dict[str, float] | None:
        with self._leading(Order("update", examples=examples, phase=phase, pack_tokens=self.pack_tokens)):
            return super().update(examples, phase)

    def logprobs(self, packs: list[Pack], adapter: RandomAdapter | None = None) -> list[float]:
        with self._leading(Order("logprobs", packs=packs, adapter=adapter)):
            return super().logprobs(packs, adapter)

    def reset_optimizer(self) -> None:
        with self._leading(Order("reset_optimizer")):
            super().reset_optimizer()

    def drop_momentum(self) -> None:
        with self._leading(Order("drop_momentum")):
            super().drop_momentum()

    def snapshot(self) -> TrainerSnapshot:
        """By way of the disk: a slow store must not hold the ranks in a collective."""
        with self._leading(Order("snapshot")):
            snapshot, sums = super().snapshot(), dict[Path, Checksum]()
            files = {name: self._spooled(name, content, sums) for name, content in snapshot.files.items()}
            return TrainerSnapshot(files, self._gathered(snapshot.optimizer), sums)

    def _gathered(self, optimizer: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
        """Whoever begins to read it must read all of it."""
        with self._leading(Order("optimizer")):
            yield from optimizer

    def close(self) -> None:
        self._spool.cleanup()
        with self._leading(Order("close")):
            super().close()

    def _spooled(self, name: str, content: Content, checksums: dict[Path, Checksum]) -> Content:
        if not isinstance(content, Iterator):
            return content
        path, hasher = Path(self._spool.name, name), Hasher()
        with path.open("wb") as file:
            file.writelines(hasher.passing(content))
        checksums[path] = hasher.checksum
        return path
