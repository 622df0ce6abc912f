"""Tiny random models that take audio, with their real processor classes, and real files for them."""

import base64
from pathlib import Path

import av
import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from stagelm.encoding.training import train_bpe
from support.families import FAMILIES
from support.vision import save_vision_family

_TEXT = FAMILIES["mistral"][0] | {"max_position_embeddings": 2048, "sliding_window": None, "vocab_size": 300}
_TEXT |= {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_WHISPER = {"num_mel_bins": 80, "max_source_positions": 1500}
_CONFORMER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}

# For each, the config of its audio tower.
AUDIO_FAMILIES = {
    "qwen2_audio": _WHISPER | {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16},
    "voxtral": _WHISPER
    | {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64},
    "gemma4": _CONFORMER | {"subsampling_conv_channels": [128, 4]},
    "gemma4_unified": {},
}


def save_audio_family(folder, family):
    if family.startswith("gemma"):
        return save_vision_family(folder, family, audio_config=AUDIO_FAMILIES[family])
    if family == "voxtral":
        tokenizer, token = _as_voxtrals(), "[AUDIO]"
    else:
        tokenizer, token = train_bpe([], 265), "<|AUDIO|>"
        tokenizer.add_tokens(
            [token, "<|audio_bos|>", "<|audio_eos|>", "<|im_start|>", "<|im_end|>"], special_tokens=True
        )
    named = {"audio_token_id" if family == "voxtral" else "audio_token_index": tokenizer.convert_tokens_to_ids(token)}
    text = _TEXT | {"model_type": "llama"}
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, text_config=text, audio_config=dict(AUDIO_FAMILIES[family]), **named)
    model = hf.AutoModelForMultimodalLM.from_config(config)
    for weight in model.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    model.save_pretrained(folder)
    processor = hf.VoxtralProcessor if family == "voxtral" else hf.Qwen2AudioProcessor
    processor(hf.WhisperFeatureExtractor(), tokenizer).save_pretrained(folder)
    return str(folder)


def _as_voxtrals():
    """Its processor takes 24 for the id of audio, and its tokenizer has no chat template."""
    named = ["<s>", "<pad>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]
    special = [*named, *(f"<SPECIAL_{i}>" for i in range(len(named), 24)), "[AUDIO]", "[BEGIN_AUDIO]"]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(special)
    return hf.TokenizersBackend(tokenizer_object=backend, bos_token="<s>", pad_token="<pad>", eos_token="</s>")


def tone(pitch, seconds=0.5, rate=16_000):
    return (0.4 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def write_tone(path, pitch, seconds=0.5, rate=16_000, channels=1, codec=None):
    """With several channels, the last is silent."""
    usual = {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "mp3", ".m4a": "aac", ".ogg": "libopus"}[Path(path).suffix]
    samples = np.stack([tone(pitch, seconds, rate) * (i == 0 or i < channels - 1) for i in range(channels)])
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[channels]
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec or usual, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
        frame.rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return str(path)


def data_url(path):
    return f"data:application/octet-stream;base64,{base64.b64encode(Path(path).read_bytes()).decode()}"
