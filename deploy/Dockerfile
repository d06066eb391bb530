# The image for the RayJob and the CronJob. From the repository's root:
#
#   docker build -f deploy/Dockerfile -t registry.example.com/quantsweep:0.1.0 .
#
# torch's Linux wheel brings its own CUDA libraries, so a node needs only NVIDIA's driver.
FROM python:3.11-slim-bookworm

# Triton compiles its launchers with a C compiler. Older KubeRay operators probe a pod with wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/quantsweep
COPY pyproject.toml constraints.txt README.md ./
COPY quant quant
COPY orchestrator orchestrator
COPY quantsweep quantsweep

# For task scores and results in a bucket: --build-arg EXTRAS='[tasks,s3]'
ARG EXTRAS=""
RUN pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS}"

# `utility` provides nvidia-smi, with which quantsweep finds the GPUs.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONUNBUFFERED=1
WORKDIR /data
CMD ["quantsweep", "--help"]
