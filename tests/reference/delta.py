"""Hooks inside transformers' gated delta rule, under the names that the oracle gives softmax attention's.

The recurrence is transformers' own. It is linear in the values, so its weights are its outputs for one-hot values.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

HOOKS = ("hook_raw_q", "hook_raw_k", "hook_q", "hook_k", "hook_v", "hook_log_decay", "hook_beta", "hook_gate")


def expose_delta_rule(mixer: nn.Module) -> None:
    """Gives a `linear_attn` module its hooks. The steps of cached generation do not pass through all of them."""
    for hook in (*HOOKS, "pattern"):
        setattr(mixer, hook, nn.Identity())
    source = sys.modules[type(mixer).__module__]
    mixer.register_forward_pre_hook(lambda module, _: setattr(source, "running", module))
    if not hasattr(source, "recur"):
        source.recur, source.convolve = source.torch_chunk_gated_delta_rule, source.causal_conv1d_forward
        source.torch_chunk_gated_delta_rule = lambda *args, **kwargs: recur(source, *args, **kwargs)
        source.causal_conv1d_forward = lambda *args, **kwargs: convolve(source, *args, **kwargs)

    def gated(_: nn.Module, arguments: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        mixed, gate = arguments
        running = source.running
        return mixed, running.hook_gate(gate.reshape(*running.tokens, -1)).reshape(-1, gate.shape[-1])

    (mixer.norm if hasattr(mixer, "norm") else mixer.o_norm).register_forward_pre_hook(gated)


def convolve(source: ModuleType, convolution: nn.Module, raw: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    mixer = source.running
    q, k, v = raw.mT.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], -1)
    mixer.tokens = q.shape[:2]
    raw = torch.cat([mixer.hook_raw_q(q), mixer.hook_raw_k(k), v], -1).mT
    return source.convolve(convolution, raw, *args, **kwargs)


def recur(source: ModuleType, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
    """q, k and v are [batch, position, head, head width]."""
    mixer = source.running

    def through(hook: nn.Module, heads: Tensor) -> Tensor:
        return hook(heads.flatten(2)).unflatten(2, (-1, heads.shape[-1]))

    q, k = through(mixer.hook_q, source.l2norm(q)), through(mixer.hook_k, source.l2norm(k))
    v = through(mixer.hook_v, v)
    options |= dict(g=mixer.hook_log_decay(g), beta=mixer.hook_beta(beta), use_qk_l2norm_in_kernel=False)
    if not mixer.pattern._forward_hooks:
        return source.recur(q, k, v, **options)
    batch, positions, heads, _ = v.shape
    one_hot = torch.eye(positions, dtype=v.dtype)[None, :, None].expand(batch, -1, heads, -1)
    weights = mixer.pattern(source.recur(q, k, one_hot, **options)[0].transpose(1, 2))
    return (weights @ v.transpose(1, 2)).transpose(1, 2), None


def expose_gate(attention: nn.Module) -> None:
    """Gives `hook_gate` to softmax attention whose `q_proj` makes each head's query and then its gate."""
    attention.hook_gate = nn.Identity()

    def gated(_module: nn.Module, _arguments: Any, projected: Tensor) -> Tensor:
        query, gate = projected.unflatten(-1, (-1, 2, attention.head_dim)).unbind(-2)
        gate = attention.hook_gate(gate.flatten(2)).view_as(query)
        return torch.stack([query, gate], -2).flatten(2)

    attention.q_proj.register_forward_hook(gated)
