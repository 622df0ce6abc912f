"""Under a schema, every answer that comes to its end is valid."""

import json

import jsonschema
import pytest
from support.command import stagelm
from support.data import read_jsonl
from support.families import save_family

from stagelm.generation import Generator, Sampling

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string", "maxLength": 3}, "b": {"$ref": "#/$defs/choice"}},
    "required": ["a", "b"],
    "additionalProperties": False,
    "$defs": {"choice": {"enum": ["é 日", None, 12]}},
}
SMALL = {"type": "object", "properties": {"a": {"enum": ["é", 1]}}, "required": ["a"], "additionalProperties": False}


def test_a_random_model_writes_valid_objects_however_it_is_batched(tmp_path):
    generator = Generator(save_family(tmp_path, "llama"), json_schema=SCHEMA)
    prompts, sampling = ["a", "a", "bb", "ccc"] * 3, Sampling(temperature=1, seed=1)
    together, alone = (generator.generate(prompts, sampling, batch_size=size) for size in (12, 1))
    assert together == alone and len({own.text for own in together}) > 8
    for response in together:
        assert response.finish_reason == "stop"
        jsonschema.validate(json.loads(response.text), SCHEMA)


def test_the_commands_take_a_schema_with_a_tokenizer_trained_here(trained, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text(json.dumps({"type": "json_schema", "json_schema": {"name": "x", "schema": SMALL}}), "utf-16")
    flag = f"--json_schema={schema}"
    rows = read_jsonl(stagelm("generate", "run", "--input=test.jsonl", flag, cwd=trained).ok().out)
    texts = [row["response"] for row in rows] + [stagelm("chat", "run", flag, cwd=trained, stdin="abc\n").ok().out]
    for text in texts:
        jsonschema.validate(json.loads(text), SMALL)
    table = stagelm("evaluate", "run", "--input=test.jsonl", flag, cwd=trained).ok().out
    assert table.splitlines()[-1].split()[:3] == ["json", "run", "1.0000"]


@pytest.mark.parametrize(
    ("text", "words"),
    [("{", "cannot be read"), ("[]", "is no JSON schema"), ('{"type": "word"}', "Invalid type: word")],
)
def test_a_bad_schema_is_named(trained, tmp_path, text, words):
    (tmp_path / "schema.json").write_text(text)
    stagelm("generate", "run", "--prompt=a", "--json_schema", tmp_path / "schema.json", cwd=trained).refused(words)
