# On each node, with its own rank and the first node's address:
#   accelerate launch --config_file launch/hsdp.yaml --machine_rank 0 --main_process_ip 10.0.0.1 -m rewardkit train-rm ...
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
parallelism_config:
  parallelism_config_dp_replicate_size: 2  # nodes
  parallelism_config_dp_shard_size: 8  # GPUs on a node
compute_environment: LOCAL_MACHINE
num_machines: 2
num_processes: 16
main_process_port: 29500
mixed_precision: 'no'  # leaves it to --precision, which is bf16 on a GPU
