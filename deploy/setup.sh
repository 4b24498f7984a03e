#!/usr/bin/env bash
# Sets a Debian or Ubuntu node up for cluster.yaml: setup.sh RAYCAP_HOME GPUS_FOR_A_JOB
set -euo pipefail
storage=$1 workers=$2
if [[ $storage == *YOUR-BUCKET* ]]; then
  echo "cluster.yaml: replace YOUR-BUCKET with the bucket that you gave deploy/aws.yaml." >&2
  exit 1
fi

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }
# A fresh instance is often still running its own updates.
for try in 1 2 3 4 5 6; do as_root apt-get update -q && break || sleep $((10 * try)); done
as_root env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -qy \
  default-jre-headless python3-venv

python3 -m venv ~/raycap-env
# One exact Ray, since a node that starts next week must match the head.
~/raycap-env/bin/pip install --quiet --editable "$(dirname "$0")/..[aws]" ray==2.61.0

cat > ~/raycap-env/cluster.sh <<END
export PATH=~/raycap-env/bin:\$PATH
export RAYCAP_HOME=$(printf %q "$storage")
export RAYCAP_PRESET=paper RAYCAP_WORKERS=$(printf %q "$workers") RAYCAP_WAIT_MINUTES=60
export MLFLOW_TRACKING_URI=http://127.0.0.1:5000
END
grep -qs raycap-env/cluster.sh ~/.bashrc || echo 'source ~/raycap-env/cluster.sh' >> ~/.bashrc
