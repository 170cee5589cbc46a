# Goes after default.yaml. The model is the fine-tuned network alone, run once on each photo.
model:
  init_args:
    stages:
      whole: {init_args: {second_look_turns: null}}
    frozen_views: null
