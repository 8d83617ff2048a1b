"""Run every command on some models, and recompute each result with transformers.

    python tests/reference/audit_all.py                      random-weight checkpoints of every family
    python tests/reference/audit_all.py --slice              every command on one of them, as CI does
    python tests/reference/audit_all.py smollm2-135m gpt2    these models
    python tests/reference/audit_all.py --flags='--device cuda --dtype f32'

Prints a line for each audit, and exits 1 if any disagrees.
"""

from __future__ import annotations

import argparse
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from transformers import PretrainedConfig
from transformers.utils import cached_file, logging

from audit import audit
from audit_features import write_dictionary
from checkpoint import EXPERTS, FAMILIES, TOKENIZER, make_fp8, old_spelling, write_small
from oracle import Json

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
MERGING, WITH_BOS = FIXTURES / "qwen3" / "tokenizer.json", FIXTURES / "llama" / "tokenizer.json"
PAIR = "--clean 'K = bear; print(K)' --corrupt 'K = egg; print(K)' --answer 'bear cub' --foil egg"
UNEVEN = """clean,corrupt,answers,foils
K = bear; then print(K) now,T = egg; then print(K) now,bear|cat,egg|dog
T = big old cat; print(T) ,T = dog; print(T) ,cat,dog
"""
EVEN = """clean,corrupt,answers,foils
K = bear; T = cat; then print(K) now,K = egg; T = dog; then print(K) now,bear|cat,egg|dog
cat = T; print(T),dog = T; print(T),cat,dog
"""
WITH_EXPERTS = ("qwen3_moe", "olmoe", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")
HYBRIDS = [family for family, config in FAMILIES.items() if "linear_num_key_heads" in config]
# The families that must refuse a command with this word in it, by name.
REFUSING = {
    "mid": ("gpt_neox",),
    "neuron": WITH_EXPERTS,
    "--neurons": WITH_EXPERTS,
    "circuit": ("ouro",),
}
OWN = """{"prompt": "K = ", "answer": "bear", "candidates": ["bear", "big old cat"]}
{"prompt": "K =\\n", "answer": "egg", "candidates": ["bear", "egg"]}
"""
TEXT = "The tide went out before dawn.\nA short one.\nNobody had told the miller that the bridge was gone.\nRain.\n"


def checkpoints(folder: Path, plain: Path, families: list[str], in_bf16: bool) -> Iterator[str]:
    """Each family in both spellings of its config, and with a small tokenizer that merges `(b`; some with a BOS, and
    some in FP8. In bf16 rounding can change a token's experts, and with them all its numbers, so there it takes all."""
    cases = [(family, family, plain) for family in FAMILIES]
    cases += [(f"{family}-merging", family, MERGING) for family in FAMILIES]
    cases += [(f"{family}-bos", family, WITH_BOS) for family in ("qwen3", "olmo3", "gemma3_text", "gpt2")]
    cases += [(f"{family}-fp8", family, MERGING) for family in ("qwen3", "qwen3_moe", "qwen3_5", "qwen3_next")]
    for name, family, tokenizer in cases:
        if family not in families:
            continue
        torch.manual_seed(0)
        all_experts = dict(num_experts_per_tok=EXPERTS["num_experts"]) if in_bf16 and family in WITH_EXPERTS else {}
        write_small(family, folder / name, tokenizer, **all_experts)
        if name.endswith("-fp8"):
            make_fp8(folder / name)
        yield str(folder / name)
        if name == family:
            old = shutil.copytree(folder / name, folder / f"{name}-old")
            (old / "config.json").write_text(json.dumps(old_spelling(json.loads((old / "config.json").read_text()))))
            yield str(old)


def commands(folder: Path, metric: str, _: str) -> list[str]:
    """The first makes the adapter, with a B that is not zero, that the others use."""
    adapter = folder / "0" / "adapter.safetensors"
    recipe = f"--init {adapter} --programs {folder}/programs.jsonl --steps 2 --batch 2 --no-eval --in-order"
    even, uneven = f"--pairs {folder}/even.csv", f"--pairs {folder}/uneven.csv --uneven align"
    return [
        "train --layer 1 --max-depth 3 --steps 3 --batch 2 --lr 0.003 --kl 0 --no-eval",
        "reach --n 2 --depths 1,3,9",
        f"reach --n 2 --depths 2,14 --adapter {adapter}",
        "lens --prompt 'The capital of France is' --track egg",
        *(f"patch {PAIR} --site {site}" for site in ("resid", "attn", "mlp", "head")),
        *(f"patch {uneven} --site {site}" for site in ("resid", "head")),
        *(
            f"record --data {folder}/own.jsonl --positions all --site {site}"
            for site in ("q,k,v,pattern", "mid", "neuron")
        ),
        f"patch {PAIR} --site q,k,v,pattern",
        *(f"patch {PAIR} --site {site} --direction corrupt" for site in ("mid", "neuron")),
        f"patch {uneven} --site k --by head-token --direction corrupt --metric {metric} --adapter {adapter}",
        f"patch {even} --site q,k,v,pattern,head --by head-token --method gradient --check 3",
        f"patch {uneven} --site resid,attn,mlp --method gradient --direction corrupt --metric {metric} --check 3",
        f"patch {even} --site mid --method gradient --adapter {adapter} --check 3",
        f"patch {even} --site neuron --by neuron --method gradient --check 3",
        f"attention {even} --heads 0.1,3.0,3.2 --adapter {adapter}",
        "attention --n 2 --tokens 6",
        f"logits {uneven}",
        f"logits {even} --adapter {adapter}",
        f"paths {even}",
        f"paths {uneven} --to 1.1.q,2.0.k,3.1.v,3.3 --metric {metric} --adapter {adapter}",
        f"circuit {even} --steps 0 --edges 60",
        f"circuit {even} --steps 3 --no-curve --metric {metric} --adapter {adapter}",
        f"ablate {uneven} --heads 1.0,1.2 --mlps 2 --with mean --controls 1",
        f"ablate {uneven} --heads 1.0 --mlps 0 --with resample --controls 0 --metric {metric}",
        f"ablate {even} --neurons 0.5,2.7,2.9 --controls 1",
        "ablate --n 1 --depths 2 --mlps 1 --neurons 0.5,2.7 --controls 1",
        f"ablate --programs {folder}/own.jsonl --heads 1.0 --controls 1",
        "trace --change value --depth 1 --chains 2 --n 1 --keep all",
        f"trace --change pointer --depth 2 --chains 2 --n 1 --keep all --adapter {adapter}",
        "cutoff --n 2 --keep all",
        "ablate --n 1 --depths 2,14 --edges parent,control,query --layers 1:3 --heads 1.0,2.3 --controls 1",
        f"ablate --n 1 --depths 3 --edges parent,query --layers 0:4 --scan 2 --no-renormalize --adapter {adapter}",
        f"relay --n 40 --depth 3 --causal --tested 2 --adapter {adapter}",
        f"train {recipe} --kl 0",
        f"train {recipe} --text {folder}/text.txt --text-batch 2 --text-tokens 8",
    ]


def adapter_commands(folder: Path, metric: str, family: str) -> list[str]:
    """Each kind of adapter and a loop, in each way that the engine runs. The first commands make the adapters."""
    kinds = ["--kind lora", "--kind vector", *["--loop 1:3"] * (family != "ouro")]
    lines = [f"train {kind} --layer 1 --max-depth 3 --steps 3 --batch 2 --lr 0.01 --kl 0 --no-eval" for kind in kinds]
    even, own = f"--pairs {folder}/even.csv", f"{folder}/own.jsonl"
    for number, kind in enumerate(kinds):
        adapter = folder / str(number) / "adapter.safetensors"
        on = f"--adapter {adapter}"
        lines += [
            f"reach --n 2 --depths 2 {on}",
            f"generate --data {own} --tokens 10 {on}",
            f"answer --programs {own} --matching squad {on}",
            f"patch {even} --site k,head --by head-token --method gradient --check 3 {on}",
            f"logits {even} {on}",
            f"paths {even} --metric {metric} {on}",
            f"circuit {even} --steps 2 --edges 80 --no-curve {on}",
            f"train {kind} --init {adapter} --programs {folder}/programs.jsonl --steps 4 --batch 1 --no-eval "
            f"--text {folder}/text.txt --text-batch 1 --text-tokens 8 --in-order",
        ]
    return [
        *lines,
        "lens --prompt 'K = egg' --loops 3",
        f"patch {PAIR} --site resid --loops 1",
        f"generate --data {own} --tokens 10 --steer {folder}/1/adapter.safetensors --strength -3",
    ]


def hybrid_commands(folder: Path, metric: str, family: str) -> list[str]:
    """The sites that only a hybrid has, heads that only its delta rule has, and prompts of over 64 tokens."""
    even, uneven = f"--pairs {folder}/even.csv", f"--pairs {folder}/uneven.csv --uneven align"
    sites, last = "raw_q,raw_k,gate,log_decay,beta", FAMILIES.get(family, {}).get("linear_num_value_heads", 4) - 1
    lines = [
        f"record --data {folder}/own.jsonl --positions all --site {sites}",
        f"patch {PAIR} --site {sites}",
        f"patch {uneven} --site beta,gate --by head-token --direction corrupt --metric {metric}",
        f"patch {even} --site {sites} --by head-token --method gradient --check 3",
        f"patch {even} --site log_decay,q --by head",
        f"paths {even} --to 1.{last},2.1,3.1.k",
        f"ablate {even} --heads 0.{last},2.3 --with mean --controls 1",
        f"attention --prompt '{TEXT * 2}' --heads 0.0,1.{last},2.1",
        "ablate --n 1 --depths 20 --edges parent,query --layers 0:4",
        "reach --n 2 --depths 24",
    ]
    return lines if family in HYBRIDS else []


def span_commands(folder: Path, *_: str) -> list[str]:
    """Spans and directions. The first two commands make the directions that the others use."""
    rows = [
        dict(
            prompt=f"{name} = {own}; then print",
            corrupt=f"{name} = {other}; then print",
            subject=own,
            corrupt_subject=other,
        )
        | dict(answer=own.split()[-1], foil=other.split()[-1], label=own, group=name)
        for name in "KTMBCDEF"
        for own, other in (("bear", "big cat"), ("big cat", "bear"))
    ]
    rows = [row | {"candidates": [row["answer"], row["foil"]]} for row in rows]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pairs, programs = f"--pairs {folder}/rows.jsonl", f"--programs {folder}/rows.jsonl"
    means, learnt = (f"{folder}/{number}/directions.safetensors" for number in (0, 1))
    return [
        f"probe --data {folder}/rows.jsonl --method means --positions subject:last",
        f"subspace {pairs} --positions subject:last,last --rank 2 --steps 3 --layers 1,3",
        f"patch {programs} --n 2 --draws 2 --site resid,mlp --window 3",
        f"patch {programs} --n 2 --draws 1 --site attn --window 2 --positions subject,last",
        f"patch {pairs} --along {learnt} --positions subject:last,-1 --direction corrupt",
        f"ablate {programs} --n 3 --from last,-2 --to subject --scan 2",
        f"ablate {programs} --along {means} --layers 1:3",
        f"reach {programs} --steer {means} --layer 1 --strength -0.5",
        f"reach {programs} --remove {learnt} --layer 3",
        f"generate --data {folder}/rows.jsonl --n 2 --tokens 6 --remove {means}",
        "relay --n 24 --depth 3 --causal --tested 2",
    ]


def feature_commands(folder: Path, *_: str) -> list[str]:
    """Corpora, a dictionary and the Jacobian lens. The first three commands make files that the others use."""
    (folder / "sentences.csv").write_text(
        "sentence_good,sentence_bad\nThe cats are here.,The cats is here.\nK = egg,K egg\n"
    )
    (folder / "even.jsonl").write_text(OWN.replace("K =", "T = cat; K ="))
    text, on = f"--text {folder}/text.txt", f"--adapter {folder}/0/adapter.safetensors"
    lens, dictionary = f"--jacobian {folder}/1/lens.safetensors", f"--dictionary {folder}/dictionary"
    return [
        "train --layer 1 --max-depth 3 --steps 3 --batch 2 --lr 0.003 --kl 0 --no-eval",
        f"jacobian {text} --n 2 --tokens 9 --skip 2 {on}",
        f"lens --prompt 'K = egg; print' --track egg {lens} {on}",
        f"relay --n 40 --depth 3 {lens} {on}",
        f"score {text} --tokens 12 --heads 1.0 --mlps 2",
        f"score --pairs {folder}/sentences.csv {dictionary} --features 1-9 {on}",
        f"scan {text} --neurons 0.5,2.7 --top 2",
        f"scan {text} --along {folder}/2/directions.safetensors --layers 1,3",
        f"scan {text} {dictionary} --features 3,20 {on}",
        f"record {text} --tokens 12 {dictionary} --features 3,20",
        f"patch --pairs {folder}/even.csv {dictionary} --features 0-5",
        f"patch --pairs {folder}/even.csv {dictionary} --features 0-9 --method gradient --check 2 --direction corrupt",
        f"ablate --programs {folder}/even.jsonl {dictionary} --features 0-5",
        f"reach --programs {folder}/even.jsonl {dictionary} --features 3,4 --strength 2",
        f"generate --prompt 'K = egg; T =' --tokens 6 {dictionary} --features 0-30",
    ]


def results(
    binary: str, model: str, flags: str, folder: Path, listed: Callable[[Path, str, str], list[str]]
) -> list[Json]:
    config, _ = PretrainedConfig.get_config_dict(model)
    family = config["model_type"]
    # Random weights give each token of a large vocabulary too little probability to divide by.
    metric = "probability" if config.get("text_config", config)["vocab_size"] < 1000 else "margin"

    def run(command: str) -> str:
        """Nothing, if it is refused as it should be. Random probabilities may still be too close to compare."""
        done = subprocess.run([binary, *shlex.split(command), "--model", model], capture_output=True, text=True)
        if any(family in REFUSING.get(word, ()) for word in command.split()):
            if done.returncode != 2 or family not in done.stderr:
                sys.exit(f"{command} on {model} is not refused by name: {done.stderr}")
        elif "margins are equal" in done.stderr and "--metric probability" in command:
            return run(command.replace("--metric probability", "--metric margin"))
        elif "equal on average" in done.stderr and "bf16" in flags:
            print(f"{Path(model).name}: circuit is left out, as its two pairs' changes cancel in bf16", flush=True)
        elif done.returncode:
            sys.exit(f"{command} on {model}: {done.stderr}")
        return done.stdout

    for name, text in (("text.txt", TEXT), ("even.csv", EVEN), ("uneven.csv", UNEVEN), ("own.jsonl", OWN)):
        (folder / name).write_text(text)
    write_dictionary(folder / "dictionary", config.get("text_config", config).get("hidden_size") or config["n_embd"], 2)
    (folder / "programs.jsonl").write_text(run("programs --max-depth 4 --n 4"))
    lines = [
        f"{command} {flags} --json --out {folder}/{number}"
        for number, command in enumerate(listed(folder, metric, family))
    ]
    done = [json.loads(output) for output in map(run, lines) if output]
    done = [result for result in done if result["kind"] != "probe"]
    return [result for result in done if result["kind"] != "train" or result["settings"]["init"]]


PARTS = {"instruments": commands, "adapters": adapter_commands, "hybrids": hybrid_commands, "spans": span_commands}
PARTS["features"] = feature_commands


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES), help="with random weights")
    parser.add_argument("--slice", action="store_true", help="only qwen3 with the small tokenizer")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--binary", default=str(ROOT / "target" / "release" / "chainprobe"))
    parser.add_argument("--flags", default="", help="added to every command")
    parser.add_argument("--tokenizer", type=Path, help=f"a tokenizer.json (default: that of {TOKENIZER})")
    parser.add_argument("--jobs", type=int, default=1, help="how many models' commands run at once")
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    failures = 0
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.jobs) as pool:
        models = arguments.models
        if arguments.slice:
            torch.manual_seed(0)
            write_small("qwen3", Path(scratch, "qwen3"), MERGING)
            models = [str(Path(scratch, "qwen3"))]
        elif not models:
            tokenizer = arguments.tokenizer or Path(cached_file(TOKENIZER, "tokenizer.json"))
            models = list(checkpoints(Path(scratch), tokenizer, arguments.families, "bf16" in arguments.flags))

        def results_of(model: str) -> list[Json]:
            found = []
            for listed in (PARTS[name] for name in arguments.parts):
                found += results(arguments.binary, model, arguments.flags, Path(tempfile.mkdtemp(dir=scratch)), listed)
            return found

        for model, own in zip(models, pool.map(results_of, models), strict=True):
            for holds, line in map(audit, own):
                print(f"{Path(model).name}: {line}", flush=True)
                failures += not holds
    sys.exit(f"{failures} audits disagree" if failures else 0)


if __name__ == "__main__":
    main()
