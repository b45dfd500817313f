import pytest
import torch
from tiny_models import save_model

from offbeat.language.models import ModelSpec, load_model


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A function that saves a tiny model, once for the same arguments, and returns its folder."""
    folders = {}

    def make(architecture, *arguments, **changes):
        if (key := repr((architecture, arguments, changes))) not in folders:
            folders[key] = str(save_model(tmp_path_factory.mktemp(architecture), architecture, *arguments, **changes))
        return folders[key]

    return make


@pytest.fixture
def make_model(model_folder):
    """A function that loads a tiny model. Its adapter is not zero, so that leaving it out shows."""

    def make(architecture, *arguments, rank=4, precision="fp32", **changes):
        folder = model_folder(architecture, *arguments, **changes)
        model = load_model(ModelSpec(folder, lora_rank=rank, precision=precision), "cpu")
        rng = torch.Generator().manual_seed(0)
        for parameter in model.trainable_parameters().values() if rank else ():
            parameter.data = 0.1 * torch.randn(parameter.shape, generator=rng)
        return model

    return make
