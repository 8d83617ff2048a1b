"""Write tests/fixtures/lab.json: steps of the lab's training in PyTorch, for src/experiments/lab/train/tests.rs.

    python tests/reference/lab.py

The model is transformers' GPT-2, with a head of its own, and starts from weights that the test can make too. Dropout is
wherever transformers has it; only its masks are replaced, by those that crates/engine/src/dropout.rs defines.
"""

import json
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import GPT2Config, GPT2LMHeadModel

FIXTURE = Path(__file__).resolve().parents[1] / "fixtures" / "lab.json"
# The first two begin alike. The last is longer than a tile of keys.
ROWS = [[5, 9, 7, 1, 5, 9, 7], [5, 9, 6, 1, 5, 9, 6], [5 + number * number % 9 for number in range(38)]]
PROMPT = 4
WORD = 2**32


def derive(key, index):
    x = (key + (index + 1) * 0x9E3779B9) % WORD
    x = (x ^ x >> 16) * 0x85EBCA6B % WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 % WORD
    return x ^ x >> 16


def dropout_for(row, seed):
    """In place of torch's. transformers reaches the sites in the order of their numbers."""
    keys, sites = [], count()
    for token in row:
        keys.append(derive(keys[-1] if keys else seed, token))

    def dropout(x, p, training, inplace=False):
        site = WORD - 1 - next(sites)
        own = [derive(key, site) for key in keys]
        if x.dim() == 3:
            draws = [[derive(key, column) for column in range(x.shape[-1])] for key in own]
        else:
            draws = [
                [
                    [derive(derive(key, head), max(query - at, 0)) for at in range(len(row))]
                    for query, key in enumerate(own)
                ]
                for head in range(x.shape[1])
            ]
        return x * (torch.tensor(draws) >= int(p * WORD)) / (1 - p)

    return dropout


def wave(size):
    return (1.7 * torch.arange(size, dtype=torch.float64)).cos()


def start(name, size):
    """A chirp, since a matrix filled with a plain wave has rank 2. A norm's weights are around 1."""
    chirp = (0.37 * torch.arange(size, dtype=torch.float64) ** 2 + sum(name.encode())).cos()
    return 0.3 * chirp + (".ln_" in name and name.endswith("weight"))


def train(dropout, passes):
    """`passes` has each step's. The two blocks are the same modules in every pass."""
    chances = dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), dropout)
    shape = dict(vocab_size=15, n_positions=40, n_embd=16, n_head=4, n_layer=2, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(GPT2Config(**shape, **chances, tie_word_embeddings=False, attn_implementation="eager"))
    weights, blocks = dict(model.train().named_parameters()), list(model.transformer.h)
    for name, weight in weights.items():
        weight.data.copy_(start(name, weight.numel()).reshape(weight.shape))
    optimizer = torch.optim.AdamW(weights.values(), lr=1e-3, weight_decay=0.5)

    def projections(of):
        return {name: (of(weight).flatten().double() @ wave(weight.numel())).item() for name, weight in weights.items()}

    found = {"dropout": dropout, "passes": passes, "losses": []}
    for step, times in enumerate(passes):
        model.transformer.h = torch.nn.ModuleList(blocks * times)
        logits = []
        for row in ROWS:
            with patch("torch.nn.functional.dropout", dropout_for(row, step)):
                logits.append(model(torch.tensor([row]), use_cache=False).logits[0, PROMPT - 1 : -1])
        answers = torch.tensor([token for row in ROWS for token in row[PROMPT:]])
        loss = torch.nn.functional.cross_entropy(torch.cat(logits), answers)
        optimizer.zero_grad()
        loss.backward()
        found["losses"].append(loss.item())
        found.setdefault("gradient", projections(lambda weight: weight.grad))
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
    return found | {"weights": projections(lambda weight: weight)}


if __name__ == "__main__":
    cases = {"untied": train(0.0, [1] * 4), "looped": train(0.0, [3, 1, 2, 3]), "dropout": train(0.2, [2, 1, 1, 2])}
    FIXTURE.write_text(json.dumps({"rows": ROWS, "prompt": PROMPT, "cases": cases}) + "\n")
