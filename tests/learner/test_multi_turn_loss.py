"""From a conversation to the learner's pack: loss falls on what the model sampled, and on nothing else."""

import asyncio
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from millrace_learner.algorithms.examples import examples_of
from millrace_learner.data.packing import pack
from millrace_rollout.demonstrations import transcribe
from millrace_rollout.environments.conversation import Episode
from millrace_rollout.environments.wire import Outcome
from millrace_rollout.plan import Plan
from millrace_schemas.api.completions import CompletionChoice, Logprobs
from millrace_schemas.config.agent import AgentSpec
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Group, Task, Ticket
from millrace_schemas.messages.replies import Reply
from millrace_services.chat import ChatFormat
from millrace_services.chat.growing_reply import GrowingReply
from tests.pipeline import TASK

END = 1
TOOLS = [{"type": "function", "function": {"name": "f"}}]
PIECES = [
    "a",
    " ",
    "é",
    "<|im_end|>",
    '<tool_call>{"name": "f", "arguments": {}}</tool_call>',
    "<tool_call>{",
]
TEXT = st.lists(st.sampled_from(PIECES), max_size=3).map("".join)
# Raw ids stand for replies that do not survive decoding, such as half a character.
REPLY = st.tuples(st.one_of(TEXT, st.lists(st.integers(2, 257), min_size=1, max_size=4)), st.booleans())
ATTEMPT = st.lists(st.tuples(REPLY, TEXT), min_size=1, max_size=3)


class Played:
    """Both sides of one conversation, with a record of its own of what was sampled after what."""

    def __init__(self, chat, script, sampled):
        self.chat, self.script, self.sampled = chat, iter(script), sampled

    async def reply(self, prompt):
        if prompt.given is not None:
            return [
                Reply(message=prompt.given, turn=self.chat.demonstration(prompt.messages, [], prompt.given))
            ]
        (said, ends), self.observation = next(self.script)
        ids = self.chat.text_ids(said) if isinstance(said, str) else said
        ids = [*ids, END] if ends or not ids else ids
        before = self.chat.prompt_ids(prompt.messages, prompt.tools)
        self.sampled += [(tuple(before + ids[:place]), token) for place, token in enumerate(ids)]
        logprobs = Logprobs([], [-1.0] * len(ids))
        choice = CompletionChoice(index=0, text="", finish_reason="stop", token_ids=ids, logprobs=logprobs)
        return [GrowingReply(self.chat, prompt, before, []).add(choice).reply]

    async def act(self, action):
        return Outcome(observation=[{"role": "user", "content": self.observation}])


def targets(group, budget):
    return [
        (tuple(history(one, node)), token)
        for one in pack(examples_of([group], TrainSpec(advantage="center")), budget)
        for node, token in zip(one.target_nodes, one.target_ids, strict=True)
    ]


def history(one, node):
    tokens = []
    while node >= 0:
        tokens.append(one.tokens[node])
        node = one.parents[node]
    return tokens[::-1]


@given(st.lists(ATTEMPT, min_size=2, max_size=3), st.sampled_from([0, 400, 10_000]))
def test_only_sampled_tokens_carry_loss_each_once_and_after_its_true_history(tiny_model, scripts, budget):
    chat, sampled, attempts = ChatFormat(tiny_model()), [], []
    for number, script in enumerate(scripts):
        played = Played(chat, script, sampled)
        conversation = Episode(AgentSpec(max_turns=len(script)), TASK, None, played.act)
        attempts.append(asyncio.run(conversation.run(played, Plan(1, 99, 1.0), Outcome(tools=TOOLS))))
        attempts[-1].reward = number
    group = Group(ticket=Ticket("job-1", 0), task=TASK, trajectories=attempts)
    assert Counter(targets(group, budget)) == Counter(sampled)


async def test_a_demonstration_teaches_the_replies_that_have_weight_and_their_end(tiny_model):
    chat = ChatFormat(tiny_model())
    said = [("user", "u1"), ("assistant", "one"), ("user", "u2"), ("assistant", "skip"), ("user", "u3")]
    messages = [{"role": role, "content": text, "weight": int(text != "skip")} for role, text in said]
    whole = Task(messages=[*messages, {"role": "assistant", "content": "two"}])
    task, attempt = await transcribe(whole, [], Played(chat, [], []))
    group = Group(ticket=Ticket("job-1", 0), task=task, trajectories=[attempt], demonstration=True)
    assert chat.decode([token for _, token in targets(group, 1000)], True) == "\none<|im_end|>\ntwo<|im_end|>"
    assert (task.messages, attempt.completion) == (messages[:1], "two")
