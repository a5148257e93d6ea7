"""The rollout stage."""

from millrace_rollout.sampling import sample_attempts
from millrace_schemas.errors import BadInput
from millrace_schemas.job_spec import TrainSpec
from millrace_schemas.messages import Assignment, Group
from millrace_services.bus import GROUPS, TASKS, result_lane
from millrace_services.inference_client import InferenceClient
from millrace_services.stage import Stage


async def serve(stage: Stage) -> None:
    inference = InferenceClient(stage)

    async def roll_out(assignment: Assignment) -> None:
        ticket = assignment.ticket
        job = await stage.state.jobs.get(ticket.job)
        if job is None or not job.active:
            return  # the scheduler issues it again if the job is resumed
        # The version is chosen now, not when the task was issued, so time in the queue adds no staleness.
        step = job.step if ticket.eval_step is None else ticket.eval_step
        if (policy := job.versions.get(step)) is None:
            return  # a repeat from an evaluation that is over
        try:
            attempts = await sample_attempts(inference, policy, assignment, TrainSpec(**job.spec["train"]))
        except BadInput as error:
            await give_up(assignment, str(error))
            return
        group = Group(ticket=ticket, task=assignment.task, policy=policy, step=step, trajectories=attempts)
        await stage.bus.send(GROUPS, ticket, group)

    async def give_up(assignment: Assignment, cause: str) -> None:
        group = Group(ticket=assignment.ticket, task=assignment.task, error=cause)
        await stage.bus.send(result_lane(group.ticket), group.ticket, group)

    try:
        await stage.work(TASKS, roll_out, give_up)
    finally:
        await inference.close()
