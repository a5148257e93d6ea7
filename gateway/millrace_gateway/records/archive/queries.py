"""What readers ask of the archive. They raise Unavailable while the store is away, and need no broker."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Collection, Sequence
from typing import NamedTuple

from millrace_gateway.records.archive.entries import Remarks, key_of
from millrace_gateway.records.archive.reader import Archive
from millrace_schemas.api.inspection import LivePoint
from millrace_schemas.api.traffic import Inferred, ModelTraffic, VersionTraffic
from millrace_schemas.codec import from_msgpack
from millrace_schemas.messages.groups import Message
from millrace_schemas.records.traffic import END, Call, Capture, Cursor, Order, Outcomes, RatedCapture

RECENT_FEEDBACK = 1000
PAGE_CALLS = 200
SPANS = 48
_OF_MODEL = "FROM rated_calls WHERE model = $model"
_WITH_INFERRED = "FROM inferred_calls WHERE model = $model"
_KEYS = "key IN (SELECT unnest($keys::TEXT[]))"
# A canary draws a tool loop that the app did not name by its user, who must therefore count once.
_UNIT = """coalesce(if(episode LIKE 'episode:loop-%', "user", NULL), episode, "user", key)"""
# A reply is read about once from the user's next message, and once for each comment on a bad rating.
_UNREAD = """
WITH later AS (
    FROM calls WHERE model = $model AND follows NOTNULL AND position >= $start AND position < $stop
),
words AS (
    SELECT c.position AS about, n.position AS place, 'next-' || c.key AS id, n.key AS source, n.received
    FROM later n ASOF JOIN (FROM calls WHERE model = $model AND exchange IN (SELECT follows FROM later)) c
    ON n.follows = c.exchange AND n.time >= c.time
    UNION ALL
    -- An episode's comment is about the last reply that its sender can have seen.
    SELECT arg_max(c.position, (c.time <= f.received, c.time)), f.position, 'comment-' || f.id,
        f.target, f.received
    FROM rated_calls c JOIN feedback f ON f.position = c.comment
    WHERE c.model = $model AND c.reward NOTNULL AND c.exchange NOTNULL
        AND f.position >= $start AND f.position < $stop
    GROUP BY f.position, f.id, f.target, f.received
),
unread AS (
    SELECT words.*, coalesce(c."user", c.episode, c.key) AS sender
    FROM words ANTI JOIN feedback f ON f.id = words.id JOIN rated_calls c ON c.position = about
    WHERE c.corrected ISNULL AND coalesce(c.reward < $good, true)
    QUALIFY place = min(place) OVER (PARTITION BY words.id)
)
SELECT about, place, NULL, id, source, received FROM unread
QUALIFY row_number() OVER (PARTITION BY sender ORDER BY place DESC) <= $most
ORDER BY place DESC LIMIT $limit"""


class ArchivedCall(NamedTuple):
    position: int
    capture: Capture
    reward: float | None
    correction: Message | None
    comment: str | None
    is_copy: bool  # another model had it first
    inferred: list[Inferred]


class UnreadWords(NamedTuple):
    id: str  # that the inferred feedback is to have
    about: Capture
    text: str
    is_comment: bool  # or else the user's next message
    source: str
    received: float


class Queries:
    def __init__(self, archive: Archive) -> None:
        self.archive = archive

    async def calls(
        self,
        model: str,
        order: Order,
        after: Cursor,
        limit: int,
        back_from: Cursor | None = None,
        inferred: bool = False,
    ) -> list[Call]:
        """Oldest first, or newest first from just before `back_from`. Failed calls are left out."""
        direction = "DESC" if back_from else "ASC"
        choice = f"""{order} BETWEEN $place AND $last AND ({order}, position) > ($place, $position)
            AND ({order}, position) < ($last, $end) ORDER BY {order} {direction}, position {direction}"""
        span = dict(zip(("place", "position", "last", "end"), (*after, *(back_from or END)), strict=True))
        return await self._calls(order, choice, inferred, model=model, limit=limit, **span)

    async def next_position(self) -> int:
        """That the next entry will have."""
        return (await self.archive.ask(lambda index: None))[1].next_position

    async def unread_words(
        self, model: str, good_reward: float, most: int, limit: int, among: range
    ) -> list[UnreadWords]:
        """At those positions, newest first, `most` a sender. Liked and corrected replies are left out."""
        rows, bodies = await self.archive.rows_with_bodies(
            _UNREAD, model=model, good=good_reward, most=most, limit=limit, start=among.start, stop=among.stop
        )

        def decode(about: int, place: int, _: None, id: str, source: str, received: float) -> UnreadWords:
            if is_comment := id.startswith("comment"):
                text = from_msgpack(bodies[place], Remarks).comment
            else:
                text = from_msgpack(bodies[place], Capture).messages[-1].get("content")
            capture = from_msgpack(bodies[about], Capture)
            return UnreadWords(id, capture, text or "", is_comment, source, received)

        return await asyncio.to_thread(lambda: [decode(*row) for row in rows])

    async def held_out(self, model: str, below: str, limit: int, good_reward: float | None) -> list[Call]:
        """Newest first, one for each fingerprint that sorts below `below`; failed calls are left out.

        With `good_reward`, only calls that have a correction, or a whole reply rated that or higher.
        """
        choice = """fingerprint < $below
            AND ($good IS NULL OR corrected NOTNULL OR replied AND reward >= $good)
            QUALIFY position = max(position) OVER (PARTITION BY fingerprint) ORDER BY position DESC"""
        return await self._calls(
            "captured", choice, False, model=model, below=below, good=good_reward, limit=limit
        )

    async def disliked(self, model: str, ids: Collection[str], good_reward: float) -> set[str]:
        """Those of the calls that have been corrected, or rated below `good_reward`."""
        sql = f"SELECT id {_OF_MODEL} AND {_KEYS} AND (reward < $good OR corrected NOTNULL)"
        rows = await self.archive.rows(sql, model=model, keys=await _keys(ids), good=good_reward)
        return {id for (id,) in rows}

    async def feedback_delays(self, model: str) -> list[float]:
        """The seconds from a served call to its first rating, and to its first correction, for the latest."""
        sql = f"""SELECT unnest(list_concat(max_by(rated_time - time, rated, {RECENT_FEEDBACK}),
                max_by(corrected_time - time, corrected, {RECENT_FEEDBACK})))
            {_WITH_INFERRED} AND version != ''
        """
        return [delay for (delay,) in await self.archive.rows(sql, model=model)]

    async def outcomes(self, model: str, since: float, until: float | None = None) -> dict[str, Outcomes]:
        """By version, over the calls made in that time."""
        sql = f"""SELECT version, sum(calls), sum(errors),
                list(mean ORDER BY rated, first) FILTER (mean NOTNULL)
            FROM (
                SELECT version, count(*) AS calls, count_if(failed) AS errors, avg(reward) AS mean,
                    min(rated) AS rated, min(position) FILTER (reward NOTNULL) AS first
                {_OF_MODEL} AND time >= $since AND time < $until
                GROUP BY version, if(reward NOTNULL, {_UNIT}, NULL)
            ) GROUP BY version"""
        rows = await self.archive.rows(
            sql, model=model, since=since, until=math.inf if until is None else until
        )
        return {version: Outcomes(calls, errors, list(means or ())) for version, calls, errors, means in rows}

    async def count(self, model: str, order: Order, since: float) -> int:
        """Calls that were captured, first rated or first corrected after that time."""
        sql = f"SELECT count(*) {_OF_MODEL} AND NOT failed AND {order}_time > $since"
        return int((await self.archive.rows(sql, model=model, since=since))[0][0])

    async def totals(self) -> list[ModelTraffic]:
        sql = """SELECT model, version, count(*), count_if(failed), count(rated), count(corrected),
                avg(reward), count(with_inferred)
            FROM rated_calls LEFT JOIN (
                SELECT position AS with_inferred FROM inferred_calls
                WHERE reward_inferred OR correction_inferred
            ) ON with_inferred = position GROUP BY model, version ORDER BY model, min(position)"""
        versions: dict[str, list[VersionTraffic]] = {}
        for model, *row in await self.archive.rows(sql):
            view = VersionTraffic(**dict(zip(VersionTraffic.model_fields, row, strict=True)))
            versions.setdefault(model, []).append(view)
        return [ModelTraffic.of(model, each) for model, each in versions.items()]

    async def live_points(self, model: str, hours: int) -> list[LivePoint]:
        """Each version's calls and ratings over the last hours, in equal spans of time."""
        span = hours * 3600 / SPANS
        since = (time.time() // span + 1 - SPANS) * span
        sql = f"""SELECT $since + floor((time - $since) / $span) * $span AS start, version,
                count(*), count(reward), avg(reward), stddev_samp(reward) / sqrt(count(reward))
            {_OF_MODEL} AND time >= $since AND time < $until
            GROUP BY start, version ORDER BY start, min(position)"""
        rows = await self.archive.rows(sql, model=model, since=since, span=span, until=since + span * SPANS)
        return [LivePoint(**dict(zip(LivePoint.model_fields, row, strict=True))) for row in rows]

    async def models_of(self, key: str) -> dict[str, int]:
        """How many calls of each model have the key as their own, their user's or their episode's."""
        sql = (
            """SELECT model, count(*) FROM calls WHERE $key IN (key, "user", alias, episode) GROUP BY model"""
        )
        return dict((await self.archive.ask(lambda index: index.run(sql, key=key)))[0])

    async def read(self, model: str, ids: Sequence[str], inferred: bool = False) -> dict[str, RatedCapture]:
        """With the latest feedback. Deleted ones are missing."""
        return {
            call.capture.id: RatedCapture(
                call.capture,
                call.reward if inferred or "reward" not in call.inferred else None,
                call.correction if inferred or "correction" not in call.inferred else None,
            )
            for call in await self.by_id(model, ids)
        }

    async def by_id(self, model: str | None, ids: Sequence[str]) -> list[ArchivedCall]:
        return await self._archived(_KEYS, "ASC", model=model, keys=await _keys(ids))

    async def page(
        self,
        model: str | None,
        after: int | None,
        newest_first: bool,
        limit: int,
        where: str = "",
        **parameters: object,
    ) -> list[ArchivedCall]:
        """The calls that follow a position, failed ones too. `where` is SQL about `inferred_calls`."""
        beyond, direction = ("<", "DESC") if newest_first else (">", "ASC")
        choice = f"($after IS NULL OR position {beyond} $after) ORDER BY position {direction} LIMIT $limit"
        if where:
            choice = f"position IN (SELECT position FROM inferred_calls WHERE {where}) AND {choice}"
        return await self._archived(choice, direction, model=model, after=after, limit=limit, **parameters)

    async def pages(
        self, model: str | None, after: int | None = None, newest_first: bool = False
    ) -> AsyncIterator[list[ArchivedCall]]:
        """A call that several models hold comes once."""
        while page := await self.page(model, after, newest_first, PAGE_CALLS):
            yield [call for call in page if model or not call.is_copy]
            if len(page) < PAGE_CALLS:  # or live traffic would keep it going for ever
                return
            after = page[-1].position

    async def _calls(self, order: Order, choice: str, inferred: bool, **parameters: object) -> list[Call]:
        sql = f"""SELECT id, ({order}, position), time, version, fingerprint, coalesce("user", episode),
            replied, reward, corrected NOTNULL, {"reward_inferred" if inferred else "false"}
            {_WITH_INFERRED if inferred else _OF_MODEL}
            AND NOT failed AND {choice} LIMIT $limit"""
        rows = await self.archive.rows(sql, **parameters)
        return [Call(**dict(zip(Call.__struct_fields__, row, strict=True))) for row in rows]

    async def _archived(self, choice: str, direction: str, **parameters: object) -> list[ArchivedCall]:
        sql = f"""SELECT position, correction, comment, reward,
                position > (SELECT min(position) FROM calls WHERE key = found.key),
                list_where(['reward', 'correction'], [reward_inferred, correction_inferred])
            FROM inferred_calls found WHERE position IN (
                SELECT position FROM calls WHERE ($model IS NULL OR model = $model) AND {choice}
            ) ORDER BY position {direction}"""
        rows, bodies = await self.archive.rows_with_bodies(sql, **parameters)

        def remarks(position: int | None) -> Remarks:
            return Remarks() if position is None else from_msgpack(bodies[position], Remarks)

        def decode(
            position: int,
            correction: int,
            comment: int,
            reward: float,
            is_copy: bool,
            inferred: list[Inferred],
        ) -> ArchivedCall:
            texts = remarks(correction).correction, remarks(comment).comment
            return ArchivedCall(
                position, from_msgpack(bodies[position], Capture), reward, *texts, is_copy, inferred
            )

        return await asyncio.to_thread(lambda: [decode(*row) for row in rows])


async def _keys(ids: Collection[str]) -> tuple[str, ...]:
    return await asyncio.to_thread(lambda: tuple(key_of("call", id) for id in ids))
