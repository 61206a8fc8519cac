about: The paper's method against DER and its two-view control on all 100 classes, with Muon and a short schedule
presets: [cifar100-small]
orders: [der-1, der-2, der-3]
settings:
  train: {epochs: 5, optimizer: muon}
  stages:
    balance: {epochs: 40}
rows:
  DER: {method: der}
  DER, two views: {method: der-two-view}
  DER + CEC + CFC + F.A.: {method: der-contrastive}
