"""`offbeat.clone` from end to end: what it learns, how it resumes, and what it reports."""

import io
import json
import os
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same_weights, metrics, shared
from toys import Mimic

import offbeat
from offbeat import InputError
from offbeat.training.progress import show_lines

QUICK = {"steps": 200, "progress": False}


def linear_demos(rows=1000, seed=0):
    obs = np.random.default_rng(seed).normal([100, 0, 7], [10, 0.01, 0], (rows, 3))
    return {"obs": obs, "action": 50 * (obs[:, :1] - 100) + 30_000 * obs[:, 1:2] + 2000}


def write_csv(name="demos.csv", rows=400, order=("x", "speed", "angle", "spin", "action")):
    obs = np.random.default_rng(0).normal(0, 0.1, (rows, 4)).round(4)
    columns = dict(zip(("x", "speed", "angle", "spin"), obs.T, strict=True))
    columns["action"] = (obs[:, 2:].sum(axis=1) > 0).astype(int)
    lines = [",".join(order), *(",".join(str(columns[key][row]) for key in order) for row in range(rows))]
    Path(name).write_text("\n".join(lines) + "\n")
    return name


@pytest.mark.parametrize(
    ("file", "env", "target"),
    [
        ("imitation_cartpole", "CartPole-v1", 475),
        ("baselines_cartpole", "CartPole-v1", 475),
        ("imitation_pendulum", "Pendulum-v1", -230),
    ],
)
def test_published_demonstrations_reach_their_target_return(file, env, target):
    run = offbeat.clone(shared(f"demos/{file}.npz"), env=env, steps=2000, progress=False)
    assert offbeat.evaluate(run).mean_return > target


def test_it_fits_data_in_any_units_with_a_constant_column():
    policy = offbeat.load(offbeat.clone(linear_demos(), steps=1000, progress=False))
    fresh = linear_demos(100, seed=1)
    assert np.median(np.abs(policy.act_batch(fresh["obs"])[0] - fresh["action"])) < 0.03 * fresh["action"].std()
    assert policy.act([100, 0, 7.001]) == pytest.approx(2000, abs=30)
    with pytest.raises(InputError, match="no critic"):
        policy.value([100, 0, 7])


def test_the_standard_deviation_and_the_loss_match_the_demonstrators_noise():
    rng = np.random.default_rng(0)
    obs = rng.normal(size=(8000, 1))
    run = offbeat.clone({"obs": obs, "action": obs + rng.normal(0, 0.5, obs.shape)}, hidden=(), progress=False)
    policy = offbeat.load(run, seed=0)
    assert policy.act_batch(np.zeros((4000, 1)), deterministic=False)[0].std() == pytest.approx(0.5, rel=0.07)
    # The entropy of the noise, where the actions have standard deviation 1.
    assert run.details["validation_loss"] == pytest.approx(0.5 * np.log(2 * np.pi * np.e * 0.25 / 1.25), abs=0.06)
    assert run.steps < 20_000


def test_an_action_at_a_bound_stands_for_any_sample_beyond_it():
    # The demonstrator draws from N(1.5, 1), and its actions are clipped at 2, which makes their mean 1.3.
    data = {"obs": np.zeros((6000, 3)), "action": np.random.default_rng(0).normal(1.5, 1, (6000, 1)).clip(-2, 2)}
    policy = offbeat.load(offbeat.clone(data, env="Pendulum-v1", eval_episodes=0, progress=False))
    assert policy.act([0, 0, 0]) == pytest.approx(1.5, abs=0.07)
    assert 2 * np.exp(policy.weights["actor.log_std"]) == pytest.approx(1, abs=0.07)


def test_weights_decide_between_demonstrators_who_disagree():
    data = {"obs": np.ones((400, 1)), "action": [0, 0, 0, 1] * 100, "weight": [1, 1, 1, 9] * 100}
    for weights, probability in (("given", 0.75), ("uniform", 0.25)):
        policy = offbeat.load(offbeat.clone(data, weights=weights, **QUICK))
        assert np.exp(policy.log_prob([1], 1)) == pytest.approx(probability, abs=0.03)


def test_the_best_weights_are_kept_and_validation_data_is_not_trained_on():
    data = {"obs": np.repeat([[0.0], [2], [1000]], [50, 50, 100], axis=0), "action": [1] * 100 + [0] * 100}
    run = offbeat.clone(data | {"split": ["train"] * 100 + ["val"] * 100}, validate_every=5, patience=3, progress=False)
    losses, policy = [row["validation_loss"] for row in metrics(run)], offbeat.load(run)
    assert policy.normaliser.mean == 1 and policy.normaliser.var == 1
    assert len(losses) == np.argmin(losses) + 4 and losses[-1] > min(losses)
    assert -policy.log_prob([1000], 0) == pytest.approx(min(losses), rel=1e-4)


def test_a_dataset_may_be_smaller_than_a_batch():
    policy = offbeat.load(offbeat.clone({"obs": [[0.0], [1.0]], "action": [1, 0]}, validation=0, **QUICK))
    assert [policy.act([0]), policy.act([1])] == [1, 0]
    assert offbeat.load(offbeat.clone({"obs": [[0.0]], "action": [1]}, **QUICK)).act([0]) == 1


@pytest.mark.filterwarnings("ignore:Skipping the text")
def test_it_fits_nested_spaces_of_every_kind():
    demos = offbeat.record(lambda obs: obs[0]["wanted"], env=Mimic, episodes=200)
    assert offbeat.clone(demos, env=Mimic, steps=600, progress=False).mean_return > 0.97 * 5


def test_the_command_summarises_the_data(cli):
    process = cli("clone", write_csv(), "--steps", 200, "--out", "run", "--json")
    assert "Observation: x, speed, angle, spin. Action: action." in process.err
    assert "Action space (inferred): Discrete(2)" in process.err and "(contiguous blocks)" in process.err
    result = json.loads(process.out)
    assert (result["run"], result["steps"], result["mean_return"], result["train_rows"]) == ("run", 200, None, 360)
    assert offbeat.load("run").columns == ("x", "speed", "angle", "spin")
    assert "trained without an environment" in cli("eval", "run").err
    assert offbeat.evaluate("run", env="CartPole-v1").mean_return > 100


def test_the_summary_escapes_control_codes_and_survives_a_closed_pipe(capsys, monkeypatch):
    Path(write_csv()).write_text(Path("demos.csv").read_text().replace("spin", "sp\x1b[2Jin"))
    offbeat.clone("demos.csv", steps=1)
    assert "angle, sp\\x1b[2Jin." in capsys.readouterr().err
    reader, writer = os.pipe()
    os.close(reader)
    with io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True) as broken, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", broken)
        show_lines(["Nobody reads this."])
        with pytest.raises(BrokenPipeError):
            print("Nor this.", file=sys.stderr)


def test_a_spreadsheets_copy_gives_the_same_policy():
    text = Path(write_csv()).read_text()
    Path("saved.csv").write_text("Run 7\n\n" + text.upper().replace(",", ";").replace(".", ","), "utf-16")
    clean, saved = (offbeat.clone(name, env="CartPole-v1", **QUICK) for name in ("demos.csv", "saved.csv"))
    assert_same_weights(offbeat.load(clean).weights, offbeat.load(saved).weights)
    assert clean.mean_return == metrics(clean)[-1]["mean_return"] > 100


def test_resuming_changes_nothing_and_needs_the_same_data():
    settings = {"steps": 70, "validate_every": 7, "effective_batch": 64, "progress": False}
    uninterrupted = offbeat.clone(write_csv(), **settings)
    interrupted = offbeat.clone("demos.csv", callback=lambda row: row["steps"] < 21, **settings)
    assert interrupted.steps == 21 and offbeat.resume(interrupted, progress=False).steps == 70
    assert_same_weights(offbeat.load(uninterrupted).weights, offbeat.load(interrupted).weights)
    assert [row["train_loss"] for row in metrics(uninterrupted)] == [row["train_loss"] for row in metrics(interrupted)]
    assert offbeat.resume(interrupted, steps=84, progress=False).steps == 84
    write_csv(rows=401)
    with pytest.raises(InputError, match="data has changed"):
        offbeat.resume(interrupted, steps=100)


def test_a_second_stage_keeps_the_normaliser_and_follows_the_columns():
    first = offbeat.clone(write_csv(), hidden=(16,), **QUICK)
    shuffled = write_csv("more.csv", 300, ("spin", "action", "x", "angle", "speed"))
    second = offbeat.clone(shuffled, init=first, steps=1, learning_rate=0, progress=False)
    assert metrics(second)[0]["train_loss"] < 0.1
    before, after = offbeat.load(first), offbeat.load(second)
    assert_same_weights(before.weights, after.weights)
    assert_same_weights(before.normaliser.tensors(), after.normaliser.tensors())
    shutil.rmtree(first)
    assert offbeat.resume(second, steps=2, progress=False).steps == 2
    with pytest.raises(InputError, match=r"hidden is \(8,\), but .* has \(16,\)"):
        offbeat.clone(shuffled, init=second, hidden=(8,))


def test_inferred_bounds_give_way_to_new_data_and_to_an_environment():
    obs = np.random.default_rng(0).normal(size=(500, 3))
    first = offbeat.clone({"obs": obs, "action": 0.5 + np.tanh(obs[:, :1]) / 4}, **QUICK)
    second = offbeat.clone({"obs": obs, "action": obs[:, :1] / 2}, init=first, learning_rate=0, **QUICK)
    third = offbeat.train("Pendulum-v1", init=second, steps=64, progress=False)
    assert offbeat.load(third).action_space == gym.make("Pendulum-v1").action_space
    actions = [offbeat.load(run).act([0.3, 0, 0]) for run in (first, second, third)]
    np.testing.assert_allclose(actions, [actions[0]] * 3, atol=1e-5)


def test_the_denominator_and_the_microbatch_reach_the_step():
    def first_gradient_norm(**settings):
        return metrics(offbeat.clone(linear_demos(64), steps=1, validation=0, progress=False, **settings))[0][
            "gradient_norm"
        ]

    assert first_gradient_norm(loss_denominator="actual_batch") == pytest.approx(
        4 * first_gradient_norm(microbatch=5), rel=1e-4
    )


def test_bad_input_exits_2_and_makes_no_run(cli):
    write_csv()
    for arguments, message in [
        (["demo.csv"], "Did you mean 'demos.csv'"),
        (["demos.csv", "--env", "Pendulum-v1"], "wrong width"),
        (["demos.csv", "--weights", "best"], "one of given, uniform, balanced, return"),
        (["demos.csv", "--microbatch", "300"], "at most effective_batch"),
    ]:
        process = cli("clone", *arguments)
        assert process.status == 2 and message in process.err
    assert not Path("runs").exists()


def test_the_report_shows_both_losses_and_the_fit(visit):
    hostile = "<script>alert(1)</script>"
    Path(write_csv()).write_text(Path("demos.csv").read_text().replace("action", hostile))
    run = offbeat.clone("demos.csv", action=[hostile], **QUICK)
    page = visit(run.run / "report.html")
    assert page.locator("figure", has_text="Validation loss").locator("polyline").count() == 2
    assert f"Confusion matrix of {hostile}" in page.inner_text("body")
    counts = np.array(page.locator(".shaded").all_inner_texts(), int).reshape(2, 2)
    assert counts.sum() == 40 and counts.trace() >= 38

    noise = {"obs": linear_demos()["obs"], "action": linear_demos(seed=1)["action"]}
    text = visit(offbeat.clone(noise, **QUICK).run / "report.html").inner_text("body")
    assert "RMS error" in text and "explains little of the actions" in text
