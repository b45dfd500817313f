"""Every network that a Dreamer run trains."""

from torch import nn

from offbeat.dreamer.actor_critic import ActorCritic
from offbeat.dreamer.config import DreamerConfig
from offbeat.dreamer.disagreement import Disagreement
from offbeat.dreamer.spec import UNIMIX, AgentSpec
from offbeat.dreamer.world_model import MaskHead, WorldModel

# Disagreement has no natural unit, and with the default minimum of 1 the entropy bonus would outweigh it.
EXPLORER_MIN_RETURN_SCALE = 1e-3


class Networks(nn.Module):
    """Every network that a run trains. The ensemble, the explorer and the mask head exist only where needed."""

    def __init__(self, config: DreamerConfig, spec: AgentSpec) -> None:
        super().__init__()
        self.world = WorldModel(spec)
        self.task = ActorCritic(spec)
        self.ensemble: Disagreement | None = None
        if config.explore != "none":
            self.ensemble = Disagreement(
                h_features=spec.size.recurrent,
                action_features=spec.action.width,
                categoricals=spec.size.categoricals,
                classes=spec.size.classes,
                members=config.ensemble_size,
                hidden=spec.size.hidden,
                unimix=UNIMIX,
                scale=config.intrinsic_scale,
            )
        self.explorer = ActorCritic(spec, EXPLORER_MIN_RETURN_SCALE) if config.explore == "pure" else None
        self.mask_head: MaskHead | None = None

    def actor_critics(self) -> list[ActorCritic]:
        """The task's, and then the explorer if there is one."""
        return [self.task] if self.explorer is None else [self.task, self.explorer]

    def behaviour_policy(self) -> ActorCritic:
        """The actor-critic that acts in the real environment, and so the one that gets any intrinsic reward."""
        return self.task if self.explorer is None else self.explorer
