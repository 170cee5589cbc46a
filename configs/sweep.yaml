# A W&B sweep over the default recipe. Its runs share the cached crops, and write to runs/sweep,
# runs/sweep-2, and so on.
#
#   wandb sweep --project congener configs/sweep.yaml
#   SOURCE=references.csv wandb agent ENTITY/congener/SWEEP_ID
program: congener.lightning_cli
method: bayes
run_cap: 30
metric: {name: trained/top1, goal: maximize}
parameters:
  model.optimizer.init_args.lr: {distribution: log_uniform_values, min: 2.0e-4, max: 3.0e-3}
  model.loss.init_args.hardness: {values: [0.0, 1.0, 2.0]}
  model.loss.init_args.parent_weight: {values: [0.0, 0.2, 0.5]}
  data.samplers.whole.init_args.relatives: {values: [0.0, 0.1]}
  trainer.max_epochs: {values: [4, 8, 16]}
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - fit
  - --config=configs/default.yaml
  - --data.source
  - ${envvar:SOURCE}
  - --trainer.default_root_dir=runs/sweep
  - --trainer.logger.online=true
  - ${args}
