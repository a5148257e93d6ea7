import pytest
import torch

from millrace_inference.main import serve
from millrace_rollout.environments.agent import single_replies
from millrace_rollout.plan import Plan
from millrace_schemas.api.completions import CompletionChoice, Logprobs
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Policy, Task, Ticket
from millrace_schemas.messages.replies import Prompt
from millrace_services.chat import ChatFormat
from millrace_services.chat.growing_reply import GrowingReply
from millrace_services.sampling.inference_client import InferenceClient
from millrace_services.sampling.served_sampler import ServedSampler
from tests.pipeline import running
from tests.tiny_models import reference_logprobs, reference_model


@pytest.fixture
async def attempts(connect, tiny_model):
    inference = InferenceClient(await connect())

    def attempts(text, eval_step=None, **train):
        task = Task(messages=[{"role": "user", "content": text}], origin="train.csv line 7")
        plan = Plan.for_ticket(Ticket("job-1", 0, eval_step), TrainSpec(**train))
        return single_replies(task, ServedSampler(inference, Policy(tiny_model())), plan)

    replica = await connect("inference", engine_dtype="float32")
    async with running(serve(replica), replica.stay_present()):
        yield attempts
        await inference.close()


async def test_ids_that_do_not_survive_decoding_are_recorded_as_sampled(attempts, tiny_model):
    chat, model = ChatFormat(tiny_model()), reference_model(tiny_model())
    group = await attempts("hello", max_tokens=12, temperature=0.7)
    assert len({each.completion for each in group}) == 8
    assert any(chat.text_ids(each.completion) != each.turns[0].sampled_ids for each in group)
    for [turn] in (each.turns for each in group):
        with torch.no_grad():
            expected = reference_logprobs(model, turn.prompt_ids, turn.sampled_ids, 0.7)
        assert turn.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


async def test_held_out_task_gets_one_greedy_attempt(attempts):
    first, second = [await attempts("hello", eval_step=0, max_tokens=6, seed=seed) for seed in (1, 2)]
    assert [each.turns[0].sampled_ids for each in first] == [second[0].turns[0].sampled_ids]


async def test_conversation_that_outgrows_the_context_is_truncated(attempts):
    nearly = await attempts("x" * 490, max_tokens=50)
    assert {
        len(each.turns[0].prompt_ids + each.turns[0].sampled_ids)
        for each in nearly
        if each.finish == "truncated"
    } == {512}
    beyond = await attempts("x" * 600)
    assert {(each.finish, each.reward) for each in beyond} == {("truncated", None)}
    assert beyond[0].error.startswith("train.csv line 7: the prompt has 618 tokens")


@pytest.mark.parametrize("logprob", [None, float("nan"), float("-inf")])
def test_attempt_with_a_bad_log_probability_is_left_out(logprob, tiny_model):
    logprobs = Logprobs(["a", "b"], [-1.0, logprob])
    choice = CompletionChoice(index=0, text="ab", finish_reason="stop", token_ids=[3, 4], logprobs=logprobs)
    reply = GrowingReply(ChatFormat(tiny_model()), Prompt(messages=[{}]), [1], []).add(choice).reply
    assert (reply.turn, "log-probability" in reply.error) == (None, True)
