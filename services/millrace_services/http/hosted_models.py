"""A model at someone else's endpoint, with the settings and secrets that go with every call to it."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from millrace_schemas.config.section import CallSettings, ModelSection
from millrace_services.http.endpoint_keys import key_in
from millrace_services.http.upstream_dialects import UpstreamChat
from millrace_services.process.masking import SHORTEST_SECRET
from millrace_services.process.variables import VARIABLE, value_of

Json = dict[str, Any]


@dataclass(frozen=True)
class HostedModel:
    model: str  # its name at the endpoint
    base_url: str
    api_key: str | None = field(default=None, repr=False)
    body: Json = field(default_factory=dict, repr=False)  # these replace a request's own; None removes one
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)  # the variables' values in those two
    is_upstream: bool = False  # the key is the operator's, and the caller may be anyone
    dialect: type[UpstreamChat] = UpstreamChat  # in which it is asked
    other_dialects: tuple[type[UpstreamChat], ...] = ()  # that it speaks too

    @classmethod
    def of(cls, section: ModelSection, where: str = "here") -> "HostedModel":
        assert section.base_url
        key = key_in(section.api_key_env, where) if section.api_key_env else None
        return cls.with_settings(section.model, section.base_url, key, section, where)

    @classmethod
    def at_gateway(cls, model: str, url: str, api_key: str | None, body: Json | None = None) -> "HostedModel":
        """Our own calls are not traffic. Captured, they would have a job train on held-out tasks."""
        return cls(model, f"{url.rstrip('/')}/v1", api_key, (body or {}) | {"store": False})

    @classmethod
    def with_settings(
        cls, model: str, base_url: str, api_key: str | None, settings: CallSettings, where: str
    ) -> "HostedModel":
        """Reads each `${NAME}`. `where` says in which place a missing one must be set."""
        secrets: list[str] = []

        def read(name: str) -> str:
            secrets.append(key_in(name, where))
            return secrets[-1]

        def expanded(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: expanded(each) for key, each in value.items()}
            if isinstance(value, list):
                return list(map(expanded, value))
            return (
                VARIABLE.sub(lambda found: value_of(found, read), value) if isinstance(value, str) else value
            )

        effort = {"reasoning_effort": settings.reasoning_effort} if settings.reasoning_effort else {}
        body, headers = expanded(settings.extra_body) | effort, expanded(settings.headers)
        return cls(model, base_url, api_key, body, headers, tuple(secrets))

    @property
    def label(self) -> str:
        return f"{self.model} at {re.sub(r'(?<=://)[^/]*@|[?].*', '', self.base_url)}"

    @property
    def all_headers(self) -> dict[str, str]:
        stated = {name.lower(): value for name, value in self.headers.items()}
        return self.dialect.headers(self.api_key) | stated

    def asked_at(self, path: str) -> "HostedModel":
        """In the dialect of a call to this path of ours, if it speaks that."""
        spoken = next((each for each in self.other_dialects if path == f"/v1/{each.path}"), None)
        return replace(self, dialect=spoken) if spoken else self

    def url(self, path: str) -> str:
        """Keeps a query, such as Azure's `api-version`."""
        parts = urlsplit(self.base_url)
        return parts._replace(path=f"{parts.path.rstrip('/')}/{path}").geturl()

    def request(self, body: Json) -> Json:
        """`body` is in its dialect."""
        merged = body | self.body | {"model": self.model}
        return self.dialect.with_effort({key: value for key, value in merged.items() if value is not None})

    def hide_secrets(self, text: str) -> str:
        """For an endpoint's errors, which may quote the request, as JSON too."""
        for secret in sorted((self.api_key or "", *self.secrets), key=len, reverse=True):
            if len(secret) >= SHORTEST_SECRET:
                escaped = json.dumps(secret)[1:-1]
                for spelling in (secret, escaped, escaped.replace("/", r"\/")):
                    text = text.replace(spelling, "***")
        return text
