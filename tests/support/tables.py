"""Texts whose class shows in their words."""

import random

WORDS = {
    "billing": "invoice charged refund payment receipt price coupon",
    "shipping": "parcel courier delivery tracking address customs box",
    "login": "password locked username token reset captcha session",
}


def labelled(count, seed=0):
    draw, classes = random.Random(seed), list(WORDS)
    return [
        {"text": " ".join([*draw.choices(WORDS[classes[i % 3]].split(), k=7), f"{seed}.{i}"]), "label": classes[i % 3]}
        for i in range(count)
    ]
