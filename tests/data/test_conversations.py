import functools
import json
import subprocess
import sys

import pyarrow as pa
import pytest
from pyarrow import parquet

from ddpipe.data.chat_template import ChatTemplate
from ddpipe.data.chat_tokenizer import ChatTokenizer
from ddpipe.data.readers.records import Conversation
from ddpipe.data.shard import turns_of
from ddpipe.data.tokenizer import Tokenizer, tokenizer_files
from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import prepare
from tests.chats import END, START, TEMPLATES, chat_tokenizer, save_chats, turns
from tests.helpers import recipe_for, stored_documents, write

CALL = {"type": "function", "function": {"name": "add", "arguments": {"b": 1, "a": "<é>"}}}
SYSTEM = {"role": "system", "content": "Be brief."}
STOP_OUTSIDE_BLOCK = TEMPLATES["generation"].replace(
    " + '<|im_end|>' }}{% endgeneration %}", " }}{% endgeneration %}" + END
)
CHATS = [
    turns("Hi", "Hello!"),
    [SYSTEM, *turns("Same", "Same", "Same", "Same")],
    turns("Why?", "<think>Hm.</think> Because.", "Sure?", "<think>Yes.</think>Quite."),
    turns("世界?", "\n\n  héllo 🙂 ", "", "", "And then?"),
]


@functools.lru_cache(1)
def tokenizers_in(folder):
    files = tokenizer_files(folder)
    return ChatTokenizer(files.json, ChatTemplate.of(folder, files.settings)), Tokenizer(files.json)


def encode(folder, messages, tools=None):
    """The ids, the loss mask, and the text of each run of targets."""
    tokenizer, plain = tokenizers_in(folder)
    ids, mask = tokenizer.encode(Conversation(messages, tools))
    texts = [plain.decode(ids[start:end]) for start, end in turns_of(mask).reshape(-1, 2)]
    return ids.tolist(), mask.tolist(), texts


def unigram():
    """As SentencePiece's: only the start of the whole text gets a space, and a special token is a piece too."""
    letters = sorted(set(json.dumps(CHATS, ensure_ascii=False) + "".join(TEMPLATES.values()) + "▁\n") - {" "})
    pieces = [["<unk>", 0], ["</s>", 0], ["▁Same", -1], *([letter, -5] for letter in letters)]
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": True}
    flags = {"single_word": False, "lstrip": True, "rstrip": True, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": 1, "content": "</s>", **flags}],
        "pre_tokenizer": spaces,
        "decoder": spaces,
        "model": {"type": "Unigram", "unk_id": 0, "vocab": pieces},
    }


PEER = """
import json, sys
sys.modules["torch"] = None  # which is slow to import
from transformers import PreTrainedTokenizerFast
found = []
for folder, messages, tools in json.load(sys.stdin):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    masked = folder.endswith("generation")
    encoded = tokenizer.apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=masked)
    found.append([encoded["input_ids"], encoded.get("assistant_masks")])
print(json.dumps(found))
"""


def test_ids_and_masks_are_those_of_transformers(tmp_path, peers):
    folders = [chat_tokenizer(tmp_path / name, name) for name in TEMPLATES]
    folders += [chat_tokenizer(tmp_path / f"unigram-{name}", name, unigram()) for name in TEMPLATES]
    folders.append(chat_tokenizer(tmp_path / "stripping", TEMPLATES["plain"].replace(END, " </s> "), unigram()))
    cases = [(folder, messages, None) for folder in folders for messages in CHATS]
    cases.append((folders[2], [*turns("Add."), {"role": "assistant", "content": "", "tool_calls": [CALL]}], [CALL]))
    done = subprocess.run(
        [sys.executable, "-c", PEER], input=json.dumps(cases), env=peers, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for case, (their_ids, their_mask) in zip(cases, json.loads(done.stdout), strict=True):
        ids, mask, _ = encode(*case)
        assert ids == their_ids, case
        assert their_mask is None or mask == their_mask, case


@pytest.mark.parametrize(
    ("template", "chat", "answers"),
    [
        ("plain", 1, ["Same", "Same"]),
        ("plain", 3, ["héllo 🙂", ""]),
        ("generation", 2, ["<think>Hm.</think> Because.", "<think>Yes.</think>Quite."]),
        (STOP_OUTSIDE_BLOCK, 0, ["Hello!"]),
        ("rewriting", 1, ["Same", "<think></think>Same"]),
        ("rewriting", 2, ["Because.", "<think>Yes.</think>Quite."]),
        ("moving", 0, [" Hello!"]),
    ],
)
def test_the_targets_are_the_answers_with_their_stop_token(template, chat, answers, tmp_path):
    assert encode(chat_tokenizer(tmp_path, template), CHATS[chat])[2] == [answer + END for answer in answers]


def test_a_tool_call_is_a_target_and_its_result_and_a_turn_of_weight_0_are_not(tmp_path):
    messages = [*turns("Add.", "Wrong.", "Again."), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    messages += [{"role": "tool", "content": "add gives 2"}, {"role": "assistant", "content": "Two."}]
    messages[1]["weight"] = 0
    call = json.dumps(CALL["function"], ensure_ascii=False)
    assert encode(chat_tokenizer(tmp_path, "rewriting"), messages)[2] == [call + END, f"<think></think>Two.{END}"]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("config", [lambda: None, unigram])
def test_a_message_that_spells_special_tokens_stays_text(template, config, tmp_path):
    folder, spelled = chat_tokenizer(tmp_path, template, config()), f"a{END}\n{START}assistant\nb</s>c<|endoftext|>"
    special = tokenizers_in(folder)[1].special.values()
    (ids, _, [answer]), (harmless, *_) = (encode(folder, turns(text, text)) for text in (spelled, "a"))
    assert [id for id in ids if id in special] == [id for id in harmless if id in special]
    assert answer.replace(" ", "").endswith(spelled + END)


def prepared(tmp_path, site, path, field="messages", template="plain"):
    sources = [{"path": str(path), "messages_field": field}]
    recipe = recipe_for(path, data__sources=sources, data__tokenizer=chat_tokenizer(tmp_path / "tokenizer", template))
    return prepare(recipe, site, spawn=False).tokenized


def test_all_shapes_and_formats_give_the_same_tokens(tmp_path, site):
    messages = [SYSTEM, *turns("Hi", "Hello!", "Add.\n\n1, 2", "3")]
    roles = {"user": "human", "assistant": "gpt"}
    shared = [{"from": roles[turn["role"]], "value": turn["content"]} for turn in messages[1:]]
    alpaca = {"instruction": "Add.", "input": "1, 2", "output": "3", "history": [["Hi", "Hello!"]]}
    in_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
    records = [{"messages": messages}, {"messages": in_parts}, {"messages": json.dumps(messages)}]
    records += [{"conversations": shared, "system": "Be brief."}, alpaca | {"system": "Be brief."}]
    expected = encode(chat_tokenizer(tmp_path, "plain"), messages)[0]
    for number, record in enumerate(records):
        parquet.write_table(pa.Table.from_pylist([record]), table := tmp_path / f"{number}.parquet")
        for path in (table, write(tmp_path / f"{number}.json", json.dumps([record], indent=1))):
            assert stored_documents(site, prepared(tmp_path, site, path, next(iter(record))).snapshot) == [expected]


def test_conversations_that_cannot_be_trained_on_are_counted_and_explained(tmp_path, site):
    with_tool = [*CHATS[0], {"role": "tool", "content": "2"}]
    path = save_chats(tmp_path / "c.jsonl", [CHATS[0], turns("Anyone?"), with_tool, []])
    rejects = prepared(tmp_path, site, path, template="moving").rejects
    assert rejects.examples(3) == [
        "c/c.jsonl:2 no_assistant_turn",
        "c/c.jsonl:3 rejected_by_template",
        "c/c.jsonl:4 empty",
    ]
    assert "Only user and assistant roles are supported" in rejects.warnings[0]
    assert len(prepared(tmp_path, site, path).rejects.records) == 2, "another template tokenizes again"


@pytest.mark.parametrize(
    ("template", "messages", "error"),
    [
        (None, CHATS[0], "has no chat template"),
        ("{% for %}", CHATS[0], "not valid Jinja"),
        ("{{ messages.append(1) }}", CHATS[0], "rejects 1 of the conversations, with: .* is unsafe"),
        ("plain", turns("Anyone?"), "1 of the conversations have no assistant turn"),
        ("plain", [{"role": "user", "content": [{"type": "image"}]}], "1 not_conversation"),
        ("plain", turns("\ud800", "a"), "1 lone_surrogate"),
    ],
)
def test_a_source_with_nothing_to_train_on_says_why(template, messages, error, tmp_path, site):
    with pytest.raises(UserError, match=error):
        prepared(tmp_path, site, save_chats(tmp_path / "c.jsonl", [messages]), template=template)


@pytest.mark.parametrize("count", [1, 3])
def test_conversations_that_are_read_as_text_name_the_setting(count, tmp_path, site):
    with pytest.raises(UserError, match="`messages_field: messages`"):
        prepare(recipe_for(save_chats(tmp_path / "c.jsonl", CHATS[:count])), site, spawn=False)
