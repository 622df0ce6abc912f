"""New rows for a smaller model to learn from, made of the words of others."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import count

_DROPPED = 0.15  # of the words
_WORD = re.compile(r"\w+")
_COMMON = 0.05  # of the answers. A word that more of them have belongs to their form, as a key of JSON does.
_SWAPPED, _SPLICED = 0.7, 0.3  # of the copied words, and of the rare ones among those that replace them


def variants(texts: Sequence[str], classes: Sequence[object]) -> Iterator[str]:
    """Without end: a text with some words left out, or its beginning and another's end. That is mostly of its class."""
    draw, by_class = random.Random(0), defaultdict[object, list[str]](list)
    for text, name in zip(texts, classes, strict=True):
        by_class[name].append(text)
    for _ in count():
        for i in draw.sample(range(len(texts)), len(texts)):
            kind, words = draw.random(), _words(texts[i])
            if kind < 0.3:
                yield "".join(word for word in words if draw.random() > _DROPPED).strip() or texts[i]
                continue
            others, cut = _words(draw.choice(by_class[classes[i]] if kind < 0.65 else texts)), draw.uniform(0.2, 0.8)
            yield "".join(words[: max(round(cut * len(words)), 1)] + others[round(cut * len(others)) :]).strip()


def with_other_copies(prompts: Sequence[str], answers: Sequence[str]) -> Iterator[tuple[int, str, str]]:
    """A row's number, prompt and answer, in which the words that the answer copies are others. Numbers stay.

    Each is one that some answer copies after the same common word, or is spliced from two of those. So a student has to
    copy, where it could learn the rows by heart. It goes on without end, unless no answer copies anything.
    """
    rows_with = Counter(word for answer in answers for word in set(_WORD.findall(answer)))
    common = {word for word, rows in rows_with.items() if rows > max(_COMMON * len(answers), 2)}
    copies = [_copies(prompt, answer, common) for prompt, answer in zip(prompts, answers, strict=True)]
    draw, by_place = random.Random(0), defaultdict[tuple[str, bool], list[str]](list)
    for word, place in (copy for row in copies for copy in row.items()):
        by_place[place].append(word)

    def other(place: tuple[str, bool]) -> str:
        first, second = draw.choices(by_place[place], k=2)
        is_spliced = rows_with[first] == 1 and draw.random() < _SPLICED
        return first[: (len(first) + 1) // 2] + second[len(second) // 2 :] if is_spliced else first

    while rows := [i for i, row in enumerate(copies) if row]:
        for i in draw.sample(rows, len(rows)):
            new = {word: other(place) for word, place in copies[i].items() if draw.random() < _SWAPPED}
            yield i, _replaced(prompts[i], new), _replaced(answers[i], new)


def _copies(prompt: str, answer: str, common: set[str]) -> dict[str, tuple[str, bool]]:
    """For each copied word, the last common word before it, and whether it follows that at once."""
    asked, found, place = set(_WORD.findall(prompt)), dict[str, tuple[str, bool]](), ("", True)
    for word in _WORD.findall(answer):
        if word in asked and word not in common and word.isalpha():
            found.setdefault(word, place)
        place = (word, True) if word in common else (place[0], False)
    return found


def _replaced(text: str, words: dict[str, str]) -> str:
    return _WORD.sub(lambda word: words.get(word[0], word[0]), text)


def _words(text: str) -> list[str]:
    """Each with the space before it. In a script without spaces, characters stand for words."""
    words = text.split()
    return [f" {word}" for word in words] if len(text) < 20 * len(words) else list(text)
