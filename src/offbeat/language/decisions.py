"""A language model that picks one of a few actions: what it reads and chooses among, and its head."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.errors import InputError
from offbeat.language.causal_lm import CausalLM, Ids, padded
from offbeat.language.models import LanguageModel

MOST_CATEGORIES = 64


def label_of(cell: Any) -> Any:
    """A value however a table saved it: 2, 2.0 and "2" are one."""
    if isinstance(cell, str):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            return cell.strip()
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


@dataclass(frozen=True)
class Side:
    """A column of side input: one of some categories, or numbers to standardise."""

    name: str
    categories: Sequence[Any] = ()
    mean: Sequence[float] = ()
    deviation: Sequence[float] = ()

    @staticmethod
    def fitted(name: str, values: Sequence[Any]) -> "Side":
        if all(isinstance(own, str | int) for own in values):
            distinct = sorted(set(values), key=str)
            if len(distinct) <= MOST_CATEGORIES or any(isinstance(own, str) for own in distinct):
                return Side(name, distinct)
        try:
            numbers = np.array(values, np.float64).reshape(len(values), -1)
        except (TypeError, ValueError):
            raise InputError(f"The column {name!r} must hold labels, or as many numbers in every row.") from None
        mean, deviation = np.nanmean(numbers, axis=0), np.nanstd(numbers, axis=0)
        return Side(name, (), mean.tolist(), np.where(deviation > 0, deviation, 1).tolist())

    @property
    def width(self) -> int:
        return len(self.categories) + len(self.mean)

    def features(self, value: Any) -> np.ndarray:
        if self.categories:
            if value not in self.categories:
                raise InputError(f"{self.name} is {value!r:.60}, but the policy knows only {self.categories!r:.200}.")
            return np.array([value == own for own in self.categories], np.float64)
        try:
            numbers = (np.array(value, np.float64).reshape(self.width) - self.mean) / self.deviation
        except (TypeError, ValueError):
            numbers = np.array(np.nan)
        if not np.isfinite(numbers).all():
            raise InputError(f"{self.name} is {value!r:.60}, but must be {self.width} finite number(s).")
        return numbers


@dataclass(frozen=True)
class Decisions:
    actions: Sequence[Any]
    """As the data has them: whole numbers, or names."""
    sides: Sequence[Side]

    @cached_property
    def width(self) -> int:
        return sum(side.width for side in self.sides)

    def features(self, row: Mapping[str, Any]) -> np.ndarray:
        if missing := [side.name for side in self.sides if row.get(side.name) is None]:
            raise InputError(f"the side input {missing[0]!r} is missing.")
        parts = [side.features(label_of(row[side.name])) for side in self.sides]
        return np.concatenate([np.zeros(0), *parts]).astype(np.float32)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(described: dict[str, Any]) -> "Decisions":
        return Decisions(described["actions"], [Side(**own) for own in described["sides"]])


class Head(nn.Module):
    """One more token follows the text, and the action is read off its state.

    The side input is that token's embedding, so that every layer can look at the text in its light.
    """

    def __init__(self, model: LanguageModel, decisions: Decisions) -> None:
        super().__init__()
        self._halves, embeddings = CausalLM(model.network), model.network.get_input_embeddings()
        usual = embeddings(torch.arange(min(1000, model.vocabulary), device=model.device)).detach()
        self.log_size = nn.Parameter(usual.std().log())
        self.question = nn.Parameter(torch.randn(1 + decisions.width, embeddings.embedding_dim))
        self.answer = nn.Linear(model.network.get_output_embeddings().in_features, len(decisions.actions))
        nn.init.zeros_(self.answer.weight)
        self.to(model.device)

    def forward(self, ids: Sequence[Ids], features: np.ndarray) -> Tensor:
        """(B, actions) log-probabilities."""
        device = self.question.device
        tokens, _ = padded([[*own, 0] for own in ids], device)
        place = torch.arange(len(ids), device=device), torch.tensor([len(own) for own in ids], device=device)
        question = self.log_size.exp() * (self.question[0] + torch.from_numpy(features).to(device) @ self.question[1:])
        embeddings = self._halves.network.get_input_embeddings()
        with embeddings.register_forward_hook(lambda _, __, embedded: embedded.index_put(place, question)):
            state = self._halves.hidden(input_ids=tokens)[place]
        return self.answer(nn.functional.layer_norm(state, state.shape[1:])).log_softmax(dim=1)
