seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 40
  logger: false
  enable_checkpointing: false
  enable_model_summary: false
  enable_progress_bar: false
  callbacks:
    - class_path: lightning_inputgrad.InputGradCallback
      init_args:
        inputs: positions
        ordered: true
        sync_timeout: "0:05:00"
    - class_path: lightning_inputgrad.PlotCallback
      init_args:
        every_n_epochs: 20
data:
  training_clusters: 256
  unseen_clusters: 101
