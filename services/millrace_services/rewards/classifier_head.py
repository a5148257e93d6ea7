"""Which of a classifier's outputs is the score. The gateway refuses at once, and the judge reads the same."""

import json
import math
from typing import Literal, NamedTuple, Self

from millrace_schemas.config.rewards import ClassifierReward
from millrace_schemas.errors import BadInput

ENTAILMENT = "entailment"


class Head(NamedTuple):
    place: int
    form: Literal["raw", "sigmoid", "softmax"]
    reads_pairs: bool  # as cross-encoders, reward models and entailment models do
    entails: bool = False  # the score is the probability of entailment

    @classmethod
    def of(cls, reward: ClassifierReward, config_json: str | None) -> Self:
        name = f"the reward model {reward.model!r:.200}"
        if config_json is None:
            raise BadInput(
                f"found no config.json for {name}, as a folder or on the Hugging Face Hub; "
                "check the spelling, and set HF_TOKEN if it is private or gated"
            )
        try:
            config = json.loads(config_json)
            classes = ", ".join(config.get("architectures") or ["model of no stated class"])
            by_id = config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(2)}  # as transformers does
            labels = [str(by_id[str(n)]) for n in range(len(by_id))]
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise BadInput(f"{name} has a config.json that cannot be read") from error
        if not classes.endswith("ForSequenceClassification"):
            raise BadInput(
                f"{name} is a {classes:.100}, not a sequence classifier; "
                'to have a chat model judge, use type = "checklist" or "ruler"'
            )
        wanted, folded = (reward.output or ENTAILMENT).lower(), [each.lower() for each in labels]
        if len(labels) == 1 and reward.output is None:
            return cls(0, "raw", reads_pairs=True)
        if wanted not in folded:
            raise BadInput(f"set output to the label of {name} that means good: {', '.join(labels):.500}")
        place, reads_pairs = folded.index(wanted), len(labels) == 1 or ENTAILMENT in folded
        if config.get("problem_type") == "regression":
            return cls(place, "raw", reads_pairs)
        alone = len(labels) == 1 or config.get("problem_type") == "multi_label_classification"
        return cls(place, "sigmoid" if alone else "softmax", reads_pairs, wanted == ENTAILMENT)

    def score(self, logits: list[float]) -> float:
        own = logits[self.place]
        if self.form == "raw":  # a sigmoid would make a reward model's best replies tie
            return own
        rivals = [own, 0.0] if self.form == "sigmoid" else logits
        return math.exp(own - max(rivals)) / sum(math.exp(each - max(rivals)) for each in rivals)
