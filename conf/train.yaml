# The command line beats a recipe, which beats this base. docs/reference/keys.md describes every key.
defaults:
  - settings  # seed, parallel, trainer, clip, scaler, lookahead, lora and checkpoint, from the typed schema
  - model: gpt2
  - data: text
  - objective: auto
  - optimizer: adamw
  - lr_schedule: cosine
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  run:
    dir: outputs/${new_run_name:}
  sweep:
    dir: multirun/${new_run_name:}
  # shardtrain writes .hydra/ itself, once it knows that the folder is not another run's.
  output_subdir: null
  job:
    chdir: false
  help:
    app_name: shardtrain
    template: |
      shardtrain: change the layout, and only speed and memory change.

        shardtrain +recipe=tiny
        shardtrain +recipe=gpt2 trainer.offload=cpu parallel.dp=2
        shardtrain -m +recipe=tiny optimizer.lr=1e-3,3e-4

      == Commands ==
      $$COMMANDS

      == Groups (choose with group=option, and a recipe with +recipe=name) ==
      $APP_CONFIG_GROUPS
      == Settings (change with key=value) ==
      $CONFIG
      Hydra's own flags, such as --cfg job and --config-dir, are listed by --hydra-help.
