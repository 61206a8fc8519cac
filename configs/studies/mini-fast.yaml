about: der-fast against DER on 20 classes, over three class orders
presets: [cifar100-mini]
orders: [der-1, der-2, der-3]
rows:
  DER: {method: der}
  der-fast: {method: der-fast}
