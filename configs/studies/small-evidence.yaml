about: The paper's method against DER and its two-view control on all 100 classes, at CPU scale
presets: [cifar100-small]
orders: [der-1, der-2, der-3]
rows:
  DER: {method: der}
  DER, two views: {method: der-two-view}
  DER, two views + F.A.: {method: der-two-view, method.feature_adjustment: true}
  DER + CEC + CFC + F.A.: {method: der-contrastive}
  DER + CEC + CFC + F.A., 8 fixed views: {method: der-contrastive, method.view_bank: 8}
