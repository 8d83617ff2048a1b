"""A conversation gives what its text gives, typed out for the same weights with no template."""

import shutil

import numpy as np
import pandas as pd
import pytest

import chainprobe

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}<s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n"
    "{% if enable_thinking is not defined or enable_thinking %}<think>{% endif %}{% endif %}"
)
TURNS = [{"role": "system", "content": "K = egg"}, {"content": "K?", "role": "user"}]
TYPED = "[system]\nK = egg<s>[user]\nK?<s>[assistant]\n"


@pytest.fixture
def load(fixtures, tmp_path):
    folder = shutil.copytree(fixtures / "qwen3", tmp_path / "m")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return lambda **settings: chainprobe.load(folder, quiet=True, **settings)


@pytest.fixture
def plain(fixtures):
    return chainprobe.load(fixtures / "qwen3", quiet=True)


def test_batches_take_turns_a_begun_answer_and_thinking(load, plain):
    assert load().encode(TURNS) == plain.encode(TYPED)
    assert load(chat=True).encode(TYPED) == plain.encode(TYPED)
    assert load(thinking="on").encode(TURNS) == plain.encode(TYPED + "<think>")
    begun = [*TURNS, {"role": "assistant", "content": "K ="}]
    assert list(load().batch().prompt(begun).ids) == plain.encode(TYPED + "K =")
    with pytest.raises(chainprobe.InputError, match="chat template"):
        plain.encode(TURNS)
    with pytest.raises(chainprobe.InputError, match="role"):
        load().encode([{"content": "K?"}])


def test_commands_take_turns_as_prompts_rows_and_cells(load, plain):
    model = load()
    assert model.lens(prompt=TURNS)["token_ids"] == plain.encode(TYPED)
    assert [row["id"] for row in model.record(data=[TURNS], layers=0)["tokens"]] == plain.encode(TYPED)

    expected = plain.reach(programs=[{"prompt": TYPED, "answer": "egg"}]).array("items", "logprobs")
    frame = pd.DataFrame({"messages": [np.array(TURNS)], "answer": ["egg"]})
    assert model.reach(programs=frame).array("items", "logprobs") == expected
    rows = [{"prompt": "K?", "answer": "egg"}]
    assert model.reach(programs=rows, system="K = egg").array("items", "logprobs") == expected

    tools = [{"strict": True}]
    with_tools = model.record(data=[{"messages": TURNS, "tools": tools}], layers=0)
    assert [row["id"] for row in with_tools["tokens"]] == plain.encode('[{"strict": true}]' + TYPED)


def test_an_adapter_brings_its_template_to_a_command_and_asks_for_it_in_a_batch(load):
    model = load()
    rows = [{"prompt": "K?", "answer": "egg"}]
    trained = model.train(programs=rows, chat=True, layer=1, steps=2, batch=1, kl=0, no_eval=True)
    assert model.lens(prompt="B?", adapter=trained)["token_ids"] == load(chat=True).encode("B?")
    assert model.lens(prompt="B?", adapter=trained, chat=False)["token_ids"] == model.encode("B?")

    batch = model.batch()
    batch.branch(batch.prompt([{"role": "user", "content": "B?"}]), chainprobe.Edit.adapt(trained))
    with pytest.raises(chainprobe.InputError, match="`chat=True`"):
        batch.branch(batch.prompt("B?"), chainprobe.Edit.adapt(trained))
