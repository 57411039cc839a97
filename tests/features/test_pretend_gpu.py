import pytest
import torch
import transformers

from reelqa.extract.contract import create_probe_inputs
from reelqa.extract.extractor_spec import ExtractorSpec
from reelqa.features import EXTRACTORS
from reelqa.features.bert import TokenEncoder
from tests.features import tiny
from tests.features.pretend_gpu import CUDA, PretendGpu

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")

MAX_WAITS = [
    ("timm", 1),
    ("image-encoder", 1),
    ("c3d", 1),
    ("video-encoder", 2),  # transformers copies its position table for each batch
    ("frcnn", 2),
    pytest.param("detr", 1, marks=pytest.mark.downloads),
    ("bert", 4),  # two batches, and transformers inspects each one's mask
    ("joint", 3),
]


@pytest.fixture
def gpu(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("test_real_gpu.py uses the real GPU")
    torch._C._ensureCUDADeviceGuardSet()
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr("reelqa.accel.default_device", lambda: CUDA)
    torch._C._set_only_lift_cpu_tensors(True)  # makes torch.tensor's device copy observable
    yield PretendGpu()
    torch._C._set_only_lift_cpu_tensors(False)


@pytest.mark.parametrize(("name", "max_waits"), MAX_WAITS)
def test_a_batch_synchronizes_a_bounded_number_of_times(
    name, max_waits, gpu, checkpoints, tmp_path
):
    options = tiny.build_extractor_options(name, tmp_path, checkpoints)
    spec = ExtractorSpec.resolve(
        name, options, {output: output for output in EXTRACTORS[name].outputs}
    )
    with torch.inference_mode(), gpu:
        network = spec.build()
        inputs = create_probe_inputs(network)
        gpu.waits.clear()
        rows = network.compute(inputs)
    assert network.device == CUDA
    assert 0 < len(gpu.waits) <= max_waits, gpu.waits
    assert rows.keys() == spec.outputs.keys()


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.cpu(),
        lambda x: torch.ones(3).to(x.device),
        lambda x: x.new_tensor([1, 2]),
    ],
)
def test_the_fake_gpu_records_synchronization(wait, gpu):
    with torch.inference_mode(), gpu:
        remote = torch.ones(3, device=CUDA)
        assert not gpu.waits
        wait(remote)
        assert gpu.waits


def test_the_fake_gpu_rejects_mixed_devices(gpu):
    with torch.inference_mode(), gpu, pytest.raises(RuntimeError, match="mixes devices"):
        torch.ones(3, device=CUDA) + torch.ones(3)


@pytest.mark.parametrize(("family", "is_half"), [("Bert", True), ("FNet", False)])
def test_only_a_text_encoder_with_an_fft_runs_in_float32(family, is_half, gpu, tmp_path):
    config = getattr(transformers, f"{family}Config")(vocab_size=32, **tiny.SMALL)
    tiny.save_model(
        tmp_path, getattr(transformers, f"{family}Model"), config, tiny.build_tokenizer()
    )
    with torch.inference_mode(), gpu:
        encoder = TokenEncoder(tmp_path, max_tokens=300)
    assert encoder.run.half == is_half
