"""The paper's tasks, the files that they are pinned to, and the means that it reports."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

FOUNDRY = "mosaicml/llm-foundry/8c8dd48f72168c5d51e2f7b151595892a8fba43d/scripts/eval/local_data"
LEVAL = "OpenLMLab/LEval/cd34b050269148aed75acbbe4a599873ad0f37e9/LEval-data/Closed-ended-tasks"
MIDDLE = "nelson-liu/lost-in-the-middle/29b8a6d042ce29abccee3db1a73171a107d7e6af/qa_data"


@dataclass(frozen=True)
class Pinned:
    """A task file at a fixed commit."""

    path: str
    """OWNER/REPOSITORY/COMMIT/PATH on GitHub."""
    blob: str
    """The git blob id of the file there."""
    alias: str | None = None
    """Another name that it may have in a user's folder."""
    content: str | None = None
    """The blob id of a compressed file's content, where that is known."""
    gold_position: int | None = None


@dataclass(frozen=True)
class Task:
    name: str
    kind: Literal["few-shot", "leval", "mdqa", "passkey", "ruler", "context-gain", "copy", "held-out"]
    files: tuple[Pinned | Path, ...] = ()
    shots: int = 0
    cue: str | None = None
    """The text between a question and the space that starts its answer. None scores a user's records as written."""


_ANSWER = "\nAnswer:"
_FEW_SHOT = {
    ("commonsense", "commonsense_reasoning"): [
        ("piqa", 0, _ANSWER, "a9992adfdefde366fe7ccff871f5aa62449a09cf"),
        ("copa", 0, "", "b22f96e08ae9d0e97e1ae58f67b6425c77ef200a"),
        ("openbook_qa", 10, "", "a8aff255a64cbc72a85252acf00df25a315686c2"),
    ],
    ("language_understanding", "language_understanding"): [
        ("lambada_openai", 0, "", "4da02dd53b9e7385871d06ab855471d77b2f7dda"),
        ("hellaswag", 0, "", "448321079fdc140bd8566b16b24eda9ceacd3501"),
        ("winograd_wsc", 3, "", "762fe030ac6938ecba438c47a04057247c6ab891"),
        ("winogrande", 5, "", "316e87ae4659f0c402b0f00551fdec83ab0a0986"),
    ],
    ("reading", "reading_comprehension"): [
        ("squad", 3, "", "dc733b8f58ec666c53fd946198c434b819a00680"),
        ("boolq", 0, _ANSWER, "f42083a58713d00ef4600118cfdf79618c269190"),
        ("coqa", 0, "", "028bd4e51326cc43f8394987ae47fbb271aeba9d"),
    ],
    ("world_knowledge", "world_knowledge"): [
        ("jeopardy_all", 3, _ANSWER, "2f771918dbc8b68550df204171b14d2648b5d494"),
        ("arc_easy", 3, _ANSWER, "b5fd1bf87a24246a6be67230b721541688f5c349"),
        ("arc_challenge", 3, _ANSWER, "ce66b8dcfb4bac892a404a0dda8b4e8ed0f84b89"),
        ("bigbench_qa_wikidata", 3, "", "5e1be72797ba082fd4f6efa42f7d759d2d23339a"),
    ],
}
# By the number of documents, then by the position of the one that contains the answer.
_MDQA = {
    10: {
        0: "eff71009ef7056aae77733d6ee8cf4614f63756e",
        4: "bc6f62ddde818de432101f442e1bad2d6ff7eb28",
        9: "155bc34b092cf409338892670a78469b5b49c8fa",
    },
    20: {
        0: "19d062a7c970798aa44f47b708d449ee736c046a",
        4: "dfc3390cf412688c89cbdf3fe94d9ea91a2a6531",
        9: "3da78e8cd44e269eb6c30a1d72d8ed00ac88df45",
        14: "a44fb5b01239d9efe844db2ccd2b00266ec4df51",
        19: "d5dbd5d6ef8a2e1718d11577bbbce836eb3e883b",
    },
    30: {
        0: "a99c95443cf161e1b2f5310bcb47256de1dbd403",
        4: "9ec47860d4a72de6567d0afcbb9a2c3abd812871",
        9: "9599f9270e8af3b9d21e2253bc773bddf59993c1",
        14: "17358fd79fe06a5dcea76d3787676993ae97ab91",
        19: "fbea0d0ef2c4e6b83c5dd58673e9ec016f613925",
        24: "50ee4e42f3c445267c8c2379896d64107fe3c14b",
        29: "80ecfede52e9f45868d432e21506ab9c06e08e23",
    },
}
_TOEFL = Pinned(f"{LEVAL}/tpo.jsonl", "10471279350956d06d3b20203550afe3a346d025", "leval_tpo")
_QUALITY = Pinned(f"{LEVAL}/quality.jsonl", "7c41a63c96b80085d2fc049ebd35bf454cd8cbca", "leval_quality")
_ORACLE = Pinned(
    f"{MIDDLE}/nq-open-oracle.jsonl.gz",
    "9e0e498f7feaca12e5ff1f40526ed7f7a6d9b7d9",
    "nq_open_oracle",
    content="82679aee58a66cf9c19ee6beb1c203b801cb60c1",
)


def _mdqa(documents: int) -> Task:
    stem = f"{MIDDLE}/{documents}_total_documents/nq-open-{documents}_total_documents_gold_at"
    files = (Pinned(f"{stem}_{at}.jsonl.gz", blob, gold_position=at) for at, blob in _MDQA[documents].items())
    return Task(f"mdqa_{documents}", "mdqa", tuple(files))


TASKS = {
    task.name: task
    for task in [
        *(
            Task(name, "few-shot", (Pinned(f"{FOUNDRY}/{folder}/{name}.jsonl", blob),), shots, cue)
            for (_, folder), rows in _FEW_SHOT.items()
            for name, shots, cue, blob in rows
        ),
        *map(_mdqa, _MDQA),
        Task("mdqa_oracle", "mdqa", (_ORACLE,)),
        Task("toefl", "leval", (_TOEFL,)),
        Task("quality", "leval", (_QUALITY,)),
        Task("passkey", "passkey"),
        Task("ruler", "ruler"),
        Task("context_gain", "context-gain"),
        Task("copy", "copy"),
        Task("held_out", "held-out"),
    ]
}

# Each is the plain mean of its members, which are tasks or earlier means.
MEANS = {
    **{group: [row[0] for row in rows] for (group, _), rows in _FEW_SHOT.items()},
    "regular": [row[0] for rows in _FEW_SHOT.values() for row in rows],
    "mdqa": [f"mdqa_{documents}" for documents in _MDQA],
    "long": ["mdqa", "toefl", "quality"],
}


def weights(name: str) -> dict[str, float]:
    """The tasks that a name stands for, with the weight of each in its score."""
    if name not in MEANS:
        return {name: 1.0}
    members = MEANS[name]
    return {task: weight / len(members) for member in members for task, weight in weights(member).items()}
