#!/usr/bin/env bash
# Build the CPU image from the last commit, and run the demo in it. Needs root on Debian, but no container
# engine and no registry: the base image is made here, from Debian's packages.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export BUILDAH_ISOLATION=chroot

if ! command -v buildah >/dev/null || ! command -v mmdebstrap >/dev/null; then
  apt-get update -qq
  apt-get install -y -qq --no-install-recommends buildah mmdebstrap >/dev/null
fi
builder() {
  buildah --storage-driver vfs --root "$scratch/storage" --runroot "$scratch/state" "$@"
}

echo "== The base image"
base=$(builder from scratch)
root=$(builder mount "$base")
mmdebstrap --quiet --variant=essential --include=python3,python3-venv,libstdc++6,ca-certificates,passwd \
  bookworm "$root"
# Trust what this machine trusts, for networks that have their own certificate authority.
certificates=/etc/ssl/certs/ca-certificates.crt
cp "$certificates" "$root$certificates"
builder config --env PATH=/usr/sbin:/usr/bin:/sbin:/bin --env "SSL_CERT_FILE=$certificates" \
  --env "PIP_CERT=$certificates" "$base"
builder commit --quiet --rm "$base" localhost/base

echo "== The CPU image"
mkdir "$scratch/context"
git archive HEAD | tar -x -C "$scratch/context"
builder bud --pull-never --build-arg BASE_IMAGE=localhost/base --tag localhost/edtrainer \
  --file "$scratch/context/docker/Dockerfile" "$scratch/context"

echo "== The demo, as the image's user"
container=$(builder from --pull-never localhost/edtrainer)
test "$(builder run "$container" id -u)" -ne 0
builder run --env NO_GCE_CHECK=true "$container" edtrainer demo --steps 20
builder run "$container" test -s runs/demo/model/model.safetensors
echo "== The clients for Kubernetes, S3 and W&B"
builder run "$container" python -c "import kubernetes, s3fs, wandb"
echo "== The doctor, as a user that the image does not know"
builder run --env NO_GCE_CHECK=true --user 4321:4321 "$container" env XDG_CACHE_HOME=/cache/other edtrainer doctor
