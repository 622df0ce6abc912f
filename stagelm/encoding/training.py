"""Train the two kinds of tokenizer. Both can spell any text, so neither ever yields `<unk>`."""

import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Protocol

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import TokenizersBackend

from stagelm import __version__, files
from stagelm.encoding.long_texts import slices
from stagelm.encoding.storage import load_tokenizer
from stagelm.encoding.templates import ROLE_MARKERS, TEMPLATES
from stagelm.errors import StagelmError, at_least
from stagelm.reading.rows import batched

log = logging.getLogger(__name__)

KINDS = ("bpe", "hybrid")
Normalization = Literal["nfkc", "nfc", "none"]

_NAMED = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "mask_token": "<mask>"}
SPECIAL_TOKENS = (*_NAMED.values(), *ROLE_MARKERS)
SMALLEST_VOCABULARY = len(SPECIAL_TOKENS) + 256

_BATCH = 1000
_LONGEST_WORD = 4096  # characters; a longer one is counted in parts, since each merge walks through a whole word
_CACHE_FORMAT = 2  # raise it whenever the same file would give another tokenizer
_COUNTED_CHARACTERS, _LARGEST_SUITABLE = 50_000_000, 16_384
_COMMON, _MERGES_FOR_A_WORD = 100, 3
_UNSPACED = r"\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff"
_WORD = {"bpe": re.compile(rf"[{_UNSPACED}]| ?[^\W\d_{_UNSPACED}]{{2,30}}"), "hybrid": re.compile(r"[^\0-\x7f]")}
WHITESPACE_ONLY = r" ?\S+|\s+(?!\S)|\s+"  # a word keeps the one space before it


class Corpus(Protocol):
    """The training text, as a datamodule offers it to a module that has yet to train its tokenizer."""

    @property
    def cache_dir(self) -> Path: ...

    def key(self) -> str:
        """Changes whenever the text does."""

    def texts(self) -> Iterable[str]: ...


def train_bpe(
    texts: Iterable[str],
    vocab_size: int,
    *,
    normalization: Normalization = "none",
    whitespace_only: bool = False,
    min_frequency: int = 2,
    max_token_length: int = 100,
    show_progress: bool = False,
    add_prefix_space: bool = False,
) -> TokenizersBackend:
    """Byte-level BPE over the full byte alphabet. `max_token_length` is in bytes."""
    at_least(SMALLEST_VOCABULARY, vocab_size=vocab_size)
    at_least(1, min_frequency=min_frequency, max_token_length=max_token_length)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = {"nfkc": normalizers.NFKC(), "nfc": normalizers.NFC(), "none": None}[normalization]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not whitespace_only)
    on_whitespace = pre_tokenizers.Split(Regex(WHITESPACE_ONLY), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([on_whitespace, to_bytes]) if whitespace_only else to_bytes
    tokenizer.decoder = decoders.ByteLevel()
    if add_prefix_space:  # ByteLevel's own option skips a text that begins with a space, so decoding could not undo it
        tokenizer.normalizer = normalizers.Sequence([*filter(None, [tokenizer.normalizer]), normalizers.Prepend(" ")])
        tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1, 0)])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=min_frequency,
        max_token_length=max_token_length + 1,  # the trainer's limit is exclusive
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=show_progress,
    )
    parts = (part for text in texts for part in slices(text, _LONGEST_WORD))
    tokenizer.train_from_iterator(batched(parts, _BATCH), trainer)
    # Text that often holds "</s>" teaches merges that spell it, and would give that text the special token's id.
    spec = json.loads(tokenizer.to_str())
    spec["model"]["merges"] = [pair for pair in spec["model"]["merges"] if "".join(pair) not in SPECIAL_TOKENS]
    return _finish(Tokenizer.from_str(json.dumps(spec)))


def train_hybrid(texts: Iterable[str], vocab_size: int, *, min_frequency: int = 1) -> TokenizersBackend:
    """One token for each byte, and one for each of the most frequent non-ASCII characters."""
    at_least(SMALLEST_VOCABULARY, vocab_size=vocab_size)
    counts: Counter[str] = Counter()
    for text in texts:
        if not text.isascii():
            counts.update(unicodedata.normalize("NFC", text))
    ranked = sorted((-n, char) for char, n in counts.items() if n >= min_frequency and not char.isascii())
    # ASCII bytes are named by their character: the decoder gives up on a whole run of <0x..> tokens if one is stray.
    byte_tokens = [chr(byte) if byte < 0x80 else f"<0x{byte:02X}>" for byte in range(256)]
    tokens = [*SPECIAL_TOKENS, *byte_tokens, *(char for _, char in ranked)][:vocab_size]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    return _finish(tokenizer)


def suitable_size(corpus: Corpus, kind: str) -> int:
    """Room for the characters, or the words, that are common enough to be learned as wholes.

    Digits and strings of random letters earn none, so a model that has to take them apart gets them one by one.
    """

    def count(folder: Path) -> None:
        counts, left = Counter[str](), _COUNTED_CHARACTERS
        for text in corpus.texts():
            counts.update(_WORD[kind].findall(text, 0, left))
            if (left := left - len(text)) <= 0:
                break
        common = (word for word, times in counts.items() if times >= (_COMMON if kind == "bpe" else 1))
        merges = sum(min(len(word.encode()) - 1, _MERGES_FOR_A_WORD) if kind == "bpe" else 1 for word in common)
        files.write_json(folder / "size.json", min(SMALLEST_VOCABULARY + merges, _LARGEST_SUITABLE))

    key = files.digest([_CACHE_FORMAT, __version__, corpus.key(), kind, "size"])
    return files.read_json(files.cached(corpus.cache_dir / "tokenizers" / key, count) / "size.json")


def train_on(corpus: Corpus, kind: str, vocab_size: int = 868, **bpe_options: Any) -> TokenizersBackend:
    """Train on a run's own data, or take the result of having done so from the cache."""

    def train(folder: Path) -> None:
        log.info(f"Training a {kind} tokenizer")
        texts = corpus.texts()
        tokenizer = train_bpe(texts, vocab_size, **bpe_options) if kind == "bpe" else train_hybrid(texts, vocab_size)
        tokenizer.save_pretrained(folder)

    key = files.digest([_CACHE_FORMAT, __version__, corpus.key(), kind, vocab_size, bpe_options])
    return load_tokenizer(files.cached(corpus.cache_dir / "tokenizers" / key, train))


def refuse_bpe_options(kind: str, **changed: bool) -> None:
    """Settings that only `bpe` reads must not be ignored in silence."""
    names = [name for name, differs in changed.items() if differs]
    if kind != "bpe" and names:
        raise StagelmError(f"Only a bpe tokenizer that is trained here takes {' and '.join(names)}; {kind} does not.")


def _finish(tokenizer: Tokenizer) -> TokenizersBackend:
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s> $B", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    return TokenizersBackend(
        tokenizer_object=tokenizer,
        extra_special_tokens=list(ROLE_MARKERS),
        chat_template=TEMPLATES["markers"],
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        sanitize_control_tokens=True,  # so that plain Transformers also keeps a marker in a message as text
        **_NAMED,
    )
