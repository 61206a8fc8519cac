about: Table 7, BWT and FWT for representation on ImageNet-100 (then cil analyze --reference)
source: Symmetry 2025, 17(9), 1379, Table 7
presets: [imagenet100-b0-10]
rows:
  DER:
    method: der
    published:
      imagenet100-b0-10: {bwt_representation: -11.72, fwt_representation: -6.5}
  DER + CEC:
    method: der-contrastive
    method.lambda2: 0
    method.feature_adjustment: false
    published:
      imagenet100-b0-10: {bwt_representation: -11.00, fwt_representation: -6.15}
  DER + CFC:
    method: der-contrastive
    method.lambda1: 0
    method.feature_adjustment: false
    published:
      imagenet100-b0-10: {bwt_representation: -7.49, fwt_representation: -9.2}
  DER + CEC + CFC:
    method: der-contrastive
    method.feature_adjustment: false
    published:
      imagenet100-b0-10: {bwt_representation: -6.71, fwt_representation: -10.73}
  DER + CEC + CFC + F.A.:
    method: der-contrastive
    published:
      imagenet100-b0-10: {bwt_representation: -5.91, fwt_representation: -11.57}
