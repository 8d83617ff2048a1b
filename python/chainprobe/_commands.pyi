# Written by python/stubs.py, from the commands' settings.

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, overload

from ._calls import Loaded
from ._result import Result
from ._types import Conversation, Numbers, PathLike, Rows, Units

class Commands(Loaded):
    def reach(
        self, *, depths: Numbers | None = None, metric: Literal['choice', 'exact'] | None = None,
        task: Literal['chains', 'facts'] = 'chains', chains: int | None = None, n: int | None = None,
        order: Literal['level', 'interleaved', 'chain', 'reverse', 'shuffled'] | None = None,
        format: PathLike = 'python', shots: int | None = None, programs: Rows | None = None,
        roots: PathLike | Iterable[str] | None = None, columns: Mapping[str, Any] | str | None = None,
        prompt_template: str | None = None, steer: PathLike | Result | None = None,
        remove: PathLike | Result | None = None, layer: Numbers | Result | None = None,
        strength: float | str | Iterable[float] | None = None, toward: str | int | None = None,
        dictionary: PathLike | None = None, features: Numbers | None = None, dictionary_site: str | None = None,
        min_explained: float | None = None, adapter: PathLike | Result | None = None,
        adapter_layer: int | None = None, loop: Numbers | None = None, loops: int | None = None,
        answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Multi-hop accuracy by depth: how many lines of a chain of assignments can the model follow?"""
    def cutoff(
        self, *, depth: int | None = None, keep: Literal['auto', 'solved', 'all'] = 'auto',
        task: Literal['chains', 'facts'] = 'chains', chains: int | None = None, n: int | None = None,
        order: Literal['level', 'interleaved', 'chain', 'reverse', 'shuffled'] | None = None,
        format: PathLike = 'python', shots: int | None = None, programs: Rows | None = None,
        roots: PathLike | Iterable[str] | None = None, columns: Mapping[str, Any] | str | None = None,
        prompt_template: str | None = None, adapter: PathLike | Result | None = None,
        adapter_layer: int | None = None, loop: Numbers | None = None, loops: int | None = None,
        answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Predict the last layer at which an adapter (LoRA) will work, by activation patching"""
    def trace(
        self, *, change: Literal['value', 'pointer'] = 'pointer', level: int | None = None, depth: int | None = None,
        keep: Literal['auto', 'solved', 'all'] = 'auto', task: Literal['chains', 'facts'] = 'chains',
        chains: int | None = None, n: int | None = None,
        order: Literal['level', 'interleaved', 'chain', 'reverse', 'shuffled'] | None = None,
        format: PathLike = 'python', shots: int | None = None, programs: Rows | None = None,
        roots: PathLike | Iterable[str] | None = None, columns: Mapping[str, Any] | str | None = None,
        prompt_template: str | None = None, adapter: PathLike | Result | None = None,
        adapter_layer: int | None = None, loop: Numbers | None = None, loops: int | None = None,
        answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Causal tracing (activation patching) on chains: which tokens hold a root or pointer at each layer?"""
    def patch(
        self, *, clean: str | Conversation | None = None, corrupt: str | Conversation | None = None,
        answer: str | None = None, foil: str | None = None, pairs: Rows | None = None,
        uneven: Literal['refuse', 'skip', 'align'] = 'refuse', columns: Mapping[str, Any] | str | None = None,
        prompt_template: str | None = None,
        site: Literal['resid', 'attn', 'mlp', 'head', 'q', 'k', 'v', 'pattern', 'mid', 'neuron', 'raw_q', 'raw_k', 'gate', 'log_decay', 'beta', 'feature'] | Iterable[Literal['resid', 'attn', 'mlp', 'head', 'q', 'k', 'v', 'pattern', 'mid', 'neuron', 'raw_q', 'raw_k', 'gate', 'log_decay', 'beta', 'feature']] = 'resid',
        by: Literal['token', 'head', 'head-token', 'neuron'] | None = None,
        direction: Literal['restore', 'corrupt'] = 'restore', method: Literal['exact', 'gradient'] = 'exact',
        check: int = 10, metric: Literal['margin', 'probability'] = 'margin',
        positions: int | str | Iterable[int | str] | None = None, layers: Numbers | None = None,
        window: int | None = None, along: PathLike | Result | None = None, programs: Rows | None = None,
        noise: float | None = None, draws: int | None = None, n: int | None = None,
        dictionary: PathLike | None = None, features: Numbers | None = None, dictionary_site: str | None = None,
        min_explained: float | None = None, adapter: PathLike | Result | None = None,
        adapter_layer: int | None = None, loop: Numbers | None = None, loops: int | None = None,
        answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Activation patching, attribution patching and causal tracing: which activations carry the answer?"""
    def attention(
        self, *, prompt: str | Conversation | Iterable[str | Conversation] | None = None, data: Rows | None = None,
        pairs: Rows | None = None, heads: Units | Result | None = None, n: int | None = None, tokens: int = 50,
        columns: Mapping[str, Any] | str | None = None, prompt_template: str | None = None,
        adapter: PathLike | Result | None = None, adapter_layer: int | None = None, loop: Numbers | None = None,
        loops: int | None = None, answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Attention patterns and induction scores: what does each head attend to?"""
    def logits(
        self, *, clean: str | Conversation | None = None, corrupt: str | Conversation | None = None,
        answer: str | None = None, foil: str | None = None, pairs: Rows | None = None,
        uneven: Literal['refuse', 'skip', 'align'] = 'refuse', columns: Mapping[str, Any] | str | None = None,
        prompt_template: str | None = None, adapter: PathLike | Result | None = None,
        adapter_layer: int | None = None, loop: Numbers | None = None, loops: int | None = None,
        answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Direct logit attribution: which heads and MLPs write the answer?"""
    def paths(
        self, *, clean: str | Conversation | None = None, corrupt: str | Conversation | None = None,
        answer: str | None = None, foil: str | None = None, pairs: Rows | None = None,
        uneven: Literal['refuse', 'skip', 'align'] = 'refuse', columns: Mapping[str, Any] | str | None = None,
        prompt_template: str | None = None, to: Units | Result = 'logits',
        through: Literal['q', 'k', 'v'] | Iterable[Literal['q', 'k', 'v']] | None = None,
        metric: Literal['margin', 'probability'] = 'margin', adapter: PathLike | Result | None = None,
        adapter_layer: int | None = None, loop: Numbers | None = None, loops: int | None = None,
        answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Path patching: which heads feed the logits, or feed other heads?"""
    def circuit(
        self, *, clean: str | Conversation | None = None, corrupt: str | Conversation | None = None,
        answer: str | None = None, foil: str | None = None, pairs: Rows | None = None,
        uneven: Literal['refuse', 'skip', 'align'] = 'refuse', columns: Mapping[str, Any] | str | None = None,
        prompt_template: str | None = None, steps: int = 5, edges: int | None = None, no_curve: bool = False,
        metric: Literal['margin', 'probability'] = 'margin', adapter: PathLike | Result | None = None,
        adapter_layer: int | None = None, loop: Numbers | None = None, loops: int | None = None,
        answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Circuit discovery by edge attribution patching (EAP-IG): which edges are enough?"""
    def ablate(
        self, *,
        edges: Literal['parent', 'control', 'mass-matched', 'query'] | Iterable[Literal['parent', 'control', 'mass-matched', 'query']] | None = None,
        from_: int | str | Iterable[int | str] | None = None, to: int | str | Iterable[int | str] | None = None,
        along: PathLike | Result | None = None, layers: Numbers | None = None, scan: int | None = None,
        no_renormalize: bool = False, heads: Units | Result | None = None, mlps: Numbers | None = None,
        neurons: Units | Result | None = None, dictionary: PathLike | None = None, features: Numbers | None = None,
        dictionary_site: str | None = None, min_explained: float | None = None, controls: int = 3,
        spare: Units | Result | None = None, pairs: Rows | None = None,
        with_: Literal['zero', 'mean', 'resample'] = 'zero', metric: Literal['margin', 'probability'] = 'margin',
        uneven: Literal['refuse', 'skip', 'align'] = 'refuse', depths: Numbers | None = None,
        task: Literal['chains', 'facts'] = 'chains', chains: int | None = None, n: int | None = None,
        order: Literal['level', 'interleaved', 'chain', 'reverse', 'shuffled'] | None = None,
        format: PathLike = 'python', shots: int | None = None, programs: Rows | None = None,
        roots: PathLike | Iterable[str] | None = None, columns: Mapping[str, Any] | str | None = None,
        prompt_template: str | None = None, adapter: PathLike | Result | None = None,
        adapter_layer: int | None = None, loop: Numbers | None = None, loops: int | None = None,
        answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Ablation and attention knockout: does the answer need these attention edges, heads, MLPs, neurons or features?"""
    def relay(
        self, *, depth: int | None = None, target: str | Iterable[str] = 'chain',
        token: Literal['pointer', 'newline', 'last'] | Iterable[Literal['pointer', 'newline', 'last']] = 'pointer',
        causal: bool = False, tested: int | None = None, jacobian: PathLike | Result | None = None,
        task: Literal['chains', 'facts'] = 'chains', chains: int | None = None, n: int | None = None,
        order: Literal['level', 'interleaved', 'chain', 'reverse', 'shuffled'] | None = None,
        format: PathLike = 'python', shots: int | None = None, programs: Rows | None = None,
        roots: PathLike | Iterable[str] | None = None, columns: Mapping[str, Any] | str | None = None,
        prompt_template: str | None = None, adapter: PathLike | Result | None = None,
        adapter_layer: int | None = None, loop: Numbers | None = None, loops: int | None = None,
        answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Linear probes on a chain of assignments: how many of its lines has each layer resolved?"""
    def strides(
        self, *, depth: int | None = None, select: Literal['all', 'best'] = 'all',
        task: Literal['chains', 'facts'] = 'chains', chains: int | None = None, n: int | None = None,
        order: Literal['level', 'interleaved', 'chain', 'reverse', 'shuffled'] | None = None,
        format: PathLike = 'python', shots: int | None = None, programs: Rows | None = None,
        roots: PathLike | Iterable[str] | None = None, columns: Mapping[str, Any] | str | None = None,
        prompt_template: str | None = None, adapter: PathLike | Result | None = None,
        adapter_layer: int | None = None, loop: Numbers | None = None, loops: int | None = None,
        answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Attention head scores on chains: which heads attend how many lines (strides) up a chain?"""
    def probe(
        self, *, data: Rows, labels: Literal['auto', 'classes', 'verbatim', 'numbers'] = 'auto',
        positions: int | str | Iterable[int | str] | None = None,
        site: Literal['resid', 'attn', 'mlp', 'head', 'q', 'k', 'v', 'pattern', 'mid', 'neuron', 'raw_q', 'raw_k', 'gate', 'log_decay', 'beta'] = 'resid',
        method: Literal['ridge', 'means'] = 'ridge', test: Rows | None = None,
        columns: Mapping[str, Any] | str | None = None, prompt_template: str | None = None,
        adapter: PathLike | Result | None = None, adapter_layer: int | None = None, loop: Numbers | None = None,
        loops: int | None = None, answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Linear probes on your own prompts: which layer's residual stream encodes the label?"""
    def subspace(
        self, *, pairs: Rows, test: Rows | None = None, positions: int | str | Iterable[int | str] | None = None,
        layers: Numbers | None = None, rank: int = 1, steps: int = 60, batch: int = 16, lr: float = 0.2,
        columns: Mapping[str, Any] | str | None = None, prompt_template: str | None = None,
        adapter: PathLike | Result | None = None, adapter_layer: int | None = None, loop: Numbers | None = None,
        loops: int | None = None, answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Distributed alignment search: which few directions carry the difference between a pair's prompts?"""
    def lens(
        self, *, prompt: str | Conversation, top: int = 5, positions: int | str | Iterable[int | str] | None = None,
        track: str | None = None, jacobian: PathLike | Result | None = None, adapter: PathLike | Result | None = None,
        adapter_layer: int | None = None, loop: Numbers | None = None, loops: int | None = None,
        answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """The logit lens and the Jacobian lens: which next token would each layer predict?"""
    def jacobian(
        self, *, text: Rows | Result | None = None, n: int = 100, tokens: int | None = None, skip: int = 16,
        columns: Mapping[str, Any] | str | None = None, adapter: PathLike | Result | None = None,
        adapter_layer: int | None = None, loop: Numbers | None = None, loops: int | None = None,
        answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Fit a Jacobian lens, for `lens --jacobian` and `relay --jacobian`"""
    def score(
        self, *, text: Rows | Result | None = None, tokens: int | None = None, pairs: Rows | None = None,
        n: int | None = None, heads: Units | Result | None = None, mlps: Numbers | None = None,
        neurons: Units | Result | None = None, steer: PathLike | Result | None = None,
        remove: PathLike | Result | None = None, layer: int | Result | None = None, strength: float | None = None,
        toward: str | int | None = None, dictionary: PathLike | None = None, features: Numbers | None = None,
        dictionary_site: str | None = None, min_explained: float | None = None,
        columns: Mapping[str, Any] | str | None = None, adapter: PathLike | Result | None = None,
        adapter_layer: int | None = None, loop: Numbers | None = None, loops: int | None = None,
        answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Loss and perplexity: how likely is each token of a corpus, and where does an edit hurt?"""
    def scan(
        self, *, text: Rows | Result | None = None, tokens: int | None = None, n: int | None = None,
        neurons: Units | Result | None = None, along: PathLike | Result | None = None, layers: Numbers | None = None,
        dictionary: PathLike | None = None, features: Numbers | None = None, dictionary_site: str | None = None,
        min_explained: float | None = None, top: int = 20, columns: Mapping[str, Any] | str | None = None,
        adapter: PathLike | Result | None = None, adapter_layer: int | None = None, loop: Numbers | None = None,
        loops: int | None = None, answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Top activating examples: which tokens of a corpus make a neuron, a feature or a direction fire?"""
    def generate(
        self, *, prompt: str | Conversation | Iterable[str | Conversation] | None = None, data: Rows | None = None,
        n: int | None = None, tokens: int = 32, temperature: float = 0.0, steer: PathLike | Result | None = None,
        remove: PathLike | Result | None = None, layer: int | Result | None = None, strength: float | None = None,
        toward: str | int | None = None, dictionary: PathLike | None = None, features: Numbers | None = None,
        dictionary_site: str | None = None, min_explained: float | None = None,
        columns: Mapping[str, Any] | str | None = None, prompt_template: str | None = None,
        adapter: PathLike | Result | None = None, adapter_layer: int | None = None, loop: Numbers | None = None,
        loops: int | None = None, answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Generate text, with and without an adapter or a steering vector"""
    def answer(
        self, *, depths: Numbers | None = None, tokens: int | None = None,
        matching: Literal['strict', 'squad', 'hotpot', 'gsm8k'] | None = None,
        task: Literal['chains', 'facts'] = 'facts', chains: int | None = None, n: int | None = None,
        order: Literal['level', 'interleaved', 'chain', 'reverse', 'shuffled'] | None = None,
        format: PathLike = 'python', shots: int | None = None, programs: Rows | None = None,
        roots: PathLike | Iterable[str] | None = None, columns: Mapping[str, Any] | str | None = None,
        prompt_template: str | None = None, steer: PathLike | Result | None = None,
        remove: PathLike | Result | None = None, layer: Numbers | Result | None = None,
        strength: float | str | Iterable[float] | None = None, toward: str | int | None = None,
        dictionary: PathLike | None = None, features: Numbers | None = None, dictionary_site: str | None = None,
        min_explained: float | None = None, adapter: PathLike | Result | None = None,
        adapter_layer: int | None = None, loop: Numbers | None = None, loops: int | None = None,
        answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Question answering: how many written answers are right, by exact match and F1?"""
    def record(
        self, *, prompt: str | Conversation | Iterable[str | Conversation] | None = None, data: Rows | None = None,
        text: Rows | Result | None = None, tokens: int | None = None, site: str | Iterable[str] = 'resid',
        layers: Numbers | None = None, neurons: Units | Result | None = None, dictionary: PathLike | None = None,
        features: Numbers | None = None, dictionary_site: str | None = None, min_explained: float | None = None,
        positions: int | str | Iterable[int | str] = 'all', depths: Numbers | None = None,
        task: Literal['chains', 'facts'] = 'chains', chains: int | None = None, n: int | None = None,
        order: Literal['level', 'interleaved', 'chain', 'reverse', 'shuffled'] | None = None,
        format: PathLike = 'python', shots: int | None = None, programs: Rows | None = None,
        roots: PathLike | Iterable[str] | None = None, columns: Mapping[str, Any] | str | None = None,
        prompt_template: str | None = None, adapter: PathLike | Result | None = None,
        adapter_layer: int | None = None, loop: Numbers | None = None, loops: int | None = None,
        answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Cache activations, and save them as safetensors for other tools"""
    def train(
        self, *, layer: int | Result | None = None, init: PathLike | Result | None = None, no_eval: bool = False,
        kind: Literal['stream', 'lora', 'vector'] = 'stream', rank: int | None = None, steps: int = 1200,
        batch: int = 16, lr: float | None = None, max_depth: int | None = None, kl: float = 1.0,
        text: Rows | Result | None = None, text_batch: int = 8, text_tokens: int = 160, in_order: bool = False,
        test: Rows | None = None, depths: Numbers | None = None, task: Literal['chains', 'facts'] = 'chains',
        chains: int | None = None, n: int | None = None,
        order: Literal['level', 'interleaved', 'chain', 'reverse', 'shuffled'] | None = None,
        format: PathLike = 'python', shots: int | None = None, programs: Rows | None = None,
        roots: PathLike | Iterable[str] | None = None, columns: Mapping[str, Any] | str | None = None,
        prompt_template: str | None = None, loop: Numbers | None = None, loops: int | None = None,
        answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Train a LoRA or another small adapter at one layer of the frozen model"""
    def sweep(
        self, *, layers: Numbers | None = None, bisect: bool = False, seeds: Numbers | None = None,
        kind: Literal['stream', 'lora', 'vector'] = 'stream', rank: int | None = None, steps: int = 1200,
        batch: int = 16, lr: float | None = None, max_depth: int | None = None, kl: float = 1.0,
        text: Rows | Result | None = None, text_batch: int = 8, text_tokens: int = 160, in_order: bool = False,
        test: Rows | None = None, depths: Numbers | None = None, task: Literal['chains', 'facts'] = 'chains',
        chains: int | None = None, n: int | None = None,
        order: Literal['level', 'interleaved', 'chain', 'reverse', 'shuffled'] | None = None,
        format: PathLike = 'python', shots: int | None = None, programs: Rows | None = None,
        roots: PathLike | Iterable[str] | None = None, columns: Mapping[str, Any] | str | None = None,
        prompt_template: str | None = None, loop: Numbers | None = None, loops: int | None = None,
        answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Layer sweep: train an adapter (LoRA) at each of several layers, to find where they stop working"""
    @overload
    def study(
        self, recipe: PathLike, *, pairs: Rows | None = None, uneven: str | None = None,
        set: Mapping[str, Any] | str | None = None, device: str | None = None, dtype: str | None = None,
        memory: int | str | None = None, seed: int | None = None, threads: int | None = None,
        dry_run: Literal[False] = False, slurm: Literal[False] = False, partition: str | None = None,
        gpus: str | int | None = None, binary: PathLike | None = None, time: str | None = None,
        sbatch: str | Iterable[str] | None = None, out: PathLike | None = None, quiet: bool | None = None,
        force: bool = False,
    ) -> Result:
        """Run a recipe (a TOML list of commands) locally or on Slurm, and write one report"""
    @overload
    def study(
        self, recipe: PathLike, *, pairs: Rows | None = None, uneven: str | None = None,
        set: Mapping[str, Any] | str | None = None, device: str | None = None, dtype: str | None = None,
        memory: int | str | None = None, seed: int | None = None, threads: int | None = None, dry_run: bool = False,
        slurm: bool = False, partition: str | None = None, gpus: str | int | None = None,
        binary: PathLike | None = None, time: str | None = None, sbatch: str | Iterable[str] | None = None,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result | str:
        """Run a recipe (a TOML list of commands) locally or on Slurm, and write one report"""
    def programs(
        self, *, depths: Numbers | None = None, max_depth: int | None = None, corrupt_level: int | None = None,
        seed: int = 0, quiet: bool | None = None, task: Literal['chains', 'facts'] = 'chains',
        chains: int | None = None, n: int | None = None,
        order: Literal['level', 'interleaved', 'chain', 'reverse', 'shuffled'] | None = None,
        format: PathLike = 'python', shots: int | None = None, programs: Rows | None = None,
        roots: PathLike | Iterable[str] | None = None, columns: Mapping[str, Any] | str | None = None,
        prompt_template: str | None = None,
    ) -> list[dict[str, Any]]:
        """Print the synthetic programs (chains of variable assignments) as JSON Lines"""

def export(
    adapter: PathLike | Result, *, out: PathLike | None = None, force: bool = False,
) -> Path:
    """Export a LoRA adapter as a folder that Hugging Face PEFT can load"""
def models(
   
) -> list[dict[str, Any]]:
    """List the models that have aliases, their sizes, and which are cached"""
def report(
    folders: PathLike | Result | Iterable[PathLike | Result], *, out: PathLike | None = None,
    quiet: bool | None = None, force: bool = False,
) -> Result:
    """Compare saved results on one web page, without loading a model"""
@overload
def study(
    recipe: PathLike, *, model: PathLike | Result | Loaded | Iterable[PathLike | Result | Loaded] | None = None,
    pairs: Rows | None = None, uneven: str | None = None, set: Mapping[str, Any] | str | None = None,
    device: str | None = None, dtype: str | None = None, memory: int | str | None = None, seed: int | None = None,
    threads: int | None = None, dry_run: Literal[False] = False, slurm: Literal[False] = False,
    partition: str | None = None, gpus: str | int | None = None, binary: PathLike | None = None,
    time: str | None = None, sbatch: str | Iterable[str] | None = None, out: PathLike | None = None,
    quiet: bool | None = None, force: bool = False,
) -> Result:
    """Run a recipe (a TOML list of commands) locally or on Slurm, and write one report"""
@overload
def study(
    recipe: PathLike, *, model: PathLike | Result | Loaded | Iterable[PathLike | Result | Loaded] | None = None,
    pairs: Rows | None = None, uneven: str | None = None, set: Mapping[str, Any] | str | None = None,
    device: str | None = None, dtype: str | None = None, memory: int | str | None = None, seed: int | None = None,
    threads: int | None = None, dry_run: bool = False, slurm: bool = False, partition: str | None = None,
    gpus: str | int | None = None, binary: PathLike | None = None, time: str | None = None,
    sbatch: str | Iterable[str] | None = None, out: PathLike | None = None, quiet: bool | None = None,
    force: bool = False,
) -> Result | str:
    """Run a recipe (a TOML list of commands) locally or on Slurm, and write one report"""
