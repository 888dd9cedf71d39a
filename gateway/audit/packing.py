"""The compact forms in which a record holds a plan. They are part of format 1, and cannot change."""

import base64
import re
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

_TOP = 255
_PAIRS = re.compile("uaua(?:ua)++|ctct(?:ct)++")
_REPEAT = re.compile(r"\((..)\)(\d+)")


class Scores(Struct, frozen=True):
    """A byte for each message, in base64: 0 stands for `low` and 255 for `high`."""

    low: float
    high: float
    levels: str


def pack_ranges(indexes: Sequence[int]) -> str:
    """Distinct indexes in rising order, as in `0,14-15,480-501`. Both ends are included."""
    if not len(indexes):
        return ""
    first, last, parts = indexes[0], indexes[-1], []
    if last - first >= len(indexes):
        last = first
        for index in indexes:
            if index > last + 1:
                parts.append(f"{first}-{last}" if last > first else f"{first}")
                first = index
            last = index
    parts.append(f"{first}-{last}" if last > first else f"{first}")
    return ",".join(parts)


def unpack_ranges(ranges: str) -> list[int]:
    ends = (part.split("-") for part in ranges.split(",") if part)
    return [index for end in ends for index in range(int(end[0]), int(end[-1]) + 1)]


def pack_roles(shape: str) -> str:
    """`suauauau` is written `s(ua)3u`."""
    return _PAIRS.sub(lambda run: f"({run[0][:2]}){len(run[0]) // 2}", shape)


def unpack_roles(roles: str) -> str:
    return _REPEAT.sub(lambda run: run[1] * int(run[2]), roles)


def pack_scores(scores: ArrayLike) -> Scores | None:
    values = np.asarray(scores, np.float32)
    if not len(values):
        return None
    low, high = float(values[values.argmin()]), float(values[values.argmax()])
    if not high - low < np.inf:
        finite = values[np.isfinite(values)]
        return pack_scores(np.nan_to_num(values, nan=0, posinf=finite.max(initial=0), neginf=finite.min(initial=0)))
    scale = _TOP / max(high - low, 1e-6)
    levels = ((values - low) * scale + 0.5).astype(np.uint8)
    return Scores(round(low, 4), round(high, 4), base64.b64encode(levels.tobytes()).decode())


def unpack_scores(scores: Scores) -> list[float]:
    step = (scores.high - scores.low) / _TOP
    return [round(scores.low + level * step, 3) for level in base64.b64decode(scores.levels)]
