about: Methods on pretrained backbones, on the weights and with the images of their published figures
source: >-
  FACET's Table 1 and the logs of RevisitingCIL (a2e6b71); RanPAC from its own tables (RanPAC/RanPAC, 012927f)
presets: [cifar100-pretrained]
orders: [pycil]
settings:
  # PILOT does not normalise, although these weights expect it.
  augment: {mean: [0, 0, 0], std: [1, 1, 1], test_share: 0.875}
rows:
  SimpleCIL:
    method: simplecil
    presets: [cifar100-pretrained, cub200-pretrained]
    published:
      cifar100-pretrained: {avg: 87.13, last: 81.28}
      cub200-pretrained: {avg: 92.24, last: 86.77}
  SimpleCIL, tasks of 5:
    method: simplecil
    protocol.increment: 5
    presets: [cifar100-pretrained, imagenet-r-pretrained]
    published:
      cifar100-pretrained: {avg: 87.57, last: 81.28}
      imagenet-r-pretrained: {avg: 62.57, last: 54.55}
  APER:
    method: aper
    published:
      cifar100-pretrained: {avg: 92.22, last: 87.45}
  EASE:
    method: ease
    published:
      cifar100-pretrained: {avg: 92.11, last: 87.72}
  EASE with CEC and CFC: {method: ease-contrastive}
  L2P:
    method: l2p
    note: &vote The released code chooses prompts by a vote over each test batch, which leaks the task. Ours does not.
    published:
      cifar100-pretrained: {avg: 85.92, last: 79.19}
  DualPrompt:
    method: dualprompt
    note: *vote
    published:
      cifar100-pretrained: {avg: 89.65, last: 84.89}
  CODA-Prompt:
    method: coda-prompt
    augment: {test_crop: whole, interpolation: bilinear}  # as in PILOT, for this method alone
    published:
      cifar100-pretrained: {avg: 91.05, last: 86.44}
  # RanPAC's code resizes the whole image.
  RanPAC:
    method: ranpac
    augment.test_crop: whole
    published:
      cifar100-pretrained: {last: 89.0}
  RanPAC, adapted:
    method: ranpac
    method.adapt: true
    augment.test_crop: whole
    published:
      cifar100-pretrained: {last: 92.2}
  RanPAC on ResNet-50:
    method: ranpac
    model.backbone: timm/resnet50.tv2_in1k
    data.image_size: 224
    augment: {test_crop: whole, interpolation: bicubic, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
    published:
      cifar100-pretrained: {last: 75.5}
