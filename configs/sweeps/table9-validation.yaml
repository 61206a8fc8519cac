description: Table 9's lambda2 values on ImageNet-100, chosen on held-out training images
method: grid
metric: {name: last, goal: maximize}
parameters:
  preset: {value: imagenet100-b0-10}
  method: {value: der-contrastive}
  data.validation_per_class: {value: 50}
  method.feature_adjustment: {value: false}
  method.lambda1: {value: 0.9}
  method.lambda2: {values: [0.5, 0.7, 0.9, 1.2]}
# Only `wandb agent` uses these two. It takes the dataset's folder from the variable CIL_DATA.
program: cil
command: [cil, sweep, table9-validation, --out=runs/table9-validation, "data.path=${envvar:CIL_DATA}"]
