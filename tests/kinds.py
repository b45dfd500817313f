"""A tiny run of each kind, as a command line, and the inputs that those commands name."""

import json
from pathlib import Path

import numpy as np

SIMULATOR = '''\
import ctypes
import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def hang_if_asked():
    if Path("sleep").exists():
        time.sleep(600)
    if Path("freeze").exists():
        # As compiled code does: with the interpreter's lock held, and deaf to signals.
        ctypes.PyDLL(None).system(b"while kill -0 %d 2>/dev/null; do sleep 0.05; done" % os.getpid())


class Cue(gym.Env):
    """Pays for naming the sign of the first number."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        hang_if_asked()
        self.t, reward = self.t + 1, float(action == (self.cue[0] > 0))
        return self.observe(), reward, False, self.t == 4, {}

    def observe(self):
        self.cue = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.cue


class Dial(Cue):
    action_space = spaces.Box(-1, 1, (1,))

    def step(self, action):
        return super().step(action[0] > 0)


class Pictured(Cue):
    observation_space = spaces.Box(0, 255, (16, 16), np.uint8)

    def observe(self):
        return np.full((16, 16), 127 * (1 + super().observe()[0]), np.uint8)


class Worded(Cue):
    observation_space = spaces.Text(1)

    def observe(self):
        return "ab"[int(super().observe()[0] > 0)]


def echoes(prompts, completions):
    hang_if_asked()
    return [completion.count(prompt[-1]) for prompt, completion in zip(prompts, completions, strict=True)]
'''
_PPO = "train sim.py:Cue --envs 2 --rollout-steps 8 --epochs 2 --hidden 8 --eval-every 32 --eval-episodes 1"
_REPLAYING = "--envs 2 --rollout-steps 8 --hidden 8 --batch-size 4 --learning-starts 16 --update-ratio 0.25"
_REPLAYING += " --log-every 16 --replay-size 200 --workers 0 --eval-every 32 --eval-episodes 1"
_CLONING = "--validate-every 1 --patience none --eval-episodes 1"
_OFFLINE = "--log-every 1 --thresholds 0.1 --eval-episodes 1"
_DREAMING = "--size nano --batch-size 2 --batch-length 4 --horizon 2 --learning-starts 12 --train-ratio 1 --no-compile"
_TUNING = "--max-new-tokens 3 --batch-prompts 2 --group-size 4 --lora-rank 2 --learning-rate 0.01"
# Each kind's command, and the steps in a row of its metrics.
KINDS = {
    "ppo": (f"{_PPO} --lag 1 --workers 0", 16),
    "sac": (f"train sim.py:Dial --algo sac --critic-hidden 8 --atoms 5 {_REPLAYING}", 16),
    "dqn": (f"train sim.py:Cue --algo dqn {_REPLAYING}", 16),
    "clone": (f"clone demos.csv --env sim.py:Cue --hidden 8 --effective-batch 16 {_CLONING}", 1),
    "offline": (f"offline logs.csv --env sim.py:Cue --hidden 8 --batch-size 4 {_OFFLINE}", 1),
    "dream": (f"dream sim.py:Cue --envs 2 --log-every 8 --explore bonus {_DREAMING}", 8),
    "clone_language": (f"clone moves.jsonl --model tiny --env sim.py:Worded --lora-rank 2 {_CLONING}", 1),
    "tune": (f"tune tiny --prompts prompts.jsonl --reward sim.py:echoes {_TUNING}", 1),
}


def command(kind, rows, *more):
    words, steps = KINDS[kind]
    return [*words.split(), "--steps", rows * steps, "--checkpoint-seconds", 0, "--out", "run", *more]


def write_inputs(folder):
    from tiny_models import save_model

    cues = np.random.default_rng(0).uniform(-1, 1, (40, 2))
    texts = [f"{n:05b}".translate({48: "a", 49: "b"}) for n in range(32)]
    Path(folder, "sim.py").write_text(SIMULATOR)
    Path(folder, "demos.csv").write_text("x,y,action\n" + "".join(f"{x:.2f},{y:.2f},{x > 0:d}\n" for x, y in cues))
    logs = [(row // 2, row % 2 * 2 - 1, row // 4 % 2, row % 2) for row in range(40)]
    lines = (
        f"{episode},{cue},0,{action},{action == (cue > 0):d},{is_last}\n" for episode, cue, action, is_last in logs
    )
    Path(folder, "logs.csv").write_text("episode,x,y,action,reward,terminated\n" + "".join(lines))
    for name, rows in {
        "moves.jsonl": [{"text": text, "target": int(text[-1] == "b")} for text in texts],
        "prompts.jsonl": [{"prompt": text} for text in texts],
    }.items():
        Path(folder, name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
    save_model(Path(folder, "tiny"), "llama", "ab", **shape, num_attention_heads=1, num_key_value_heads=1)
