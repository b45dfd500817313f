"""GRPO's entry in the registry. The rest of the package needs the `language` extra, which a report does not."""

from offbeat.errors import InputError, import_extra
from offbeat.grpo.config import GRPOConfig
from offbeat.grpo.report import REPORT
from offbeat.training.method import BuildRequest, Method, Setup


def build(request: BuildRequest) -> Setup:
    if "model" not in request.settings:
        raise InputError("There is no model. Give its name on the Hugging Face Hub, or its folder.")
    if not {"prompts", "env"} & request.inputs.keys() and request.resumed is None:
        raise InputError("There are no prompts. Give --prompts FILE, or a text environment as --env.")
    return import_extra("offbeat.grpo.building", "language").build(request)


METHOD = Method(
    config=GRPOConfig,
    inputs=("prompts", "eval_prompts", "reward", "tools", "env"),
    resume_options=("reward", "tools", "env", "server", "stop_on_bug"),
    build=build,
    memory_settings="--microbatch-tokens, --batch-prompts or --max-new-tokens",
    is_data_parallel=True,
    report=REPORT,
)
