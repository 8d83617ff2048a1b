"""Batches against what transformers computed, as tests/reference/fixtures.py and its neighbours stored it."""

import runpy

import numpy as np
import pytest
from safetensors.numpy import load_file

import chainprobe
from chainprobe import Edit

CLEAN = "K = bear\nT = egg\nM = T\nb = K\nprint(b)\nOutput:"
CORRUPT = CLEAN.replace("b = K", "b = T")
EDGES = [(10, 4), (10, 6), (10, 7), (14, 0), (14, 9), (14, 11), (14, 14), (18, 14), (18, 17)]
HOOKS = {"resid": "hook_resid_pre", "attn": "hook_attn_out", "mlp": "hook_mlp_out", "head": "attn.hook_z"}
WAVE = np.cos(1.7 * np.arange(40))


def assert_close(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4 * max(1, np.abs(expected).max()))


@pytest.fixture(params=["auto", "portable"])
def model(fixtures, request):
    return chainprobe.load(fixtures / "llama", device="cpu", kernels=request.param, quiet=True)


@pytest.fixture
def expected(fixtures):
    return load_file(fixtures / "llama" / "expected.safetensors")


def test_reads(model, expected):
    batch = model.batch()
    run = batch.prompt(CLEAN)
    sites = {kind: [batch.record(run, f"blocks.{i}.{hook}", -1) for i in range(4)] for kind, hook in HOOKS.items()}
    patterns = [batch.attention(run, block) for block in range(4)]
    logprobs = batch.logprobs(run, slice(-3, None))
    prediction = batch.predict(run, [" bear", 300], position=-2)
    logits = batch.logits(run, [300, 301])
    probability = batch.probability(run, [300, 302], 301)
    results = model.run(batch)

    assert list(run.ids) == expected["ids"].tolist() and "".join(run.tokens) == f"<s>{CLEAN}"
    for kind, reads in sites.items():
        assert_close([results[read][0] for read in reads], expected[kind][:4])
    assert_close([results[read][:, -1] for read in patterns], expected["pattern"])
    assert_close(results[logprobs], expected["logprobs"])
    _, earlier, last = expected["logprobs"]
    assert results[prediction].top == earlier.argmax()
    assert_close(results[prediction].logprobs, earlier[[model.token_id(" bear"), 300]])
    assert_close(results[logits] @ [1, -1], last[300] - last[301])
    assert results[probability] == pytest.approx(np.exp(last[300:303]) @ [1, -1, 1], rel=1e-3)


def test_edits(model, expected, fixtures):
    batch = model.batch()
    clean = batch.prompt(CLEAN)
    corrupt = batch.prompt(CORRUPT)
    edits = {f"patched {kind}": Edit.replace(f"blocks.1.{HOOKS[kind]}", 15, clean) for kind in ("resid", "attn", "mlp")}
    edits["patched head"] = Edit.replace("blocks.1.attn.hook_z", None, clean, units=2)
    edits["zeroed"] = Edit.zero_heads(2, [0, 3])
    edits["renormalized"] = Edit.cut(range(1, 3), EDGES)
    edits["dropped"] = Edit.cut(range(1, 3), np.array(EDGES), "drop")
    edits["mass-matched"] = Edit.cut(range(1, 3), EDGES, "mass-matched")
    reads = {name: batch.logprobs(batch.branch(corrupt, edit), -1) for name, edit in edits.items()}
    reads["adapted"] = batch.logprobs(batch.branch(clean, Edit.adapt(fixtures / "adapter.safetensors")), -1)
    results = model.run(batch)
    for name, read in reads.items():
        assert_close(results[read], expected[name])


def test_a_python_function_as_an_edit(model, expected):
    def silence(heads):
        heads = heads.reshape(len(heads), 4, 10)
        heads[:, [0, 3]] = 0
        return heads.reshape(-1, 40)

    batch = model.batch()
    read = batch.logprobs(batch.branch(batch.prompt(CORRUPT), Edit.map("blocks.2.attn.hook_z", None, silence)), -1)
    assert_close(model.run(batch)[read], expected["zeroed"])


@pytest.mark.parametrize("seed", range(8))
def test_positions_mean_what_they_mean_to_numpy(model, seed):
    """Also where the donor has another length, and whatever their order."""
    random = np.random.default_rng(seed)
    batch = model.batch()
    run, donor = (batch.prompt(random.integers(442, size=random.integers(6, 12))) for _ in range(2))
    positions = random.permutation([0, 2, -1, -3])[:3]
    vector = random.normal(size=40)
    edits = [Edit.replace("resid.2", positions, donor), Edit.add("resid.2", positions, vector)]
    before, source = batch.record(run, "resid.2"), batch.record(donor, "resid.2")
    after, some = (batch.record(batch.branch(run, edits), "resid.2", at) for at in (None, positions))
    results = model.run(batch)
    wanted = results[before].copy()
    wanted[positions] = results[source][positions] + vector
    assert_close(results[after], wanted)
    assert_close(results[some], wanted[positions])


def test_gradients(model, fixtures):
    expected = load_file(fixtures / "llama" / "gradients.safetensors")
    batch = model.batch()
    clean = batch.prompt(CLEAN)
    edits = [
        Edit.adapt(fixtures / "adapter.safetensors"),
        Edit.add("mlp.0", 4, WAVE),
        Edit.replace("attn.1", 17, clean),
        Edit.replace("head.1", None, clean, units=[2]),
        Edit.replace("resid.2", 15, clean),
        Edit.zero_heads(2, [0, 3]),
    ]
    edited = batch.branch(batch.prompt(CORRUPT), edits)
    metrics = {
        "clean": batch.margin(clean, 300, 301),
        "edited": batch.margin(edited, 300, 301),
        "cross-entropy": batch.cross_entropy(batch.prompt(clean.ids[:14]), start=10),
        "divergence": batch.divergence(edited, clean, start=16),
    }
    reads = {name: [batch.gradient(own, f"resid.{layer}") for layer in range(5)] for name, own in metrics.items()}
    results = model.run(batch)
    for name, metric in metrics.items():
        found = np.array([results[read] @ WAVE for read in reads[name]])
        assert_close([results[metric]], expected[f"{name} value"])
        assert_close(found, expected[name][:5, : found.shape[1]])


def test_generation(model, fixtures):
    expected = load_file(fixtures / "llama" / "adapters.safetensors")["frozen text"].astype(int).tolist()
    batch = model.batch()
    run = batch.prompt(CLEAN)
    added = batch.branch(run, Edit.add("resid.2", None, 9 * WAVE))
    mapped = batch.branch(run, Edit.map("resid.2", None, lambda stream: stream + 9 * WAVE))
    frozen, by_vector, by_function = batch.generate([run, added, mapped], 12, stop=[])
    assert frozen.token_ids == expected and not frozen.ended
    assert by_function == by_vector != frozen
    stopped = batch.generate(run, 12, stop=expected[0])
    assert (stopped.text, stopped.token_ids, stopped.ended) == ("", expected[:1], True)


def test_a_run_extended_by_text_is_the_whole_prompt(model, expected):
    batch = model.batch()
    read = batch.logprobs(batch.extend(batch.prompt(CLEAN.removesuffix("Output:")), "Output:"), -1)
    assert_close(model.run(batch)[read], expected["logprobs"][-1:])


def test_a_loop_equals_the_commands(model):
    recorded = model.record(prompt=CLEAN, layers=5, loop=range(1, 3), loops=1).tensors["blocks.5.hook_resid_pre"]
    batch = model.batch(loop=range(1, 3), loops=1)
    read = batch.record(batch.prompt(CLEAN), "blocks.5.hook_resid_pre")
    assert batch.layers == 6
    assert_close(model.run(batch)[read], recorded.reshape(-1, 40))


def test_directions_spans_and_weights(model):
    assert model.tokens("K = big cat; T")[model.span("K = big cat; T", "cat")[0]] == " cat"
    batch = model.batch()
    clean, corrupt = batch.prompt("K = bear; T"), batch.prompt("K = big cat; T")
    directions = np.cos(np.arange(80, dtype=np.float32) ** 1.5).reshape(2, 40)
    edits = [
        Edit.project("resid.2", -1, directions),
        Edit.interchange("resid.2", -1, clean, directions),
        Edit.zero("neuron.1", -1, [3, 5]),
    ]
    runs = [clean, corrupt, *(batch.branch(corrupt, edit) for edit in edits)]
    streams = [batch.record(run, "resid.2", -1) for run in runs]
    neurons = batch.record(corrupt, "neuron.1", -1)
    following, everything = batch.token_logprobs(corrupt), batch.logprobs(corrupt)
    results = model.run(batch)

    donor, own, projected, interchanged, zeroed = (results[read][0] for read in streams)
    onto = np.linalg.pinv(directions) @ directions
    np.testing.assert_allclose(projected, own - own @ onto, atol=1e-4)
    np.testing.assert_allclose(interchanged, own + (donor - own) @ onto, atol=1e-4)
    written = results[neurons][0, [3, 5]] @ model.weight("blocks.1.mlp.W_out")[[3, 5]]
    np.testing.assert_allclose(zeroed, own - written, atol=1e-4)
    np.testing.assert_allclose(
        results[following], results[everything][range(len(corrupt) - 1), corrupt.ids[1:]], atol=1e-5
    )
    assert [model.weight(name).shape for name in ("blocks.0.attn.W_K", "unembed.W_U")] == [
        (4, 40, 10),
        (40, model.vocabulary),
    ]


def test_a_gradient_passes_a_function_that_has_a_backward(model):
    batch = model.batch()
    run, kept = batch.prompt("K = bear; T"), np.arange(56) >= 20
    own = Edit.map("neuron.2", -1, lambda x: x * kept, backward=lambda _, dy: dy * kept)
    metrics = [batch.margin(batch.branch(run, edit), 5, 6) for edit in (own, Edit.zero("neuron.2", -1, range(20)), [])]
    reads = [batch.gradient(metric, "resid.1") for metric in metrics]
    results = model.run(batch)
    np.testing.assert_allclose(results[reads[0]], results[reads[1]], atol=1e-5)
    assert np.abs(results[reads[0]] - results[reads[2]]).max() > 1e-3


def test_the_example_optimises_a_vector(model, fixtures):
    example = runpy.run_path(fixtures.parents[1] / "examples" / "optimise_vector.py")
    before, after = example["optimise"](model, (" bear", " egg"))
    assert abs(after - 3) < 0.5 * abs(before - 3)
