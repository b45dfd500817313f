"""A causal language model and its tokenizer: opening one, choosing what trains, and saving it for other libraries."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from offbeat import storage
from offbeat.errors import InputError, RunError, import_extra
from offbeat.language import checks
from offbeat.language.architectures import longest_sequence, unadaptable_layers
from offbeat.language.messages import check_template_kwargs
from offbeat.policies.modules import usable_device
from offbeat.policies.seeding import seeded_torch

# The adapter's product is multiplied by this at any rank, so that one learning rate suits them all.
LORA_SCALE = 2


@dataclass(frozen=True)
class Recipe:
    """Enough to make a model again, but for the values of its trained weights."""

    name: str
    revision: str | None = None
    lora_rank: int | None = None
    """None if all of its weights train."""
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class LanguageModel:
    recipe: Recipe
    """With a folder's absolute path, or the commit that the Hub gave."""
    network: Any
    """transformers' module, with any adapter inside it. It stays in eval mode, so dropout is off."""
    tokenizer: Any
    saveable: Any
    """peft's wrapper around the network, or the network."""
    renders_whole_turns: bool = True
    """False in a run that began in format 1, which goes on as it began: with no tools, and replies as text."""

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def vocabulary(self) -> int:
        return self.network.get_input_embeddings().num_embeddings

    @cached_property
    def positions(self) -> int | None:
        return longest_sequence(self.network.config)

    @cached_property
    def can_be_padded(self) -> bool:
        """Whether prompts of unequal length can be sampled together. It raises if not even one alone can be."""
        if checks.sampling_fault(self) is None:
            return True
        if fault := checks.sampling_fault(self, is_padded=False):
            raise checks.refusal(self, "sample from", fault)
        return False

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokenizer's own comes first. A chat model often has more, to end its turn."""
        usual = self.network.generation_config.eos_token_id
        ids = [self.tokenizer.eos_token_id, *(usual if isinstance(usual, list) else [usual])]
        return list(dict.fromkeys(own for own in ids if own is not None))

    @cached_property
    def frozen_checksum(self) -> int:
        """Of the weights that do not train. A sum of their bits survives their being renamed or fused."""
        frozen = (weights for weights in self.network.parameters() if not weights.requires_grad)
        return sum(int(weights.float().view(torch.int32).sum(dtype=torch.int32)) for weights in frozen) % 2**32

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: own for name, own in self.network.named_parameters() if own.requires_grad}

    def export(self, folder: Path) -> None:
        """An adapter that peft loads, or a model that transformers does. Each file is replaced whole."""
        with storage.writing(folder), _quiet_transformers():
            folder.mkdir(exist_ok=True)
            for stale in folder.glob(f"{storage.PARTIAL_SUFFIX}*"):
                shutil.rmtree(stale)
            with tempfile.TemporaryDirectory(prefix=storage.PARTIAL_SUFFIX, dir=folder) as scratch:
                options = {} if self.recipe.lora_rank is None else {"save_embedding_layers": False}
                try:
                    self.saveable.save_pretrained(scratch, **options)
                    self.tokenizer.save_pretrained(scratch)
                except Exception as error:  # for a full disk, tokenizers raises nothing narrower
                    raise RunError(f"Cannot write {folder}: {getattr(error, 'strerror', None) or error}.") from error
                for file in list(Path(scratch).rglob("*")):
                    if file.is_file() and file.name != "README.md":  # peft's is an empty form
                        target = folder / file.relative_to(scratch)
                        target.parent.mkdir(exist_ok=True)
                        file.replace(target)


def located(name: str) -> str:
    """A folder's absolute path, or the name as it is."""
    path = Path(name).expanduser()
    if not path.is_dir():
        return name
    if (path / "adapter_config.json").exists() or (path / "metrics.jsonl").exists():
        raise InputError(f"{name} is a run or an adapter, not a whole model. Give its base model, with --init RUN.")
    return str(path.resolve())


def open_model(recipe: Recipe, device: str, *, seed: int = 0, trust_remote_code: bool = False) -> LanguageModel:
    """In float32. Weights come only from safetensors files, since the other format is a pickle."""
    transformers, peft = import_extra("transformers", "language"), import_extra("peft", "language")
    check_template_kwargs(recipe.chat_template_kwargs)
    name, place = located(recipe.name), usable_device(device)
    try:
        revision = _commit_of(name, recipe.revision)
        options = {"revision": revision, "trust_remote_code": trust_remote_code}
        with _quiet_transformers():
            network, found = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **options
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise _unopened(name, error) from error
    if found["missing_keys"]:
        raise InputError(f"{name} lacks weights that a causal language model needs: {min(found['missing_keys'])}.")
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise InputError(f"{name} has no usable tokenizer. Save one beside the model, with save_pretrained.")
    saveable = network
    if recipe.lora_rank is not None:
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=recipe.lora_rank,
            lora_alpha=LORA_SCALE * recipe.lora_rank,
            target_modules="all-linear",
            exclude_modules=unadaptable_layers(network) or None,
            fan_in_fan_out=any(isinstance(own, transformers.pytorch_utils.Conv1D) for own in network.modules()),
        )
        try:
            with seeded_torch(seed):
                saveable = peft.get_peft_model(network, lora, revision=revision)
        except ValueError as error:
            raise InputError(f"peft cannot put an adapter on {name} ({error!s:.300}). Use --full-weights.") from error
    return LanguageModel(replace(recipe, name=name, revision=revision), network.to(place).eval(), tokenizer, saveable)


def _commit_of(name: str, revision: str | None) -> str | None:
    """A branch moves, and an adapter on other weights would be wrong in silence. The cache names folders by commit."""
    from transformers.utils import cached_file

    return None if Path(name).is_dir() else Path(cached_file(name, "config.json", revision=revision)).parent.name


def _unopened(name: str, error: Exception) -> InputError:
    if "trust_remote_code" in str(error):
        return InputError(
            f"{name} needs to run its own Python code. If you trust it, give --trust-remote-code to tune, clone or "
            "audit, and load what they make with transformers."
        )
    reason = " ".join(str(error).strip().splitlines()[:1]).rstrip(".")
    return InputError(
        f"Cannot open the model {name!r} ({reason:.300}). Give a causal language model's name on the Hugging Face "
        "Hub, or a folder with its config.json, tokenizer and safetensors weights."
    )


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its bars would break into offbeat's own progress at every checkpoint."""
    from transformers.utils import logging

    was_showing = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_showing:
            logging.enable_progress_bar()
