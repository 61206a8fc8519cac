about: DER on two views of each image, the control for der-contrastive
extends: der
all:
  method: {ce_views: 2}
