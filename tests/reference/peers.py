"""Check dictionaries against SAELens and sparsify, and write the fixtures that the tests compare with.

    pip install sae-lens eai-sparsify
    python tests/reference/peers.py fixtures            a small dictionary of each kind and format, in tests/fixtures
    python tests/reference/peers.py real CORPUS FOLDER  train one with each library on GPT-2, and check `record`

The four hub formats are written in their published layouts, and read back by SAELens's own loaders.
`benches/jacobian.py` checks the Jacobian lens against TransformerLens.
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import sae_lens
import sparsify
import torch
from sae_lens.loading import pretrained_sae_loaders as loaders
from safetensors.torch import load_file, save_file
from sparsify.utils import eager_decode
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
PROMPT = "K = bear; print(K)"
WIDTH, FEATURES, K = 40, 56, 16
HOOK = "blocks.1.hook_resid_post"
Peer = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From activations to their features and their reconstruction."""


def weights(x: Tensor, subtracts_bias: bool) -> dict[str, Tensor]:
    """The principal directions and their opposites, at uneven lengths, so that each convention changes the result."""
    directions = torch.linalg.svd(x - x.mean(0), full_matrices=False).Vh[: FEATURES // 2]
    lengths = 0.7 + 0.6 * torch.rand(FEATURES, 1)
    both = torch.cat([directions, -directions])
    encoder, bias = (both / lengths).T.contiguous(), 0.1 * x.std() * torch.randn(FEATURES)
    return dict(
        W_enc=encoder, W_dec=both * lengths, b_dec=x.mean(0), b_enc=bias - (not subtracts_bias) * x.mean(0) @ encoder
    )


def thresholds(x: Tensor) -> Tensor:
    return 0.5 * x.std() * torch.rand(FEATURES)


def of_sae_lens(sae: sae_lens.SAE) -> Peer:
    return lambda x: (features := sae.encode(x), sae.decode(features))


def of_sparsify(sae: sparsify.SparseCoder) -> Peer:
    def both(x: Tensor) -> tuple[Tensor, Tensor]:
        values, indices, _ = sae.encode(x)
        features = torch.zeros(len(x), sae.num_latents).scatter(1, indices, values)
        # Its own `decode` needs a GPU wherever Triton is installed.
        return features, eager_decode(indices, values, sae.W_dec.mT) + sae.b_dec

    return both


def sae_lens_kinds(x: Tensor, folder: Path) -> Iterator[tuple[str, Peer]]:
    unit_norm, standardised = x * WIDTH**0.5 / x.norm(dim=1, keepdim=True), torch.layer_norm(x, [WIDTH])
    kinds = {
        "standard": (sae_lens.StandardSAE, sae_lens.StandardSAEConfig, {}, x),
        "no-bias": (sae_lens.StandardSAE, sae_lens.StandardSAEConfig, dict(apply_b_dec_to_input=False), x),
        "constant-norm": (
            sae_lens.StandardSAE,
            sae_lens.StandardSAEConfig,
            dict(normalize_activations="constant_norm_rescale"),
            unit_norm,
        ),
        "jumprelu": (sae_lens.JumpReLUSAE, sae_lens.JumpReLUSAEConfig, {}, x),
        "topk": (sae_lens.TopKSAE, sae_lens.TopKSAEConfig, dict(k=K, normalize_activations="layer_norm"), standardised),
        "rescaled": (sae_lens.TopKSAE, sae_lens.TopKSAEConfig, dict(k=K, rescale_acts_by_decoder_norm=True), x),
        "gated": (sae_lens.GatedSAE, sae_lens.GatedSAEConfig, {}, x),
    }
    for name, (kind, config, options, seen) in kinds.items():
        sae = kind(config(d_in=WIDTH, d_sae=FEATURES, **options))
        sae.cfg.metadata.hook_name, sae.cfg.metadata.prepend_bos = HOOK, False
        own = weights(seen, sae.cfg.apply_b_dec_to_input) | dict(threshold=thresholds(seen))
        own |= dict(b_gate=-own["threshold"], b_mag=own["b_enc"], r_mag=0.1 * torch.randn(FEATURES))
        sae.load_state_dict({key: own[key] for key in sae.state_dict()})
        sae.save_model(folder / name)
        yield name, of_sae_lens(sae_lens.SAE.load_from_disk(folder / name))

    # Before version 6 the config is flat, and its activation function overrides its architecture.
    (folder / "old").mkdir()
    save_file(weights(x, True), folder / "old" / "sae_weights.safetensors")
    old = dict(d_in=WIDTH, d_sae=FEATURES, hook_point=HOOK, architecture="standard", dtype="float32", device="cpu")
    old |= dict(activation_fn_str="topk", activation_fn_kwargs=dict(k=K), sae_lens_training_version="3.0.0")
    (folder / "old" / "cfg.json").write_text(json.dumps(old))
    yield "old", of_sae_lens(sae_lens.SAE.load_from_disk(folder / "old"))


def from_hub(
    loader: Callable[..., tuple], folder: Path, repository: str, name: str, **overrides: object
) -> sae_lens.SAE:
    def download(repo_id: str, filename: str, subfolder: str = "", **_: object) -> str:
        return str(folder / repository / subfolder / filename)

    with (
        mock.patch.object(loaders, "hf_hub_download", download),
        mock.patch.object(loaders, "get_safetensors_tensor_shapes", return_value=dict(w_enc=[WIDTH, FEATURES])),
    ):
        config, state, _ = loader(
            f"Qwen/{repository}", name, cfg_overrides=dict(d_in=WIDTH, d_sae=FEATURES, dtype="float32") | overrides
        )
    sae = sae_lens.SAE.from_dict(loaders.handle_config_defaulting(config))
    sae.load_state_dict(state)
    return sae


def other_formats(x: Tensor, folder: Path) -> Iterator[tuple[str, Peer]]:
    def made(name: str) -> Path:
        (folder / name).mkdir(parents=True)
        return folder / name

    own = weights(x, True)
    sae = sparsify.SparseCoder(WIDTH, sparsify.SparseCoderConfig(num_latents=FEATURES, k=K))
    sae.load_state_dict(
        {"encoder.weight": own["W_enc"].T, "encoder.bias": own["b_enc"], "W_dec": own["W_dec"], "b_dec": own["b_dec"]}
    )
    sae.save_to_disk(folder / "layers.1")
    yield "layers.1", of_sparsify(sparsify.SparseCoder.load_from_disk(folder / "layers.1"))

    own = weights(x, False) | dict(threshold=thresholds(x))
    repository, name = "gemma-scope-2b-pt-res", "layer_1/width_16k"
    np.savez(made(f"{repository}/{name}") / "params.npz", **{key: tensor.numpy() for key, tensor in own.items()})
    yield (
        f"{repository}/{name}",
        of_sae_lens(from_hub(loaders.gemma_2_sae_huggingface_loader, folder, repository, name)),
    )

    repository, name = "gemma-scope-2-1b-pt", "resid_post/layer_1"
    save_file({key.lower(): tensor for key, tensor in own.items()}, made(f"{repository}/{name}") / "params.safetensors")
    config = dict(architecture="jump_relu", model_name="gemma-3-1b-pt", hf_hook_point_in="model.layers.1.output")
    (folder / repository / name / "config.json").write_text(json.dumps(config))
    yield (
        f"{repository}/{name}",
        of_sae_lens(from_hub(loaders.gemma_3_sae_huggingface_loader, folder, repository, name)),
    )

    repository, name = f"SAE-Res-Qwen3-1.7B-Base-W32K-L0_{K}", "layer1.sae.pt"
    stored = dict(W_enc=own["W_enc"].T, W_dec=own["W_dec"].T, b_enc=own["b_enc"], b_dec=own["b_dec"])
    torch.save(stored, made(repository) / name)
    yield (
        f"{repository}/{name}",
        of_sae_lens(from_hub(loaders.qwen_scope_sae_huggingface_loader, folder, repository, name)),
    )

    mean_norm = x.norm(dim=1).mean().item()
    factor = WIDTH**0.5 / mean_norm
    own = weights(factor * x, False)
    stored = {
        "encoder.weight": own["W_enc"].T,
        "decoder.weight": own["W_dec"].T,
        "encoder.bias": own["b_enc"],
        "decoder.bias": own["b_dec"],
    }
    save_file(
        {key: tensor.contiguous() for key, tensor in stored.items()},
        made("llama-scope/L1R/checkpoints") / "final.safetensors",
    )
    config = dict(
        d_model=WIDTH, d_sae=FEATURES, hook_point_in=HOOK, hook_point_out=HOOK, jump_relu_threshold=0.3 / factor
    )
    config["dataset_average_activation_norm"] = {"in": mean_norm, "out": mean_norm}
    (folder / "llama-scope/L1R/hyperparams.json").write_text(json.dumps(config))
    sae = from_hub(loaders.llama_scope_sae_huggingface_loader, folder, "llama-scope", "L1R")
    sae.fold_activation_norm_scaling_factor(factor)
    yield "llama-scope/L1R", of_sae_lens(sae)


@torch.no_grad()
def fixtures() -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / "qwen3", dtype=torch.float32)
    ids = Tokenizer.from_file(str(FIXTURES / "qwen3" / "tokenizer.json")).encode(PROMPT).ids
    written = model.generate(
        torch.zeros(16, 1, dtype=torch.long), do_sample=True, top_k=0, min_length=64, max_length=64
    )
    x = model(written, output_hidden_states=True).hidden_states[2][:, 1:].flatten(0, 1)
    of_prompt = model(torch.tensor([ids]), output_hidden_states=True).hidden_states[2][0, -3:]
    folder = FIXTURES / "dictionaries"
    shutil.rmtree(folder, ignore_errors=True)
    expected = {}
    for name, peer in [*sae_lens_kinds(x, folder), *other_formats(x, folder)]:
        expected[f"{name} features"], expected[f"{name} reconstruction"] = peer(of_prompt)
    save_file(expected, folder / "expected.safetensors")
    # A Jacobian lens in the published format.
    identity = torch.eye(WIDTH, dtype=torch.float16)
    torch.save(
        dict(
            J={0: identity, 2: -identity},
            n_prompts=1,
            source_layers=[0, 2],
            d_model=WIDTH,
            metadata=dict(model_name="other", target_layer=3),
        ),
        FIXTURES / "lens.pt",
    )


def train(parameters: Iterator[Tensor], peer: Peer, x: Tensor) -> None:
    optimizer = torch.optim.Adam(parameters, lr=1e-3)
    for _ in range(600):
        batch = x[torch.randint(len(x), [256])]
        optimizer.zero_grad()
        (peer(batch)[1] - batch).square().mean().backward()
        optimizer.step()


def real(corpus: str, folder: Path, binary: str = "chainprobe") -> None:
    """SAELens's is trained on the centred stream, as those from TransformerLens are, and its files do not say so."""
    torch.manual_seed(0)
    model, tokenizer = (kind.from_pretrained("gpt2") for kind in (AutoModelForCausalLM, AutoTokenizer))
    model.transformer.h = model.transformer.h[:9]
    lines = [line for line in Path(corpus).read_text().split("\n") if line.strip()]

    @torch.no_grad()
    def streams(ids: Tensor) -> Tensor:
        return model.transformer(ids, output_hidden_states=True).hidden_states[8].flatten(0, 1)

    ids = torch.tensor(tokenizer(" ".join(lines[8:])).input_ids[: 400 * 127]).view(-1, 127)
    ids = torch.nn.functional.pad(ids, (1, 0), value=tokenizer.eos_token_id)
    x = torch.cat([streams(batch) for batch in ids.split(16)])[ids.flatten() != tokenizer.eos_token_id]
    held_out = torch.cat(
        [streams(torch.tensor([tokenizer(tokenizer.eos_token + line).input_ids[:64]])) for line in lines[:8]]
    )

    first = sae_lens.TopKSAE(sae_lens.TopKSAEConfig(d_in=768, d_sae=3072, k=32))
    first.cfg.metadata.hook_name, first.cfg.metadata.prepend_bos = "blocks.8.hook_resid_pre", True
    second = sparsify.SparseCoder(768, sparsify.SparseCoderConfig(num_latents=3072, k=32))
    peers = [
        ("sae-lens", first, first.save_model, of_sae_lens(first), True),
        ("h.7", second, second.save_to_disk, of_sparsify(second), False),
    ]
    for name, sae, save, peer, is_centred in peers:
        seen, tested = (own - is_centred * own.mean(1, keepdim=True) for own in (x, held_out))
        sae.b_dec.data = seen.mean(0)
        if is_centred:
            sae.W_dec.data = torch.nn.functional.normalize(sae.W_dec.data)
            sae.W_enc.data = sae.W_dec.data.T.contiguous()
        train(sae.parameters(), peer, seen)
        save(folder / name)
        command = f"record --model gpt2 --text {corpus} --n 8 --tokens 64 --bos always --dictionary {folder / name}"
        result = json.loads(
            subprocess.check_output([binary, *command.split(), "--json", "--force", "--out", folder / "record"])
        )
        (found,), expected = load_file(result["activations"]).values(), peer(tested)[0]
        fit = {key: result["dictionary"][key] for key in ("l0", "variance_explained", "loss_recovered", "is_centred")}
        gaps = (found - expected).abs().amax(1) / expected.amax(1)
        print(
            f"{name}: the largest gap at {len(gaps)} tokens is {gaps.max():.1e} of the token's largest feature; {fit}"
        )


if __name__ == "__main__":
    fixtures() if sys.argv[1] == "fixtures" else real(sys.argv[2], Path(sys.argv[3]), *sys.argv[4:])
