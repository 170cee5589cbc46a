# default.yaml for a GPU: it fine-tunes DINOv2-B at 224 px, on larger batches and for longer. It has
# not run on a GPU, so its rates are untuned.
#
#   lightning fit --config configs/gpu.yaml --data.source PHOTOS --trainer.default_root_dir RUN
seed_everything: 0
model:
  class_path: lightning_modules.siamese.SiameseLightningModule
  init_args:
    stages:
      whole:
        class_path: retrieval.siamese.metric_head.FineTunedWithHead
        init_args:
          view: {encoder: vit_base_patch14_reg4_dinov2.lvd142m, size: 224, layers: 4}
          first_trained: blocks.4
          second_look_turns: [2, 5, 7]
    frozen_views: {large: large}
    loss: {class_path: retrieval.siamese.losses.HardNegativeLoss, init_args: {parent_weight: 0.2}}
    fusion: {class_path: lightning_modules.fusions.Calibrated}
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 1.0e-3, weight_decay: 0.05}}
    parameter_groups:
      - {pattern: "twins.whole.encoder.*", lr: 6.0e-5, layer_decay: 0.85}
    warmup: 0.1
    orientation: auto
data:
  class_path: datamodules.pair_module.PairDataModule
  init_args:
    seed: ${seed_everything}
    passes: 10
    batches: 250
    samplers:
      whole:
        class_path: datamodules.pairs.PairSampler
        init_args: {rank: species, taxa: 32, photos: 3, relatives: 0.1}
    workers: 4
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
  default_root_dir: runs/gpu
  max_epochs: 8
  check_val_every_n_epoch: 2
  devices: 1
  precision: bf16-mixed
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
