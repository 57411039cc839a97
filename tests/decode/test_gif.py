import numpy as np
import pytest
from PIL import Image

from reelqa import ReelqaError
from reelqa.decode import Sampling, gif, sample_frames
from tests.support import INPUTS


def write_partial_updates(path, seed):
    """Write frames that each redraw all, many or few pixels, leaving the rest transparent."""
    rng = np.random.default_rng(seed)
    canvas = np.zeros((24, 32), np.uint8)
    frames = []
    for _ in range(25):
        noise = rng.integers(0, 200, canvas.shape, np.uint8)
        canvas = np.where(rng.random(canvas.shape) < rng.choice([0.01, 0.2, 1]), noise, canvas)
        frames.append(Image.fromarray(canvas))
        frames[-1].putpalette(np.random.default_rng(0).bytes(768))
    delays = rng.choice([0, 10, 40, 200], len(frames)).tolist()
    disposal = 2 if seed % 4 == 3 else 1
    frames[0].save(
        path, save_all=True, append_images=frames[1:], duration=delays, disposal=disposal
    )


@pytest.mark.parametrize("seed", range(8))
def test_parallel_decoding_matches_sequential_decoding(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(gif, "_MIN_BYTES_PER_CORE", 1)
    path = tmp_path / "a.gif"
    write_partial_updates(path, seed)
    for sampling in (Sampling(), Sampling("even", count=5), Sampling("at-most", count=35)):
        parallel = sampling.read_timed_frames(path, threads=1 + seed % 5)
        sequential = sampling.read_timed_frames(path, context_frames=1)
        rows = [[(t, f.rgb().tobytes()) for f, t in timed if t] for timed in (parallel, sequential)]
        assert rows[0] == rows[1]


def test_a_truncated_gif_is_rejected(tmp_path):
    data = (INPUTS / "good/transparent_background.gif").read_bytes()
    for length in range(3000, len(data) - 3000, 1013):
        (tmp_path / "a.gif").write_bytes(data[:length])
        with pytest.raises(ReelqaError, match=r"truncated|damaged"):
            list(sample_frames(tmp_path / "a.gif"))


@pytest.mark.parametrize("ending", [b"", b";junk", b"\0;"])
def test_a_nonstandard_trailer_is_accepted(ending, tmp_path):
    path = INPUTS / "good/uneven_delays.gif"
    (tmp_path / "a.gif").write_bytes(path.read_bytes()[:-1] + ending)
    for sampling in (Sampling(), Sampling("every")):
        times = [
            [t for _, t in sampling.read_timed_frames(p) if t] for p in (path, tmp_path / "a.gif")
        ]
        assert times[0] == times[1]
