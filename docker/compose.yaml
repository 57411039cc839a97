# A Dask cluster and an S3 server. The workers mount nothing: clips and stores are in the bucket.
# DATA is a host directory that user 1000 can write. It holds the client's weights, questions and runs.
#
#   export DATA=/my/data AWS_ACCESS_KEY_ID=reelqa AWS_SECRET_ACCESS_KEY=$(openssl rand -hex 20)
#   docker compose -f docker/compose.yaml up --detach --scale worker=4
#   aws --endpoint-url http://127.0.0.1:8333 s3 mb s3://reelqa
#   aws --endpoint-url http://127.0.0.1:8333 s3 sync videos s3://reelqa/clips
#   docker compose -f docker/compose.yaml run --rm client reelqa extract s3://reelqa/clips \
#     --store s3://reelqa/features.zarr --recipe light --scheduler tcp://scheduler:8786
#
# Whoever reaches Dask can run code in these containers, so its ports are not published and its
# network has no way out. The client downloads the weights, and the workers copy them from it.

x-credentials: &credentials
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?choose an access key for the S3 server}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?choose a secret key for the S3 server}

x-s3-client: &s3-client
  <<: *credentials
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_REGION: us-east-1

x-reelqa: &reelqa
  image: reelqa:cpu
  build: { context: .., dockerfile: docker/Dockerfile, target: cpu }
  init: true
  shm_size: 8gb # loading processes pass batches through it, and Docker's default is 64 MB
  networks: [cluster]

services:
  s3:
    image: chrislusf/seaweedfs:4.18
    # Only the S3 port checks credentials, so the other services listen on loopback.
    command: >-
      server -s3 -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3.ip.bind=0.0.0.0
      -s3.port.iceberg=0 -master.telemetry=false -master.volumeSizeLimitMB=1000 -volume.max=0
    environment: *credentials
    volumes: ["objects:/data"]
    ports: ["127.0.0.1:8333:8333"]
    networks: [cluster, default]
    restart: unless-stopped

  scheduler:
    <<: *reelqa
    command: dask scheduler --port 8786 --no-dashboard --dashboard-address 127.0.0.1:0

  worker:
    <<: *reelqa
    command: &worker >-
      dask worker tcp://scheduler:8786 --nthreads 1 --memory-limit 0
      --no-dashboard --dashboard-address 127.0.0.1:0
    environment:
      <<: *s3-client
      HF_HUB_OFFLINE: "1"
      REELQA_THREADS: "1"
    depends_on: [scheduler, s3]
    restart: unless-stopped

  gpu-worker:
    <<: *reelqa
    image: reelqa:cuda
    build: { context: .., dockerfile: docker/Dockerfile, target: cuda }
    command: *worker
    environment:
      <<: *s3-client
      HF_HUB_OFFLINE: "1"
      REELQA_THREADS: ${GPU_WORKER_CORES:-8}
    profiles: [gpu]
    depends_on: [scheduler, s3]
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  client:
    <<: *reelqa
    environment: *s3-client
    volumes: ["${DATA:?set DATA to a directory for weights, questions and runs}:/data"]
    profiles: [client]
    networks: [cluster, default]

networks:
  cluster: { internal: true }

volumes:
  objects:
