"""The process that holds an environment class or a rollout function."""

from millrace_schemas.agent_spec import AgentSpec
from millrace_services.user_code.process import Program


def agent_program(spec: AgentSpec) -> Program | None:
    return Program("millrace_rollout.agent_child", spec.code, spec.timeout) if spec.code else None
