"""`offbeat bias`: what each correction costs on one problem, and as the problem changes."""

import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from offbeat import settings as setting_tools
from offbeat import storage
from offbeat.errors import InputError
from offbeat.mismatch.config import BiasConfig
from offbeat.mismatch.enumeration import Cost, check_size, exact_costs, row_count
from offbeat.mismatch.weights import MODES, to_numpy
from offbeat.pages.charts import Line, legend_entry, line_chart
from offbeat.pages.markup import document, format_number, grid, section, table, tag

_ZERO = 1e-12  # a relative bias under this is rounding
_HEADER = ("Correction", "Bias", "Bias / |gradient|", "Variance", "MSE")


@dataclass(frozen=True)
class Costs:
    settings: BiasConfig
    logits_train: np.ndarray
    logits_sampler: np.ndarray
    gradient: np.ndarray
    """(rows, V): the true one."""
    corrections: dict[str, Cost]
    report: Path | None = None

    @property
    def gradient_norm(self) -> float:
        return float(np.linalg.norm(self.gradient))

    def caption(self) -> str:
        own = self.settings
        return (
            f"Exact, over all {own.vocabulary**own.length:,} sequences: vocabulary {own.vocabulary}, length "
            f"{own.length}, logits per {own.policy}, {own.reward.replace('_', '-')} reward, C {own.C:g}, batch "
            f"{own.batch}. The true gradient has norm {format_number(self.gradient_norm)}."
        )

    def table(self) -> tuple[tuple[str, ...], list[list[str]]]:
        rows = []
        for mode, cost in self.corrections.items():
            bias, norm = self.significant_bias(mode), self.gradient_norm
            rows.append(
                [mode, f"{bias:.3g}", f"{bias / norm if norm else 0:.1%}", f"{cost.variance:.2e}", f"{cost.mse:.2e}"]
            )
        return _HEADER, rows

    def significant_bias(self, mode: str) -> float:
        bias = self.corrections[mode].bias
        return bias if bias > _ZERO * self.gradient_norm else 0.0


def bias(
    *,
    logits_train: ArrayLike | None = None,
    logits_sampler: ArrayLike | None = None,
    out: str | os.PathLike | None = None,
    **settings: Any,
) -> Costs:
    """The true gradient of a small sequence policy, and each correction's exact bias, variance and MSE.

    Args:
        logits_train: (rows, V) logits of your own. By default they are standard normal.
        logits_sampler: the same for the sampler. By default, the trainer's plus noise of size `mismatch`.
        out: an HTML file for the table, and for sweeps over mismatch, length and C.
        settings: any flag of `offbeat bias --help`, with underscores for dashes.
    """
    config = setting_tools.parse_config(BiasConfig, settings)
    check_size(config.vocabulary, config.length)
    path = None if out is None else storage.page_path(out)
    shape = (row_count(config.vocabulary, config.length, config.policy), config.vocabulary)
    drawn = np.random.default_rng(config.seed).standard_normal((shape[0], 2, shape[1]))
    train = drawn[:, 0] if logits_train is None else _checked("logits_train", logits_train, shape)
    sampler = train + config.mismatch * drawn[:, 1]
    sampler = sampler if logits_sampler is None else _checked("logits_sampler", logits_sampler, shape)
    costs = _solve(config, train, sampler)
    if path is not None:
        summary = table(*costs.table())
        storage.write_atomically(
            path, document("What each correction costs", costs.caption(), summary, *_sweeps(costs))
        )
    return replace(costs, report=path)


def _checked(name: str, logits: ArrayLike, shape: tuple[int, int]) -> np.ndarray:
    try:
        array = to_numpy(logits).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not a rectangular array of numbers.") from error
    if array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}, but the vocabulary, length and policy given need {shape}.")
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinity. To rule a token out, give it a very low logit, such as -50.")
    return array


def _solve(config: BiasConfig, train: np.ndarray, sampler: np.ndarray) -> Costs:
    rows = row_count(config.vocabulary, config.length, config.policy)
    keywords = {name: asdict(config)[name] for name in ("policy", "reward", "baseline", "C", "batch")}
    return Costs(config, train, sampler, *exact_costs(train[:rows], sampler[:rows], config.length, **keywords))


def _sweeps(costs: Costs) -> Iterator[Markup]:
    config, train, sampler = costs.settings, costs.logits_train, costs.logits_sampler
    factors, lengths = [0.125, 0.25, 0.5, 1, 2, 4], range(1, config.length + 1)
    bounds = [1, 1.25, 1.5, 2, 3, 5, 10]
    yield _sweep(
        "By mismatch",
        "deviation of the gap in logits",
        {f * float((sampler - train).std()): _solve(config, train, train + f * (sampler - train)) for f in factors},
    )
    yield _sweep("By length", "tokens", {n: _solve(replace(config, length=n), train, sampler) for n in lengths})
    yield _sweep("By C", "C", {bound: _solve(replace(config, C=bound), train, sampler) for bound in bounds})


def _sweep(title: str, x_label: str, points: dict[Any, Costs]) -> Markup:
    norms = np.array([max(at.gradient_norm, 1e-150) for at in points.values()])

    def chart(name: str, power: int, value: Callable[[Costs, str], float]) -> Markup:
        values = np.array([[value(at, mode) for at in points.values()] for mode in MODES]) / norms**power
        lines = [Line(mode, list(points), own) for mode, own in zip(MODES, values, strict=True)]
        # A log axis would hide a bias of 0, and squeeze a narrow range into one line.
        is_wide = power == 2 and values.max() > 30 * values[values > 0].min(initial=np.inf)
        return line_chart(name, f"Over |gradient|{'²' * (power == 2)}.", lines, x_label, log_y=bool(is_wide))

    charts = [
        chart("Bias", 1, Costs.significant_bias),
        chart("Variance", 2, lambda at, mode: at.corrections[mode].variance),
        chart("Mean squared error", 2, lambda at, mode: at.corrections[mode].mse),
    ]
    return section(title, tag("div", *(legend_entry(mode, colour) for colour, mode in enumerate(MODES))), grid(charts))
