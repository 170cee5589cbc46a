# The default encoders stay frozen, and each gets a trained projection and ℓ1 metric. Its steps run
# on cached embeddings, so it suits experiments with losses and samplers. It is no more accurate
# than an untrained collection. docs/training.md explains the keys.
#
#   lightning fit --config configs/projection.yaml --data.source PHOTOS --trainer.default_root_dir RUN
seed_everything: 0
model:
  class_path: lightning_modules.siamese.SiameseLightningModule
  init_args:
    stages:
      whole: {class_path: retrieval.siamese.projection.Projected, init_args: {view: whole}}
      close: {class_path: retrieval.siamese.projection.Projected, init_args: {view: close}}
      large: {class_path: retrieval.siamese.projection.Projected, init_args: {view: large}}
    loss: {class_path: torch.nn.BCEWithLogitsLoss}
    fusion: {class_path: lightning_modules.fusions.Calibrated}
    optimizer: {class_path: torch.optim.Adam, init_args: {lr: 2.0e-4}}
data:
  class_path: datamodules.pair_module.PairDataModule
  init_args:
    seed: ${seed_everything}
    batches: 50
    samplers:
      whole: &species
        class_path: datamodules.pairs.PairSampler
        init_args:
          {rank: species, pairs: 100000, positive_share: 0.1, taxa: 44, photos: 3, relatives: 0.1}
      close: *species
      large: *species
    copies: 1 # each augmented copy takes as long as adding the photos to a collection
    augmentation:
      D4: {}
      Affine: # border_mode 1 repeats the edge
        {scale: [0.85, 1.15], keep_ratio: true, rotate: [-45, 45], border_mode: 1, p: 0.5}
      ColorJitter: {hue: [-0.02, 0.02], p: 0.4}
trainer:
  default_root_dir: runs/projection
  max_steps: 150
  devices: 1
  log_every_n_steps: 5
  num_sanity_val_steps: 0 # the initial weights get a full validation
  enable_model_summary: false
  logger:
    class_path: lightning_modules.tracking.Tracker
    init_args: {folder: "${trainer.default_root_dir}"} # offline, unless WANDB_MODE=online
  callbacks:
    - class_path: pytorch_lightning.callbacks.ModelCheckpoint
      init_args:
        dirpath: ${trainer.default_root_dir}/checkpoints
        filename: last
        enable_version_counter: false
