about: What int8 extractors and a classifier's fixed views cost DER, on a validation split
presets: [cifar100-mini]
orders: [der-1, der-2, der-3]
settings: {method.name: der, method.delta: 5, data.validation_per_class: 100}
rows:
  float32, fresh views: {train.frozen_precision: same, train.classifier_views: 0}
  int8, fresh views: {train.frozen_precision: int8, train.classifier_views: 0}
  int8, 4 fixed views: {train.frozen_precision: int8, train.classifier_views: 4}
