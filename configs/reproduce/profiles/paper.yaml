# The full recipe, for a GPU. docs/reproduction.md lists the keys.
departures: >
  This is the paper profile. Search departs from its paper in two ways: its neural codes are VGG16's
  conv5_1 in place of AlexNet's, and its regions are derived by rule, not drawn by people.
fit: [../../paper_two_view.yaml]
backbone: ../backbone_fit.yaml
search: ../../paper_search.yaml
