about: What the view bank costs in accuracy and saves in time, at CPU scale
presets: [cifar100-mini]
orders: [der-1, der-2, der-3]
settings: {method: der-contrastive}
rows:
  Fresh views: {method.view_bank: 0}
  8 fixed views: {method.view_bank: 8}
  16 fixed views: {method.view_bank: 16}
