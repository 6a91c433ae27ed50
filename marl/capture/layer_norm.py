"""ReLU after a layer norm, and its slope, in compiled loops. Arrays are float32 [row, unit], or [row, 1]."""

import numpy as np

from marl.compiling import cached

# Sums must be free to reorder, or they cannot use SIMD. The other fast-math flags would hide a NaN.
_loop = cached(fastmath={"reassoc"}, error_model="numpy")
_ZERO = np.float32(0)


@_loop
def normed_relu(values: np.ndarray, out: np.ndarray, means: np.ndarray, scales: np.ndarray, epsilon: float) -> None:
    rows, units = values.shape
    for row in range(rows):
        total = squares = _ZERO
        for unit in range(units):
            total += values[row, unit]
        mean = total / np.float32(units)
        for unit in range(units):
            squares += (values[row, unit] - mean) * (values[row, unit] - mean)
        scale = np.float32(1 / np.sqrt(squares / units + epsilon))
        for unit in range(units):
            normed = (values[row, unit] - mean) * scale
            out[row, unit] = _ZERO if normed < 0 else normed
        means[row, 0] = mean
        scales[row, 0] = scale


@_loop
def normed_relu_slope(
    slopes: np.ndarray, results: np.ndarray, values: np.ndarray, means: np.ndarray, scales: np.ndarray, out: np.ndarray
) -> None:
    """scale * (g - mean(g) - x * mean(g * x)), where x is the normed row and g the slope that the ReLU lets by."""
    rows, units = values.shape
    for row in range(rows):
        mean = means[row, 0]
        scale = scales[row, 0]
        total = along = _ZERO
        for unit in range(units):
            slope = slopes[row, unit]
            out[row, unit] = slope = _ZERO if results[row, unit] <= 0 else slope
            total += slope
            along += slope * (values[row, unit] - mean)
        shift = total / np.float32(units)
        stretch = along * scale * scale / np.float32(units)
        for unit in range(units):
            out[row, unit] = scale * (out[row, unit] - shift - (values[row, unit] - mean) * stretch)
