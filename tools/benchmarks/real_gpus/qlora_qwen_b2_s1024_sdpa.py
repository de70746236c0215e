"""QLoRA on Qwen2.5-1.5B: NF4 weights, float16 arithmetic, checkpointed, sdpa attention. Measured on a T4."""

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import BitsAndBytesConfig, Qwen2Config, Qwen2ForCausalLM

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
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float16)
    options = {"quantization_config": nf4, "dtype": torch.float16, "attn_implementation": "sdpa"}
    base = prepare_model_for_kbit_training(Qwen2ForCausalLM.from_pretrained("qwen", config=config, **options))
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    model = get_peft_model(base, LoraConfig(r=32, lora_alpha=64, target_modules=targets, task_type="CAUSAL_LM"))
    model.enable_input_require_grads()
    return model.train()


def make_batch():
    return torch.randint(0, 151936, (2, 1024))


def step(model, ids):
    return model(input_ids=ids, labels=ids).loss
