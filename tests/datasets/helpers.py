import json

from reelqa.datasets import DatasetOptions, open_dataset


def open_directory(directory, dataset="custom", **options):
    return open_dataset(DatasetOptions(dataset=dataset, annotations=directory, **options))


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def write_questions(path, clips):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(["clip,question,answer", *(f"{clip},what?,it" for clip in clips)]))
