import random

import msgspec
import pytest

from millrace_learner.algorithms.examples import examples_of
from millrace_schemas.codec import Unreadable, from_msgpack, to_msgpack
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Group, Task, Ticket, Trajectory, Turn
from millrace_schemas.messages.turns import expanding_at_most
from millrace_schemas.records.stored import Batch
from millrace_schemas.runner_api import PostedGroups


def conversation(count, seed=0, dropped=0):
    """The template drops the first `dropped` ids of each reply from later prompts, as with reasoning."""
    rng, turns = random.Random(seed), []

    def ids(length):
        return [rng.randrange(1000, 50_000) for _ in range(length)]

    prompt = ids(300)
    for _ in range(count):
        turns.append(Turn(prompt, ids(30), [-0.5] * 30))
        prompt = prompt + turns[-1].sampled_ids[dropped:] + ids(70)
    return turns


def group_of(*conversations):
    trajectories = [Trajectory(messages=[], turns=each, reward=n / 2) for n, each in enumerate(conversations)]
    return Group(ticket=Ticket("j", 0), task=Task(messages=[]), trajectories=trajectories)


def posted(*deltas, copies=1):
    group = msgspec.to_builtins(group_of([]))
    turns = [{"kept": kept, "new_ids": new, "sampled_ids": [1], "logprobs": [0]} for kept, new in deltas]
    group["trajectories"][0]["turns"] = {"deltas": turns}
    return msgspec.json.encode({"groups": [group] * copies})


@pytest.mark.parametrize("dropped", [0, 20])
def test_twenty_turns_store_their_ids_once_and_train_on_the_same_ids(dropped):
    group = group_of(conversation(20, 0, dropped), conversation(20, 1, dropped))
    whole = msgspec.msgpack.encode(group)
    deltas = msgspec.msgpack.decode(to_msgpack(group))["trajectories"][0]["turns"]["deltas"]
    held = sum(len(each["new_ids"] + each["sampled_ids"]) for each in deltas)
    assert held <= 300 + 20 * (100 + (30 - dropped if dropped else 0))
    batch, body = (
        to_msgpack(Batch(groups=[group])),
        msgspec.json.encode(PostedGroups(groups=[group.compact()])),
    )
    assert len(batch) < len(whole) / 5
    for opened in (
        from_msgpack(to_msgpack(group), Group),
        from_msgpack(batch, Batch).groups[0],
        msgspec.json.decode(body, type=PostedGroups).groups[0],
        from_msgpack(whole, Group),  # as earlier releases stored it
    ):
        assert msgspec.msgpack.encode(opened) == whole == msgspec.msgpack.encode(group)
        train = TrainSpec(advantage="center")
        assert examples_of([opened], train) == examples_of([group], train) != []


def test_any_turns_come_back_whole():
    rng = random.Random(0)
    repeated = [Turn([7] * 600, [7], [])] * 500  # more than the compact form may repeat
    for _ in range(50):
        turns = [Turn(rng.choices([1, 2], [200, 1], k=rng.randrange(600)), [1], []) for _ in range(5)]
        assert from_msgpack(to_msgpack(group_of(turns, [])), Group) == group_of(turns, [])
    assert from_msgpack(to_msgpack(group_of(repeated)), Group) == group_of(repeated)


def test_a_release_that_reads_only_whole_turns_refuses_compact_ones():
    earlier = msgspec.defstruct("Trajectory", [("turns", list[Turn], [])])
    group = group_of(conversation(2))
    stored = msgspec.msgpack.decode(to_msgpack(Batch(groups=[group])))
    assert stored["format"] == stored["groups"][0]["format"] == 2
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(stored["groups"][0]["trajectories"][0], earlier)
    with pytest.raises(Unreadable, match="upgrade Millrace"):
        from_msgpack(msgspec.msgpack.encode(stored | {"format": 3}), Batch)
    assert to_msgpack(single := group_of(conversation(1))) == msgspec.msgpack.encode(single)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (posted((1, [1])), "turn 0 may keep at most 0 ids"),
        (posted((0, [1]), (3, [])), "turn 1 may keep at most 2 ids"),
        (posted((0, [1]), (-1, [])), ">= 0"),
        (posted((0, [1] * 1000), *[(1000, [])] * 100), "turn 69 may keep at most"),
        (posted((0, [1] * 1000), (1000, []), copies=201), "post fewer groups"),
    ],
    ids=["first", "beyond", "negative", "growth", "total"],
)
def test_a_small_body_cannot_expand_without_bound(body, cause):
    with expanding_at_most(200_000), pytest.raises(msgspec.ValidationError, match=cause):
        msgspec.json.decode(body, type=PostedGroups)
