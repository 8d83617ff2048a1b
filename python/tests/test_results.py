"""Showing, converting and saving a result."""

import gc
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import chainprobe

PAIR = dict(clean="K = bear; print(K)", corrupt="K = egg; print(K)", answer="bear", foil="egg")


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def test_nothing_stays_on_disk_unless_it_is_saved(model, tmp_path_factory, monkeypatch):
    scratch = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    result = model.patch(pairs=[PAIR])
    assert result.folder is None and files(".") == []
    del result
    gc.collect()
    assert list(scratch.iterdir()) == []


def test_a_saved_result_is_the_command_lines_folder(model, printed):
    result = model.reach(depths=[1, 2], n=4)
    result.save("ours")
    printed("reach --model @llama --depths 1,2 --n 4 --out theirs")
    assert files("ours") == files("theirs")
    for name in files("ours"):
        if name.endswith((".csv", ".png", ".svg")):
            assert Path("ours", name).read_bytes() == Path("theirs", name).read_bytes()
    before = Path("ours/result.json").read_bytes()
    printed("reach --model @llama --depths 1,2 --n 4 --out ours")
    assert Path("ours/result.json").read_bytes() == before
    assert model.reach(depths=[1, 2], n=4, out="theirs").is_reused
    assert dict(pickle.loads(pickle.dumps(result))) == dict(result)


def test_saving_replaces_nothing_without_force(model):
    model.lens(prompt="K").save("kept")
    other = model.lens(prompt="T")
    before = Path("kept/result.json").read_bytes()
    with pytest.raises(chainprobe.InputError, match="force=True"):
        other.save("kept")
    assert Path("kept/result.json").read_bytes() == before
    other.save("kept", force=True)
    assert chainprobe.Result.open("kept")["settings"]["prompt"] == "T"


def test_a_saved_result_keeps_the_rows_that_it_was_given(model):
    model.patch(pairs=[PAIR]).save("saved")
    gc.collect()
    saved = chainprobe.Result.open("saved")
    assert model.patch(pairs=saved["settings"]["pairs"], out="saved").is_reused


def test_tables_are_those_of_the_csv_files(model):
    result = model.reach(depths=[1, 2], n=4, out="saved")
    assert "items" in result.tables
    for name, columns in result.tables.items():
        frames = pd.DataFrame(columns), pd.read_csv(f"saved/{name}.csv", true_values=["yes"], false_values=["no"])
        assert list(frames[0]) == list(frames[1])
        pd.testing.assert_frame_equal(*(frame.dropna(axis=1, how="all") for frame in frames), check_dtype=False)
    with pytest.raises(KeyError, match="not one of: .*items"):
        result.tables["item"]


def test_grids_and_tensors_are_arrays(model):
    patched = model.patch(**PAIR, site="head")
    assert patched.array("pooled").shape == (model.layers, model.heads)
    assert patched.array("pooled").tolist() == patched["pooled"]
    with pytest.raises(chainprobe.InputError, match="not a grid"):
        patched.array("kind")
    recorded = model.record(prompt="K = bear", layers=[1, 2], out="recorded")
    expected = load_file("recorded/activations.safetensors")
    assert recorded.tensors.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(recorded.tensors[name], tensor)


def test_a_notebook_gets_the_sentence_and_the_figures_with_prompts_escaped(model):
    result = model.lens(prompt="<script> K")
    shown = result._repr_html_()
    assert "<script>" not in shown and shown.count("<img") == len(result.figures) > 0
    figure = next(iter(result.figures.values()))
    assert figure.png.startswith(b"\x89PNG") and "<svg" in figure.svg


def test_every_released_result_opens(fixtures):
    stored = list((fixtures / "stored").rglob("result.json"))
    assert len(stored) > 10
    for path in stored:
        result = chainprobe.Result.open(path.parent)
        assert result.answer and result.answer in repr(result)
