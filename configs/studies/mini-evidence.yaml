about: What the second view, CEC, CFC and feature adjustment each add, at CPU scale
presets: [cifar100-mini]
orders: [der-1, der-2, der-3]
rows:
  DER: {method: der}
  DER, two views: {method: der-two-view}
  # Feature adjustment against a fitted classifier, and against one that the published divisor leaves underfitted.
  DER, two views + F.A.: {method: der-two-view, method.feature_adjustment: true}
  DER, two views, delta 5: {method: der-two-view, method.delta: 5}
  DER + CEC: {method: der-contrastive, method.lambda2: 0, method.feature_adjustment: false}
  DER + CEC + CFC: {method: der-contrastive, method.feature_adjustment: false}
  DER + CEC + CFC + F.A.: {method: der-contrastive}
