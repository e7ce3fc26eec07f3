"""DeepSpeed at each stage of ZeRO, with accumulation and clipping."""

import deepspeed
import torch
import torch.distributed as dist
from training import DEVICE, batch, join, network, report

join()
for stage in range(4):
    model = network()
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2000, "allgather_bucket_size": 2000},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    for step in range(6):
        engine.backward(engine(batch(step).to(DEVICE)).square().mean())
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=stage == 3):
        report(f"ZeRO stage {stage}", model.parameters())
dist.destroy_process_group()
