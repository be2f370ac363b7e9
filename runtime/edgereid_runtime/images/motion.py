"""Gates box motion with a constant-velocity model, to detect ID switches and reused track ids."""

import msgspec

from edgereid_runtime.images.boxes import Box

# The gate's radius around the predicted position, in box sizes.
_BASE_GATE_RADIUS = 0.75
_GATE_RADIUS_PER_MISSED_UPDATE = 0.025
_MAX_GATE_RADIUS = 1.5


class BoxMotion(msgspec.Struct, frozen=True, gc=False):
    """Holds the position, size and velocity of a track's last valid box. Points are x + iy, in pixels."""

    center: complex
    size: float
    update: int  # the index of the update that contained the box
    velocity: complex = 0

    @classmethod
    def from_box(cls, box: Box, update: int, previous: "BoxMotion | None") -> "BoxMotion":
        """Returns the motion state of a box at update index `update`, with its velocity since `previous`."""
        x1, y1, x2, y2 = box
        center = complex(x1 + x2, y1 + y2) / 2
        velocity = (center - previous.center) / (update - previous.update) if previous else 0
        width, height = x2 - x1, y2 - y1
        short_side, long_side = (width, height) if width < height else (height, width)
        return cls(center, min(long_side, 2 * short_side), update, velocity)

    def compute_prediction_error_in_box_sizes(self, current: "BoxMotion") -> float:
        """Returns the distance of `current` from the static or the constant-velocity prediction, in box sizes.

        The nearer prediction is used.
        """
        displacement = current.center - self.center
        predicted_displacement = (current.update - self.update) * self.velocity
        return min(abs(displacement), abs(displacement - predicted_displacement)) / max(self.size, current.size)

    def is_within_gate(self, current: "BoxMotion") -> bool:
        """Returns whether `current` is close enough to the prediction to be the same person."""
        missed_updates = current.update - self.update - 1
        radius = min(_MAX_GATE_RADIUS, _BASE_GATE_RADIUS + _GATE_RADIUS_PER_MISSED_UPDATE * missed_updates)
        return self.compute_prediction_error_in_box_sizes(current) <= radius
