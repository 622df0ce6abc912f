"""The precision of a run that sets none."""

import logging

from stagelm import hardware

log = logging.getLogger(__name__)


def usual_precision(device_type: str, is_sharded: bool) -> str:
    if hardware.has_native_bf16(device_type):
        return "bf16-mixed"
    if device_type != "cuda":
        return "32-true"
    if is_sharded:
        log.warning("This GPU has no bf16, and fsdp takes no float16, so it computes in fp32. ddp would be faster")
        return "32-true"
    log.info(
        "This GPU has no bf16, so it computes in float16, with loss scaling. If the loss overflows, as Gemma's can, "
        "set --trainer.precision 32-true"
    )
    return "16-mixed"
