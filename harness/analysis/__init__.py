"""The paper's analyses of a run, from the models that it saved after each task."""
