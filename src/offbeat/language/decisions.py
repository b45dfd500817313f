"""A language model as a classifier over discrete actions: its actions, its side inputs, and its action head.

A side input is a column of a row that the model gets beside the text, such as the direction that an agent faces.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.errors import InputError
from offbeat.language.causal_lm import CausalLM, TokenIds, pad
from offbeat.language.models import LanguageModel

MAX_INTEGER_CATEGORIES = 64


def parse_label(cell: Any) -> Any:
    """A cell's value, whatever type the table saved it as: 2, 2.0 and "2" all give 2."""
    if isinstance(cell, str):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            return cell.strip()
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


@dataclass(frozen=True)
class SideInput:
    """How one column is encoded: one-hot over `categories`, or else standardised. Policy files store these fields."""

    name: str
    categories: Sequence[Any] = ()
    mean: Sequence[float] = ()
    deviation: Sequence[float] = ()
    """The standard deviation, or 1 where that is 0."""

    @staticmethod
    def fit(name: str, values: Sequence[Any]) -> "SideInput":
        """Strings, or a few distinct integers, are categories. Anything else must be numeric."""
        if all(isinstance(value, str | int) for value in values):
            distinct = sorted(set(values), key=str)
            if len(distinct) <= MAX_INTEGER_CATEGORIES or any(isinstance(value, str) for value in distinct):
                return SideInput(name, categories=distinct)

        try:
            numbers = np.array(values, np.float64).reshape(len(values), -1)
        except (TypeError, ValueError):
            raise InputError(f"The column {name!r} must hold labels, or as many numbers in every row.") from None
        mean, std = np.nanmean(numbers, axis=0), np.nanstd(numbers, axis=0)
        return SideInput(name, mean=mean.tolist(), deviation=np.where(std > 0, std, 1).tolist())

    @property
    def feature_count(self) -> int:
        return len(self.categories) + len(self.mean)

    def encode(self, value: Any) -> np.ndarray:
        """(feature_count,). An unknown category or a non-finite number is refused."""
        if self.categories:
            if value not in self.categories:
                raise InputError(f"{self.name} is {value!r:.60}, but the policy knows only {self.categories!r:.200}.")
            return np.array([value == category for category in self.categories], np.float64)

        try:
            features = (np.array(value, np.float64).reshape(self.feature_count) - self.mean) / self.deviation
        except (TypeError, ValueError):
            features = np.array(np.nan)
        if not np.isfinite(features).all():
            raise InputError(f"{self.name} is {value!r:.60}, but must be {self.feature_count} finite number(s).")
        return features


@dataclass(frozen=True)
class DecisionSpec:
    """The actions and the side inputs of a policy that picks actions. Policy files store these fields."""

    actions: Sequence[Any]
    """As the data has them: integers, or names."""
    sides: Sequence[SideInput]

    @cached_property
    def feature_count(self) -> int:
        return sum(side.feature_count for side in self.sides)

    def encode_side_inputs(self, row: Mapping[str, Any]) -> np.ndarray:
        """(feature_count,), in float32."""
        if missing := [side.name for side in self.sides if row.get(side.name) is None]:
            raise InputError(f"the side input {missing[0]!r} is missing.")
        features = [side.encode(parse_label(row[side.name])) for side in self.sides]
        return np.concatenate([np.zeros(0), *features]).astype(np.float32)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "DecisionSpec":
        return DecisionSpec(stored["actions"], [SideInput(**side) for side in stored["sides"]])


class ActionHead(nn.Module):
    """Appends a learned query token to the text, and classifies its final hidden state h:

        query = exp(log_size) * (question[0] + side features @ question[1:])
        log pi = log_softmax(answer(layer_norm(h)))

    The side inputs are in the query's embedding, so that every layer attends to the text in their light.
    """

    def __init__(self, model: LanguageModel, decisions: DecisionSpec) -> None:
        super().__init__()
        self._causal_lm = CausalLM(model.network)
        embedding = model.network.get_input_embeddings()
        typical_embeddings = embedding(torch.arange(min(1000, model.vocab_size), device=model.device)).detach()

        self.log_size = nn.Parameter(typical_embeddings.std().log())
        self.question = nn.Parameter(torch.randn(1 + decisions.feature_count, embedding.embedding_dim))
        self.answer = nn.Linear(model.network.get_output_embeddings().in_features, len(decisions.actions))
        nn.init.zeros_(self.answer.weight)
        self.to(model.device)

    def forward(self, texts: Sequence[TokenIds], side_features: np.ndarray) -> Tensor:
        """(B, actions) log-probabilities, from B tokenised texts and their (B, feature_count) side features."""
        device = self.question.device
        input_ids, _ = pad([[*text, 0] for text in texts], device)  # the 0 holds the query's place
        lengths = torch.tensor([len(text) for text in texts], device=device)
        query_positions = (torch.arange(len(texts), device=device), lengths)

        features = torch.from_numpy(side_features).to(device)
        queries = self.log_size.exp() * (self.question[0] + features @ self.question[1:])
        embedding = self._causal_lm.network.get_input_embeddings()
        with embedding.register_forward_hook(lambda _, __, output: output.index_put(query_positions, queries)):
            hidden = self._causal_lm.hidden_states(input_ids)[query_positions]
        return self.answer(nn.functional.layer_norm(hidden, hidden.shape[1:])).log_softmax(dim=1)
