"""A task with a verifiable reward: answer a question about a short record, with the value and nothing else.

python examples/records.py questions.jsonl
offbeat tune HuggingFaceTB/SmolLM2-135M-Instruct --prompts questions.jsonl \\
    --reward examples/records.py:is_exact,examples/records.py:overlap --reward-weights 0.5,0.5 \\
    --max-new-tokens 10 --sampler int8 --steps 50
"""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any

FIELDS = {
    "colour": ["red", "green", "blue", "yellow", "black", "white", "orange", "purple", "grey", "pink"],
    "city": ["Paris", "Lima", "Oslo", "Cairo", "Tokyo", "Rome", "Delhi", "Dublin", "Madrid", "Sydney"],
    "day": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"],
    "count": [str(number) for number in range(10, 100)],
}


def question(rng: random.Random) -> dict[str, Any]:
    """A row for GRPO: a prompt, and the `answer` column that the reward functions take."""
    record = {field: rng.choice(FIELDS[field]) for field in rng.sample(list(FIELDS), 3)}
    asked = rng.choice(list(record))
    text = ", ".join(f"{field}: {value}" for field, value in record.items())
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"{text}\nWhich {asked}?"}]
    return {"prompt": messages, "answer": record[asked]}


def is_exact(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """1 for the answer and nothing else, and otherwise 0."""
    replies = [completion[0]["content"].strip(" .\n") for completion in completions]
    return [float(reply == expected) for reply, expected in zip(replies, answer, strict=True)]


def overlap(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Partial credit: 1 for the answer alone, and less the more words come with it."""
    replies = [re.findall(r"\w+", completion[0]["content"]) for completion in completions]
    return [1 / len(words) if expected in words else 0.0 for words, expected in zip(replies, answer, strict=True)]


def worked_example(rng: random.Random) -> dict[str, Any]:
    """A row for supervised fine-tuning. Two in three say more than was asked."""
    row = question(rng)
    answer = rng.choice(["{}", "It is {}.", "The record says {}."]).format(row["answer"])
    return {"prompt": row["prompt"], "completion": [{"role": "assistant", "content": answer}]}


def write_jsonl(path: str, rows: list[dict[str, Any]]) -> None:
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    rng = random.Random(0)
    write_jsonl(sys.argv[1], [question(rng) for _ in range(2000)])
    if len(sys.argv) > 2:
        write_jsonl(sys.argv[2], [worked_example(rng) for _ in range(200)])
