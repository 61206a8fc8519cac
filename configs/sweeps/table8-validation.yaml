description: Table 8's lambda1 values on ImageNet-100, chosen on held-out training images
method: grid
metric: {name: last, goal: maximize}
parameters:
  preset: {value: imagenet100-b0-10}
  method: {value: der-contrastive}
  data.validation_per_class: {value: 50}
  method.feature_adjustment: {value: false}
  method.lambda2: {value: 0}
  method.lambda1: {values: [0.9, 0.95, 1]}
# Only `wandb agent` uses these two. It takes the dataset's folder from the variable CIL_DATA.
program: cil
command: [cil, sweep, table8-validation, --out=runs/table8-validation, "data.path=${envvar:CIL_DATA}"]
