"""How often each RULER mode puts the right desk above a wrong one, on held-out triage messages.

    python benchmarks/judge_ranking.py --data DIR --groups 40

DIR holds job.toml, and eval.csv with the columns `text` and `desk`. Each group has one attempt for each desk.
Ties count half, so a judge that knows nothing gets 0.5.
"""

import argparse
import asyncio
import csv
import json
import random
import statistics
import sys
import time
import tomllib
from pathlib import Path

import msgspec

from millrace.stack.session import local_stack
from millrace_judge.panel import Panel
from millrace_judge.venue import Venue
from millrace_schemas.messages import Group, Task, Ticket, Trajectory
from millrace_schemas.reward_spec import DEFAULT_JUDGE, RulerReward
from millrace_services.settings import Settings
from millrace_services.stage import Stage

RUBRIC = """\
The correct reply is the one word that names the text's topic.
"My new card has not arrived" is card. "I forgot my PIN" is card.
"The money I sent has not arrived" is transfer. "Why was I charged for a transfer?" is transfer.
"The ATM gave me too little" is cash. "Why was I charged for a withdrawal?" is cash.
"How do I verify my identity?" is account. "I want to change my address" is account.
Only "card", "transfer", "cash" or "account" can be correct. \
For any other reply, such as "I want to change", "The text is" or "Why was I charged", answer No."""


def read_groups(folder: Path, count: int) -> list[Group]:
    """Each group's first attempt is right; the judge cannot tell, as RULER shuffles."""
    data = tomllib.loads((folder / "job.toml").read_text(encoding="utf-8"))["data"]
    with (folder / "eval.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    desks = sorted({row["desk"] for row in rows})
    random.Random(0).shuffle(rows)
    groups = []
    for index, row in enumerate(rows[:count]):
        messages = [
            {"role": "system", "content": data["system"]},
            {"role": "user", "content": data["prompt"].replace("{{text}}", row["text"])},
        ]
        replies = [row["desk"], *(desk for desk in desks if desk != row["desk"])]
        attempts = [Trajectory(messages=[{"role": "assistant", "content": reply}]) for reply in replies]
        groups.append(
            Group(ticket=Ticket("ranking", index), task=Task(messages=messages), trajectories=attempts)
        )
    return groups


def summarise(groups: list[Group]) -> dict[str, float]:
    scored = [[each.reward for each in group.trajectories] for group in groups if not group.cause]
    if not scored:
        sys.exit(f"no group was scored: {groups[0].cause}")
    wins = [
        statistics.mean((right > each) + (right == each) / 2 for each in wrong) for right, *wrong in scored
    ]
    return {
        "groups": len(groups),
        "unscored": len(groups) - len(scored),
        "right_above_wrong": statistics.mean(wins),
        "stderr": statistics.pstdev(wins) / len(wins) ** 0.5,
        "ties": statistics.mean(right == each for right, *wrong in scored for each in wrong),
        "right_is_best": statistics.mean(right > max(wrong) for right, *wrong in scored),
        # Such a group took no time, so measure seconds with a fresh MILLRACE_HOME.
        "cached": sum(not group.cause and not group.judge_usage.calls for group in groups),
    }


async def measure(settings: Settings, options: argparse.Namespace) -> None:
    stage = await Stage.connect("benchmark", settings)
    try:
        for mode in options.modes:
            reward = RulerReward(
                type="ruler", model=options.judge, mode=mode, rubric=options.rubric, timeout=3600
            )
            warm_up, *groups = read_groups(options.data, options.groups + 1)
            panel = Panel([reward], Venue.on_server(stage))
            try:
                await panel.score(warm_up)  # loads the judge and computes the rubric, outside the timing
                started = time.monotonic()
                await asyncio.gather(*map(panel.score, groups))
                seconds = time.monotonic() - started
            finally:
                await panel.close()
            figures = summarise(groups) | {"seconds_per_group": seconds / len(groups)}
            print(
                json.dumps({"mode": mode} | {key: round(each, 3) for key, each in figures.items()}),
                flush=True,
            )
    finally:
        await stage.bus.client.close()


def main() -> None:
    modes = ["logprob", "listwise"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="the triage folder")
    parser.add_argument("--groups", type=int, default=40, help="messages to judge")
    parser.add_argument("--judge", default=DEFAULT_JUDGE)
    parser.add_argument("--rubric", default=RUBRIC, help="empty for none")
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    options = parser.parse_args()
    if options.groups < 1:
        parser.error("--groups must be at least 1")
    settings = Settings.from_env()
    with local_stack(settings) as stack:
        asyncio.run(measure(msgspec.structs.replace(settings, nats_url=stack.nats_url), options))


if __name__ == "__main__":
    main()
