"""What a template does with replies and tools, found by rendering small conversations with it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from millrace_schemas.errors import BadInput
from millrace_schemas.messages import Message, Tool
from millrace_services.chat.template import Template
from millrace_services.chat.tool_formats import HERMES, OWN_FORMAT, TEMPLATE_FORMATS, ToolFormat

QUESTION = {"role": "user", "content": "ProbeQuestion"}
ANSWER = {"role": "assistant", "content": "ProbeAnswer"}
RESULT = {"role": "tool", "content": "ProbeResult", "tool_call_id": "ProbeCall"}
NAME, ARGUMENTS = "probe_tool", {"text": "probe"}
PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}}
TOOL = {"type": "function", "function": {"name": NAME, "description": "Probes.", "parameters": PARAMETERS}}
CALL = {"id": "ProbeCall", "type": "function", "function": {"name": NAME, "arguments": ARGUMENTS}}


@dataclass(frozen=True)
class ToolSupport:
    """Whatever of this a template does not do is done for it."""

    format: ToolFormat
    lists_tools: bool
    writes_calls: bool
    shows_results: bool


@dataclass(frozen=True)
class ReplyFrame:
    """The template's text between a user's message and the reply to it, and after that reply."""

    prompt: str  # when it asks for the reply
    before: str  # when the reply is there
    after: str

    @property
    def opens_reasoning(self) -> bool:
        return self.prompt.rstrip().endswith("<think>")


def tool_support(template: Template) -> ToolSupport:
    def shown(messages: list[Message], tools: Sequence[Tool] = (), open_reply: bool = True) -> str:
        try:
            return template.render(messages, tools, open_reply)
        except BadInput:
            return ""

    offer = shown([QUESTION], [TOOL])
    calling = {**ANSWER, "content": "", "tool_calls": [CALL]}
    written = after_question(shown([QUESTION, calling], [TOOL], open_reply=False))
    form = next((form for form in TEMPLATE_FORMATS if _reads_back(form, written)), None)
    if NAME in offer and form:
        return ToolSupport(form, lists_tools=True, writes_calls=True, shows_results=True)
    shows_results = shown([QUESTION, ANSWER, RESULT, RESULT]).count(RESULT["content"]) == 2
    if NAME in offer and HERMES.marker in offer and NAME not in written:
        return ToolSupport(HERMES, lists_tools=True, writes_calls=False, shows_results=shows_results)
    # Also where the template asks for calls in a format that we could not read.
    return ToolSupport(OWN_FORMAT, lists_tools=False, writes_calls=False, shows_results=shows_results)


def reply_frame(template: Template) -> ReplyFrame:
    answered = after_question(template.render([QUESTION, ANSWER], open_reply=False))
    before, _, after = answered.partition(ANSWER["content"])
    return ReplyFrame(after_question(template.render([QUESTION])), before, after)


def after_question(text: str) -> str:
    return text.partition(QUESTION["content"])[2]


def _reads_back(form: ToolFormat, written: str) -> bool:
    if not form.opening:  # such a call is the whole reply, so the turn's header must go
        written = re.sub(r"^[^{]*", "", written) if f'"{form.arguments_key}"' in written else ""
    calls = form.read(written, [NAME])[1]
    return [(call.name, call.arguments) for call in calls] == [(NAME, ARGUMENTS)]
