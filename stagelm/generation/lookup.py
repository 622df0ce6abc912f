"""Guesses that need no draft: what followed the last few tokens before, or what a schema forces."""

from collections.abc import Collection, Sequence

from stagelm.generation.rows import Row

_LONGEST = 4  # tokens of a context
_MOST_CONTEXTS = 200_000
_LEAST_CHANCE = 0.2  # that a guess and all before it stand


class _Followers:
    """For each context, the token that has mostly followed it, by Boyer and Moore's vote."""

    def __init__(self) -> None:
        self._votes: dict[tuple[int, ...], tuple[int, int, int]] = {}  # the token, its lead, and all votes

    def add(self, text: Sequence[int], start: int) -> None:
        """The tokens from `start` on."""
        if len(self._votes) > _MOST_CONTEXTS:
            self._votes.clear()
        for end in range(start, len(text)):
            for size in range(1, min(_LONGEST, end) + 1):
                context = tuple(text[end - size : end])
                token, lead, votes = self._votes.get(context, (0, 0, 0))
                token = token if lead else text[end]
                self._votes[context] = token, lead + (1 if token == text[end] else -1), votes + 1

    def likeliest(self, last: Sequence[int]) -> tuple[float, int]:
        """A rough chance, and the token. A short context that was seen once says little."""
        found = [(0.0, 0)]
        for size in range(1, min(_LONGEST, len(last)) + 1):
            token, lead, votes = self._votes.get(tuple(last[-size:]), (0, 0, 0))
            found.append(((lead + votes / 2) / 1.5 / (votes + 2 / size), token))
        return max(found)


class Lookup:
    """Remembers a model's answers, since the next is often of the same form. A pass checks `most` guesses at most."""

    def __init__(self, most: int) -> None:
        self.most, self.in_answers = most, _Followers()


class Guesser:
    """For one row."""

    def __init__(self, lookup: Lookup, row: Row, stop_ids: Collection[int]) -> None:
        self._lookup, self._row, self._stop_ids = lookup, row, stop_ids
        self._text, self._in_text = list(row.request.prompt), _Followers()
        self._in_text.add(self._text, 0)

    def guesses(self) -> list[int]:
        row, known = self._row, len(self._text)
        self._text += row.tokens[known - len(row.request.prompt) :]
        self._in_text.add(self._text, known)
        last, guesses, chance, guide = self._text[-_LONGEST:], list[int](), 1.0, row.guide and row.guide.anew()
        while len(guesses) < min(self._lookup.most, row.request.max_new_tokens - len(row.tokens) - 1):
            own, token = max(table.likeliest(last + guesses) for table in (self._in_text, self._lookup.in_answers))
            if guide and not (chance * own >= _LEAST_CHANCE and guide.takes(token)):
                forced = guide.forced()
                own, token = (1, forced[0]) if forced and guide.takes(forced[0]) else (0, token)
            chance *= own
            if chance < _LEAST_CHANCE or token in self._stop_ids:
                break
            guesses.append(token)
        return guesses

    def learn(self) -> None:
        """From the row's whole answer."""
        prompt = self._row.request.prompt[-_LONGEST:]
        self._lookup.in_answers.add([*prompt, *self._row.tokens], len(prompt))
