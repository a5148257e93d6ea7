"""Folding an adapter into its base model."""

from pathlib import Path

import peft
from transformers import AutoModelForCausalLM, AutoTokenizer

from millrace_services.model_files import cached_first


def write_merged(adapter: Path, folder: Path) -> None:
    """In float32: bfloat16 would round away much of a small update."""
    base_model = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
    base = cached_first(AutoModelForCausalLM.from_pretrained, base_model, dtype="float32")
    peft.PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(folder)
    cached_first(AutoTokenizer.from_pretrained, base_model).save_pretrained(folder)
