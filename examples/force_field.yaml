seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 40
  logger: false
  enable_checkpointing: false
  enable_model_summary: false
  enable_progress_bar: false
  strategy:
    class_path: lightning_inputgrad.pytorch_lightning.InputGradDDPStrategy
    init_args:
      inputs: positions
      ordered: true
      find_unused_parameters: false
      sync_timeout: "0:05:00"
data:
  training_clusters: 256
  unseen_clusters: 101
