#!/usr/bin/env bash
# Unpacks a Python for 64-bit ARM, with what the kernel's tests import, into a folder, for qemu-user to run.
# It needs Debian or Ubuntu, with ARM packages in its apt sources, and changes nothing outside that folder.
set -euo pipefail
root=$(realpath -m "$1") python=$2

mkdir -p "$root"/apt/{lists,archives}/partial
touch "$root/apt/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
    -o APT::Sandbox::User="$(id -un)" -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status"
    -o Dir::Cache="$root/apt")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends python3 libpython3-dev libstdc++6
for package in "$root"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

version=$(readlink "$root/usr/bin/python3")
"$python" -m pip install --quiet --upgrade --target "$root/site" --only-binary :all: \
    --python-version "${version#python}" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    google-crc32c hypothesis ml_dtypes numcodecs numpy psutil pytest tqdm
