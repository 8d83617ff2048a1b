"""Each method gives what the command line gives."""

import inspect
import json
import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import chainprobe

PAIR = dict(clean="K = bear; print(K)", corrupt="K = egg; print(K)", answer="bear", foil="egg")
PAIR_FLAGS = "--clean 'K = bear; print(K)' --corrupt 'K = egg; print(K)' --answer bear --foil egg"
SHORT = dict(max_depth=2, batch=2, steps=3, kl=0, text_tokens=8, n=3)
SHORT_FLAGS = "--max-depth 2 --batch 2 --steps 3 --kl 0 --text-tokens 8 --n 3"
TINY = dict(steps=2, batch=3, n=20, blocks=1, width=16, heads=2, quiet=True)

CALLS = [
    ("reach --depths 1-3 --n 5 --seed 2", dict(depths=[1, 2, 3], n=np.int64(5), seed=2)),
    ("reach --depths 1-2 --n 4 --loop 1:3 --loops 2", dict(depths=np.array([1, 2]), n=4, loop=range(1, 3), loops=2)),
    ("reach --depths 2 --n 4 --kernels portable --bos never", dict(depths=2, n=4, kernels="portable", bos="never")),
    ("cutoff --keep all --n 2", dict(keep="all", n=2)),
    ("trace --depth 2 --keep all --n 2", dict(depth=2, keep="all", n=2)),
    (f"patch {PAIR_FLAGS} --site resid,mlp --method gradient", PAIR | dict(site=["resid", "mlp"], method="gradient")),
    (f"patch {PAIR_FLAGS} --site head", PAIR | dict(site="head")),
    (f"logits {PAIR_FLAGS}", PAIR),
    (f"paths {PAIR_FLAGS} --to 2.1,3.0 --through q,v", PAIR | dict(to=[(2, 1), (3, 0)], through=["q", "v"])),
    (f"circuit {PAIR_FLAGS} --edges 20 --no-curve", PAIR | dict(edges=20, no_curve=True)),
    ("attention --prompt 'K = bear' --heads 1.2", dict(prompt="K = bear", heads=(1, 2))),
    ("ablate --depths 2 --n 3 --edges parent --layers 1:3", dict(depths=2, n=3, edges="parent", layers=range(1, 3))),
    ("relay --depth 3 --n 16", dict(depth=3, n=16)),
    ("strides --depth 3 --n 3", dict(depth=3, n=3)),
    ("lens --prompt=--top --top 2", dict(prompt="--top", top=2)),
    ("generate --prompt K --tokens 4 --temperature 0.7", dict(prompt="K", tokens=4, temperature=0.7)),
    ("answer --task chains --depths 1 --n 2", dict(task="chains", depths=1, n=2)),
    ("record --prompt 'K = bear' --layers 1 --positions 1,3", dict(prompt="K = bear", layers=1, positions=[1, 3])),
    (f"train --layer 1 {SHORT_FLAGS} --lr 3e-3", SHORT | dict(layer=1, lr=3e-3)),
    (f"sweep --layers 1,2 {SHORT_FLAGS}", SHORT | dict(layers=[1, 2])),
]


def figures(result):
    """Without what differs from run to run."""
    varying = {"run", "settings", "adapter", "activations", "directions", "folder"}
    return json.loads(json.dumps(dict(result)), object_hook=lambda own: {key: own[key] for key in own.keys() - varying})


@pytest.mark.parametrize(("line", "keywords"), CALLS, ids=[line.split()[0] for line, _ in CALLS])
def test_a_method_equals_its_command(model, cli, line, keywords):
    expected = cli(f"{line} --model @llama")
    result = getattr(model, line.split()[0])(**keywords)
    assert result["run"]["digest"] == expected["run"]["digest"]
    assert json.dumps(figures(result)).count(",") > 5
    assert figures(result) == figures(expected)
    assert result.answer in repr(result)
    assert not re.search(r"(?<![\w`])--[a-z]{2}", re.sub(r"`chainprobe [^`]*`|--top", "", repr(result)))


def test_every_flag_of_every_command_is_a_keyword(model, printed):
    def commands(words):
        listing = printed(f"{words} --help")
        return set(re.findall(r"^  ([a-z]+)  ", listing, re.MULTILINE)) - {"help", "completions", "lab"}

    functions = {name: getattr(model, name, None) or getattr(chainprobe, name) for name in commands("")}
    functions |= {f"lab {name}": getattr(chainprobe.lab, name) for name in commands("lab")}
    assert len(functions) > 24
    for name, function in functions.items():
        flags = set(re.findall(r"^ +(?:-\w, )?--([a-z-]+)(?: <|$|  )", printed(f"{name} --help"), re.MULTILINE))
        keywords = {keyword.rstrip("_").replace("_", "-") for keyword in inspect.signature(function).parameters}
        assert flags - keywords <= {"help", "json", "model"}, name
        assert all(f"\n{keyword}" in function.__doc__ for keyword in inspect.signature(function).parameters)


def test_the_stubs_are_those_of_the_flags():
    python = Path(__file__).parents[1]
    for name, text in runpy.run_path(str(python / "stubs.py"))["stubs"]().items():
        assert (python / "chainprobe" / name).read_text(encoding="utf-8") == text, "run python/stubs.py"


@pytest.mark.parametrize("form", ["frame", "rows", "columns", "path"])
def test_a_table_in_any_form_equals_its_file(model, cli, form):
    rows = [PAIR, PAIR | dict(clean='T = "bear",\n', corrupt='T = "egg",\n')]
    frame = pd.DataFrame(rows, index=[7, 3]).rename(columns={"clean": "good"})
    frame.to_csv("pairs.csv", index=False)
    pairs = dict(frame=frame, rows=frame.to_dict("records"), columns=frame.to_dict("list"), path=Path("pairs.csv"))
    result = model.ablate(pairs=pairs[form], columns={"clean": "good"}, heads="1.0", with_="zero", uneven="align")
    flags = "--columns clean=good --heads 1.0 --with zero --uneven align"
    assert figures(result) == figures(cli(f"ablate --model @llama --pairs pairs.csv {flags}"))


def test_labels_of_numpy_types_equal_those_of_a_file(model, cli):
    frame = pd.DataFrame({"prompt": list("abcdefghijklmnop"), "label": np.arange(16) % 2 == 0})
    frame.to_csv("labels.csv", index=False)
    expected = cli("probe --model @llama --data labels.csv")
    probed = model.probe(data=frame)
    assert probed["layers"] == expected["layers"]
    steered = [model.generate(prompt="K", steer=probed, layer=2, strength=9, toward=own) for own in (False, True)]
    assert [own["steered"]["toward"] for own in steered] == probed["classes"]


def test_programs_and_words(model, printed):
    words = ["bear", "egg", "apple", "bird"]
    Path("roots.txt").write_text("\n".join(words))
    lines = printed("programs --model @llama --chains 2 --depths 2 --n 3 --roots roots.txt").splitlines()
    programs = model.programs(chains=2, depths=2, n=3, roots=words)
    assert programs == [json.loads(line) for line in lines]
    assert len(model.reach(programs=programs)["items"]) == 3


def test_a_result_is_the_next_commands_input(model, cli):
    trained = model.train(layer=1, kind="lora", **SHORT)
    reach = model.reach(adapter=trained, depths=2, n=4)
    exported = chainprobe.export(trained, out="peft")
    trained.save("trained")
    expected = cli("reach --model @llama --adapter trained/adapter.safetensors --depths 2 --n 4")
    assert reach["items"] == expected["items"]
    assert reach["items"] != model.reach(depths=2, chains=2, n=4)["items"]
    assert model.reach(adapter=exported, depths=2, n=4)["items"] == expected["items"]


def test_loads_keywords_are_the_commands_defaults(fixtures, cli):
    model = chainprobe.load(fixtures / "llama", bos="never", quiet=True)
    assert figures(model.lens(prompt="K =")) == figures(cli("lens --model @llama --prompt 'K =' --bos never"))
    assert figures(model.lens(prompt="K =", bos="auto")) == figures(cli("lens --model @llama --prompt 'K ='"))


def test_a_study_and_a_report(model, cli):
    Path("recipe.toml").write_text(
        '[[step]]\ncommand = "reach"\ndepths = [1]\n[[step]]\ncommand = "lens"\nprompt = "K"'
    )
    study = chainprobe.study("recipe.toml", model=model, set={"n": 3}, out="study")
    assert study.folder == Path("study").absolute()
    saved = chainprobe.Result.open("study/reach")
    assert saved["items"] == cli("reach --model @llama --depths 1 --n 3")["items"]
    assert "reach" in chainprobe.study("recipe.toml", model=model, dry_run=True)
    report = chainprobe.report([saved, model.lens(prompt="T")], quiet=True)
    assert saved["kind"] == "reach" and (report.save("report") / "report.html").exists()


def test_the_lab(cli, printed):
    trained = chainprobe.lab.train("set", **TINY)
    expected = cli("lab train set --steps 2 --batch 3 --n 20 --blocks 1 --width 16 --heads 2")
    assert trained["run"]["digest"] == expected["run"]["digest"]
    small = chainprobe.load(trained, quiet=True)
    del trained
    assert (small.layers, small.width, small.heads) == (1, 16, 2)
    assert chainprobe.lab.inspect(small, quiet=True)["kind"] == "lab-inspect"
    assert chainprobe.lab.data("set", n=3) == printed("lab data set --n 3").splitlines()


def test_the_aliases(printed):
    assert chainprobe.models() == json.loads(printed("models --json"))


def test_true_and_false_in_a_frame_are_the_words_of_its_file(model, cli):
    frame = pd.DataFrame([PAIR | dict(answer=True, foil=False)])
    frame.to_csv("pairs.csv", index=False)
    assert figures(model.patch(pairs=frame)) == figures(cli("patch --model @llama --pairs pairs.csv"))


def test_set_takes_switches_and_heads(model):
    Path("recipe.toml").write_text('[[step]]\ncommand = "attention"\n[[step]]\ncommand = "circuit"')
    changes = {"heads": [(1, 2), (3, 0)], "no_curve": True, "circuit.edges": 5}
    chainprobe.study("recipe.toml", model=model, pairs=[PAIR], set=changes, out="study")
    expected = model.attention(pairs=[PAIR], heads="1.2,3.0")
    assert chainprobe.Result.open("study/attention")["settings"]["heads"] == expected["settings"]["heads"]
    assert chainprobe.Result.open("study/circuit")["settings"]["no_curve"] is True


@pytest.mark.filterwarnings("ignore::chainprobe.ChainprobeWarning")
def test_a_study_that_failed_in_part_runs_once_its_recipe_is_mended(model):
    recipe = '[[step]]\ncommand = "lens"\nprompt = "K"\n[[step]]\ncommand = "record"\nprompt = "K"\nlayers = "{}"'
    Path("recipe.toml").write_text(recipe.format(9))
    with pytest.raises(chainprobe.InputError, match="1 of 2 tasks failed"):
        chainprobe.study("recipe.toml", model=model)
    Path("recipe.toml").write_text(recipe.format(1))
    assert [task["error"] for task in chainprobe.study("recipe.toml", model=model)["tasks"]] == [None, None]


def test_a_study_refuses_models_that_were_loaded_in_different_ways(model, fixtures):
    other = chainprobe.load(fixtures / "gpt2", device="cpu", bos="always")
    with pytest.raises(chainprobe.InputError, match="different keywords"):
        chainprobe.study("quick", model=[other, model])


def test_a_result_whose_folder_was_taken_does_not_hand_on_the_others_adapter(model):
    first, second = (model.train(layer=layer, **SHORT, no_eval=True, out="one", force=True) for layer in (1, 2))
    uses = [
        lambda trained: model.reach(adapter=trained, depths=1, n=2),
        lambda trained: chainprobe.Edit.adapt(trained),
        lambda trained: chainprobe.report([trained], quiet=True),
        lambda trained: trained.tensors,
        lambda trained: trained.save("copy"),
    ]
    for use in uses:
        with pytest.raises(chainprobe.InputError, match="another result"):
            use(first)
        use(second)


@pytest.mark.filterwarnings("error")
def test_a_batch_differs_from_an_adapters_training_only_where_that_is_stated(model, fixtures):
    trained = model.train(loop=range(1, 3), loops=3, **SHORT, no_eval=True)

    def adapt(batch):
        batch.branch(batch.prompt("K"), chainprobe.Edit.adapt(trained))

    adapt(model.batch(loop=range(1, 3), loops=2))
    with pytest.raises(chainprobe.InputError, match="1 re-entry of 1:3.*`loops=3`"):
        adapt(model.batch(loop=range(1, 3)))
    with pytest.warns(chainprobe.ChainprobeWarning, match="in another form"):
        adapt(chainprobe.load(fixtures / "llama", bos="never").batch(loop=range(1, 3), loops=3))


def test_a_hybrids_grids_are_padded_and_its_sites_have_each_blocks_own_width(fixtures):
    hybrid = chainprobe.load(fixtures / "qwen3_5", device="cpu", quiet=True)
    assert (hybrid.heads_by_layer, hybrid.delta_layers) == ([6, 6, 4, 6], [0, 1, 3])
    pairs = [dict(clean="K = bear; print(K)", corrupt="K = egg; print(K)", answer="bear", foil="egg")]
    grids = [
        hybrid.logits(pairs=pairs).array("heads"),
        hybrid.patch(pairs=pairs, site="head").array("pooled"),
        hybrid.attention(n=1, tokens=4).array("shares", "induction"),
        hybrid.strides(n=2, depth=3).array("scores")[..., 0],
    ]
    assert all(np.argwhere(np.isnan(grid)).tolist() == [[2, 4], [2, 5]] for grid in grids)

    batch = hybrid.batch()
    run = batch.prompt([1, 2, 3])
    reads = [batch.record(run, "blocks.0.attn.hook_beta"), batch.attention(run, 0), batch.attention(run, 2)]
    results = hybrid.run(batch)
    assert [results[read].shape for read in reads] == [(3, 6), (6, 3, 3), (4, 3, 3)]
