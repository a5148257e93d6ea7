"""KTO (Model Alignment as Prospect Theoretic Optimization, arXiv:2402.01306).

Each reply is good or bad by itself. Its loss is sigmoid(-beta * (gain - kl)) if it is good, and the same with
the sign turned if it is bad. The gain is as in `dpo`, and kl is the batch's mean gain on replies that are put
after another row's prompt, or 0 if that is more.
"""

from statistics import fmean

from millrace_learner.algorithms.algorithm import Algorithm, Gains, TrainingExample, as_rated, sum_over_tokens
from millrace_learner.algorithms.losses import cross_entropy, sigmoid
from millrace_schemas.config.train import TrainSpec

SURE_TO_FIT = 1024  # tokens, in any model's context


def _compare(
    examples: list[TrainingExample], gains_of: Gains, train: TrainSpec
) -> tuple[dict[int, float], dict[str, float]]:
    beta, signs = train.preference_beta, {each.trajectory: each.advantage for each in examples}
    mismatched = _mismatched([examples[number] for number in signs], len(examples))
    gains = gains_of(examples + mismatched)
    kl = max(0.0, fmean([gains[each.trajectory] for each in mismatched] or [0.0]))
    good, bad = ([gains[number] for number in signs if signs[number] == sign] for sign in (1, -1))
    balance = len(bad) / len(good) if good and bad else 1.0
    good_weight = balance if train.desirable_weight == "auto" else train.desirable_weight
    advantages, total = {}, 0.0
    for number, sign in signs.items():
        weight = (good_weight if sign > 0 else 1.0) / len(signs)
        loss = sigmoid(-sign * beta * (gains[number] - kl))
        advantages[number], total = weight * sign * beta * loss * (1 - loss), total + weight * loss
    rewards = {"chosen_reward": good, "rejected_reward": bad}
    return advantages, {"loss": total, "kl": kl} | {
        name: beta * fmean(each) for name, each in rewards.items() if each
    }


def _mismatched(replies: list[TrainingExample], first_number: int) -> list[TrainingExample]:
    """Each prompt with the reply before its own. The two halves of a pair must not meet."""
    prompts = [each.tokens[: -len(each.logprobs)] for each in replies]
    longest = max(SURE_TO_FIT, *(len(each.tokens) for each in replies))
    mismatched: list[TrainingExample] = []
    for place, prompt in enumerate(prompts):
        earlier = (
            replies[each] for each in range(place - 1, place - len(replies), -1) if prompts[each] != prompt
        )
        if other := next(earlier, None):
            reply = other.tokens[-len(other.logprobs) :][: longest - len(prompt)]
            mismatched.append(
                TrainingExample(prompt + reply, [0.0] * len(reply), 0.0, 0.0, first_number + place)
            )
    return mismatched


ALGORITHM = Algorithm(weight=sum_over_tokens, loss=cross_entropy, advantages=as_rated, compare=_compare)
