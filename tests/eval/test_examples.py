import gzip
import json

import pytest

from ddpipe.errors import UserError
from ddpipe.eval import examples
from ddpipe.eval.catalog import MEANS, TASKS
from ddpipe.eval.examples import parse_question, read_records
from tests.eval.helpers import task_file
from tests.helpers import write

RECORDS = [
    {"query": "Grüße aus", "choices": ["Köln", "東京"], "gold": 1},
    {"context_options": ["The cat", "The cats"], "continuation": "sleep", "gold": 1},
    {"context": "One line\u2028and", "continuation": "another"},
]
CLEAN = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\n \n").strip().encode(),
        CLEAN.replace("\n", "\n\ufeff").encode(),
        gzip.compress(CLEAN.encode(), mtime=0),
        CLEAN.replace('"gold": 1', '"gold": "1"'),
        CLEAN.replace('"gold": 1', '"gold": 1.0, "id": 7').replace('"context":', '"query": null, "context":'),
    ],
)
def test_a_task_file_reads_the_same_however_it_was_saved(data, tmp_path):
    assert read_records(write(tmp_path / "task.jsonl", data), parse_question) == [
        ((("Grüße aus", "Köln"), ("Grüße aus", "東京")), 1),
        ((("The cat", "sleep"), ("The cats", "sleep")), 1),
        ((("One line\u2028and", "another"),), 0),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"query": "q", "choices": ["a", "b"], "gold": 2}', "gold is 2.*from 0 to 1"),
        (b'{"query": "q", "choices": ["a", "b"], "gold": -1}', "gold is -1"),
        (b'{"query": "q", "choices": ["1", "2"], "gold": "1"}', "gold is '1'"),
        (b'{"query": "q", "choices": ["a", "b"], "gold": true}', "gold is True"),
        (b'{"query": "q", "choices": "ab", "gold": 0}', "list of two or more"),
        (b'{"query": "q", "choices": ["a", " "], "gold": 0}', "one of choices is empty"),
        (b'{"context": "c", "continuation": 1.50}', "in quotes"),
        (b'{"question": "q", "answer": "a"}', "This one has question, answer"),
        (b'{"context": "c", "continuation": "\\ud800"}', "not valid JSON"),
        (b'{"context": "caf\xe9", "continuation": "c"}', "UTF-8"),
        (b'{"context": "c", "contin', "not valid JSON"),
        (b"[1]", "not a JSON object"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(line, cause, tmp_path):
    with pytest.raises(UserError, match=f"task.jsonl, line 4: .*{cause}"):
        read_records(write(tmp_path / "task.jsonl", CLEAN.encode() + line), parse_question)


@pytest.mark.parametrize(
    ("data", "cause"), [(b"\n", "no records"), (gzip.compress(b"{}" * 99, mtime=0)[:-9], "cut short")]
)
def test_an_empty_or_cut_file_is_refused(data, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        read_records(write(tmp_path / "task.jsonl", data), parse_question)


def test_a_published_prompt_is_its_shots_and_its_question_with_one_space_before_each_answer(tmp_path):
    path = task_file(
        tmp_path / "t.jsonl",
        [{"query": "A? ", "choices": ["x", " y"], "gold": 1}, {"query": "B?", "choices": ["u", "v"], "gold": 0}],
    )
    first, second = examples.few_shot(path, "", 1, None)
    assert first.candidates == [("B? u\nA?", " x"), ("B? u\nA?", " y")]
    assert second.candidates[1] == ("A?  y\nB?", " v")
    assert examples.few_shot(path, "\nAnswer:", 1, None)[0].candidates[0] == ("B?\nAnswer: u\nA?\nAnswer:", " x")


@pytest.mark.parametrize(
    ("context", "continuation", "joined"),
    [
        ("磨坊在", "河边", ("磨坊在", "河边")),
        ("磨坊在", " 河边", ("磨坊在", " 河边")),
        ("答案：", "A", ("答案：", "A")),
        ("水車は", "2つ", ("水車は", "2つ")),
        ("แมว", "กิน", ("แมว", "กิน")),
        ("print(", "x)", ("print(", "x)")),
        ("return os.", "path", ("return os.", "path")),
        ("rows[1:", "2]", ("rows[1:", "2]")),
        ("def fo", "o():", ("def fo", "o():")),
        ("max_", "length", ("max_", "length")),
        ("a well-", "known", ("a well-", "known")),
        ("It is John", "'s hat", ("It is John", "'s hat")),
        ("Stop", ".", ("Stop", ".")),
        ("def f():\n    ", "return 1\n", ("def f():\n   ", " return 1\n")),
        ("A title\n", "Text", ("A title\n", "Text")),
        ("", "Text", ("", "Text")),
        ("The capital of France is ", "Paris", ("The capital of France is", " Paris")),
        ("The capital of France is", "Paris", ("The capital of France is", " Paris")),
        ("The cats", "are asleep.", ("The cats", " are asleep.")),
        ("What is 2+2?", "4", ("What is 2+2?", " 4")),
        ("Why?\nAnswer:", "it's cold", ("Why?\nAnswer:", " it's cold")),
        ("He lit the stove.", "the room got warm", ("He lit the stove.", " the room got warm")),
        ("In the U.S. it costs", "$3.50", ("In the U.S. it costs", " $3.50")),
        ("भारत की राजधानी", "दिल्ली", ("भारत की राजधानी", " दिल्ली")),
    ],
)
def test_a_users_record_is_scored_as_written_unless_two_words_would_run_together(
    context, continuation, joined, tmp_path
):
    path = task_file(tmp_path / "t.jsonl", [{"context": context, "continuation": continuation}])
    assert examples.few_shot(path, None, 0, None)[0].candidates == [joined]


def test_a_record_that_has_a_space_or_a_delimiter_gets_no_other_in_shots_either(tmp_path):
    records = [
        {"query": "A bob", "choices": ["cat", " cat"], "gold": 0},
        {"context": "import num", "continuation": "py", "delimiter": ""},
    ]
    first, second = examples.few_shot(task_file(tmp_path / "t.jsonl", records), None, 1, None)
    assert first.candidates == [("import numpy\nA bob", "cat"), ("import numpy\nA bob", " cat")]
    assert second.candidates == [("A bobcat\nimport num", "py")]


def test_shots_are_distinct_and_never_the_question_or_a_copy_of_it(tmp_path):
    path = task_file(tmp_path / "t.jsonl", [{"context": f"q{n % 5}", "continuation": n} for n in range(7)])
    found = examples.few_shot(path, "", 5, None)
    for example in found:
        *shots, question = example.candidates[0][0].split("\n")
        assert len(set(shots)) == 5 and not any(shot.startswith(question) for shot in shots)
    assert examples.few_shot(path, "", 5, 2) == found[:2]
    with pytest.raises(UserError, match="too few different questions for 6 shots; ask for up to 5"):
        examples.few_shot(path, "", 6, None)


def test_mdqa_has_the_prompt_of_its_benchmark(tmp_path):
    passages = [{"title": "Ada", "text": "She wrote."}, {"title": "Bo", "text": "He read."}]
    path = task_file(tmp_path / "t.jsonl", [{"question": "who wrote", "answers": ["Ada"], "ctxs": passages}])
    [example] = examples.mdqa(path, 4, None)
    assert example.part == {"gold_position": 4} and example.answers == ["Ada"]
    assert example.candidates[0][0] == (
        "Write a high-quality answer for the given question using only the provided search results "
        "(some of which might be irrelevant).\n\nDocument [1](Title: Ada) She wrote.\n"
        "Document [2](Title: Bo) He read.\n\nQuestion: who wrote\nAnswer:"
    )


def test_an_answer_counts_whatever_its_case_punctuation_and_articles():
    assert examples.holds_answer("It was in the U.S.  Senate!", ["Paris", "A US Senate"])
    assert not examples.holds_answer("the theatre", ["the atre s"])


@pytest.mark.parametrize(
    ("instruction", "output"),
    [("why\nA. p\nB. q\nC. r\nD. s", "C"), ("why\n\n (A) p \n (B) q \n (C) r \n (D) s ", "(C) r\n")],
)
def test_leval_options_become_continuations(instruction, output, tmp_path):
    path = task_file(tmp_path / "t.jsonl", [{"input": "Text\n", "instructions": [instruction], "outputs": [output]}])
    [example] = examples.leval(path, None)
    assert example.gold == 2
    assert list(example.candidates) == [("Text\n\nQuestion: why\nAnswer:", f" {word}") for word in "pqrs"]


@pytest.mark.parametrize("name", MEANS["regular"])
def test_every_prompt_follows_llm_foundrys_rules(name, shared):
    path, task = shared / "eval" / f"{name}.jsonl.zst", TASKS[name]
    records = [json.loads(line) for line in examples.content_of(path).splitlines()]
    for record, example in zip(records, examples.few_shot(path, task.cue, 0, None), strict=True):
        fields = {key: value.strip() if isinstance(value, str) else value for key, value in record.items()}
        contexts = fields.get("context_options") or [fields.get("query", fields.get("context"))]
        assert example.candidates == [
            (f"{context}{task.cue} ".rstrip(), answer if answer.startswith(" ") else f" {answer}")
            for context in contexts
            for answer in fields.get("choices") or [fields["continuation"]]
        ]
        assert not task.cue or not example.candidates[0][0].removesuffix(task.cue)[-1].isspace()
