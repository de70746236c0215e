"""DistilBert base without a head, 4 x 128 tokens, autocast and AdamW. Measured on a T4."""

import torch
from transformers import DistilBertConfig, DistilBertModel

AUTOCAST = torch.bfloat16
OPTIONS = {"optimizer": "AdamW", "steps": 2}


def make_model():
    return DistilBertModel(DistilBertConfig()).train()


def make_batch():
    return torch.randint(0, 30521, (4, 128))


def step(model, ids):
    return model(input_ids=ids).last_hidden_state.float().pow(2).mean()
