import pytest
import torch
from tiny_models import save_model

from offbeat.language.models import Recipe, open_model


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    made = {}

    def make(shape, *arguments, **changes):
        if (key := repr((shape, arguments, changes))) not in made:
            made[key] = str(save_model(tmp_path_factory.mktemp(shape), shape, *arguments, **changes))
        return made[key]

    return make


@pytest.fixture
def model_of(folder_of):
    """With an adapter that is not zero, so that leaving it out shows."""

    def make(shape, *arguments, rank=4, **changes):
        model = open_model(Recipe(folder_of(shape, *arguments, **changes), lora_rank=rank), "cpu")
        rng = torch.Generator().manual_seed(0)
        for own in model.trained().values() if rank else ():
            own.data = 0.1 * torch.randn(own.shape, generator=rng)
        return model

    return make
