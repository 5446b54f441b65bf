#!/bin/sh
# Install edtrainer into an environment of its own, for this machine's accelerator. Safe to run again.
set -eu

usage() {
  cat <<'END'
usage: install.sh [options]

  --source PATH|URL   a checkout, a wheel or a git+ URL (default: the checkout that holds this script)
  --extra NAME        cpu, tpu, cuda12 or cuda13 (default: what this machine has)
  --with NAMES        further extras, as in eval,wandb
  --prefix FOLDER     where everything goes (default: ~/.edtrainer)
  --python VERSION    as in 3.12, or an interpreter's path (default: a suitable one, downloaded if need be)
  --constraints FILE  versions to keep to (default for a checkout: those of its lock file)
  --dry-run           say what would be installed, and change nothing
END
}

fail() {
  printf 'error: %s\n' "$1" >&2
  exit 2
}

has() {
  command -v "$1" >/dev/null 2>&1
}

has_tpu() {
  # Google's PCI vendor id, with the device ids of TPU v2 to v7. Its network cards share the vendor id.
  for device in "${SYSFS:-/sys}"/bus/pci/devices/*; do
    if grep -qsx 0x1ae0 "$device/vendor" && grep -qsxE '0x00(27|5e|62|63|6f|76)' "$device/device"; then
      return 0
    fi
  done
  return 1
}

detect_extra() {
  if has_tpu; then
    echo tpu
  elif ! has nvidia-smi; then
    echo cpu
  elif gpus=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>&1); then
    # CUDA 13 needs driver 580 and compute capability 7.5; CUDA 12 needs driver 525.
    driver=${gpus%%.*}
    oldest=$(printf '%s\n' "$gpus" | sed 's/.*, *//; s/\.//' | sort -n | head -n 1)
    if [ "$driver" -ge 580 ] && [ "$oldest" -ge 75 ]; then
      echo cuda13
    elif [ "$driver" -ge 525 ]; then
      echo cuda12
    else
      fail "NVIDIA driver $driver is too old for JAX. Install 525 or newer, or pass --extra cpu."
    fi
  else
    fail "nvidia-smi failed ($gpus). Repair the NVIDIA driver, or choose with --extra."
  fi
}

# uv finds or downloads a Python, and needs neither root nor the venv module, which TPU VMs lack.
find_uv() {
  PATH=$PATH:$prefix/uv/bin
  if has uv; then
    return
  elif python3 -m pip --version >/dev/null 2>&1; then
    python3 -m pip install --quiet --disable-pip-version-check --upgrade --target "$prefix/uv" uv
  elif has curl; then
    curl -fsSL https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=$prefix/uv/bin sh
  fi
  has uv || fail "uv could not be fetched, which takes pip or curl. Install one of the three."
}

origin=$(dirname "$0")/..
extra=
further=
prefix=$HOME/.edtrainer
# TensorFlow has no wheels for newer ones.
python='>=3.11,<3.15'
constraints=
dry_run=

while [ $# -gt 0 ]; do
  case $1 in
    -h | --help) usage && exit ;;
    --dry-run) dry_run=yes && shift && continue ;;
    --*=*) name=${1%%=*} value=${1#*=} ;;
    *) name=$1 value=${2:-} && [ $# -gt 1 ] && shift ;;
  esac
  shift
  case $name in
    --source) origin=$value ;;
    --extra) extra=$value ;;
    --with) further=$value && continue ;;
    --prefix) prefix=$value ;;
    --python) python=$value ;;
    --constraints) constraints=$value ;;
    *) fail "unknown option $name. See --help." ;;
  esac
  [ -n "$value" ] || fail "$name needs a value. See --help."
done

[ -n "$extra" ] || extra=$(detect_extra)
case $extra in
  cpu) names=$further ;;
  tpu | cuda12 | cuda13) names=$extra${further:+,$further} ;;
  *) fail "--extra is $extra. Give cpu, tpu, cuda12 or cuda13." ;;
esac
case $further in *[!a-z0-9,]*) fail "--with is $further. Give extras as in eval,wandb." ;; esac
extras=${names:+[$names]}
case $prefix in /*) ;; *) prefix=$PWD/$prefix ;; esac
case $origin in
  *://*) ;;
  *.whl) [ -f "$origin" ] || fail "--source: there is no file $origin. Check the path." ;;
  *)
    grep -qsx 'name = "edtrainer"' "$origin/pyproject.toml" ||
      fail "--source: $origin is not a checkout of edtrainer. Give a checkout, a wheel or a git+ URL."
    origin=$(cd "$origin" && pwd)
    ;;
esac

# A URL is not shown, as it may hold a token.
case $origin in *://*) shown="a URL" ;; *) shown=$origin ;; esac
printf 'edtrainer for %s, from %s, into %s\n' "$extra" "$shown" "$prefix/venv"
[ -z "$dry_run" ] || exit 0

mkdir -p "$prefix"
find_uv
# An environment is kept if its Python still runs and suits. --no-project: not the working directory's.
venv=$prefix/venv
if [ "$(cat "$prefix/made-for" 2>/dev/null)" != "$python $extra" ] || ! "$venv/bin/python" -c '' 2>/dev/null; then
  if [ -e "$venv" ] && [ ! -e "$prefix/made-for" ]; then
    fail "$venv was not made by this script, so it is left alone. Choose another --prefix."
  fi
  : >"$prefix/made-for"
  rm -rf "$venv"
  uv venv --quiet --no-project --python "$python" "$venv"
  echo "$python $extra" >"$prefix/made-for"
fi

if [ -n "$constraints" ]; then
  cat "$constraints"
elif [ -f "$origin/uv.lock" ]; then
  set --
  for name in $(echo "$names" | tr , ' '); do set -- "$@" --extra "$name"; done
  uv export --quiet --project "$origin" --python "$venv/bin/python" --frozen --no-dev --no-emit-project \
    --no-hashes "$@"
fi >"$prefix/constraints.new"
mv "$prefix/constraints.new" "$prefix/constraints.txt"
case $origin in
  *://*) requirement="edtrainer$extras @ $origin" ;;
  /*) requirement=$origin$extras ;;
  *) requirement=$PWD/$origin$extras ;;
esac
# From the prefix, since uv splits the path of a constraints file at spaces.
cd "$prefix"
uv pip install --quiet --python "$venv/bin/python" --constraints constraints.txt \
  --reinstall-package edtrainer "$requirement"

"$venv/bin/edtrainer" --version
printf 'Next:\n  . "%s/bin/activate"\n  edtrainer doctor\n' "$venv"
