# This repeats the table, on the test set. To choose a lambda, use a sweep with a validation split.
about: Table 8, the weight of CEC on ImageNet-100
source: Symmetry 2025, 17(9), 1379, Table 8
presets: [imagenet100-b0-10]
settings: {method: der-contrastive, method.lambda2: 0, method.feature_adjustment: false}
rows:
  lambda1 0.9:
    method.lambda1: 0.9
    published:
      imagenet100-b0-10: {last: 70.30}
  lambda1 0.95:
    method.lambda1: 0.95
    published:
      imagenet100-b0-10: {last: 70.24}
  lambda1 1:
    method.lambda1: 1
    published:
      imagenet100-b0-10: {last: 70.28}
