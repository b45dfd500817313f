"""Off-policy evaluation against worked and exact values, and its refusals."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from exact_values import Bandit, TabularProblem, softmax
from gymnasium import spaces
from scipy import integrate

import offbeat
from offbeat import InputError
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.formats.locating import locate_data
from offbeat.data.demos.logs import as_logs
from offbeat.data.demos.reading import read_data
from offbeat.estimation.dynamics import StateSpace
from offbeat.estimation.episodes import gather_episodes
from offbeat.estimation.history import splitting_helps
from offbeat.estimation.importance import weighted_estimates
from offbeat.estimation.rollouts import fit_models
from offbeat.estimation.states import States

pytestmark = pytest.mark.filterwarnings("ignore::offbeat.errors.Notice")

# In state 0, action 0 pays 1 and ends, and action 1 leads to state 1. There, action 1 pays 4, and both end.
WORKED = {
    "episode": [0, 1, 1, 2, 2],
    "obs": [0, 0, 1, 0, 1],
    "action": np.array([0, 1, 0, 1, 1]),
    "reward": np.array([1.0, 0, 0, 0, 4]),
    "terminated": [1, 0, 1, 0, 1],
    "action_prob": np.full(5, 0.5),
}


def holds(estimate, truth, name=None):
    """With twice the margin, which a sound interval all but never misses."""
    result = estimate.estimators[name] if name else estimate
    return abs(result.value - truth) <= result.ci95[1] - result.ci95[0]


def test_the_worked_example():
    estimate = offbeat.estimate(lambda obs: [0.25, 0.75], WORKED, gamma=0.5)
    values = {name: result.value for name, result in estimate.estimators.items()}
    assert [values["pdis"], values["wpdis"], values["fqe"]] == pytest.approx([5 / 3, 10 / 7, 11 / 8])
    assert estimate.diagnostics["effective_sample_size"] == pytest.approx(98 / 47)
    assert (
        estimate.logged_value == pytest.approx(1) and estimate.value is None and "3 whole episodes" in estimate.reason
    )


@pytest.mark.parametrize(
    ("q", "v", "dr", "wdr"),
    [
        ([1, 2, 1, 2, 2], [7 / 4] * 5, 5 / 4, 37 / 28),
        ([1, 1.5, 0, 1.5, 4], [11 / 8, 11 / 8, 3, 11 / 8, 3], 11 / 8, 11 / 8),
    ],
    ids=["a wrong Q", "the true Q"],
)
def test_the_worked_examples_doubly_robust_values(q, v, dr, wdr):
    logp = np.log(np.where(WORKED["action"], 0.75, 0.25)), np.log(WORKED["action_prob"])
    arguments = WORKED["reward"], np.array([1, 2, 2]), 0.5, np.random.default_rng(0), (np.array(q), np.array(v))
    samples = weighted_estimates(*logp, *arguments).samples
    assert (samples["dr"][0], samples["wdr"][0]) == pytest.approx((dr, wdr))


def tabular_case(seed, horizon, episodes, *, terminates=True):
    rng = np.random.default_rng(seed)
    problem = TabularProblem.random(rng, 5, 3, horizon, terminates=terminates)
    logits = rng.normal(0, 0.3, (5, 3))
    return problem, problem.log(softmax(logits), episodes, rng), softmax(logits + rng.normal(0, 0.7, (5, 3)))


@pytest.mark.parametrize("gamma", [1.0, 0.7])
@pytest.mark.parametrize("terminates", [True, False])
def test_every_estimator_finds_a_tabular_problems_exact_value(gamma, terminates):
    problem, logs, target = tabular_case(0, 4, 5000, terminates=terminates)
    estimate = offbeat.estimate(lambda obs: target[int(obs[0])], logs, gamma=gamma)
    assert estimate.estimator == "wdr" and estimate.ci95[1] - estimate.ci95[0] < 0.4
    assert all(holds(estimate, problem.value(target, gamma), name) for name in ("fqe", "wdr", "wpdis", "dr", "pdis"))


def test_over_long_episodes_the_weights_collapse_and_fitted_q_evaluation_leads():
    problem, logs, target = tabular_case(1, 60, 200, terminates=False)
    estimate = offbeat.estimate(lambda obs: int(target[int(obs[0])].argmax()), logs)
    assert estimate.estimator == "fqe" and "equivalent of 0 episodes" in estimate.estimators["wdr"].problem
    assert holds(estimate, problem.value(np.eye(3)[target.argmax(axis=1)])) and estimate.ci95[1] - estimate.ci95[0] < 8


def test_most_intervals_hold_the_truth():
    outcomes = []
    for seed in range(30):
        problem, logs, target = tabular_case(seed, 6, 150)
        low, high = offbeat.estimate(partial(lambda rows, obs: rows[int(obs[0])], target), logs, out="page.html").ci95
        outcomes.append(low <= problem.value(target) <= high)
    assert sum(outcomes) >= 25


@pytest.mark.parametrize("has_probabilities", [True, False])
def test_a_bandit_whose_logger_confounds_the_plain_means(has_probabilities):
    rng = np.random.default_rng(0)
    bandit = Bandit(rng.normal(size=(3, 4)), bias=-1.0)
    logs = bandit.log(lambda contexts: softmax(-0.5 * contexts @ bandit.weights), 4000, rng)
    if not has_probabilities:
        del logs["propensity"]
    estimate = offbeat.estimate(lambda obs: softmax(obs @ bandit.weights), logs)
    assert holds(estimate, bandit.value(lambda contexts: softmax(contexts @ bandit.weights)))
    assert estimate.difference_ci95[0] > 0 and (estimate.horizon, estimate.episodes) == (1, 4000)
    assert ("were estimated" in " ".join(estimate.caveats)) != has_probabilities


class Drift(gym.Env):
    """x' = 0.8 x + a + noise, and the cost is x^2, in units that are far from 1."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,), np.float64), spaces.Box(-3, 3, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.normal(size=1), 0
        return 1000 + 50 * self.x, {}

    def step(self, action):
        reward = -1e4 * float(self.x[0] ** 2)
        self.x, self.t = 0.8 * self.x + action + self.np_random.normal(0, 0.5), self.t + 1
        return 1000 + 50 * self.x, reward, False, self.t == 30, {}


def feedback(gain, noise=0.0):
    rng = np.random.default_rng(0)
    return lambda obs: np.clip(-gain * (obs - 1000) / 50 + noise * rng.normal(), -3, 3)


def exact_return(gain):
    variance, total = 1.0, 0.0
    for _ in range(30):
        variance, total = (0.8 - gain) ** 2 * variance + 0.25, total - 1e4 * variance
    return total


def test_continuous_actions_without_probabilities():
    logs = offbeat.record(feedback(0.1, noise=0.5), env=Drift, episodes=150, out="logs.csv")
    estimate = offbeat.estimate(feedback(0.6), logs)
    assert estimate.estimators.keys() == {"model", "fqe"} and estimate.difference_ci95[0] > 0
    assert [result.value for result in estimate.estimators.values()] == pytest.approx([exact_return(0.6)] * 2, rel=0.3)
    assert holds(estimate, exact_return(0.6))


def test_a_deterministic_logger_supports_no_other_controller(cli):
    offbeat.record(feedback(0.1), env=Drift, episodes=30, out="logs.csv")
    Path("mine.py").write_text("act = lambda obs: -0.6 * (obs - 1000) / 50\n")
    result = cli("estimate", "mine.py:act", "--data", "logs.csv")
    assert result.status == 0 and result.out.startswith("The logs cannot support an estimate")
    assert result.out.count("unsupported") == 2


@pytest.mark.parametrize("has_probabilities", [True, False])
def test_an_action_that_the_logger_never_takes_gets_no_figure(has_probabilities):
    rng = np.random.default_rng(0)
    logger = np.array([[0.5, 0.5, 0], [0.3, 0.3, 0.4], [0.3, 0.3, 0.4]])
    logs = TabularProblem.random(rng, 3, 3, 3, terminates=False).log(logger, 3000, rng)
    if not has_probabilities:
        del logs["action_prob"]
    estimate = offbeat.estimate(lambda obs: [0.3, 0.3, 0.4], logs)
    assert estimate.value is estimate.ci95 is estimate.difference is None and "never logged" in estimate.reason


def test_wrong_probabilities_are_not_used():
    problem, logs, target = tabular_case(0, 3, 2000)
    estimate = offbeat.estimate(lambda obs: target[int(obs[0])], logs | {"action_prob": logs["action_prob"] / 2})
    assert "probabilities are wrong" in estimate.estimators["wdr"].problem
    assert estimate.estimator == "fqe" and holds(estimate, problem.value(target))


@pytest.fixture
def short_fits(monkeypatch):
    """With no noise in the logs, a fit would go on improving to its limit."""
    monkeypatch.setattr("offbeat.estimation.supervised._MAX_VALIDATIONS", 30)


def sticky_logs(lengths, reward=lambda action, previous, time: 1.0 + action, **ends):
    """One state, and a uniform logger. `ends` gives the flag of each episode's last step."""
    episode = np.arange(len(lengths)).repeat(lengths)
    time, action = (
        np.concatenate([np.arange(n) for n in lengths]),
        np.random.default_rng(0).integers(2, size=len(episode)),
    )
    rewards = reward(action, np.where(time, np.roll(action, 1), 0), time)
    flags = {name: (np.diff(episode, append=-1) != 0) & value for name, value in ends.items()}
    return {"episode": episode, "obs": np.zeros(len(episode)), "action": action, "reward": rewards} | flags


@pytest.mark.parametrize(
    ("logs", "truth"),
    [
        (sticky_logs([10] * 80), 20),
        (sticky_logs([30] * 80, terminated=True), 60),
        (sticky_logs([*range(5, 30)] * 12, truncated=True), 2 * 17),
        (sticky_logs([10] * 200, lambda action, previous, time: action - 2.0 * previous), 1 - 9),
        (sticky_logs([10] * 200, lambda action, previous, time: 5.0 * action * (time == 9)), 5),
    ],
    ids=["fixed length", "terminated at the limit", "cut at any length", "a delayed cost", "paid at the end"],
)
def test_what_the_observation_leaves_out(logs, truth, short_fits):
    estimate = offbeat.estimate(lambda obs: 1, logs)
    assert estimate.value == pytest.approx(truth, rel=0.15)


def test_logs_of_two_policies_whose_blend_would_earn_less_than_either(short_fits):
    rng, (episode, time) = np.random.default_rng(0), np.divmod(np.arange(3000), 10)
    # Each logger has its favourite action, and only a repeated action pays.
    action = (episode + (rng.random(3000) < 0.05)) % 2
    reward = (2.0 + action) * (action == np.roll(action, 1)) * (time > 0)
    logs = {"episode": episode, "obs": rng.normal(size=3000), "action": action, "reward": reward}
    estimate = offbeat.estimate(lambda obs: 1, logs)
    assert estimate.value == pytest.approx(3 * 9, rel=0.15)
    assert estimate.diagnostics["model_of_logger"] == pytest.approx(estimate.logged_value, rel=0.15)


@pytest.mark.parametrize("n_levels", [12, 60])
def test_a_model_gives_a_controller_only_whole_numbers_in_the_logged_range(n_levels, short_fits):
    logs = sticky_logs([10] * 200, lambda action, previous, time: action - 2.0 * previous)
    logs["obs"] = np.random.default_rng(1).integers(n_levels, size=2000).astype(float)
    table = dict.fromkeys(range(n_levels), 1)
    estimate = offbeat.estimate(lambda obs: table[float(obs[0])], logs)
    assert estimate.estimators["model"].value == pytest.approx(1 - 9, rel=0.15)


def test_a_model_samples_the_environments_noise_and_not_its_own_error(short_fits):
    rng = np.random.default_rng(0)
    obs, actions = rng.uniform(-1, 1, (2, 20_000, 2))
    # The first column is exact. The second has noise in only a quarter of the states.
    changes = np.sin(3 * obs * actions[:, ::-1]) + [0, 0.5] * (obs[:, :1] > 0.5) * rng.normal(size=obs.shape)
    columns = {"obs": obs, "action": actions, "reward": obs[:, 0], "next_obs": obs + changes}
    data = locate_data(columns | {"episode": np.arange(20_000) // 10})
    logs = as_logs(read_data(data, DemoConfig(validation=0), None, None, reads_outcomes=True), DemoConfig(), None)
    episodes = gather_episodes(States(logs, 1), np.ones(len(logs.lengths), bool), rng)
    space = StateSpace.of(logs.dataset.obs_layout, logs.dataset.observations(episodes.dataset_indices))
    (model, *_), _ = fit_models(episodes, space, 0, ThreadPoolExecutor(1))

    rows, inputs = space.logged[episodes.state], episodes.inputs(episodes.state, episodes.actions)
    first, second = (model.step(rows, inputs, inputs, 1, model.draw_noise(len(rows), rng))[0] for _ in range(2))
    noise = (first - second) / np.sqrt(2)
    assert noise[rows[:, 0] > 0.6, 1].std() == pytest.approx(0.5, rel=0.15)
    errors = (first + second)[:, 0] / 2 - columns["next_obs"][:, 0]
    assert np.median(np.abs(noise[:, 0])) < 0.2 * np.median(np.abs(errors))


def test_rare_terminations_do_not_pass_for_a_dependence_on_history():
    rng = np.random.default_rng(0)
    for _ in range(300):
        cells, previous = rng.choice(30, (2, 600), p=rng.dirichlet(np.full(30, 0.5)))
        terminated = rng.random(600) < rng.beta(0.1, 1.5, 30)[cells]
        assert not splitting_helps(terminated.astype(float), cells, previous)


def test_episodes_that_lost_rows_give_no_return():
    logs = sticky_logs([10] * 200, lambda action, previous, time: 1.0 + 0 * time, truncated=True)
    logs["obs"][np.random.default_rng(0).random(2000) < 0.1] = np.nan
    estimate = offbeat.estimate(lambda obs: 1, logs, drop_bad_rows=True)
    assert estimate.logged_value == 10 and estimate.value == pytest.approx(10)


def test_a_controllers_memory_is_followed_by_the_weights_and_not_by_a_table():
    class Alternating:
        steps = 0

        def act(self, obs):
            self.steps += 1
            return self.steps % 2

    problem, logs, _ = tabular_case(0, 2, 5000, terminates=False)
    truth = (problem.rewards[:, 1] + problem.transitions[:, 1, :-1] @ problem.rewards[:, 0]).mean()
    estimate = offbeat.estimate(Alternating, logs)
    assert holds(estimate, truth) and "has a memory" in estimate.estimators["fqe"].problem


@pytest.mark.parametrize(
    ("algo", "env"), [("ppo", "CartPole-v1"), ("dqn", "CartPole-v1"), ("sac", "Pendulum-v1"), ("ppo", "Pendulum-v1")]
)
@pytest.mark.parametrize("name", ["played.csv", "played.npz", "played-v0"])
def test_a_policy_has_the_weight_1_on_its_own_recording(algo, env, name, monkeypatch):
    monkeypatch.setattr("offbeat.estimation.representation._MIN_UPDATES", 5)
    monkeypatch.setattr("offbeat.estimation.supervised._MAX_VALIDATIONS", 1)
    run = offbeat.train(env, algo=algo, steps=64, max_episode_steps=4, final_episodes=0, progress=False)
    logs = offbeat.record(run, deterministic=False, episodes=40, out=name)
    estimate = offbeat.estimate(run, logs, deterministic=False)
    assert estimate.diagnostics["effective_sample_size"] == pytest.approx(40, rel=1e-3)
    assert estimate.estimators["pdis"].value == pytest.approx(logs.mean_return, rel=1e-2)


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_recorded_density_is_in_the_actions_units_with_any_mass_at_the_bounds(algo):
    policy = offbeat.load(offbeat.train("Pendulum-v1", algo=algo, steps=64, final_episodes=0, progress=False))
    outputs, _ = policy.actor_outputs([np.zeros((1, 3))], None, np.ones(1, bool))

    def density(torque):
        return np.exp(policy.logp_in_env_units(outputs, [np.array([[torque]])], None)[0])

    at_bounds = density(-2) + density(2) if algo == "ppo" else 0
    assert integrate.quad(density, -2, 2, epsabs=1e-4)[0] + at_bounds == pytest.approx(1, abs=1e-3)


def test_a_controllers_probabilities_are_sampled_and_recorded():
    logs = offbeat.record(lambda obs: {0: 0.2, 1: 0.8}, env="CartPole-v1", episodes=100, out="played.npz")
    arrays = np.load(logs)
    assert arrays["actions"].mean() == pytest.approx(0.8, abs=0.05)
    np.testing.assert_allclose(np.exp(arrays["log_prob"]), np.where(arrays["actions"], 0.8, 0.2))
    with pytest.raises(InputError, match="add up to 1"):
        offbeat.estimate(lambda obs: [0.5, 0.9], WORKED)


def test_a_policy_with_other_columns_is_refused_with_both_lists():
    columns = {"speed": [0.5, 1.5], "angle": [0.1, 0.2], "action": [0, 1], "reward": [1, 1]}
    run = offbeat.clone(columns, steps=1, progress=False)
    with pytest.raises(InputError, match=r"\['speed', 'angle'\].*\['velocity', 'angle', 'action', 'reward'\]"):
        offbeat.estimate(run, {"velocity": columns.pop("speed")} | columns)


def test_the_command_and_its_page(cli, visit):
    _, logs, _ = tabular_case(0, 3, 500)
    np.savez("<b>logs.npz", **logs)
    Path("mine.py").write_text("act = lambda obs: [0.2, 0.3, 0.5]\n")
    first, second = (json.loads(cli("estimate", "mine.py:act", "--data", "<b>logs.npz", "--json").out) for _ in "12")
    assert first.keys() >= {"value", "ci95", "logged_value", "estimators", "diagnostics"}
    assert first["logged_value"] == pytest.approx(logs["reward"].sum() / 500)
    assert first == second | {"report": "estimate.html"} and second["report"] == "estimate-2.html"
    text = visit(Path(first["report"])).inner_text("body")
    assert f"{first['value']:.4g}" in text and "<b>logs.npz" in text and "Effective sample size" in text
