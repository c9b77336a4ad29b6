# A stand-in for Huawei's image: its folders and its interpreter's packages, with empty libraries.
ARG PYTHON_IMAGE
FROM ${PYTHON_IMAGE}
RUN apt-get update && apt-get install -y --no-install-recommends python3-pip \
    && pip install --no-cache-dir --break-system-packages absl-py attrs cffi cython decorator \
        numpy pathlib2 protobuf==3.20 psutil pyyaml requests scipy sympy
WORKDIR /usr/local/Ascend
COPY set_env.sh ascend-toolkit/
RUN mkdir -p cann/lib64 cann/python/site-packages "cann/$(uname -m)-linux" \
    && touch cann/lib64/libascendcl.so cann/lib64/libhccl.so \
    && echo "import decorator, scipy" >cann/python/site-packages/tbe.py \
    && echo version=9.2.0 >"cann/$(uname -m)-linux/ascend_toolkit_install.info"
WORKDIR /
# A command that spoils it.
ARG FAULT=true
RUN sh -c "$FAULT"
ENTRYPOINT ["/bin/bash", "-c", "source /usr/local/Ascend/ascend-toolkit/set_env.sh && exec \"$@\"", "--"]
