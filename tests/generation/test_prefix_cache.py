"""Decoding on a prefix cache, against plain passes of Transformers."""

import gc
import random
import weakref

import pytest
import torch
from support.families import save_family
from transformers import AutoModelForCausalLM

from stagelm.generation import Generator, Sampling
from stagelm.generation.lookup import Lookup
from stagelm.generation.loop import Reuse, complete, stream
from stagelm.generation.prefix_cache import ROOT, PrefixCache
from stagelm.generation.rows import Request
from stagelm.kernels.decoding import Decoder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("cache") / "base", "qwen3", attention_bias=True, head_dim=12)


@pytest.fixture(scope="module")
def model(base):
    return AutoModelForCausalLM.from_pretrained(base).eval()


@pytest.fixture
def passes(model, monkeypatch):
    """The number of new nodes in each."""
    assert PrefixCache.suits(model)
    counts, compute = [], Decoder.compute
    monkeypatch.setattr(Decoder, "compute", lambda self, nodes: (counts.append(len(nodes)), compute(self, nodes)))
    return counts


@torch.no_grad()
def test_texts_that_fork_go_back_and_end_have_the_logits_of_plain_passes(model):
    draw, cache, texts = random.Random(0), PrefixCache(model), [([], [])]
    for length in [3, 1, 600, 1, 2, 20, 1, 110, 5, 1, 1, 17, 1]:
        starts = [draw.choice(texts) for _ in range(draw.randint(1, 4))]
        starts = [(tokens[:n], nodes[:n]) for tokens, nodes in starts for n in [draw.randint(0, len(tokens))]]
        added = [draw.choices([5, 6, 7], k=length) for _ in starts]
        paths = cache.advance(([ROOT, *nodes][-1], new) for (_, nodes), new in zip(starts, added, strict=True))
        texts = [(old + new, nodes + path) for (old, nodes), new, path in zip(starts, added, paths, strict=True)]
        for tokens, nodes in texts:
            torch.testing.assert_close(cache.logits(nodes), model(torch.tensor([tokens])).logits[0], atol=1e-4, rtol=0)
        assert len(cache) == len({tuple(tokens[: n + 1]) for tokens, _ in texts for n in range(len(tokens))})


@torch.no_grad()
def test_a_token_has_the_same_logits_to_the_bit_with_guesses_and_without(model):
    tokens, found = list(range(5, 45)), []
    for size in (1, 2, 3, 5, 8):
        cache, nodes, logits = PrefixCache(model), [ROOT], []
        for start in range(0, len(tokens), size):
            [nodes] = cache.advance([(nodes[-1], tokens[start : start + size])])
            logits.append(cache.logits(nodes))
        found.append(torch.cat(logits))
    assert all(torch.equal(logits, found[0]) for logits in found)


@torch.no_grad()
def test_its_memory_is_freed_without_the_garbage_collector(model):
    cache = PrefixCache(model, [0])
    cache.advance([(ROOT, [5] * 100)])
    keys = weakref.ref(cache._decoder.keys[0])
    gc.disable()
    try:
        del cache
        assert keys() is None
    finally:
        gc.enable()


def test_a_finished_row_gives_its_place_to_the_next_and_a_shared_start_is_computed_once(model, passes):
    requests = [Request([5] * 30 + [6 + i], count) for i, count in enumerate([6, 2, 2, 2])]
    complete(model, requests, (), batch_size=2)
    assert passes == [32, 2, 2, 2, 2, 2]


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0)])
def test_guesses_save_passes_on_a_known_answer_and_change_nothing(model, passes, sampling):
    request, reuse = Request([5, 6, 7, 5, 6], 40), Reuse(Lookup(7))
    [plain] = complete(model, [request], (), sampling, log_probs=True)
    assert complete(model, [request], (), sampling, log_probs=True, reuse=reuse) == [plain]
    passes.clear()
    assert [*stream(model, request, (), sampling, reuse)][-1].tokens == plain.tokens and len(passes) < 25
    stop = plain.tokens[20]
    [short] = complete(model, [request], {stop}, sampling, reuse=reuse)
    assert short.tokens == plain.tokens[: plain.tokens.index(stop) + 1]


def test_what_a_schema_forces_takes_few_passes(base, passes):
    generator = Generator(base, json_schema={"const": "qwertyuiopasdfghjklzxcvbnm"})
    passes.clear()
    assert generator.generate(["a"])[0].text.strip() == '"qwertyuiopasdfghjklzxcvbnm"' and len(passes) < 10


def test_a_generator_goes_on_from_its_last_prompt_and_streams_in_turns_keep_apart(base, passes):
    generator, prompts = Generator(base, raw=True), ["a" * 40 + end for end in "bc"]
    alone = [Generator(base, raw=True).generate([prompt], max_new_tokens=9)[0] for prompt in prompts]
    generator.generate(["a" * 40], max_new_tokens=1)
    passes.clear()
    first, second = (generator.stream(prompt, max_new_tokens=9) for prompt in prompts)
    next(first), next(second)
    assert passes[0] == 1 and passes[1] > 40
    assert [[*first][-1], [*second][-1]] == alone
