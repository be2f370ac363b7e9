"""Estimates a box's motion with a continuous-time, constant-velocity Kalman filter."""

import numpy as np

from edgereid_runtime.arrays import Floats

# Standard deviations for center x, center y, width and height, in box heights and seconds. They were chosen on the
# MOT15 training sequences other than PETS, at 2 and 5 detections per second.
_MEASUREMENT_VARIANCE = np.square([0.04, 0.04, 0.07, 0.07])
_INITIAL_VELOCITY_VARIANCE = np.square([0.6, 0.2, 0.1, 0.1])
_ACCELERATION_DENSITY = np.square([0.15, 0.08, 0.05, 0.08])


class BoxKalmanFilter:
    """Filters one box, given as x1, y1, x2, y2.

    The four coordinates are independent, so each has a 2 x 2 covariance. Covariances are in units of the box's height,
    which makes the filter independent of the resolution and of the distance to the camera.
    """

    def __init__(self, box: Floats) -> None:
        self._position, self._velocity = _convert_to_center_and_size(box), np.zeros(4)
        self._position_variance, self._velocity_variance = _MEASUREMENT_VARIANCE, _INITIAL_VELOCITY_VARIANCE
        self._covariance = np.zeros(4)
        self._height = self._position[3]  # at the last measurement, since an extrapolated height can reach 0

    def predict(self, seconds: float) -> None:
        """Advances the state, with white noise as the acceleration."""
        noise = _ACCELERATION_DENSITY * seconds
        self._position = self._position + seconds * self._velocity
        self._position_variance = (
            self._position_variance
            + 2 * seconds * self._covariance
            + seconds**2 * (self._velocity_variance + noise / 3)
        )
        self._covariance = self._covariance + seconds * (self._velocity_variance + noise / 2)
        self._velocity_variance = self._velocity_variance + noise

    def update(self, box: Floats) -> None:
        """Corrects the state with a measured box."""
        measurement = _convert_to_center_and_size(box)
        innovation, variance = measurement - self._position, self._position_variance + _MEASUREMENT_VARIANCE
        position_gain, velocity_gain = self._position_variance / variance, self._covariance / variance
        self._position = self._position + position_gain * innovation
        self._velocity = self._velocity + velocity_gain * innovation
        self._velocity_variance = self._velocity_variance - velocity_gain * self._covariance
        self._covariance = (1 - position_gain) * self._covariance
        self._position_variance = (1 - position_gain) * self._position_variance
        self._height = measurement[3]

    def compute_costs(self, boxes: Floats) -> Floats:
        """Returns the negative log-likelihood [N] of each of `boxes` [N, 4] as the measurement, less a constant."""
        measurements = _convert_to_center_and_size(boxes)
        innovations = (measurements - self._position) / ((measurements[:, 3:] + self._height) / 2)
        variance = self._position_variance + _MEASUREMENT_VARIANCE
        costs: Floats = (innovations**2 / variance + np.log(variance)).sum(axis=1) / 2
        return costs

    def compute_displacement(self, seconds: float) -> Floats:
        """Returns the offsets [4] that move a box's corners as far as its center travels in `seconds`."""
        return np.tile(seconds * self._velocity[:2], 2)


def _convert_to_center_and_size(boxes: Floats) -> Floats:
    starts, ends = boxes[..., :2], boxes[..., 2:]
    return np.concatenate([(starts + ends) / 2, ends - starts], axis=-1)
