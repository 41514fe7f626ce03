"""A card's energy and temperature, where NVML offers them."""

import time
from collections.abc import Callable
from typing import Any

_LEAST_SECONDS = 0.5  # the energy counter moves about ten times a second
_DIE_SENSOR = 0  # NVML_TEMPERATURE_GPU, by number so as not to depend on the bindings' name for it


class Sensors:
    """Making one loads NVML, which takes long enough for the card to go idle."""

    def __init__(self, bus_id: str) -> None:
        self._bus_id = bus_id
        self.restart()

    def restart(self) -> None:
        self._joules, self._started = self._energy(), time.perf_counter()

    def _read(self, reading: Callable[[Any, int], float]) -> float | None:
        try:
            from cuda.bindings import nvml

            nvml.init_v2()
            return reading(nvml, nvml.device_get_handle_by_pci_bus_id_v2(self._bus_id))
        except Exception:  # older bindings, no library, or a card without the sensor: each has a class of its own
            return None

    def _energy(self) -> float | None:
        return self._read(lambda nvml, card: nvml.device_get_total_energy_consumption(card) / 1000)

    def watts(self) -> float | None:
        """The whole card's mean since the start."""
        joules = self._energy()
        seconds = time.perf_counter() - self._started
        if joules is None or self._joules is None or seconds < _LEAST_SECONDS or joules <= self._joules:
            return None
        return (joules - self._joules) / seconds

    def celsius(self) -> float | None:
        return self._read(lambda nvml, card: nvml.device_get_temperature_v(card, _DIE_SENSOR))
