"""Do the image models learn? A synthetic task, through the commands, on pretrained ResNet-18.

python -m benchmarks.image_task DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np

import reelqa
from benchmarks.image_tasks import SIDE, write_image_tasks
from reelqa.cli import main
from reelqa.workflows.show import draw_answer


def run_command(*words):
    if main(
        [
            str(word)
            for text in words
            for word in (text.split() if isinstance(text, str) else [text])
        ]
    ):
        sys.exit(1)


def run(directory: Path) -> None:
    objects_by_image = write_image_tasks(directory, {"train": 200, "val": 30, "test": 40})
    store = "--store", directory / "store.zarr"
    weights = "--recipe mcb --frames-weights timm/resnet18.a1_in1k --proposals"
    run_command("extract", directory / "images", *store, weights, directory / "proposals.jsonl")
    for model, dataset in (("image-qa", "vqa-v2"), ("grounding", "flickr30k-entities")):
        sizes = "--fusion mcb --fusion-dim 1024 --width 64 --batch-size 16"
        sizes += " --learning-rate 0.002 --epochs 16"
        run_command(
            f"train --model {model} --dataset {dataset}",
            *store,
            sizes,
            "--annotations",
            directory,
            "--out",
            directory / model,
        )
    run_command("evaluate", directory / "grounding", "--split test")

    # VQA's test answers are not public, so the unseen images are put to `ask`.
    is_correct, on_object, areas, peaks = [], [], [], []
    for number, name in enumerate(name for name in objects_by_image if "test" in name):
        shape, colour, box = objects_by_image[name][number % 4]
        image, question = directory / f"images/{name}.png", f"Which shape is {colour}?"
        answer = reelqa.ask(directory / "image-qa", image, question)
        maps = np.array(answer.attention)
        centres = (np.arange(maps.shape[1]) + 0.5) * SIDE / maps.shape[1]
        row_mask, column_mask = (
            (box[axis] <= centres) & (centres <= box[axis + 2]) for axis in (1, 0)
        )
        is_correct.append(answer.answer == shape)
        on_object.append(maps[:, row_mask][:, :, column_mask].sum((1, 2)).mean())
        peaks.append(np.outer(row_mask, column_mask).flat[maps.mean(0).argmax()])
        areas.append(row_mask.mean() * column_mask.mean())
    draw_answer(image, question, answer, directory / "attention.png")
    print(f"image-qa on {len(is_correct)} unseen images: accuracy {np.mean(is_correct):.1%}")
    print(
        f"{np.mean(on_object):.0%} of attention is on the object, {np.mean(areas):.0%} of the image"
    )
    print(f"its peak is on the object in {np.mean(peaks):.0%} of the images")


if __name__ == "__main__":
    run(Path(sys.argv[1]))
