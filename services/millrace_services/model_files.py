"""Small files of a model, from a folder or the Hugging Face Hub."""

from pathlib import Path

from millrace_schemas.errors import BadInput, Unavailable, describe


def read_model_file(model: str, name: str) -> str | None:
    """The file's text, or None where the model has no such file."""
    if Path(model).is_dir():
        path = Path(model, name)
        return path.read_text(encoding="utf-8") if path.exists() else None

    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        # The cache also remembers which files do not exist, so a known model needs no network.
        cached = try_to_load_from_cache(model, name)
        if cached is not None and not isinstance(cached, str):
            return None
        return Path(cached or hf_hub_download(model, name)).read_text(encoding="utf-8")
    except errors.RemoteEntryNotFoundError:
        return None
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise BadInput(
            f'"{model}" is neither a folder nor a model that the Hugging Face Hub gives us; '
            "check its spelling, and set HF_TOKEN if it is private or gated"
        ) from error
    except (OSError, errors.HfHubHTTPError) as error:
        raise Unavailable(f'cannot download {name} of "{model}": {describe(error)}') from error
