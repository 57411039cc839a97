"""An epoch of LoRA fine-tuning, against a plain transformers and peft loop at its best batch size.

    python -m benchmarks.fine_tuning
    python -m benchmarks.fine_tuning --annotations DIR --clips CLIP_DIR --clip-count 4

reelqa trains for one epoch with its defaults. The plain loop has the same adapter, precision,
frames and prompts, and costs the same for each question, so only a few of its steps are timed.
TRL's SFTTrainer is timed too if it is installed. It takes no video, so it gets decoded images.
"""

import argparse
import csv
import importlib
import importlib.util
import resource
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import peft
import torch
import transformers
from PIL import Image
from torch.utils.data import DataLoader
from transformers.video_utils import VideoMetadata

from benchmarks.footage import write_synthetic_video
from reelqa import accel, datasets
from reelqa.cluster import ClusterOptions
from reelqa.decode import sample_frames
from reelqa.inference import prompts
from reelqa.runs.run import Run
from reelqa.train import TrainOptions, train
from reelqa.train.fine_tuning.data import FineTuningData
from reelqa.util.process_resources import get_core_count

Row = dict[str, str]
"""A table's clip, question and answer. The clip is a file's path."""

QUESTIONS_A_CLIP = 24
IGNORED_LABEL = -100


def create_synthetic_rows(clip_count: int, directory: Path) -> list[Row]:
    rows = []
    for index in range(clip_count):
        clip = write_synthetic_video(directory / f"{index}.mp4", 10, (320, 240), fps=3, seed=index)
        for number in range(QUESTIONS_A_CLIP):
            question = f"what does man {number} do near the door?"
            rows.append({"clip": str(clip), "question": question, "answer": "walk"})
    return rows


def select_rows(annotations: Path, clip_directory: Path, clip_count: int) -> list[Row]:
    """The training clips whose numbers of questions are nearest to the dataset's mean."""
    options = datasets.DatasetOptions(dataset="custom", annotations=annotations)
    rows_by_clip = defaultdict(list)
    files = {file.stem: str(file) for file in clip_directory.iterdir()}
    for question in datasets.open_dataset(options).load("train"):
        row = {"clip": files[question.clip], "question": question.text}
        rows_by_clip[question.clip].append(row | {"answer": str(question.answer)})
    mean_count = fmean(map(len, rows_by_clip.values()))
    nearest = sorted(rows_by_clip.values(), key=lambda rows: abs(len(rows) - mean_count))
    return [row for rows in nearest[:clip_count] for row in rows]


def time_reelqa(
    rows: Sequence[Row], weights: str, frame_count: int, directory: Path
) -> tuple[Run, float]:
    """Return the run, and the seconds of the one-time encoding with the loading of its model."""
    annotations = directory / "questions"
    annotations.mkdir()
    for split, split_rows in {"train": rows, "val": [rows[0] | {"question": "what?"}]}.items():
        with (annotations / f"{split}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(row | {"clip": Path(row["clip"]).stem} for row in split_rows)
    options = TrainOptions(
        dataset="custom",
        annotations=annotations,
        clips=tuple({Path(row["clip"]) for row in rows}),
        store=directory / "tokens.zarr",
        model=weights,
        frame_count=frame_count,
        epochs=1,
        trackers=(),
    )
    data = FineTuningData(options, None, ClusterOptions())
    start_time = time.perf_counter()
    data.store_tokens()
    encoding_seconds = time.perf_counter() - start_time
    return train(options, directory / "run"), encoding_seconds


def create_messages(row: Row, media: list[dict[str, str]]) -> list[dict[str, Any]]:
    text = prompts.format_question(prompts.GENERATIVE.resolve(None, "word"), row["question"], ())
    return [
        {"role": "user", "content": [*media, {"type": "text", "text": text}]},
        {"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]},
    ]


def collate_videos(processor: Any, frame_count: int, rows: Sequence[Row]) -> dict[str, Any]:
    """Decode and process each question's clip, and put labels on the assistant's turn alone."""
    texts, videos, metadata, reply_lengths = [], [], [], []
    for row in rows:
        samples = list(sample_frames(Path(row["clip"]), count=frame_count))
        videos.append([np.stack([sample.rgb for sample in samples])])
        ticks = [round(1000 * sample.time_seconds) for sample in samples]
        total = ticks[0] + ticks[-1]
        metadata.append([VideoMetadata(total, 1000, duration=total / 1000, frames_indices=ticks)])
        messages = create_messages(row, [{"type": "video"}])
        prompt = processor.apply_chat_template(messages[:1], add_generation_prompt=True)
        texts.append(processor.apply_chat_template(messages))
        lengths = [len(processor.tokenizer.encode(text)) for text in (prompt, texts[-1])]
        reply_lengths.append(lengths[1] - lengths[0])
    inputs = processor(
        text=texts,
        videos=videos,
        video_metadata=metadata,
        do_sample_frames=False,
        padding=True,
        padding_side="right",
        return_tensors="pt",
    )
    labels = torch.full_like(inputs["input_ids"], IGNORED_LABEL)
    for index, stop in enumerate(inputs["attention_mask"].sum(1).tolist()):
        reply = slice(stop - reply_lengths[index], stop)
        labels[index, reply] = inputs["input_ids"][index, reply]
    return {**inputs, "labels": labels}


def load_plain_model(run: Run) -> tuple[Any, Any]:
    """The run's base model with a new adapter of the same shape, and its processor."""
    directory = run.record.weights["path"]
    dtype = getattr(torch, run.record.model["precision"])
    network = transformers.AutoModelForImageTextToText.from_pretrained(directory, dtype=dtype)
    decoder_modules = set(network.get_decoder().modules())
    names = [
        name
        for name, module in network.named_modules()
        if module in decoder_modules and isinstance(module, torch.nn.Linear)
    ]
    settings = run.record.settings
    config = peft.LoraConfig(
        r=settings["model.lora_rank"], lora_alpha=settings["model.lora_alpha"], target_modules=names
    )
    model = peft.get_peft_model(network.to(accel.default_device()), config)
    return model, transformers.AutoProcessor.from_pretrained(directory)


def read_clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_plain_steps(
    model: Any, collate: Any, rows: Sequence[Row], batch_size: int, step_count: int
) -> list[float]:
    """The seconds of each step. On a GPU, loading processes decode ahead."""
    device = accel.default_device()
    on_gpu = device.type == "cuda"
    loader: DataLoader[Any] = DataLoader(
        list(islice(cycle(rows), batch_size * step_count)),  # type: ignore[arg-type]
        batch_size,
        collate_fn=collate,
        num_workers=min(get_core_count(), step_count) if on_gpu else 0,
    )
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 2e-4, fused=True)
    model.train()
    times = [read_clock()]
    for batch in loader:
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            loss = model(**{name: x.to(device) for name, x in batch.items()}, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(read_clock())
    return [stop - start for start, stop in pairwise(times)]


def time_trl_steps(
    run: Run, rows: Sequence[Row], batch_size: int, step_count: int, directory: Path
) -> list[float]:
    trl = importlib.import_module("trl")
    examples = []
    for row in islice(cycle(rows), batch_size * step_count):
        samples = sample_frames(Path(row["clip"]), count=run.options.frame_count)
        images = [Image.fromarray(sample.rgb) for sample in samples]
        question, reply = create_messages(row, [{"type": "image"} for _ in images])
        examples.append({"prompt": [question], "completion": [reply], "images": images})
    model, processor = load_plain_model(run)
    processor.image_processor.do_image_splitting = False  # as for the frames of a video
    on_gpu = torch.cuda.is_available()
    times: list[float] = []

    class StepTimer(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            times.append(read_clock())

        on_train_begin = on_step_end

    config = trl.SFTConfig(
        str(directory / "trl"),
        per_device_train_batch_size=batch_size,
        max_steps=step_count,
        max_length=None,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    table = importlib.import_module("datasets").Dataset.from_list(examples)
    trainer = trl.SFTTrainer(
        model, config, train_dataset=table, processing_class=processor, callbacks=[StepTimer()]
    )
    trainer.train()
    return [stop - start for start, stop in pairwise(times)]


def parse_arguments() -> argparse.Namespace:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--annotations", type=Path, help="a custom dataset's directory")
    parser.add_argument("--clips", type=Path, help="the directory of its clips")
    parser.add_argument("--clip-count", type=int, default=40 if on_gpu else 4)
    parser.add_argument("--frame-count", type=int, default=4)
    batch_sizes = [8, 32] if on_gpu else [1, 2, 4]
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=batch_sizes)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    on_gpu = torch.cuda.is_available()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if arguments.annotations:
            rows = select_rows(arguments.annotations, arguments.clips, arguments.clip_count)
        else:
            rows = create_synthetic_rows(arguments.clip_count, directory)
        run, encoding_seconds = time_reelqa(
            rows, arguments.weights, arguments.frame_count, directory
        )
        assert run.record.questions_per_second and run.record.peak_bytes
        epoch_cost = 1 / run.record.questions_per_second
        total_cost = epoch_cost + encoding_seconds / len(rows)
        host_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(f"{run.record.label}: {len(rows):,} questions on {arguments.clip_count} clips")
        hardware = run.record.hardware
        print(f"{hardware['device']} in {hardware['precision']}; {run.record.route}")
        print(f"reelqa: {epoch_cost:.4f} s a question, and {total_cost:.4f} with the encoding")
        print(
            f"  peak memory {(run.record.peak_bytes if on_gpu else host_bytes) / 1e9:.2f} GB",
            flush=True,
        )

        def report_peer(peer_name: str, batch_size: int, step_seconds: Sequence[float]) -> float:
            cost = fmean(step_seconds) / batch_size
            ratios = f"{cost / epoch_cost:.1f}x, and {cost / total_cost:.1f}x with the encoding"
            print(f"{peer_name}, batch {batch_size}: {cost:.4f} s; reelqa is {ratios}", flush=True)
            return cost

        rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]
        model, processor = load_plain_model(run)
        collate = partial(collate_videos, processor, arguments.frame_count)
        costs = {}
        with accel.tuned_process():
            for batch_size in arguments.batch_sizes:
                # A CPU's steps take seconds each, and only the first is slower than the rest.
                warm_up_count = 2 if on_gpu else int(not costs)
                step_count = warm_up_count + (8 if on_gpu else max(1, 2 // batch_size))
                seconds = time_plain_steps(model, collate, rows, batch_size, step_count)
                costs[batch_size] = report_peer("plain", batch_size, seconds[warm_up_count:])
            best_size = min(costs, key=costs.__getitem__)
            print(f"The plain loop's best batch size is {best_size}")
            del model
            if importlib.util.find_spec("trl"):
                trl_size = best_size if on_gpu else 1
                seconds = time_trl_steps(run, rows, trl_size, 10 if on_gpu else 3, directory)
                report_peer("TRL", trl_size, seconds[1:])


if __name__ == "__main__":
    main()
