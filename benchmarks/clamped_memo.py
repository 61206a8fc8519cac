"""MEMO, with its classifier's weights clamped at 0 as `wa` clamps them.

It is the control that tells MEMO's classifier from its network. docs/results.md has the command.
"""

from dataclasses import replace

from harness.methods import Phases, Stage, Task, TaskData
from harness.methods.memo import MEMO


class ClampedMEMO(MEMO):
    def stages(self, task: Task, data: TaskData) -> Phases:
        weights = [self.model.classifier.get_parameter("weight")]
        for phase in super().stages(task, data):
            yield replace(phase, non_negative=weights) if isinstance(phase, Stage) else phase
