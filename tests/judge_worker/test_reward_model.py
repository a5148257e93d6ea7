import json
import string

import pytest
import torch
import transformers
from huggingface_hub import constants
from pydantic import ValidationError

from millrace_judge.reward_model import classifier
from millrace_schemas.config.rewards import ClassifierReward
from millrace_schemas.messages.looping import repeated_share
from tests.judge_worker.groups import group_of, rewards_of, scored
from tests.judge_worker.test_main import add_job

PROMPT = "a b"
NLI = ("contradiction", "entailment", "neutral")


def save(folder, labels=("score",), seed=0, chats=False):
    """A random classifier with a token for each letter, and a plain way to get its logits."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, "[", "]"]
    tokenizer = transformers.BertTokenizer(vocab={token: n for n, token in enumerate(tokens)})
    family = transformers.LlamaConfig if chats else transformers.BertConfig
    if chats:
        tokenizer.chat_template = "{% for m in messages %}{{ m.role[0] }} {{ m.content }} [SEP]{% endfor %}"
    config = family(
        vocab_size=len(tokens),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=64,
        initializer_range=0.5,
        pad_token_id=0,
        id2label=dict(enumerate(labels)),
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    def logits(*texts):
        return (
            model(**tokenizer(*texts, add_special_tokens=not chats, return_tensors="pt")).logits[0].detach()
        )

    return logits


@pytest.fixture
def score(client_panel, tmp_path):
    async def score(*replies, prompt=PROMPT, fields=None, **options):
        rewards = client_panel({"type": "reward_model", "model": str(tmp_path)} | options)
        return await scored(rewards, *replies, prompt=prompt, fields=fields)

    return score


def near(values):
    return pytest.approx([float(each) for each in values], abs=1e-4)


async def test_a_batch_scores_as_each_pair_does_alone_and_a_reply_spells_no_separator(score, tmp_path):
    logits = save(tmp_path)
    group = await score("c", "d e f g", "c", "", "c [SEP]")
    assert rewards_of(group) == near(
        logits(PROMPT, each)[0] for each in ("c", "d e f g", "c", " ", "c [ x1]")
    )
    assert group.judge_usage.calls == 4


async def test_a_reply_that_was_cut_off_never_beats_a_finished_one(client_panel, tmp_path):
    logits = save(tmp_path)
    rewards = client_panel({"type": "reward_model", "model": str(tmp_path)})
    replies = sorted(("c", "d e f g", "e", "f g"), key=lambda each: logits(PROMPT, each)[0])
    own = [logits(PROMPT, each)[0] for each in replies]
    for cut_off, expected in (((0, 3), [*own[:3], own[1]]), (range(4), own)):
        group = group_of(*replies, prompt=PROMPT)
        for place in cut_off:
            group.trajectories[place].finish = "length"
        await rewards.score(group)
        assert rewards_of(group) == near(expected)


async def test_a_model_with_a_chat_template_reads_the_conversation(score, tmp_path):
    logits, replies = save(tmp_path, chats=True), ("c", "d e f")
    assert rewards_of(await score(*replies)) == near(
        logits(f"u a b [SEP] a {each} [SEP]")[0] for each in replies
    )
    assert "shortened" in (await score("c", prompt="a " * 500)).trajectories[0].reasons["reward_model"]


async def test_a_classifier_reads_the_reply_and_needs_its_label_named(score, tmp_path):
    logits = save(tmp_path, ("NEGATIVE", "POSITIVE"))
    assert "NEGATIVE, POSITIVE" in (await score("c")).cause
    assert rewards_of(await score("c", output="positive")) == near([logits("c").softmax(0)[1]])


async def test_entailment_is_averaged_over_a_rows_items(score, tmp_path):
    logits = save(tmp_path, NLI)
    options = {"text": "{{completion}}", "text_pair": "{{each}}", "for_each": "facts"}
    group = await score("c d", fields={"facts": "e\nf g"}, **options)
    assert rewards_of(group) == near([sum(logits("c d", each).softmax(0)[1] for each in ("e", "f g")) / 2])
    assert '"facts" is empty' in (await score("c", fields={"facts": " "}, **options)).cause


async def test_a_repeat_lowers_entailment_but_never_a_penalty_or_another_score(score, tmp_path):
    logits, replies = save(tmp_path, NLI), ("by the river, near the bank", "by the river, near the river")
    own = [logits(PROMPT, each).softmax(0) for each in replies]
    group = await score(*replies)
    assert rewards_of(group) == near([own[0][1], own[1][1] * (1 - 3 / 28) ** 4])
    assert "repeats itself, which costs 36%" in group.trajectories[1].reasons["reward_model"]
    assert rewards_of(await score(*replies, weight=-1)) == near(-each[1] for each in own)
    assert rewards_of(await score(*replies, output="neutral")) == near(each[2] for each in own)


@pytest.mark.parametrize(
    ("text", "repeats"),
    [
        ("It is a Chinese chinese Chinese pub.", True),
        ("这家店在河边。这家店在河边。", True),
        ("The pub is by the river, and the food is good.", False),
        ("", False),
        ('[{"name": "river"}, {"name": "river"}]', False),
        ("Run:\n```\nimport one\nimport two\nimport one\n```", False),
        ("The Waterman " + " ".join(map(str, range(100))) + " The Waterman", False),
    ],
)
def test_only_prose_that_was_said_just_before_is_a_repeat(text, repeats):
    assert bool(repeated_share(text)) == repeats


async def test_only_the_choice_that_the_model_prefers_scores(score, tmp_path):
    logits, choices = save(tmp_path, NLI), {"card": "c", "cash": "d"}
    other, best = sorted(choices, key=lambda name: logits(PROMPT, choices[name])[1])
    group = await score(f"{best.title()}.", other, f"{best}, {other}", PROMPT, choices=choices)
    assert rewards_of(group) == [1, 0, 0, 0]


async def test_the_prompt_may_come_from_an_environment(client_panel, tmp_path):
    logits, choices = save(tmp_path, NLI), {"card": "c", "cash": "d"}
    tried = (f"{letter} " * count for letter in "abefghijkl" for count in (1, 2, 5))
    picks = {max(choices, key=lambda name: logits(each, choices[name])[1]): each for each in tried}
    prompts = picks["card"], picks["cash"]
    for options, expected in (
        ({}, [logits(each, "card").softmax(0)[1] for each in prompts]),
        ({"choices": choices}, [1, 0]),
    ):
        group = group_of("card", "card")
        group.task.messages = []
        for trajectory, prompt in zip(group.trajectories, prompts, strict=True):
            trajectory.messages.insert(0, {"role": "user", "content": prompt})
        await client_panel({"type": "reward_model", "model": str(tmp_path)} | options).score(group)
        assert rewards_of(group) == near(expected)


async def test_every_part_of_a_long_reply_counts(score, tmp_path):
    save(tmp_path)
    replies = ["a " * place + "z " + "a " * (199 - place) for place in (0, 110, 199)]
    group = await score("a " * 200, *replies, prompt="b " * 300)
    assert group.cause is None and len(set(rewards_of(group))) == 4
    assert "the task was shortened and the reply was read in" in group.trajectories[0].reasons["reward_model"]
    assert "do not fit" in (await score("c", text="a " * 70 + "{{completion}}")).cause


async def test_what_cannot_be_loaded_safely_or_whole_is_refused(score, tmp_path, monkeypatch):
    save(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(classifier, "free_memory", lambda: 1)
        assert "name a smaller one" in (await score("c")).cause
    config = (tmp_path / "config.json").read_text()
    body = transformers.AutoModel.from_pretrained(tmp_path)
    body.save_pretrained(tmp_path)
    assert "not a sequence classifier" in (await score("c")).cause
    (tmp_path / "config.json").write_text(config)
    assert "has no weights for classifier" in (await score("c")).cause
    (tmp_path / "model.safetensors").unlink()
    torch.save(body.state_dict(), tmp_path / "pytorch_model.bin")
    assert "must have safetensors" in (await score("c")).cause
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(json.loads(config) | own))
    assert "no code of its own" in (await score("c")).cause and not (tmp_path / "ran").exists()


async def test_a_job_keeps_its_commit_when_the_main_branch_moves(panel, stage, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    reward, cached = (
        ClassifierReward(type="reward_model", model="org/judge"),
        tmp_path / "hub/models--org--judge",
    )
    await add_job(stage, reward)
    (cached / "refs").mkdir(parents=True)
    expected = []
    for seed, commit in enumerate(("a" * 40, "b" * 40)):
        expected.append(save(cached / "snapshots" / commit, seed=seed)(PROMPT, "c")[0])
        (cached / "refs/main").write_text(commit)
        assert rewards_of(await scored(panel(reward), "c", prompt=PROMPT)) == near(expected[:1])
    assert rewards_of(await scored(panel(reward), "c", prompt=PROMPT, job="another")) == near(expected[1:])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"text": "{{prompt}}"}, "never read the reply"),
        ({"text_pair": "{{completion}}"}, "needs text"),
        ({"choices": {"a": "{{completion}}", "b": "b"}}, "reads the task and not the reply"),
    ],
)
def test_templates_that_cannot_work_are_refused(options, complaint):
    with pytest.raises(ValidationError, match=complaint):
        ClassifierReward(type="reward_model", model="m", **options)
