# CEC and CFC replace DER's auxiliary loss. The DER row is the authors' rerun, and Table 1's is DER's own figure.
about: Table 6, the ablation of each loss and of feature adjustment on ImageNet-100
source: Symmetry 2025, 17(9), 1379, Table 6
presets: [imagenet100-b0-10]
rows:
  DER:
    method: der
    published:
      imagenet100-b0-10: {avg: 77.32, last: 67.6}
  DER + F.A.:
    method: der
    method.feature_adjustment: true
    published:
      imagenet100-b0-10: {avg: 78.01, last: 69.16}
  DER + CEC:
    method: der-contrastive
    method.lambda2: 0
    method.feature_adjustment: false
    published:
      imagenet100-b0-10: {avg: 79.25, last: 70.30}
  DER + CEC + F.A.:
    method: der-contrastive
    method.lambda2: 0
    published:
      imagenet100-b0-10: {avg: 79.98, last: 71.44}
  DER + CEC + CFC:
    method: der-contrastive
    method.feature_adjustment: false
    published:
      imagenet100-b0-10: {avg: 80.20, last: 72.2}
  DER + CFC:
    method: der-contrastive
    method.lambda1: 0
    method.feature_adjustment: false
    published:
      imagenet100-b0-10: {avg: 79.19, last: 70.98}
  DER + CEC + CFC + F.A.:
    method: der-contrastive
    published:
      imagenet100-b0-10: {avg: 80.61, last: 72.36}
