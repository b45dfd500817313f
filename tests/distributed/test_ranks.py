"""Several learners under the real torchrun, on gloo."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, metrics, run_sealed, settings_of
from tensor_envs import Points
from tiny_models import save_model

import offbeat
from offbeat.runs.folder import RunFolder
from offbeat.storage import load_tensors

HERE = Path(__file__).parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
LOCAL = ["env", "GLOO_SOCKET_IFNAME=" + ("lo" if sys.platform == "linux" else "lo0"), f"PYTHONPATH={ROOT / 'tests'}"]
COMPARED = [
    "fused",
    "torch",
    "gru",
    "lag",
    "cost",
    "clone",
    "clone-microbatch",
    "clone-language",
    "tune",
    "tune-sharded",
]

# Starts ranks without torchrun, which would end the others itself. It signals the last once there is a checkpoint.
SIGNAL_A_RANK = """
import json, os, subprocess, sys, time
from pathlib import Path

number, *words = sys.argv[1:]
shared = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29613"}
ranks = [
    subprocess.Popen([sys.executable, "-m", "offbeat", *words], env=shared | {"RANK": rank}, stderr=-1, text=True)
    for rank in "01"
]
while not Path("run/policy.safetensors").exists() and ranks[0].poll() is None:
    time.sleep(0.01)
ranks[1].send_signal(int(number))
print(json.dumps([(rank.communicate()[1], rank.returncode) for rank in ranks]))
"""
LONG_RUN = ["train", "CartPole-v1", "--out=run", "--steps=10M", "--envs=4", "--rollout-steps=16", "--hidden=8"]


def test_two_ranks_take_the_steps_of_one_on_the_joined_batch():
    model = save_model(Path("model").resolve(), "llama")
    save_model(Path("model-capped"), "gemma2")
    run_sealed(*LOCAL, sys.executable, HERE / "scenarios.py", "one", model, *COMPARED)
    run_sealed(*LOCAL, *TORCHRUN, HERE / "scenarios.py", "two", model, *COMPARED, "curriculum", "on-device")

    for name in COMPARED:
        # Adam's moments hold the gradients.
        one, two = (RunFolder(Path(folder, name)).read_checkpoint().tensors for folder in ("one", "two"))
        assert one.keys() == two.keys()
        for key, values in one.items():
            atol = 1e-6 + 2e-3 * np.abs(values.astype(float)).max(initial=0)
            np.testing.assert_allclose(two[key], values, atol=atol, err_msg=f"{name}: {key}")
        for alone, joined in zip(metrics(f"one/{name}"), metrics(f"two/{name}"), strict=True):
            shared = [key for key in alone if "seconds" not in key and not key.startswith("mismatch")]
            assert [joined[key] for key in shared] == pytest.approx([alone[key] for key in shared], 0.01, 1e-4), name

    for file in ("policy.safetensors", "best.safetensors"):
        one, two = (load_tensors(Path(folder, "tune-sharded", file))[0] for folder in ("one", "two"))
        assert max(np.abs(one[key] - two[key]).mean() for key in one) < 1e-5

    (first, *first_result), (second, *second_result) = (
        json.loads(Path(f"two/curriculum-{rank}.json").read_text()) for rank in (0, 1)
    )
    assert first_result == second_result == [160, [8]]
    assert [row[:2] for row in first] == [row[:2] for row in second]
    assert (first[-1][2], second[-1][2]) == ([3.0] * 2, [3.0] * 3)
    assert settings_of("two/on-device")["envs"] == 64
    assert offbeat.load("two/on-device").act({"actor": np.float32([0.8]), "critic": np.zeros(2)}) < 1.5
    resumed = offbeat.resume("two/on-device", env=partial(Points, 32, "next_step"), steps=21_000, progress=False)
    assert resumed.steps >= 21_000 and settings_of(resumed)["envs"] == 32


def test_a_killed_rank_ends_the_other_and_the_run_resumes_on_one_and_then_on_two():
    words = [*LONG_RUN, "--checkpoint-seconds=0"]
    (message, status), _ = json.loads(run_sealed(*LOCAL, sys.executable, "-c", SIGNAL_A_RANK, 9, *words))
    assert status == 1
    assert "Another rank of this run has ended" in message and "offbeat resume" in message
    assert "Traceback" not in message

    steps = metrics("run")[-1]["steps"] + 128
    assert offbeat.resume("run", steps=steps, progress=False).steps == steps
    output = run_sealed(*LOCAL, *TORCHRUN, "-m", "offbeat", "resume", "run", f"--steps={steps + 128}", "--json")
    assert json.loads(output)["steps"] == steps + 128  # from one rank alone
    assert [row["steps"] for row in metrics("run")] == list(range(64, steps + 129, 64))


def test_a_signal_to_any_rank_saves_and_stops_them_all():
    words = [*LONG_RUN, "--checkpoint-seconds=0.5"]
    ranks = json.loads(run_sealed(*LOCAL, sys.executable, "-c", SIGNAL_A_RANK, 15, *words))
    assert [status for _, status in ranks] == [143, 143]
    assert RunFolder(Path("run")).read_checkpoint().header["steps"] == metrics("run")[-1]["steps"]


def test_what_ranks_cannot_share_is_refused():
    Path("program.py").write_text(
        "import os, offbeat, torch\n"
        "torch.manual_seed(rank := int(os.environ['RANK']))\n"
        "for command, settings in [\n"
        "    (offbeat.train, {'seed': rank}), (offbeat.train, {'algo': 'dqn'}), (offbeat.train, {'envs': 1}),\n"
        "    (offbeat.train, {'encoder': torch.nn.Linear(4, 4)}), (offbeat.sweep, {'trials': 2}),\n"
        "]:\n"
        "    try: command('CartPole-v1', **settings)\n"
        "    except offbeat.InputError as error: print(error)\n"
    )
    output = run_sealed(*LOCAL, *TORCHRUN, "program.py")
    for words in ("they differ in seed", "Only PPO, clone and tune", "without a copy", "different weights", "A sweep"):
        assert output.count(words) == 2
    assert not list(Path().glob("runs/*"))
