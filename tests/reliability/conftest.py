import shutil
from pathlib import Path

import pytest
from kinds import KINDS, write_inputs


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    write_inputs(folder := tmp_path_factory.mktemp("inputs"))
    return folder


@pytest.fixture(params=KINDS)
def kind(request, inputs, in_scratch_folder):
    shutil.copytree(inputs, Path.cwd(), dirs_exist_ok=True)
    return request.param
