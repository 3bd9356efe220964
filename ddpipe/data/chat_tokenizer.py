"""Encodes conversations to the ids that transformers' `apply_chat_template` gives, with a loss mask.

The one difference is that a message which spells a special token stays text. For that, the tokenizer gets an alias for
each special token, which no message can guess. The template's own special tokens are written as their aliases, and the
whole conversation is then encoded at once, as transformers encodes it.
"""

import secrets
from datetime import datetime
from typing import Any

import numpy as np
import orjson

from ddpipe.data.chat_template import FIXED_DATE, RESERVED, ChatTemplate, Renderer, any_of
from ddpipe.data.readers.records import Conversation
from ddpipe.data.tokenizer import Ids, Tokenizer
from ddpipe.errors import UserError
from ddpipe.store.arrow import Array

_FLAGS = "single_word", "lstrip", "rstrip", "normalized"


class ChatTokenizer:
    def __init__(self, json: bytes, template: ChatTemplate, date: datetime = FIXED_DATE) -> None:
        plain, config = Tokenizer(json), orjson.loads(json.removeprefix(b"\xef\xbb\xbf"))
        named = {token: plain.id_of(token) for token in template.special}
        if lacking := [token for token, id in named.items() if id is None and token in template.default]:
            raise UserError(
                f"the chat template uses {lacking[0]!r:.60}, which the tokenizer.json lacks. Load the tokenizer with "
                "transformers, and use the folder that its save_pretrained writes."
            )
        special = plain.special | {token: id for token, id in named.items() if id is not None}
        self._renderer = Renderer(template, special, date)
        self.stops = sorted(special[token] for token in self._renderer.stops)
        """The ids that end an assistant's turn."""

        nonce = secrets.token_hex(8)
        self._aliases = {token: f"@{nonce}s{id}@" for token, id in special.items()}
        self._hidden = {token: f"@{nonce}h{number}@" for number, token in enumerate([*special, *RESERVED])}
        """How a message's own spelling of each token passes through the template."""
        self._spelled = {hidden: token for token, hidden in self._hidden.items()}
        self._special, self._to_hide, self._to_show = any_of(special), any_of(self._hidden), any_of(self._spelled)
        self._break = f"@{nonce}b@"
        """Parts the text on its two sides, and gives no id."""

        added = config.setdefault("added_tokens", [])
        flags = {self._aliases.get(token["content"]): token for token in added}
        for id, alias in enumerate([*self._aliases.values(), self._break], plain.vocab_size):
            settings = {flag: flags.get(alias, {}).get(flag, False) for flag in _FLAGS}
            added.append({"id": id, "content": alias, "special": False, **settings})
        self._tokenizer = Tokenizer(orjson.dumps(config), special.values())
        self._ids = np.arange(self._tokenizer.vocab_size)
        for alias, id in zip([*self._aliases.values(), self._break], [*special.values(), -1], strict=True):
            self._ids[self._tokenizer.id_of(alias)] = id
        self._is_special = np.isin(np.arange(len(self._ids)), list(special.values()))

    def prompt(self, conversation: Conversation) -> Ids:
        """The ids after which the assistant answers. Raises `TemplateRejection`."""
        return self._encode(self._renderer.render(self._hide(conversation), prompt=True))

    def encode(self, conversation: Conversation) -> tuple[Ids, Array]:
        """The ids, and whether each is a target. Raises `TemplateRejection`."""
        text, turns = self._renderer.with_turns(self._hide(conversation))
        ids = self._encode(text)
        loss_mask = np.zeros(len(ids), bool)
        for start, end in turns:
            loss_mask[self._boundary(ids, text[:start])[0] : self._boundary(ids, text[:end])[1]] = True
        loss_mask[:1] = False  # nothing comes before it
        return ids, loss_mask

    def _hide(self, conversation: Conversation) -> Conversation:
        def hidden(value: Any) -> Any:
            if isinstance(value, dict):
                return {hidden(key): hidden(inner) for key, inner in value.items()}
            if isinstance(value, list):
                return list(map(hidden, value))
            return self._to_hide.sub(lambda found: self._hidden[found[0]], value) if isinstance(value, str) else value

        return Conversation(hidden(conversation.messages), hidden(conversation.tools))

    def _encode(self, text: str) -> Ids:
        text = self._special.sub(lambda found: self._aliases[found[0]], text)

        def encode(inside: str) -> Ids:
            def broken(token: str) -> str:
                return token[:1] + inside + token[1:]

            shown = self._to_show.sub(lambda found: broken(self._spelled[found[0]]), text)
            return self._tokenizer.encode([shown])[0]

        # In a Unigram model a special token is an ordinary piece too, so its spelling has to be broken up.
        if self._is_special[ids := encode("")].any():
            ids = encode(self._break)
        ids = self._ids[ids]
        return ids[ids >= 0]

    def _boundary(self, ids: Ids, prefix: str) -> tuple[int, int]:
        """How many of the ids lie within the text's prefix, and how many begin in it. tokenizers 1.0 has no offsets."""
        alone = self._encode(prefix)[: len(ids) + 1]
        differing = np.flatnonzero(alone[: len(ids)] != ids[: len(alone)])
        within = int(differing[0]) if len(differing) else min(len(alone), len(ids))
        if within == len(alone):
            return within, within
        # The prefix's last characters merge differently when text follows them.
        anchor, decode = max(0, within - 1), self._tokenizer.decode
        rest = decode(alone[anchor:])
        while within < len(ids) and rest.startswith(decode(ids[anchor : within + 1])):
            within += 1
        return within, within + (decode(ids[anchor:within]) != rest)
