"""An episode's signals so far, as a picture. Pillow draws one in milliseconds; Matplotlib would take a hundred."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dqn_core.spec.plant import Plant

_WIDTH, _HEIGHT = 400, 320
_LEFT, _RIGHT, _TITLE, _BOTTOM = 52, 10, 16, 18
_MAX_PANELS = 6
_COLOURS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728")


class EpisodeRenderer:
    """Draws a panel for each output with its references, each input, and each disturbance."""

    def __init__(self, plant: Plant) -> None:
        panels = [
            [name, *(error.reference for error in plant.errors.values() if error.output == name)]
            for name in plant.sensors
        ]
        followed = {error.reference for error in plant.errors.values()}
        references = [name for name in plant.reference_signals if name not in followed]
        others = [*plant.inputs, *references, *plant.disturbances]
        panels.sort(key=len, reverse=True)
        self._panels = [*panels[: _MAX_PANELS - 2], *([name] for name in others)][:_MAX_PANELS]
        self._limits = {name: [actuator.min, actuator.max] for name, actuator in plant.inputs.items()}
        self._duration = plant.steps * plant.sample_time
        self._history: dict[str, list[float]] = {name: [] for panel in (["time"], *self._panels) for name in panel}
        self._font = ImageFont.load_default(11)

    def clear(self) -> None:
        for values in self._history.values():
            values.clear()

    def add(self, signals: Mapping[str, float]) -> None:
        for name, values in self._history.items():
            values.append(signals[name])

    def draw(self) -> np.ndarray:
        image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
        draw = ImageDraw.Draw(image)
        right, height = _WIDTH - _RIGHT, (_HEIGHT - _BOTTOM) // len(self._panels)
        stride = len(self._history["time"]) // (4 * _WIDTH) + 1
        across = np.interp(self._history["time"][::stride], (0, self._duration), (_LEFT, right))
        for index, names in enumerate(self._panels):
            top, bottom = index * height + _TITLE, (index + 1) * height - 2
            curves = np.array([self._history[name][::stride] for name in names])
            extent = np.append(curves, self._limits.get(names[0], []))
            low, high = (extent.min(), extent.max()) if np.ptp(extent) else (extent[0] - 1, extent[0] + 1)
            draw.rectangle((_LEFT, top, right, bottom), outline="#bbbbbb")
            draw.text((_LEFT - 4, top), f"{high:.3g}", "black", self._font, anchor="ra")
            draw.text((_LEFT - 4, bottom), f"{low:.3g}", "black", self._font, anchor="rd")
            label_at = float(_LEFT)
            for number, (name, curve) in enumerate(zip(names, curves, strict=True)):
                colour = _COLOURS[number % len(_COLOURS)]
                down = np.interp(curve, (low, high), (bottom - 3, top + 3))
                draw.line(np.column_stack([across, down]).ravel().tolist(), colour, width=1 if number else 2)
                label = " ".join(name.split())  # Pillow cannot measure text of several lines
                draw.text((label_at, top - 2), label, colour, self._font, anchor="ld")
                label_at += draw.textlength(label, self._font) + 12
        draw.text((_LEFT, _HEIGHT - 4), "0", "black", self._font, anchor="ld")
        draw.text((right, _HEIGHT - 4), f"{self._duration:g} s", "black", self._font, anchor="rd")
        return np.asarray(image)
