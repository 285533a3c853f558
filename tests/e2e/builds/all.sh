# Builds each kind of file, and runs what it installed.
set -e
hpk() { python -m hpk "$@"; }
check() { # IMAGE COMMAND...
    hpk image export "$1" image.sif
    shift
    PATH=$(echo "$HPK_TOOLS/$(uname -m)"-*/bin):$PATH apptainer --silent exec --unsquash image.sif "$@"
    printf '\nit works\n'
}

hpk image build -t base:1 --target base .
hpk image build -t apt:1 .
check apt:1 ssh -V
hpk image build -t pip:1 --build-arg BASE=apt:1 requirements.txt
check pip:1 python3 -c 'import tomli_w'
hpk image build -t conda:1 --build-arg BASE=base:1 -f environment.yml .
check conda:1 /opt/conda/bin/python -c 'import tomli_w'
hpk image build -t definition:1 -f tool.def .
check definition:1 ssh -V
