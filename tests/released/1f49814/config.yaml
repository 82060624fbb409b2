# pytorch_lightning==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy:
    class_path: lightning_inputgrad.pytorch_lightning.InputGradDDPStrategy
    init_args:
      inputs: null
      keep_trainable: []
      stages:
      - validate
      - test
      - predict
      exact_sharding: false
      sync_timeout: 0:02:00
      ordered: false
      stop_at_shortest: false
      find_unused_parameters: null
      accelerator: null
      parallel_devices: null
      cluster_environment: null
      checkpoint_io: null
      precision_plugin: null
      ddp_comm_state: null
      ddp_comm_hook: null
      ddp_comm_wrapper: null
      model_averaging_period: null
      process_group_backend: null
      timeout: 0:30:00
      start_method: popen
      output_device: null
      dim: 0
      broadcast_buffers: null
      init_sync: true
      process_group: null
      bucket_cap_mb: null
      check_reduction: false
      gradient_as_bucket_view: false
      static_graph: false
      delay_all_reduce_named_params: null
      param_to_hook_all_reduce: null
      mixed_precision: null
      device_mesh: null
      skip_all_reduce_unused_params: false
      bucket_cap_mb_list: null
      batched_grad_copy: false
      forward_sync_buffers: null
  devices: 2
  num_nodes: 1
  precision: null
  logger: false
  callbacks:
  - class_path: lightning_inputgrad.InputGradCallback
    init_args:
      inputs:
      - 0
      keep_trainable: net.bias
      stages:
      - test
      - predict
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
data: null
optimizer: null
lr_scheduler: null
