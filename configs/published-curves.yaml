# DER without pruning: accuracy in percent on all classes seen, after each task. On CIFAR-100, the mean of three orders.
# From github.com/Rhyssiyan/DER-ClassIL.pytorch, dd4af61, results/plot_data_der. Those files name no metric: it is the
# one whose published average equals the curve's mean.
cifar100-b0-5:
  top: 1
  accuracy: [86.517, 80.342, 75.933, 72.492, 68.717]
cifar100-b0-10:
  top: 1
  accuracy: [87.567, 83.467, 80.822, 78.325, 75.721, 73.511, 72.1, 69.6, 67.264, 65.221]
cifar100-b0-20:
  top: 1
  accuracy: [93.52, 88.82, 85.787, 82.195, 81.46, 78.787, 76.877, 76.27, 74.976, 73.05, 71.575, 70.379, 69.035, 69.142,
             68.18, 66.333, 65.609, 64.337, 63.036, 62.485]
cifar100-b50-2:
  top: 1
  accuracy: [81.27, 74.125, 68.437]
cifar100-b50-5:
  top: 1
  accuracy: [81.74, 77.022, 74.486, 71.404, 68.363, 66.263]
imagenet100-b0-10:
  top: 5
  accuracy: [99.2, 98.0, 96.4, 94.6, 92.4, 92.1, 90.657, 90.85, 89.422, 88.72]
  note: DER's curve ends at 88.72, where Table 1 prints 87.52.
imagenet100-b50-10:
  top: 1
  accuracy: [85.936, 81.936, 81.033, 80.854, 79.7, 77.447, 75.925, 75.5, 74.767, 74.047, 72.92]
  note: DER's curve ends at 72.92, where Table 1 prints 74.92.
imagenet1000-b0-10:
  top: 5
  accuracy: [94.82, 93.02, 90.767, 89.455, 88.32, 87.417, 86.183, 85.065, 83.798, 82.858]
