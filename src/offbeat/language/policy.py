"""Language policies, and their file: the trained weights, and the name and revision of the model under them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from offbeat import settings, storage
from offbeat.data.blocks import canonical_name
from offbeat.errors import InputError
from offbeat.language import records
from offbeat.language.base import base_header, base_recipe, check_same_weights
from offbeat.language.decisions import Decisions, Head, label_of
from offbeat.language.generation import PROMPTS_AT_ONCE, complete, text_of
from offbeat.language.messages import TemplateInputs
from offbeat.language.models import LanguageModel, open_model
from offbeat.language.sampling_params import SamplingParams
from offbeat.policies.seeding import seeded_torch
from offbeat.policies.tensors import copy_into, to_numpy
from offbeat.storage import Tensors

KIND = "language"


class TextPolicy:
    """It completes prompts."""

    def __init__(
        self, model: LanguageModel, max_new_tokens: int, metadata: Mapping[str, Any], seed: int | None = None
    ) -> None:
        self.model, self.max_new_tokens, self.metadata = model, max_new_tokens, dict(metadata)
        self._rng = np.random.default_rng(seed)

    def act(
        self,
        prompt: Any,
        deterministic: bool = True,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 1.0,
        tools: Sequence[Any] | None = None,
    ) -> str:
        """The completion of a text, or of chat messages. Deterministic means the likeliest token at each step."""
        return self.act_batch(
            [prompt], deterministic, max_new_tokens=max_new_tokens, temperature=temperature, tools=tools
        )[0]

    def act_batch(
        self,
        prompts: Sequence[Any],
        deterministic: bool = True,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 1.0,
        tools: Sequence[Any] | None = None,
    ) -> list[str]:
        if isinstance(prompts, str):
            raise InputError("act_batch takes a list of prompts. For one, use act.")
        length = settings.convert("max_new_tokens", max_new_tokens, int | None, {"at least": 1}) or self.max_new_tokens
        sampling, ids = SamplingParams(settings.convert("temperature", temperature, float, {"above": 0})), []
        inputs = TemplateInputs(records.structured(tools))
        for index, prompt in enumerate(prompts):
            with records.at(f"Prompt {index}"):
                ids.append(records.prompt_ids(self.model, records.text_of(prompt, "prompt"), length, inputs=inputs))
        done = complete(self.model, ids, length, sampling, None if deterministic else self._rng)
        return [text_of(self.model, own) for own in done]

    def trained(self) -> dict[str, nn.Parameter]:
        return {f"network.{name}": own for name, own in self.model.trained().items()}

    def save(self, path: Path, provenance: Mapping[str, Any]) -> None:
        _save(self, path, {"max_new_tokens": self.max_new_tokens, "provenance": provenance})


class DecisionPolicy:
    """It picks actions. An observation is text, token ids, or a mapping of `text` or `ids` and the side inputs."""

    def __init__(
        self, model: LanguageModel, decisions: Decisions, metadata: Mapping[str, Any], seed: int | None = None
    ) -> None:
        self.model, self.decisions, self.metadata = model, decisions, dict(metadata)
        self._rng = np.random.default_rng(seed)
        with seeded_torch(seed or 0):
            self.head = Head(model, decisions)

    def reset(self) -> None:
        """It has no memory to clear."""

    def act(self, obs: Any, deterministic: bool = True, *, mask: Any = None) -> Any:
        """One of the actions that the data had. `mask` flags the legal ones, in the order of `decisions.actions`."""
        return self.act_batch([obs], mask=mask, deterministic=deterministic)[0][0]

    @torch.no_grad()
    def act_batch(
        self, obs: Any, state: None = None, *, first: Any = None, mask: Any = None, deterministic: bool = True
    ) -> tuple[list[Any], None]:
        """`(actions, None)` for a list of observations, or for a mapping of columns as a vector environment gives."""
        if isinstance(obs, Mapping):
            obs = [dict(zip(obs, row, strict=True)) for row in zip(*obs.values(), strict=True)]
        if isinstance(obs, str) or not len(obs):
            raise InputError("act_batch takes a list of observations. For one, use act.")
        ids, features = zip(*(self._read(index, own) for index, own in enumerate(obs)), strict=True)
        parts = (slice(at, at + PROMPTS_AT_ONCE) for at in range(0, len(ids), PROMPTS_AT_ONCE))
        scores = torch.cat([self.head(ids[part], np.stack(features[part])) for part in parts]).cpu().numpy()
        if not deterministic:
            scores = scores + self._rng.gumbel(size=scores.shape)
        if mask is not None:
            legal = np.asarray(mask, bool)
            if legal.shape not in (scores.shape, scores.shape[1:]) or not legal.any(axis=-1).all():
                raise InputError(f"The mask must flag at least one of {scores.shape[1]} actions for each observation.")
            scores = np.where(legal, scores, -np.inf)
        return [self.decisions.actions[index] for index in scores.argmax(axis=1)], None

    def trained(self) -> dict[str, nn.Parameter]:
        network = {f"network.{name}": own for name, own in self.model.trained().items()}
        return network | {f"head.{name}": own for name, own in self.head.named_parameters()}

    def save(self, path: Path, provenance: Mapping[str, Any]) -> None:
        _save(self, path, {"decisions": self.decisions.to_json(), "provenance": provenance})

    def _read(self, index: int, obs: Any) -> tuple[list[int], np.ndarray]:
        obs = records.plain(obs)
        is_ids = isinstance(obs, list) and all(isinstance(own, int) for own in obs)
        named = obs if isinstance(obs, Mapping) else {"ids" if is_ids else "text": obs}
        row = {canonical_name(name): value for name, value in named.items()}
        with records.at(f"Observation {index}"):
            return observed_ids(self.model, row), self.decisions.features(row)


def observed_ids(model: LanguageModel, row: Mapping[str, Any], limit: int | None = None) -> list[int]:
    """Ids are used as they are, if the row has them."""
    if row.get("ids") is None:
        return records.prompt_ids(model, records.text_of(row.get("text"), "text"), 1, limit)
    ids = label_of(row["ids"])
    if not (isinstance(ids, list) and all(isinstance(label_of(own), int) for own in ids)):
        raise InputError(f"ids is {ids!r:.60}, but must be a list of whole numbers.")
    return records.fitting(model, list(map(label_of, ids)), 1, limit)


def load_policy(
    path: Path, tensors: Tensors, header: dict[str, Any], seed: int | None, device: str
) -> TextPolicy | DecisionPolicy:
    """`path` is the policy's file, from which a model's folder is looked for first."""
    return policy_on(open_model(base_recipe(header["base"], path), device), tensors, header, seed)


def policy_on(
    model: LanguageModel, tensors: Tensors, header: dict[str, Any], seed: int | None
) -> TextPolicy | DecisionPolicy:
    """A saved policy, on a model that was opened for it."""
    check_same_weights(model, header["base"])
    policy: TextPolicy | DecisionPolicy
    if "decisions" in header:
        policy = DecisionPolicy(model, Decisions.from_json(header["decisions"]), header["metadata"], seed)
    else:
        policy = TextPolicy(model, header["max_new_tokens"], header["metadata"], seed)
    copy_into(policy.trained(), tensors)
    return policy


def _save(policy: TextPolicy | DecisionPolicy, path: Path, own: dict[str, Any]) -> None:
    header = {"kind": KIND, "base": base_header(policy.model, path), "metadata": policy.metadata}
    storage.save_tensors(path, to_numpy(policy.trained()), header | own)
