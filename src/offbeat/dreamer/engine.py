"""What a learner asks of an engine: the loops over time, the gradients, and the optimiser's step."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from offbeat.dreamer.acceleration import Function, Interruptible, Value
from offbeat.dreamer.actor_critic import Actor


class Engine(Protocol):
    """`TorchEngine` runs anywhere, and the tests hold `FusedEngine` equal to it."""

    def compiled(self, function: Function) -> Function:
        """A form of the function that may be faster."""

    def warm_up(self, dry_run: Callable[[], object], interruptible: Interruptible) -> None:
        """Do any slow compiling now, by calling `dry_run`. It must change nothing, since a signal may cut it short."""

    def run(self, update: Callable[..., Value], *arguments: object) -> Value:
        """Call `update`, inside which alone the methods below may be used."""

    def observe(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Run the RSSM over (T, B) steps. Returns the model states, and the posteriors' probabilities.

        The inputs are the embeddings, the initial h and z, the previous actions, `is_first` and the latents' noise.
        """

    def imagine(self, actor: Actor, start_states: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Roll the actor out in the world model. Returns the states, actions and masks of an `ImaginedTrajectory`."""

    def start(self, function: Callable[[], Value]) -> Callable[[], Value]:
        """Perhaps begin `function` on another thread. Call the result, once, to get its value."""

    def backward(self, terms: Sequence[Tensor]) -> None:
        """Compute the gradients of the sum of `Losses.terms`, for the next `optimiser_step`."""

    def optimiser_step(self) -> Tensor:
        """Update the parameters, and return the gradient's global norm before clipping."""
