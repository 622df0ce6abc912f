"""From a `ModelSource` to a loaded model: its base, then any adapter, then the type and the place that are wanted."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import GenerationConfig, PreTrainedModel

from stagelm import hardware, kernels
from stagelm.errors import StagelmError, printable
from stagelm.kernels.packed import import_bitsandbytes
from stagelm.load_errors import explained
from stagelm.models import checksums, dtypes
from stagelm.models.adapters.vocabulary import keep_forward_of_tables
from stagelm.models.folders import LORA_WEIGHTS
from stagelm.models.placement import Spread
from stagelm.models.source import ModelSource
from stagelm.models.stopping import declared_stop_ids


def load_base(source: ModelSource, dtype: torch.dtype | None = None, **options: Any) -> PreTrainedModel:
    """Without any LoRA weights. The files are checked meanwhile, and damage is named before any error it causes."""
    adapter = source.adapter
    checksums.verify(Path(adapter.base), weights=False)
    with ThreadPoolExecutor(1) as pool, source.guarded():
        checks = [
            pool.submit(checksums.verify, folder, True) for folder in {source.lora_folder, Path(adapter.base)} if folder
        ]
        try:
            return adapter.load_model(dtype, **options)
        finally:
            for check in checks:
                check.result()


def for_inference(
    source: ModelSource, device: str | None, dtype: str = "auto", spread: Spread | None = None
) -> PreTrainedModel:
    """The dtype auto is fp32 on a CPU, and else as stored; but float16 for bf16 on a card that lacks it."""
    device = "cpu" if spread else device or hardware.usual_device()
    try:
        place = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise StagelmError(f"The device {device} cannot be used: {printable(str(error), 100)}") from error
    dtypes.check(dtype)
    frozen, on_cpu = dtypes.Frozen.for_decoding(dtype, place), device == "cpu" and not spread
    if frozen.is_packed and spread:
        raise StagelmError(f"The dtype {dtype} needs one device, such as cpu or cuda:0. It cannot be spread.")
    is_wide = on_cpu if dtype == "auto" else dtype == "float32"
    wanted = torch.float32 if is_wide else None
    if dtype == "auto" and _would_emulate_bf16(source, "cuda" if spread and torch.cuda.is_available() else place.type):
        wanted = torch.float16
    model: Any = load_base(source, wanted, device_map="cpu" if frozen.is_packed else device)
    if source.lora_folder:
        lora: Any = attach_lora(source, model, len(source.tokenizer))
        # In 16 bits, much of a small change would be rounded away as it is added.
        with explained("adapter", source.lora_folder):
            if dtype != "auto":
                for block in source.adapter.blocks(model.requires_grad_(False)):
                    frozen.merge_and_pack(block)
            is_merged = model.dtype == torch.float32 or dtype != "auto"
            model = lora.merge_and_unload() if is_merged else lora.get_base_model()
    if dtype != "auto":
        frozen.convert(model.requires_grad_(False), source.adapter.blocks(model))
    if spread:
        return spread.place(model.eval())
    if on_cpu:
        kernels.speed_up_linear_layers(model)
    return (model.to(place) if frozen.is_packed else model).eval()


def _would_emulate_bf16(source: ModelSource, device_type: str) -> bool:
    """As a T4 or a V100 would, at a fraction of its speed in float16."""
    return device_type == "cuda" and not hardware.has_native_bf16("cuda") and source.config().dtype == torch.bfloat16


def merged(source: ModelSource, **options: Any) -> Any:
    """In fp32 on the CPU, with any adapter folded in, and with none of our kernels."""
    model: Any = load_base(source, torch.float32, **options)
    model = attach_lora(source, model, len(source.tokenizer)).merge_and_unload() if source.lora_folder else model
    return model.eval()


def for_scoring(source: ModelSource, device: torch.device, frozen: dtypes.Frozen) -> PreTrainedModel:
    """To run on training batches, as a teacher, a reference or the target of a draft."""
    model: Any = load_base(source, None if frozen.is_packed else frozen.dtype)
    if source.lora_folder:
        model = attach_lora(source, model, len(source.tokenizer)).get_base_model()
    source.adapter.probe(model.eval().requires_grad_(False))
    if device.type == "cpu":
        kernels.speed_up(model)
    if frozen.is_packed:
        frozen.convert(model, source.adapter.blocks(model))
    return model.to(device)


def attach_lora(source: ModelSource, model: Any, tokens: int, trainable: bool = False) -> PeftModel:
    """`tokens` is the size of the adapter's tokenizer, which may have outgrown the base."""
    folder = source.lora_folder
    if folder is None or not (folder / LORA_WEIGHTS).is_file():
        raise StagelmError(f"{source.folder} has no {LORA_WEIGHTS}.")
    if tokens > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    import_bitsandbytes()
    with source.guarded(), explained("adapter", folder):
        try:
            lora = PeftModel.from_pretrained(model, folder, is_trainable=trainable, torch_device="cpu")
        except (RuntimeError, ValueError) as error:
            cause = printable(str(error), 300)
            raise StagelmError(f"The adapter in {folder} does not fit its base: {cause}") from error
    keep_forward_of_tables(lora)
    if (folder / "generation_config.json").is_file():
        with explained("generation config of", folder):
            base_ids, model.generation_config = declared_stop_ids(model), GenerationConfig.from_pretrained(folder)
            model.generation_config.eos_token_id = sorted(base_ids | declared_stop_ids(model))
    return lora
