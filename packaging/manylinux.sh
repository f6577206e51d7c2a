# Sourced from the repository's root. Makes cargo link against glibc 2.28, so that the command and the three libraries
# inside it are manylinux_2_28. The linker comes from conda-forge; a system whose glibc is that old needs none.

if [ "$(getconf GNU_LIBC_VERSION)" != "glibc 2.28" ]; then
    machine=$(uname -m)
    platform=$(echo "linux-$machine" | sed 's/x86_64/64/')
    linker="$PWD/target/manylinux/bin/$machine-conda-linux-gnu-gcc"
    [ -x "$linker" ] || micromamba create --quiet --yes --prefix "$PWD/target/manylinux" --channel conda-forge \
        "gcc_impl_$platform=14" "sysroot_$platform=2.28"
    export "CARGO_TARGET_$(echo "$machine" | tr '[:lower:]' '[:upper:]')_UNKNOWN_LINUX_GNU_LINKER=$linker"
fi
