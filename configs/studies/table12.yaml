about: Table 12, DyTox with distributed memory on ImageNet-100
source: Symmetry 2025, 17(9), 1379, Table 12
presets: [imagenet100-b0-10]
settings: {protocol.memories: 2}
rows:
  DyTox:
    method: dytox
    published:
      imagenet100-b0-10: {avg: 73.22, last: 60.82}
  DyTox + CEC + CFC:
    method: dytox-contrastive
    note: No lambdas were published for DyTox.
    published:
      imagenet100-b0-10: {avg: 74.80, last: 63.62}
