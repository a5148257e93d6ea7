"""From logits to the next token of each sequence."""

from collections.abc import Hashable

import torch
from torch import Tensor

from millrace_inference.sequence import Sequence

GREEDY_BELOW = 1e-5


def sample(logits_UV: Tensor, rows: dict[Sequence, int]) -> None:
    """Appends a token to each sequence. Those with the same row and settings share one distribution."""
    sharing: dict[Hashable, list[Sequence]] = {}
    for sequence, row in rows.items():
        key = (row, sequence.sampling.temperature, sequence.sampling.top_p, sequence.grammar)
        sharing.setdefault(key, []).append(sequence)
    sets = list(sharing.values())
    logprobs_DV = _distributions(
        logits_UV[[rows[each[0]] for each in sets]].float(), [each[0] for each in sets]
    )
    tokens_DN = _draw(logprobs_DV, sets)
    chosen = zip(sets, tokens_DN.tolist(), logprobs_DV.gather(1, tokens_DN).tolist(), strict=True)
    for logprobs_V, (sequences, tokens, logprobs) in zip(logprobs_DV, chosen, strict=True):
        for sequence, token, logprob in zip(sequences, tokens, logprobs, strict=False):
            sequence.tokens.append(token)
            sequence.logprobs.append(logprob)
            if sequence.sampling.logprobs:
                values, ids = logprobs_V.topk(sequence.sampling.logprobs)
                pairs = zip(ids.tolist(), values.tolist(), strict=True)
                sequence.alternatives.append({each: value for each, value in pairs if value > -torch.inf})


def _distributions(logits_DV: Tensor, sequences: list[Sequence]) -> Tensor:
    for logits_V, sequence in zip(logits_DV, sequences, strict=True):
        settings = sequence.sampling
        if sequence.grammar:
            logits_V.masked_fill_(sequence.grammar.forbidden(len(logits_V)).to(logits_V.device), -torch.inf)
        if settings.temperature < GREEDY_BELOW:
            continue
        if settings.temperature != 1:
            logits_V /= settings.temperature
        if settings.top_p < 1:
            probabilities, order = logits_V.softmax(0).sort(descending=True)
            logits_V[order[probabilities.cumsum(0) - probabilities >= settings.top_p]] = -torch.inf
    return logits_DV.log_softmax(1)


def _draw(logprobs_DV: Tensor, sets: list[list[Sequence]]) -> Tensor:
    """Inverts the cumulative distribution with each sequence's own generator, so batching changes nothing."""
    device, width = logprobs_DV.device, max(map(len, sets))
    tokens_DN = logprobs_DV.argmax(1, keepdim=True).repeat(1, width)
    drawn = [row for row, each in enumerate(sets) if each[0].sampling.temperature >= GREEDY_BELOW]
    if drawn:
        uniform = [
            [each.random.random() for each in sets[row]] + [0.0] * (width - len(sets[row])) for row in drawn
        ]
        cumulative = logprobs_DV[drawn].exp().cumsum(1, dtype=torch.float64)
        targets = torch.tensor(uniform, dtype=torch.float64, device=device) * cumulative[:, -1:]
        tokens_DN[drawn] = torch.searchsorted(cumulative, targets, right=True).clamp(
            max=cumulative.shape[1] - 1
        )
    return tokens_DN
