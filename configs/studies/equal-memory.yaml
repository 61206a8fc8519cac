# Each budget is that of DER: a backbone for each task, and 2,000 exemplars.
about: Five methods at equal memory on CIFAR-100, as MEMO compares them
source: Zhou et al., A Model or 603 Exemplars, ICLR 2023
orders: [pycil]
settings: {model.backbone: resnet32}
rows:
  Replay, 10 + 10:
    method: replay
    presets: [cifar100-b0-10]
    protocol: {budget_mb: 23.541}
    published: {cifar100-b0-10: {avg: 69.98, last: 55.61}}
  iCaRL, 10 + 10:
    method: icarl
    presets: [cifar100-b0-10]
    protocol: {budget_mb: 23.541}
    published: {cifar100-b0-10: {avg: 70.94, last: 58.52}}
  WA, 10 + 10:
    method: wa-pycil
    presets: [cifar100-b0-10]
    protocol: {budget_mb: 23.541}
    published: {cifar100-b0-10: {avg: 69.55, last: 59.26}}
  DER, 10 + 10:
    method: der-pycil
    presets: [cifar100-b0-10]
    protocol: {budget_mb: 23.541}
    published: {cifar100-b0-10: {avg: 71.47, last: 60.26}}
  MEMO, 10 + 10:
    method: memo
    presets: [cifar100-b0-10]
    protocol: {budget_mb: 23.541}
    published: {cifar100-b0-10: {avg: 72.37, last: 61.98}}
  Replay, 50 + 10:
    method: replay
    presets: [cifar100-b50-5]
    protocol: {budget_mb: 16.469}
    published: {cifar100-b50-5: {avg: 61.19, last: 53.23}}
  iCaRL, 50 + 10:
    method: icarl
    presets: [cifar100-b50-5]
    protocol: {budget_mb: 16.469}
    published: {cifar100-b50-5: {avg: 65.48, last: 57.92}}
  WA, 50 + 10:
    method: wa-pycil
    presets: [cifar100-b50-5]
    protocol: {budget_mb: 16.469}
    published: {cifar100-b50-5: {avg: 67.44, last: 60.62}}
  DER, 50 + 10:
    method: der-pycil
    presets: [cifar100-b50-5]
    protocol: {budget_mb: 16.469}
    published: {cifar100-b50-5: {avg: 69.16, last: 62.48}}
  MEMO, 50 + 10:
    method: memo
    presets: [cifar100-b50-5]
    protocol: {budget_mb: 16.469}
    published: {cifar100-b50-5: {avg: 70.09, last: 63.66}}
  Replay, 50 + 5:
    method: replay
    presets: [cifar100-b50-5]
    protocol: {increment: 5, budget_mb: 25.309}
    published: {cifar100-b50-5: {avg: 63.55, last: 56.20}}
  iCaRL, 50 + 5:
    method: icarl
    presets: [cifar100-b50-5]
    protocol: {increment: 5, budget_mb: 25.309}
    published: {cifar100-b50-5: {avg: 65.28, last: 58.37}}
  WA, 50 + 5:
    method: wa-pycil
    presets: [cifar100-b50-5]
    protocol: {increment: 5, budget_mb: 25.309}
    published: {cifar100-b50-5: {avg: 65.95, last: 60.49}}
  DER, 50 + 5:
    method: der-pycil
    presets: [cifar100-b50-5]
    protocol: {increment: 5, budget_mb: 25.309}
    published: {cifar100-b50-5: {avg: 67.57, last: 59.84}}
  MEMO, 50 + 5:
    method: memo
    presets: [cifar100-b50-5]
    protocol: {increment: 5, budget_mb: 25.309}
    published: {cifar100-b50-5: {avg: 69.08, last: 63.36}}
