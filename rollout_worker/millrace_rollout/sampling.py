"""Sampling a group's attempts at one task."""

import hashlib
import math

from millrace_schemas.completions import CompletionChoice, Sampling
from millrace_schemas.job_spec import TrainSpec
from millrace_schemas.messages import Assignment, Policy, Ticket, Trajectory, Turn
from millrace_services.chat import chat_format
from millrace_services.inference_client import ContextFull, InferenceClient


def sampling_for(ticket: Ticket, train: TrainSpec) -> Sampling:
    """A held-out task gets one greedy attempt, as it would in production."""
    if ticket.eval_step is not None:
        return Sampling(max_tokens=train.max_tokens, temperature=0, logprobs=0)
    seed = int.from_bytes(hashlib.sha256(f"{train.seed}/{ticket.index}".encode()).digest()[:4])
    return Sampling(
        max_tokens=train.max_tokens, n=train.group_size, temperature=train.temperature, seed=seed, logprobs=0
    )


async def sample_attempts(
    inference: InferenceClient, policy: Policy, assignment: Assignment, train: TrainSpec
) -> list[Trajectory]:
    sampling = sampling_for(assignment.ticket, train)
    prompt_ids = (await chat_format(policy.base_model)).prompt_ids(assignment.task.messages)
    try:
        completion = await inference.complete(policy, prompt_ids, sampling, affinity=assignment.ticket.key)
    except ContextFull as error:
        cause = f"{assignment.task.origin}: {error}"
        return [Trajectory(messages=[], finish="truncated", error=cause) for _ in range(sampling.n)]
    return [trajectory_of(choice, prompt_ids, sampling) for choice in completion.choices]


def trajectory_of(choice: CompletionChoice, prompt_ids: list[int], sampling: Sampling) -> Trajectory:
    trajectory = Trajectory(messages=[{"role": "assistant", "content": choice.text}])
    sampled_ids = choice.token_ids or []
    reported = choice.logprobs.token_logprobs if choice.logprobs else []
    logprobs = [each for each in reported if each is not None and math.isfinite(each)]
    if choice.finish_reason == "abort" or not sampled_ids:
        trajectory.error = "the engine gave up on this attempt"
    elif len(logprobs) != len(sampled_ids):
        trajectory.error = "the engine gave a log-probability that is missing or not finite"
    else:
        trajectory.turns.append(Turn(prompt_ids, sampled_ids, logprobs))
    if choice.finish_reason == "length":
        trajectory.finish = "truncated" if len(sampled_ids) < sampling.max_tokens else "length"
    return trajectory
