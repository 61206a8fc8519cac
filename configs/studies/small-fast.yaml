about: der-fast against DER on all 100 classes, in accuracy and in time
presets: [cifar100-small]
orders: [der-1]
rows:
  DER: {method: der}
  der-fast: {method: der-fast}
  der-fast, 3 epochs: {method: der-fast, train.epochs: 3}
