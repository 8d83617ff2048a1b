# Written by python/stubs.py, from the commands' flags.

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
        """How many lines does this model follow?"""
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
        """Which is the last layer at which an adapter will work?"""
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
        """Where is a root or a pointer held, layer by layer?"""
    def patch(
        self, *, clean: str | Conversation | None = None, corrupt: str | Conversation | None = None,
        answer: str | None = None, foil: str | None = None, pairs: Rows | None = None,
        uneven: Literal['refuse', 'skip', 'align'] = 'refuse', columns: Mapping[str, Any] | str | None = None,
        prompt_template: str | None = None,
        site: Literal['resid', 'attn', 'mlp', 'head', 'q', 'k', 'v', 'pattern', 'mid', 'neuron', 'raw_q', 'raw_k'] | Iterable[Literal['resid', 'attn', 'mlp', 'head', 'q', 'k', 'v', 'pattern', 'mid', 'neuron', 'raw_q', 'raw_k']] = 'resid',
        by: Literal['token', 'head', 'head-token', 'neuron'] | None = None,
        direction: Literal['restore', 'corrupt'] = 'restore', method: Literal['exact', 'gradient'] = 'exact',
        check: int = 10, metric: Literal['margin', 'probability'] = 'margin',
        adapter: PathLike | Result | None = None, adapter_layer: int | None = None, loop: Numbers | None = None,
        loops: int | None = None, answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """Where is the difference between two prompts carried?"""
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
        """What does each head look at?"""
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
        """Which parts write the answer?"""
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
        """Which heads feed these?"""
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
        """Which edges are enough?"""
    def ablate(
        self, *,
        edges: Literal['parent', 'control', 'mass-matched', 'query'] | Iterable[Literal['parent', 'control', 'mass-matched', 'query']] | None = None,
        layers: Numbers | None = None, scan: int | None = None, no_renormalize: bool = False,
        heads: Units | Result | None = None, mlps: Numbers | None = None, neurons: Units | Result | None = None,
        controls: int = 3, spare: Units | Result | None = None, pairs: Rows | None = None,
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
        """Does the answer need this attention, or these heads, MLPs or neurons?"""
    def relay(
        self, *, depth: int | None = None, target: str | Iterable[str] = 'chain',
        token: Literal['pointer', 'newline', 'last'] | Iterable[Literal['pointer', 'newline', 'last']] = 'pointer',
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
        """How far down the chain has each layer got?"""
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
        """Which heads read how far up the chain?"""
    def probe(
        self, *, data: Rows, labels: Literal['auto', 'classes', 'verbatim', 'numbers'] = 'auto',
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
        """Which layer knows my label?"""
    def lens(
        self, *, prompt: str | Conversation, top: int = 5, positions: Numbers | None = None, track: str | None = None,
        adapter: PathLike | Result | None = None, adapter_layer: int | None = None, loop: Numbers | None = None,
        loops: int | None = None, answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result:
        """What would each layer answer?"""
    def generate(
        self, *, prompt: str | Conversation | Iterable[str | Conversation] | None = None, data: Rows | None = None,
        tokens: int = 32, temperature: float = 0.0, steer: PathLike | Result | None = None,
        layer: int | Result | None = None, strength: float | None = None, toward: str | int | None = None,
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
        """What does it write, with and without an edit?"""
    def answer(
        self, *, depths: Numbers | None = None, tokens: int | None = None,
        matching: Literal['strict', 'squad', 'hotpot', 'gsm8k'] | None = None, chains: int | None = None,
        n: int | None = None, order: Literal['level', 'interleaved', 'chain', 'reverse', 'shuffled'] | None = None,
        format: PathLike = 'python', shots: int | None = None, roots: PathLike | Iterable[str] | None = None,
        columns: Mapping[str, Any] | str | None = None, prompt_template: str | None = None,
        adapter: PathLike | Result | None = None, adapter_layer: int | None = None, loop: Numbers | None = None,
        loops: int | None = None, answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
        task: Literal['chains', 'facts'] = 'facts', programs: Rows | None = None,
    ) -> Result:
        """How many questions does it get right?"""
    def record(
        self, *, prompt: str | Conversation | Iterable[str | Conversation] | None = None, data: Rows | None = None,
        site: str | Iterable[str] = 'resid', layers: Numbers | None = None, positions: Numbers = 'all',
        depths: Numbers | None = None, task: Literal['chains', 'facts'] = 'chains', chains: int | None = None,
        n: int | None = None, order: Literal['level', 'interleaved', 'chain', 'reverse', 'shuffled'] | None = None,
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
        """Save activations as safetensors, for other tools"""
    def train(
        self, *, layer: int | Result | None = None, init: PathLike | Result | None = None, no_eval: bool = False,
        kind: Literal['stream', 'lora', 'vector'] = 'stream', rank: int | None = None, steps: int = 1200,
        batch: int = 16, lr: float = 0.001, max_depth: int = 20, kl: float = 1.0, text: Rows | Result | None = None,
        text_batch: int = 8, text_tokens: int = 160, in_order: bool = False, test: Rows | None = None,
        depths: Numbers | None = None, task: Literal['chains', 'facts'] = 'chains', chains: int | None = None,
        n: int | None = None, order: Literal['level', 'interleaved', 'chain', 'reverse', 'shuffled'] | None = None,
        format: PathLike = 'python', shots: int | None = None, programs: Rows | None = None,
        roots: PathLike | Iterable[str] | None = None, columns: Mapping[str, Any] | str | None = None,
        prompt_template: str | None = None, answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False, loop: Numbers | None = None,
        loops: int | None = None,
    ) -> Result:
        """Train an adapter at one layer"""
    def sweep(
        self, *, layers: Numbers | None = None, bisect: bool = False, seeds: Numbers | None = None,
        kind: Literal['stream', 'lora', 'vector'] = 'stream', rank: int | None = None, steps: int = 1200,
        batch: int = 16, lr: float = 0.001, max_depth: int = 20, kl: float = 1.0, text: Rows | Result | None = None,
        text_batch: int = 8, text_tokens: int = 160, in_order: bool = False, test: Rows | None = None,
        depths: Numbers | None = None, task: Literal['chains', 'facts'] = 'chains', chains: int | None = None,
        n: int | None = None, order: Literal['level', 'interleaved', 'chain', 'reverse', 'shuffled'] | None = None,
        format: PathLike = 'python', shots: int | None = None, programs: Rows | None = None,
        roots: PathLike | Iterable[str] | None = None, columns: Mapping[str, Any] | str | None = None,
        prompt_template: str | None = None, answer_space: Literal['auto', 'always', 'never'] | None = None,
        bos: Literal['auto', 'always', 'never'] | None = None, chat: bool | None = None, no_chat: bool = False,
        system: str | None = None, thinking: Literal['on', 'off', 'template'] | None = None,
        base_weights: bool | None = None, device: str | None = None,
        dtype: Literal['f32', 'bf16', 'split'] | None = None, threads: int | None = None,
        memory: int | str | None = None, kernels: Literal['auto', 'portable', 'cuda'] | None = None, seed: int = 0,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False, loop: Numbers | None = None,
        loops: int | None = None,
    ) -> Result:
        """Where does the adapter really stop working?"""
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
        """Run a recipe of commands, here or on Slurm, into one report"""
    @overload
    def study(
        self, recipe: PathLike, *, pairs: Rows | None = None, uneven: str | None = None,
        set: Mapping[str, Any] | str | None = None, device: str | None = None, dtype: str | None = None,
        memory: int | str | None = None, seed: int | None = None, threads: int | None = None, dry_run: bool = False,
        slurm: bool = False, partition: str | None = None, gpus: str | int | None = None,
        binary: PathLike | None = None, time: str | None = None, sbatch: str | Iterable[str] | None = None,
        out: PathLike | None = None, quiet: bool | None = None, force: bool = False,
    ) -> Result | str:
        """Run a recipe of commands, here or on Slurm, into one report"""
    def programs(
        self, *, depths: Numbers | None = None, max_depth: int | None = None, corrupt_level: int | None = None,
        seed: int = 0, quiet: bool | None = None, task: Literal['chains', 'facts'] = 'chains',
        chains: int | None = None, n: int | None = None,
        order: Literal['level', 'interleaved', 'chain', 'reverse', 'shuffled'] | None = None,
        format: PathLike = 'python', shots: int | None = None, programs: Rows | None = None,
        roots: PathLike | Iterable[str] | None = None, columns: Mapping[str, Any] | str | None = None,
        prompt_template: str | None = None,
    ) -> list[dict[str, Any]]:
        """Print the programs themselves, as JSON Lines"""

def export(
    adapter: PathLike | Result, *, out: PathLike | None = None, force: bool = False,
) -> Path:
    """Write a lora adapter as a PEFT folder"""
def models(
   
) -> list[dict[str, Any]]:
    """List the aliases, their sizes, and which are cached"""
def report(
    folders: PathLike | Result | Iterable[PathLike | Result], *, out: PathLike | None = None,
    quiet: bool | None = None, force: bool = False,
) -> Result:
    """Put saved results on one page, without the model"""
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
    """Run a recipe of commands, here or on Slurm, into one report"""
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
    """Run a recipe of commands, here or on Slurm, into one report"""
