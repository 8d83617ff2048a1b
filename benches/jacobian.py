"""Fit a Jacobian lens on GPT-2 with chainprobe and with TransformerLens, and compare the times and the lenses.

    pip install transformer-lens
    python benches/jacobian.py CORPUS --runs 3 --dim-batch 4 8

chainprobe's time is its whole process. TransformerLens's leaves out the model's loading, and is given for each
`dim_batch`. Its lens is then saved in the published format, and `lens --jacobian` must read the same from both files.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
from safetensors.torch import load_file
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis import JacobianLens

PROMPT = "The Eiffel Tower is in the city of"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a passage on each line")
    parser.add_argument("--n", type=int, default=1)
    parser.add_argument("--runs", type=int, default=1, help="the two take turns, and the medians count")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--dim-batch", type=int, nargs="+", default=[8])
    parser.add_argument("--binary", default=str(Path(__file__).resolve().parents[1] / "target/release/chainprobe"))
    arguments = parser.parse_args()
    model = TransformerBridge.boot_transformers("gpt2", device="cpu").eval()
    lines = arguments.corpus.read_text().splitlines()
    passages = [line for line in lines if model.to_tokens(line).shape[1] >= arguments.tokens][: arguments.n]

    with tempfile.TemporaryDirectory() as folder:

        def run(*words: object) -> Any:
            command = [arguments.binary, *map(str, words), "--model", "gpt2", "--bos", "always", "--json", "--quiet"]
            return json.loads(subprocess.check_output(command, cwd=folder))

        Path(folder, "text.txt").write_text("\n".join(passages))
        own: list[float] = []
        theirs: dict[int, list[float]] = {size: [] for size in arguments.dim_batch}
        for _ in range(arguments.runs):
            start = time.perf_counter()
            fitted = run("jacobian", "--text", "text.txt", "--n", arguments.n, "--tokens", arguments.tokens, "--force")
            own.append(time.perf_counter() - start)
            for size, times in theirs.items():
                options = dict(dim_batch=size, max_seq_len=arguments.tokens, show_progress=False)
                start = time.perf_counter()
                lens = JacobianLens.fit(model, passages, corpus="benchmark", **options)
                times.append(time.perf_counter() - start)
        print(f"chainprobe: {median(own):.1f} s, of {[round(seconds, 1) for seconds in own]}")
        for size, times in theirs.items():
            each, ratio = [round(seconds, 1) for seconds in times], median(times) / median(own)
            print(f"TransformerLens, dim_batch {size}: {median(times):.1f} s, of {each}; a ratio of {ratio:.2f}")

        ours = load_file(Path(folder, fitted["lens"]))["J"]
        gap = max((ours[block + 1] - matrix).norm() / matrix.norm() for block, matrix in lens.jacobians.items())
        print(f"The largest gap between a layer's two Jacobians is {gap:.1e} of their norm.")

        lens.save(f"{folder}/published.pt", dtype=torch.float32)
        _, cache = model.run_with_cache(PROMPT)
        for path in (fitted["lens"], "published.pt"):
            tops = {
                own["layer"]: own["top"][0] for own in run("lens", "--prompt", PROMPT, "--jacobian", path)["layers"]
            }
            gaps = []
            for block in lens.jacobians:
                carried = lens.transport(cache[f"blocks.{block}.hook_out"], block)
                logprobs = model.unembed(model.ln_final(carried))[0, -1].log_softmax(-1)
                gaps += [
                    abs(own.item() - tops[block + 1]["logprob"])
                    for own in (logprobs.max(), logprobs[tops[block + 1]["id"]])
                ]
            print(f"Through {Path(path).name}, the top tokens' log-probabilities are within {max(gaps):.1e}.")


if __name__ == "__main__":
    main()
