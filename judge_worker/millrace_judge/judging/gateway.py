"""A judge that Millrace serves, reached from a user's machine."""

from millrace_judge.judging.endpoint import GREEDY, UNLIMITED, EndpointJudge
from millrace_judge.judging.judge import DEFAULT_EFFORT, OPENING_TOKENS, reasoning_room
from millrace_schemas.config.rewards import JudgeReward
from millrace_schemas.errors import BadInput
from millrace_schemas.messages.groups import JudgeUsage, Message
from millrace_schemas.messages.replies import ContextFull, Reply
from millrace_services.http.chat_endpoint import ChatEndpoint, Fallbacks
from millrace_services.http.hosted_models import HostedModel


class GatewayJudge(EndpointJudge):
    """A gateway refuses what it cannot read, and closes a judge's reasoning when its effort is spent."""

    def __init__(self, reward: JudgeReward, url: str | None, api_key: str | None) -> None:
        def find() -> HostedModel:
            if url is None:
                raise BadInput(
                    f"no gateway is there to serve the judge {reward.model}; "
                    "set MILLRACE_URL, or give the reward a base_url"
                )
            body = {key: value for key, value in reward.sampling.items() if key != "max_tokens"}
            body |= reward.model_dump(include={"reasoning_effort"}, exclude_none=True)
            return HostedModel.at_gateway(reward.model, url, api_key, body)

        super().__init__(reward, find)

    async def _inspect(self, endpoint: ChatEndpoint) -> None:
        """Finds out whether the judge thinks, which under a schema it does only if asked to."""
        if self._reward.reasoning_effort is None:
            await endpoint.complete({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}, {})

    async def _check_read_whole(
        self, prompt: list[Message], fallbacks: Fallbacks, read: int, usage: JudgeUsage
    ) -> None:
        pass

    async def _ask_in_full(
        self, prompt: list[Message], fallbacks: Fallbacks, max_tokens: int, usage: JudgeUsage
    ) -> Reply:
        thinks = (await self._endpoint()).thinks
        limit = self._reward.sampling.get("max_tokens", max_tokens)
        if thinks:
            limit += reasoning_room(self._reward, UNLIMITED) + OPENING_TOKENS
        bounds = {"max_tokens": limit, "reasoning_effort": DEFAULT_EFFORT if thinks else None}
        reply = await self._ask(prompt, fallbacks | GREEDY | {"max_tokens": [bounds]}, usage)
        if reply.finish != "stop" and reply.completion_tokens < limit:
            raise ContextFull("the prompt left the judge too little room for its reply")
        return reply
