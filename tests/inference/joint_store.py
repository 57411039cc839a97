"""A tiny SigLIP, its stored rows, and its similarities as plain transformers computes them."""

import av
import numpy as np
import torch
import transformers

from reelqa.decode import sample_frames
from reelqa.extract import ExtractOptions, extract
from tests.features import tiny


def save_siglip(directory):
    directory.mkdir(exist_ok=True)
    model = tiny.save_joint_model(directory, "Siglip")
    model.logit_scale.fill_(3)
    model.save_pretrained(directory)
    return directory


def write_video(path, seconds, seed=0):
    """Two frames a second, each of random coloured blocks."""
    generator = np.random.default_rng(seed)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 2, width=32, height=32)
        for _ in range(2 * seconds):
            rgb = (
                generator.integers(256, size=(2, 2, 3), dtype=np.uint8).repeat(16, 0).repeat(16, 1)
            )
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb)))
        container.mux(stream.encode())


def extract_rows(clips, store, weights, **sampling):
    options = ExtractOptions(
        recipe="modern", features=("frames",), frames_weights=str(weights), workers=0, **sampling
    )
    return extract(clips, store, options)


@torch.no_grad()
def embed_with_transformers(weights, samples, texts):
    """Return the unit embeddings of the frames and of the texts, and the scale of the logits."""
    model = transformers.AutoModel.from_pretrained(weights)
    images = transformers.AutoImageProcessor.from_pretrained(weights)
    tokenizer = transformers.AutoTokenizer.from_pretrained(weights)
    output = model(
        **images([sample.rgb for sample in samples], return_tensors="pt"),
        **tokenizer(texts, padding="max_length", max_length=12, return_tensors="pt"),
    )
    return output.image_embeds, output.text_embeds, model.logit_scale.exp()


def compute_cosines(weights, video, text):
    """The similarity of `text` with one frame a second."""
    frames, texts, _ = embed_with_transformers(weights, sample_frames(video, 1), [text])
    return (frames @ texts[0]).numpy()
