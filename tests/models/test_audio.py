"""Audio: the files, and every family that takes it."""

import base64
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
from support.audio import AUDIO_FAMILIES, data_url, save_audio_family, tone, write_tone
from support.command import stagelm
from support.data import read_jsonl, write_jsonl
from support.training import fit
from support.vision import save_vision_family, write_image
from transformers import AutoModelForMultimodalLM, AutoProcessor

from stagelm.backbones import VisionAdapter
from stagelm.batch import Batch
from stagelm.callbacks import SaveResult
from stagelm.datamodules import SupervisedData
from stagelm.errors import BadRowError
from stagelm.generation import Generator
from stagelm.generation.rows import Completion
from stagelm.lightning_modules import LoraLM
from stagelm.media import Media, load_audio
from stagelm.reading.keys import Keys
from stagelm.reading.rows import Row
from stagelm.reading.shapes import parse


@pytest.mark.parametrize(
    ("name", "rate", "channels", "codec", "error"),
    [
        ("a.wav", 16_000, 1, None, 1e-4),
        ("a.wav", 44_100, 2, "pcm_s24le", 1e-3),
        ("a.wav", 8_000, 1, "pcm_u8", 1e-2),
        ("a.wav", 48_000, 6, "pcm_f32le", 1e-3),
        ("a.flac", 22_050, 2, None, 1e-3),
        ("a.mp3", 44_100, 2, None, 3e-2),
        ("a.m4a", 44_100, 1, None, 3e-2),
        ("a.ogg", 48_000, 1, None, 3e-2),
    ],
)
def test_a_file_gives_the_mean_of_its_channels_at_the_wanted_rate(name, rate, channels, codec, error, tmp_path):
    path = write_tone(tmp_path / name, 440, 1, rate, channels, codec)
    samples, expected = load_audio(Media("audio", path), 16_000, 30), tone(440, 1) * max(channels - 1, 1) / channels
    assert samples.dtype == np.float32 and 0 <= len(samples) - 16_000 < 400
    assert np.abs(samples[:16_000] - expected)[400:-400].mean() < error
    assert np.array_equal(load_audio(Media("audio", data_url(path)), 16_000, 30), samples)


def test_a_wav_that_names_no_layout_for_its_channels_is_read(tmp_path):
    with wave.open(str(tmp_path / "a.wav"), "w") as file:
        file.setparams((2, 2, 32_000, 0, "NONE", ""))
        file.writeframes((tone(440, 1, 32_000) * 32_767).astype("<i2").repeat(2).tobytes())
    samples = load_audio(Media("audio", str(tmp_path / "a.wav")), 16_000, 30)
    assert np.abs(samples - tone(440, 1))[400:-400].max() < 1e-3


def test_audio_that_cannot_be_used_is_named_with_its_cause(tmp_path):
    (tmp_path / "list.wav").write_text(f"ffconcat version 1.0\nfile {Path(write_tone(tmp_path / 'a.wav', 440)).name}\n")
    causes = {
        write_tone(tmp_path / "long.flac", 440, 3): "long.flac is longer than the 2 seconds",
        write_tone(tmp_path / "short.wav", 440, 0.01): "is shorter than 0.1 seconds",
        write_image(tmp_path / "a.png", 0): "a.png cannot be read",
        str(tmp_path / "list.wav"): "cannot be read",
        "data:audio/wav;base64," + "QUJD" * 999: r"its audio data URL \w{16} cannot be read",
        "data:nonsense": "cannot be read",
    }
    for uri, cause in causes.items():
        with pytest.raises(BadRowError, match=cause):
            load_audio(Media("audio", uri), 16_000, 2)


def test_each_way_to_hold_audio_in_a_row_gives_the_same_samples(tmp_path):
    path = write_tone(tmp_path / "a.wav", 440)
    raw, url = Path(path).read_bytes(), data_url(path)
    encoded = base64.b64encode(raw).decode()
    parts = [
        {"type": "audio", "audio": "a.wav"},
        {"type": "audio_url", "audio_url": {"url": url}},
        {"type": "input_audio", "input_audio": {"data": encoded, "format": "wav"}},
        {"type": "audio", "source": {"type": "base64", "media_type": "audio/wav", "data": encoded}},
    ]
    rows = [{"messages": [{"role": "user", "content": [part]}]} for part in parts]
    rows += [{"prompt": "<audio>", "audios": [url]}, {"prompt": "<audio>", "Audio": {"bytes": raw, "path": "gone.wav"}}]
    for row in rows:
        [media] = parse(Row(1, row), Keys(), answered=False).prompt(tmp_path).media
        assert np.array_equal(load_audio(media, 16_000, 30), load_audio(Media("audio", path), 16_000, 30))


def plain_inputs(family, processor, text, clips):
    if family != "voxtral":
        return processor(text=[text], audio=clips, add_special_tokens=False, return_tensors="pt")
    options = {name: value for name, value in processor.audio_kwargs.items() if name != "max_source_positions"}
    first, second, rest = text.split("[AUDIO]")  # mistral-common gives each 30 seconds 375 tokens
    ids = processor.tokenizer.encode(
        first + "[AUDIO]" * 375 + second + "[AUDIO]" * 750 + rest, add_special_tokens=False
    )
    return {
        "input_ids": torch.tensor([ids]),
        "input_features": processor._retrieve_input_features(clips, 3000, **options),
    }


@pytest.mark.parametrize("family", AUDIO_FAMILIES)
def test_a_chat_has_the_loss_and_the_answer_of_plain_transformers(family, tmp_path):
    base, seconds = save_audio_family(tmp_path / "base", family), (0.5, 31 if family == "voxtral" else 1.3)
    files = [
        write_tone(tmp_path / f"{i}.wav", 440 * (i + 1), length, codec="pcm_f32le") for i, length in enumerate(seconds)
    ]
    row = {"prompt": "Hear <audio> and <audio>. Well?", "answer": "Fine.", "audios": [files[0], data_url(files[1])]}
    data = SupervisedData(write_jsonl(tmp_path / "t.jsonl", [row]), holdout=0, epochs=1, lr=0, max_length=2000)
    model, recorder, _ = fit(tmp_path, data, SaveResult(), model=LoraLM(base, lora_rank=2))
    stock, processor = AutoModelForMultimodalLM.from_pretrained(base), AutoProcessor.from_pretrained(tmp_path / "model")
    [example], clips = recorder.steps[0][2], [tone(440 * (i + 1), length) for i, length in enumerate(seconds)]
    prompt, whole = (model.tokenizer.decode(ids) for ids in (example.tokens[: example.prompt_length], example.tokens))
    beginnings = {
        "qwen2_audio": "user\nHear Audio 1: <|audio_bos|>",
        "voxtral": "<s>[INST]Hear [BEGIN_AUDIO][AUDIO] and",
    }
    assert beginnings.get(family, "Hear <|audio|> and") in prompt
    inputs, answer = plain_inputs(family, processor, whole, clips), len(example.tokens) - example.prompt_length
    expected = torch.nn.functional.cross_entropy(
        stock(**inputs).logits[0, -answer - 1 : -1], inputs["input_ids"][0, -answer:], reduction="sum"
    )
    for _ in range(2):  # the second time from the tower's kept output
        assert model.eval()(Batch.from_examples([example])).loss.item() == pytest.approx(expected.item(), rel=1e-4)
    inputs = plain_inputs(family, processor, prompt, clips)
    written = stock.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    text = [{"type": "text", "text": part} for part in ("Hear ", " and ", ". Well?")]
    content = [text[0], {"type": "audio", "path": files[0]}, text[1], {"type": "audio", "path": files[1]}, text[2]]
    generator = Generator(tmp_path)
    [response] = generator.generate([[{"role": "user", "content": content}]], max_new_tokens=6)
    assert response == generator._response(Completion(written.tolist()), False)


def test_audio_that_is_first_decoded_within_a_mixed_pass_gives_the_same_features(tmp_path):
    base, media = save_audio_family(tmp_path, "qwen2_audio"), [Media("audio", write_tone(tmp_path / "a.wav", 440))]

    def features(is_mixed):
        adapter = VisionAdapter(base)
        tokens = np.array(adapter.load_tokenizer().encode(adapter.placeholder("audio")))
        with torch.autocast("cpu", enabled=is_mixed):
            return adapter.media_inputs(tokens, media).tensors["input_features"]

    assert torch.equal(features(True), features(False))


def test_a_gemma_without_an_audio_tower_says_so(tmp_path):
    with pytest.raises(BadRowError, match="takes no audio, only image and video"):
        VisionAdapter(save_vision_family(tmp_path, "gemma4")).placeholder("audio")


@pytest.mark.slow
def test_a_decider_learns_to_tell_tones_apart(tmp_path):
    pitches, draw = {"low": 250, "middle": 900, "high": 2800}, np.random.default_rng(0)

    def record(i):
        label, suffix = list(pitches)[i % 3], ("wav", "flac", "mp3")[i // 3 % 3]
        sound = pitches[label] * draw.uniform(0.9, 1.1), draw.uniform(0.3, 0.5), int(draw.choice([16_000, 44_100]))
        media = [{"type": "audio", "uri": write_tone(tmp_path / f"{i}.{suffix}", *sound)}]
        question = {"type": "choice", "instructions": "Pitch?", "criteria": dict.fromkeys(pitches, ""), "label": label}
        return {"media": media, "questions": {"q": question}}

    train = write_jsonl(tmp_path / "train.jsonl", list(map(record, range(48))))
    test = write_jsonl(tmp_path / "test.jsonl", list(map(record, range(48, 78))))
    flags = ["--model.base", save_audio_family(tmp_path / "base", "gemma4"), "--data.train", train, "--data.holdout=0"]
    flags += ["--data.epochs=15", "--data.lr=2e-3", "--data.batch_size=6", "--trainer.precision=32-true"]
    stagelm("fit", "--config=decider", *flags, "--calibration_folds=0", cwd=tmp_path).ok()
    rows = read_jsonl(stagelm("decide", "runs/decider", "--input", test, cwd=tmp_path).ok().out)
    right = sum(row["answers"]["q"]["choice"] == row["questions"]["q"]["label"] for row in rows)
    print(f"{right} of {len(rows)} new tones")
    assert right >= 27
