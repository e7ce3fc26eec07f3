- id: rankdoctor-lint
  name: rankdoctor lint
  description: Finds what would hang or end a PyTorch distributed job, without running it
  entry: rankdoctor lint
  language: python
  files: \.(py|sh|bash|sbatch|slurm|ya?ml)$
  require_serial: true
