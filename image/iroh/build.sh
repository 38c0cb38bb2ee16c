#!/bin/bash
# The steps of `make dumbpipe` and `make iroh-tools`. Each leaves its results in .tools/iroh, and iroh.mk knows when they are stale.
set -euo pipefail
umask 022
cd "$(dirname "$0")/../.."
work=$PWD/.tools/iroh
target=$(uname -m)-unknown-linux-gnu
built=$work/target/$target/release

# With --target, the flags leave build scripts and macros alone, which cannot be static.
export CARGO_TARGET_DIR=$work/target STOCK_DUMBPIPE=$work/dumbpipe
export RUSTFLAGS="-C target-feature=+crt-static --remap-path-prefix=${CARGO_HOME:-$HOME/.cargo}=cargo"
crates() { cargo "$@" --quiet --locked --manifest-path image/iroh/Cargo.toml --target "$target"; }

# copyright prints the terms of each crate in dumbpipe, with the licences that it carries, and those of the C library.
copyright() {
	local name version terms file sum
	local -A seen
	crates tree --package dumbpipe --edges normal,no-proc-macro --prefix none --format '{p} {l}' | sed 's/ (\*)$//' | sort -u >"$work/crates"
	while read -r name version terms; do
		printf '==== %s %s: %s\n' "$name" "$version" "$terms"
		for file in "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$name-${version#v}"/{LICEN[CS]E,COPYING,NOTICE}*; do
			[ -f "$file" ] || continue
			sum=$(sha256sum <"$file")
			if [ -n "${seen[$sum]:-}" ]; then echo "${file##*/} is that of ${seen[$sum]}."; else cat "$file" && seen[$sum]=$name; fi
		done
	done <"$work/crates"
	printf '==== %s\n' "$(dpkg-query --show libc6)"
	cat /usr/share/doc/libc6/copyright
}

release() { sed -n 's/^dumbpipe = "=\(.*\)"$/\1/p' image/iroh/Cargo.toml; }

dumbpipe() {
	.ci/install rust
	crates build --release --package dumbpipe
	copyright >"$work/copyright"
	install "$built/dumbpipe" "$work"
}

tools() {
	crates build --release --package iroh-relay --package stand-in
	install "$built"/{iroh-relay,stand-in} "$work"
}

# add_to TREE [DIR] puts dumbpipe into a tree, with its licences. By default it goes where Berth looks for the image's own.
add_to() {
	install -D --target-directory "$1${2:-/usr/lib/berth/dumbpipe/$(release)}" "$work/dumbpipe"
	install -D --mode 644 "$work/copyright" "$1/usr/share/doc/dumbpipe/copyright"
}

"$@"
