"""The notebooks run, show their figures, and give the command line's results.

They run on a tiny checkpoint. With NOTEBOOKS=real they run as they are written, on the models that they download.
"""

import json
import os
from pathlib import Path

import nbclient
import nbformat
import pytest

import chainprobe

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
IS_REAL = os.environ.get("NOTEBOOKS") == "real"


def run(notebook):
    nbclient.NotebookClient(notebook, timeout=3600, kernel_name="python3").execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@pytest.fixture
def example(fixtures, monkeypatch):
    """Runs a notebook with smaller parameters and then some more code, and gives the parameters."""
    if IS_REAL:
        monkeypatch.delenv("HF_HUB_OFFLINE")

    def run_example(name, smaller, after):
        notebook = nbformat.read(EXAMPLES / name, as_version=4)
        (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
        if not IS_REAL:
            cell.source += f"\nMODEL = {str(fixtures / 'llama')!r}\n{smaller}"
        notebook.cells.append(nbformat.v4.new_code_cell(after))
        shown = [output.data.get("text/html", "") for output in run(notebook) if "data" in output]
        assert sum("<img" in html for html in shown) == 4
        parameters = {}
        exec(cell.source, parameters)
        return parameters

    return run_example


def test_a_new_model(example, cli):
    smaller = "LAYER, STEPS, PROGRAMS, PROBED = 1, 3, 4, 16"
    given = example("new-model.ipynb", smaller, "for name in 'trained adapted relay'.split(): eval(name).save(name)")
    on = f"--model {given['MODEL']} --adapter trained/adapter.safetensors"
    assert (
        chainprobe.Result.open("adapted")["items"] == cli(f"reach {on} --depths 1-4 --n {given['PROGRAMS']}")["items"]
    )
    assert chainprobe.Result.open("relay")["grids"] == cli(f"relay {on} --depth 4 --n {given['PROBED']}")["grids"]


def test_a_circuit(example, cli):
    smaller = "NAMES, EDGES = [('bear', 'egg', 'apple')], 20"
    after = "pairs.to_csv('pairs.csv', index=False); circuit.save('circuit'); margins.to_json('margins.json')"
    given = example("circuit.ipynb", smaller, after)
    expected = cli(f"circuit --model {given['MODEL']} --pairs pairs.csv --edges {given['EDGES']}")
    assert chainprobe.Result.open("circuit")["circuit"] == expected["circuit"]
    margins = json.loads(Path("margins.json").read_text())
    assert margins["0"] != margins["1"] == pytest.approx(expected["pairs"][0]["clean_margin"], abs=1e-3)


def test_a_notebook_shows_a_bar_and_then_clears_it(fixtures):
    code = f"""
import chainprobe
chainprobe._progress.DELAY = 0
shown = []
get_ipython().display_pub.register_hook(lambda message: shown.append(message["content"]["data"]["text/html"]))
chainprobe.load({str(fixtures / "llama")!r}).train(layer=1, steps=300, max_depth=2, kl=0, no_eval=True)
assert any("<progress" in html for html in shown) and shown[-1] == "", shown
print("checked")
"""
    outputs = run(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]))
    assert outputs[-1].text == "checked\n"
