#!/usr/bin/env bash
# Install FFCV into a Python environment.
#
#   scripts/install-ffcv.sh PYTHON           with Debian's or Ubuntu's libraries (root or sudo, if they are missing)
#   scripts/install-ffcv.sh PYTHON --conda   with conda-forge's libraries and compiler (no root; micromamba, mamba or conda)
set -euo pipefail

if [[ $# -lt 1 || $# -gt 2 || ${2:---conda} != --conda ]] || ! command -v -- "$1" >/dev/null; then
    sed -n '2,5s/^# \{0,1\}//p' "$0" >&2
    exit 2
fi
python=$1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

if [[ $# -eq 2 ]]; then
    conda=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "--conda needs micromamba, mamba or conda on the PATH." >&2
        exit 2
    }
    prefix=${FFCV_LIBRARIES:-$HOME/.local/share/cil-harness/ffcv-libraries} # needed whenever FFCV runs
    if [[ $prefix != /* || $prefix == *[[:space:]\'\",]* ]]; then
        echo "conda's compiler cannot work in $prefix. Set FFCV_LIBRARIES to an absolute path with a plain name." >&2
        exit 2
    fi
    # PyTorch loads the system's libstdc++ first, and builds by a newer compiler than GCC 12 ask more of it.
    [[ -e $prefix/lib/libturbojpeg.so && -e $prefix/bin/g++ ]] ||
        "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
            libopencv=4.8 libjpeg-turbo pkg-config gxx=12
    export PATH="$prefix/bin:$PATH" CC=gcc CXX=g++ LDFLAGS="-Wl,-rpath,$prefix/lib"
    export CPPFLAGS="-idirafter /usr/include" # Debian's Python.h includes a file from there
    headers=$prefix/include libraries=-L$prefix/lib
else
    packages=(g++ pkg-config libopencv-core-dev libopencv-imgproc-dev libturbojpeg0-dev)
    if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
        as_root=()
        [[ $EUID -eq 0 ]] || as_root=(sudo)
        "${as_root[@]}" apt-get update -qq && "${as_root[@]}" apt-get install -y --no-install-recommends "${packages[@]}" || {
            echo "Could not install ${packages[*]}. Without root, add --conda." >&2
            exit 1
        }
    fi
    headers=/usr/include libraries=
fi

# FFCV includes and links all of OpenCV but calls only two modules. Describing just those spares the rest.
mkdir "$scratch/opencv2"
printf '#include <opencv2/%s.hpp>\n' core imgproc >"$scratch/opencv2/opencv.hpp"
describe() { printf 'Name: %s\nDescription: for FFCV\nVersion: 0\nCflags: %s\nLibs: %s\n' "$@" >"$scratch/$1.pc"; }
describe opencv4 "-I$scratch -I$headers/opencv4" "$libraries -lopencv_imgproc -lopencv_core"
describe libturbojpeg "-I$headers" "$libraries -lturbojpeg"

# FFCV's own requirements would put the desktop OpenCV over the headless one. A cached wheel may link other libraries.
"$python" -m pip install --quiet numba opencv-python-headless psutil setuptools tqdm
PKG_CONFIG_PATH=$scratch "$python" -m pip install --quiet --no-deps --no-cache-dir --force-reinstall ffcv==1.0.2
"$python" -c 'import torch, ffcv; print("FFCV is installed in", ffcv.__path__[0])'
