"""Write each fixture's gradients.safetensors: what autograd gives at every site, for tests/suite/site_gradients.rs.

    python tests/reference/gradients.py

A position's gradient is stored as its projection on a fixed wave.
"""

import torch
from safetensors.torch import save_file

from fixtures import CHOSEN, CLEAN, CORRUPT, FIXTURES, cuts
from oracle import Adapter, Oracle, overwrite, silence


def wave(width):
    return (1.7 * torch.arange(width)).cos()


def differentiate(oracle, ids, edits, metric):
    """The metric, and [site, position] with the sites as the Rust test lists them. A site is read after its edit."""
    kinds = ("resid", "attn", "mlp", "head")
    points = [(kind, layer) for kind in kinds for layer in range(oracle.layers + (kind == "resid"))]
    nudges = {}

    def nudged(point):
        def edit(x):
            nudges[point] = torch.zeros_like(x, requires_grad=True)
            return edits.get(point, lambda x: x)(x) + nudges[point]

        return edit

    value = metric(oracle.logprobs(ids, edits | {point: nudged(point) for point in points}, last=len(ids)))
    gradients = torch.autograd.grad(value, [nudges[point] for point in points])
    return value.reshape(1), torch.stack([gradient[0] @ wave(gradient.shape[-1]) for gradient in gradients])


def add_wave(x):
    x = x.clone()
    x[0, 4] += wave(x.shape[-1])
    return x


def expectations(folder):
    oracle = Oracle(str(folder))
    clean, corrupt = oracle.ids(CLEAN), oracle.ids(CORRUPT)
    donor = {kind: oracle.record(CLEAN, kind) for kind in ("resid", "attn", "head")}
    reference = oracle.logprobs(clean, last=len(clean))
    width = donor["head"][1].shape[1] // oracle.heads[1]
    adapter = Adapter.load(str(FIXTURES / "adapter.safetensors"))
    edited = {
        **{("resid", layer): adapter for layer in oracle.layers_of(adapter)},
        ("mlp", 0): add_wave,
        ("attn", 1): overwrite(donor["attn"][1], 17),
        ("head", 1): overwrite(donor["head"][1], slice(None), slice(2 * width, 3 * width)),
        ("resid", 2): overwrite(donor["resid"][2], 15),
        ("head", 2): silence([0, 3], oracle.heads[2]),
    }

    def margin(logprobs):
        return logprobs[-1, 300] - logprobs[-1, 301]

    def cross_entropy(logprobs):
        return -logprobs[range(9, 13), clean[10:14]].sum()

    def divergence(logprobs):
        return (reference.exp() * (reference - logprobs))[16:].sum()

    cases = {
        "clean": (clean, {}, margin),
        "corrupt": (corrupt, {}, margin),
        "edited": (corrupt, edited, margin),
        **{name: (corrupt, edits, margin) for name, edits in cuts(oracle).items()},
        "cross-entropy": (clean, {}, cross_entropy),
        "divergence": (corrupt, edited, divergence),
    }
    found = {}
    for name, case in cases.items():
        found[f"{name} value"], found[name] = differentiate(oracle, *case)
    return {name: tensor.detach().contiguous() for name, tensor in found.items()}


if __name__ == "__main__":
    for family in CHOSEN:
        save_file(expectations(FIXTURES / family), FIXTURES / family / "gradients.safetensors")
