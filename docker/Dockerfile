# Build from the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t reelqa:cpu .
#   docker build -f docker/Dockerfile --target cuda -t reelqa:cuda .
# Training on a GPU passes batches through shared memory, of which Docker gives only 64 MB:
#   docker run --gpus all --shm-size 8g --volume /my/data:/data reelqa:cuda reelqa train ...

FROM python:3.12-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PATH=/opt/reelqa/bin:$PATH XDG_CACHE_HOME=/data/.cache MALLOC_ARENA_MAX=1
RUN useradd --create-home --uid 1000 reelqa \
    && install --directory --owner reelqa /data \
    && python -m venv /opt/reelqa
COPY pyproject.toml README.md /opt/source/
COPY reelqa /opt/source/reelqa
WORKDIR /data

# torch's wheels carry CUDA with them; the host supplies only the driver.
FROM base AS cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# The image has no C compiler, so torch must not build kernels with Triton.
ENV TORCH_DISABLE_NATIVE_JIT=1
RUN pip install /opt/source
USER reelqa
CMD ["reelqa", "--help"]

# Pass the address of an index of CPU-only torch wheels as TORCH_INDEX to save about 5 GB.
FROM base AS cpu
ARG TORCH_INDEX=""
ENV CUDA_VISIBLE_DEVICES=""
RUN if [ -n "$TORCH_INDEX" ]; then pip install --index-url "$TORCH_INDEX" torch torchvision; fi \
    && pip install /opt/source
USER reelqa
CMD ["reelqa", "--help"]
