"""Language policies, and their file: the trainable weights, and a reference to the base model under them."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from offbeat import settings, storage
from offbeat.data.blocks import canonical_name
from offbeat.errors import InputError, notify
from offbeat.language import tables
from offbeat.language.decisions import ActionHead, DecisionSpec, parse_label
from offbeat.language.generation import INFERENCE_BATCH_SIZE, SamplingParams, detokenise, generate
from offbeat.language.messages import TemplateInputs
from offbeat.language.models import LanguageModel, ModelSpec, load_model, resolve_model_name
from offbeat.language.prompts import check_prompt_ids, encode_prompt
from offbeat.policies.torch_utils import copy_into, seeded_torch, to_numpy
from offbeat.storage import Tensors

KIND = "language"


class TextPolicy:
    """A language model that completes prompts. If it was trained with several turns, text is the user's message."""

    def __init__(
        self,
        model: LanguageModel,
        max_new_tokens: int,
        metadata: Mapping[str, Any],
        seed: int | None = None,
        *,
        has_turns: bool = False,
    ) -> None:
        self.model, self.has_turns = model, has_turns
        self.max_new_tokens = max_new_tokens
        self.metadata = dict(metadata)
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
        """The completion of a text, or of chat messages. `deterministic` means greedy decoding."""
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
        """The completion of each of a list of prompts. `deterministic` means greedy decoding."""
        if isinstance(prompts, str):
            raise InputError("act_batch takes a list of prompts. For one, use act.")
        max_new_tokens = settings.convert("max_new_tokens", max_new_tokens, int | None, {"at least": 1})
        max_new_tokens = max_new_tokens or self.max_new_tokens
        sampling = SamplingParams(settings.convert("temperature", temperature, float, {"above": 0}))
        inputs = TemplateInputs(tools=tables.restore_structure(tools))

        prompt_ids = []
        for index, prompt in enumerate(prompts):
            with tables.prefix_errors(f"Prompt {index}"):
                text = tables.parse_text_or_chat(prompt, "prompt")
                text = [{"role": "user", "content": text}] if self.has_turns and isinstance(text, str) else text
                prompt_ids.append(encode_prompt(self.model, text, max_new_tokens, inputs=inputs))

        completions = generate(self.model, prompt_ids, max_new_tokens, sampling, None if deterministic else self._rng)
        return [detokenise(self.model, completion) for completion in completions]

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        return _network_parameters(self.model)

    def save(self, path: Path, provenance: Mapping[str, Any]) -> None:
        _save(
            self, path, {"max_new_tokens": self.max_new_tokens, "has_turns": self.has_turns, "provenance": provenance}
        )


class DecisionPolicy:
    """A language model that picks discrete actions.

    An observation is text, token ids, or a mapping of `text` or `ids` and the side inputs.
    """

    def __init__(
        self, model: LanguageModel, decisions: DecisionSpec, metadata: Mapping[str, Any], seed: int | None = None
    ) -> None:
        self.model = model
        self.decisions = decisions
        self.metadata = dict(metadata)
        self._rng = np.random.default_rng(seed)
        with seeded_torch(seed or 0):
            self.head = ActionHead(model, decisions)

    def reset(self) -> None:
        """Do nothing, since this policy keeps no state between steps."""

    def act(self, obs: Any, deterministic: bool = True, *, mask: Any = None) -> Any:
        """One of the actions that the data had. `mask` flags the legal ones, in the order of `decisions.actions`."""
        actions, _ = self.act_batch([obs], mask=mask, deterministic=deterministic)
        return actions[0]

    @torch.no_grad()
    def act_batch(
        self, obs: Any, state: None = None, *, first: Any = None, mask: Any = None, deterministic: bool = True
    ) -> tuple[list[Any], None]:
        """`(actions, None)` for a list of observations, or for a mapping of columns as a vector environment gives."""
        if isinstance(obs, Mapping):
            obs = [dict(zip(obs, row, strict=True)) for row in zip(*obs.values(), strict=True)]
        if isinstance(obs, str) or not len(obs):
            raise InputError("act_batch takes a list of observations. For one, use act.")

        scores = self._log_probs(obs)
        if not deterministic:  # the Gumbel-max trick
            scores = scores + self._rng.gumbel(size=scores.shape)
        if mask is not None:
            is_legal = np.asarray(mask, bool)
            if is_legal.shape not in (scores.shape, scores.shape[1:]) or not is_legal.any(axis=-1).all():
                raise InputError(f"The mask must flag at least one of {scores.shape[1]} actions for each observation.")
            scores = np.where(is_legal, scores, -np.inf)
        return [self.decisions.actions[index] for index in scores.argmax(axis=1)], None

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        return _network_parameters(self.model) | dict(self.head.named_parameters(prefix="head"))

    def save(self, path: Path, provenance: Mapping[str, Any]) -> None:
        _save(self, path, {"decisions": self.decisions.to_json(), "provenance": provenance})

    def _log_probs(self, observations: Sequence[Any]) -> np.ndarray:
        """(B, actions)."""
        texts, side_features = [], []
        for index, obs in enumerate(observations):
            row = _observation_as_row(obs)
            with tables.prefix_errors(f"Observation {index}"):
                texts.append(encode_observation(self.model, row))
                side_features.append(self.decisions.encode_side_inputs(row))

        batches = [slice(start, start + INFERENCE_BATCH_SIZE) for start in range(0, len(texts), INFERENCE_BATCH_SIZE)]
        return torch.cat([self.head(texts[batch], np.stack(side_features[batch])) for batch in batches]).cpu().numpy()


LanguagePolicy = TextPolicy | DecisionPolicy


def encode_observation(model: LanguageModel, row: Mapping[str, Any], max_prompt_tokens: int | None = None) -> list[int]:
    """The row's `ids` if it has them, or else its `text` tokenised. Room is left for the action head's one token."""
    if row.get("ids") is None:
        text = tables.parse_text_or_chat(row.get("text"), "text")
        return encode_prompt(model, text, max_new_tokens=1, max_prompt_tokens=max_prompt_tokens)

    cell = parse_label(row["ids"])
    if not (isinstance(cell, list) and all(isinstance(parse_label(token), int) for token in cell)):
        raise InputError(f"ids is {cell!r:.60}, but must be a list of whole numbers.")
    token_ids = [parse_label(token) for token in cell]
    check_prompt_ids(model, token_ids, max_new_tokens=1, max_prompt_tokens=max_prompt_tokens)
    return token_ids


def load_policy(path: Path, tensors: Tensors, header: dict[str, Any], seed: int | None, device: str) -> LanguagePolicy:
    """Load the base model of the policy file at `path`, and put the file's `tensors` on it."""
    spec = find_base_model(header["base"], path)
    if header["base"].get("precision") == "bf16" and device != "cpu":  # most CPUs are slow in bfloat16
        spec = replace(spec, precision="bf16")
    return restore_policy(load_model(spec, device), tensors, header, seed)


def restore_policy(model: LanguageModel, tensors: Tensors, header: dict[str, Any], seed: int | None) -> LanguagePolicy:
    """Put a policy file's contents on its base model, which is already loaded."""
    if any(header["base"].get(name, checksum) != checksum for name, checksum in model.frozen_checksums.items()):
        notify(f"The weights of {model.spec.name} are not those that this policy's adapter was trained on.")

    policy: LanguagePolicy
    if "decisions" in header:
        policy = DecisionPolicy(model, DecisionSpec.from_json(header["decisions"]), header["metadata"], seed)
    else:
        policy = TextPolicy(
            model, header["max_new_tokens"], header["metadata"], seed, has_turns=bool(header.get("has_turns"))
        )
    copy_into(policy.trainable_parameters(), tensors)
    return policy


def find_base_model(reference: Mapping[str, Any], policy_file: Path, given_name: str | None = None) -> ModelSpec:
    """The base model that a policy file's header refers to. A model that the user has named must be that one."""
    stored_name = reference["name"]
    candidates = [Path(stored_name)]
    if "relative_path" in reference:
        candidates.insert(0, (policy_file.resolve().parent / reference["relative_path"]).resolve())
    existing = [str(folder.resolve()) for folder in candidates if (folder / "config.json").is_file()]
    is_folder = Path(stored_name).is_absolute() or "relative_path" in reference
    is_missing = is_folder and not existing

    name = existing[0] if existing else stored_name
    if given_name is not None:
        resolved_name = resolve_model_name(given_name)
        has_moved = is_missing and Path(resolved_name).name == Path(stored_name).name
        if resolved_name not in (*existing, stored_name) and not has_moved:
            raise InputError(f"{policy_file} was trained from {name}, but the model is {given_name}.")
        name = given_name
    elif is_missing:
        places = " or at ".join(dict.fromkeys(map(str, candidates)))
        raise InputError(f"The model under {policy_file} is not at {places}. Put its folder there.")
    return ModelSpec(name, reference["revision"], reference["lora_rank"], reference.get("chat_template_kwargs", {}))


def _base_model_reference(model: LanguageModel, policy_file: Path) -> dict[str, Any]:
    """What a policy file's header says of its base model.

    A folder gets a relative path, for a project that moves, and an absolute one, for a policy file that moves alone.
    """
    spec = model.spec
    reference: dict[str, Any] = {"name": spec.name, "revision": spec.revision, "lora_rank": spec.lora_rank}
    if Path(spec.name).is_absolute():
        with contextlib.suppress(ValueError):  # no relative path leads to another drive
            reference["relative_path"] = Path(os.path.relpath(spec.name, policy_file.resolve().parent)).as_posix()
    if spec.chat_template_kwargs:
        reference["chat_template_kwargs"] = dict(spec.chat_template_kwargs)
    return reference | {"precision": spec.precision} | model.frozen_checksums


def _save(policy: LanguagePolicy, path: Path, extra_header: dict[str, Any]) -> None:
    header = {"kind": KIND, "base": _base_model_reference(policy.model, path), "metadata": policy.metadata}
    storage.save_tensors(path, to_numpy(policy.trainable_parameters()), header | extra_header)


def _network_parameters(model: LanguageModel) -> dict[str, nn.Parameter]:
    return {f"network.{name}": parameter for name, parameter in model.trainable_parameters().items()}


def _observation_as_row(obs: Any) -> dict[str, Any]:
    obs = tables.to_builtins(obs)
    if isinstance(obs, Mapping):
        return {canonical_name(name): value for name, value in obs.items()}
    is_token_ids = isinstance(obs, list) and all(isinstance(token, int) for token in obs)
    return {"ids" if is_token_ids else "text": obs}
