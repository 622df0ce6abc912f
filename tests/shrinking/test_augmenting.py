"""A variant's answer still follows from its prompt."""

import json
from itertools import islice

from stagelm.shrinking.augmenting import with_other_copies

CITIES, NAMES = ["Oslo", "Lima", "Accra", "Quito", "Hanoi"], ["wren", "fenwick", "bryn", "zuzu", "jemmy"]


def test_copied_words_are_swapped_for_those_of_the_same_place_and_all_else_stays():
    rows = [
        (f"fly {name} to the city {city} at {i}", city, name, i)
        for i, (city, name) in enumerate(zip(CITIES, NAMES, strict=True))
    ]
    answers = [json.dumps({"city": city, "name": name, "hour": hour}) for _, city, name, hour in rows]
    made = list(islice(with_other_copies([row[0] for row in rows], answers), 200))
    for i, prompt, answer in made:
        city, name, hour = json.loads(answer).values()
        assert prompt == f"fly {name} to the city {city} at {hour}" and hour == i
        assert city.istitle() and name.islower()
    cities = {json.loads(answer)["city"] for _, _, answer in made}
    assert cities > set(CITIES) and len(set(made)) > 100


def test_answers_that_copy_nothing_have_no_variants():
    assert not list(with_other_copies(["jump twice", "add 2 and 3"], ["JUMP JUMP", "2 + 3 = 5"]))
