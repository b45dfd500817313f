"""A policy finds its base model's folder after the project, or the policy alone, has moved."""

import json
import shutil
from pathlib import Path

import pytest

import offbeat
from offbeat.storage import load_tensors, save_tensors

TUNE = {"prompts": ["a"], "reward": lambda prompts: [0, 1], "batch_prompts": 1, "group_size": 2, "steps": 1}
TUNE |= {"max_new_tokens": 3, "validation": 0, "progress": False}
POLICY = "runs/first/policy.safetensors"


@pytest.fixture(autouse=True)
def project(model_folder, in_scratch_folder):
    shutil.copytree(model_folder("llama"), "p1/tiny")
    offbeat.tune("p1/tiny", out="p1/runs/first", **TUNE)


def base_model_folder(file):
    policy = offbeat.load(file)
    return Path(policy.model.spec.name).relative_to(Path.cwd()).as_posix()


def test_a_copy_of_the_project_uses_the_copied_model():
    shutil.copytree("p1", "p2")
    assert base_model_folder(f"p2/{POLICY}") == "p2/tiny"
    shutil.rmtree("p1")
    assert base_model_folder(f"p2/{POLICY}") == "p2/tiny"
    second = offbeat.tune("p2/tiny", init="p2/runs/first", **TUNE)
    adapter = json.loads((second.run / "model" / "adapter_config.json").read_text())
    assert Path(adapter["base_model_name_or_path"]) == Path("p2/tiny").resolve()


def test_a_policy_that_moves_alone_finds_the_model_that_stayed_or_says_where_it_looked():
    Path("far/away/down").mkdir(parents=True)
    file = shutil.move(f"p1/{POLICY}", "far/away/down")
    assert base_model_folder(file) == "p1/tiny"
    shutil.rmtree("p1")
    with pytest.raises(offbeat.InputError, match=r"is not at .*far.tiny or at .*p1.tiny"):
        base_model_folder(file)


def test_other_weights_in_the_models_place_are_noticed(model_folder):
    shutil.copytree(model_folder("llama", initializer_range=0.1), "p1/tiny", dirs_exist_ok=True)
    with pytest.warns(UserWarning, match="not those that this policy's adapter was trained on"):
        offbeat.load("p1/runs/first")


def test_a_policy_with_only_an_absolute_path_goes_on_from_a_model_that_the_user_names():
    tensors, header = load_tensors(Path("p1", POLICY))
    header["base"] = {key: header["base"][key] for key in ("name", "revision", "lora_rank")}
    save_tensors(Path("p1", POLICY), tensors, header)
    assert base_model_folder(f"p1/{POLICY}") == "p1/tiny"
    shutil.move("p1", "p2")
    assert offbeat.tune("p2/tiny", init="p2/runs/first", **TUNE).steps == 1


def test_a_moved_run_resumes_and_its_adapter_then_names_the_new_place():
    shutil.move("p1", "p2")
    offbeat.resume("p2/runs/first", reward=TUNE["reward"], progress=False)
    adapter = json.loads(Path("p2/runs/first/model/adapter_config.json").read_text())
    assert Path(adapter["base_model_name_or_path"]) == Path("p2/tiny").resolve()
