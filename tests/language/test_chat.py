"""What the model reads and is taught, for chat data as people save it. Each expected text is written out by hand."""

import csv
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import metrics

import offbeat
from offbeat.grpo import scoring
from offbeat.language import generation
from offbeat.language.models import Recipe, open_model
from offbeat.language.prompts import read_prompts, tokenised
from offbeat.sft.config import ExampleConfig
from offbeat.sft.examples import read_examples

TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for message in messages %}{{ message.role[0] }}:"
    "{% if message.reasoning_content %}({{ message.reasoning_content }}){% endif %}{{ message.content | trim }}"
    "{% for call in message.tool_calls %}!{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "</s>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% if enable_thinking is false %}(){% endif %}{% endif %}"
)
WITHOUT_TOOLS = TEMPLATE.replace("message.tool_calls", "[]").replace("tools or []", "[]")
TOOLS = [{"type": "function", "function": {"name": "add"}}]
QUESTION = {"role": "user", "content": "q"}
TUNE = {"steps": 1, "batch_prompts": 1, "group_size": 2, "max_new_tokens": 3, "progress": False}


def reply(content=None, arguments=None, **more):
    calls = [{"type": "function", "function": {"name": "add", "arguments": arguments}}]
    return {"role": "assistant", "content": content, **({"tool_calls": calls} if arguments else {}), **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.fixture
def with_template(folder_of):
    def make(template=TEMPLATE, **tokenizer_settings):
        folder = shutil.copytree(folder_of("llama"), Path("model").resolve(), dirs_exist_ok=True)
        (folder / "chat_template.jinja").write_text(template)
        settings = folder / "tokenizer_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | tokenizer_settings))
        return str(folder)

    return make


@pytest.fixture
def taught(with_template):
    """The prompt and the target of each row of a clone."""

    def read(rows, template=TEMPLATE, **kwargs):
        model = open_model(Recipe(with_template(template), chat_template_kwargs=kwargs), "cpu")
        examples = read_examples([rows], ExampleConfig(validation=0), model)
        return [(model.tokenizer.decode(row.ids), model.tokenizer.decode(row.target)) for row in examples.rows]

    return read


@pytest.fixture
def prompts_read(monkeypatch):
    """The ids of each prompt that is answered in an evaluation or by `act`."""
    seen, sample = [], generation.sample
    monkeypatch.setattr(generation, "sample", lambda *given: seen.extend(given[1]) or sample(*given))
    return seen


@pytest.mark.parametrize(
    ("last", "target"),
    [
        (reply("r"), "r</s>"),
        (reply("", {"x": 1}), '!add{"x": 1}</s>'),
        (reply(None, {"x": None}), '!add{"x": null}</s>'),
        (reply(None, '{"x":1}'), '!add{"x": 1}</s>'),
        (reply("r", reasoning_content="why"), "(why)r</s>"),
        (reply(parts("r", "s"), tool_calls=None), "rs</s>"),
        (reply("r</s>s"), "r</s>s</s>"),
    ],
)
def test_the_target_is_the_whole_turn_as_the_template_prints_it(taught, last, target):
    expected = [("[add]u:q</s>\na:", target)]
    assert taught([{"messages": [QUESTION, last], "tools": TOOLS}]) == expected
    assert taught([{"prompt": [QUESTION], "completion": [last], "tools": json.dumps(TOOLS)}]) == expected


def test_every_format_of_table_teaches_the_same(taught):
    rows = [
        {"messages": [QUESTION, reply("r")], "tools": None},
        {"messages": [QUESTION, reply(None, {"x": 1})], "tools": TOOLS},
        {"messages": [QUESTION, reply(None, {"y": 2}), {"role": "tool", "content": "3"}, reply("s")], "tools": TOOLS},
    ]
    Path("rows.jsonl").write_text("\n".join(json.dumps({k: v for k, v in row.items() if v}) for row in rows))
    pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    with Path("rows.csv").open("w", newline="") as file:
        cells = [[json.dumps(cell) if cell else "" for cell in row.values()] for row in rows]
        csv.writer(file).writerows([["Messages", "Tools"], *cells])
    for name in ("rows.jsonl", "rows.parquet", "rows.csv"):
        assert taught(Path(name)) == [
            ("u:q</s>\na:", "r</s>"),
            ("[add]u:q</s>\na:", '!add{"x": 1}</s>'),
            ('[add]u:q</s>\na:!add{"y": 2}</s>\nt:3</s>\na:', "s</s>"),
        ], name


def test_a_template_that_adds_strings_gets_no_null_and_its_arguments_as_text(taught):
    template = TEMPLATE.replace("message.content | trim", "'' + message.content")
    template = template.replace("call.function.arguments | tojson", "'' + call.function.arguments")
    assert taught([{"messages": [QUESTION, reply(None, {"x": 1})]}], template)[0][1] == '!add{"x": 1}</s>'


def test_the_prompt_is_what_the_model_will_be_asked_with_whatever_a_finished_turn_starts_with(taught):
    rows = [{"messages": [QUESTION, reply(None, {"x": 1})]}]
    assert taught(rows, enable_thinking=False) == [("u:q</s>\na:()", '!add{"x": 1}</s>')]
    assert taught([rows[0] | {"chat_template_kwargs": {"enable_thinking": False}}])[0][0] == "u:q</s>\na:()"
    with pytest.raises(offbeat.InputError, match=r"row 1: .* --chat-template-kwargs that fit the data"):
        taught([{"messages": [QUESTION, reply("r", reasoning_content="why")]}], enable_thinking=False)


def test_reasoning_in_the_content_is_kept_where_the_template_cuts_it_from_finished_turns(taught):
    template = TEMPLATE.replace("message.content | trim", "message.content.split('</think>')[-1]")
    assert taught([{"messages": [QUESTION, reply("<think>why</think>r")]}], template)[0][1] == "<think>why</think>r</s>"


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"messages": [QUESTION, reply("", {"x": 1})]}, WITHOUT_TOOLS, "leaves out the reply's tool_calls"),
        ({"messages": [QUESTION, reply("", {"x": 1}), QUESTION, reply("r")]}, WITHOUT_TOOLS, "messages' tool_calls"),
        ({"messages": [QUESTION, reply("", thinking="why")]}, TEMPLATE.replace("reasoning_", "x"), "only reasoning"),
        ({"messages": [QUESTION, reply("r")]}, TEMPLATE.replace("content | trim", "text"), "the user's messages"),
        ({"messages": [QUESTION, reply(None)]}, TEMPLATE, "each have a role and content"),
        ({"messages": [QUESTION, reply("r", tool_calls=[1])]}, TEMPLATE, "must be a list of objects"),
        ({"messages": [QUESTION, reply("r")], "tools": "hammer"}, TEMPLATE, "list of JSON schemas"),
        ({"prompt": "q", "completion": [reply("", {"x": 1})]}, TEMPLATE, "only a chat template can print"),
        ({"messages": [QUESTION, reply([{"type": "image"}])]}, TEMPLATE, "a part of type 'image'"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_a_row_that_would_lose_something_is_refused_with_its_line(taught, row, template, message):
    with pytest.raises(offbeat.InputError, match=f"row 1: .*{message}"):
        taught([row], template)


def test_tools_that_the_template_has_no_place_for_are_noticed(taught):
    with pytest.warns(UserWarning, match="leaves out `tools`"):
        taught([{"messages": [QUESTION, reply("r")], "tools": TOOLS}], WITHOUT_TOOLS)


@pytest.mark.parametrize(
    ("printing", "expected"),
    [
        ("{{ message.content | trim }}", "ab"),
        ("{{ '' + message.content }}", "ab"),
        ("{{ message.content if message.content is string }}", "ab"),
        ("{% for part in message.content %}<{{ part.text }}>{% endfor %}", "<a><b>"),
    ],
)
def test_text_parts_are_joined_unless_the_template_reads_parts(with_template, printing, expected):
    model = open_model(Recipe(with_template(TEMPLATE.replace("{{ message.content | trim }}", printing))), "cpu")
    (prompt,) = tokenised(model, read_prompts([{"prompt": [QUESTION | {"content": parts("a", "b")}]}]), 1)
    assert model.tokenizer.decode(prompt.ids) == f"u:{expected}</s>\na:"


def test_a_prompt_with_a_picture_is_refused_with_its_line(with_template):
    picture = QUESTION | {"content": [*parts("a"), {"type": "image_url", "image_url": {"url": "a.png"}}]}
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": [turn]}) + "\n" for turn in (QUESTION, picture)))
    with pytest.raises(offbeat.InputError, match=r"line 2: .* part of type 'image_url'"):
        offbeat.tune(with_template(), prompts="prompts.jsonl", reward=lambda completions: None, **TUNE)


def test_tools_and_template_kwargs_hold_from_the_clone_through_tuning_to_eval_and_act(with_template, prompts_read, cli):
    model, history = with_template(), [QUESTION, reply(None, {"x": 1}), {"role": "tool", "content": {"sum": 1}}]
    Path("rewards.py").write_text("def length(completion_ids):\n    return list(map(sum, completion_ids))")
    Path("rows.jsonl").write_text(json.dumps({"messages": [*history, reply("r")], "tools": TOOLS}))
    kwargs = ["--chat-template-kwargs", '{"enable_thinking": false}']
    assert cli("clone", "rows.jsonl", "--model", model, *kwargs, "--steps", 1, "--out", "clone").status == 0
    files = {"prompts": "rows.jsonl", "eval_prompts": "rows.jsonl", "reward": "rewards.py:length"}
    result = offbeat.tune(model, init="clone", **files, **TUNE)
    offbeat.resume(result, steps=2, progress=False)
    offbeat.evaluate(result)
    for run in ("clone", result):
        (policy := offbeat.load(run)).act(history, tools=TOOLS)
    texts = list(map(policy.model.tokenizer.decode, prompts_read))
    assert texts == ['[add]u:q</s>\na:!add{"x": 1}</s>\nt:{"sum": 1}</s>\na:()'] * 6


def test_template_kwargs_that_would_do_nothing_or_break_rendering_are_named(with_template):
    common = {"prompts": [[QUESTION]], "reward": lambda completions: [0, 1], "validation": 0, **TUNE}
    with pytest.warns(UserWarning, match="never reads 'enable_thinkng'"):
        offbeat.tune(with_template(), chat_template_kwargs={"enable_thinkng": False}, **common)
    with pytest.raises(offbeat.InputError, match="'add_generation_prompt', which offbeat sets itself"):
        offbeat.tune(with_template(), chat_template_kwargs={"add_generation_prompt": False}, **common)


def test_a_run_that_began_without_its_tools_goes_on_as_it_began(with_template, prompts_read):
    model, rows = with_template(), [{"prompt": [QUESTION], "completion": [reply("r")]}]
    Path("rows.jsonl").write_text(json.dumps(rows[0]))
    common = {
        "prompts": "rows.jsonl",
        "eval_prompts": "rows.jsonl",
        "reward": lambda completions: [1] * len(completions),
    }
    runs = [offbeat.clone("rows.jsonl", model=model, steps=1, progress=False), offbeat.tune(model, **common, **TUNE)]
    # Format 1 read this file as the one above is read today, and its records lack the key.
    Path("rows.jsonl").write_text(json.dumps(rows[0] | {"completion": [reply("r", {"x": 1})], "tools": TOOLS}))
    for result, changes in zip(runs, ({}, {"reward": common["reward"]}), strict=True):
        with pytest.raises(offbeat.InputError, match="changed since"):
            offbeat.resume(result, steps=2, **changes)
        record = json.loads((result.run / "config.json").read_text())
        del record["renders_whole_turns"]
        (result.run / "config.json").write_text(json.dumps(record))
        with pytest.warns(UserWarning, match="goes on as it began"):
            offbeat.resume(result, steps=2, progress=False, **changes)
        assert metrics(result.run)[-1]["steps"] == 2
    assert len(set(map(tuple, prompts_read))) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(why)r", {"content": "r", "reasoning_content": "why"}),
        ('!{"name": "add"}!', reply("") | {"tool_calls": [{"function": {"name": "add", "arguments": {}}}]}),
        ('!{"name": !', {"content": '!{"name": !'}),
        ('!{"nom": 1}!', {"content": '!{"nom": 1}!'}),
        ("![1]!", {"content": "![1]!"}),
    ],
)
def test_a_reply_is_parsed_for_rewards_if_the_tokenizer_says_how(with_template, text, message):
    calls = {"open": "!", "close": "!", "repeats": True, "content": "json", "transform": {"function": "{content}"}}
    fields = {"reasoning_content": {"open": "(", "close": ")"}, "tool_calls": calls, "content": {"close": "</s>"}}
    described = {"defaults": {"role": "assistant"}, "start_anchor": "a:", "fields": fields}
    model, seen = open_model(Recipe(with_template(response_template=described)), "cpu"), []
    prompts = tokenised(model, read_prompts([[QUESTION]]), 1)
    rewards = scoring.Reward("spy", lambda completions: seen.extend(completions), 1.0, ("completions",), 0)
    done = scoring.Completion(model.tokenizer(text + "</s>")["input_ids"], None, None, False)
    scoring.rewarded(model, [rewards], prompts, [done], None)
    assert seen == [[{"role": "assistant", **message}]]
