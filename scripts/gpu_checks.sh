#!/bin/sh
# The checks for a GPU machine that has JAX, PyTorch and no network. From the repository's root:
#
#   sh scripts/gpu_checks.sh pack CIFAR10     at home: fills .travel/ with images and wheels
#   sh scripts/gpu_checks.sh CHECK             on that machine; further arguments are passed on
#
# CHECK is byol, sla, fast, speed or embedding.
#
# Each call ends within ten minutes. After an exit status of 3, call it again to go on. The
# state is in $WORK; SLA's, in sla/, is small enough to carry to another machine.
set -eu
PYTHON="${PYTHON:-python3}"
WORK="${WORK:-${TMPDIR:-/tmp}/tf_ssl_gpu}"
check="$1"
shift

if [ "$check" = pack ]; then
    rm -rf .travel "$WORK/packed" "$WORK/images" "$WORK/site" "$WORK/ready"
    mkdir -p .travel/wheels "$WORK"
    "$PYTHON" scripts/to_jpeg.py "$1" "$WORK/packed/images"
    tar -C "$WORK/packed" -cJf .travel/images.tar.xz images
    "$PYTHON" -m pip download --quiet --no-deps --only-binary=:all: --dest .travel/wheels \
        --python-version "${THEIR_PYTHON:-3.12}" "keras==3.16.*" namex optree lightly==1.6.0
    exec du -sh .travel
fi

if [ ! -e "$WORK/ready" ]; then
    mkdir -p "$WORK"
    tar -C "$WORK" -xJf .travel/images.tar.xz
    "$PYTHON" -m pip install --quiet --no-index --no-deps --upgrade --target "$WORK/site" \
        .travel/wheels/*.whl
    touch "$WORK/ready"
fi
export PYTHONPATH="$WORK/site:$PWD" KERAS_BACKEND=jax JAX_COMPILATION_CACHE_DIR="$WORK/compiled"

case "$check" in
byol | sla)
    exec "$PYTHON" scripts/train_jax.py --flagfile="flags/${check}_cifar10.cfg" \
        --data="$WORK/images" --run_dir="$WORK/$check" --stop_after=500 "$@"
    ;;
fast)
    exec "$PYTHON" scripts/train_jax.py --flagfile=flags/fast_cifar10.cfg \
        --data="$WORK/images" --run_dir="$WORK/fast" --stop_after=500 "$@"
    ;;
embedding)
    [ $# -gt 0 ] || set -- bfloat16 256
    "$PYTHON" scripts/embedding_speed.py ours "$@"
    "${PEERS:-$PYTHON}" scripts/embedding_speed.py theirs "$@"
    ;;
speed)
    timeout 570 "$PYTHON" scripts/benchmark.py --ours=ours_on_jax --peers="${PEERS:-$PYTHON}" \
        --data="$WORK/images/test" --out="$WORK/speed" --cases byol_resnet18 \
        --precision=mixed_bfloat16 --batch_size=512 --resume "$@" || exit $(($? == 124 ? 3 : 1))
    ;;
*)
    echo "Choose pack, byol, sla, fast, speed or embedding." >&2
    exit 2
    ;;
esac
