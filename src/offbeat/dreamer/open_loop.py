"""A real trajectory beside the one that the world model imagines for the same actions."""

from typing import Any

import numpy as np
import torch

from offbeat.dreamer.codecs import Observed
from offbeat.dreamer.learner import Learner
from offbeat.dreamer.maths import one_hot, symexp
from offbeat.dreamer.replay import ReplayBuffer, obs_of
from offbeat.storage import Tensors

SEEN_ROWS, MOST_ROWS, MOST_COLUMNS = 5, 25, 8


@torch.no_grad()
def open_loop_prediction(learner: Learner, replay: ReplayBuffer) -> tuple[Tensors, dict[str, Any]]:
    """The model sees the first rows, and then only the actions. It takes the mode of each latent."""
    spec, world, rows = learner.spec, learner.networks.world, replay.latest_stretch(MOST_ROWS)
    length = len(rows["reward"])
    seen = max(1, min(SEEN_ROWS, length // 2))

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(learner.device)

    scaling = world.encoder.scaling
    sensed = spec.preprocessor.sense([leaf[:, 0] for leaf in obs_of(rows)], (length,), scaling)
    embeddings = world.encoder(Observed(*map(tensor, sensed)))[:, None]
    actions = learner.networks.task.actor.encode(tensor(rows["action"]))
    h, z = tensor(rows["h"][0]), one_hot(tensor(rows["z"][0]), spec.size.classes).flatten(1)
    path = []
    for row in range(length):
        if row >= seen:
            h = world.rssm.advance(h, z, actions[row - 1])
            z, _ = world.rssm.prior(h, None)
        elif row or rows["first"][0, 0]:
            h, z, _ = world.rssm.observe(h, z, actions[row - 1], embeddings[row], tensor(rows["first"][row]), None)
        path.append(torch.cat([h, z], dim=1))

    states = torch.cat(path)
    vector, *choices = world.decoder.numbers(states)
    imagined = [
        world.rewards(states)[:, None].cpu().numpy() * learner.reward_unit,
        scaling.undo(symexp(vector).cpu().numpy()),
        *(logits.argmax(dim=1)[:, None].cpu().numpy() for logits in choices),
    ]
    names = ["reward", *spec.preprocessor.vector_names(), *(f"choice {index}" for index in range(len(choices)))]
    tensors = {
        "real": np.hstack([rows["reward"], scaling.undo(sensed.vector), sensed.choices])[:, :MOST_COLUMNS],
        "imagined": np.hstack(imagined)[:, :MOST_COLUMNS],
    }
    if world.decoder.image is not None:
        frames = (255 * world.decoder.image(states)).round().byte().cpu().numpy()
        tensors |= {"real_frames": sensed.image, "imagined_frames": frames}
    return tensors, {"kind": "foresight", "seen": seen, "names": names[:MOST_COLUMNS]}
