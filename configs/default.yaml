# Fine-tunes a ConvNeXt-T with the pair loss, on a laptop. The default recipe's two stage-two views
# stay beside it, frozen. docs/training.md explains the keys.
#
#   lightning fit --config configs/default.yaml --data.source PHOTOS --trainer.default_root_dir RUN
seed_everything: 0
model:
  class_path: lightning_modules.siamese.SiameseLightningModule
  init_args:
    stages:
      whole:
        class_path: retrieval.siamese.metric_head.FineTunedWithHead
        init_args:
          view:
            encoder: convnext_tiny.fb_in22k
            size: 128
            layers: 3
            pooling: second_order
            int8: true
          first_trained: stages.2.blocks.3
          second_look_turns: [2, 5, 7]
    frozen_views: {close: close, large: large}
    loss: {class_path: retrieval.siamese.losses.HardNegativeLoss, init_args: {parent_weight: 0.2}}
    fusion: {class_path: lightning_modules.fusions.Calibrated}
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 1.0e-3, weight_decay: 0.05}}
    parameter_groups:
      - {pattern: "twins.whole.encoder.*", layer_decay: 0.9}
    warmup: 0.1
    orientation: auto
data:
  class_path: datamodules.pair_module.PairDataModule
  init_args:
    seed: ${seed_everything}
    passes: 4
    batches: 50
    samplers:
      whole:
        class_path: datamodules.pairs.PairSampler
        init_args: {rank: species, taxa: 16, photos: 3, relatives: 0.1}
    split: {least: 50}
    augmentation:
      HorizontalFlip: {}
      Affine:
        rotate: [-30, 30]
        scale: [0.75, 1.1]
        keep_ratio: true
        translate_percent: [-0.04, 0.04]
        interpolation: 2 # bicubic
        border_mode: 1 # repeats the edge
        p: 0.85
      ColorJitter: {brightness: 0.25, contrast: 0.25, saturation: 0.25, hue: 0, p: 1}
trainer:
  default_root_dir: runs/default
  max_epochs: 8
  check_val_every_n_epoch: 8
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
        save_on_train_epoch_end: true # or only validation writes one
