"""Text-to-video recall of `reelqa.search`, against plain scoring of the same frames.

    python -m benchmarks.retrieval STORE CAPTIONS.csv [--clips DIRECTORY]

The table has the columns `clip` and `caption`. The baselines score the stored rows; with --clips
they are also computed by PyAV and transformers alone, from the frames at the rows' times.
"""

import argparse
import csv
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import av
import numpy as np
import torch
import transformers
from torch.nn.functional import normalize

import reelqa
from reelqa.store import Feature

BATCH_SIZE = 32


def print_recalls(name: str, rankings: Sequence[Sequence[str]], clips: Sequence[str]) -> None:
    pairs = list(zip(clips, rankings, strict=True))
    recalls = {k: np.mean([clip in ranking[:k] for clip, ranking in pairs]) for k in (1, 5, 10)}
    print(f"{name:<32}" + "".join(f"  R@{k} {recall:.1%}" for k, recall in recalls.items()))


def print_baselines(
    name: str, texts: torch.Tensor, rows: torch.Tensor, stored: list[str], expected: list[str]
) -> None:
    """`rows` is (clips, frames, width), in the order of `stored`."""
    texts, rows = normalize(texts.float(), dim=-1), normalize(rows.float(), dim=-1)
    scores_by_rule = {
        "best frame": torch.einsum("td,cfd->tcf", texts, rows).amax(2),
        "mean frame": texts @ normalize(rows.mean(1), dim=-1).T,
    }
    for rule, scores in scores_by_rule.items():
        rankings = np.array(stored)[scores.argsort(1, descending=True)[:, :10].cpu().numpy()]
        print_recalls(f"{name}, {rule}", rankings.tolist(), expected)


def decode_frames(path: Path, times: np.ndarray) -> list[np.ndarray]:
    with av.open(path) as container:
        frames = list(container.decode(video=0))
    frame_times = np.array([frame.time - frames[0].time for frame in frames])
    return [frames[abs(frame_times - time).argmin()].to_ndarray(format="rgb24") for time in times]


@torch.inference_mode()
def embed_with_transformers(
    feature: Feature, directory: Path, clips: list[str], captions: list[str]
) -> tuple[torch.Tensor, torch.Tensor]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    name = feature.record["provenance"]["weights"]["source"]
    model = transformers.AutoModel.from_pretrained(name).to(device)
    processor = transformers.AutoProcessor.from_pretrained(name)
    length = model.config.text_config.max_position_embeddings
    tokens = processor(text=captions, padding="max_length", max_length=length, return_tensors="pt")
    texts = model.get_text_features(**tokens.to(device)).pooler_output

    def read_pixels(clip: str) -> torch.Tensor:
        frames = decode_frames(directory / Path(feature.entry(clip).path).name, feature.times(clip))
        return processor(images=frames, return_tensors="pt")["pixel_values"]

    batches = []
    with ThreadPoolExecutor(8) as threads:
        clip_pixels = threads.map(read_pixels, clips)
        while batch := list(islice(clip_pixels, BATCH_SIZE)):
            pixels = torch.cat(batch).to(device)
            batches.append(model.get_image_features(pixel_values=pixels).pooler_output)
    return texts, torch.cat(batches).unflatten(0, (len(clips), -1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("captions", type=Path)
    parser.add_argument("--clips", type=Path)
    parser.add_argument("--limit", type=int, help="use only this many captions, for a dry run")
    arguments = parser.parse_args()
    with arguments.captions.open(newline="") as file:
        table = list(csv.DictReader(file))[: arguments.limit]
    captions = [row["caption"] for row in table]
    expected = [row["clip"] for row in table]

    index = reelqa.SearchIndex(arguments.store, features=["frames"], exact=True)
    results = index.search(captions, top_k=40)  # a clip may have several moments
    rankings = [list(dict.fromkeys(moment.clip for moment in moments)) for moments in results]
    print_recalls("reelqa search", rankings, expected)

    feature = index.store["frames"]
    stored = feature.clips()
    texts = torch.from_numpy(index.encoder.embed_texts(captions))
    rows = torch.from_numpy(np.stack([feature.values(clip) for clip in stored]))
    print_baselines("stored rows", texts, rows, stored, expected)
    if arguments.clips:
        clips = expected if arguments.limit else stored
        texts, rows = embed_with_transformers(feature, arguments.clips, clips, captions)
        print_baselines("transformers", texts, rows, clips, expected)


if __name__ == "__main__":
    main()
