about: Table 13, MCG with the contrastive losses on ImageNet-100
source: Symmetry 2025, 17(9), 1379, Table 13
presets: [imagenet100-b0-10]
rows:
  MCG:
    method: mcg
    published:
      imagenet100-b0-10: {params_millions: 72.8, avg: 80.46, last: 71.52}
  MCG + CEC + CFC:
    method: mcg-contrastive
    published:
      imagenet100-b0-10: {params_millions: 72.8, avg: 81.07, last: 72.1}
  DER + CEC + CFC + F.A.:
    method: der-contrastive
    published:
      imagenet100-b0-10: {params_millions: 61.6, avg: 80.61, last: 72.36}
