"""DQN's loss, which both of its engines minimise. `offbeat.policies.q_values` says how outputs give Q-values.

With a' the legal action that the network rates best in the next observation (van Hasselt et al., 2016),

    loss = mean((Q(a) - returns - discounts * target network's Q(a'))^2 / 2)

A warm start adds a margin loss (Hester et al., 2018) on the advantages A, as a mean over the batch and the heads:

    imitation_coef * (max over legal columns(A + MARGIN, except for the starting action) - A of the starting action)
"""

STATS = ("td_loss", "q_value", "imitation_loss")
MARGIN = 0.05
"""In scaled returns."""
