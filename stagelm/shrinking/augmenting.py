"""New texts for a teacher to label, made of the words of others. What they mean does not matter."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count

_DROPPED = 0.15  # of the words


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


def _words(text: str) -> list[str]:
    """Each with the space before it. In a script without spaces, characters stand for words."""
    words = text.split()
    return [f" {word}" for word in words] if len(text) < 20 * len(words) else list(text)
