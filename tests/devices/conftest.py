import os

import pytest
import torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        (pytest.fail if os.environ.get("OFFBEAT_TEST_GPU") else pytest.skip)("needs an NVIDIA GPU")
    return request.param
