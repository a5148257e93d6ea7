"""What the processes of the `json_schema` reward run."""

import json
import re
from typing import Any, NoReturn

from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from referencing import Registry

CODE_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def fits_schema(
    completion: str, schema: dict[str, Any], allow_code_fence: bool
) -> tuple[bool, dict[str, str]]:
    if allow_code_fence and (fenced := CODE_FENCE.fullmatch(completion.strip())):
        completion = fenced[1]
    try:
        value = json.loads(completion, parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        return False, {"reason": f"The reply is not JSON: {error}"}
    # With a registry of our own, the library fetches no `$ref`.
    validator = validator_for(schema, default=Draft202012Validator)(schema, registry=Registry())
    if (mismatch := next(validator.iter_errors(value), None)) is None:
        return True, {}
    reason = f"At {mismatch.json_path:.200}: {mismatch.message:.300}"
    return False, {"reason": reason.encode(errors="replace").decode()}


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")
