"""A causal language model and its tokenizer: loading one, adding a LoRA adapter, and exporting it."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from offbeat import storage
from offbeat.errors import InputError, RunError, import_extra
from offbeat.language import checks
from offbeat.language.causal_lm import max_sequence_length
from offbeat.language.config import Precision
from offbeat.language.messages import check_template_kwargs
from offbeat.policies.torch_utils import seeded_torch, usable_device

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# lora_alpha / rank. It is the same at any rank, so that one learning rate suits them all.
LORA_SCALE = 2
# These can read the weights of `out_proj` and `dt_proj` without calling the layers, which would skip an adapter.
_MODELS_WITH_FUSED_PROJECTIONS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to load a model again, except the values of its trainable weights."""

    name: str
    revision: str | None = None
    lora_rank: int | None = None
    """None for full fine-tuning."""
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    precision: Precision = "fp32"
    """Of the weights as loaded. An adapter is always float32."""


@dataclass(frozen=True)
class LanguageModel:
    """A loaded model, with its tokenizer."""

    spec: ModelSpec
    """Its name is a folder's absolute path, or its revision is a commit on the Hub."""
    network: Any
    """The transformers model, with any adapter inside it. It stays in eval mode, so dropout is off."""
    tokenizer: Any
    peft_model: Any
    """peft's wrapper around the network, or None for full fine-tuning."""
    renders_whole_turns: bool = True
    """False in a run that began in format 1, which goes on as it began: with no tools, and replies as text."""
    length_limit: int | None = None
    """A bound on `max_length` besides the model's own, such as a teacher's or a server's."""

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def vocab_size(self) -> int:
        return self.network.get_input_embeddings().num_embeddings

    @cached_property
    def max_length(self) -> int | None:
        """The most tokens in a prompt and its completion together, or None for no limit."""
        return min(filter(None, [max_sequence_length(self.network.config), self.length_limit]), default=None)

    @cached_property
    def supports_padding(self) -> bool:
        """Whether prompts of unequal length can be sampled in one batch. Raises if the model cannot sample at all."""
        if checks.sampling_failure(self) is None:
            return True
        if failure := checks.sampling_failure(self, with_padding=False):
            raise checks.unsupported_model_error(self, "sample from", failure)
        return False

    @cached_property
    def stop_token_ids(self) -> list[int]:
        """The tokenizer's EOS token, then the generation config's. A chat model often ends its turn with another."""
        configured = self.network.generation_config.eos_token_id
        token_ids = [self.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
        return list(dict.fromkeys(token for token in token_ids if token is not None))

    @cached_property
    def frozen_checksums(self) -> dict[str, int]:
        """Checksums of the frozen weights: sums of their bits, which renaming or fusing them keeps.

        `bf16_checksum` is of the weights rounded to bfloat16, and so is the same in whichever precision they are.
        """
        frozen = [weights for weights in self.network.parameters() if not weights.requires_grad]
        dtypes = {"bf16_checksum": torch.bfloat16} | (
            {} if self.spec.precision == "bf16" else {"checksum": torch.float}
        )
        return {
            name: sum(int(x.to(dtype).float().view(torch.int32).sum(dtype=torch.int32)) for x in frozen) % 2**32
            for name, dtype in dtypes.items()
        }

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.network.named_parameters() if parameter.requires_grad}

    def export(self, folder: Path) -> None:
        """Write an adapter that peft loads, or a model that transformers loads. Each file is replaced atomically."""
        with storage.writing(folder), _no_progress_bars():
            folder.mkdir(exist_ok=True)
            for stale in folder.glob(f"{storage.PARTIAL_SUFFIX}*"):
                shutil.rmtree(stale)

            with tempfile.TemporaryDirectory(prefix=storage.PARTIAL_SUFFIX, dir=folder) as scratch:
                try:
                    self._save_pretrained(scratch)
                except Exception as error:  # for a full disk, tokenizers raises nothing narrower
                    raise RunError(f"Cannot write {folder}: {getattr(error, 'strerror', None) or error}.") from error
                for file in list(Path(scratch).rglob("*")):
                    if file.is_file() and file.name != "README.md":  # peft's model card is an empty form
                        target = folder / file.relative_to(scratch)
                        target.parent.mkdir(exist_ok=True)
                        file.replace(target)

    def _save_pretrained(self, folder: str) -> None:
        if self.peft_model is None:
            self.network.save_pretrained(folder)
        else:
            self.peft_model.save_pretrained(folder, save_embedding_layers=False)
        self.tokenizer.save_pretrained(folder)


def resolve_model_name(name: str) -> str:
    """A folder's absolute path, or a name on the Hub unchanged."""
    path = Path(name).expanduser()
    if not path.is_dir():
        return name
    if (path / "adapter_config.json").exists() or (path / "metrics.jsonl").exists():
        raise InputError(f"{name} is a run or an adapter, not a whole model. Give its base model, with --init RUN.")
    return str(path.resolve())


def load_model(spec: ModelSpec, device: str, *, seed: int = 0, trust_remote_code: bool = False) -> LanguageModel:
    """Load a model from safetensors files only, since the other format is a pickle.

    `seed` initialises the LoRA adapter, if the spec has one.
    """
    transformers = import_extra("transformers", "language")
    import_extra("peft", "language")  # fail before a download
    check_template_kwargs(spec.chat_template_kwargs)
    name = resolve_model_name(spec.name)
    torch_device = usable_device(device)

    try:
        revision = _resolve_commit(name, spec.revision)
        options = {"revision": revision, "trust_remote_code": trust_remote_code}
        with _no_progress_bars():
            network, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=DTYPES[spec.precision], use_safetensors=True, output_loading_info=True, **options
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise _loading_error(name, error) from error
    if missing_keys := loading_info["missing_keys"]:
        raise InputError(f"{name} lacks weights that a causal language model needs: {min(missing_keys)}.")
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise InputError(f"{name} has no usable tokenizer. Save one beside the model, with save_pretrained.")

    spec = replace(spec, name=name, revision=revision)
    peft_model = None if spec.lora_rank is None else _add_lora(network, spec, spec.lora_rank, seed)
    return LanguageModel(spec, network.to(torch_device).eval(), tokenizer, peft_model)


def describe_model(spec: ModelSpec, *, trust_remote_code: bool = False) -> tuple[Any, int, int]:
    """A model's tokenizer, number of parameters and vocabulary size. No weights are read."""
    transformers, name = import_extra("transformers", "language"), resolve_model_name(spec.name)
    try:
        options = {"revision": _resolve_commit(name, spec.revision), "trust_remote_code": trust_remote_code}
        config = transformers.AutoConfig.from_pretrained(name, **options)
        with torch.device("meta"):
            network = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    except (OSError, ValueError, RuntimeError) as error:
        raise _loading_error(name, error) from error
    return tokenizer, network.num_parameters(), network.get_input_embeddings().num_embeddings


def token_text(tokenizer: Any, token: int) -> str:
    """A token as it reads in mid-text. Decoded alone, it may lose its leading space."""
    anchor = tokenizer.encode("a", add_special_tokens=False)
    return str(tokenizer.decode([*anchor, token])).removeprefix(tokenizer.decode(anchor))


def _add_lora(network: Any, spec: ModelSpec, rank: int, seed: int) -> Any:
    """Put an adapter on the network's linear layers, in place, and return peft's wrapper."""
    import peft
    from transformers.pytorch_utils import Conv1D

    lora_config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=LORA_SCALE * rank,
        target_modules="all-linear",
        exclude_modules=_layers_without_lora(network) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
    )
    try:
        with seeded_torch(seed):
            return peft.get_peft_model(network, lora_config, revision=spec.revision)
    except ValueError as error:
        raise InputError(f"peft cannot put an adapter on {spec.name} ({error!s:.300}). Use --full-weights.") from error


@torch.no_grad()
def _layers_without_lora(network: Any) -> list[str]:
    """The names of the linear layers that cannot take an adapter, such as a router that also picks the experts."""
    excluded: set[str] = set()

    def exclude_if_not_linear(name: str, layer: nn.Linear, inputs: tuple[Tensor, ...], output: Any) -> None:
        if not isinstance(output, Tensor) or output.shape != (*inputs[0].shape[:-1], layer.out_features):
            excluded.add(name)

    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, nn.Linear)}
    subclassed = {name: layer for name, layer in layers.items() if type(layer) is not nn.Linear}
    if subclassed:
        with contextlib.ExitStack() as hooks:
            for name, layer in subclassed.items():
                hooks.enter_context(layer.register_forward_hook(partial(exclude_if_not_linear, name)))
            network(input_ids=torch.ones(1, 2, dtype=torch.long, device=network.device), use_cache=False)

    if network.config.model_type in _MODELS_WITH_FUSED_PROJECTIONS:
        excluded.update(name for name in layers if name.endswith((".out_proj", ".dt_proj")))
    return sorted(excluded)


def _resolve_commit(name: str, revision: str | None) -> str | None:
    """The commit that a revision on the Hub points to, or None for a folder.

    A branch moves, and an adapter on other base weights would be silently wrong.
    """
    from transformers.utils import cached_file

    if Path(name).is_dir():
        return None
    return Path(cached_file(name, "config.json", revision=revision)).parent.name  # the cache names folders by commit


def _loading_error(name: str, error: Exception) -> InputError:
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
def _no_progress_bars() -> Iterator[None]:
    """Hide transformers' progress bars, which would interrupt offbeat's at every checkpoint."""
    from transformers.utils import logging

    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()
