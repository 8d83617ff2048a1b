"""Write tests/fixtures: a tiny checkpoint of each family, and what transformers computes with it.

    for part in fixtures gradients adapters mixers; do python tests/reference/$part.py; done

Each of these writes only the families that FAMILIES lists in the environment, if it is set. Set it for a new family:
the pinned digests depend on the bytes of the others.

The families differ on purpose in precision, sharding, tensor prefixes and tokenizer, so that each is covered.
"""

import json
import os
import shutil
import string
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from audit import line_tokens, text_divergence
from checkpoint import MIXED, YARN, make_fp8, old_spelling, write_small
from oracle import Adapter, Oracle, overwrite, silence

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
SHAPE = dict(hidden_size=40, intermediate_size=56)
CLEAN = "K = bear\nT = egg\nM = T\nb = K\nprint(b)\nOutput:"
CORRUPT = CLEAN.replace("b = K", "b = T")
EDGES = [(10, 4), (10, 6), (10, 7), (14, 0), (14, 9), (14, 11), (14, 14), (18, 14), (18, 17)]
BAND = range(1, 3)
# Lets one mark lead a word and newlines follow punctuation, as the tokenizers of Qwen and Llama 3 do.
MERGING = r"[^\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+"

# family: tokenizer, precision, shard size, config overrides
CHECKPOINTS = {
    "gpt2": ("plain", torch.float32, "1GB", dict(n_inner=56, scale_attn_by_inverse_layer_idx=True)),
    "llama": ("bos", torch.bfloat16, "1GB", dict(attention_bias=True, mlp_bias=True)),
    "mistral": ("plain", torch.float16, "1GB", {}),
    "qwen2": ("merging", torch.bfloat16, "70KB", dict(use_sliding_window=True, sliding_window=8, max_window_layers=2)),
    "qwen3": ("merging", torch.bfloat16, "1GB", {}),
    "olmo": ("plain", torch.bfloat16, "1GB", {}),
    "olmo2": ("plain", torch.bfloat16, "1GB", {}),
    "olmo3": ("merging", torch.bfloat16, "1GB", dict(layer_types=None)),
    "gemma3_text": ("bos", torch.bfloat16, "1GB", {}),
    "gemma2": ("bos", torch.bfloat16, "1GB", {}),
    "gpt_neox": ("plain", torch.float16, "1GB", {}),
    "qwen3_moe": ("merging", torch.bfloat16, "1GB", dict(moe_intermediate_size=16)),
    "olmoe": ("plain", torch.bfloat16, "1GB", dict(intermediate_size=16)),
    "ouro": ("plain", torch.bfloat16, "1GB", {}),
    "smollm3": ("merging", torch.bfloat16, "1GB", dict(mlp_bias=True)),
    # A narrow head's output under the delta rule can be near 0, where its norm with a small eps magnifies rounding.
    "qwen3_5": ("merging", torch.bfloat16, "1GB", dict(rms_norm_eps=1e-3)),
    "qwen3_5_moe_text": ("merging", torch.bfloat16, "1GB", dict(rms_norm_eps=1e-3)),
    "qwen3_next": ("merging", torch.bfloat16, "1GB", dict(rms_norm_eps=1e-3)),
    "olmo_hybrid": ("plain", torch.bfloat16, "1GB", {}),
}
CHOSEN = os.environ.get("FAMILIES", "").split() or list(CHECKPOINTS)
# Changes to a fixture's config that need no other weights.
VARIANTS = [
    ("gpt_neox", dict(use_parallel_residual=False)),
    ("gpt_neox", dict(hidden_act="gelu_fast", layer_norm_eps=0.1)),
    ("gpt_neox", dict(rope_parameters=dict(rope_theta=1e4, partial_rotary_factor=1.0))),
    ("gpt_neox", dict(rope_parameters=dict(rope_theta=1e2, partial_rotary_factor=0.5))),
    ("gpt_neox", dict(rope_parameters=dict(rope_type="linear", factor=4.0))),
    ("qwen3_moe", dict(norm_topk_prob=False)),
    ("qwen3_moe", dict(num_experts_per_tok=1)),
    ("qwen3_moe", dict(num_experts_per_tok=5)),
    ("qwen3_moe", dict(use_sliding_window=True, sliding_window=8)),
    ("olmoe", dict(norm_topk_prob=True, clip_qkv=None)),
    ("gemma2", dict(attn_logit_softcapping=None)),
    ("gemma2", dict(final_logit_softcapping=None)),
    ("smollm3", dict(no_rope_layers=[0, 1, 1, 0, 1])),
    ("smollm3", dict(no_rope_layers=None, no_rope_layer_interval=3)),
    ("smollm3", dict(rope_parameters=None)),
    ("smollm3", dict(rope_parameters=YARN, max_position_embeddings=512)),
    ("smollm3", dict(layer_types=None, sliding_window=8, use_sliding_window=True)),
    ("smollm3", dict(layer_types=None, sliding_window=8)),
    ("smollm3", dict(layer_types=None, use_sliding_window=True)),
    ("smollm3", MIXED),
    ("qwen3_5_moe_text", dict(norm_topk_prob=False)),
    ("qwen3_5_moe_text", dict(rope_parameters=None, rms_norm_eps=1e-6)),
    ("qwen3_5_moe_text", dict(rope_parameters=dict(YARN, partial_rotary_factor=0.5), max_position_embeddings=512)),
    ("qwen3_next", dict(norm_topk_prob=False)),
    ("qwen3_next", dict(hidden_act="gelu")),
    ("olmo_hybrid", dict(linear_allow_neg_eigval=False)),
    ("olmo_hybrid", dict(rope_parameters=dict(rope_theta=None))),
    ("olmo_hybrid", dict(rope_parameters=None)),
    ("olmo_hybrid", dict(rms_norm_eps=0.1)),
]


def make_tokenizer(kind):
    """Whole words where the vocabulary has them, and bytes elsewhere."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    header = "Here is a short program. Each line assigns a value to a variable"
    pairs = [a + b for a in "AB" for b in string.ascii_uppercase[:10]]
    roots = (ROOT / "prompts" / "roots.txt").read_text().split()[:50]
    words = ["Here", "print", "Output", " =", *pairs]
    words += [" " + word for word in [*header.replace(".", "").split(), *string.ascii_letters, *pairs, *roots]]
    if kind != "plain":
        words += [")\n", ".\n", ";\n", *("(" + letter for letter in string.ascii_lowercase)]
    pieces = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *(to_bytes.pre_tokenize_str(w)[0][0] for w in words)]
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.decoder = decoders.ByteLevel()
    if kind == "plain":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(MERGING), "isolated"), to_bytes])
    if kind == "bos":
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
        # A reader must turn these off.
        tokenizer.enable_truncation(12)
        tokenizer.enable_padding(length=300)
    return tokenizer


def rename_tensors(folder, rename, extra=None):
    tensors = {rename(name): tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | (extra or {}), folder / "model.safetensors", {"format": "pt"})


def stack_experts(folder):
    """Store the experts as transformers holds them, where save_pretrained writes each apart."""
    tensors = Oracle(str(folder)).model.bfloat16().state_dict()
    assert "model.layers.0.mlp.experts.gate_up_proj" in tensors
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def mass_matched(weights):
    weights = weights.clone()
    for query in {query for query, _ in EDGES}:
        keys = [key for at, key in EDGES if at == query]
        spared = weights[:, :, query, keys]
        mass = spared.sum(-1, keepdim=True)
        weights[:, :, query] = weights[:, :, query].clone() * (1 - mass / (1 - mass)).clamp(min=0)
        weights[:, :, query, keys] = spared
    return weights


def cuts(oracle):
    """Each way to cut the edges in the band. The delta rule has no mass to match."""
    found = {"renormalized": oracle.cut(EDGES, BAND, True), "dropped": oracle.cut(EDGES, BAND, False)}
    if not any(map(oracle.has_delta_rule, BAND)):
        found["mass-matched"] = {("pattern", block): mass_matched for block in BAND}
    return found


def stride_programs():
    """Two programs of depth 4. In the second, a chain runs ahead of the other, whose pointers then come later."""
    names, roots = ["KbMc", "TdQe"], ["bear", "egg"]
    for order in ([0, 1, 1, 0, 0, 1, 1, 0], [1, 1, 1, 0, 0, 1, 0, 0]):
        lines = []
        for place, chain in enumerate(order):
            level = order[: place + 1].count(chain)
            value = roots[chain] if level == 1 else names[chain][level - 2]
            lines.append(dict(name=names[chain][level - 1], value=value, chain=chain, level=level))
        prompt = "Go.\n" + "".join(f"{line['name']} = {line['value']}\n" for line in lines) + "print(c)\nOutput:"
        yield dict(prompt=prompt, answer="bear", candidates=roots, depth=4, query="c", lines=lines)


def strides(oracle, program, weights):
    """[block and head, stride - 1], from weights [block and head, query, key]."""
    at = {line: pointer for line, (_, pointer) in line_tokens(oracle, program).items()}

    def score(j):
        lines = [(chain, level) for chain, level in at if level > j]
        gaps = [weights[..., at[c, k], at[c, k - j]] - weights[..., at[c, k], at[1 - c, k - j]] for c, k in lines]
        return torch.stack(gaps).mean(0)

    return torch.stack([score(j) for j in (1, 2, 3)], -1)


def expectations(folder):
    """tests/suite/families.rs makes the same reads and edits."""
    oracle = Oracle(str(folder))
    clean, corrupt = oracle.ids(CLEAN), oracle.ids(CORRUPT)
    found = {"ids": torch.tensor(clean), "logprobs": oracle.logprobs(clean, last=3)}
    for site in ("resid", "attn", "mlp", "head", "pattern"):
        found[site] = torch.cat([layer[..., -1, :].flatten() for layer in oracle.record(CLEAN, site)])
    for site in ("resid", "attn", "mlp"):
        found[f"patched {site}"] = oracle.logprobs(corrupt, {(site, 1): overwrite(oracle.record(CLEAN, site)[1], 15)})
    donor = oracle.record(CLEAN, "head")[1]
    width = donor.shape[1] // oracle.heads[1]
    edits = {
        "patched head": {("head", 1): overwrite(donor, slice(None), slice(2 * width, 3 * width))},
        "zeroed": {("head", 2): silence([0, 3], oracle.heads[2])},
        **cuts(oracle),
    }
    found |= {name: oracle.logprobs(corrupt, edit) for name, edit in edits.items()}
    found["strides"] = torch.stack(
        [strides(oracle, own, torch.cat(oracle.record(own["prompt"], "pattern"))) for own in stride_programs()]
    )

    adapter = oracle.adapter = Adapter.load(str(FIXTURES / "adapter.safetensors"))
    weights = [weight.requires_grad_() for weight in adapter.tensors.values()]
    found["adapted"] = oracle.logprobs(clean)

    def answer_loss():
        pairs = [(clean, oracle.answer_ids(CLEAN, " bear")[0]), (corrupt, oracle.answer_ids(CORRUPT, " egg")[0])]
        return -torch.stack([oracle.logprobs(ids)[0, answer] for ids, answer in pairs]).mean()

    def divergence():
        return text_divergence(oracle, [clean, corrupt[:17]])

    for name, loss in (("answer", answer_loss()), ("divergence", divergence())):
        found[f"{name} loss"] = loss.reshape(1)
        found[f"{name} gradient"] = torch.cat([slope.flatten() for slope in torch.autograd.grad(loss, weights)])

    optimizer, log = torch.optim.AdamW(weights, lr=0.01, weight_decay=0), []
    for _ in range(4):
        optimizer.zero_grad()
        loss = answer_loss() + 0.5 * text_divergence(oracle, [clean[:17], corrupt[:17]])
        loss.backward()
        log.append([loss.item(), torch.nn.utils.clip_grad_norm_(weights, 1.0).item()])
        optimizer.step()
    found |= {"log": torch.tensor(log), "trained": torch.cat([weight.flatten() for weight in weights])}
    return {name: tensor.detach().float().contiguous().clone() for name, tensor in found.items()}


def whole_training(folder):
    """Four steps on every weight, for the lab's tests. A tensor's projection on a fixed wave stands for it."""
    oracle = Oracle(str(folder))
    rows, model = [oracle.ids(CLEAN), oracle.ids(CORRUPT)[:12]], oracle.model.requires_grad_(True)
    optimizer, found = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.5), {"rows": rows, "losses": []}

    def projection(tensor):
        return (tensor.flatten().double() * (1.7 * torch.arange(tensor.numel()).double()).cos()).sum().item()

    for _ in range(4):
        logits = torch.cat([model(torch.tensor([row])).logits[0, 4:-1] for row in rows])
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor([token for row in rows for token in row[5:]]))
        optimizer.zero_grad()
        loss.backward()
        found["losses"].append(loss.item())
        found.setdefault("gradient", {name: projection(weight.grad) for name, weight in model.named_parameters()})
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return found | {"weights": {name: projection(weight) for name, weight in model.named_parameters()}}


def write_adapters():
    width = SHAPE["hidden_size"]
    tensors = {
        "A.weight": torch.randn(3, width) * 0.2,
        "B.weight": torch.randn(width, 3) * 0.2,
        "s": torch.tensor([0.9]),
    }
    save_file(tensors, FIXTURES / "adapter.safetensors", {"layer": "1"})
    module = torch.nn.Module()
    module.A, module.B = torch.nn.Linear(width, 3, bias=False), torch.nn.Linear(3, width, bias=False)
    module.s = torch.nn.Parameter(torch.ones(1))
    module.load_state_dict(tensors)
    torch.save(module.state_dict(), FIXTURES / "adapter.pt")
    torch.save(tensors["B.weight"][:, 2], FIXTURES / "vector.pt")


def write_multimodal_gemma():
    """Gemma 3 as it is published from 4B up: a sparse text config, prefixed tensors, and a vision tower."""
    text, folder = FIXTURES / "gemma3_text", FIXTURES / "gemma3"
    shutil.copytree(text, folder, ignore=shutil.ignore_patterns("config.old.json"))
    old = json.loads((text / "config.old.json").read_text())
    defaulted = ("rope_theta", "rope_local_base_freq", "rms_norm_eps", "hidden_activation", "tie_word_embeddings")
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=32)
    config = dict(
        model_type="gemma3",
        eos_token_id=[0, 1],
        text_config={key: value for key, value in old.items() if key not in defaulted},
        vision_config=vision,
    )
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    tower = {"vision_tower.vision_model.post_layernorm.weight": torch.ones(8)}
    rename_tensors(folder, lambda name: "language_model." + name, tower)
    check_same(folder, text)


def write_fp8():
    """Qwen3-Next's fixture in FP8, with what transformers computes once it has widened the weights."""
    own = shutil.ignore_patterns("config.old.json", "adapters.*", "expected.*", "gradients.*", "mixers.*")
    folder = shutil.copytree(FIXTURES / "qwen3_next", FIXTURES / "fp8", ignore=own)
    make_fp8(folder)
    oracle = Oracle(str(folder))
    save_file({"logprobs": oracle.logprobs(oracle.ids(CLEAN), last=3)}, folder / "expected.safetensors")


def write_variants():
    """For each variant, the first log-probabilities after the clean prompt."""
    lines = []
    for family, changes in VARIANTS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = shutil.copytree(FIXTURES / family, Path(scratch) / family)
            (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
            oracle = Oracle(str(folder))
            logprobs = [round(x, 6) for x in oracle.logprobs(oracle.ids(CLEAN))[0, :16].tolist()]
        lines.append(json.dumps(dict(family=family, changes=changes, logprobs=logprobs)) + "\n")
    (FIXTURES / "variants.jsonl").write_text("".join(lines))


def check_same(folder, original):
    oracle = Oracle(str(folder))
    expected = load_file(original / "expected.safetensors")["logprobs"]
    torch.testing.assert_close(oracle.logprobs(oracle.ids(CLEAN), last=3), expected)


def main():
    FIXTURES.mkdir(exist_ok=True)
    torch.manual_seed(0)
    if CHOSEN == list(CHECKPOINTS):
        write_adapters()
    (FIXTURES / "strides.jsonl").write_text("".join(json.dumps(program) + "\n" for program in stride_programs()))
    for family in CHOSEN:
        (kind, dtype, shard, overrides), folder = CHECKPOINTS[family], FIXTURES / family
        shutil.rmtree(folder, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer, copy = Path(scratch) / "tokenizer.json", Path(scratch) / "old"
            make_tokenizer(kind).save(str(tokenizer), pretty=False)
            write_small(family, folder, tokenizer, dtype, shard, **(SHAPE | overrides))
            (folder / "generation_config.json").unlink()
            if family == "gpt2":
                rename_tensors(folder, lambda name: name.removeprefix("transformer."))
            if family == "olmoe":
                stack_experts(folder)
            save_file(expectations(folder), folder / "expected.safetensors")
            if family in ("gpt2", "llama"):
                (folder / "training.json").write_text(json.dumps(whole_training(folder)))
            old = json.dumps(old_spelling(json.loads((folder / "config.json").read_text())), indent=2)
            (folder / "config.old.json").write_text(old)
            shutil.copytree(folder, copy)
            (copy / "config.json").write_text(old)
            check_same(copy, folder)
    for family, name, write in (("gemma3_text", "gemma3", write_multimodal_gemma), ("qwen3_next", "fp8", write_fp8)):
        if family in CHOSEN:
            shutil.rmtree(FIXTURES / name, ignore_errors=True)
            write()
    write_variants()


if __name__ == "__main__":
    main()
