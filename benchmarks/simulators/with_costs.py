"""Two of the simulators, with a cost in `info` that their reward does not already keep low."""

from typing import Any

from tuning_half import Battery, Inventory, Step


class WornBattery(Battery):
    """The cost is the MWh that pass through the battery."""

    def step(self, action: Any) -> Step:
        charge_before = self.charge
        *result, info = super().step(action)
        return *result, info | {"cost": abs(self.charge - charge_before) / 1000}


class SmallWarehouse(Inventory):
    """The cost is the stock that is held overnight, as a mean over the year."""

    def step(self, action: Any) -> Step:
        *result, info = super().step(action)
        return *result, info | {"cost": self.stock / 365}
