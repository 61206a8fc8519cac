# The paper gives no lambdas for DyTox. CEC and CFC replace a loss that has weight 1 in DER and 0.1 here, so DER's
# lambdas are scaled by that same 0.1.
about: DyTox with CEC and CFC in place of its divergence head
extends: dytox
all:
  method: {aux: false, lambda1: 0.09, lambda2: 0.07, ce_views: 2}
