"""Turns a record in the OpenAI, ShareGPT or Alpaca shape into the messages that a chat template takes."""

from collections.abc import Callable, Iterator
from typing import Any

import orjson

from ddpipe.data.readers.records import Conversation, Rejected

OTHER_FIELDS = ("input", "output", "system", "history", "tools")
"""The fields that a conversation may use, besides the source's `messages_field`."""
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}

Message = dict[str, Any]


def conversation_of(field: str, value_of: Callable[[str], Any]) -> Conversation | Rejected:
    """`value_of` gives the record's fields, and None for one that it lacks."""
    if (turns := value_of(field)) is None:
        return Rejected.null
    try:
        is_alpaca = isinstance(turns, str) and (value_of("output") is not None or not turns.lstrip().startswith("["))
        messages = list(_alpaca(turns, value_of) if is_alpaca else map(_message, _list(turns)))
        if messages and messages[0]["role"] != "system" and (system := value_of("system")):
            messages.insert(0, {"role": "system", "content": _text(system)})
        tools = [_parsed(tool) for tool in _list(value_of("tools"))] or None
    except (AttributeError, KeyError, TypeError, ValueError):
        return Rejected.not_conversation
    try:
        orjson.dumps([messages, tools], default=str)
    except orjson.JSONEncodeError as error:
        return Rejected.lone_surrogate if "surrogate" in str(error) else Rejected.not_conversation
    return Conversation(messages, tools) if messages else Rejected.empty


def _alpaca(instruction: str, value_of: Callable[[str], Any]) -> Iterator[Message]:
    prompt = "\n\n".join(text for text in (instruction, _text(value_of("input"))) if text.strip())
    if value_of("output") is None:
        raise ValueError("a text with no output")
    for question, answer in [*_list(value_of("history")), (prompt, value_of("output"))]:
        yield {"role": "user", "content": _text(question)}
        yield {"role": "assistant", "content": _text(answer)}


def _message(turn: Message) -> Message:
    """Null fields are dropped, since a table gives every message the fields of all."""
    message = {key: value for key, value in turn.items() if value is not None}
    if "role" not in message:
        message["role"], message["content"] = message.pop("from"), message.pop("value")
    role = message["role"].lower()
    if role == "function_call":
        calls = _parsed(message["content"])
        calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
        return {"role": "assistant", "content": "", "tool_calls": calls}
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    return message | {"role": _ROLES.get(role, role), "content": _text(message.get("content"))}


def _text(content: Any) -> str:
    """A content may be a list of parts, which must all be text."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content)
    if not isinstance(content, str | None):
        raise TypeError("not text")
    return content or ""


def _parsed(value: Any) -> Any:
    """A CSV, and many a table, holds nested values as their JSON."""
    return orjson.loads(value) if isinstance(value, str) else value


def _list(value: Any) -> list[Any]:
    if not isinstance(found := _parsed(value or []), list):
        raise TypeError("not a list")
    return found
