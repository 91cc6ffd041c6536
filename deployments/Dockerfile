# One image for both servers and the workers. Build it from the repository's root.
FROM python:3.11-slim

# torch.compile builds its kernels with a C compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[az,gs,kubernetes,login,postgres,quantize,s3,web]' && rm -rf /src

ENV DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI=""
