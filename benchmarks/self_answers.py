"""Writes a model's own answers to varied prompts, as conversations. Needs transformers.

    python benchmarks/self_answers.py MODEL FOLDER

The answers are sampled at temperature 1, so that they follow the model's own distribution. Those that do not end within
NEW_TOKENS are dropped. No topic is shared between train.jsonl, dev.jsonl and test.jsonl.
"""

import json
import random
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NEW_TOKENS, BATCH, TASKS_PER_TOPIC = 64, 128, 8
TASKS = (
    "Describe {} in one sentence.",
    "Tell me one fact about {}. Keep it short.",
    "Write a one-line slogan about {}.",
    "Suggest a title for a book about {}.",
    "Ask me one question about {}.",
    "Why do people care about {}? Answer briefly.",
    "Give me three words that go with {}.",
    "Rewrite this more politely: Stop talking about {}.",
    "Fix the grammar: She have wrote two essay about {}.",
    "Is this positive or negative? I am so tired of {}.",
    "Hi! I have been thinking about {} all day.",
    "Explain {} to a child, in a single short sentence.",
    "Write a short text message that invites a friend to a talk on {}.",
    "Make this more formal: I reckon {} can be pretty cool.",
    "What should I learn first about {}? One short tip, please.",
    "Which school subject covers {}?",
)
TOPICS = """volcanoes, jazz, coffee, chess, bees, the moon, sailing, ancient Rome, gardening, electricity, football,
sleep, poetry, trains, whales, bread, deserts, photography, taxes, vaccines, castles, rain, bicycles, opera, dinosaurs,
recycling, tea, elections, camping, gravity, painting, rivers, cats, banking, yoga, the Arctic, movies, fractions,
forests, weddings, robots, cheese, earthquakes, libraries, swimming, Japan, mushrooms, bridges, dreams, airplanes, the
violin, farming, friendship, comets, knitting, Egypt, spiders, chocolate, maps, marathons, glaciers, newspapers, horses,
pottery, batteries, birthdays, islands, dancing, owls, inflation, soup, museums, lightning, tennis, Brazil, clocks,
coral reefs, homework, perfume, caves, pirates, vitamins, snow, theatre, magnets, fishing, the Olympics, apples,
satellites, shoes, languages, penguins, mountains, board games, solar power, dentists"""


def main(name: str, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    rng, topics = random.Random(0), " ".join(TOPICS.split()).split(", ")
    torch.manual_seed(0)
    splits = ["train", "train", "dev", "train", "test", "train", "train", "test"]
    prompts = [
        (splits[number % len(splits)], [{"role": "user", "content": task.format(topic)}])
        for number, topic in enumerate(topics)
        for task in rng.sample(TASKS, TASKS_PER_TOPIC)
    ]
    lines: dict[str, list[str]] = {split: [] for split in splits}
    for start in range(0, len(prompts), BATCH):
        batch = prompts[start : start + BATCH]
        inputs = tokenizer.apply_chat_template(
            [messages for _, messages in batch], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        outputs = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=True, top_k=0)
        for (split, messages), ids in zip(batch, outputs[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
            if tokenizer.eos_token_id in ids and (answer := tokenizer.decode(ids, skip_special_tokens=True)).strip():
                lines[split].append(json.dumps({"messages": [*messages, {"role": "assistant", "content": answer}]}))
        print({split: len(kept) for split, kept in lines.items()}, "of", start + len(batch), flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    for split, kept in lines.items():
        (folder / f"{split}.jsonl").write_text("".join(line + "\n" for line in kept))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
