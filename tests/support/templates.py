"""Tokenizers and chat templates that behave like those of well-known families, each with that family's quirk."""

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import TokenizersBackend

_TEXT = ["the cat sat on the mat\n\nwhat is the answer? it is the answer\n", " user assistant system model"] * 3


def _tokenizer(template, markers, eos, sentencepiece=False, ordinary=(), bos="<s>"):
    """All add BOS by themselves, and use one token for both padding and EOS."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=sentencepiece))
    if sentencepiece:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        tokenizer.decoder = decoders.Sequence(steps)
        trainer = trainers.BpeTrainer(vocab_size=310, special_tokens=[f"<0x{byte:02X}>" for byte in range(256)])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    trainer.show_progress = False
    tokenizer.train_from_iterator(_TEXT, trainer)
    steps = tokenizer.pre_tokenizer, tokenizer.decoder
    tokenizer = Tokenizer(tokenizer.model)  # so that the byte tokens are no longer special
    tokenizer.pre_tokenizer, tokenizer.decoder = steps
    tokenizer.add_special_tokens([bos, eos, *markers])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ordinary])
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, tokenizer.token_to_id(bos))])
    return TokenizersBackend(
        tokenizer_object=tokenizer, bos_token=bos, eos_token=eos, pad_token=eos, chat_template=template
    )


def llama3():
    """Trims content, ends turns with a token that is not EOS, ends calls with another, and takes one call only."""
    template = r"""{{ bos_token }}{% for m in messages %}
{{- '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' }}
{%- if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|eom_id|>
{%- else %}{{ m.content | trim }}<|eot_id|>{% endif %}
{%- endfor %}{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"""
    return _tokenizer(template, ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"], "<|end|>")


def mistral():
    """No generation prompt; the system prompt joins the last message only, so it vanishes once that is answered."""
    template = r"""{%- set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}
{{- bos_token }}{% for m in messages if m.role != 'system' %}
{%- if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('roles must alternate') }}{% endif %}
{%- if m.role == 'user' %}{{ '[INST] ' + (system if loop.last else '') + m.content + '[/INST]' }}
{%- else %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}"""
    return _tokenizer(template, ["[INST]", "[/INST]"], "</s>", sentencepiece=True)


def gemma():
    """Calls the assistant "model", refuses a system prompt, and has markers that are not declared special."""
    template = r"""{{ bos_token }}{% for m in messages %}
{%- if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}
{{- '<start_of_turn>' + ('model' if m.role == 'assistant' else m.role) + '\n' + m.content | trim + '<end_of_turn>\n' }}
{%- endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""
    return _tokenizer(template, [], "<eos>", sentencepiece=True, ordinary=["<start_of_turn>", "<end_of_turn>"])


def qwen3():
    """Shows reasoning only after the last user message, so an earlier turn reads otherwise than it was written."""
    template = r"""{%- set seen = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.question = loop.index %}{% endif %}{% endfor %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}
{%- if m.role == 'assistant' and loop.index > seen.question %}
{{- '<think>\n' + (m.reasoning_content or '') + '\n</think>\n\n' }}{% endif %}
{{- m.content + '<|im_end|>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
    return _tokenizer(template, ["<|im_start|>"], "<|im_end|>", ordinary=["<think>", "</think>"])


def with_tools():
    """Indents its tools and puts them before the last question; quotes results, and shows the ids of calls."""
    template = r"""{%- set question = messages | selectattr('role', 'equalto', 'user') | list | last %}
{{- bos_token }}{% for m in messages %}
{%- if m == question and tools %}[TOOLS]{% for t in tools %}{{ t.function | tojson(indent=4) }};{% endfor %}{% endif %}
{%- if m.role == 'tool' %}[RESULT]{{ m.content | tojson }}#{{ m.tool_call_id }}
{%- elif m.tool_calls %}[CALLS]{% for c in m.tool_calls %}{{ c.function | tojson }}#{{ c.id }};{% endfor %}</s>
{%- elif m.role == 'assistant' %}{{ m.content + eos_token }}
{%- else %}{{ '[INST]' + m.role + ' {{ .System }} \x22\x22\x22 \\ é\n' + m.content | trim + '[/INST]' }}
{%- endif %}{% endfor %}"""
    return _tokenizer(template, ["[INST]", "[/INST]", "[TOOLS]", "[RESULT]", "[CALLS]"], "</s>")
