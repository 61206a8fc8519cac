about: MCG with CEC and CFC in place of the experts' auxiliary loss
extends: mcg
all:
  method: {aux: false, lambda1: 0.9, lambda2: 0.7, ce_views: 2}
