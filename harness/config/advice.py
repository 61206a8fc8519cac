"""Settings that are allowed, but are probably not what the user meant."""

from harness.config.files import shipped, shipped_names
from harness.config.recipes import method_class
from harness.config.resolve import load_config
from harness.config.schema import Config

FAR = 1.5  # times the length that the milestones were chosen for, or that part of it


def starting_recipe(config: Config) -> list[str]:
    """A user's class may inherit more than its author meant: a subclass of DER has both contrastive losses."""
    if ":" not in config.method.name:
        return []
    method = method_class(config.method.name)
    owner = next(base for base in method.__mro__ if "recipe" in vars(base))
    start = f"{method.__name__} starts from the settings of {method.recipe}"
    if owner is method:
        return [f"{start}."]
    return [f'{start}, which it inherits from {owner.__name__}. A line `recipe = "NAME"` in the class chooses others.']


def stranded_milestones(config: Config) -> list[str]:
    """`train.epochs` moves all milestones with it. A length that is set for one stage leaves them where they were."""
    usual = load_config(config.preset, {"method": config.method.name, "train.epochs": config.train.epochs})
    found = []
    for name in config.stages:
        own, meant = config.schedule(name), usual.schedule(name)
        factor = own.epochs / meant.epochs
        left = own.decay == "milestones" and own.milestones and own.milestones == meant.milestones
        if left and (not 1 / FAR < factor < FAR or own.epochs <= max(own.milestones) < meant.epochs):
            moved = ",".join(f"{epoch * factor:.3g}" for epoch in own.milestones)
            found.append(
                f"stages.{name}.epochs is {own.epochs}, but the rate still falls at the milestones of a stage of "
                f"{meant.epochs}. To move them with it, add stages.{name}.milestones=[{moved}]."
            )
    return found


def large_batch_cautions(preset: str) -> list[str]:
    """What must be said beside any result of a preset with a larger global batch."""
    batch_size = shipped("protocols", preset).get("global_batch") if preset in shipped_names("protocols") else None
    if batch_size is None:
        return []
    return [
        f"{preset} scales the recipe to a global batch of {int(batch_size):,}, so it is another experiment than the "
        "published one. Its rate and warm-up follow a rule of thumb, and have never been trained at full size."
    ]
