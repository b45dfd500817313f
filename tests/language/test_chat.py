"""The prompt and the target that chat data gives, in the formats that people save it in, against literal texts."""

import csv
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import metrics

import offbeat
from offbeat.grpo.episodes import single_turn_episode
from offbeat.grpo.rewards import RewardFunction, compute_rewards
from offbeat.language import generation
from offbeat.language.models import ModelSpec, load_model
from offbeat.language.prompts import read_prompts, tokenise_prompts
from offbeat.sft.config import ExampleConfig
from offbeat.sft.examples import read_dataset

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
def with_template(model_folder):
    def make(template=TEMPLATE, **tokenizer_settings):
        folder = shutil.copytree(model_folder("llama"), Path("model").resolve(), dirs_exist_ok=True)
        (folder / "chat_template.jinja").write_text(template)
        settings = folder / "tokenizer_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | tokenizer_settings))
        return str(folder)

    return make


@pytest.fixture
def sft_texts(with_template):
    """A function that gives the prompt and the target, as text, of each row of supervised fine-tuning."""

    def read(rows, template=TEMPLATE, **kwargs):
        model = load_model(ModelSpec(with_template(template), chat_template_kwargs=kwargs), "cpu")
        dataset = read_dataset([rows], ExampleConfig(validation=0), model)
        decode = model.tokenizer.decode
        return [(decode(example.input_ids), decode(example.target)) for example in dataset.examples]

    return read


@pytest.fixture
def completed_prompts(monkeypatch):
    """The token ids of each prompt that is completed in an evaluation or by `act`."""
    recorded, sample = [], generation.sample

    def recording_sample(decoder, prompts, **options):
        recorded.extend(prompts)
        return sample(decoder, prompts, **options)

    def recording_greedy_sample(decoder, prompts, **options):
        return (recording_sample if options["rng"] is None else sample)(decoder, prompts, **options)

    monkeypatch.setattr(generation, "sample", recording_sample)
    monkeypatch.setattr("offbeat.grpo.local_sampler.sample", recording_greedy_sample)
    return recorded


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
def test_the_target_is_the_whole_turn_as_the_template_prints_it(sft_texts, last, target):
    expected = [("[add]u:q</s>\na:", target)]
    assert sft_texts([{"messages": [QUESTION, last], "tools": TOOLS}]) == expected
    assert sft_texts([{"prompt": [QUESTION], "completion": [last], "tools": json.dumps(TOOLS)}]) == expected


def test_every_format_of_table_gives_the_same_examples(sft_texts):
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
        assert sft_texts(Path(name)) == [
            ("u:q</s>\na:", "r</s>"),
            ("[add]u:q</s>\na:", '!add{"x": 1}</s>'),
            ('[add]u:q</s>\na:!add{"y": 2}</s>\nt:3</s>\na:', "s</s>"),
        ], name


def test_a_template_that_adds_strings_gets_no_null_and_its_arguments_as_text(sft_texts):
    template = TEMPLATE.replace("message.content | trim", "'' + message.content")
    template = template.replace("call.function.arguments | tojson", "'' + call.function.arguments")
    assert sft_texts([{"messages": [QUESTION, reply(None, {"x": 1})]}], template)[0][1] == '!add{"x": 1}</s>'


def test_the_prompt_is_what_the_model_will_be_asked_with_whatever_a_finished_turn_starts_with(sft_texts):
    rows = [{"messages": [QUESTION, reply(None, {"x": 1})]}]
    assert sft_texts(rows, enable_thinking=False) == [("u:q</s>\na:()", '!add{"x": 1}</s>')]
    assert sft_texts([rows[0] | {"chat_template_kwargs": {"enable_thinking": False}}])[0][0] == "u:q</s>\na:()"
    with pytest.raises(offbeat.InputError, match=r"row 1: .* --chat-template-kwargs that fit the data"):
        sft_texts([{"messages": [QUESTION, reply("r", reasoning_content="why")]}], enable_thinking=False)


def test_reasoning_in_the_content_is_kept_where_the_template_cuts_it_from_finished_turns(sft_texts):
    template = TEMPLATE.replace("message.content | trim", "message.content.split('</think>')[-1]")
    assert (
        sft_texts([{"messages": [QUESTION, reply("<think>why</think>r")]}], template)[0][1] == "<think>why</think>r</s>"
    )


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
def test_a_row_that_would_lose_something_is_refused_with_its_line(sft_texts, row, template, message):
    with pytest.raises(offbeat.InputError, match=f"row 1: .*{message}"):
        sft_texts([row], template)


def test_tools_that_the_template_has_no_place_for_are_noticed(sft_texts):
    with pytest.warns(UserWarning, match="leaves out `tools`"):
        sft_texts([{"messages": [QUESTION, reply("r")], "tools": TOOLS}], WITHOUT_TOOLS)


@pytest.mark.parametrize(
    ("content_template", "expected"),
    [
        ("{{ message.content | trim }}", "ab"),
        ("{{ '' + message.content }}", "ab"),
        ("{{ message.content if message.content is string }}", "ab"),
        ("{% for part in message.content %}<{{ part.text }}>{% endfor %}", "<a><b>"),
    ],
)
def test_text_parts_are_joined_unless_the_template_reads_parts(with_template, content_template, expected):
    model = load_model(
        ModelSpec(with_template(TEMPLATE.replace("{{ message.content | trim }}", content_template))), "cpu"
    )
    (prompt,) = tokenise_prompts(model, read_prompts([{"prompt": [QUESTION | {"content": parts("a", "b")}]}]), 1)
    assert model.tokenizer.decode(prompt.token_ids) == f"u:{expected}</s>\na:"


def test_a_prompt_with_a_picture_is_refused_with_its_line(with_template):
    picture = QUESTION | {"content": [*parts("a"), {"type": "image_url", "image_url": {"url": "a.png"}}]}
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": [turn]}) + "\n" for turn in (QUESTION, picture)))
    with pytest.raises(offbeat.InputError, match=r"line 2: .* part of type 'image_url'"):
        offbeat.tune(with_template(), prompts="prompts.jsonl", reward=lambda completions: None, **TUNE)


def test_tools_and_template_kwargs_hold_from_the_clone_through_tuning_to_eval_and_act(
    with_template, completed_prompts, cli
):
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
    texts = list(map(policy.model.tokenizer.decode, completed_prompts))
    assert texts == ['[add]u:q</s>\na:!add{"x": 1}</s>\nt:{"sum": 1}</s>\na:()'] * 6


def test_template_kwargs_that_would_do_nothing_or_break_rendering_are_named(with_template):
    common = {"prompts": [[QUESTION]], "reward": lambda completions: [0, 1], "validation": 0, **TUNE}
    with pytest.warns(UserWarning, match="never reads 'enable_thinkng'"):
        offbeat.tune(with_template(), chat_template_kwargs={"enable_thinkng": False}, **common)
    with pytest.raises(offbeat.InputError, match="'add_generation_prompt', which offbeat sets itself"):
        offbeat.tune(with_template(), chat_template_kwargs={"add_generation_prompt": False}, **common)


def test_a_run_that_began_without_its_tools_goes_on_as_it_began(with_template, completed_prompts):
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
    assert len(set(map(tuple, completed_prompts))) == 1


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
    response_template = {"defaults": {"role": "assistant"}, "start_anchor": "a:", "fields": fields}
    model = load_model(ModelSpec(with_template(response_template=response_template)), "cpu")
    received = []
    prompts = tokenise_prompts(model, read_prompts([[QUESTION]]), 1)
    spy = RewardFunction("spy", lambda completions: received.extend(completions), 1.0, ("completions",), 0)
    completion = generation.Completion(model.tokenizer(text + "</s>")["input_ids"], None, None, False)
    compute_rewards([spy], [single_turn_episode(model, prompts[0], completion)], trainer_state=None)
    assert received == [[{"role": "assistant", **message}]]
