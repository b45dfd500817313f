"""SAC's losses, which both of its engines minimise.

With temperature alpha, an action a' sampled in the next observation, and atoms z, a gradient step is:

1. Mix the two target critics' distributions at a', giving (1 + pessimism) / 2 to the one with the lower mean.
2. Move each atom to `returns + discounts * (z - alpha * log pi(a'))`, clip it to the atoms' range, and split its
   probability between its two neighbours (Bellemare et al., 2017).
3. Step each critic on its cross-entropy with that distribution, and move its target network towards it.

At every `actor_every`-th step, starting with the first, the actor and the temperature follow. With a sampled action a,
and Q the mean of the two updated critics' expected values,

    actor       = mean(alpha * log pi(a) - q_coef * Q(a) + imitation_coef * |a - starting action|^2)
    temperature = log alpha * (mean(-log pi(a)) - target_entropy * dimensions)

Under a cost limit, two more critics learn the cost in the same way, but from an even mixture and with no entropy term.
With C their mean, the actor's Q is then (Q - cost_multiplier * C) / (1 + cost_multiplier), and the target
entropy is lower by log(1 + cost_multiplier).

Offline RL multiplies alpha by an `entropy_coef` of 0 in step 2 and in the actor's loss.

A trunk learns from the critics alone, and has a target network too.
"""

STATS = ("critic_loss", "q_value", "clipped_mass", "entropy", "temperature", "imitation_loss")
"""The last three are computed only when the actor steps."""
FIRST_ACTOR_STAT = STATS.index("entropy")

LOG_TEMPERATURE = "log_temperature"
"""Its name in an engine's state."""
# Where the target entropy is out of reach, the temperature would otherwise drift too far to come back.
MIN_LOG_TEMPERATURE, MAX_LOG_TEMPERATURE = -16.0, 2.0
