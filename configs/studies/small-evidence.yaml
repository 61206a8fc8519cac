about: The paper's method against DER and its two-view control on all 100 classes, at CPU scale
presets: [cifar100-small]
orders: [der-1]
rows:
  DER: {method: der}
  DER, two views: {method: der-two-view}
  DER + CEC + CFC + F.A.: {method: der-contrastive}
  DER + CEC + CFC + F.A., 8 fixed views: {method: der-contrastive, method.view_bank: 8}
  DER + CEC + CFC + F.A., lambda1 1.5: {method: der-contrastive, method.lambda1: 1.5}  # the best of the sweep mini-lambda-grid
