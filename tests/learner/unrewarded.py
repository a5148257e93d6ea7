"""Batches for the algorithms that take no rewards."""

import random

from millrace_learner.algorithms.examples import examples_of
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Group, Task, Ticket, Trajectory, Turn
from millrace_schemas.messages.turns import TeacherScore

REPLY = [{"role": "assistant", "content": "unread"}]
PAIRS = [("chosen", "rejected")] * 4
LABELLED = [("chosen",), ("rejected",), ("chosen",), ("chosen",), ("rejected",)]


def preference_groups(rows):
    draw, groups = random.Random(0), []
    for index, kinds in enumerate(rows):
        prompt = [9] * 6 + draw.choices(range(2, 250), k=draw.randint(1, 5))
        replies = [[3, *draw.choices(range(2, 250), k=draw.randint(1, 5))] for _ in kinds]
        groups.append(
            Group(
                ticket=Ticket("job-1", index),
                task=Task(messages=[], **dict.fromkeys(kinds, REPLY)),
                trajectories=[Trajectory(messages=REPLY, turns=[Turn(prompt, each, [])]) for each in replies],
                demonstration=True,
            )
        )
    return groups


def taught_group(turns):
    trajectories = [Trajectory(messages=REPLY, turns=[each]) for each in turns]
    return Group(ticket=Ticket("job-1", 0), task=Task(messages=[]), trajectories=trajectories)


def examples_for(algorithm):
    if algorithm != "distillation":
        return examples_of(preference_groups(PAIRS), TrainSpec(algorithm=algorithm))
    scores = [TeacherScore(-4.0, 7, -1.0), TeacherScore(-0.5, 4, -0.5)]
    return examples_of(
        [taught_group([Turn([5, 6], [3, 4], [-6.0, -5.0], teacher=scores)])], TrainSpec(algorithm=algorithm)
    )
