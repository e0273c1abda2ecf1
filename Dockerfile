# A challenge's container. docs/handover.md explains it.
#   brats-jax export --run=RUN --output=model.zip
#   docker build --build-arg RELEASE=2026-met --tag brats-jax .
FROM python:3.14-slim

# JAX=jax builds a smaller image that uses only the CPU.
ARG JAX="jax[cuda13]"
COPY pyproject.toml setup.py requirements.lock README.md LICENSE /source/
COPY brats_jax /source/brats_jax
COPY configs /source/configs
COPY experiments /source/experiments
RUN pip install --no-cache-dir --constraint /source/requirements.lock "$JAX" /source \
    && rm -r /source

# Under /input no directory's name tells the year, on which the label values depend.
# A wrong release or model must fail here, and not in the organisers' hands.
ARG RELEASE
ENV BRATS_RELEASE=$RELEASE
COPY model.zip /model.zip
RUN python -c "import os; from brats_jax import api, labels; \
labels.get_release(os.environ['BRATS_RELEASE']).get_value_lookup(api.load('/model.zip').schema)"

ENTRYPOINT ["python", "-m", "brats_jax.container", "--run=/model.zip", "--input=/input", "--output=/output"]
