"""How far a trained model has moved from its base, on text that has nothing to do with its task."""

import math
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROSE_TOPICS = ("objects", "execmodel", "naming", "exceptions", "import", "debugger", "compound", "types")
PROSE_TOKENS = 384
REPLY_TOKENS = 64
CHAT_PROMPTS = (
    "Why do leaves change colour in autumn?",
    "Write a short poem about a lighthouse.",
    "How do I cook rice without a rice cooker?",
    "Write a Python function that reverses a string.",
    "Suggest three things to do on a rainy weekend.",
    "Explain what a prime number is to a child.",
    "Draft a note thanking a neighbour for watering my plants.",
    "What caused the fall of the Western Roman Empire?",
)


class Passage(NamedTuple):
    tokens: list[int]
    scored: int  # how many of the last tokens count


class Drift(NamedTuple):
    perplexity: float
    kl: float  # KL(base || model) over the whole vocabulary, in nats a token


class UnrelatedText:
    """Prose from Python's language reference, and the base model's own greedy replies in general chat."""

    def __init__(self, base_model: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(base_model)
        self._base = _load(base_model)
        self.passages = {
            "prose": [self._prose(topics[name]) for name in PROSE_TOPICS],
            "chat": [self._reply(prompt) for prompt in CHAT_PROMPTS],
        }
        self._expected = {
            kind: [_logprobs(self._base, each) for each in passages]
            for kind, passages in self.passages.items()
        }

    def drift(self, folder: str | None = None) -> dict[str, Drift]:
        """Of the model in `folder`, or else of the base itself."""
        model, drifts = _load(folder) if folder else None, {}
        for kind, passages in self.passages.items():
            surprise = divergence = 0.0
            for passage, base_TV in zip(passages, self._expected[kind], strict=True):
                model_TV = _logprobs(model, passage) if model else base_TV
                surprise -= model_TV[range(passage.scored), passage.tokens[-passage.scored :]].sum().item()
                divergence += (base_TV.exp() * (base_TV - model_TV)).sum().item()
            count = sum(each.scored for each in passages)
            drifts[kind] = Drift(math.exp(surprise / count), divergence / count)
        return drifts

    def _prose(self, text: str) -> Passage:
        tokens = self._tokenizer.encode(" ".join(text.split()[: 2 * PROSE_TOKENS]))[:PROSE_TOKENS]
        return Passage(tokens, len(tokens) - 1)

    def _reply(self, prompt: str) -> Passage:
        inputs = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = self._base.generate(**inputs, max_new_tokens=REPLY_TOKENS, do_sample=False)[0].tolist()
        return Passage(tokens, len(tokens) - inputs["input_ids"].shape[1])


def _load(model: str) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(model, dtype="float32").eval()


@torch.no_grad()
def _logprobs(model: torch.nn.Module, passage: Passage) -> torch.Tensor:
    return model(torch.tensor([passage.tokens[:-1]])).logits[0, -passage.scored :].log_softmax(-1)
