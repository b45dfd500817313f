"""Open-loop prediction, for the report: a real trajectory beside the one that is imagined for the same actions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from offbeat.dreamer.learner import Learner
from offbeat.dreamer.maths import one_hot, symexp
from offbeat.dreamer.preprocessing import ObsArrays
from offbeat.dreamer.replay import ReplayBuffer, obs_leaves
from offbeat.dreamer.world_model import ObsTensors
from offbeat.storage import Tensors

CONTEXT_STEPS = 5
MAX_STEPS = 25
MAX_SERIES = 8


@torch.no_grad()
def open_loop_prediction(learner: Learner, replay: ReplayBuffer) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and header of foresight.safetensors: real and predicted rewards and observations of recent steps."""
    preprocessor, world = learner.spec.preprocessor, learner.networks.world
    scaling = world.encoder.scaling
    segment = replay.recent_segment(MAX_STEPS)
    context_steps = max(1, min(CONTEXT_STEPS, len(segment["reward"]) // 2))
    obs = preprocessor.model_inputs([leaf[:, 0] for leaf in obs_leaves(segment)], scaling)

    states = _predict_states(learner, segment, obs, context_steps)
    vector, discrete_logits = world.decoder.vector_and_logits(states)
    real = [segment["reward"], scaling.invert(obs.vector), obs.discrete]
    imagined = [
        world.predict_rewards(states)[:, None].cpu().numpy() * learner.reward_unit,
        scaling.invert(symexp(vector).cpu().numpy()),
        *(logits.argmax(dim=1)[:, None].cpu().numpy() for logits in discrete_logits),
    ]
    names = ["reward", *preprocessor.vector_names(), *(f"choice {i}" for i in range(len(discrete_logits)))]

    tensors = {"real": np.hstack(real)[:, :MAX_SERIES], "imagined": np.hstack(imagined)[:, :MAX_SERIES]}
    if world.decoder.image is not None:
        tensors["real_frames"] = obs.image
        tensors["imagined_frames"] = (255 * world.decoder.image(states)).round().byte().cpu().numpy()
    return tensors, {"kind": "foresight", "seen": context_steps, "names": names[:MAX_SERIES]}


def _predict_states(learner: Learner, segment: Tensors, obs: ObsArrays, context_steps: int) -> Tensor:
    """Model states from the posterior's mode for `context_steps`, and from the prior's mode after them."""

    def to_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(learner.device)

    world = learner.networks.world
    embeddings = world.encoder(ObsTensors.from_arrays(obs, learner.device))[:, None]
    actions = learner.networks.task.actor.encode(to_device(segment["action"]))
    is_first = to_device(segment["first"])
    h = to_device(segment["h"][0])
    z = one_hot(to_device(segment["z"][0]), learner.spec.size.classes).flatten(1)

    states = []
    for t in range(len(actions)):
        if t >= context_steps:
            h = world.rssm.recurrent_step(h, z, actions[t - 1])
            z, _ = world.rssm.prior(h, None)
        elif t > 0 or segment["first"][0, 0]:  # a segment that begins in mid-episode keeps its stored state
            h, z, _ = world.rssm.observe(h, z, actions[t - 1], embeddings[t], is_first[t], None)
        states.append(torch.cat([h, z], dim=1))
    return torch.cat(states)
