"""A user's method file: the paper's method, which a test can hold in the middle of its second task.

$PACE names a folder. While it holds `hold-<lambda1>`, a run stays at a step of that task until a stop signal comes, and
says so with a file `held`. Each step that rank 0 computes is noted in `steps-<lambda1>`, so that a repeated one shows.
`first-rank` has that rank's node, and the address at which the ranks met.
"""

import os
import time
from pathlib import Path

from harness import signals
from harness.methods.der import DER


class Paced(DER):
    computed = 0

    def train_losses(self, batch):
        self._pace(batch)
        return super().train_losses(batch)

    def balance_losses(self, batch):
        self._pace(batch)
        return super().balance_losses(batch)

    def _pace(self, batch):
        if "PACE" not in os.environ or not self.model.classifier.training:  # as in the check before training
            return
        pace = Path(os.environ["PACE"])
        if os.environ.get("RANK", "0") == "0":
            with (pace / f"steps-{self.settings.lambda1}").open("a") as steps:
                steps.write(f"{batch.key}\n")
            (pace / "first-rank").write_text(f"{os.environ.get('SLURMD_NODENAME')} {os.environ.get('MASTER_ADDR')}")
        self.computed += self.task.index == 1
        while self.computed == 2 and (pace / f"hold-{self.settings.lambda1}").exists() and not signals.stop_requested():
            (pace / "held").touch()
            time.sleep(0.3)  # long enough for the ranks to vote after every step
