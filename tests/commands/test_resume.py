from pathlib import Path

import pytest
from helpers import SMALL, assert_same_weights, metrics, settings_of
from toys import Counter, Mimic, Toy, toy

import offbeat


class Bandit(Toy):
    def reward(self, action):
        return float(action)


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_resuming_between_episodes_is_exact(engine):
    settings = SMALL | {"steps": 320, "engine": engine, "env_kwargs": {"length": 4}}
    whole = offbeat.train(Bandit, **settings)
    parted = offbeat.train(Bandit, callback=lambda row: row["steps"] < 96, **settings)
    assert (parted.steps, offbeat.resume(parted, env=Bandit, progress=False).steps) == (96, 320)
    assert_same_weights(offbeat.load(whole).weights, offbeat.load(parted).weights)
    untimed = [
        [{k: v for k, v in row.items() if "seconds" not in k} for row in metrics(run)] for run in (whole, parted)
    ]
    assert untimed[0] == untimed[1]


def test_a_new_total_is_saved_and_annealed_against(run):
    assert offbeat.resume(run, steps=1280, progress=False).steps == settings_of(run)["steps"] == 1280
    rows, rate = metrics(run), settings_of(run)["learning_rate"]
    assert [row["learning_rate"] / rate for row in rows[19:22]] == pytest.approx([1 / 20, 20 / 40, 19 / 40])
    assert rows[20]["seconds"] > rows[19]["seconds"]
    assert rows[20]["episodes"] >= rows[19]["episodes"] > 0


def test_a_finished_run_stays_as_it_is(run):
    before = [(run / name).read_bytes() for name in ("policy.safetensors", "metrics.jsonl")]
    assert offbeat.resume(run).details["training_return"] == metrics(run)[-1]["mean_return"]
    assert [(run / name).read_bytes() for name in ("policy.safetensors", "metrics.jsonl")] == before


def test_seeds_that_never_began_are_run():
    def interrupt(row):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match="`offbeat resume many`"):
        offbeat.train("CartPole-v1", out="many", steps=96, seeds="0,1", callback=interrupt, **SMALL)
    assert [run.steps for run in offbeat.resume("many", progress=False).runs] == [96, 96]
    assert Path("many/report.html").exists()


def test_a_new_environment_is_remembered():
    run = offbeat.train(toy("Timeless"), steps=32, **SMALL)
    with pytest.warns(UserWarning, match=r"goes on with toys.py:Counter"):
        offbeat.resume(run, steps=64, env=toy("Counter"), progress=False)
    assert offbeat.evaluate(run).mean_return == 15


@pytest.mark.filterwarnings("ignore:Skipping the text")
def test_a_run_from_a_factory_needs_it_again():
    run = offbeat.train(Counter, steps=32, **SMALL)
    with pytest.raises(offbeat.InputError, match=r"Python object Counter.*env="):
        offbeat.resume(run, steps=64)
    with pytest.raises(offbeat.InputError, match=r"observation space is Box.*Mimic has Tuple"):
        offbeat.resume(run, steps=64, env=Mimic)
    assert settings_of(run)["steps"] == 32


@pytest.mark.parametrize(
    ("damage", "flags", "message"),
    [
        (lambda run: None, ["--steps", "100"], "has done 640"),
        (
            lambda run: (run / "checkpoint.safetensors").write_bytes(b"oops"),
            [],
            "checkpoint.safetensors is damaged",
        ),
        (lambda run: (run / "checkpoint.safetensors").unlink(), [], "no checkpoint.safetensors"),
        (lambda run: (run / "config.json").write_text("{"), [], "config.json is damaged"),
        (lambda run: (run / "config.json").write_text('{"format": 99}'), [], "format version 99"),
        (lambda run: (run / "metrics.jsonl").write_text("oops\n"), [], "Line 1 of"),
    ],
)
def test_a_refusal_changes_nothing(cli, run, damage, flags, message):
    damage(run)
    before = {path: path.read_bytes() for path in run.iterdir()}
    result = cli("resume", run, *flags)
    assert result.status == 2
    assert message in result.err
    assert {path: path.read_bytes() for path in run.iterdir()} == before


@pytest.mark.parametrize("line_end", [b"\r", b"\r\n"])
def test_metrics_survive_other_line_ends(run, line_end):
    path = run / "metrics.jsonl"
    path.write_bytes(path.read_bytes().replace(b"\n", line_end))
    offbeat.resume(run, steps=672, progress=False)
    assert [row["steps"] for row in metrics(run)] == list(range(32, 673, 32))


@pytest.mark.parametrize("name", ["best.safetensors", "policy.safetensors", "checkpoint.previous.safetensors"])
def test_a_file_that_is_not_the_checkpoint_is_refused(name, run, cli):
    (run / name).write_bytes((run / "policy.safetensors").read_bytes())
    done = cli("resume", run / name, "--steps", 1000)
    assert done.status == 2 and f"--init {run / name}" in done.err
