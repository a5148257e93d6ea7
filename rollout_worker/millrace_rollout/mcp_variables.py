"""`${NAME}` in an MCP server's settings: read from this process's variables, and kept out of messages."""

import os
import re
from urllib.parse import quote

from millrace_schemas.errors import BadInput

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_SHORTEST_SECRET = 4  # hiding every "1" would garble a message and protect nothing


class Variables:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # by value

    def expand(self, text: str) -> str:
        return _VARIABLE.sub(self._read, text)

    def expand_values(self, table: dict[str, str]) -> dict[str, str]:
        return {key: self.expand(value) for key, value in table.items()}

    def hide(self, text: str) -> str:
        """Puts `${NAME}` back wherever `text` quotes a value that was expanded."""
        for value in sorted(self._names, key=len, reverse=True):
            text = text.replace(value, f"${{{self._names[value]}}}")
        return text

    def _read(self, match: re.Match[str]) -> str:
        name, default = match[1], match[2]
        value = os.environ.get(name)
        if not value and default is not None:
            return default
        if value is None:
            raise BadInput(f"the variable {name} is not set; set it, or write ${{{name}:-a default}}")
        if len(secret := value.strip()) >= _SHORTEST_SECRET:
            self._names |= dict.fromkeys((secret, quote(secret), repr(secret)[1:-1]), name)
        return value
