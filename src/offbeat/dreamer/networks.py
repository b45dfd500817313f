"""Every network that a Dreamer run trains."""

from torch import nn

from offbeat.dreamer.actor_critic import ActorCritic
from offbeat.dreamer.config import DreamerConfig
from offbeat.dreamer.disagreement import Disagreement
from offbeat.dreamer.spec import UNIMIX, AgentSpec
from offbeat.dreamer.world_model import BonusHead, MaskHead, WorldModel


class Networks(nn.Module):
    """Every network that a run trains. All but the world model and the task policy exist only where needed."""

    def __init__(self, config: DreamerConfig, spec: AgentSpec) -> None:
        super().__init__()
        self.world = WorldModel(spec)
        self.task = ActorCritic(spec)
        self.ensemble: Disagreement | None = None
        if config.explore != "none" and config.ensemble == "latent":
            self.ensemble = Disagreement(
                h_features=spec.size.recurrent,
                action_features=spec.action.width,
                categoricals=spec.size.categoricals,
                classes=spec.size.classes,
                members=config.ensemble_size,
                hidden=spec.size.hidden,
                unimix=UNIMIX,
            )
        self.explorer = ActorCritic(spec, is_explorer=True) if config.explore != "none" else None
        self.bonus_head = BonusHead(spec) if config.explore != "none" and config.ensemble == "states" else None
        self.mask_head: MaskHead | None = None

    def actor_critics(self) -> list[ActorCritic]:
        """The task's, and then the explorer if there is one."""
        return [self.task] if self.explorer is None else [self.task, self.explorer]
