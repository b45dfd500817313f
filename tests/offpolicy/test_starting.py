"""`--demos`, which must give the replay buffer exactly the logged transitions, and `--init`."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same_weights, metrics, settings_of
from offpolicy_runs import Line, Target, Trap, tiny
from toys import Quiz, Spaces, Toy

import offbeat
from offbeat.offpolicy import experience

OBS = spaces.Box(-99, 99, (1,))
ENV = partial(Spaces, OBS)
# The first episode terminates, and the second is truncated. Each is (obs, action, reward, next obs), None if it ended.
INSIDE = {(1, 0, 10, 2), (2, 1, 20, None), (5, 1, 50, 6), (6, 0, 60, 7)}
LAST = (7, 1, 70, 8)
COLUMNS = {"obs": [1, 2, 5, 6, 7], "action": [0, 1, 1, 0, 1], "reward": [10, 20, 50, 60, 70]}
FLAGS = {"terminated": [0, 1, 0, 0, 0], "truncated": [0, 0, 0, 0, 1]}
NEXT = [2, 3, 6, 7, 8]
DONE = [0, 1, 0, 0, 1]


def write_csv(columns, order=range(5)):
    rows = [",".join(str(values[row]) for values in columns.values()) for row in order]
    Path("log.csv").write_text("\n".join([",".join(columns), *rows, ""]))
    return "log.csv"


def replayed(monkeypatch, demos, env=ENV, algo="dqn", **settings):
    """A sample of the batches of a run that learns from the demonstrations alone."""
    samples, sample_transitions = [], experience.sample_transitions

    def record(*arguments):
        samples.append(sample_transitions(*arguments))
        return samples[-1]

    monkeypatch.setattr(experience, "sample_transitions", record)
    offbeat.train(env, demos=demos, **tiny(algo, steps=24, batch_size=64, n_step=1, demo_fraction=1, **settings))
    return samples[0]


def as_set(sample):
    next_obs = np.where(sample.discounts > 0, sample.next_obs[0][:, 0], None)
    return set(zip(sample.obs[0][:, 0].tolist(), sample.actions[:, 0].tolist(), sample.returns, next_obs, strict=True))


@pytest.mark.parametrize(
    ("columns", "order", "settings", "expected"),
    [
        (FLAGS, range(5), {}, INSIDE),
        ({"done": DONE, "TimeLimit.truncated": FLAGS["truncated"]}, range(5), {}, INSIDE),
        ({"done": DONE}, range(5), {"max_episode_steps": 3}, INSIDE),
        ({"done": DONE}, range(5), {}, INSIDE | {(7, 1, 70, None)}),
        (FLAGS | {"next_obs": NEXT}, range(5), {}, INSIDE | {LAST}),
        (FLAGS | {"obs_next": [2, "", 6, 7, 8]}, [3, 0, 4, 2, 1], {}, INSIDE | {LAST}),
        (FLAGS | {"episode": [0, 0, 1, 1, 1], "step": [0, 1, 0, 1, 2]}, [2, 0, 3, 1, 4], {}, INSIDE),
        (FLAGS | {"episode": [0, 0, 1, 1, 1], "step": [0, 1, 0, 1, 9]}, range(5), {}, INSIDE - {(6, 0, 60, 7)}),
        (
            FLAGS | {"reward": [10, 20, 50, "", 70]},
            range(5),
            {"drop_bad_rows": True},
            {(1, 0, 10, 2), (2, 1, 20, None)},
        ),
    ],
)
def test_a_table_gives_its_true_transitions(columns, order, settings, expected, monkeypatch):
    assert as_set(replayed(monkeypatch, write_csv(COLUMNS | columns, order), **settings)) == expected


def test_arrays_give_their_true_transitions(monkeypatch):
    flags = {"terminals": FLAGS["terminated"], "timeouts": FLAGS["truncated"]}
    obs, next_obs = np.float32(COLUMNS["obs"])[:, None], np.float32(NEXT)[:, None]
    np.savez(
        "d4rl",
        observations=obs,
        next_observations=next_obs,
        actions=COLUMNS["action"],
        rewards=COLUMNS["reward"],
        **flags,
    )
    all_obs = np.float32([1, 2, 3, 5, 6, 7, 8])[:, None]
    np.savez(
        "imitation", obs=all_obs, acts=COLUMNS["action"], rews=COLUMNS["reward"], indices=[2], terminal=[True, False]
    )
    for name in ("d4rl.npz", "imitation.npz"):
        assert as_set(replayed(monkeypatch, name)) == INSIDE | {LAST}


@pytest.mark.parametrize("terminates", [True, False])
@pytest.mark.parametrize("name", ["played.npz", "played.csv", "played-v0"])
def test_a_recording_gives_its_true_transitions(name, terminates, monkeypatch):
    env = partial(Toy, 2, terminates)
    offbeat.record(lambda obs: 1, env=env, episodes=3, out=name)
    last = {(1, 1, 1, None)} if terminates else {(1, 1, 1, 2)}
    assert as_set(replayed(monkeypatch, name, env)) == {(0, 1, 1, 1)} | last


def test_logged_actions_are_rescaled_and_masks_are_kept(monkeypatch):
    np.savez("forces", obs=[[1e6], [1e6 + 1]], action=[[500.0], [2000.0]], reward=[1, 2], terminated=[1, 1])
    assert set(replayed(monkeypatch, "forces.npz", Target, "sac").actions[:, 0]) == {-0.5, 1}
    offbeat.record(offbeat.train(Trap, **tiny("dqn", steps=24)), env=Trap, episodes=2, out="masked.npz")
    sample = replayed(monkeypatch, "masked.npz", Trap)
    assert (sample.next_masks[:, 0] == (sample.next_obs[0] == 0)).all() and set(sample.next_obs[0]) == {0, 1}


def test_demonstrations_are_relabelled_too(monkeypatch):
    offbeat.record(lambda obs: 1, env=partial(Line, goals=(4,)), episodes=1, out="line-v0")
    sample = replayed(monkeypatch, "line-v0", Line, her=True)
    assert {(int(a), int(b)) for a, b in np.hstack(sample.obs)} == {(a, b) for b in range(5) for a in range(b)}
    assert ((sample.discounts == 0) == (sample.next_obs[0] == sample.next_obs[1])[:, 0]).all()


@pytest.mark.parametrize(
    ("columns", "env", "message"),
    [
        ({"obs": COLUMNS["obs"], "action": COLUMNS["action"]}, ENV, "has no `reward` column"),
        (COLUMNS | {"done": [0, 1, 0, 1, 0]}, ENV, "may be a time limit.*--max-episode-steps 2.*`terminated`"),
        (COLUMNS | {"episode": range(5)}, ENV, "None of the 5 rows of the demonstrations has a next observation"),
        (COLUMNS | FLAGS | {"obs": [0, 1, 0, 1, 0]}, Trap, "gives action masks, but the demonstrations have none"),
    ],
)
def test_demonstrations_that_would_teach_wrong_values_are_refused(columns, env, message):
    with pytest.raises(offbeat.InputError, match=message):
        offbeat.train(env, demos=write_csv(columns), **tiny("dqn", steps=24))


class Lock(Toy):
    """Pays only for ten right actions in a row, which are the parities of the steps."""

    observation_space, action_space = spaces.Discrete(11), spaces.Discrete(4)

    def step(self, action):
        is_right, self.t = action == self.t % 2, self.t + 1
        return self.t, float(is_right and self.t == 10), not is_right or self.t == 10, False, {}

    def observe(self):
        return 0


@pytest.mark.filterwarnings("ignore:Every reward")
def test_one_demonstration_opens_a_lock_and_outlives_its_file_and_a_small_buffer():
    offbeat.record(lambda obs: obs % 2, env=Lock, episodes=1, out="key.npz")
    settings = tiny("dqn", steps=3000, hidden=(64,), batch_size=64, replay_size=600, tau=0.1, update_ratio=1)
    run = offbeat.train(Lock, demos="key.npz", callback=lambda row: False, **settings)
    Path("key.npz").unlink()
    offbeat.resume(run, env=Lock, progress=False)
    assert offbeat.evaluate(run, env=Lock, episodes=1).mean_return == 1


def best_force(obs):
    return np.float32(1500 - (obs - 1e6))


@pytest.mark.filterwarnings("ignore:Every reward", "ignore:The trained policy scored below", "ignore:learning_starts")
@pytest.mark.parametrize(
    ("algo", "env", "expert", "good"), [("dqn", Lock, lambda obs: obs % 2, 1), ("sac", Target, best_force, -7e4)]
)
def test_a_clone_is_learned_before_any_reward_is_used(algo, env, expert, good):
    offbeat.record(expert, env=env, episodes=200, out="demos.npz")
    clone = offbeat.clone("demos.npz", env=env, steps=600, eval_episodes=1, out="clone", progress=False)
    settings = tiny(algo, steps=1600, learning_starts=1600, update_ratio=1, learning_rate=5e-3, hidden=(32,))
    run = offbeat.train(env, init=clone, callback=lambda row: False, **settings, eval_every=1600, eval_episodes=20).run
    shutil.rmtree("clone")
    result = offbeat.resume(run, env=env, progress=False)
    assert metrics(run)[-1]["eval_return"] >= good and result.details["start_comparison"]["episodes"] > 1


@pytest.mark.parametrize(("algo", "env"), [("sac", "Pendulum-v1"), ("dqn", "CartPole-v1")])
def test_an_earlier_run_gives_its_weights_normaliser_and_scale(algo, env):
    first = offbeat.train(env, **tiny(algo, steps=400, frames=2))
    second = offbeat.train(env, init=first, steps=400, learning_rate=0, update_ratio=0.1, progress=False)
    before, after = offbeat.load(first), offbeat.load(second)
    assert_same_weights(before.weights | before.normaliser.tensors(), after.weights | after.normaliser.tensors())
    assert after.value_scale == pytest.approx(before.value_scale, rel=1) and settings_of(second)["hidden"] == [16]
    assert json.loads((second.run / "config.json").read_text())["kind"] == algo
    with pytest.raises(offbeat.InputError, match=f"only `offbeat train --algo {algo}` can start from it"):
        offbeat.train(env, algo="ppo", init=first)
    with pytest.raises(offbeat.InputError, match=f"only `offbeat train --algo {algo}` can start from it"):
        offbeat.clone({"obs": [[0]], "action": [0]}, init=first)


def test_a_run_that_gets_worse_saves_its_starting_policy():
    offbeat.record(best_force, env=Target, episodes=200, out="demos.npz")
    clone = offbeat.clone("demos.npz", env=Target, steps=300, eval_episodes=1, progress=False)
    with pytest.warns(UserWarning, match="is the starting policy"):
        run = offbeat.train(Target, init=clone, **tiny("sac", steps=400, learning_rate=0))
    assert_same_weights(offbeat.load(run).weights, offbeat.load(clone).weights)
    assert json.loads((run.run / "config.json").read_text())["kind"] == "sac"


def test_a_recurrent_policy_is_refused():
    start = offbeat.train(Quiz, memory="gru", steps=32, progress=False)
    with pytest.raises(offbeat.InputError, match="has a GRU"):
        offbeat.train(Quiz, algo="dqn", init=start)
