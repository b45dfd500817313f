"""A tiny trainer with a sampler mismatch: a bigram model learns to count, but samples from rounded logits.

python examples/trainer.py dump.jsonl
python examples/trainer.py dump.jsonl --correction token_tis
"""

import argparse
import json
from pathlib import Path

import torch
from torch import Tensor

from offbeat.mismatch import MODES, importance_weights

VOCABULARY, LENGTH, BATCH = 16, 24, 64


def sample(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Draw a batch of token ids, with the sampler's log-probabilities. `logits[i]` is for the token after token i."""
    log_probs = logits.round().log_softmax(dim=1)  # rounding stands in for quantisation
    tokens = [torch.randint(VOCABULARY, (BATCH,))]
    for _ in range(LENGTH):
        tokens.append(torch.multinomial(log_probs[tokens[-1]].exp(), 1)[:, 0])
    ids = torch.stack(tokens, dim=1)
    return ids, log_probs[ids[:, :-1], ids[:, 1:]]


def policy_loss(logp: Tensor, logp_sampler: Tensor, advantages: Tensor, mask: Tensor, correction: str) -> Tensor:
    """PPO's clipped surrogate loss, times an importance weight for the mismatch."""
    logp_train = logp.detach()  # with several updates on a batch, keep the values from before the first
    weights = importance_weights(logp_train, logp_sampler, correction, C=2.0, mask=mask)
    ratio = (logp - logp_train).exp()
    surrogate = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    return -(weights * surrogate).sum() / mask.sum()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dump", type=Path)
    parser.add_argument("--correction", default="none", choices=MODES)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    logits = torch.randn(VOCABULARY, VOCABULARY, requires_grad=True)
    optimiser = torch.optim.Adam([logits], lr=0.05)
    with arguments.dump.open("w") as dump:
        for step in range(100):
            ids, logp_sampler = sample(logits.detach())
            logp = logits.log_softmax(dim=1)[ids[:, :-1], ids[:, 1:]]
            mask = torch.ones(BATCH, LENGTH)
            rewards = (ids[:, 1:] == (ids[:, :-1] + 1) % VOCABULARY).float().mean(dim=1, keepdim=True)

            optimiser.zero_grad()
            policy_loss(logp, logp_sampler, rewards - rewards.mean(), mask, arguments.correction).backward()
            optimiser.step()

            if step % 10 == 0:  # dump both sides, under verl's names
                batch = {"old_log_probs": logp, "rollout_log_probs": logp_sampler, "response_mask": mask}
                print(json.dumps({name: tensor.tolist() for name, tensor in batch.items()} | {"step": step}), file=dump)
    print(f"The last batch's reward is {rewards.mean():.2f}.")
