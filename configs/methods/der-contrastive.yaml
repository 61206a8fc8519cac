about: The paper's method, DER with CEC, CFC and feature adjustment
extends: der
all:
  method: {aux: false, lambda1: 0.9, lambda2: 0.7, ce_views: 2, feature_adjustment: true}
