"""Turns a model's traffic into its job's batches, one step each."""

import contextlib
import secrets
import time
from collections.abc import Collection
from itertools import takewhile

from msgspec import ValidationError, convert
from msgspec.structs import replace

from millrace_gateway.control.continuous import budget, late_feedback
from millrace_gateway.control.continuous.fed_batches import delete_fed, read_fed, read_picks, write_fed
from millrace_gateway.control.continuous.paths import (
    Way,
    assignment_of,
    baseline_for,
    dislikes_after,
    may_yet_be_rated,
    moving_baselines,
    open_ways,
    preference_of,
    rated_group,
    recent_versions,
)
from millrace_gateway.control.continuous.picking import Picker
from millrace_gateway.control.continuous.rated_turns import turn_of
from millrace_gateway.control.continuous.rewinding import promoted_step, rewind, rewind_cause
from millrace_gateway.records.archive.entries import fingerprint
from millrace_gateway.records.jobs.leased_job import HeldJob
from millrace_gateway.records.jobs.mixing import Mixer
from millrace_gateway.records.jobs.tied_tasks import TieStreaks
from millrace_gateway.records.models.decision_log import decide
from millrace_gateway.records.models.registry import Version
from millrace_gateway.records.traffic.service import Traffic
from millrace_schemas.config.capture import capture_needed, is_capturing
from millrace_schemas.messages.groups import Assignment, Group, Task, Ticket
from millrace_schemas.records.feed import FedBatch, Feed, Path, Picks, Repeats
from millrace_schemas.records.job import Job
from millrace_schemas.records.job_progress import PostedBatch
from millrace_schemas.records.projects import utc_date
from millrace_schemas.records.stored import ModelRecord
from millrace_schemas.records.traffic import END, START, Call, Cursor
from millrace_services.datasets.preferences import OTHER_PROMPT

BATCHES_AHEAD = 2
MOST_DISLIKED_BATCHES = 50  # by then the served replies are unlikely, and pushing on only does damage
PAGE = 1000
PAGES_AT_A_LOOK = 20  # so that a flood of unusable calls does not hold up the scheduler's other work
REPLAYS: tuple[Path, ...] = ("replay", "replay_corrected")
JUDGED: tuple[Path, ...] = (*REPLAYS, "tasks")


class Feeder:
    def __init__(self, held: HeldJob, traffic: Traffic, tested_on: list[Task]) -> None:
        assert held.spec.traffic
        self._held, self._traffic, self._spec = held, traffic, held.spec.traffic
        self._tested_on = {fingerprint(task.messages) for task in tested_on}
        for other in (task.fields[OTHER_PROMPT] for task in tested_on if OTHER_PROMPT in task.fields):
            with contextlib.suppress(ValidationError):  # a judge's pair has two prompts
                self._tested_on.add(fingerprint(convert(other, Task).messages))
        self._pickers: dict[Path, Picker] = {}
        self._streaks, self._inferred = TieStreaks(), self._spec.reader is not None
        self._picks, self._picked_up_to = Picks(), 0
        self._wait_seconds: float | None = None  # where an unrated reply is holding distillation up
        self._turns: list[Path] = ["corrections", "distil", "ratings", "replay", "replay_corrected"]
        self.waiting_for: str | None = None

    @property
    def _feed(self) -> Feed:
        assert self._held.job.feed
        return self._held.job.feed

    async def issue(self) -> list[Ticket]:
        """Counts the next batch, if one is ready and there is room for it, and gives its tickets."""
        model = await self._held.model()
        await self._rewind_if_due(model)
        await self._follow_picks()
        await self._undo_disliked(model)
        if self._feed.day.date < (date := utc_date()):
            await self._held.change(lambda job: budget.begin_day(job, date))
        job, self.waiting_for = self._held.job, None
        self._streaks.observe(job.ledger.pending, job.last_tied, job.step)
        ahead = min(BATCHES_AHEAD, self._held.spec.train.max_staleness + 1, job.last_step - job.step)
        if not job.groups_per_step or job.training_is_over or len(job.unsettled) >= ahead:
            return []
        if spent := budget.training_spent(job, self._spec.budget):
            self.waiting_for = budget.next_day(spent)
            return []
        no_judge = budget.judging_spent(job, self._spec.budget)
        closed = JUDGED if no_judge else ()
        ways = {
            path: way for path, way in open_ways(job, self._held.spec, model).items() if path not in closed
        }
        for path in [each for each in self._turns if each in ways]:
            if await self._fill(path, ways[path]):
                self._turns.append(self._turns.pop(self._turns.index(path)))
                return await self._issue_calls(path, model)
        for path in ("demonstrations", "tasks"):
            if path not in closed and (tickets := await self._issue_own(path)):
                return tickets
        self.waiting_for = self._shortfall(ways, no_judge)
        rated = await self._held.stage.state.models.get(name := self._held.spec.traffic_of)
        if not (rated and is_capturing(rated.capture)):
            self.waiting_for = f"{capture_needed(name)}; and for {self.waiting_for}"
        return []

    async def work(self, indexes: Collection[int]) -> list[Assignment | Group]:
        """What to send for these groups. Those whose capture is gone, or of no use, are settled here."""
        job, found = self._held.job, list[Assignment | Group]()
        for posted in job.unsettled:
            if wanted := [index for index in posted.indexes if index in indexes]:
                with contextlib.suppress(FileNotFoundError):  # settled once, by a write that the broker lost
                    batch = await read_fed(self._held.stage.blobs, job.id, posted.id)
                    found += await self._open(batch, {index - posted.first: index for index in wanted})
        if unusable := set(indexes) - {each.ticket.index for each in found}:
            await self._held.change(lambda job: job.ledger.cancel(unusable))
        return found

    async def _rewind_if_due(self, model: ModelRecord) -> None:
        if cause := rewind_cause(self._held.job, model):
            await self._held.change(lambda job: rewind(job, model) if rewind_cause(job, model) else None)
            await self._held.warn(f"{cause}, so training goes back to the weights that were promoted before.")

    async def _follow_picks(self) -> None:
        job = self._held.job
        if self._picked_up_to != self._feed.issued:
            self._picks, self._picked_up_to = await read_picks(self._held.stage.blobs, job), self._feed.issued
        if self._picks.rewound_at != job.rewound_at:
            kept = {id: step for id, step in self._picks.imitated.items() if step <= self._feed.rewound_to}
            self._picks.imitated, self._picks.rewound_at = kept, job.rewound_at

    async def _undo_disliked(self, model: ModelRecord) -> None:
        held, imitated, seen = self._held, self._picks.imitated, self._picks.rewound_at
        disliked, promoted = await self._disliked(imitated), promoted_step(held.job, model)
        if served := {id for id in disliked if imitated[id] <= promoted}:
            # Not rolled back: it won its trial, and one caller's rating must not take a model out of service.
            await held.warn(
                f"{held.job.version_name(promoted)} is promoted, and imitated {len(served)} of the replies "
                "that have since been rated bad or corrected. "
                f"`millrace models rollback {model.name}` goes back one promotion."
            )
            self._picks.imitated = {id: step for id, step in imitated.items() if id not in served}
        if undone := disliked - served:
            cause = f"{len(undone)} of the replies that were imitated have since been rated bad or corrected"
            for step in late_feedback.undone_candidates(held.job, model):
                await self._reject(Version(held.job, step), cause)
            model = await held.model()
            await held.change(lambda job: late_feedback.undo(job, model) if job.rewound_at == seen else None)
            await self._follow_picks()
            await held.warn(f"{cause}, so training goes back to the weights that were promoted before.")

    async def _reject(self, version: Version, cause: str) -> None:
        decision = version.decision("rejected", "job", cause)
        await decide(self._held.stage, decision, lambda now: late_feedback.is_candidate(now, version.number))

    async def _disliked(self, ids: Collection[str]) -> set[str]:
        return (
            await self._traffic.disliked(self._held.job.name, ids, self._spec.good_reward) if ids else set()
        )

    async def _past_feedback(self, calls: list[Call]) -> list[Call]:
        """Those before the first that may yet be rated, since a path's cursor never goes back."""
        seconds = self._spec.feedback_wait_seconds
        if seconds == "auto":
            seconds = late_feedback.wait_seconds(await self._traffic.feedback_delays(self._held.job.name))
        after = time.time() - seconds
        past = list(takewhile(lambda call: not may_yet_be_rated(call, self._spec, after), calls))
        self._wait_seconds = seconds if len(past) < len(calls) else None
        return past

    async def _fill(self, path: Path, way: Way) -> bool:
        cursor, kept = self._feed.cursors.get(path, START), self._picks.repeats.get(path)
        repeats = kept if kept and kept.cursor == cursor else Repeats(cursor)
        picker = self._pickers.get(path)
        if not picker or picker.start != (cursor, repeats.backlog):  # someone else has moved it
            picker = self._pickers[path] = Picker(self._spec, repeats, self._tested_on)
        await (self._oldest_first(picker, way) if path == "distil" else self._newest_first(path, picker, way))
        return len(picker.chosen) >= way.size

    async def _oldest_first(self, picker: Picker, way: Way) -> None:
        disliked = await self._disliked([each.id for each in picker.chosen])
        picker.chosen = [each for each in picker.chosen if each.id not in disliked]
        for _ in range(PAGES_AT_A_LOOK):
            calls = await self._past_feedback(await self._calls(way, picker.cursor, PAGE))
            picker.read(calls, way.wanted, way.size)
            if len(picker.chosen) >= way.size or len(calls) < PAGE:
                break

    async def _newest_first(self, path: Path, picker: Picker, way: Way) -> None:
        if newest := await self._calls(way, picker.cursor, 1, back_from=END):
            picker.skip_to(newest[0].cursor)
        for _ in range(PAGES_AT_A_LOOK):
            if len(picker.chosen) >= way.size or not picker.backlog:
                break
            after, before = picker.backlog[-1]
            calls = await self._calls(way, after, PAGE, back_from=before)
            picker.read(
                calls, way.wanted, way.size, lambda task: path in REPLAYS and self._streaks.sits_out(task)
            )
            if len(calls) < PAGE and (not calls or picker.backlog[-1][1] == calls[-1].cursor):
                picker.backlog.pop()

    async def _calls(
        self, way: Way, after: Cursor, limit: int, back_from: Cursor | None = None
    ) -> list[Call]:
        return await self._traffic.calls(
            self._held.spec.traffic_of, way.order, after, limit, back_from, self._inferred
        )

    async def _issue_calls(self, path: Path, model: ModelRecord) -> list[Ticket]:
        picker = self._pickers[path]
        calls, baseline = picker.take(), self._feed.baseline
        batch = FedBatch(path=path, items=[each.id for each in calls])
        picks = replace(self._picks, repeats=self._picks.repeats | {path: picker.repeats})
        if path == "ratings" and self._held.spec.train.learns_from == "rewards":
            rewards, good = [each.reward or 0.0 for each in calls], self._spec.good_reward
            averages, baseline = moving_baselines(rewards, baseline)
            batch.baselines = [baseline_for(*each, good) for each in zip(calls, averages, strict=True)]
            picks.dislikes = dislikes_after(
                picks.dislikes, rewards, good, promoted_step(self._held.job, model)
            )
            # Served greedily, a model tries no other reply, so these would tie with their average for ever.
            if 0 < picks.dislikes.batches <= MOST_DISLIKED_BATCHES:
                batch.baselines = [good] * len(rewards)
            elif picks.dislikes.batches == MOST_DISLIKED_BATCHES + 1:
                await self._held.warn(
                    f"Every reply in {MOST_DISLIKED_BATCHES} batches was disliked, and no version won, "
                    "so such batches no longer train. Send good ratings or corrections too, "
                    "or serve at a higher temperature."
                )
        if path == "distil":
            job = self._held.job
            picks.imitated = picks.imitated | dict.fromkeys(batch.items, job.step + len(job.unsettled) + 1)
        tickets = await self._count(batch, picks, picker.cursor, baseline)
        if path in REPLAYS:
            self._streaks.pending |= {
                each.index: call.fingerprint for each, call in zip(tickets, calls, strict=False)
            }
        return tickets

    async def _issue_own(self, path: Path) -> list[Ticket]:
        job = self._held.job
        tasks = self._held.sets.get(self._own_set(path))
        first = self._feed.cursors.get(path, START)[0] + 1
        if tasks is None or first >= len(tasks):
            return []
        mixer = Mixer(tasks.by_environment, {"": 1.0}, self._held.spec.train.seed)
        places = range(first, min(len(tasks), first + (job.groups_per_step or 1)))
        batch = FedBatch(path=path, items=[str(mixer.task_number(place)) for place in places])
        return await self._count(batch, self._picks, (places[-1], 0), self._feed.baseline)

    async def _count(
        self, batch: FedBatch, picks: Picks, cursor: Cursor, baseline: float | None
    ) -> list[Ticket]:
        """One compare-and-set issues the groups and moves the cursor, so no call is used twice or skipped."""
        blobs, before, id = self._held.stage.blobs, self._held.job, secrets.token_hex(8)
        seen = self._picked_up_to, self._feed.cursors.get(batch.path)
        await write_fed(blobs, before.id, id, batch, picks)

        def count(job: Job) -> None:
            if job.feed and (job.feed.issued, job.feed.cursors.get(batch.path)) == seen:
                job.feed.cursors[batch.path], job.feed.baseline = cursor, baseline
                job.feed.batches[batch.path] = job.feed.batches.get(batch.path, 0) + 1
                job.feed.issued += 1
                job.posted = [*job.unsettled, PostedBatch(id, job.ledger.issued, len(batch.items))]
                job.ledger.issue_up_to(job.ledger.issued + len(batch.items))

        await self._held.change(count)
        kept = {each.id: each for each in self._held.job.posted}
        for unused in {id, *(each.id for each in before.posted)} - set(kept):
            await delete_fed(blobs, before.id, unused)
        return [Ticket(before.id, index) for index in kept[id].indexes] if id in kept else []

    async def _open(self, batch: FedBatch, indexes: dict[int, int]) -> list[Assignment | Group]:
        """`indexes` gives the group's index for each wanted place in the batch."""
        job, path = self._held.job, batch.path
        tickets = {place: Ticket(job.id, index) for place, index in indexes.items()}
        if path in ("demonstrations", "tasks"):
            tasks, shown = self._held.sets[self._own_set(path)], path == "demonstrations"
            own = {ticket: await tasks.get(int(batch.items[place])) for place, ticket in tickets.items()}
            return [
                Assignment(ticket=ticket, task=task, demonstration=shown)
                for ticket, task in own.items()
                if fingerprint(task.messages[:-1] if shown else task.messages) not in self._tested_on
            ]
        captures = await self._traffic.read(
            self._held.spec.traffic_of, [batch.items[place] for place in tickets], self._inferred
        )
        recent = recent_versions(job, self._held.spec, await self._held.model())
        made: list[Assignment | Group | None] = []
        for place, ticket in tickets.items():
            rated = captures.get(batch.items[place])
            if rated and self._held.spec.train.learns_from == "preferences":
                made.append(preference_of(ticket, rated, self._held.spec))
            elif rated and path != "ratings":
                made.append(assignment_of(path, ticket, rated, self._spec))
            elif rated and rated.reward is not None and rated.capture.version in recent:
                turn = await turn_of(rated.capture, job.versions[0])
                made.append(rated_group(ticket, rated, turn, batch.baselines[place], job) if turn else None)
        return [each for each in made if each]

    def _own_set(self, path: Path) -> str:
        job = self._held.job
        return job.train_tasks if path == "tasks" else job.demonstrations or ""

    def _shortfall(self, ways: dict[Path, Way], no_judge: str | None) -> str:
        pickers = {path: self._pickers[path] for path in ways}
        waits = f" that are rated or {self._wait_seconds:.0f} s old" if self._wait_seconds else ""
        wishes = [
            f"{way.size - len(pickers[path].chosen)} more {way.noun}{waits * (path == 'distil')}"
            for path, way in ways.items()
            if path != "distil"
            or waits
            or pickers[path].chosen
            or ("replay" not in ways and self._spec.replay)
        ]
        crowded = any(each.crowded_out for each in pickers.values())
        choices = [
            "traffic: " + " or ".join(dict.fromkeys(wishes)) + " from other users (max_user_share)" * crowded
        ]
        return (
            ", or ".join(choices * bool(wishes) + ([budget.next_day(no_judge)] if no_judge else []))
            or "traffic"
        )
