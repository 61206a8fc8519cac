"""Whether images of more than 8 bits keep their grey levels on the way to 8."""

import json
import math
from contextlib import suppress
from functools import partial

import numpy as np

from sharding.errors import InputError
from sharding.files import images
from sharding.files.notes import digest, remembered
from sharding.sources.source import Source

EXAMPLES, VALUES_EACH = 128, 4096
FEWEST_LEVELS, MOST_CLIPPED = 64, 0.01  # without data.value_range
FEWEST_CHOSEN_LEVELS, MOST_CHOSEN_CLIPPED = 16, 0.5


def check_levels(source: Source, where: str, accepted: bool) -> list[str]:
    """Refuse a set that would be crushed for lack of a range. A range that the user chose only gets notices."""
    stamp = source.stamp("train", np.array(source.examples(EXAMPLES)))
    key = stamp and digest(stamp, source.value_range)
    found = json.loads(remembered("levels", key, partial(_measure, source)))
    if not found:
        unused = f"data.value_range has no effect: it scales images of more than 8 bits, and {where} shows none."
        return [unused] if source.value_range else []
    levels, clipped = found["levels"], found["clipped"]
    outcome = (
        f"The images in {where} have values from {found['low']:g} to {found['high']:g}. Read as {found['range']}, "
        f"they keep {levels} of 256 grey levels, and {clipped:.0%} of the values are cut off."
    )
    if source.value_range:
        lost = levels < FEWEST_CHOSEN_LEVELS or clipped > MOST_CHOSEN_CLIPPED
        return [f"{outcome} Check data.value_range."] if lost else []
    if (levels < FEWEST_LEVELS and not found.get("exact")) or clipped > MOST_CLIPPED:
        if accepted:
            return [f"{outcome} A new run would need data.value_range."]
        likely = f"[{math.floor(min(found['low'], 0))},{2 ** math.ceil(math.log2(max(found['high'], 1) + 1)) - 1}]"
        raise InputError(
            f"{outcome} Say which values are black and white, such as data.value_range={likely} "
            "(for `cil pack`, --value-range LOW HIGH)."
        )
    return []


def _measure(source: Source) -> bytes:
    parts, shares = [], []
    for sample in filter(source.maybe_deep, source.examples(EXAMPLES)):
        with suppress(images.BadImageError):
            data = source.stored("train", sample)
            if (deep := images.deep_values(data)) is not None:
                black, white = source.value_range or images.usual_range(data, deep)
                values = np.atleast_3d(deep)[..., :3].ravel()
                parts.append(np.nan_to_num(values[:: len(values) // VALUES_EACH | 1].astype(np.float64), nan=black))
                shares.append((parts[-1] - black) / (white - black))
    if not parts:
        return b"{}"
    values, share = np.concatenate(parts), np.concatenate(shares)
    darkest, brightest = np.quantile(share, (0.001, 0.999)).clip(0, 1)  # a few stuck pixels do not count
    found = {"low": values.min(), "high": values.max(), "range": f"{black:g} to {white:g}"}
    found |= {"levels": math.ceil(255 * (brightest - darkest)), "clipped": np.mean((share < 0) | (share > 1))}
    found["exact"] = white - black == 255 and bool((values == values.round()).all())  # 8-bit values in a wider type
    return json.dumps(found).encode()
