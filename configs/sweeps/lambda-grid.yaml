description: lambda1 against lambda2 on CIFAR-100, chosen on held-out training images
method: grid
metric: {name: avg, goal: maximize}
parameters:
  preset: {value: cifar100-b0-10}
  method: {value: der-contrastive}
  data.validation_per_class: {value: 50}
  method.lambda1: {values: [0.3, 0.9, 1.5]}
  method.lambda2: {values: [0, 0.35, 0.7, 1.2]}
# Only `wandb agent` uses these two. It takes the dataset's folder from the variable CIL_DATA.
program: cil
command: [cil, sweep, lambda-grid, --out=runs/lambda-grid, "data.path=${envvar:CIL_DATA}"]
