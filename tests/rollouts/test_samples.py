"""The record of a generation, rewards, and saved rollouts as data."""

import copy
import json
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.command import stagelm
from support.data import read_jsonl

from stagelm import StagelmError
from stagelm.rollouts import Sample, read_samples, write_samples
from stagelm.rollouts.rewards import Rewards

Status = Sample.Status
_JSON = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)


@given(
    st.lists(st.floats(-9, 0), max_size=5),
    st.sampled_from(Status),
    _JSON,
    st.text(),
    st.sampled_from(["to_dict", "extra", "effective_response_length", "new"]),
)
def test_a_sample_round_trips_with_unknown_keys(tmp_path_factory, log_probs, status, value, text, key):
    sample = Sample(1, 2, text, [7], response=text, label=value, reward={"a": 1}, status=status, session_id="s")
    sample.append([3] * len(log_probs), log_probs)
    sample.append([4, 4])
    stored = sample.to_dict() | {key: value}
    loaded = Sample.from_dict(stored)
    assert loaded.to_dict() == stored and loaded.extra == {key: value}
    assert (loaded.response_length, loaded.effective_response_length) == (len(log_probs) + 2, len(log_probs))
    write_samples(path := tmp_path_factory.getbasetemp() / "round.jsonl", [loaded])
    assert list(read_samples(path)) == [loaded] == [pickle.loads(pickle.dumps(copy.deepcopy(loaded)))]


def test_a_dict_as_slime_writes_it_is_taken(tmp_path):
    stored = {
        "group_index": 0,
        "index": 3,
        "rollout_id": 9,
        "prompt": [{"role": "user", "content": "q"}],
        "tokens": [1, 2, 3],
    }
    stored |= {"response": "a", "response_length": 2, "reward": {"acc": 0.5}, "loss_mask": None, "status": "truncated"}
    stored |= {"rollout_routed_experts": torch.zeros(2, 1, 2, dtype=torch.int32), "custom_rm_path": None}
    stored |= {"spec_info": {"spec_accept_token_num": 3, "spec_draft_token_num": 4}, "prefix_cache_info": {}}
    sample = Sample.from_dict(stored)
    assert (sample.status, sample.rollout_id, sample.effective_response_length) == (Status.TRUNCATED, 9, 2)
    sample.rollout_id = 10
    assert sample.to_dict()["rollout_id"] == 10
    assert (sample.reward_value("acc"), sample.spec_info.spec_accept_rate) == (0.5, 0.75)
    write_samples(tmp_path / "a.jsonl", [sample])
    assert next(read_samples(tmp_path / "a.jsonl")).rollout_routed_experts == [[[0, 0]]] * 2
    with pytest.raises(StagelmError, match="keys acc; set reward_key"):
        sample.reward_value()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"loss_mask": [1]}, "loss_mask has 1 entries"),
        ({"loss_mask": [1, 2]}, "other than 0 and 1"),
        ({"rollout_log_probs": [0.0] * 3}, "rollout_log_probs has 3"),
        ({"teacher_log_probs": []}, "teacher_log_probs has 0"),
        ({"response_length": 4}, "but tokens has 3"),
        ({"status": "done"}, '"done" is none of'),
        ({"tokens": "abc"}, '"tokens" cannot be text'),
        ({"stagelm_format": 2}, "Upgrade"),
    ],
)
def test_an_inconsistent_sample_is_an_error_with_its_line(change, cause, tmp_path):
    (tmp_path / "a.jsonl").write_text("\n" + json.dumps({"tokens": [1, 2, 3], "response_length": 2} | change))
    with pytest.raises(StagelmError, match=f"a.jsonl:2: .*{cause}"):
        list(read_samples(tmp_path / "a.jsonl"))


def test_meta_info_adds_up_under_either_name_of_the_counters():
    sample = Sample()
    spec, cache = sample.spec_info, sample.prefix_cache_info
    assert (spec.spec_accept_rate, spec.spec_accept_length, cache.prefix_cache_hit_rate, sample.status) == (
        0,
        0,
        0,
        "pending",
    )
    usual = {"spec_verify_ct": 2, "completion_tokens": 5, "cached_tokens": 1, "prompt_tokens": 4}
    older, newer = (
        {"spec_accept_token_num": 3, "spec_draft_token_num": 6},
        {"spec_num_correct_drafts": 3, "spec_num_proposed_drafts": 6},
    )
    for i, (names, reason, status) in enumerate(
        [(older, "abort", "aborted"), (newer, "length", "truncated"), (older | newer, "stop", "completed")]
    ):
        sample.update_from_meta_info(usual | names | {"finish_reason": {"type": reason}, "weight_version": str(i)})
        assert sample.status == status
    assert (spec.spec_accept_token_num, spec.spec_accept_rate, spec.spec_accept_length) == (9, 0.5, 2.5)
    assert (cache.prefix_cache_hit_rate, sample.weight_versions) == (0.25, ["0", "1", "2"])


@pytest.mark.parametrize(
    ("setting", "response", "label", "reward"),
    [
        ("exact_match", " 42\n", 42, 1),
        ("exact_match", "42.", "42", 0),
        ("final_number", "3 + 4 makes $1,234.50.", "so #### 1234.5", 1),
        ("final_number", "it is 10-3", "3", 1),
        ("final_number", "it is -3", "3", 0),
        ("final_number", "1,2,3", "3", 1),
        ("final_number", "3/2", "1/2", 0),
        ("final_number", "1/100000", "1e-05", 1),
        ("final_number", "none", "3", 0),
        ("final_number", r"\boxed{\frac{1}{2}}", "2", 0),
        ("final_number", r"\boxed{\frac{1}{2}}", "0.5", 1),
        ("final_number", r"\boxed{\frac{3}{4}}", r"\frac{1}{4}", 0),
        ("final_number", r"\boxed{2\sqrt{3}}", "3", 0),
        ("final_number", r"\boxed{1{,}250}", "1250", 1),
        ("final_number", r"\boxed{18}. Check: 9 times 2", "18", 1),
        ("final_number", r"\boxed{\sqrt{12}}", r"2 \sqrt{3}", 1),
        ("final_number", r"\boxed{3}, no: \boxed{\$18 \text{ a day}}", r"so $\boxed{18}$ of 20", 1),
        ("final_number", r"It is $x = \dfrac{1}{2}$.", "1/2", 1),
        ("final_number", r"It is \frac{1}{2}.", "2", 0),
        ("final_number", r"$2 \times 9$ gives $18", r"9 \times 2 is 18. #### 18", 1),
        ("final_number", "2^{10}", "10", 0),
        ("final_number", "2^{10}", "1024", 1),
        ("final_number", r"\boxed{2xy}", "2", 0),
        ("final_number", r"\boxed{(1, 2)}", "(1,2)", 1),
        ("final_number", r"\boxed{2}", "(1,2)", 0),
        ("final_number", r"\boxed{4}", "3+4i", 0),
        ("final_number", "It is 3:45.", "3:45", 1),
        ("final_number", "It is 13:45.", "3:45", 0),
        ("final_number", r"Put it in \boxed{}. It is 7", "$7.00", 1),
        ("final_number", "9" * 5001, r"\frac{1}{2}", 0),
        ("final_number", r"\boxed{\pi}", r"\pi", 1),
        ("final_number", r"\boxed{9^{9^{9^9}}}", "2", 0),  # given up after the time limit
        ("json", '{"a": [1]}', None, 1),
        ("json", '{"a": NaN}', None, 0),
        ({"regex:^a+$": 0.25, "exact_match": 2, "json": 9}, "aa", "aa", 2.25),
    ],
)
def test_rewards(setting, response, label, reward):
    Rewards(setting, None).give(sample := Sample(response=response, label=label, status=Status.COMPLETED))
    assert sample.reward == reward


def test_a_cut_off_response_is_no_match_and_an_unknown_reward_is_named():
    Rewards(["exact_match", "final_number"], None).give(
        sample := Sample(response="4", label="4", status=Status.TRUNCATED)
    )
    assert sample.reward == 0
    for name, cause in (
        ("exact", "it can be exact_match"),
        ("regex:(", "no regular expression"),
        ("nowhere:f", "imported"),
    ):
        with pytest.raises(StagelmError, match=cause):
            Rewards(name, None)


def test_saved_rollouts_are_learned_by_reward_with_their_own_masks(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path / "tokenizer")

    def sample(status=Status.COMPLETED, reward=1, shift=0, tool="T", **others):
        made = Sample(prompt="q", response=f"a{tool}b", reward={"r": reward}, status=status, **others)
        ids = [i + shift for i in tokenizer.encode(f"<s><|user|>q<|assistant|>a{tool}b</s>", add_special_tokens=False)]
        made.tokens, made.response_length = (
            ids[: 9 - (status == Status.TRUNCATED) * 2],
            len(ids) - 4 - (status == Status.TRUNCATED),
        )
        made.loss_mask = [1, *[0] * len(tool), 1, 1][: made.response_length]
        return made

    kept = [sample(), sample(Status.TRUNCATED), sample(shift=1, tool="")]
    others = [sample(reward=0.4), sample(Status.ABORTED), sample(remove_sample=True), sample(shift=1)]
    write_samples(tmp_path / "r.jsonl", kept + others)
    flags = ["inspect", "r.jsonl", "--tokenizer=tokenizer", "--reward_key=r"]
    outcome = stagelm(*flags, "--min_reward=0.5", "--json", cwd=tmp_path).ok()
    learned = [
        [t for t, bears in zip(e["tokens"], e["loss_mask"], strict=True) if bears] for e in read_jsonl(outcome.out)
    ]
    assert list(map(tokenizer.decode, learned)) == ["ab</s>", "ab", "ab</s>"]
    assert "filtered: 3 rows" in outcome.err and ":7: its tokens are not this tokenizer's" in outcome.err
    assert "5 completed" in outcome.err and "Rewards: least 0.4" in outcome.err
    write_samples(tmp_path / "r.jsonl", kept)
    stagelm(*flags, "--min_reward=2", cwd=tmp_path).refused("Every row", "below min_reward")
    misread = sample(reward=3, tool="")
    misread.tokens[2] += 1  # as if another tokenizer agreed on the response alone
    write_samples(tmp_path / "s.jsonl", [misread])
    [example] = read_jsonl(stagelm("inspect", "*.jsonl", *flags[2:], "--min_reward=2", "--json", cwd=tmp_path).ok().out)
    assert tokenizer.decode(example["tokens"]) == "<s><|user|>q<|assistant|>ab</s>"
