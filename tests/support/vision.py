"""Tiny random multimodal models with their real processor classes, and real media files for them."""

import av
import numpy as np
import torch
import transformers as hf
from PIL import Image

from stagelm.encoding.training import train_bpe
from support.families import FAMILIES

_HEADS = FAMILIES["qwen3"][0] | {"max_position_embeddings": 2048, "tie_word_embeddings": False}
_QWEN_TEXT = FAMILIES["qwen3_5_text"][0] | {"max_position_embeddings": 2048}
_QWEN_TEXT["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_GEMMA_TEXT = _HEADS | {
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 16,
}
_GEMMA_TOKENS = {"image": "<|image|>", "video": "<|video|>", "boi": "<|image>", "eoi": "<image|>", "audio": "<|audio|>"}
_GLM_TOKENS = {kind: f"<|{kind}|>" for kind in ("image", "video")}
_GLM_TOKENS |= {
    f"{k}_{a}": f"<|{b}_of_{k}|>" for k in ("image", "video") for a, b in (("start", "begin"), ("end", "end"))
}
_MUSE_TOKENS = {"image": "<|patch|>", "video": "<|video|>"}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 8,
}
_SMALL = {"size": {"shortest_edge": 56 * 56, "longest_edge": 8 * 56 * 56}}
_OTHER_MARKERS = [
    *("<|image_start|>", "<|image_end|>", "<|vid_start|>", "<|vid_end|>", "<|vid_frame_separator|>"),
    *("[IMG_BREAK]", "[IMG_END]", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
]


def _qwen(tokenizer):
    return hf.Qwen3VLProcessor(hf.Qwen2VLImageProcessor(patch_size=16), tokenizer, hf.Qwen3VLVideoProcessor())


def _gemma(name):
    def make(tokenizer):
        parts = (getattr(hf, name + part) for part in ("AudioFeatureExtractor", "ImageProcessor", "VideoProcessor"))
        audio, image, video = parts
        sizes = {"patch_size": 4, "max_soft_tokens": 70}
        return getattr(hf, f"{name}Processor")(audio(), image(**sizes), tokenizer, video(**sizes))

    return make


# For each: the text config, the rest of the config, tokens whose ids the config names, and the processor.
VISION_FAMILIES = {
    "qwen3_5": (_QWEN_TEXT, {"vision_config": _QWEN_TOWER | {"num_position_embeddings": 16}}, _QWEN_TOKENS, _qwen),
    "qwen3_5_moe": (
        _QWEN_TEXT | _EXPERTS,
        {"vision_config": _QWEN_TOWER | {"num_position_embeddings": 16}},
        _QWEN_TOKENS,
        _qwen,
    ),
    "gemma4": (
        _GEMMA_TEXT | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 300},
        {
            "vision_config": _TOWER
            | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 99}
        },
        _GEMMA_TOKENS,
        _gemma("Gemma4"),
    ),
    "gemma4_unified": (
        _GEMMA_TEXT,
        {"vision_config": {"patch_size": 4, "mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 99}},
        _GEMMA_TOKENS,
        _gemma("Gemma4Unified"),
    ),
    "muse_glimmer": (
        _HEADS,
        {"vision_config": _TOWER, "out_hidden_size": 64, "projector_hidden_size": 16},
        _MUSE_TOKENS,
        lambda tokenizer: hf.MuseGlimmerProcessor(
            hf.MuseGlimmerImageProcessor(), hf.MuseGlimmerVideoProcessor(), tokenizer
        ),
    ),
    "glm4v": (
        _HEADS | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        {"vision_config": _QWEN_TOWER},
        _GLM_TOKENS,
        lambda tokenizer: hf.Glm4vProcessor(
            hf.Glm4vImageProcessor(**_SMALL), tokenizer, hf.Glm4vVideoProcessor(**_SMALL)
        ),
    ),
    "mllama": (
        _HEADS | {"num_hidden_layers": 3, "cross_attention_layers": [1]},
        {
            "vision_config": _TOWER
            | {"num_global_layers": 1, "image_size": 28, "intermediate_layers_indices": [0], "vision_output_dim": 32}
        },
        {"image": "<|image|>"},
        lambda tokenizer: hf.MllamaProcessor(hf.MllamaImageProcessor(size={"height": 28, "width": 28}), tokenizer),
    ),
    "mistral3": (
        _HEADS | {"model_type": "mistral", "sliding_window": None},
        {"vision_config": _TOWER | {"model_type": "pixtral", "patch_size": 14}},
        {"image": "[IMG]"},
        lambda tokenizer: hf.PixtralProcessor(hf.PixtralImageProcessor(patch_size=14), tokenizer, 14, 2),
    ),
    "idefics3": (
        _HEADS | {"model_type": "llama"},
        {"vision_config": _TOWER | {"image_size": 32, "patch_size": 8}},
        {"image": "<image>"},
        lambda tokenizer: hf.Idefics3Processor(
            hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32}), tokenizer, 4
        ),
    ),
}


def save_vision_family(folder, family, **more):
    text, others, named, make_processor = VISION_FAMILIES[family]
    tokenizer = train_bpe([], 265)
    tokenizer.add_tokens([*named.values(), *_OTHER_MARKERS], special_tokens=True)
    tokenizer.save_pretrained(folder)
    extra = {f"{name}_token": token for name, token in (named | {"boa": "<mask>", "eoa": "<mask>"}).items()}
    extra = extra if family.startswith("gemma") else {}
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, sanitize_control_tokens=False, **extra)
    suffix = "index" if family in ("mllama", "mistral3") else "id"
    ids = {f"{name}_token_{suffix}": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}
    text = text | {"vocab_size": 300, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(
        hf.AutoConfig.for_model(family, text_config=text, **others, **ids, **more)
    )
    for weight in model.parameters():  # so that no gate is shut, and no projection 0
        weight.data += 0.15 * torch.randn_like(weight)
    model.save_pretrained(folder)
    make_processor(tokenizer).save_pretrained(folder)
    return str(folder)


def write_image(path, seed, size=(70, 60)):
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)).resize(size).save(path)
    return str(path)


def write_video(path, shades, codec="mpeg4", rotation=0):
    """A frame for each shade of grey, with a white square in its top left corner."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=10, width=64, height=48, pix_fmt="yuv420p")
        if rotation:
            stream.set_display_rotation(rotation)
        for shade in shades:
            pixels = np.full((48, 64, 3), shade, np.uint8)
            pixels[:16, :16] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return str(path)
