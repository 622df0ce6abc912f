"""Images and video: the files, and every family that takes them."""

import json
import re
import shutil

import av
import numpy as np
import pytest
import torch
from PIL import Image
from support.audio import AUDIO_FAMILIES, data_url, save_audio_family, write_tone
from support.command import stagelm
from support.data import checkpoint, largest_difference, read_jsonl, write_jsonl
from support.families import save_family
from support.training import fit
from support.vision import VISION_FAMILIES, save_vision_family, write_image, write_video
from transformers import AutoModelForImageTextToText, AutoProcessor

from stagelm import StagelmError, media
from stagelm.backbones import MediaFamily, VisionAdapter
from stagelm.batch import Batch
from stagelm.callbacks import SaveResult
from stagelm.datamodules import DecisionData, PromptData, SupervisedData
from stagelm.decisions import Predictor
from stagelm.decisions.columns import Columns
from stagelm.decisions.records import parse_record
from stagelm.errors import BadRowError
from stagelm.generation import Generator
from stagelm.generation.rows import Completion
from stagelm.lightning_modules import GRPO, Decider, LoraLM, TinyLM
from stagelm.media import Media, load_image, load_video
from stagelm.models.adapters.families import FAMILIES
from stagelm.rollouts import write_samples
from stagelm.rollouts.sample import Status


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    for seed in range(3):
        write_image(folder / f"{seed}.png", seed)
    write_video(folder / "0.mp4", range(0, 200, 10))
    write_video(folder / "1.mp4", [200, 100, 0])
    return folder


@pytest.fixture(scope="module")
def base(folder):
    return lambda family: (
        str(folder / family) if (folder / family).exists() else save_vision_family(folder / family, family)
    )


def record(*files, label="a", state="Look."):
    kinds = [{"type": "video" if str(file).endswith("mp4") else "image", "uri": str(file)} for file in files]
    question = {"type": "choice", "instructions": "Which?", "criteria": {"a": "one", "b": "two"}, "label": label}
    return {"state": state, "media": kinds, "questions": {"q": question, "r": {"type": "noul", "label": True}}}


def test_the_table_and_the_tests_cover_the_same_families():
    assert FAMILIES.keys() == VISION_FAMILIES.keys() | AUDIO_FAMILIES.keys()


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_family_trains_sees_its_media_and_reloads(family, base, folder, tmp_path):
    files = [["0.png"], ["1.png"], ["0.png", "2.png"], []]
    if "video" in FAMILIES[family].placeholders:
        files += [["0.mp4"], ["1.mp4"], ["1.mp4", "0.png" if FAMILIES[family].mixes else "0.mp4"]]
    train = write_jsonl(folder / f"{family}.jsonl", [record(*names) for names in files])
    data = DecisionData(train, train, epochs=1, lr=0.05, max_bad_share=0)
    module = Decider(base(family), lora_rank=2)
    model, recorder, _ = fit(tmp_path, data, SaveResult(), model=module, num_sanity_val_steps=0)
    moved = [name for name, weight in recorder.ends[0].items() if not torch.equal(weight, recorder.starts[0][name])]
    assert any("lora_B" in name for name in moved)
    assert all(re.search("language_model|text_model|lm_head|readout", name) for name in moved)
    rows = [record(*(folder / name for name in names)) for names in files]
    encoded = [model.layout.encode(parse_record(row, Columns(), None, True)) for row in rows]
    with torch.no_grad():
        scores = model.eval()(Batch.from_examples([model.layout.examples(e)[0] for e in encoded])).details.scores
    live = (scores / model.readout.temperature).softmax(-1)[:, 0].tolist()
    assert min(np.diff(sorted((scores[:, 0] - scores[:, 1]).tolist()))) > 1e-5, "each set of media gives its own scores"
    reloaded = [answers["q"]["probabilities"]["a"] for answers in Predictor(tmp_path).decide(rows)]
    assert reloaded == pytest.approx(live, abs=1e-4)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_chat_has_the_loss_and_the_answer_of_plain_transformers(family, base, folder, tmp_path):
    row = {"prompt": "See <image> and <image><image>. Well?", "answer": "Fine.", "images": ["0.png", "1.png", "2.png"]}
    data = SupervisedData(write_jsonl(folder / "chat.jsonl", [row]), holdout=0, epochs=1, lr=0, max_length=2000)
    model, recorder, _ = fit(tmp_path, data, SaveResult(), model=LoraLM(base(family), lora_rank=2))
    stock = AutoModelForImageTextToText.from_pretrained(base(family))
    processor, mark = AutoProcessor.from_pretrained(tmp_path / "model"), model.adapter.placeholder("image")
    images = [Image.open(folder / name) for name in row["images"]]
    options = {
        "images": [images],
        "return_tensors": "pt",
        "images_kwargs": FAMILIES[family].budget(3, 0).get("image", {}),
    }
    prompt = f"<s><|user|>See {mark} and {mark}{mark}. Well?<|assistant|>"
    inputs = processor(text=[prompt + "Fine.</s>"], add_special_tokens=False, **options)
    expected = torch.nn.functional.cross_entropy(
        stock(**inputs).logits[0, -7:-1], inputs["input_ids"][0, -6:], reduction="sum"
    )
    for _ in range(2):  # the second time from the tower's kept output
        assert model.eval()(Batch.from_examples(recorder.steps[0][2])).loss.item() == pytest.approx(
            expected.item(), rel=1e-4
        )
    inputs = processor(text=[prompt], add_special_tokens=False, **options)
    written = stock.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    image = [{"type": "image", "path": str(folder / name)} for name in row["images"]]
    text = [{"type": "text", "text": part} for part in ("See ", " and ", ". Well?")]
    content = [text[0], image[0], text[1], image[1], image[2], text[2]]
    generator = Generator(tmp_path)
    [response] = generator.generate([[{"role": "user", "content": content}]], max_new_tokens=6)
    assert response == generator._response(Completion(written.tolist()), False)


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if "video" in family.placeholders])
@pytest.mark.parametrize(("name", "length"), [("0.mp4", 20), ("1.mp4", 3)])
def test_a_video_gives_the_familys_number_of_frames(family, name, length, base, folder):
    _, metadata = load_video(
        Media("video", str(folder / name)), VisionAdapter(base(family)).media_processor._pick_frames
    )
    picked, wanted = metadata.frames_indices, 4 if family.startswith("gemma") else 8
    assert len(picked) == wanted and picked == sorted(picked) and len(set(picked)) >= min(wanted, length - 1)


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "mpeg4"), ("a.mkv", "mpeg4"), ("a.webm", "libvpx-vp9")])
def test_the_chosen_frames_are_decoded_whatever_the_container_states(name, codec, tmp_path):
    video = Media("video", write_video(tmp_path / name, range(0, 200, 20), codec))
    frames, metadata = load_video(video, lambda _: [0, 3, 3, 9])
    assert (metadata.total_num_frames, metadata.fps) == (10, 10)
    assert frames[:, 32:, 32:].mean((1, 2, 3)) == pytest.approx([0, 60, 60, 180], abs=5)


def test_media_is_turned_upright_and_transparency_is_white(tmp_path):
    exif, stored = Image.Exif(), Image.new("RGB", (40, 20))
    exif[0x0112] = 6  # to be turned clockwise
    stored.paste("white", (0, 0, 10, 10))
    stored.save(tmp_path / "turned.jpg", exif=exif)
    upright = np.asarray(load_image(Media("image", str(tmp_path / "turned.jpg"))))
    assert upright.shape == (40, 20, 3) and upright[2, -2, 0] > 200 > upright[2, 2, 0]
    pytest.importorskip("av", "18", "an earlier one cannot write a rotation")
    [frame], _ = load_video(Media("video", write_video(tmp_path / "turned.mp4", [0], rotation=-90)), lambda _: [0])
    assert frame.shape == (64, 48, 3) and frame[2, -2, 0] > 200 > frame[2, 2, 0]
    Image.new("RGBA", (2, 2)).save(tmp_path / "clear.png")
    assert load_image(Media("image", str(tmp_path / "clear.png"))).getpixel((0, 0)) == (255, 255, 255)


def test_bad_media_is_named_with_its_line_until_it_is_fixed(base, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(media, "_MOST_PIXELS", 10_000)
    for name in ("0.png", "0.mp4"):
        shutil.copy(folder / name, tmp_path)
        (tmp_path / f"cut{name}").write_bytes((folder / name).read_bytes()[:400])
    write_image(tmp_path / "huge.png", 0, (200, 200))
    causes = {
        "gone.png": "gone.png does not exist",
        "cut0.png": "cut0.png cannot be read",
        "cut0.mp4": "cut0.mp4 cannot be read",
        "huge.png": "200 x 200 pixels, more than the limit",
        "https://example.com/a.png": "is no local file",
    }
    rows = [record("0.png"), *map(record, causes), record() | {"media": [{"type": "audio", "uri": "0.png"}]}]
    chats = [
        {"prompt": f"<{row['media'][0]['type']}>?", "answer": "a", f"{row['media'][0]['type']}s": row["media"]}
        for row in rows
    ]

    def skipped(kind, module, rows):
        data = kind(write_jsonl(tmp_path / "t.jsonl", rows), holdout=0, max_bad_share=1, epochs=1)
        fit(tmp_path, data, SaveResult(), model=module(base("qwen3_5")))
        return {entry["line"]: entry["cause"] for entry in read_jsonl((tmp_path / "skipped.jsonl").read_text())}

    for found in (skipped(DecisionData, Decider, rows), skipped(SupervisedData, LoraLM, chats)):
        assert sorted(found) == [2, 3, 4, 5, 6, 7]
        assert all(cause in found[line] for line, cause in enumerate(causes.values(), 2))
        assert "takes no audio, only image and video" in found[7]
    write_image(tmp_path / "gone.png", 1)
    assert 2 not in skipped(SupervisedData, LoraLM, chats)


def test_a_row_with_media_is_never_cut_and_its_placeholders_are_counted(base, folder, tmp_path):
    parts = [{"type": "image_url", "image_url": {"url": "0.png"}}, {"type": "text", "text": "<image> is text"}]
    rows = [
        {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": "a"}]},
        {"prompt": "<image>" + "x" * 24, "answer": "a", "image": "0.png"},
        {"prompt": "<image><image>", "answer": "a", "images": ["0.png"]},
        {"prompt": "none", "answer": "a", "images": ["0.png"]},
        {"prompt": "<image> alone", "answer": "a"},
    ]
    train = write_jsonl(folder / "counted.jsonl", rows)
    outcome = stagelm("inspect", train, "--tokenizer", base("idefics3"), "--max_length=32", "--json", cwd=tmp_path).ok()
    placeholder = AutoProcessor.from_pretrained(base("idefics3")).image_token_id
    assert [(e["line"], e["tokens"].count(placeholder)) for e in read_jsonl(outcome.out)] == [(1, 1), (5, 0)]
    assert ":2: it takes 36 tokens, more than max_length 32" in outcome.err
    assert ":3: it has 2 <image> placeholders, but lists 1 image" in outcome.err
    assert ":4: it has 0 <image> placeholders, but lists 1 image" in outcome.err


def test_a_model_without_a_media_adapter_says_how_to_supply_one(base, folder, tmp_path):
    train = write_jsonl(folder / "one.jsonl", [record("0.png")])
    with pytest.raises(StagelmError, match="For its type, llama, no media adapter is built in .* module:Class"):
        fit(tmp_path, DecisionData(train), model=Decider(save_family(tmp_path / "llama", "llama")))
    chat = write_jsonl(folder / "one-chat.jsonl", [{"prompt": "<image>", "answer": "a", "images": ["0.png"]}])
    with pytest.raises(StagelmError, match="takes text alone"):
        fit(tmp_path, SupervisedData(chat), model=TinyLM())

    class Mine(VisionAdapter):
        families = {"qwen3_5": MediaFamily({"video": "{p.video_token}"})}  # noqa: RUF012

    with pytest.raises(BadRowError, match="takes no image, only video"):
        Mine(base("qwen3_5")).placeholder("image")


@pytest.mark.slow
def test_ranks_with_and_without_images_train_cross_attention_as_one_process_does(base, folder):
    rows = [record("0.png"), record("1.png", label="b"), *(record(state=str(i)) for i in range(7))]
    train = write_jsonl(folder / "mixed.jsonl", rows)
    flags = ["fit", "--config=decider", "--model.base", base("mllama"), "--data.train", train, "--data.valid", train]
    flags += ["--data.batch_size=2", "--data.epochs=1", "--model.lora_dropout=0", "--trainer.precision=32-true"]
    stagelm(*flags, "--run_dir=auto", cwd=folder).ok()
    one = checkpoint(folder / "auto")["state_dict"]
    assert any("cross_attn" in name and "lora_B" in name and weight.any() for name, weight in one.items())
    for strategy in ("ddp", "fsdp"):
        devices = ["--trainer.strategy", strategy, "--trainer.devices=2"]
        stagelm(*flags, *devices, "--run_dir", strategy, cwd=folder, ranks=2).ok()
        assert largest_difference(one, checkpoint(folder / strategy)["state_dict"]) < 1e-4


def test_generate_and_a_merged_export_take_images_beside_the_input_file(base, folder, tmp_path):
    rows = [{"prompt": "<image>", "answer": word, "images": [f"{i}.png"]} for i, word in enumerate(("no", "yes"))]
    train = write_jsonl(folder / "words.jsonl", rows)
    flags = ["--model.base", base("idefics3"), "--data.train", train, "--data.test", train, "--data.holdout=0"]
    flags += ["--data.epochs=25", "--data.lr=0.02", "--model.lora_rank=0", "--trainer.enable_checkpointing=false"]
    assert "exact_match: 100.00%" in stagelm("fit", "--config=lora", *flags, cwd=tmp_path).ok().out
    stagelm("export", "runs/lora", "--format=merged", "--output=merged", cwd=tmp_path).ok()
    answers = stagelm("generate", "merged", "--input", train, cwd=tmp_path).ok().out
    assert [row["response"] for row in read_jsonl(answers)] == ["no", "yes"]
    assert not json.loads((tmp_path / "merged/processor_config.json").read_text())["image_processor"][
        "do_image_splitting"
    ]


@pytest.mark.parametrize("options", [{"image": {"sise": 1}}, {"image": {"size": "big"}}, {"video": {"fps": 8}}])
def test_a_mistake_in_media_options_is_named(options, base, folder, tmp_path):
    data = DecisionData(write_jsonl(folder / "options.jsonl", [record("0.png")]))
    with pytest.raises(StagelmError, match="media_options"):
        fit(tmp_path, data, model=Decider(base("qwen3_5"), media_options=options))


def test_a_clip_that_was_cut_out_at_a_key_frame_is_read_to_its_end(tmp_path):
    with av.open(str(tmp_path / "whole.ts"), "w") as container:
        stream = container.add_stream("mpeg2video", rate=25, width=64, height=48, options={"g": "9", "bf": "2"})
        for shade in range(30):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), shade, np.uint8), "rgb24")))
        container.mux(stream.encode())
    with av.open(str(tmp_path / "whole.ts")) as whole, av.open(str(tmp_path / "cut.ts"), "w") as cut:
        copied, packets = cut.add_stream_from_template(whole.streams.video[0]), [p for p in whole.demux() if p.size]
        for packet in packets[[i for i, p in enumerate(packets) if p.is_keyframe][1] :]:
            packet.stream = copied
            cut.mux(packet)
    [last], _ = load_video(Media("video", str(tmp_path / "cut.ts")), lambda metadata: [metadata.total_num_frames - 1])
    assert last.mean() == pytest.approx(29, abs=3)


def test_a_file_is_decoded_once_for_its_check_and_all_epochs(base, folder, tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(
        "stagelm.models.adapters.processing.load_image", lambda item: opened.append(item) or load_image(item)
    )
    rows = [record(write_image(tmp_path / f"{i}.png", i)) for i in range(3)]
    fit(tmp_path, DecisionData(rows, rows, epochs=2), model=Decider(base("idefics3")))
    assert len(opened) == 3


def test_an_image_or_a_video_in_a_data_url_is_that_of_its_file(folder):
    image, video = Media("image", str(folder / "0.png")), Media("video", str(folder / "1.mp4"))
    inline = [Media(item.type, data_url(item.uri)) for item in (image, video)]
    assert load_image(inline[0]) == load_image(image)
    assert np.array_equal(*(load_video(item, lambda _: [0, 2])[0] for item in (video, inline[1])))


class OneQuestion(VisionAdapter):
    max_media_questions = 1


def test_an_adapter_may_limit_the_questions_about_media(base, folder, tmp_path):
    two = record(folder / "0.png")
    one = two | {"questions": {"q": two["questions"]["q"]}}
    module = Decider(base("idefics3"), backbone_adapter=f"{__name__}:OneQuestion")
    data = DecisionData(write_jsonl(tmp_path / "t.jsonl", [one, two, record()]), holdout=0, max_bad_share=1, epochs=1)
    fit(tmp_path, data, SaveResult(), model=module)
    [skipped] = read_jsonl((tmp_path / "skipped.jsonl").read_text())
    assert skipped["line"] == 2 and "2 questions about media, but the model takes 1" in skipped["cause"]
    with pytest.raises(StagelmError, match=r"records\[1\]: it asks 2 questions"):
        Predictor(tmp_path).decide([one, two])


@pytest.mark.parametrize("kind", ["image", "video", "audio"])
def test_each_kind_is_tuned_by_lora_then_asked_scored_and_rewarded(kind, tmp_path):
    base = save_audio_family(tmp_path / "base", "gemma4_unified")
    write = {
        "image": lambda i: write_image(tmp_path / f"{i}.png", i),
        "video": lambda i: write_video(tmp_path / f"{i}.mp4", [(250 * i, 0, 250 - 250 * i)] * 3),
        "audio": lambda i: write_tone(tmp_path / f"{i}.flac", 300 + 900 * i),
    }[kind]
    rows = [{"prompt": f"<{kind}>?", "answer": word, f"{kind}s": [write(i)]} for i, word in enumerate("ny")]
    train = write_jsonl(tmp_path / "t.jsonl", rows)
    module = LoraLM(base, lora_dropout=0, media_options={"video": {"num_frames": 2}})
    fit(
        tmp_path / "run",
        SupervisedData(train, holdout=0, epochs=30, lr=0.01, max_length=999),
        SaveResult(),
        model=module,
    )
    answers = read_jsonl(stagelm("generate", "run", "--input", train, cwd=tmp_path).ok().out)
    assert [row["response"] for row in answers] == ["n", "y"]
    stagelm("evaluate", base, "run", "--input", train, "--max_new_tokens=3", "--output=eval", cwd=tmp_path).ok()
    scores = {
        (score["model"], score["metric"]): score["value"]
        for score in json.loads((tmp_path / "eval/scores.json").read_text())
    }
    assert (scores[base, "exact_match"], scores["run", "exact_match"]) == (0, 1)
    assert scores["run", "loss"] < scores[base, "loss"] / 2
    policy = GRPO(
        str(tmp_path / "run"), rewards="support.policies:uneven", reward_key="score", group_size=4, max_new_tokens=3
    )
    _, recorder, trainer = fit(tmp_path / "grpo", PromptData(train, holdout=0, lr=1e-3), model=policy)
    assert (
        trainer.callback_metrics["train/rollout_gap"] < 1e-4 < largest_difference(recorder.starts[0], recorder.ends[0])
    )
    write_samples(tmp_path / "saved.jsonl", policy.rollout.samples)
    shown = stagelm("inspect", "saved.jsonl", "--tokenizer=run", "--json", cwd=tmp_path).ok().out
    # A sample with an id past the tokenizer's is learned as text, unless it was cut off.
    usable, size = [sample for sample in policy.rollout.samples if sample.is_usable], len(policy.tokenizer)
    assert len(read_jsonl(shown)) == sum(max(s.tokens) < size or s.status == Status.COMPLETED for s in usable)
    assert policy.rollout.samples[0].multimodal_inputs.keys() == {f"{kind}s"}
