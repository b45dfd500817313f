"""Supervised fine-tuning's entry in the registry. The rest of the package needs the `language` extra."""

from dataclasses import replace

from offbeat.cloning.report import REPORT
from offbeat.errors import import_extra
from offbeat.sft.config import SFTConfig
from offbeat.training.method import BuildRequest, Method, Setup


def build(request: BuildRequest) -> Setup:
    return import_extra("offbeat.sft.building", "language").build(request)


METHOD = Method(
    config=SFTConfig,
    inputs=("data", "env"),
    resume_options=("env",),
    build=build,
    memory_settings="--microbatch",
    is_data_parallel=True,
    report=replace(REPORT, title="Supervised fine-tuning"),
)
