about: Table 3, MCG and RandAugment on CIFAR-100 in 10 tasks, one class order
source: Symmetry 2025, 17(9), 1379, Table 3
presets: [cifar100-b0-10]
orders: [der-1]
rows:
  MCG:
    method: mcg
    note: The table's "Order2" is taken to be DER's trial 2, which is der-1.
    published:
      cifar100-b0-10: {params_millions: 72.8, avg: 77.69, last: 67.57}
  MCG + CEC + CFC:
    method: mcg-contrastive
    note: The table's "Order2" is taken to be DER's trial 2, which is der-1.
    published:
      cifar100-b0-10: {params_millions: 72.8, avg: 78.84, last: 69.4}
  DER + CEC + CFC + F.A.:
    method: der-contrastive
    note: The table's "Order2" is taken to be DER's trial 2, which is der-1.
    published:
      cifar100-b0-10: {params_millions: 61.6, avg: 77.33, last: 68.34}
  DER + CEC + CFC + F.A. + RandAugment:
    method: der-contrastive
    augment.randaugment: true
    note: The table's "Order2" is taken to be DER's trial 2, which is der-1.
    published:
      cifar100-b0-10: {params_millions: 61.6, avg: 78.81, last: 69.93}
