"""DER that adds a small extractor for each later task, in place of a copy of the first."""

from harness.methods.der import DER
from harness.models.backbones import build_extractor


class Narrow(DER):
    recipe = "der"

    class Settings(DER.Settings):
        later_width: int = 8

    def add_extractor(self, task):
        self.model.add_extractor(build_extractor(self.config.changed("model", width=self.settings.later_width)))
