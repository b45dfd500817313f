"""A task that needs a tool: say how many of an item are in stock, which only the tool knows.

The tool finds an item only by its name in the catalogue, colour first, which is not how the questions put it.

python examples/stock.py stock.jsonl
offbeat tune HuggingFaceTB/SmolLM2-135M-Instruct --prompts stock.jsonl --tools examples/stock.py:stock \\
    --reward examples/stock.py:is_right,examples/stock.py:looked_it_up --reward-weights 0.8,0.2 \\
    --max-new-tokens 32 --max-turns 2 --batch-prompts 4 --learning-rate 2e-4 \\
    --eval-episodes 40 --eval-every 5 --steps 20
"""

import itertools
import json
import random
import sys
import zlib
from pathlib import Path
from typing import Any

COLOURS = ("red", "green", "blue", "yellow", "black", "white", "orange", "purple", "grey", "pink", "brown", "silver")
GOODS = (
    *("cups", "pens", "hats", "socks", "lamps", "chairs", "bags", "boxes", "plates", "bowls", "shoes", "coats"),
    *("towels", "kites", "balls", "bottles", "gloves", "shirts", "belts", "clocks", "mugs", "rugs", "ropes", "tents"),
    *("bikes", "bells", "cards", "doors", "flags", "forks", "jars", "keys", "masks", "pans", "rings", "tiles"),
)
ITEMS = {f"{colour} {goods}" for colour in COLOURS for goods in GOODS}
QUESTIONS = ("Any {goods} in {colour}?", "Any {goods}, {colour}?", "Any {goods} ({colour})?")


def stock(item: str) -> int:
    """Count an item."""
    if item not in ITEMS:
        raise ValueError("no such item")
    return 10 + zlib.crc32(item.encode()) % 90


def question(colour: str, goods: str, rng: random.Random) -> dict[str, Any]:
    """A row for GRPO. The model was never trained to call tools, so the prompt shows it one call."""
    call = {"type": "function", "function": {"name": "stock", "arguments": {"item": "gold pins"}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Any gold pins?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "7"},
        {"role": "assistant", "content": "7"},
        {"role": "user", "content": rng.choice(QUESTIONS).format(colour=colour, goods=goods)},
    ]
    return {"prompt": messages, "item": f"{colour} {goods}"}


def is_right(completions: list[Any], item: list[str], **_: Any) -> list[float]:
    """1 if the last reply is the count and nothing else, and otherwise 0."""
    replies = [turns[-1]["content"].strip(" .\n") for turns in completions]
    return [float(reply == str(stock(name))) for reply, name in zip(replies, item, strict=True)]


def looked_it_up(completions: list[Any], item: list[str], **_: Any) -> list[float]:
    """Partial credit: 1 if a tool gave the count, and half for any other call."""
    results = [[turn["content"] for turn in turns if turn["role"] == "tool"] for turns in completions]
    return [1.0 if str(stock(name)) in given else 0.5 * bool(given) for given, name in zip(results, item, strict=True)]


def questions() -> list[dict[str, Any]]:
    """One for each item, so that the held-out items are new."""
    rng = random.Random(0)
    return [question(colour, goods, rng) for colour, goods in itertools.product(COLOURS, GOODS)]


if __name__ == "__main__":
    Path(sys.argv[1]).write_text("".join(json.dumps(row) + "\n" for row in questions()))
