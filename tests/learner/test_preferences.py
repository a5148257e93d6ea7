"""DPO and KTO, held equal to TRL's own trainers."""

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer

from millrace_learner.algorithms.examples import examples_of
from millrace_learner.checkpoint.checkpoints import CheckpointFiles, Start
from millrace_learner.training.methods import load_merged
from millrace_schemas.config.train import TrainSpec
from tests.learner.training import batch, saved, starter
from tests.learner.unrewarded import LABELLED, PAIRS, preference_groups
from tests.tiny_models import reference_model

pytestmark = pytest.mark.filterwarnings("ignore")  # TRL's and its dependencies'


def trl_rows(algorithm, groups):
    turns = [[each.turns[0] for each in group.trajectories] for group in groups]
    if algorithm == "dpo":
        return [
            {"prompt_ids": a.prompt_ids, "chosen_ids": a.sampled_ids, "rejected_ids": b.sampled_ids}
            for a, b in turns
        ]
    return [
        {
            "prompt_ids": turn.prompt_ids,
            "completion_ids": turn.sampled_ids,
            "KL_completion_ids": turns[place - 1][0].sampled_ids,  # as TRL's dataset has them
            "label": bool(groups[place].task.chosen),
        }
        for place, [turn] in enumerate(turns)
    ]


def trl_loss(algorithm, base, model, reference, groups, folder, **settings):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.eos_token
    kind, config, row = {
        "dpo": (DPOTrainer, DPOConfig, {"chosen": "b", "rejected": "c"}),
        "kto": (KTOTrainer, KTOConfig, {"completion": "b", "label": True}),
    }[algorithm]
    args = config(
        str(folder), use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], **settings
    )
    unused = Dataset.from_list([{"prompt": "a"} | row] * 2)
    trainer = kind(model, reference, args, train_dataset=unused, processing_class=tokenizer)
    return trainer.compute_loss(model, trainer.data_collator(trl_rows(algorithm, groups)))


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize(
    ("algorithm", "rows", "ours", "theirs"),
    [("dpo", PAIRS, {}, {}), ("kto", LABELLED, {"beta": 0.3}, {"beta": 0.3, "desirable_weight": 2 / 3})],
)
def test_loss_and_gradient_are_trls_when_a_job_resumes_that_began_from_a_version(
    algorithm, rows, ours, theirs, method, tiny_model, tmp_path
):
    start, base, groups = starter(tiny_model, tmp_path, method=method), tiny_model(), preference_groups(rows)
    earlier = start()
    earlier.update(batch())
    first = saved(earlier, tmp_path).current
    liked = [each._replace(advantage=1.0) for each in examples_of(groups, TrainSpec(algorithm=algorithm))]
    for _ in range(3):  # which lifts KTO's estimate of the KL above its floor
        earlier.update(liked, "supervised")
    current = saved(earlier, tmp_path).current

    trainer = start(start=Start(current, first), algorithm=algorithm, **ours)
    trainer.pack_tokens = 12  # the halves of a pair lie in different packs
    metrics = trainer.accumulate(examples_of(groups, TrainSpec(algorithm=algorithm)))

    if method == "lora":
        model = PeftModel.from_pretrained(reference_model(base), current.adapter, is_trainable=True)
    else:
        model = load_merged(base, CheckpointFiles(weights=current.weights)).requires_grad_()
    loss = trl_loss(algorithm, base, model, load_merged(base, first), groups, tmp_path, **theirs)
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert metrics.get("kl", 1) > 0.01
    found = {name: each.grad for name, each in trainer.parameters.items()}
    expected = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    assert max(each.abs().max() for each in expected.values()) > 1e-3
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)


def test_a_pair_that_redaction_left_half_of_is_dropped_whole():
    groups = preference_groups(PAIRS[:2])
    groups[0].trajectories[0].turns = []
    assert [each.advantage for each in examples_of(groups, TrainSpec(algorithm="dpo"))] == [1, -1]
