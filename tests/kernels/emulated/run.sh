#!/bin/bash
# Checks that the native kernel gives the same bits on this x86-64 machine, on an emulated aarch64 and on an
# emulated AVX-512 processor. On Debian it needs:
#   apt install gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user bochs bochs-term bochsbios vgabios
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
csrc=$here/../../../distopt/kernels/csrc
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

flags=(-O2 -ffp-contract=off -fno-math-errno -I"$csrc")
sources=("$here/checksum.c" "$csrc/job.c" "$csrc"/isa_*.c)

gcc "${flags[@]}" -fno-stack-protector -c "${sources[@]}"
objects=(./*.o)
gcc "${flags[@]}" "${objects[@]}" "$csrc/threads.c" -lm -ldl -lpthread -o host
./host | sed 's/$/ on this machine/' >sums

aarch64-linux-gnu-gcc "${flags[@]}" "${sources[@]}" "$csrc/threads.c" -lm -ldl -lpthread -o arm
qemu-aarch64 -L /usr/aarch64-linux-gnu ./arm | sed 's/$/ on aarch64, in QEMU/' >>sums

# QEMU has no AVX-512, but Bochs does.
gcc -O1 -ffreestanding -fno-stack-protector -nostdlib -static -no-pie "$here/bare.c" "${objects[@]}" -lgcc \
    -Wl,-N,-Ttext=0x100000,--build-id=none,--no-warn-rwx-segments -o bare
objcopy -O binary bare program
split -d -b 128K program part # Bochs loads no more than that in one piece.
gcc -c "$here/boot.S" && ld -e 0x7c00 -Ttext=0x7c00 --oformat binary boot.o -o floppy
truncate -s 1440K floppy
cat >bochsrc <<END
cpu: model=corei7_skylake_x, ips=1000000000, reset_on_triple_fault=0
megs: 32
optramimage1: file=part00, address=0x100000
optramimage2: file=part01, address=0x120000
floppya: 1_44=floppy, status=inserted
boot: floppy
display_library: term
speaker: enabled=0
sound: driver=dummy
port_e9_hack: enabled=1
panic: action=fatal
log: bochs.log
END
echo continue >commands
TERM=vt100 timeout 300 bochs -q -f bochsrc -rc commands </dev/null >screen 2>&1 || true
grep -ao 'checksum [0-9a-f]* [a-z0-9_]* [a-z0-9]*' screen | sed 's/$/ on Skylake-X, in Bochs/' >>sums

sort -s -k3,3 sums
grep -q 'avx512 on Skylake' sums
# One checksum per format, and two more: the very AVX2 code that agrees on a real processor converts fp16
# differently in Bochs 2.7. So there, AVX-512 is held against AVX2 alone.
quirk='fp16[a-z_]* avx[0-9]* on Skylake'
test "$(grep -v "$quirk" sums | cut -d' ' -f2 | sort -u | wc -l)" = 6
test "$(grep "$quirk" sums | cut -d' ' -f2 | sort -u | wc -l)" = 2
echo "All agree."
