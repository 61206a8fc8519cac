about: Table 10, the memory's size on CIFAR-100 in 10 tasks
source: Symmetry 2025, 17(9), 1379, Table 10
presets: [cifar100-b0-10]
orders: [der-1]
settings: {method: der-contrastive, augment.randaugment: true}
rows:
  Memory 500:
    protocol.memory: 500
    note: The table names no protocol. It is taken to be Table 3's with RandAugment, since both print 78.81.
    published:
      cifar100-b0-10: {avg: 71.43}
  Memory 1000:
    protocol.memory: 1000
    note: The table names no protocol. It is taken to be Table 3's with RandAugment, since both print 78.81.
    published:
      cifar100-b0-10: {avg: 75.17}
  Memory 2000:
    protocol.memory: 2000
    note: The table names no protocol. It is taken to be Table 3's with RandAugment, since both print 78.81.
    published:
      cifar100-b0-10: {avg: 78.81}
