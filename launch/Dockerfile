# From the top of the checkout: docker build -f launch/Dockerfile -t tfdist .
# Build your own image on this one: install your simulator, and copy your env's module into /app.

# Any image whose `pip` belongs to Python 3.10 or later.
ARG BASE=python:3.11-slim
FROM $BASE

# What the docs' examples need.
ARG EXTRAS=minari,onnx,pettingzoo,plot,serve,sweep
# For a GPU: --build-arg PACKAGES='tensorflow[and-cuda]'
ARG PACKAGES=""
COPY README.md pyproject.toml setup.cfg /src/
COPY tfdist /src/tfdist
RUN pip install --no-cache-dir "/src[$EXTRAS]" "gymnasium[atari,box2d,classic-control,mujoco]" \
    mpe2 opencv-python-headless simpy $PACKAGES \
    && rm -rf /src && install -d -o 1000 -g 1000 /app

USER 1000:1000
WORKDIR /app
# GKE mounts the GPU's driver there, and does not tell the loader.
ENV PYTHONUNBUFFERED=1 HOME=/tmp LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENTRYPOINT ["tfdist"]
