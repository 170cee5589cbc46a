# The default's methods on one small network.
locator: otsu
views:
  whole: {encoder: resnet18.a1_in1k, size: 96, layers: 3}
search:
  cells:
    patches: [{encoder: resnet18.a1_in1k, planes: 2, stride: 8}]
