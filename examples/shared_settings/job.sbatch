#!/bin/bash
#SBATCH --job-name=shared-settings
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:2
#SBATCH --time=5

srun rankdoctor run --report-dir report train.py "$@"
