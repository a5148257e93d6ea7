"""Random-weight models of real architectures. They prove plumbing and arithmetic, never learning."""

import json
import random

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from millrace_services.chat import ChatFormat

TEACHING_STEPS = 400
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    + "<|im_start|>assistant\n"
)
SIZE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
}
WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": SIZE,
    "mistral": SIZE | {"sliding_window": 6},
    "qwen2": SIZE | WINDOWED | {"use_sliding_window": True},
    "qwen3": SIZE,
    "gemma": SIZE,
    "gemma2": SIZE | WINDOWED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3_text": SIZE | WINDOWED,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512, "initializer_range": 0.2},
}


def save_tiny_model(folder, family="llama", phrases=(), **changes):
    vocabulary = ["<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(vocabulary[:2])
    tokenizer.add_tokens(list(phrases))
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=TEMPLATE)
    fast.save_pretrained(folder)
    torch.manual_seed(0)
    ids = {
        "vocab_size": tokenizer.get_vocab_size(),
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **FAMILIES[family] | changes, **ids)
    ).save_pretrained(folder)
    return str(folder)


def save_tool_caller(folder):
    """A tiny model taught one habit: to call `shout` on a random letter, and then to say a few more."""
    # With a token for each fixed part of the call, the habit is a few tokens long, and is learned for sure.
    phrases = ['<tool_call>{"name": "shout", "arguments": {"text": "', '"}}</tool_call>', "assistant"]
    sizes = {"initializer_range": 0.02, "max_position_embeddings": 2048}
    chat = ChatFormat(save_tiny_model(folder, phrases=phrases, **sizes))
    model, choose = AutoModelForCausalLM.from_pretrained(folder), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    parameters = {"properties": {"text": {"type": "string"}}, "required": ["text"], "type": "object"}
    tools = [{"type": "function", "function": {"name": "shout", "parameters": parameters}}]
    for _ in range(TEACHING_STEPS):
        letter, word = choose.choice("abcd"), "".join(choose.choices("ab12", k=3))
        function = {"name": "shout", "arguments": json.dumps({"text": letter})}
        messages = [
            {"role": "user", "content": f"task {choose.randrange(40)}"},
            {"role": "assistant", "tool_calls": [{"id": "x", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": "x", "content": letter.upper()},
        ]
        last = chat.demonstration(messages, tools, {"role": "assistant", "content": word})
        first = chat.demonstration(messages[:1], tools, messages[1])
        ids = torch.tensor([last.prompt_ids + last.sampled_ids])
        labels = torch.full_like(ids, -100)
        for turn in (first, last):
            labels[0, len(turn.prompt_ids) :][: len(turn.sampled_ids)] = torch.tensor(turn.sampled_ids)
        model(input_ids=ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return str(folder)


def reference_model(base):
    return AutoModelForCausalLM.from_pretrained(base, dtype="float32", attn_implementation="eager").eval()


def save_random_adapter(base, folder, seed):
    """Returns the peft model, as the reference for the adapter that it saves."""
    torch.manual_seed(seed)
    config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(reference_model(base), config).eval()
    model.save_pretrained(folder)
    return model


def reference_logprobs(model, prompt, sampled, temperature=1.0):
    """One plain pass over one sequence."""
    logits = model(input_ids=torch.tensor([prompt + sampled])).logits[0, len(prompt) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1)[range(len(sampled)), sampled]
