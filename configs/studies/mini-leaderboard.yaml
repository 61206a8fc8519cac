# TPCIL is left out: ours is a reconstruction, whose loss has not been shown to do anything.
about: Every method that learns from scratch, under one protocol, at CPU scale
presets: [cifar100-mini]
orders: [der-1]
rows:
  finetune: {method: finetune}
  lwf: {method: lwf}
  ewc: {method: ewc}
  fecam: {method: fecam}
  fetril: {method: fetril}
  acil: {method: acil}
  pass: {method: pass}
  replay: {method: replay}
  icarl: {method: icarl}
  bic: {method: bic}
  wa: {method: wa}
  wa-pycil: {method: wa-pycil}
  ucir: {method: ucir}
  podnet: {method: podnet}
  rpsnet: {method: rpsnet}
  foster: {method: foster}
  beef: {method: beef}
  beef-compress: {method: beef-compress}
  seed: {method: seed}
  memo: {method: memo}
  tagfex: {method: tagfex}
  der: {method: der}
  der-pycil: {method: der-pycil}
  der-two-view: {method: der-two-view}
  der-contrastive: {method: der-contrastive}
  der-fast: {method: der-fast}
  dytox: {method: dytox}
  dytox-contrastive: {method: dytox-contrastive}
  mcg: {method: mcg}
  mcg-contrastive: {method: mcg-contrastive}
  joint: {method: joint}
