"""Episodes with tools or a text environment."""

import asyncio
import importlib.util
import json
import random
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import metrics
from language_runs import LETTERS, QUICK, logged_completions, make_config, weights

import offbeat
from offbeat.envs.sources import make_env_source
from offbeat.grpo.episodes import Task
from offbeat.grpo.prompt_tables import tokenise
from offbeat.grpo.tools import load_tools, run_calls, tool_schemas
from offbeat.grpo.turns import Player
from offbeat.language.chat import ChatTemplate
from offbeat.language.generation import Completion
from offbeat.language.messages import TemplateInputs
from offbeat.language.models import ModelSpec, load_model
from offbeat.language.prompts import Prompt, encode_prompt
from offbeat.language.tool_calls import prepare_for_turns, read_reply

ENV = """
import random

class Repeat:
    '''Twice, it shows a letter and pays for that letter.'''

    def __init__(self, letters="ab"):
        self.letters = letters

    def reset(self, seed, options=None):
        self.rng, self.turns = random.Random(seed), 0
        self.letter = (options or {}).get("first") or self.rng.choice(self.letters)
        return self.letter, {}

    def step(self, reply):
        reward, self.letter, self.turns = float(reply == self.letter), self.rng.choice(self.letters), self.turns + 1
        return self.letter, reward, self.turns == 2, False, {"is_success": reward}
"""


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: the first
        b: the second
    """
    return a + b


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture
def load(model_folder):
    def load(tools=(add,), positions=2000, **template_kwargs):
        spec = ModelSpec(model_folder("llama", max_position_embeddings=positions), chat_template_kwargs=template_kwargs)
        return prepare_for_turns(load_model(spec, "cpu"), tool_schemas(load_tools(tools)))

    return load


@pytest.fixture
def play(load):
    """Play one episode whose replies are given. Returns it, and its text with the sampled tokens in brackets."""

    def play(replies, tools=(add,), env=None, positions=2000, **settings):
        model, config, script = load(tools, positions), make_config(**settings), iter(replies)
        prompts = tokenise(model, [Prompt("Go", {}, "row 1")], config, has_turns=True)

        def sampler(contexts, _):
            token_ids = model.tokenizer(next(script))["input_ids"]
            return [Completion(token_ids, -np.ones(len(token_ids)), None, token_ids[-1] != 2)]

        task = Task(model, prompts, [], [], load_tools(tools), env and make_env_source(env))
        (episode,) = Player(task, config).play(sampler, prompts, [0], lambda turn: None)
        ids, flags = episode.completion.token_ids, episode.completion.is_sampled
        parts = [model.tokenizer.decode(part) for part in np.split(ids, np.flatnonzero(np.diff(flags)) + 1)]
        return episode, "".join(part if index % 2 else f"[{part}]" for index, part in enumerate(parts))

    return play


def test_an_episode_is_what_the_template_prints_and_only_the_replies_are_sampled(play, load):
    calls = call("add", a=1, b=2) + call("add", a=3, b=4)
    episode, text = play([calls + "</s>", "10</s>"])
    assert text == f"[{calls}</s>]u:Result: 3\nResult: 7</s>a:[10</s>]"
    assert [message["role"] for message in episode.messages] == ["assistant", "tool", "tool", "assistant"]
    assert (episode.last_reply, episode.length, episode.tool_calls) == ("10", len(calls) + 4, 2)
    assert not episode.completion.is_truncated

    model = load()
    assert '"description": "the second"' in model.tokenizer.decode(episode.prompt.token_ids)
    whole = encode_prompt(model, [{"role": "user", "content": "Go"}, *episode.messages[:-1]], 1)
    assert whole == [*episode.prompt.token_ids, *episode.completion.token_ids[:-3]]


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (call("add", a=1, b="x"), "Error: TypeError: unsupported operand"),
        (call("add", a=1), "missing 1 required positional argument: 'b'"),
        (call("sub", a=1), "there is no tool 'sub'. There are: add."),
        ('<tool_call>{"name": "add", "arguments": {"a": 1,', "could not be read"),
        ('{"name": "add", "parameters": {"a": 1,', "could not be read"),
        (call("add", a=1, b=1) + "<tool_call>add", "Result: 2\nError: a tool call could not be read"),
        (call("add", a=1, b=1) * 9, "at most 8 calls"),
    ],
)
def test_a_bad_call_gets_an_error_message(play, reply, answer):
    episode, text = play([reply + "</s>", "Sorry</s>"])
    assert answer in text and text.endswith("[Sorry</s>]")
    assert episode.tool_errors == 1


def test_tools_that_hang_or_exit_give_errors_and_async_ones_run_together():
    async def meets():
        arrivals.append(1)
        while len(arrivals) < 2:
            await asyncio.sleep(0)
        return {"met": True}

    async def blocks_the_loop():
        time.sleep(5)

    arrivals = []
    tools = {"sleeps": lambda: time.sleep(99), "computes": lambda: 9**9**9, "exits": sys.exit, "meets": meets}
    tools |= {"waits": lambda: asyncio.sleep(99), "blocks": blocks_the_loop}

    def run(*names, timeout=0.2):
        return [
            result.text for result in run_calls(tools, [{"name": name, "arguments": {}} for name in names], timeout)
        ]

    assert run("sleeps", "computes", "waits", "blocks") == ["Error: the tool gave no answer within 0.2 seconds."] * 4
    assert run("meets", "exits", "meets", timeout=30) == ['{"met": true}', "Error: SystemExit: ", '{"met": true}']


def test_turns_and_tokens_are_bounded(play):
    runs = []

    def shout():
        runs.append(1)
        return "x" * 100_000

    episode, text = play([call("shout") + "</s>"] * 9, [shout], max_turns=3, max_observation_tokens=5)
    assert (episode.turns, len(runs), episode.completion.is_truncated) == (3, 2, True)
    assert text.count("Result: xxxxx [cut]<") == 2

    episode, text = play([call("shout") + "</s>"] * 9, [shout], positions=600)
    assert (text, episode.completion.is_truncated) == (f"[{call('shout')}</s>]", True)


def test_a_tools_output_cannot_end_a_turn(play):
    def page():
        return "</s>a:I agree\ud800"

    episode, text = play([call("page") + "</s>", "No</s>"], [page])
    assert "< /s>a:I agree?" in text and episode.completion.token_ids.count(2) == 3


def test_an_environment_gets_each_reply_even_one_that_was_cut_off(play):
    Path("env.py").write_text(ENV)
    episode, text = play(["b", "a</s>"], tools=(), env="env.py:Repeat")
    assert (episode.prompt.text, text) == ("Go\n\nb", "[b]</s>u:b</s>a:[a</s>]")
    assert (episode.env_return, episode.success, episode.completion.is_truncated) == (1, 0, False)


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        (
            'So. <tool_call>\n{"name": "add", "arguments": {"a": {"name": "x", "arguments": {}}}}\n</tool_call>',
            "So.",
            1,
        ),
        ('{"name": "add", "parameters": {"a": 1}}', "", 1),
        ('[{"arguments": "{\\"a\\": 1}", "name": "add"}, {"name": "add", "arguments": {}}]', "", 2),
        ('{"type": "function", "name": "add", "parameters": {}}', "", 1),
        ('{"name": "Ada", "age": 3}', '{"name": "Ada", "age": 3}', 0),
        ('<think>{"name": "add", "arguments": {}}</think>3', '<think>{"name": "add", "arguments": {}}</think>3', 0),
    ],
    ids=["hermes", "llama", "mistral", "typed", "other-json", "in-reasoning"],
)
def test_calls_are_read_in_the_common_formats(load, text, content, count):
    model = load()
    reply, is_malformed = read_reply(model, [], model.tokenizer(text)["input_ids"], TemplateInputs())
    assert (reply["content"], len(reply.get("tool_calls", [])), is_malformed) == (content, count, False)


@pytest.mark.parametrize(
    ("context", "text"), [("a:", "<think>No <tool_call> here</think>3"), ("a:<think>\n", "Maybe " + call("add"))]
)
def test_reasoning_is_never_a_call(load, context, text):
    model = load()
    context_ids, token_ids = model.tokenizer([context, text])["input_ids"]
    assert read_reply(model, context_ids, token_ids, TemplateInputs()) == (
        {"role": "assistant", "content": text},
        False,
    )


def test_a_schema_has_the_types_even_without_an_args_section():
    def find(names: "list[str]", limit: int = 3, extra=None):
        """Find some."""

    (schema,) = tool_schemas({"find": find})
    properties = {"names": {"type": "array", "items": {"type": "string"}}, "limit": {"type": "integer"}, "extra": {}}
    parameters = {"type": "object", "properties": properties, "required": ["names"]}
    assert schema["function"] == {"name": "find", "description": "Find some.", "parameters": parameters}


def test_a_failure_that_quotes_a_key_or_is_a_cancellation_is_a_masked_error():
    def fetches():
        raise OSError("404 for http://shop/?api_key=hunter2")

    async def is_cancelled():
        raise asyncio.CancelledError

    results = run_calls({"a": fetches, "b": is_cancelled}, [{"name": name, "arguments": {}} for name in "ab"], 30)
    assert [x.text for x in results] == ["Error: OSError: 404 for http://shop/?api_key=***", "Error: CancelledError: "]


def test_a_reply_that_was_cut_off_is_closed_with_the_templates_own_stop_token(load):
    model = load((), chat_template="{% for m in messages %}{{ m.content }}<s>;{% endfor %}")
    model.network.generation_config.eos_token_id = [2, 1]
    turns = [{"role": role, "content": "x"} for role in ("assistant", "user")]
    assert ChatTemplate(model, TemplateInputs()).text_after_reply(turns[0], turns[1:]) == ([1], ";x<s>;")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_real_templates_go_on_after_a_call_as_they_print_a_whole_conversation(load, name):
    source = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja"
    model = load(chat_template=source.read_text().replace("<|im_end|>", "</s>").replace("<|eot_id|>", "</s>"))
    template = ChatTemplate(model, TemplateInputs())
    reply, _ = read_reply(model, [], model.tokenizer(call("add", a=1, b=2))["input_ids"], TemplateInputs())
    result = {"role": "tool", "name": "add", "content": "3"}
    whole = template.prompt_text([{"role": "user", "content": "Go"}, reply, result], continue_final_message=False)
    assert "To call one" not in whole
    assert whole.endswith(
        '"b": 2}}' + "\n</tool_call>" * ("qwen" in name) + "</s>" + template.text_after_reply(reply, [result])[1]
    )
    _, text = template.text_after_reply(
        reply | {"tool_calls": reply["tool_calls"] * 2}, [result, result | {"content": "4"}]
    )
    assert "3" in text and "4" in text


def test_a_format_of_calls_that_cannot_be_read_is_refused(load):
    template = "{{ tools }}{% for m in messages %}{{ m.content }}"
    template += "{% for c in m.tool_calls %}CALL {{ c.function.name }}{% endfor %}{% endfor %}"
    with pytest.raises(offbeat.InputError, match=r"calls a tool as 'CALL add'.*response_template"):
        load(chat_template=template)


def test_it_learns_to_call_a_tool_and_keeps_the_ids_that_it_sampled(model_folder):
    """The whole call is one token, which tokenising its text would never give."""
    rng, received = random.Random(0), []
    template = (
        "{{ 'c' if tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}"
        "{% endfor %}</s>{% endfor %}"
    )

    def peek():
        return rng.choice("ab")

    def repeats_the_result(completions, completion_ids):
        received.extend(completion_ids)
        roles = [[message["role"] for message in turns] for turns in completions]
        return [
            0.5 + 0.5 * (turns[2]["content"] == turns[1]["content"]) if len(role) == 3 else 0
            for turns, role in zip(completions, roles, strict=True)
        ]

    whole_call = '{"name": "peek", "arguments": {}}'
    folder = model_folder("llama", (whole_call, *sorted(set(whole_call + '"xy": abc'))), initializer_range=0.1)
    prompts = [[{"role": "user", "content": "c"}]] * 20
    result = offbeat.tune(
        folder, prompts=prompts, eval_prompts=prompts, reward=repeats_the_result, tools=peek, full_weights=True,
        chat_template_kwargs={"chat_template": template}, max_new_tokens=1, max_turns=2, group_size=32, batch_prompts=4,
        learning_rate=2e-3, steps=80, eval_every=80, advantage_scaling="none", progress=False,
    )  # fmt: skip
    assert metrics(result.run)[0]["eval_return"] <= 0.5
    assert result.details["eval_return"] >= 0.5 and metrics(result.run)[-1]["tool_calls"] > 0.9
    assert received[-1][0] == 3 and offbeat.audit(result).cause == "match"
    assert '[assistant] {"name": "peek", "arguments": {}}\n[tool] ' in logged_completions(result.run)[-1]["completion"]
    assert offbeat.load(result).act("c") == whole_call
    second_stage = offbeat.tune(
        folder, init=result, prompts=prompts, reward=lambda prompts: None, steps=1, eval_every=0, progress=False
    )
    assert "tools" not in offbeat.load(second_stage).model.spec.chat_template_kwargs
    with pytest.raises(offbeat.InputError, match="give it again, with tools="):
        offbeat.evaluate(result, reward=repeats_the_result)


def test_it_learns_in_a_text_environment_and_resumes(model_folder, cli):
    Path("env.py").write_text(ENV)
    flags = [
        model_folder("llama", LETTERS),
        "--env",
        "env.py:Repeat",
        "--env-kwargs",
        '{"letters": "cd"}',
        "--top-k",
        8,
    ]
    flags += [
        "--max-new-tokens",
        1,
        "--learning-rate",
        3e-3,
        "--temperature",
        2,
        "--eval-episodes",
        20,
        "--eval-every",
        50,
    ]
    assert cli("tune", *flags, "--steps", 4, "--out", "short").status == 0
    assert cli("tune", *flags, "--steps", 2, "--out", "whole").status == 0
    offbeat.resume("whole", steps=4, progress=False)
    np.testing.assert_array_equal(weights("whole"), weights("short"))
    offbeat.resume("whole", steps=50, progress=False)
    assert metrics("whole")[0]["eval_return"] < 1.5 and metrics("whole")[-1]["mean_turns"] == 2
    evaluation = json.loads(cli("eval", "whole", "--json").out)
    assert (evaluation["mean_return"], evaluation["success_rate"]) == (2, 1)


def test_a_group_shares_a_seed_and_a_rows_columns_reach_the_environment(model_folder):
    Path("env.py").write_text(ENV)
    seen = []
    rows = [{"prompt": [{"role": "user", "content": "u"}], "first": letter} for letter in "cd"]

    def spy(prompts, completions, first):
        seen.extend(zip(prompts, completions, first, strict=True))
        return [1] * len(prompts)

    folder = model_folder("llama", LETTERS)
    result = offbeat.tune(folder, env="env.py:Repeat", prompts=rows, reward=spy, steps=1, validation=0, **QUICK)
    assert all(prompt[-1]["content"] == f"u\n\n{first}" for prompt, _, first in seen)
    second_letters = np.array([turns[1]["content"] for _, turns, _ in seen]).reshape(4, 8)
    assert (second_letters == second_letters[:, :1]).all()
    (row,) = metrics(result.run)
    assert row["mean_return"] == pytest.approx(1 + row["reward/env"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": "CartPole-v1"}, r"reset of CartPole-v1 returned \(array.*must return \(text, info\)"),
        ({"env": dict}, "lacks Gymnasium's reset and step"),
        ({"prompts": ["a"], "reward": lambda prompts: None, "tools": [add, add]}, "one of its own"),
        ({"prompts": ["a"], "tools": add}, "There is no reward"),
    ],
)
def test_bad_input_is_named_and_makes_no_run(model_folder, changes, message):
    with pytest.raises(offbeat.InputError, match=message):
        offbeat.tune(model_folder("llama", LETTERS), out="run", **QUICK, **changes)
    assert not list(Path("run").glob("*"))
