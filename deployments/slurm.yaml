# A recipe that trains on two Slurm nodes. Run it, or a worker for it, where sbatch works.
name: cluster
data:
  sources:
    - {name: text, files: corpus/}
tokenizer: {vocab_size: 32768}
model: {width: 1536, layers: 24, context: 2048}
train: {tokens: 20B, batch_size: 256}
compute:
  nodes: 2
  slurm:
    partition: gpu
    gpus: 8
    cpus: 64
    memory: 400G
    time: "24:00:00"
    options: [--account=research, --qos=preemptible]
