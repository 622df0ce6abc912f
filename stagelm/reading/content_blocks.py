"""Messages and tools as Anthropic, Bedrock and Gemini have them, put into OpenAI's terms.

Those keep calls and results among the blocks of a message's content. Here a result is a message of its own.
"""

from typing import Any

from stagelm.reading.json_values import Fields, as_written, lowered

# Each is a block's type, or its one key.
_CALLS = ("tool_use", "tooluse", "functioncall", "function_call", "tool_call")
_RESULTS = ("tool_result", "toolresult", "functionresponse", "function_response", "function_call_output")
_IDS = ("call_id", "tool_use_id", "tooluseid", "id")


def split_blocks(fields: Fields) -> list[Fields]:
    """One message, with its keys in lower case, as one or more."""
    if "role" not in fields and fields.get("type") in (*_CALLS, *_RESULTS):  # an item of OpenAI's Responses
        fields = {"role": "assistant", "content": [fields]}
    key = "parts" if fields.get("content") is None and fields.get("value") is None else "content"
    if not isinstance(fields.get(key), list):
        return [fields]
    calls, results, others = [], [], []
    for block in fields[key]:
        named = lowered(block, "a part of its content") if isinstance(block, dict) else {}
        call, result = _inner(named, _CALLS), _inner(named, _RESULTS)
        if call is not None:
            calls.append(_call(call))
        elif result is not None:
            results.append(_result(result))
        else:
            others.append(_as_reasoning(named) or block)
    message = {name: value for name, value in fields.items() if name != key} | {"content": others}
    if calls:
        message["tool_calls"] = calls
    return [*results, message] if others or calls or not results else results


def _inner(block: Fields, kinds: tuple[str, ...]) -> Fields | None:
    if block.get("type") in kinds:
        return block
    return next((lowered(block[kind], kind) for kind in kinds if isinstance(block.get(kind), dict)), None)


def _id(block: Fields) -> Any:
    return next((block[key] for key in _IDS if block.get(key)), None)


def _call(block: Fields) -> Any:
    if "name" not in block and "value" in block:
        return block["value"]
    return {key: value for key, value in block.items() if key not in (*_IDS, "cache_control")} | {"id": _id(block)}


def _result(block: Fields) -> Fields:
    content = next((block[key] for key in ("content", "response", "output") if block.get(key) is not None), "")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content = [{"text": as_written(part["json"])} if "json" in part else part for part in content]
        content = [{"type": "text"} | part if "text" in part else part for part in content]
    return {"role": "tool", "content": content, "tool_call_id": _id(block), "name": block.get("name")}


def _as_reasoning(block: Fields) -> Fields | None:
    if block.get("thought") is True:
        return {"type": "reasoning", "text": block.get("text")}
    inner = block.get("reasoningcontent")
    text = inner.get("reasoningText") if isinstance(inner, dict) else None
    return {"type": "reasoning", "text": text.get("text")} if isinstance(text, dict) else None


def plain_tools(tool: Fields) -> list[Any]:
    """One entry of a list of tools, as functions with `name`, `description` and `parameters`."""
    declared = tool.get("functionDeclarations") or tool.get("function_declarations")
    if isinstance(declared, list):
        return declared
    tool = tool["toolSpec"] if isinstance(tool.get("toolSpec"), dict) else tool
    key = next((key for key in ("input_schema", "inputSchema") if key in tool), None)
    if key is None:
        return [tool]
    schema = tool[key].get("json", tool[key]) if isinstance(tool[key], dict) else tool[key]
    return [{name: value for name, value in tool.items() if name != key} | {"parameters": schema}]
