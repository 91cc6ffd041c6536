"""The scaling law of a forecast, and how far to trust it.

For a model of size M on D tokens: log(loss - floor) = a - b log M - c log D + d log²(M / D). So at any number of
tokens to a parameter the loss is a power law of the compute, and at any compute it is a parabola in the log of the size
(as in Hoffmann and others, 2022, approach 2). On ladders of small runs, their sum of two power laws comes out too high.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import lsq_linear

from ...modeling.data.batch import Array

_REPEAT_SCALE = 15.4  # epochs after which a repetition is worth 1/e of new text (Muennighoff and others, 2023)
# A ladder is too short to show its floor. Small ones fit best with none, and from 1e18 FLOPs on, Hoffmann's is
# about half of the loss or more. These are the powers of ten of the FLOPs, and the floor's share of the loss there.
_FLOOR_SHARES = {14: 0, 18: 0.5, 22: 0.75}
_HELD_BACK = 2  # so many of the largest runs are used to test the law
_MIN_POINTS = 7
_MIN_MARGIN = 0.028  # for each factor of e in compute beyond the ladder, since a model may learn new things there
_MAX_MARGIN = 0.2


class Unsupported(Exception):
    """The runs allow no forecast. The message says why."""


class Point(NamedTuple):
    """A run. Its `size` is the model's FLOPs for a token."""

    size: float
    tokens: float
    loss: float = 0

    @property
    def flops(self) -> float:
        return self.size * self.tokens


class Law(NamedTuple):
    """A fitted law. Sizes and tokens count in units of those of `origin`."""

    origin: Point
    floor: float
    coefficients: Array

    def __call__(self, point: Point) -> float:
        return self.floor + math.exp(_terms(point, self.origin) @ self.coefficients)


def _terms(point: Point, origin: Point) -> Array:
    size = math.log(point.size / origin.size)
    tokens = math.log(point.tokens / origin.tokens)
    return np.array([1, -size, -tokens, (size - tokens) ** 2])


def effective_tokens(tokens: float, epochs: float) -> float:
    """Return how many fresh tokens would teach as much as `tokens` that go over their text `epochs` times."""
    if epochs <= 1:
        return tokens
    return tokens / epochs * (1 - _REPEAT_SCALE * math.expm1((1 - epochs) / _REPEAT_SCALE))


def fit(points: Sequence[Point]) -> Law:
    """Fit the law by least squares, in which a run counts by its FLOPs. The parabola may not open downwards.

    The smallest runs are the noisiest, and the least like the target.
    """
    largest = max(points, key=lambda point: point.flops)
    floor_share = np.interp(math.log10(largest.flops), list(_FLOOR_SHARES), list(_FLOOR_SHARES.values()))
    floor = float(floor_share) * min(point.loss for point in points)
    terms = np.stack([_terms(point, largest) for point in points])
    if np.linalg.matrix_rank(terms) < terms.shape[1]:
        raise Unsupported("its models are too alike in size")
    losses = np.log([point.loss - floor for point in points])
    scales = np.sqrt([point.flops / largest.flops for point in points])
    solution = lsq_linear(terms * scales[:, None], losses * scales, bounds=([-np.inf] * 3 + [0], np.inf), method="bvls")
    return Law(largest, floor, solution.x)


def fit_with_margin(points: Sequence[Point], target: Point) -> tuple[Law, float]:
    """Return the law, and the share by which it may miss the target. Raise Unsupported if it would say nothing.

    The law is first fitted without the largest runs. The margin is twice its error on those, times how much further
    the target lies beyond the whole ladder than they did beyond the rest.
    """
    if len(points) < _MIN_POINTS:
        raise Unsupported(f"it has {len(points)} finished runs, and needs {_MIN_POINTS}")
    points = sorted(points, key=lambda point: point.flops)
    law = fit(points)
    if law(target) >= law(points[-1]):
        raise Unsupported("its runs do not get better with more compute")
    earlier = fit(points[:-_HELD_BACK])
    held_back = points[-_HELD_BACK:]
    error = math.hypot(*(math.log(earlier(point) / point.loss) for point in held_back))
    reach = math.hypot(*(math.log(point.flops / earlier.origin.flops) for point in held_back))
    margin = max(_MIN_MARGIN, 2 * error / max(reach, 1e-9)) * max(1, math.log(target.flops / points[-1].flops))
    if margin > _MAX_MARGIN:
        raise Unsupported(f"it predicts its own largest runs so badly that the forecast might be {margin:.0%} off")
    return law, margin
