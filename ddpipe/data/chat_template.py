"""Renders conversations by a tokenizer's chat template, as transformers does, and finds the assistant's turns.

A template comes from the hub, so it runs in Jinja's sandbox. If it has `{% generation %}` blocks, they mark the turns.
Otherwise a turn is found by rendering the conversation again with that turn's text replaced, and comparing the two.
Unlike comparing prefixes, that also works for a template that rewrites earlier turns, as Qwen3's does.
"""

import bisect
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn, Self

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ddpipe.data.readers.records import Conversation
from ddpipe.data.special_tokens import content_of, ends_turn, special_in
from ddpipe.errors import UserError

FIXED_DATE = datetime(2024, 7, 26)
"""What a template is told the date is, so that a corpus has the same tokens every day. It is Llama 3's own default."""
# Unicode's noncharacters, which are reserved for such use. The caller keeps them out of the messages.
RESERVED = _BEGIN, _END, _ANSWER, _QUESTION = "\ufdd0", "\ufdd1", "\ufdd2", "\ufdd3"
_REASONING = "reasoning_content", "thinking", "reasoning"

Span = tuple[int, int]


@dataclass(frozen=True)
class ChatTemplate:
    """All of a tokenizer's settings that decide how a conversation is rendered."""

    default: str
    tool_use: str
    variables: dict[str, str]
    """`bos_token` and the like."""
    special: list[str]
    """The special tokens that the settings name."""

    @classmethod
    def of(cls, tokenizer: str, settings: dict[str, Any]) -> Self:
        """`settings` is the content of the tokenizer's tokenizer_config.json."""
        given = settings.get("chat_template")
        by_name: dict[Any, Any] = {"default": given}
        if isinstance(given, list):
            by_name = {entry.get("name"): entry.get("template") for entry in given if isinstance(entry, dict)}
        if not (default := by_name.get("default")) or not isinstance(default, str):
            raise UserError(
                f"{tokenizer} has no chat template, which conversations need. Use an instruct model or its tokenizer, "
                "or a folder that has a chat_template.jinja beside its tokenizer.json."
            )
        named = {key: content_of(value) for key, value in settings.items() if key.endswith("_token")}
        listed = [
            token["content"] for token in settings.get("added_tokens_decoder", {}).values() if token.get("special")
        ]
        template = cls(
            default,
            by_name.get("tool_use") or default,
            {key: token for key, token in named.items() if isinstance(token, str)},
            sorted({token for token in (*special_in(settings), *listed) if token and isinstance(token, str)}),
        )
        try:
            for source in (template.default, template.tool_use):
                _environment(FIXED_DATE).from_string(source)
        except TemplateSyntaxError as error:
            raise UserError(
                f"{tokenizer}'s chat template is not valid Jinja, at line {error.lineno}: {error}"
            ) from None
        return template


class TemplateRejection(Exception):
    """The template failed on a conversation. The message is the template's own."""


class _Generation(Extension):
    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("marked"), [], [], body).set_lineno(line)

    def marked(self, caller: Callable[[], str]) -> str:
        return _BEGIN + caller() + _END


def _environment(date: datetime) -> ImmutableSandboxedEnvironment:
    def raise_exception(message: str) -> NoReturn:
        raise TemplateRejection(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        """Jinja's own escapes HTML and sorts keys."""
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals |= {"raise_exception": raise_exception, "strftime_now": date.strftime}
    return environment


class Renderer:
    """Messages must not spell the tokenizer's `special` tokens, so that any in a rendering are the template's own."""

    def __init__(self, template: ChatTemplate, special: Collection[str], date: datetime = FIXED_DATE) -> None:
        self._default, self._tool_use = map(_environment(date).from_string, (template.default, template.tool_use))
        self._variables = template.variables
        self._header, ending, between = self._study()
        closing = any_of(special).search(ending)
        self.stops = {token for token in special if ends_turn(token) or token == template.variables.get("eos_token")}
        """The tokens that end an assistant's turn."""
        self.stops |= {closing[0]} if closing else set()
        self._stop = any_of(self.stops)
        self._closes_every_turn = bool(self._stop.search(between))

    def _study(self) -> tuple[str, str, str]:
        """The text that opens an assistant's turn, that follows a last one, and that follows an earlier one."""
        question, answer = {"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}
        for start in ([question], [{"role": "system", "content": "."}, question]):
            with suppress(TemplateRejection):
                asked, prompt = self.render(Conversation(start)), self.render(Conversation(start), prompt=True)
                last, earlier = (self.render(Conversation([*start, answer, *more])) for more in ([], [question]))
                header = prompt[_common_prefix(asked, prompt) :]
                return header, last.partition(_ANSWER)[2], earlier.partition(_ANSWER)[2].partition(_QUESTION)[0]
        return "", "", ""

    def _marked(self, conversation: Conversation, prompt: bool = False) -> str:
        try:
            return (self._tool_use if conversation.tools else self._default).render(
                messages=list(map(_with_reasoning, conversation.messages)),
                tools=conversation.tools,
                documents=None,
                add_generation_prompt=prompt,
                **self._variables,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise TemplateRejection(str(error) or type(error).__name__) from None

    def render(self, conversation: Conversation, prompt: bool = False) -> str:
        """With `prompt`, the text ends where the assistant's answer would begin."""
        return _unmarked(self._marked(conversation, prompt))

    def with_turns(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The text, and where the assistant's turns lie in it, each with its stop token. As in OpenAI's format, a turn
        with `weight: 0` is left out."""
        text = _unmarked(marked := self._marked(conversation))
        answers = [at for at, message in enumerate(conversation.messages) if message["role"] == "assistant"]
        wanted = [conversation.messages[at].get("weight") != 0 for at in answers]
        if text == marked:
            found = [self._turn(conversation, at, text) for at, keep in zip(answers, wanted, strict=True) if keep]
            return text, list(filter(None, found))
        blocks = [(start, self._with_stop(text, start, end)) for start, end in _blocks(marked)]
        if len(blocks) == len(wanted):
            blocks = [block for block, keep in zip(blocks, wanted, strict=True) if keep]
        return text, blocks if any(wanted) else []

    def _turn(self, conversation: Conversation, number: int, text: str) -> Span | None:
        """None if the template does not render that message."""
        messages = list(conversation.messages)
        message, messages[number] = messages[number], _replaced(messages[number])
        if (other := self.render(Conversation(messages, conversation.tools))) == text:
            return None
        start = _common_prefix(text, other)
        end = len(text) - _common_prefix(text[start:][::-1], other[start:][::-1])
        # A tool's name may come up again in later messages, so a call is only known to begin here.
        if self._closes_every_turn and (stop := self._stop.search(text, start if "tool_calls" in message else end)):
            end = stop.end()
        # The template may put text of its own between the header and the content, such as an empty reasoning block.
        header = text.rfind(self._header, 0, start) if self._header else -1
        if header >= 0 and not self._stop.search(text, header + len(self._header), start):
            start = header + len(self._header)
        return start, self._with_stop(text, start, end)

    def _with_stop(self, text: str, start: int, end: int) -> int:
        """The end of a turn, after the stop token that follows it if it has none."""
        stop = self._stop.search(text, start)
        return stop.end() if stop and stop.start() >= end and not text[end : stop.start()].strip() else end


def any_of(tokens: Collection[str]) -> re.Pattern[str]:
    """Matches the longest of the tokens, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _common_prefix(first: str, second: str) -> int:
    return bisect.bisect(range(min(len(first), len(second))), False, key=lambda at: first[: at + 1] != second[: at + 1])


def _unmarked(text: str) -> str:
    return text.replace(_BEGIN, "").replace(_END, "")


def _blocks(marked: str) -> Iterator[Span]:
    """Where the generation blocks lie once their marks are gone."""
    for number, block in enumerate(re.finditer(f"{_BEGIN}[^{_BEGIN}{_END}]*{_END}", marked)):
        yield block.start() - 2 * number, block.end() - 2 * number - 2


def _with_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """Templates know a message's reasoning by several names."""
    found = [message[key] for key in _REASONING if key in message]
    return {"thinking": found[0], **message, "reasoning_content": found[0]} if found else message


def _replaced(message: dict[str, Any]) -> dict[str, Any]:
    """The same kind of message, with other text in all that the assistant wrote."""
    changes: dict[str, Any] = {key: _ANSWER for key in ("content", *_REASONING) if message.get(key)}
    match message.get("tool_calls"):
        case [{"function": dict(function)} as call, *more]:
            changes["tool_calls"] = [call | {"function": function | {"name": _ANSWER}}, *more]
        case [dict(call), *more]:
            changes["tool_calls"] = [call | {"name": _ANSWER}, *more]
    return message | (changes or {"content": _ANSWER})
