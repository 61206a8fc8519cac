about: Table 4, MCG and RandAugment on CIFAR-100 in 20 tasks
source: Symmetry 2025, 17(9), 1379, Table 4
presets: [cifar100-b0-20]
orders: [der-1, der-2, der-3]
rows:
  MCG:
    method: mcg
    published:
      cifar100-b0-20: {params_millions: 128.8, avg: 76.20 ± 1.18}
  DER + CEC + CFC + F.A.:
    method: der-contrastive
    published:
      cifar100-b0-20: {params_millions: 117.6, avg: 76.02 ± 1.27, last: 64.37 ± 0.42}
  DER + CEC + CFC + F.A. + RandAugment:
    method: der-contrastive
    augment.randaugment: true
    published:
      cifar100-b0-20: {params_millions: 117.6, avg: 77.27 ± 0.89, last: 64.27 ± 0.59}
