"""An estimate in words, as tables, and as an HTML page."""

from collections.abc import Iterator, Sequence

import numpy as np
from markupsafe import Markup

from offbeat.estimation.results import Estimate
from offbeat.pages.charts import Line, line_chart
from offbeat.pages.markup import (
    Finding,
    document,
    finding_list,
    format_count,
    format_interval,
    format_number,
    format_percent,
    section,
    table,
    tag,
)

ESTIMATOR_NAMES = {
    "model": "Rollouts in a model of the dynamics",
    "fqe": "Fitted Q evaluation",
    "wdr": "Weighted doubly robust estimator",
    "wpdis": "Weighted per-decision importance sampling",
    "dr": "Doubly robust estimator",
    "pdis": "Per-decision importance sampling",
}
_DIAGNOSTICS = {
    "share_outside": ("Outside the data", "How often the policy acts where the logs have nothing to say."),
    "share_novel": ("Novel steps", "The share of its steps in the model that are far from every logged one."),
    "model_of_logger": ("Rollouts of the logger's clone", "They should be near the logged return."),
    "effective_sample_size": ("Effective sample size", "The episodes that the importance weights are worth."),
    "largest_weight": ("Largest weight", "The share of the estimate that rests on one episode."),
    "mean_ratio": ("Mean importance ratio", "Of whole episodes. Its expectation is 1."),
    "fqe_of_logger": ("Fitted Q evaluation of the logger", "It should be near the logged return."),
}
_CHART_POINTS = 100


def conclusion(estimate: Estimate) -> Finding:
    """How the policy compares with the logger."""
    logged = f"The logger's is {format_interval(estimate.logged_value, estimate.logged_ci95)}."
    if estimate.value is None or estimate.difference is None:
        return Finding("problem", "The logs cannot support an estimate of the return.", f"{estimate.reason} {logged}")
    low, high = estimate.difference_ci95 or (-np.inf, np.inf)
    detail = (
        f"Its estimated return is {format_interval(estimate.value, estimate.ci95)}. {logged} "
        f"The difference is {format_interval(estimate.difference, estimate.difference_ci95)}."
    )
    if low > 0:
        return Finding("good", "The policy is better than the logger.", detail)
    if high < 0:
        return Finding("problem", "The policy is worse than the logger.", detail)
    return Finding("note", "The policy is not clearly better or worse than the logger.", detail)


def describe_method(estimate: Estimate) -> str:
    """A sentence on what a return is, and on where the estimate comes from."""
    steps = (
        "one decision"
        if estimate.horizon == 1
        else "an episode"
        if estimate.horizon is None
        else f"up to {estimate.horizon:,} steps"
    )
    text = f"A return is that of {steps}" + (f", discounted by {estimate.gamma:g}." if estimate.gamma < 1 else ".")
    if estimate.estimator is None:
        return text
    method = f"{ESTIMATOR_NAMES[estimate.estimator]}, from {format_count(estimate.episodes, 'episode')}."
    return " ".join([text, method, *estimate.caveats])


def estimator_table(estimate: Estimate) -> tuple[list[str], list[list[str]]]:
    """An estimator that is not to be trusted shows no figure, which a reader could take for one that is."""
    rows = [
        [ESTIMATOR_NAMES[name], "unsupported" if result.problem else format_interval(result.value, result.ci95)]
        for name, result in estimate.estimators.items()
    ]
    return ["Estimator", "Return"], rows


def estimate_sections(estimate: Estimate, title_suffix: str = "") -> Iterator[Markup]:
    header, rows = estimator_table(estimate)
    problems = [result.problem or "" for result in estimate.estimators.values()]
    estimators = table([*header, "Why"], [[*row, problem] for row, problem in zip(rows, problems, strict=True)])
    yield section(f"Estimators{title_suffix}", tag("p", describe_method(estimate)), estimators)
    diagnostics = [
        [
            title,
            (format_percent if key in ("share_outside", "share_novel", "largest_weight") else format_number)(
                estimate.diagnostics[key]
            ),
            note,
        ]
        for key, (title, note) in _DIAGNOSTICS.items()
        if key in estimate.diagnostics
    ]
    yield section(f"Diagnostics{title_suffix}", table(["Check", "Value", "Meaning"], diagnostics))


def estimate_page(
    estimate: Estimate, policy_name: str, logged_returns: np.ndarray, data_summary: Sequence[str]
) -> bytes:
    percentiles = np.linspace(0, 100, min(_CHART_POINTS, max(2, len(logged_returns))))
    lines = [
        Line("Logged episodes", percentiles, np.percentile(logged_returns, percentiles)),
        Line("The logger's mean", [0, 100], estimate.logged_value),
    ]
    if estimate.value is not None:
        margin = np.nan if estimate.ci95 is None else (estimate.ci95[1] - estimate.ci95[0]) / 2
        lines.append(Line("The policy's estimate", [0, 100], estimate.value, margin))
    chart = line_chart(
        "Return", "The logged episodes, from worst to best.", lines, "percentile", wide=True, legend=True
    )
    return document(
        policy_name,
        "Off-policy evaluation",
        section("Findings", finding_list([conclusion(estimate)]), chart),
        *estimate_sections(estimate),
        section("What was read", *(tag("p", line) for line in data_summary)),
    )
