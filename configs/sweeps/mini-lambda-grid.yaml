description: lambda1 against lambda2 at CPU scale, chosen on held-out training images
method: grid
metric: {name: avg, goal: maximize}
parameters:
  preset: {value: cifar100-mini}
  method: {value: der-contrastive}
  data.validation_per_class: {value: 100}
  method.lambda1: {values: [0.3, 0.9, 1.5]}
  method.lambda2: {values: [0, 0.35, 0.7, 1.2]}
# Only `wandb agent` uses these two. It takes the dataset's folder from the variable CIL_DATA.
program: cil
command: [cil, sweep, mini-lambda-grid, --out=runs/mini-lambda-grid, "data.path=${envvar:CIL_DATA}"]
