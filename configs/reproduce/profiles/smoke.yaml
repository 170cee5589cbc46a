# Every step, in a minute or two. docs/reproduction.md lists the keys.
departures: >
  This is the smoke profile. It shows that every step runs, and its figures say nothing of the
  papers: the leaves are drawn, and a small ResNet-18 stands in for every network, the default's too.
fit: [../../paper_two_view.yaml, ../smoke_fit.yaml]
search: ../smoke_search.yaml
recipe: ../smoke_recipe.yaml
drawn: true
searches: 12
