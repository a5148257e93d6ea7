"""The request of /v1/chat/completions. A parameter that is not listed is refused by name."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from millrace_schemas.messages import Message


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class FunctionCall(BaseModel):
    name: str
    arguments: Any = None  # JSON text, an object, or whatever a model once wrote


class ToolCall(BaseModel):
    id: str | None = None
    type: str = "function"
    function: FunctionCall


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    weight: Literal[0, 1] | None = None  # 0 in a demonstration: shown, and not imitated

    def plain(self) -> Message:
        message = self.model_dump(exclude_none=True)
        if isinstance(self.content, list):
            message["content"] = "\n".join(part.text for part in self.content)
        if self.role == "developer":
            message["role"] = "system"
        return message


class JsonSchema(BaseModel):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str
    messages: list[ChatMessage] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int | None = Field(None, ge=1, le=128)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: str | list[str] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    response_format: ResponseFormat | None = None
    user: str | None = None
    metadata: dict[str, str] | None = None

    # Clients send these at their defaults without being asked to.
    stream: bool | None = None
    store: bool | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None

    @field_validator("stream", "store", "frequency_penalty", "presence_penalty")
    @classmethod
    def _only_the_default(cls, value: Any) -> Any:
        if value:
            raise ValueError("this parameter is not supported; leave it out")
        return value
