import pytest
import torch

from millrace_learner.algorithms.examples import examples_of
from millrace_learner.data.packing import pack
from millrace_learner.steps.batching import admit, outcome_of
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Turn
from millrace_schemas.messages.turns import TeacherScore
from tests.learner.training import starter
from tests.learner.unrewarded import taught_group
from tests.pipeline import job_record
from tests.tiny_models import reference_model

PROMPT = [5, 6, 7]
TRAIN = TrainSpec(algorithm="distillation")


def next_logprobs(model):
    return model(input_ids=torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1)


def test_loss_and_gradient_are_on_average_those_of_the_whole_forward_kl(tiny_model, tmp_path):
    """Every token of the vocabulary is sampled once, and weighted by how often a stale sampler would."""
    student = reference_model(tiny_model()).requires_grad_()
    student_V = next_logprobs(student)
    draw = torch.Generator().manual_seed(0)
    teacher_V, sampler_V = (
        (student_V.detach() + spread * torch.randn(len(student_V), generator=draw)).log_softmax(-1)
        for spread in (0.7, 0.2)
    )
    teacher_V = teacher_V.index_fill(0, torch.tensor(200), 0.0).log_softmax(-1)  # far from the student
    kl = (teacher_V.exp() * (teacher_V - student_V)).sum()
    kl.backward()

    turns = [
        Turn(PROMPT, [token], [sampled], teacher=[TeacherScore(taught, 200, teacher_V[200].item())])
        for token, (sampled, taught) in enumerate(zip(sampler_V.tolist(), teacher_V.tolist(), strict=True))
    ]
    examples = [
        each._replace(weight=len(turns) * share)
        for each, share in zip(
            examples_of([taught_group(turns)], TRAIN), sampler_V.exp().tolist(), strict=True
        )
    ]
    trainer = starter(tiny_model, tmp_path)(algorithm="distillation", method="full", clip_high=100.0)
    assert trainer.accumulate(examples)["loss"] == pytest.approx(kl.item(), rel=1e-4)
    found = {name: each.grad for name, each in trainer.parameters.items()}
    torch.testing.assert_close(
        found, {name: each.grad for name, each in student.named_parameters()}, atol=1e-4, rtol=1e-3
    )


def test_extreme_probabilities_leave_the_gradient_finite(tiny_model, tmp_path):
    scores = [TeacherScore(-9999.0, 9, 0.0), TeacherScore(-1.0, 9, -0.5)]  # vLLM's floor
    examples = examples_of([taught_group([Turn(PROMPT, [3, 4], [0.0, -9999.0], teacher=scores)])], TRAIN)
    assert starter(tiny_model, tmp_path)(algorithm="distillation").update(examples) is not None


def test_forced_tokens_are_not_taught():
    scores = [TeacherScore(-1.0, 10, -0.1), TeacherScore(-2.0, 11, -0.2), TeacherScore(-0.3, 4, -0.3)]
    turn = Turn(PROMPT, [2, 3, 4], [-1.0] * 3, forced=[1], teacher=scores)
    [packed] = pack(examples_of([taught_group([turn])], TRAIN), 100)
    targets = zip(packed.target_nodes, packed.target_ids, packed.teacher, strict=True)
    assert sorted(targets) == [(2, 2, (-1.0, False)), (2, 10, (-0.1, True)), (4, 4, (-0.3, True))]


def test_a_group_needs_a_teachers_scores_within_the_students_vocabulary():
    job, outcomes = job_record(), []
    for scores in ([TeacherScore(-1.0, 9, -0.1)], [TeacherScore(-1.0, 300, -0.1)], []):
        group = taught_group([Turn(PROMPT, [3], [-1.0], teacher=scores)])
        group.policy = job.versions[0]
        admit(group, 258, None)
        outcomes.append(outcome_of(group, job, 4))
    assert outcomes == ["trained", "failed", "failed"]
