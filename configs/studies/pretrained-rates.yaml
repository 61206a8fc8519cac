about: Optimisers and rates for training a whole pretrained network, on held-out training images
presets: [photos]
settings:
  method: {name: replay}
  data: {image_size: 98, train_per_class: 32, validation_per_class: 30}
  protocol: {classes: 10, increment: 5, memory_per_class: 10}
  train: {epochs: 3, batch_size: 32}
  stages: {first: {epochs: 3, milestones: [1, 2]}}
rows:
  ViT, SGD at 0.1 x 1:
    {model: {backbone: facebook/dinov2-small, lr_factor: 1}, train: {optimizer: sgd, lr: 0.1}}
  ViT, SGD at 0.1 x 0.001:
    {model: {backbone: facebook/dinov2-small, lr_factor: 0.001}, train: {optimizer: sgd, lr: 0.1}}
  ViT, SGD at 0.01 x 0.001:
    {model: {backbone: facebook/dinov2-small, lr_factor: 0.001}, train: {optimizer: sgd, lr: 0.01}}
  ViT, AdamW at 0.001 x 0.01:
    {model: {backbone: facebook/dinov2-small, lr_factor: 0.01}, train: {optimizer: adamw, lr: 0.001}}
  ViT, AdamW at 0.01 x 0.001:
    {model: {backbone: facebook/dinov2-small, lr_factor: 0.001}, train: {optimizer: adamw, lr: 0.01}}
  ResNet, SGD at 0.1 x 1:
    {model: {backbone: timm/resnet18.a1_in1k, lr_factor: 1}, train: {optimizer: sgd, lr: 0.1}}
  ResNet, SGD at 0.1 x 0.001:
    {model: {backbone: timm/resnet18.a1_in1k, lr_factor: 0.001}, train: {optimizer: sgd, lr: 0.1}}
  ResNet, SGD at 0.01 x 0.001:
    {model: {backbone: timm/resnet18.a1_in1k, lr_factor: 0.001}, train: {optimizer: sgd, lr: 0.01}}
  ResNet, AdamW at 0.001 x 0.01:
    {model: {backbone: timm/resnet18.a1_in1k, lr_factor: 0.01}, train: {optimizer: adamw, lr: 0.001}}
  ResNet, AdamW at 0.01 x 0.001:
    {model: {backbone: timm/resnet18.a1_in1k, lr_factor: 0.001}, train: {optimizer: adamw, lr: 0.01}}
