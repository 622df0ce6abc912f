"""The types of a GGUF's weights. The command's help names them, so this imports nothing."""

FLOATS = ("f16", "bf16", "f32")
WRITTEN_HERE = (*FLOATS, "q8_0")
# All of llama-quantize's that need no importance matrix.
_FROM_4_BITS = ("q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0", "iq4_nl", "iq4_xs")
_BELOW_4_BITS = ("q3_k_l", "q3_k_m", "q3_k_s", "iq3_m", "iq3_s", "q2_k", "tq2_0", "tq1_0")
BY_LLAMA_QUANTIZE = (*_FROM_4_BITS, *_BELOW_4_BITS)
ALL = (*WRITTEN_HERE, *BY_LLAMA_QUANTIZE)
