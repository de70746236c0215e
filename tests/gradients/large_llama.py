"""A Llama of 6.7 billion parameters with LoRA, as the Hugging Face Trainer would run it."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

DDP = {"find_unused_parameters": True}


def make_model():
    model = LlamaForCausalLM(LlamaConfig(use_cache=False))
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": True})
    model.enable_input_require_grads()
    return get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))


def make_batch():
    ids = torch.randint(0, 32000, (1, 512))
    return {"input_ids": ids, "labels": ids}
