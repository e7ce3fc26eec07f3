#!/bin/bash
# Starts one of the job's two nodes. usage: node.sh NODE_RANK ADDRESS_OF_NODE_0 [FLAGS OF rankdoctor run]
exec rankdoctor run --nnodes 2 --nproc-per-node 2 \
    --node-rank "${1:?give the node rank, 0 or 1}" --master-addr "${2:?give the address of node 0}" --master-port 29500 \
    "${@:3}" "$(dirname "$0")/train.py"
