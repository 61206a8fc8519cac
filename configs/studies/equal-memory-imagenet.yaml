# Each budget is that of DER: a backbone for each task, and 2,000 exemplars.
about: Five methods at equal memory on ImageNet-100, as MEMO compares them
source: Zhou et al., A Model or 603 Exemplars, ICLR 2023
orders: [pycil]
settings: {protocol.subset: pycil}
rows:
  Replay, 50 + 5:
    method: replay
    presets: [imagenet100-b50-10]
    protocol: {budget_mb: 756.1}
    published: {imagenet100-b50-10: {avg: 61.04, last: 51.30}}
  iCaRL, 50 + 5:
    method: icarl
    presets: [imagenet100-b50-10]
    protocol: {budget_mb: 756.1}
    published: {imagenet100-b50-10: {avg: 65.90, last: 57.30}}
  WA, 50 + 5:
    method: wa-pycil
    presets: [imagenet100-b50-10]
    protocol: {budget_mb: 756.1}
    published: {imagenet100-b50-10: {avg: 65.15, last: 57.96}}
  DER, 50 + 5:
    method: der-pycil
    presets: [imagenet100-b50-10]
    protocol: {budget_mb: 756.1}
    published: {imagenet100-b50-10: {avg: 76.37, last: 70.26}}
  MEMO, 50 + 5:
    method: memo
    presets: [imagenet100-b50-10]
    protocol: {budget_mb: 756.1}
    published: {imagenet100-b50-10: {avg: 77.27, last: 71.54}}
