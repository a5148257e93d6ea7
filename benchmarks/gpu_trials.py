"""What gpu_check.py runs, each in a process of its own.

A trial imports only what it calls, so that a missing package stops no other.
"""

import asyncio
import math
import random
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from gpu_models import SIZES, Size, save_model

RANK = 16
LONG_STEP = 5e-3  # a learning rate at which one step stands out from rounding
GRADIENT_ERRORS = {"float32": 0.002, "bfloat16": 0.15}  # of the gradient's norm
LOGPROB_GAPS = {"float32": 0.002, "bfloat16": 0.1}  # the median, in nats
ROUNDING_ERROR = 0.15  # of a weight's norm; 4 bits make about 0.09
PLAIN_SEQUENCES = 4  # in a pass; the 8B then takes most of an H100
TIMED_ROUNDS = 2


class Disagreement(Exception):
    pass


class NotInstalled(Exception):
    pass


class Model(NamedTuple):
    size: Size
    folder: Path
    device_name: str
    flops: float  # the device's best on one large product
    layer_parameters: int
    head_parameters: int

    def __str__(self) -> str:
        return f"on {self.device_name}, whose measured peak is {self.flops / 1e12:.3g} TFLOP/s"


def build(size: Size, folder: Path) -> Model:
    import torch

    if _device() == "cpu" and size != SIZES["tiny"]:
        raise RuntimeError(f"torch {torch.__version__} cannot use this machine's GPU")
    counts = save_model(size, folder, _device())
    matrix = torch.randn(size.matrix, size.matrix, dtype=getattr(torch, size.dtypes[-1]), device=_device())
    seconds = min(_timed(torch.mm, matrix, matrix)[0] for _ in range(20))
    name = torch.cuda.get_device_name() if _device() == "cuda" else "a CPU"
    return Model(size, folder, name, 2 * size.matrix**3 / seconds, *counts)


def fast_against_plain(model: Model, dtype: str, quantize: str = "none") -> str:
    """After a step, since half of a new adapter has no gradient."""
    import torch
    from peft import PeftModel

    trainer, adapter = _after_a_step(model, dtype, quantize)
    size = model.size._replace(groups=2)
    examples = _examples(size, seed=1)
    trainer.pack_tokens = size.prompt_tokens // 2 + size.replies * size.reply_tokens  # a pack for each group
    trainer.accumulate(examples)
    plain = PeftModel.from_pretrained(_plain_model(model, dtype), adapter, is_trainable=True)
    gap = _gap(trainer, examples, _plain_passes(plain, examples, 1))
    if quantize != "none":  # it is compared with replicas on the unrounded weights, and trains on these
        _round_to_4_bits(plain)
        plain.zero_grad()
        _plain_passes(plain, examples, 1)
    twins = dict(plain.named_parameters())
    found = torch.cat([each.grad.flatten() for each in trainer.parameters.values()])
    expected = torch.cat([twins[name].grad.flatten() for name in trainer.parameters])
    error = ((found - expected).norm() / expected.norm()).item()
    report = f"gradients differ by {error:.2%}, and log-probabilities by {gap:.2g}"
    if not (error <= GRADIENT_ERRORS[dtype] and gap <= LOGPROB_GAPS[dtype]):
        raise Disagreement(f"{report}; the limits are {GRADIENT_ERRORS[dtype]:.1%} and {LOGPROB_GAPS[dtype]}")
    return _require_fastest(trainer, report)


def engine_against_learner(model: Model, dtype: str) -> str:
    from engine_sides import ANSWER_SECONDS

    from millrace_inference.embedded.engine import Engine
    from millrace_inference.embedded.model.fused_weights import FusedSwitch
    from millrace_learner.algorithms.examples import TrainingExample
    from millrace_schemas.api.completions import Sampling
    from millrace_services.process.settings import Settings

    trainer, folder = _after_a_step(model, dtype)
    engine = Engine(str(model.folder), Settings(engine_dtype=dtype))
    adapter = engine.switch.load(folder)
    sampling = Sampling(n=2, max_tokens=min(32, model.size.reply_tokens), temperature=1.0, seed=0)
    sequences = [
        each for prompt in model.size.prompts(1) for each in engine.prepare(adapter, prompt, sampling)
    ]
    for sequence in engine.start(sequences):
        sequence.finished.result(ANSWER_SECONDS)
    report = _compare_samples(
        trainer, [TrainingExample(each.tokens, each.logprobs, 0.0) for each in sequences], dtype
    )
    if not isinstance(engine.switch, FusedSwitch):
        raise Disagreement(f"{report}, but the engine left its fastest path, as its warning says")
    return report


def vllm_against_learner(model: Model, dtype: str) -> str:
    """It is started as a replica starts it, with the plan's share of a card that a learner is on."""
    import msgspec

    from millrace_inference.vllm.command import Command
    from millrace_inference.vllm.connection import read
    from millrace_inference.vllm.servers import Source, started
    from millrace_learner.algorithms.examples import TrainingExample
    from millrace_schemas.api.completions import NEUTRAL_SAMPLING, Completion
    from millrace_services.process.settings import Settings

    if not (command := Command.find(Settings.from_env())):
        raise NotInstalled("vLLM")
    trainer, folder = _after_a_step(model, dtype)
    body = NEUTRAL_SAMPLING | {"model": "trained", "temperature": 1, "seed": 0, "logprobs": 0}
    body |= {"max_tokens": min(32, model.size.reply_tokens), "return_token_ids": True}

    async def sample() -> list[TrainingExample]:
        examples = []
        async with started(command, Source(str(model.folder))) as vllm:
            await vllm.load_adapter("trained", folder)
            for prompt in model.size.prompts(1):
                async with await vllm.complete(body | {"prompt": prompt}) as response:
                    [reply] = msgspec.json.decode(await read(response), type=Completion).choices
                examples.append(TrainingExample(prompt + reply.token_ids, reply.logprobs.token_logprobs, 0.0))
        return examples

    return _compare_samples(trainer, asyncio.run(sample()), dtype)


def learner_speed(model: Model, quantize: str = "none") -> str:
    train = _train(model.size.dtypes[-1], quantize=quantize)
    trainer = _trainer(model, train)
    report = _training_speed(model, lambda examples: trainer.update(examples)["computed_tokens"])
    stem = model.size.prompt_tokens // 2
    return _beside_estimate(model, train, trainer, stem + trainer.largest_pack, report)


def long_trajectory(model: Model) -> str:
    """The share leaves out attention, which at this length is most of the work."""
    train, tokens = _train(model.size.dtypes[-1]), model.size.long_tokens
    size = model.size._replace(groups=1, replies=1, prompt_tokens=tokens // 2, reply_tokens=tokens // 2)
    trainer = _trainer(model, train)
    report = _training_speed(
        model._replace(size=size), lambda examples: trainer.update(examples)["computed_tokens"]
    )
    return _require_fastest(trainer, _beside_estimate(model, train, trainer, tokens, report))


def plain_training_speed(model: Model) -> str:
    import torch
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    plain = get_peft_model(_plain_model(model, model.size.dtypes[-1]), config)
    trained = [each for each in plain.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)

    def step(examples: list[Any]) -> int:
        _plain_passes(plain, examples, PLAIN_SEQUENCES)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return sum(len(each.tokens) - 1 for each in examples)

    return _training_speed(model, step)


def sampling_speed(model: Model, side: str) -> str:
    """The share counts only the sampled tokens' work, though the time includes the prompts'."""
    from engine_sides import SIDES, Trial

    size = model.size
    streams, longest = size.groups * size.replies, size.prompt_tokens + size.reply_tokens
    generate = SIDES[side](Trial(str(model.folder), size.dtypes[-1], 1.0, streams, longest))
    generate(size.prompts(0) * size.replies, 2)
    seconds, tokens = _timed(generate, size.prompts(1) * size.replies, size.reply_tokens)
    return _rates(model, tokens, 2 * (model.layer_parameters + model.head_parameters) * tokens, seconds)


def _training_speed(model: Model, step: Callable[[list[Any]], float]) -> str:
    """Both sides are credited with every sequence's tokens, but only with the arithmetic that they did."""
    size = model.size
    step(_examples(size, seed=0))
    seconds, computed = min(_timed(step, _examples(size, seed + 1)) for seed in range(TIMED_ROUNDS))
    sequences = size.groups * size.replies
    # Frozen weights cost 2 operations a parameter and token in each direction, attention aside.
    work = 4 * (model.layer_parameters * computed + model.head_parameters * sequences * size.reply_tokens)
    return _rates(model, sequences * (size.prompt_tokens + size.reply_tokens), work, seconds)


def _rates(model: Model, tokens: int, operations: float, seconds: float) -> str:
    share = operations / seconds / model.flops
    return f"{tokens / seconds:9,.0f} tokens/s, {share:5.1%} of peak, {_peak() / 2**30:4.1f} GiB"


def _peak() -> int:
    import torch

    if _device() == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _beside_estimate(model: Model, train: Any, trainer: Any, tokens: int, report: str) -> str:
    """A card's peak counts only tensors, as the estimate does. A CPU's is that of the whole process."""
    from memory_plan import TOLERANCE, learner_estimate

    estimate = learner_estimate(str(model.folder), train, trainer, tokens)
    backend = next(each.value for each in trainer.plan if each.name == "backend")
    report += f" (the plan estimates {estimate / 2**30:.1f} GiB); on {backend}, in passes of {tokens:,}"
    if _device() == "cuda" and _peak() > (1 + TOLERANCE) * estimate:
        raise Disagreement(f"{report}; the plan would leave the learner too little")
    return report


def _require_fastest(trainer: Any, report: str) -> str:
    fastest = {"forward_pass": "fused", "attention": "flex"}  # a CPU has no choice of attention
    for choice in trainer.plan:
        if fastest.get(choice.name, choice.value) != choice.value:
            raise Disagreement(f"{report}, but the learner left its fastest path: {choice.reason}")
    return report + "".join(f"; {each.name} is {each.value}" for each in trainer.plan if each.name in fastest)


def _round_to_4_bits(plain: Any) -> None:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for name, weight in plain.named_parameters():
        if name.endswith("base_layer.weight"):
            values = dequantize_4bit(*quantize_4bit(weight.data.flatten(), quant_type="nf4")).view_as(weight)
            if not (error := (values - weight).float().norm() / weight.float().norm()) < ROUNDING_ERROR:
                raise Disagreement(f"bitsandbytes changes {name} by {error:.0%}")
            weight.data = values


def _compare_samples(trainer: Any, examples: list[Any], dtype: str) -> str:
    from millrace_learner.data.random_adapter import NO_ADAPTER

    sampled = [logprob for each in examples for logprob in each.logprobs]
    gap, before = _gap(trainer, examples, sampled), _gap(trainer, examples, sampled, NO_ADAPTER)
    report = f"log-probabilities differ by {gap:.2g}, and by {before:.2g} from those before the step"
    if not gap <= (limit := min(LOGPROB_GAPS[dtype], before / 2)):
        raise Disagreement(f"{report}; the limit is {limit:.2g}")
    return report


def _train(dtype: str, **changes: Any) -> Any:
    from millrace_schemas.config.train import TrainSpec

    return TrainSpec(dtype=dtype, lora_rank=RANK, temperature=1.0, **changes)


def _trainer(model: Model, train: Any) -> Any:
    from millrace_learner.training.trainer import Trainer

    return Trainer(str(model.folder), train, None, model.folder / "cores")


def _after_a_step(model: Model, dtype: str, quantize: str = "none") -> tuple[Any, Path]:
    """A trainer, and the adapter that it would publish."""
    trainer = _trainer(model, _train(dtype, learning_rate=LONG_STEP, quantize=quantize))
    if trainer.update(_examples(model.size._replace(groups=2), seed=0)) is None:
        raise Disagreement("the learner's gradient is not finite")
    folder = Path(tempfile.mkdtemp(dir=model.folder))
    for name, content in trainer.snapshot().files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else b"".join(content))
    return trainer, folder


def _examples(size: Size, seed: int) -> list[Any]:
    """With no sampler's log-probabilities, they count as on-policy."""
    from millrace_learner.algorithms.examples import TrainingExample

    draw, length = random.Random(f"replies {seed}"), size.reply_tokens
    return [
        TrainingExample(prompt + size.tokens(draw, length), [math.nan] * length, draw.uniform(-1, 1))
        for prompt in size.prompts(seed)
        for _ in range(size.replies)
    ]


def _gap(trainer: Any, examples: list[Any], expected: list[float], adapter: Any = None) -> float:
    from millrace_learner.data.packing import pack

    found = trainer.logprobs([pack([each], len(each.tokens))[0] for each in examples], adapter)
    distances = [abs(one - other) for one, other in zip(found, expected, strict=True)]
    return median(distances) if all(map(math.isfinite, distances)) else math.inf


def _plain_model(model: Model, dtype: str) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model.folder, dtype=dtype).to(_device())


def _plain_passes(plain: Any, examples: list[Any], at_once: int) -> list[float]:
    """Adds up the policy gradient over whole sequences of one length, and gives their log-probabilities."""
    import torch

    length, logprobs = len(examples[0].logprobs), []
    for first in range(0, len(examples), at_once):
        some = examples[first : first + at_once]
        ids_BS = torch.tensor([each.tokens for each in some], device=_device())
        with torch.autocast(_device(), torch.bfloat16, enabled=plain.dtype == torch.bfloat16):
            logits_BTV = plain(input_ids=ids_BS[:, :-1], logits_to_keep=length, use_cache=False).logits
        logprobs_BT = logits_BTV.float().log_softmax(2).gather(2, ids_BS[:, -length:, None])[..., 0]
        advantages_B1 = logprobs_BT.new_tensor([[each.advantage] for each in some])
        (-(advantages_B1 * logprobs_BT).sum() / (length * len(examples))).backward()
        logprobs += logprobs_BT.flatten().tolist()
    return logprobs


def _timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    import torch

    finish = torch.get_device_module(_device()).synchronize
    finish()
    started, result = time.perf_counter(), work(*arguments)
    finish()
    return time.perf_counter() - started, result


def _device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"
