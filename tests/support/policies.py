"""Rewards and generate functions, as a user would write them."""

from stagelm.rollouts import Generate


def uneven(sample):
    """It differs within nearly every group, whatever the model."""
    return {"score": sum(sample.tokens[-sample.response_length :]) % 5, "note": "unused"}


def constant(sample):
    return 1


def brittle(sample):
    if sample.index % 4 == 0:
        raise KeyError("no luck")
    return sample.index


def with_tools(sample):
    yield Generate(max_new_tokens=2)
    yield "[</s>]"
    yield Generate(max_new_tokens=1)
    yield {"role": "tool", "content": "ok"}
    yield Generate(max_new_tokens=2)
    sample.remove_sample = sample.index == 0


def until_b(sample):
    try:
        yield Generate(stop="b")
        yield "a text that is too long for the model's context"
    finally:
        sample.reward = sample.index
