about: The methods of mini-fair at the rates that won there, over several budgets of arithmetic
presets: [cifar100-mini]
orders: [der-1]
settings:
  protocol: {budget_mb: 6.5}
  train: {optimizer: muon}
over:
  protocol.budget_tflop: [2, 4, 8]
rows:
  replay: {method: replay, train.lr: 0.1}
  icarl: {method: icarl, train.lr: 0.1}
  wa: {method: wa, train.lr: 0.3}
  der: {method: der, train.lr: 0.3}
  der-contrastive: {method: der-contrastive, train.lr: 0.1}
  der-fast: {method: der-fast, train.lr: 0.3}
