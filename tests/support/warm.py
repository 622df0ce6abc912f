"""What each process of the command would otherwise import, or work out, for itself. The fork server does it once."""

import gc
from importlib import import_module

gc.disable()
for name in ("stagelm.cli.training", "support.command", "support.sabotage", "torch.utils.tensorboard", "torch._dynamo"):
    import_module(name)
import_module("transformers.models.auto.tokenization_auto")
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
import_module("numba.core.registry").cpu_target.target_context.refresh()
import_module("stagelm.kernels.packed").import_bitsandbytes()
gc.freeze()
gc.set_threshold(20_000)
gc.enable()
