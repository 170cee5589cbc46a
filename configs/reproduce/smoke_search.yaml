# paper_search.yaml with a small network and few cells.
search:
  codes: {encoder: resnet18.a1_in1k, size: 64, planes: 3}
  cells:
    patches: []
    hog: true
    stretch: 1
    scales: [{part: frame, side: 8}, {part: frame, side: 16}]
  tiles: 3
  cosine: false
  slack: 0
  mirror: false
  shortlist: null
  fusion: product
  diffusion: 0
