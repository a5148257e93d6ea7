"""Putting `${NAME}` in place of whatever may be a secret in a server's settings."""

import os
import re

from millrace_schemas.agent_spec import McpServer

_SECRET_NAME = r"[\w-]*(?:key|token|secret|pass|pwd|auth|credential|sig)[\w-]*"
_SECRET_OPTION = re.compile(rf"--?{_SECRET_NAME}", re.IGNORECASE)
# Within a URL or an argument: a password before the host, `api_key=...`, or a header's `X-Api-Key: ...`.
_EMBEDDED = (
    re.compile(r"://(?P<secret>[^/\s]+)@"),
    re.compile(rf"(?P<name>{_SECRET_NAME})=(?P<secret>[^&\s]+)", re.IGNORECASE),
    re.compile(rf"^(?P<name>{_SECRET_NAME}): ?(?P<secret>.+)", re.IGNORECASE),
)
_SCHEME = re.compile(r"((?:Bearer|Basic|Token) +)?(.*)", re.IGNORECASE | re.DOTALL)
_LONGEST_PLAIN_SETTING = 8  # such as "debug" or "8080"


class SecretReferences:
    def __init__(self) -> None:
        self._values: dict[str, str] = {}

    @property
    def to_set(self) -> list[str]:
        """The variables that do not hold their secret yet."""
        return [name for name, value in self._values.items() if os.environ.get(name) != value]

    def without_secrets(self, name: str, server: McpServer) -> McpServer:
        before = zip(["", *server.args], server.args, strict=False)
        return server.model_copy(
            update={
                "url": server.url and self._within(name, server.url),
                "args": [self._argument(name, option, word) for option, word in before],
                "env": {key: self._setting(key, value) for key, value in server.env.items()},
                "headers": {key: self._header(f"{name}_{key}", each) for key, each in server.headers.items()},
            }
        )

    def _argument(self, server: str, option: str, word: str) -> str:
        if _SECRET_OPTION.fullmatch(option) and not word.startswith("-") and not _is_path(word):
            return self._reference(f"{server}_{option}", word)
        return self._within(server, word)

    def _setting(self, key: str, value: str) -> str:
        is_plain = len(value) <= _LONGEST_PLAIN_SETTING and not re.fullmatch(_SECRET_NAME, key, re.IGNORECASE)
        return value if is_plain or _is_path(value) else self._reference(key, value)

    def _header(self, name: str, value: str) -> str:
        return _SCHEME.sub(lambda found: (found[1] or "") + self._reference(name, found[2]), value, count=1)

    def _within(self, server: str, text: str) -> str:
        def replace(found: re.Match[str]) -> str:
            reference = self._reference(f"{server}_{found.groupdict().get('name', 'login')}", found["secret"])
            start, end = found.span("secret")
            return found.string[found.start() : start] + reference + found.string[end : found.end()]

        for pattern in _EMBEDDED:
            text = pattern.sub(replace, text)
        return text

    def _reference(self, wanted: str, value: str) -> str:
        if not value or "${" in value:
            return value
        name = plain = re.sub(r"[\W_]+", "_", wanted, flags=re.ASCII).upper()
        count = 1
        while self._values.setdefault(name, value) != value:
            count += 1
            name = f"{plain}_{count}"
        return f"${{{name}}}"


def _is_path(text: str) -> bool:
    return "/" in text and os.path.exists(text)  # noqa: PTH110 (pathlib raises for a long text)
