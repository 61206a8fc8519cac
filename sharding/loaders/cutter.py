"""From one stored image to its views. Threads and worker processes both do it here, so their pixels are the same."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass

from sharding.augment import crops
from sharding.dataset import Crop, ValueRange
from sharding.files import images, jpeg
from sharding.files.images import Pixels

SPARE_ROWS = 4  # a row's colour is blended with that of the next ones


@dataclass
class Cutter:
    """Decodes with OpenCV or Pillow, and resamples as Pillow's bilinear filter does."""

    value_range: ValueRange | None = None
    reduced_jpeg: bool = False
    drops_alpha: bool = False
    # Leaving out the rows below the lowest box changes no pixel, but libjpeg warns of it on the standard error.
    stops_early: bool = False

    def prepare(self) -> None:
        """Load what is slow to load, once for all the workers of a rank. They are forked after it, and share it."""
        importlib.import_module("torch")

    def cut(
        self,
        views: Pixels,
        data: images.Stored,
        name: str,
        crop: Crop,
        chances: Sequence[crops.Chances],
        plain: bool = False,
    ) -> None:
        """Decode once, and fill `views` [views, size, size, 3]. `plain` says that it is known to be a plain JPEG."""
        if isinstance(data, bytes) and (plain or self.is_plain(data)) and (frame := jpeg.frame(data)):
            boxes = [crops.box(crop, frame.height, frame.width, chance) for chance in chances]
            factor = crops.reduction(crop, frame.height, frame.width) if self.reduced_jpeg else 1
            if factor > 1:
                boxes = [crops.reduced_box(box, factor) for box in boxes]
            rows = (max(bottom for _, bottom, _, _ in boxes) + SPARE_ROWS) * factor
            if self.stops_early and frame.sequential and rows < frame.height:
                picture = self.decode_jpeg(jpeg.first_rows(data, frame, rows), name, rows, frame.width, factor)
            else:
                picture = self.decode_jpeg(data, name, frame.height, frame.width, factor)
        else:
            picture = images.decode(data, name, self.value_range, self.drops_alpha)
            boxes = [crops.box(crop, picture.shape[0], picture.shape[1], chance) for chance in chances]
        resample = crops.cut_bicubic if crop.interpolation == "bicubic" else self.resample
        for view, box in enumerate(boxes):
            resample(views[view], picture, box)

    def is_plain(self, data: bytes) -> bool:
        return images.is_plain_jpeg(data)

    def decode_jpeg(self, data: bytes, name: str, height: int, width: int, factor: int) -> Pixels:
        """A plain JPEG of that height and width, `factor` times smaller."""
        return images.decode_plain(data, name, factor)

    def resample(self, view: Pixels, picture: Pixels, box: crops.Box) -> None:
        crops.cut_into(view, picture, box)
