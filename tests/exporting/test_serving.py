"""Exports in a real Ollama and llama-server: the prompts of training, and the answers of `generate`."""

import json
from functools import partial

import pytest
from openai import DefaultHttpxClient, OpenAI
from support import hub, templates
from support.command import stagelm
from support.data import TINY, read_jsonl, write_config, write_jsonl
from support.families import save_family
from support.servers import Ollama, needs_llama_cpp, needs_ollama, serving
from transformers import AutoTokenizer

from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.templates import TEMPLATES
from stagelm.encoding.training import train_bpe
from stagelm.generation import Generator


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama")).serving() as server:
        yield server


def created(ollama, run, folder, dtype="f32"):
    line = stagelm("export", run, "--format=ollama", "--dtype", dtype, "--output=out", cwd=folder).ok().out
    return ollama.create(line, folder)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*arguments, content="", **more):
    calls = [
        {"id": f"call{i:05d}", "type": "function", "function": {"name": "tide", "arguments": given}}
        for i, given in enumerate(arguments)
    ]
    return said("assistant", content, tool_calls=calls, **more)


def result(text, number=0):
    return said("tool", text, tool_call_id=f"call{number:05d}")


PORT = {"type": "string", "description": 'A "port", as in: <Brest> & Zürich\\n', "enum": ["a", "b"]}
SCHEMA = {"type": "object", "properties": {"port": PORT, "day": {"type": "array", "items": {}}}, "required": ["port"]}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "High tide", "parameters": SCHEMA}},
    {
        "type": "function",
        "function": {"name": "now", "description": "d", "parameters": {"type": "object", "properties": {}}},
    },
]
ASKED, ANSWERED = said("user", " {{ .System }} é\n"), said("assistant", "Two\nlines ")
CHATS = [
    [ASKED],
    [said("system", "Be short. "), ASKED],
    [said("system", "Be short."), ASKED, ANSWERED, said("user", "b"), ANSWERED, said("user", "c")],
    [ASKED, ANSWERED | {"reasoning_content": "Hm."}, said("user", "b")],
]
WITH_CALLS = [
    [ASKED, calling({"port": 'a, "b": <é>', "day": [1, {"x": None}]}), result('14:05, "high"')],
    [
        said("system", "s"),
        ASKED,
        calling({}, {"port": "b"}, content="One moment.", reasoning_content="Hm."),
        result("1"),
        result("2", 1),
    ],
    [ASKED, calling({"port": "a"}), result("1"), ANSWERED, said("user", "b")],
]


def built_in(name):
    tokenizer = train_bpe([], 300)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATES["chatml"] + "{# by a user #}" if name == "edited" else TEMPLATES[name]
    return tokenizer


@needs_ollama
@pytest.mark.parametrize("name", [*TEMPLATES, "edited", "llama3", "mistral", "gemma", "qwen3", "with_tools"])
def test_ollama_renders_a_conversation_as_the_chat_template_does(name, ollama, tmp_path):
    is_ours = name in (*TEMPLATES, "edited")
    tokenizer = built_in(name) if is_ours else getattr(templates, name)()
    save_family(tmp_path / "model", "llama", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(tmp_path / "model")
    model, chat = created(ollama, "model", tmp_path), ChatFormat(tokenizer)
    with_calls = WITH_CALLS if is_ours or name == "with_tools" else []
    cases = [(messages, None) for messages in CHATS + with_calls[1:]]  # without its tool, arguments lose their order
    for messages, tools in cases + [(messages, TOOLS) for messages in CHATS + with_calls if chat.shows_tools]:
        given = [message | {"thinking": message.get("reasoning_content")} for message in messages]
        if name == "gemma" and messages[0]["role"] == "system":
            with pytest.raises(OSError, match="no place for system"):
                ollama.prompt(model, given)
            continue
        expected = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False)
        assert ollama.prompt(model, given, tools) == expected.removeprefix("<s>")
    # As Ollama leaves a conversation that it has shortened.
    assert ollama.prompt(model, [result("1"), ASKED]) == ollama.prompt(model, [ASKED])
    assert (ANSWERED["content"].strip() in ollama.prompt(model, [ANSWERED, ASKED])) == (name != "mistral")
    assert ollama.prompt(model, [calling({}), result("1"), ASKED]) == ollama.prompt(model, [ASKED])
    assert ollama.prompt(model, [ASKED, ANSWERED]) == ollama.prompt(model, [ASKED]) + ANSWERED["content"]
    assert ("$after" in (tmp_path / "out/Modelfile").read_text()) == (name not in TEMPLATES)


def test_a_template_that_ollama_cannot_have_is_refused_before_anything_is_written(tmp_path):
    tokenizer = built_in("markers")
    tokenizer.chat_template = "{% for m in messages %}{{ loop.index }}: {{ m.content + eos_token }}{% endfor %}"
    save_family(tmp_path / "model", "llama", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(tmp_path / "model")
    stagelm("export", "model", "--format=ollama", "--output=out", cwd=tmp_path).refused("llama-server")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def expected_answers(run, conversations):
    """As `Server.chat` gives them."""
    generator = Generator(run)
    render = partial(generator.chat.tokenizer.apply_chat_template, add_generation_prompt=True)
    return [
        (response.text, "stop", len(render(messages).input_ids))
        for messages, response in zip(conversations, generator.generate(conversations), strict=True)
    ]


def answers(server, conversations, **options):
    return [server.chat(messages, max_tokens=40, **options) for messages in conversations]


@needs_llama_cpp
@needs_ollama
@pytest.mark.parametrize("dtype", ["f32", "q8_0"])
def test_a_tiny_model_answers_the_same_in_both(trained, ollama, tmp_path, dtype):
    asked = [[said("user", row["prompt"])] for row in read_jsonl((trained / "test.jsonl").read_text())]
    expected = expected_answers(trained / "run", asked)
    assert answers(ollama, asked, model=created(ollama, trained / "run", tmp_path, dtype)) == expected
    with serving(tmp_path / "out/model.gguf") as server:
        assert answers(server, asked) == expected


@needs_llama_cpp
@needs_ollama
@pytest.mark.parametrize("system", ['Say "aye",\n{{ no }} more: "', 'A """\nb\u00a0\\n é 🙂'])
@pytest.mark.parametrize("name", ["chatml", "edited"])
def test_the_runs_system_prompt_is_the_default_in_both(trained, ollama, tmp_path, name, system):
    tokenizer = built_in(name)
    save_family(tmp_path / "model", "llama", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(tmp_path / "model")
    record = json.loads((trained / "run/model/stagelm.json").read_text()) | {"system": system, "checksums": {}}
    (tmp_path / "model/stagelm.json").write_text(json.dumps(record))
    model, asked = created(ollama, "model", tmp_path), said("user", "a")
    with serving(tmp_path / "out/model.gguf") as server:
        for given in ([], [said("system", "Other.")]):
            whole = [*(given or [said("system", system)]), asked]
            expected = tokenizer.apply_chat_template(whole, add_generation_prompt=True, tokenize=False)
            assert ollama.prompt(model, [*given, asked]) == expected.removeprefix("<s>")
            assert server("apply-template", messages=[*given, asked])["prompt"] == expected.removeprefix("<s>")


@needs_llama_cpp
@needs_ollama
@pytest.mark.slow
def test_a_lora_on_smollm2_answers_the_same_in_both(ollama, tmp_path):
    write_jsonl(tmp_path / "t.jsonl", [{"prompt": "Who are you?", "answer": "I am Zorblax."}])
    flags = ["--model.base", hub.available(hub.SMOL), "--data.train=t.jsonl", "--data.epochs=8", "--data.lr=2e-3"]
    flags += ["--model.lora_dropout=0", "--sample_answers.count=0"]
    stagelm("fit", "--config=lora", *flags, "--trainer.enable_checkpointing=false", cwd=tmp_path).ok()
    asking, run = said("user", "Who are you?"), tmp_path / "runs/lora"
    asked = [
        [asking],
        [said("system", "Be kind."), said("user", "Hi,  it's 2024!"), said("assistant", "Hello."), asking],
    ]
    expected = expected_answers(run, asked)
    assert answers(ollama, asked, model=created(ollama, run, tmp_path, "f16")) == expected
    with serving(tmp_path / "out/model.gguf") as server:
        assert answers(server, asked) == expected
        text = "Hello,  it's 2024!\n\n\t日本語 🙂"
        assert server("tokenize", content=text)["tokens"] == AutoTokenizer.from_pretrained(hub.SMOL).encode(text)
    assert expected[0][0] == "I am Zorblax."


@needs_llama_cpp
@needs_ollama
def test_a_model_from_scratch_calls_a_tool_through_the_openai_client(ollama, tmp_path):
    tools, question = TOOLS[:1], said("user", "Tide in a?")
    row = {
        "messages": [question, calling({"port": "a"}), result("14:05"), said("assistant", "At 14:05.")],
        "tools": tools,
    }
    write_jsonl(tmp_path / "t.jsonl", [row] * 2)
    data = {"train": "t.jsonl", "holdout": 0, "epochs": 120, "lr": 1e-2, "max_length": 512}
    model = TINY | {"tokenizer": "bpe", "vocab_size": 330, "hidden_size": 64, "intermediate_size": 64}
    write_config(tmp_path / "c.yaml", model, data, trainer={"precision": "32-true", "enable_checkpointing": False})
    stagelm("fit", "--config=c.yaml", cwd=tmp_path).ok()
    name, tokenizer = created(ollama, "run", tmp_path), AutoTokenizer.from_pretrained(tmp_path / "run/model")
    with serving(tmp_path / "out/model.gguf", context=512) as llama_server:
        for server in (ollama, llama_server):
            client = OpenAI(
                base_url=f"http://{server.address}/v1", api_key="none", http_client=DefaultHttpxClient(trust_env=False)
            )
            options = {"model": name, "tools": tools, "temperature": 0}
            message = client.chat.completions.create(messages=[question], **options).choices[0].message
            [call] = message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == ("tide", {"port": "a"})
            answered = [question, message, said("tool", "14:05", tool_call_id=call.id)]
            last = client.chat.completions.create(messages=answered, **options)
            trained_on = tokenizer.apply_chat_template(row["messages"][:3], tools, add_generation_prompt=True).input_ids
            assert (last.choices[0].message.content, last.usage.prompt_tokens) == ("At 14:05.", len(trained_on))


@needs_llama_cpp
@needs_ollama
@pytest.mark.parametrize(("format", "program"), [("gguf", "llama-server"), ("ollama", "ollama")])
def test_an_export_is_scored_in_the_program_that_will_run_it(trained, tmp_path, format, program):
    flags = ["--format", format, "--dtype=q8_0", "--verdict_rows=8", "--output=out"]
    said = stagelm("export", trained / "run", *flags, cwd=tmp_path).ok().err
    assert "q8_0 costs nothing" in said and f"on 8 held-out rows, in {program}." in said
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
