"""Write what PyTorch and PEFT give for each kind of adapter, for tests/suite/adapters.rs; or check an export.

python tests/reference/adapters.py                 writes each fixture's adapters.safetensors, and PEFT folders
python tests/reference/adapters.py MODEL...        trains a LoRA on each, exports it, and has PEFT load that
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from audit import text_divergence
from fixtures import CHOSEN, CLEAN, CORRUPT, FIXTURES, ROOT
from oracle import Adapter, Oracle, load

BINARY = os.environ.get("CHAINPROBE", ROOT / "target/release/chainprobe")
RANK = 2
BAND = [1, 3]
# Those that chainprobe draws for the first four steps, with seed 0.
REENTRIES = [2, 1, 2, 1]
# The ends of the modules' names, in the order of chainprobe's parameters.
ENDINGS = """q_proj k_proj v_proj c_attn query_key_value in_proj_qkv in_proj_qkvz in_proj_z g_proj in_proj_b b_proj
    in_proj_ba in_proj_a a_proj o_proj out_proj attn.c_proj dense gate_proj c_fc dense_h_to_4h up_proj down_proj
    mlp.c_proj dense_4h_to_h shared_expert_gate""".split()
# Each family with a PEFT folder, and the module that gets a rank and a scale of its own.
WITH_PEFT = {
    "llama": "v_proj",
    "gpt2": "c_fc",
    "gpt_neox": "dense",
    "qwen3_5": "in_proj_a",
    "qwen3_next": "in_proj_qkvz",
}


def filled(shapes):
    """Tensors of these shapes, whose numbers in order are a fixed wave. The scale s is 0.9."""
    sizes = [torch.Size(shape).numel() for shape in shapes.values()]
    wave = (0.15 * (1.3 * torch.arange(sum(sizes)).double() ** 1.1).sin()).float().split(sizes)
    tensors = {name: part.reshape(shape).clone() for (name, shape), part in zip(shapes.items(), wave, strict=True)}
    return tensors | ({"s": torch.tensor([0.9])} if "s" in shapes else {})


def lora_shapes(oracle):
    shapes = {}
    for ending in ENDINGS:
        for name, module in oracle.blocks[1].named_modules():
            if f".{name}".endswith(f".{ending}"):
                outputs, inputs = module.weight.shape if isinstance(module, torch.nn.Linear) else module.weight.T.shape
                shapes |= {f"h.1.{name}.lora_A.weight": (RANK, inputs), f"h.1.{name}.lora_B.weight": (outputs, RANK)}
    return shapes


def trained(folder, adapter):
    """Four steps of AdamW, and the text and log-probabilities before them."""
    looped = {count: Oracle(folder, adapter, loops=adapter.band and dict(band=BAND, count=count)) for count in (1, 2)}
    oracle = looped[2]
    clean, corrupt = oracle.ids(CLEAN), oracle.ids(CORRUPT)
    found = {
        "logprobs": oracle.logprobs(clean)[0, :32],
        "text": torch.tensor(oracle.generate(clean, 12, {}, stop=False)),
    }
    weights = [weight.requires_grad_() for weight in adapter.tensors.values()]
    optimizer, log = torch.optim.AdamW(weights, lr=0.01, weight_decay=0), []
    for count in REENTRIES:
        pairs = [(clean, oracle.answer_ids(CLEAN, " bear")[0]), (corrupt, oracle.answer_ids(CORRUPT, " egg")[0])]
        loss = -torch.stack([looped[count].logprobs(ids)[0, answer] for ids, answer in pairs]).mean()
        loss = loss + 0.5 * text_divergence(looped[1], [clean[:17], corrupt[:17]])
        optimizer.zero_grad()
        loss.backward()
        log.append([loss.item(), torch.nn.utils.clip_grad_norm_(weights, 1.0).item()])
        optimizer.step()
    return found | {"log": torch.tensor(log), "trained": torch.cat([weight.flatten() for weight in weights])}


def expectations(family):
    folder = str(FIXTURES / family)
    frozen = Oracle(folder)
    width = frozen.model.config.hidden_size
    adapters = {
        "lora": Adapter(1, filled(lora_shapes(frozen)), "lora"),
        "vector": Adapter(1, filled({"v": (width,), "s": (1,)}), "vector"),
        "loop": Adapter(1, filled({"A.weight": (RANK, width), "B.weight": (width, RANK), "s": (1,)}), band=BAND),
    }
    found = {"frozen text": torch.tensor(frozen.generate(frozen.ids(CLEAN), 12, {}, stop=False))}
    for kind, adapter in adapters.items():
        if (family, kind) != ("ouro", "loop"):
            found |= {f"{kind} {name}": tensor for name, tensor in trained(folder, adapter).items()}
    return found


def write_peft(family):
    """A LoRA on every block, with each of PEFT's ways to scale one."""
    torch.manual_seed(0)
    folder = FIXTURES / family
    special = WITH_PEFT[family]
    config = LoraConfig(
        r=RANK,
        lora_alpha=1.5,
        # In a mixture, PEFT takes "all-linear" to include the experts' stacked weights.
        target_modules=r".*(_attn\..*proj.*|shared_expert_gate)" if family == "qwen3_next" else "all-linear",
        use_rslora=family == "gpt2",
        fan_in_fan_out=family == "gpt2",
        rank_pattern={special: 3},
        alpha_pattern={rf"[12]\..*{special}": 0.5},
        init_lora_weights=False,
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), config).eval()
    model.peft_config["default"].base_model_name_or_path = None
    if not isinstance(targets := model.peft_config["default"].target_modules, str):
        model.peft_config["default"].target_modules = sorted(targets)
    model.save_pretrained(FIXTURES / "peft" / family)
    (FIXTURES / "peft" / family / "README.md").unlink()
    path = FIXTURES / "peft" / family / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": None}, indent=2))
    return {"peft logprobs": model(torch.tensor([Oracle(str(folder)).ids(CLEAN)])).logits[0, -1].log_softmax(-1)[:32]}


def check_export(model):
    """Whether PEFT's log-probabilities are chainprobe's within 2e-3, and its greedy text the same."""

    def run(*words):
        done = subprocess.run([BINARY, *words, "--json"], capture_output=True, check=True)
        return json.loads(done.stdout)

    with tempfile.TemporaryDirectory() as scratch:
        recipe = "--kind lora --layer 1 --max-depth 3 --steps 8 --batch 2 --lr 3e-3 --kl 0 --no-eval".split()
        adapter = run("train", "--model", model, *recipe, "--out", f"{scratch}/t")["adapter"]
        peft = run("export", adapter)["folder"]
        on = ["--model", model, "--adapter", adapter, "--prompt", CLEAN, "--out", f"{scratch}/r", "--force"]
        lens, written = run("lens", *on, "--top", "200"), run("generate", *on, "--tokens", "16")
        base = load(lens["run"]["model"]["id"], torch.float64)
        loaded, ids = PeftModel.from_pretrained(base, peft).eval(), torch.tensor([lens["token_ids"]])

    def side():
        tokens = loaded.generate(input_ids=ids, max_new_tokens=16, do_sample=False)[0, ids.shape[1] :]
        logprobs = loaded(ids).logits[0, -1].log_softmax(-1)
        return tokens.tolist(), max(abs(logprobs[top["id"]] - top["logprob"]) for top in lens["layers"][-1]["top"])

    text, gap = side()
    with loaded.disable_adapter():
        frozen_text, frozen_gap = side()
    is_same = [text, frozen_text] == [written[name][0]["token_ids"] for name in ("outputs", "frozen")]
    print(f"{model}: off by {gap:.1e}, and without the adapter by {frozen_gap:.1e}; the texts are equal: {is_same}")
    return is_same and gap < 2e-3 < frozen_gap


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(not all([check_export(model) for model in sys.argv[1:]]))
    for family in CHOSEN:
        found = expectations(family) | (write_peft(family) if family in WITH_PEFT else {})
        found = {name: tensor.detach().float().contiguous().clone() for name, tensor in found.items()}
        save_file(found, Path(FIXTURES, family, "adapters.safetensors"))
