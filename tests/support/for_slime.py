"""Functions as they are written for slime: they import it, and know nothing of stagelm."""

import asyncio

from slime.rollout.sglang_rollout import GenerateState, generate
from slime.utils.http_utils import post
from slime.utils.types import Sample

ONE_AT_A_TIME = asyncio.Semaphore(1)


async def reward(args, sample, **kwargs):
    assert isinstance(sample, Sample) and sample.prompt.endswith("<|assistant|>")
    await asyncio.sleep(0.01)
    return {"score": sum(sample.tokens[-sample.response_length :]) % 5}


async def rewards(args, samples, **kwargs):
    assert len({sample.group_index for sample in samples}) == 1 and len(samples) == args.n_samples_per_prompt
    return await asyncio.gather(*(reward(args, sample) for sample in samples))


async def judged(args, sample):
    if sample.index % 4 == 0:
        return args.missing
    return await post(args.rm_url, {"response": sample.response})


async def exiting(args, sample):
    async def check():
        raise SystemExit if sample.index else asyncio.CancelledError

    return await asyncio.create_task(check()) if sample.index < 2 else 1


async def too_few(args, samples):
    return [1]


async def as_usual(args, sample, sampling_params, evaluation=False):
    sample.metadata["evaluation"] = evaluation
    return await generate(args, sample, sampling_params)


async def with_a_tool(args, sample, sampling_params):
    assert not args.partial_rollout
    tokenizer = GenerateState(args).tokenizer
    url = f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"
    sample.tokens = tokenizer(sample.prompt, add_special_tokens=False)["input_ids"]
    mask = sample.loss_mask = []
    for turn in range(2):
        given = {"input_ids": sample.tokens} if turn else {"text": sample.prompt}
        payload = given | {"sampling_params": sampling_params | {"max_new_tokens": 2}}
        output = await post(url, payload | {"return_logprob": True})
        log_probs, tokens, _ = zip(*output["meta_info"]["output_token_logprobs"], strict=True)
        sample.append_response_tokens(
            args, tokens=tokens, log_probs=log_probs, meta_info=output["meta_info"], text=output["text"]
        )
        if not turn:
            sample.append_response_tokens(args, tokens=tokenizer.encode("[ok]")[1:], trainable=False, text="[ok]")
    sample.tool_calls, sample.loss_mask = 1, mask
    return sample


async def by_text(args, sample, sampling_params):
    """With no log-probs, and a sample of its own."""
    tokenizer = GenerateState(args).tokenizer
    async with ONE_AT_A_TIME:
        payload = {"text": sample.prompt, "sampling_params": {"max_new_tokens": 40, "top_k": 99, "stop": list("abcde")}}
        output = await post(f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate", payload)
    prompt, response = (
        tokenizer.encode(text, add_special_tokens=False) for text in (sample.prompt, output["text"] + ".")
    )
    return Sample(tokens=prompt + response, response=output["text"], response_length=len(response), reward=sample.index)


async def mistaken(args, sample, sampling_params):
    if sample.index == 0:
        return await generate(args, sample, sampling_params | {"min_p": 0.1})
    sample = await generate(args, sample, sampling_params)
    if sample.index == 1:
        sample.tokens[0] = 10**6
    return [sample] * (2 if sample.index == 2 else 1)
