# Within two hours on two cores. docs/reproduction.md lists the keys.
departures: >
  This is the default profile. It departs from the papers as follows. Only VGG16's last 4,096-unit
  layer learns, for 100 steps in place of 2,048, at ten times the rate and with no augmentation. A
  species has at most 3 queries in place of 15, and at most 18 references in Fig. 11. Search has at
  most 150 queries a set, and CUB only the classes named below. Its neural codes are VGG16's conv5_1
  in place of AlexNet's, and its regions are derived by rule, not drawn by people.
fit: [../../paper_two_view.yaml, ../../paper_two_view_cpu.yaml]
backbone: ../backbone_fit.yaml
search: ../../paper_search.yaml
queries: 3
most_photos: 18
searches: 150
classes: 1-10
