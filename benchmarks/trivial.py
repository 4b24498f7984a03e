"""The least that Ray Train can do: one worker takes a first batch, and then makes a file."""

import sys
from pathlib import Path

import ray
import ray.train
import ray.train.torch


def main(mark: Path, on_gpu: bool) -> None:
    def work() -> None:
        next(iter(ray.train.get_dataset_shard("train").iter_batches(batch_size=8)))
        mark.touch()

    ray.init("local", include_dashboard=False, object_store_memory=768 << 20)
    ray.train.torch.TorchTrainer(
        work,
        scaling_config=ray.train.ScalingConfig(num_workers=1, use_gpu=on_gpu),
        datasets={"train": ray.data.range(64)},
        run_config=ray.train.RunConfig(storage_path=str(mark.parent / "trivial")),
    ).fit()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] == "cuda")
