"""BERT from transformers, on a padded batch."""

import torch
from transformers import BertConfig, BertForMaskedLM

AUTOCAST = None


def make_model():
    return BertForMaskedLM(BertConfig(vocab_size=8000, num_hidden_layers=3))


def make_batch():
    ids = torch.randint(5, 8000, (16, 300))
    return {"input_ids": ids, "labels": ids, "attention_mask": (torch.arange(300) < 280).long().repeat(16, 1)}


def step(model, batch):
    return model(**batch).loss
