about: Six methods at equal memory and arithmetic, each with the best of three rates, over three class orders
presets: [cifar100-mini]
orders: [der-1, der-2, der-3]
settings:
  protocol: {budget_mb: 6.5, budget_tflop: 4}
  train: {optimizer: muon}  # or der-fast alone would have it
tune:
  trials: 3
  search:
    train.lr: {values: [0.03, 0.1, 0.3]}
rows:
  replay: {method: replay}
  icarl: {method: icarl}
  wa: {method: wa}
  der: {method: der}
  der-contrastive: {method: der-contrastive}
  der-fast: {method: der-fast}
