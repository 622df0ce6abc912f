import copy

import pytest
import torch
from support.command import stagelm
from support.data import read_jsonl, write_jsonl
from transformers import LlamaConfig, LlamaForCausalLM

from stagelm import StagelmError
from stagelm.attention import TREE_ATTENTION
from stagelm.generation import Generator, Sampling
from stagelm.generation.loop import complete
from stagelm.generation.rows import Request


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=12, initializer_range=0.5, **sizes)).eval()


REQUESTS = [Request([(i * j + j) % 11 for j in range(1 + i % 7)], 1 + (i + 4) % 9, i) for i in range(16)]


@pytest.mark.parametrize("attention", ["sdpa", TREE_ATTENTION])
def test_batched_decoding_equals_transformers_one_by_one(model, attention):
    ours = copy.deepcopy(model)
    ours.set_attn_implementation(attention)
    stop = complete(model, REQUESTS[:1], ())[0].tokens[2]
    outputs = [own.tokens for own in complete(ours, REQUESTS, {stop}, batch_size=7)]
    for request, output in zip(REQUESTS, outputs, strict=True):
        prompt = torch.tensor([request.prompt])
        options = {
            "max_new_tokens": request.max_new_tokens,
            "eos_token_id": stop,
            "attention_mask": torch.ones_like(prompt),
        }
        assert output == model.generate(prompt, **options)[0, prompt.shape[1] :].tolist()
    assert {output[-1] == stop for output in outputs} == {True, False}


def test_samples_depend_on_the_seed_and_not_on_the_batches(model):
    def sample(seed, batch_size):
        return [own.tokens for own in complete(model, REQUESTS, {3}, Sampling(1.0, seed=seed), batch_size)]

    assert sample(1, 1) == sample(1, 16) != sample(2, 16)


def test_rows_that_fork_end_and_outgrow_the_cache_get_the_tokens_of_plain_passes(model):
    sampling = Sampling(1.0, seed=3)
    requests = [Request([1, 2, i % 3], 90 if i % 4 == 3 else 5 + 3 * i, i) for i in range(12)]
    for request, own in zip(requests, complete(model, requests, (), sampling), strict=True):
        logits = model(torch.tensor([[*request.prompt, *own.tokens]])).logits[0, 2:-1]
        expected = [int(sampling.choose(row[None], [(request.index, step)])) for step, row in enumerate(logits)]
        assert own.tokens == expected and len(expected) == request.max_new_tokens


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(1.0), [1, 5, 3, 1]),
        (Sampling(0.5), [1, 25, 9, 1]),
        (Sampling(top_k=2), [0, 5, 3, 0]),
        (Sampling(top_p=0.7), [0, 5, 3, 0]),
        (Sampling(), [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(sampling, weights):
    logits = torch.tensor([0.1, 0.5, 0.3, 0.1]).log().expand(20_000, -1)
    shares = torch.bincount(sampling.choose(logits, [(i, 0) for i in range(20_000)]), minlength=4) / 20_000
    assert shares.tolist() == pytest.approx([weight / sum(weights) for weight in weights], abs=0.012)
    assert [share > 0 for share in shares] == [weight > 0 for weight in weights]


def test_the_generator_answers_streams_and_says_when_it_cuts(trained):
    generator = Generator(trained / "run")
    plain, as_messages, long = generator.generate(["abé", [{"role": "user", "content": "fed"}], "a" * 99])
    assert (plain.text, plain.finish_reason, plain.prompt_cut, as_messages.text) == ("éba", "stop", False, "def")
    assert long.prompt_cut
    assert [response.text for response in generator.stream("abé")] == ["é", "éb", "éba", "éba"]
    [short] = generator.generate(["abé"], max_new_tokens=2)
    assert (short.text, short.finish_reason) == ("éb", "length")
    assert not any("\ufffd" in response.text for response in generator.generate(["a"] * 50, Sampling(50.0)))
    with pytest.raises(StagelmError, match="neither a run folder nor a model folder"):
        Generator(trained)


def test_generate_prints_the_answer_alone(trained):
    outcome = stagelm("generate", "run", "--prompt", "abé", cwd=trained).ok()
    assert (outcome.out, outcome.err) == ("éba\n", "")
    stagelm("generate", "run", "--prompt", "a", "--top_p", "2", cwd=trained).refused("top_p")


def test_generate_keeps_a_files_order_and_fields(trained, tmp_path):
    lines = [
        '{"prompt": "abc", "price": 1.50}',
        "{broken",
        '{"prompt": "ab", "response": "mine"}',
        '{"question": "fea"}',
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    outcome = stagelm("generate", trained / "run", "--input", "in.jsonl", cwd=tmp_path).refused(
        "in.jsonl:2", "1 row of 4"
    )
    rows = read_jsonl(outcome.out)
    assert [rows[i]["response"] for i in (0, 1, 3)] == ["cba", None, "aef"]
    assert '"price": 1.50' in outcome.out and rows[2]["input_response"] == "mine" and rows[1]["line"] == 2


def test_generate_tells_of_an_unused_image_and_of_a_cut_prompt(trained, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"prompt": "a" * 99, "image": "a.png"}])
    notes = stagelm("generate", trained / "run", "--input", "in.jsonl", cwd=tmp_path).ok().err
    assert 'in.jsonl:1: its "image" is not used' in notes and "in.jsonl:1: the prompt was shortened" in notes


def test_chat_with_a_single_turn_model_takes_each_prompt_alone(trained):
    assert stagelm("chat", "run", cwd=trained, stdin="abc\n\nfed\n/exit\nabc\n").ok().out == "cba\ndef\n"
    remembering = stagelm("chat", "run", "--history", cwd=trained, stdin="abc\n" * 4 + "/reset\nfed\n").ok()
    assert "shortened" in remembering.err and remembering.out.endswith("\ndef\n")
