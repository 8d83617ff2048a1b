"""Whatever is wrong raises an error that says so, and the model goes on working."""

import inspect
import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import chainprobe
from chainprobe import Edit, InputError

PAIR = dict(clean="K = bear", corrupt="T = bear", answer="bear", foil="egg")
ODD = [-1, 0, 2**70, 1.5, float("nan"), "", "x", "\0", "\ud800", b"x", [], [[]], [-1], {}, {"a": 1}, object(), True]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: model.reach(depth=2), TypeError, "no keyword `depth`; did you mean `depths`"),
        (lambda model: model.reach(n="5"), TypeError, "`n` must be a whole number, not str"),
        (lambda model: model.reach(n=0), InputError, "`n`"),
        (lambda model: model.reach(depths=[]), InputError, "`depths` is empty"),
        (lambda model: model.reach(order="random"), InputError, "`order`.*interleaved"),
        (lambda model: model.reach(model="gpt2"), TypeError, "chainprobe.load"),
        (lambda model: model.generate("K"), TypeError, "generate takes these by keyword only: .*prompt"),
        (lambda model: model.lens(), TypeError, "prompt"),
        (lambda model: model.train(layer=1, max_depth=0), InputError, "`max_depth`"),
        (lambda model: model.ablate(heads=[1.1]), TypeError, r"pairs such as \(9, 6\)"),
        (lambda model: model.ablate(heads="1.0", with_="mean"), InputError, "`with_=.mean.`"),
        (lambda model: model.patch(pairs=[{"clean": "K"}]), InputError, "`pairs`.*corrupt"),
        (lambda model: model.patch(pairs=pd.DataFrame([PAIR, PAIR | {"foil": None}])), InputError, "`pairs`.*foil"),
        (lambda model: model.patch(pairs={"clean": ["a"], "corrupt": []}), InputError, "differ in length"),
        (lambda model: model.patch(pairs="none.csv"), InputError, "none.csv"),
        (lambda model: model.reach(adapter=model.lens(prompt="K")), InputError, "result of `train`"),
        (lambda model: model.token_id("bear egg"), InputError, "not one token"),
        (lambda model: model.unembed(np.zeros(39)), InputError, r"\[\.\.\., 40\]"),
        (lambda model: chainprobe.load("./nowhere"), chainprobe.ModelError, "nowhere"),
    ],
)
def test_a_commands_error_names_keywords(model, call, error, message):
    with pytest.raises(error, match=f"(?s){message}") as raised:
        call(model)
    assert " --" not in str(raised.value) and "chainprobe-" not in str(raised.value)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("ask", "error", "message"),
    [
        (lambda batch, run: batch.record(run, "blocks.1.hook_nothing"), InputError, "hook_nothing"),
        (lambda batch, run: batch.record(run, "blocks.9.hook_resid_pre"), InputError, "9"),
        (lambda batch, run: batch.record(run, 1), TypeError, "`site`"),
        (lambda batch, run: batch.record(run, "resid.1", 4), InputError, "the run has 4 tokens"),
        (lambda batch, run: batch.record(run, "resid.1", [True, False]), TypeError, "whole number"),
        (lambda batch, run: batch.record("K", "resid.1"), TypeError, "`run`"),
        (lambda batch, run: batch.prompt([442]), InputError, "from 0 to 441"),
        (lambda batch, run: batch.prompt(["K", "T"]), TypeError, "a run of each"),
        (lambda batch, run: batch.prompt([]), InputError, "token"),
        (lambda batch, run: batch.branch(run, Edit.add("resid.1", 0, np.ones(3))), InputError, "40"),
        (lambda batch, run: batch.branch(run, Edit.add("resid.1", 0, np.ones((1, 40)))), InputError, "shape"),
        (lambda batch, run: batch.branch(run, Edit.zero_heads(1, 4)), InputError, "head"),
        (lambda batch, run: batch.branch(batch.prompt("K"), Edit.replace("mlp.1", None, run)), InputError, "donor"),
        (lambda batch, run: batch.gradient(batch.record(run, "mlp.1"), "mlp.0"), TypeError, "`metric`"),
    ],
)
def test_a_batchs_error_leaves_it_usable(model, ask, error, message):
    batch = model.batch()
    run = batch.prompt("K = bear")
    with pytest.raises(error, match=message):
        ask(batch, run)
    read = batch.record(run, "resid.1")
    assert model.run(batch)[read].shape == (4, 40)


def test_runs_and_reads_belong_to_one_batch(model):
    first, second = model.batch(), model.batch()
    run = first.prompt("K")
    second.record(second.prompt("T"), "resid.0")
    with pytest.raises(InputError, match="another batch"):
        second.record(run, "resid.0")
    with pytest.raises(KeyError, match="another batch"):
        model.run(second)[first.record(run, "resid.0")]


class Mine(Exception):
    pass


def fail(_):
    raise Mine("in my edit")


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (fail, Mine, "in my edit"),
        (lambda x: None, TypeError, "returns must be an array"),
        (lambda x: x[:, :3], InputError, r"\[4, 3\] for \[4, 40\]"),
        (lambda x: x * np.nan, InputError, "NaN"),
    ],
)
def test_a_fault_in_an_edit_reaches_the_caller(model, function, error, message):
    before = model.lens(prompt="K = bear").tables
    batch = model.batch()
    run = batch.branch(batch.prompt("K = bear"), Edit.map("resid.1", None, function))
    batch.predict(run)
    with pytest.raises(error, match=message):
        model.run(batch)
    with pytest.raises(error, match=message):
        batch.generate(run)
    assert model.lens(prompt="K = bear").tables == before


def test_odd_values_for_any_keyword_raise_our_errors(model):
    draw = random.Random(0)
    calls = [(model.reach, dict(depths=1, n=2)), (model.patch, PAIR), (model.lens, dict(prompt="K"))]
    refused = 0
    for method, sound in calls:
        for keyword in inspect.signature(method).parameters:
            for value in draw.sample(ODD, 6):
                try:
                    method(**sound | {keyword: value})
                except (TypeError, UnicodeError, InputError):
                    refused += 1
    assert refused > 250


def test_odd_values_in_a_batch_raise_our_errors(model):
    batch = model.batch()
    run = batch.prompt("K = bear")
    asks = [
        lambda odd: batch.prompt(odd),
        lambda odd: batch.record(run, odd),
        lambda odd: batch.record(run, "q.1", odd),
        lambda odd: batch.attention(run, odd),
        lambda odd: batch.margin(run, odd, 3),
        lambda odd: batch.branch(run, Edit.replace("head.1", 0, run, units=odd)),
        lambda odd: batch.branch(run, Edit.add("resid.1", 0, odd)),
        lambda odd: batch.branch(run, Edit.cut(1, odd)),
        lambda odd: batch.branch(run, Edit.adapt(odd)),
        lambda odd: batch.generate(run, odd),
        lambda odd: batch.generate(run, 2, temperature=odd),
    ]
    refused = 0
    for ask in asks:
        for odd in ODD:
            try:
                ask(odd)
            except (TypeError, UnicodeError, InputError):
                refused += 1
    assert refused > 140
    assert len(model.run(batch)) > 0


def test_weights_cut_short_after_loading_are_an_error(fixtures):
    shutil.copytree(fixtures / "llama", "copy")
    model = chainprobe.load("copy", quiet=True)
    batch = model.batch()
    batch.predict(batch.prompt("K"))
    Path("copy/model.safetensors").write_bytes(b"")
    for call in (lambda: model.lens(prompt="K"), lambda: model.run(batch)):
        with pytest.raises(chainprobe.Error, match="model.safetensors"):
            call()


def test_a_token_counts_once_in_a_metric(model):
    batch = model.batch()
    run = batch.prompt("K = egg")
    for answers, foils in ([[5, 5], [6]], [[5], [6, 6]], [[5, 6], [6]]):
        with pytest.raises(chainprobe.InputError, match="twice"):
            batch.probability(run, answers, foils)


def test_log_probabilities_count_against_the_memory(fixtures):
    model = chainprobe.load(fixtures / "llama", memory="80MB", quiet=True)

    def run(reads):
        batch = model.batch()
        prompt = batch.prompt([5] * 100)
        return [batch.logprobs(prompt) for _ in range(reads)], model.run(batch)

    reads, results = run(1)
    with pytest.raises(chainprobe.InputError, match="memory"):
        run(80_000_000 // results[reads[0]].nbytes + 1)


def test_an_error_has_its_kind_and_its_setting_and_quotes_a_prompt_as_it_is(model, fixtures):
    with pytest.raises(InputError, match="`track` takes one token, and .*a --n 5") as raised:
        model.lens(prompt="K", track="a --n 5")
    assert (raised.value.kind, raised.value.setting) == ("setting", "track")
    with pytest.raises(InputError, match='`memory="1 MB"`') as raised:
        chainprobe.load(fixtures / "llama", memory="1MB", quiet=True)
    assert (raised.value.kind, raised.value.setting) == ("memory", "memory")


def test_a_stated_default_is_not_taken_for_one_that_was_left_out(model):
    trained = model.train(kind="lora", lr=0.001, layer=1, steps=1, max_depth=1, kl=0, no_eval=True)
    assert trained["settings"]["lr"] == 0.001
