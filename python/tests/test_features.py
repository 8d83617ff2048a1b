"""Corpora, dictionaries and the Jacobian lens. tests/reference/peers.py stored what SAELens gives."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import chainprobe

PROMPT = "K = bear; print(K)"


@pytest.fixture(scope="module")
def model(fixtures):
    return chainprobe.load(fixtures / "qwen3", device="cpu", quiet=True)


def test_a_dictionary_encodes_as_saelens_does_and_its_edit_moves_along_the_decoder(model, fixtures):
    sae = model.dictionary(fixtures / "dictionaries" / "jumprelu")
    expected = load_file(fixtures / "dictionaries" / "expected.safetensors")
    batch = model.batch()
    run = batch.prompt(PROMPT)
    plain, edited = (
        batch.record(own, sae.site, slice(-3, None)) for own in (run, batch.branch(run, [sae.set(-1, {5: 2.0})]))
    )
    results = model.run(batch)

    features = sae.encode(results[plain])
    np.testing.assert_allclose(features, expected["jumprelu features"], atol=1e-4)
    np.testing.assert_allclose(sae.reconstruct(results[plain]), expected["jumprelu reconstruction"], atol=1e-4)
    assert sae.encode(results[plain][0], [5, 6]).shape == (2,) and sae.fit["variance_explained"] > 0.5
    moved = np.outer([0, 0, 2 - features[-1, 5]], sae.directions(5))
    np.testing.assert_allclose(results[edited] - results[plain], moved, atol=1e-5)

    recorded = model.record(text=[PROMPT], dictionary=fixtures / "dictionaries" / "jumprelu")
    np.testing.assert_allclose(recorded.tensors[f"{sae.site}.hook_sae_acts_post"][-3:], features, atol=1e-5)


def test_a_dictionary_names_what_is_wrong(model, fixtures):
    with pytest.raises(chainprobe.InputError, match="`min_explained`"):
        model.dictionary(fixtures / "dictionaries" / "topk", min_explained=0.999)
    sae = model.dictionary(fixtures / "dictionaries" / "topk")
    with pytest.raises(chainprobe.InputError, match="from 0 to 55"):
        sae.set(None, {56: 1.0})
    with pytest.raises(chainprobe.InputError, match="shape"):
        sae.encode(np.zeros(39))


def test_a_list_is_a_corpus_and_a_fitted_lens_goes_on_to_other_commands(model):
    batch = model.batch()
    read = batch.token_logprobs(batch.prompt(PROMPT))
    scored = model.score(text=[PROMPT, "T = egg"])
    np.testing.assert_allclose(scored["passages"][0]["logprobs"][1:], model.run(batch)[read], atol=1e-5)

    fitted = model.jacobian(text=[PROMPT], skip=1)
    np.testing.assert_allclose(fitted.tensors["J"][-1], np.eye(40), atol=1e-6)
    lens = model.lens(prompt="K =", track="egg", jacobian=fitted)
    steered = model.generate(prompt="K =", tokens=1, steer=lens, layer=4, strength=3)
    assert steered["outputs"][0]["token_ids"] == [lens["tracked"]["id"]]
