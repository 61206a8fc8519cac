about: Table 5, MCG and RandAugment on CIFAR-100 B50
source: Symmetry 2025, 17(9), 1379, Table 5
presets: [cifar100-b50-2, cifar100-b50-5]
orders: [der-1, der-2, der-3]
rows:
  MCG:
    method: mcg
    published:
      cifar100-b50-2: {params_millions: 33.6, avg: 76.72 ± 0.62}
      cifar100-b50-5: {params_millions: 50.4, avg: 76.19 ± 0.29}
  DER + CEC + CFC + F.A. + RandAugment:
    method: der-contrastive
    augment.randaugment: true
    published:
      cifar100-b50-2: {params_millions: 22.4, avg: 77.49 ± 0.56}
      cifar100-b50-5: {params_millions: 39.2, avg: 76.31 ± 0.62}
