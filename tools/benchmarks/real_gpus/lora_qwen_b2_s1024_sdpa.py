"""LoRA on Qwen2.5-1.5B in float16, checkpointed, sdpa attention. Measured on a T4.

The source keeps the model's output, and so its logits, until the optimizer has stepped.
"""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Qwen2Config

AUTOCAST = None
OPTIONS = {"optimizer": "AdamW", "steps": 2, "checkpoint": True}


def make_model():
    config = Qwen2Config(
        hidden_size=1536,
        intermediate_size=8960,
        num_hidden_layers=28,
        num_attention_heads=12,
        num_key_value_heads=2,
        vocab_size=151936,
        tie_word_embeddings=True,
        use_cache=False,
    )
    base = AutoModelForCausalLM.from_config(config, dtype=torch.float16, attn_implementation="sdpa")
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    model = get_peft_model(base, LoraConfig(r=32, lora_alpha=64, target_modules=targets, task_type="CAUSAL_LM"))
    model.enable_input_require_grads()
    return model.train()


def make_batch():
    return torch.randint(0, 151936, (2, 1024))


def step(model, ids):
    return model(input_ids=ids, labels=ids).loss
