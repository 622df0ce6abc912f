"""What is cut away changes nothing else."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.encoders import save_encoder
from support.families import FAMILIES, save_family
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, TokenizersBackend

from stagelm.shrinking import pruning, students, vocabulary

CORPUS = [
    "the parcel never arrived",
    "where is the café's card",
    "refund the payment please",
    "zebras quickly jump",
] * 9
KINDS = {
    "bpe": (models.BPE(), pre_tokenizers.ByteLevel(), decoders.ByteLevel(), trainers.BpeTrainer),
    "wordpiece": (models.WordPiece(), pre_tokenizers.Whitespace(), decoders.WordPiece(), trainers.WordPieceTrainer),
    "unigram": (models.Unigram(), pre_tokenizers.Metaspace(), decoders.Metaspace(), trainers.UnigramTrainer),
}
TOKENS = [torch.randint(5, 40, [30], generator=torch.Generator().manual_seed(i)) for i in range(8)]


@pytest.fixture(scope="module", params=KINDS)
def trimmed(request, tmp_path_factory):
    model, splitter, decoder, trainer = KINDS[request.param]
    backend = Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = splitter, decoder
    unknown = {"unk_token": "[UNK]"} if request.param == "unigram" else {}
    backend.train_from_iterator(CORPUS, trainer(special_tokens=["[UNK]"], show_progress=False, **unknown))
    backend.add_special_tokens(["[END]"])
    backend.post_processor = processors.TemplateProcessing(
        "$A [END]", special_tokens=[("[END]", backend.token_to_id("[END]"))]
    )
    whole, folder = TokenizersBackend(tokenizer_object=backend, eos_token="[END]"), tmp_path_factory.mktemp("trimmed")
    kept = vocabulary.kept_ids(whole, whole.encode(CORPUS[0]), 2)
    vocabulary.save_trimmed(whole, kept, folder)
    return whole, AutoTokenizer.from_pretrained(folder), kept


def test_the_tasks_texts_keep_their_tokens(trimmed):
    whole, small, kept = trimmed
    assert len(small) == len(kept) < len(whole) and kept[small.eos_token_id] == whole.eos_token_id
    assert [kept[i] for i in small.encode(CORPUS[0])] == whole.encode(CORPUS[0])


@given(st.lists(st.sampled_from([*" ".join(CORPUS[:4]).split(), *"aeiouzé "])).map("".join))
def test_it_reads_any_text_that_the_original_did(trimmed, text):
    whole, small, _ = trimmed
    assert "[UNK]" in whole.tokenize(text) or small.decode(small.encode(text)) == whole.decode(whole.encode(text))


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
@torch.no_grad()
def test_an_idle_layer_and_unused_tokens_go_without_a_trace(tmp_path, family):
    depth = {"n_layer" if family == "gpt2" else "num_hidden_layers": 3}
    model = AutoModelForCausalLM.from_pretrained(save_family(tmp_path / "base", family, **depth)).eval()
    for weight in pruning.blocks_of(model)[1][1].parameters():
        weight.zero_()
    assert pruning.influences(model, TOKENS).argmin() == 1
    kept = [*range(5), *range(5, model.config.vocab_size, 2)]
    pruning.with_tokens(pruning.with_layers(model, [0, 2]), kept).save_pretrained(tmp_path / "small")
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "small")(TOKENS[0][None]).logits
    torch.testing.assert_close(found, model(torch.tensor(kept)[TOKENS[0]][None]).logits[..., kept])


@pytest.mark.parametrize("family", ["bert", "distilbert", "modernbert"])
@torch.no_grad()
def test_a_neuron_takes_over_for_its_twin(tmp_path, family):
    model = AutoModel.from_pretrained(save_encoder(tmp_path / "base", family)).eval()
    for name, weight in model.named_parameters():
        for rows in weight.split(48) if len(weight) in (48, 96) and "qkv" not in name else ():
            rows[47] = rows[0]
        if weight.shape == (32, 48):
            weight[:, 47] /= 50
    narrow = pruning.with_mlp_width(model, 47, TOKENS)
    assert pruning.mlp_width(narrow) == 47
    torch.testing.assert_close(narrow(TOKENS[0][None])[0], model(TOKENS[0][None])[0], atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"mistral3"}))
@torch.no_grad()
def test_a_decoders_idle_neurons_go_without_a_trace_or_it_is_not_narrowed(tmp_path, family):
    model = AutoModelForCausalLM.from_pretrained(save_family(tmp_path / "base", family)).eval()
    if family in ("gpt2", "bloom", "qwen3_moe", "nemotron_h", "glm4_moe_lite"):
        assert {shape.mlp_width for shape in students.shapes_for(model)} == {None}
        return
    for weight in model.parameters():
        if weight.shape == (32, 48):
            weight[:, ::3] = 0
    narrow = pruning.with_mlp_width(model, 32, TOKENS)
    assert pruning.mlp_width(narrow) == 32
    torch.testing.assert_close(narrow(TOKENS[0][None]).logits, model(TOKENS[0][None]).logits, atol=1e-3, rtol=0)
