# The two views, ranks, pairs and vote of paper_two_view.yaml, on congener's ConvNeXt. As in
# paper_two_view_cpu.yaml, only a last layer learns.
seed_everything: 0
model:
  class_path: lightning_modules.siamese.SiameseLightningModule
  init_args:
    locator: otsu
    stages:
      whole:
        class_path: retrieval.siamese.projection.Projected
        init_args:
          view: {encoder: convnext_tiny.fb_in22k, size: 128, int8: true}
      close:
        class_path: retrieval.siamese.projection.Projected
        init_args:
          view: {encoder: convnext_tiny.fb_in22k, size: 128, int8: true, part: close, zoom: 0.3}
    fusion: {class_path: lightning_modules.fusions.Vote, init_args: {k: 30, voters: 6}}
    optimizer: {class_path: torch.optim.Adam, init_args: {lr: 2.0e-4}}
data:
  class_path: datamodules.pair_module.PairDataModule
  init_args:
    seed: ${seed_everything}
    copies: 0
    samplers:
      whole:
        class_path: datamodules.pairs.PairSampler
        init_args: {rank: genus, pairs: 26000, positive_share: 0.2308}
      close:
        class_path: datamodules.pairs.PairSampler
        init_args: {rank: species, pairs: 60000, positive_share: 0.1667}
trainer:
  max_steps: 100
  num_sanity_val_steps: 0
  enable_model_summary: false
  enable_checkpointing: false
  callbacks: []
