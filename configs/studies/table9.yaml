# This repeats the table, on the test set. To choose a lambda, use a sweep with a validation split.
about: Table 9, the weight of CFC on ImageNet-100
source: Symmetry 2025, 17(9), 1379, Table 9
presets: [imagenet100-b0-10]
settings: {method: der-contrastive, method.feature_adjustment: false}
rows:
  lambda2 0.5:
    method.lambda2: 0.5
    published:
      imagenet100-b0-10: {last: 71.6}
  lambda2 0.7:
    method.lambda2: 0.7
    published:
      imagenet100-b0-10: {last: 72.2}
  lambda2 0.9:
    method.lambda2: 0.9
    published:
      imagenet100-b0-10: {last: 72.1}
  lambda2 1.2:
    method.lambda2: 1.2
    published:
      imagenet100-b0-10: {last: 72.14}
