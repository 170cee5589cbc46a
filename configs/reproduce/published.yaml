# The figures that the papers print, in % or seconds.

# Araújo et al., Two-View Fine-grained Classification of Plant Species.
plantclef:
  final: # Tables 6 and 8
    Sungbin: {S: 76}
    Lee et al.: {S: 80}
    Ghazi et al.: {S: 84}
    Zhi-Yong et al.: {S: 84}
    Araújo et al. 2018: {S: 86}
    the paper: {top-1: 87, top-3: 94, top-5: 100, S: 87}
  taxa: &taxa {family: [69.5, 63.0], genus: [85.9, 67.3], species: [75.1, 74.0]} # Table 3
  votes: # Table 4, which gives S: references, then k, then the first stage and the second
    1: {5: [72, 71], 15: [86, 75], 30: [98, 81], 50: [99, 78]}
    3: {5: [77, 74], 15: [84, 80], 30: [96, 86], 50: [98, 79]}
    6: {5: [77, 77], 15: [81, 81], 30: [95, 87], 50: [98, 80]}
  candidates: &candidates {30: 5, 50: 9} # Fig. 7, as far as the text gives it
  added: &added # Fig. 12 and Table 7
    {0: [87, 0.201], 12: [86, 0.397], 50: [85, 0.928], 100: [83, 1.383], 150: [82, 1.679], 184: [81, 1.846]}
leafsnap:
  final:
    Barré et al.: {top-1: 86}
    Wang and Wang: {top-1: 91}
    Bodhwani et al.: {top-1: 93}
    the paper: {top-1: 96, top-3: 99, top-5: 100}
  taxa: *taxa
  votes: # Table 5
    1: {5: [91, 74], 15: [96, 80], 30: [99, 91], 50: [99, 81]}
    3: {5: [92, 75], 15: [96, 83], 30: [98, 95], 50: [98, 85]}
    6: {5: [95, 79], 15: [98, 88], 30: [98, 96], 50: [97, 87]}
  candidates: *candidates
  added: *added

# Freytag et al., Interactive Image Retrieval for Biodiversity Research.
leeds:
  figure: Fig. 6
  first: {baseline: 71, combined: 90} # precision at 1, over six annotators
  finding: The paper finds that a region raises precision, and that the detector alone is best at very small k.
cub:
  figure: Fig. 7
  first: {}
  finding: The paper prints no figures for CUB, and finds that a head region lowers precision.
