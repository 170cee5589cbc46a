# Goes after paper_two_view.yaml.
model:
  init_args:
    stages:
      whole:
        class_path: retrieval.siamese.fine_tuning.FineTuned
        init_args: {view: {encoder: resnet18.a1_in1k, size: 32}, trained: [layer4.1.bn2]}
      close:
        class_path: retrieval.siamese.fine_tuning.FineTuned
        init_args: {view: {encoder: resnet18.a1_in1k, size: 32, part: close}, trained: [layer4.1.bn2]}
data:
  init_args:
    batches: 2
    copies: 0
    workers: 0
    samplers:
      whole: {init_args: {pairs: 40, taxa: 3}}
      close: {init_args: {pairs: 40, taxa: 3}}
trainer:
  max_steps: 2
  precision: 32
