"""How much an honest sampler's drift matters, and which correction suits it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from offbeat.mismatch.diagnostics import Totals

_BOUNDS = (2.0, 3.0, 5.0)
_VERL_LEVELS = {"token_tis": "token", "seq_tis": "sequence"}
_TRL_MODES = {"token_tis": "token_truncate", "seq_tis": "sequence_truncate"}


@dataclass(frozen=True)
class Advice:
    size: str
    remedy: str
    details: dict[str, Any]


def advice_for(totals: Totals, value: Mapping[str, float]) -> Advice:
    """A sequence's weight removes the bias but its variance grows with length, so it is for when its ESS is high."""
    k3 = value["k3"]
    # An ESS read off a few sequences misses the rare heavy ones. Independent gaps would give this.
    ess = min(value["sequence_ess"], math.exp(-float(totals.squared_gap.mean())))
    if k3 < 1e-3 and ess >= 0.95:
        remedy = "No correction is needed. Audit again if sequences get much longer, or the sampler changes."
        return Advice("too small to matter", remedy, _details("negligible", "none", None))

    grade = "mild" if k3 < 1e-2 else "moderate" if k3 < 0.1 else "severe"
    if ess >= 0.5:
        mode, reason = "seq_tis", "whole-sequence weights are affordable here, and nearly unbiased"
        C = next((C for C in _BOUNDS if np.mean(totals.log_ratio > math.log(C)) <= 0.02), _BOUNDS[-1])
    else:
        mode, reason, C = "token_tis", "whole-sequence weights would leave too little of the sample", _BOUNDS[0]
    remedy = f"Use {mode} with C = {C:g}: {reason}."
    if grade == "severe":
        remedy += " A gap this large leaves real bias, so narrow it too: sync weights more often, or quantise less."
    return Advice(f"the drift is {grade}", remedy, _details(grade, mode, C))


def _details(grade: str, mode: str, C: float | None) -> dict[str, Any]:
    verl: dict[str, Any] = {"algorithm.rollout_correction.rollout_is": _VERL_LEVELS.get(mode)}
    trl: dict[str, Any] = {"vllm_importance_sampling_correction": C is not None}
    if C is not None:
        verl["algorithm.rollout_correction.rollout_is_threshold"] = C
        trl |= {"vllm_importance_sampling_mode": _TRL_MODES[mode], "vllm_importance_sampling_clip_max": C}
    return {"grade": grade, "correction": mode, "C": C, "verl": verl, "trl": trl}
