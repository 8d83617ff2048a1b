"""Write each hybrid fixture's mixers.safetensors, for tests/suite/hybrids.rs: the mixers' sites on long prompts.

    python tests/reference/mixers.py

The prompts span three of transformers' chunks of 64 tokens. They differ only in an early token, which the heads that
decay slowly carry to the end. A position's activation or gradient is stored as its projection on a fixed wave.
"""

import torch
from safetensors.torch import save_file

from fixtures import CHOSEN, FIXTURES, stride_programs, strides
from gradients import wave
from oracle import Oracle, copy_rows

SITES = ("raw_q", "raw_k", "gate", "q", "k", "v", "log_decay", "beta", "pattern", "head")
CLEAN = [1 + (7 * at * at + 3 * at) % 401 for at in range(150)]
CHANGED = 5
CORRUPT = [*CLEAN[:CHANGED], 402, *CLEAN[CHANGED + 1 :]]
# Every position of the prompt's second half loses the early tokens, and the last also loses its neighbour and itself.
EDGES = [(query, key) for query in range(75, 150) for key in range(3, 10)] + [(149, 148), (149, 149)]


def projected(x):
    """One number for each position of an activation [position, width], or of a pattern [head, query, key]."""
    rows = x.tril().transpose(0, 1).flatten(1) if x.dim() == 3 else x
    return rows @ wave(rows.shape[1])


def gradients(oracle, points, edits):
    """The margin's gradient at each point, after the point's own edit."""
    nudges = {}

    def nudged(point):
        def edit(x):
            nudges[point] = torch.zeros_like(x, requires_grad=True)
            return edits.get(point, lambda x: x)(x) + nudges[point]

        return edit

    logprobs = oracle.logprobs(CLEAN, edits | {point: nudged(point) for point in points})[0]
    found = torch.autograd.grad(logprobs[300] - logprobs[301], [nudges[point] for point in points])
    return torch.stack([projected(gradient[0]) for gradient in found])


def stride_shares(oracle, program):
    """Under the delta rule, a token's share is that of the four values which the convolution mixes it into."""
    shares = []
    for layer, weights in enumerate(oracle.record(program["prompt"], "pattern")):
        own = weights.abs() / weights.abs().sum(-1, keepdim=True)
        spread = torch.nn.functional.pad(own, (0, 3)).unfold(-1, 4, 1).sum(-1)
        shares.append(spread if oracle.has_delta_rule(layer) else own)
    return strides(oracle, program, torch.cat(shares))


def expectations(oracle):
    points = [(site, layer) for site in SITES for layer in range(oracle.layers) if oracle.has((site, layer))]
    values = {site: oracle.record(CLEAN, site) for site in SITES}
    cut = oracle.cut(EDGES, range(oracle.layers), True)

    def patched(point):
        """The site's last unit, at the changed token and at the last, from the clean run."""
        units = oracle.units(point)
        edit = copy_rows(values[point[0]][point[1]], {CHANGED: CHANGED, 149: 149}, [units - 1], units)
        return oracle.logprobs(CORRUPT, {point: edit})[0, :16]

    return {
        "logprobs": oracle.logprobs(CLEAN, last=150)[:, :4],
        "cut logprobs": oracle.logprobs(CLEAN, cut, last=150)[:, :4],
        "values": torch.stack([projected(values[site][layer]) for site, layer in points]),
        "gradients": gradients(oracle, points, {}),
        "cut gradients": gradients(oracle, [point for point in points if point[0] != "pattern"], cut)[:, ::5],
        "patched": torch.stack([patched(point) for point in points]),
        "stride shares": torch.stack([stride_shares(oracle, program) for program in stride_programs()]).mean(0),
        "text": torch.tensor(oracle.generate(CLEAN, 12, {}, stop=False)),
    }


if __name__ == "__main__":
    for family in CHOSEN:
        if (oracle := Oracle(str(FIXTURES / family))).has_delta_rule(0):
            found = {name: tensor.detach().float().contiguous() for name, tensor in expectations(oracle).items()}
            save_file(found, FIXTURES / family / "mixers.safetensors")
