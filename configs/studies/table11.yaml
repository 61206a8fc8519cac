about: Table 11, the ablation on DyTox with distributed memory, CIFAR-100 in 10 tasks
source: Symmetry 2025, 17(9), 1379, Table 11
presets: [cifar100-b0-10]
orders: [der-1]
settings: {protocol.memories: 2}
rows:
  DyTox:
    method: dytox
    note: >-
      The table names no class order, and its BWT and forgetting probably follow the continuum library's definitions.
    published:
      cifar100-b0-10: {avg: 71.20, last: 57.3, token_min_distance: 0.5015, token_max_distance: 0.6486, bwt: -16.96, forgetting: 23.44}
  DyTox + CEC:
    method: dytox-contrastive
    method.lambda2: 0
    note: >-
      The table names no class order, and its BWT and forgetting probably follow the continuum library's definitions. No
      lambdas were published for DyTox.
    published:
      cifar100-b0-10: {avg: 73.02, last: 59.87, token_min_distance: 0.5385, token_max_distance: 0.6300, bwt: -15.09, forgetting: 20.65}
  DyTox + CFC:
    method: dytox-contrastive
    method.lambda1: 0
    note: >-
      The table names no class order, and its BWT and forgetting probably follow the continuum library's definitions. No
      lambdas were published for DyTox.
    published:
      cifar100-b0-10: {avg: 72.41, last: 60.24, token_min_distance: 0.5082, token_max_distance: 0.6853, bwt: -7, forgetting: 11.26}
  DyTox + CEC + CFC:
    method: dytox-contrastive
    note: >-
      The table names no class order, and its BWT and forgetting probably follow the continuum library's definitions. No
      lambdas were published for DyTox.
    published:
      cifar100-b0-10: {avg: 73.21, last: 60.33, token_min_distance: 0.5181, token_max_distance: 0.6533, bwt: -14.65, forgetting: 19.68}
