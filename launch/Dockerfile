# From the root of the checkout:
#   docker build -f launch/Dockerfile --build-arg HARDWARE=cuda -t bertjax .
FROM python:3.12-slim

# tpu, cuda or cuda13. JAX's wheels bring libtpu or the CUDA libraries. A GPU's driver is the host's,
# and must be 580 or later for cuda13.
ARG HARDWARE=tpu
RUN case "$HARDWARE" in tpu | cuda | cuda13) ;; \
    *) echo "HARDWARE must be tpu, cuda or cuda13." >&2; exit 2 ;; esac

WORKDIR /opt/bertjax
COPY . .
RUN pip install --no-cache-dir ".[$HARDWARE,gcs,tfds,wandb]" && rm -rf build

# In an empty folder, Python's own imports cannot mistake the sources for the installed package.
WORKDIR /workspace
ENV PYTHONUNBUFFERED=1
ENTRYPOINT ["bertjax"]
CMD ["--help"]
