#!/bin/bash
# Runs dumbpipe in a guest. Usage: dumbpipe.sh URL-X86_64 SHA256 URL-AARCH64 SHA256 [ADDRESS TICKET]
# With an address and a ticket, it leads that address to the ticket. Otherwise it puts sshd on iroh, and reports its own ticket.
set -euo pipefail
dir=/var/lib/berth-iroh
export PATH=$PATH:/usr/local/bin:$dir RUST_LOG=off
umask 077
mkdir -p $dir
if ! command -v dumbpipe >/dev/null; then
	if [ "$(uname -m)" = aarch64 ]; then url=$3 sum=$4; else url=$1 sum=$2; fi
	scratch=$(mktemp -d -p $dir)
	trap 'rm -rf "$scratch"' ERR
	curl --fail --silent --show-error --location --speed-time 30 --output "$scratch/archive" "$url"
	echo "$sum  $scratch/archive" | sha256sum --check --quiet
	tar -x -z -f "$scratch/archive" -C "$scratch"
	sync "$scratch/dumbpipe"
	mv "$scratch/dumbpipe" $dir/
	rm -rf "$scratch"
fi
new_key() { od -An -v -tx1 -N32 /dev/urandom | tr -d ' \n'; }
if [ $# = 6 ]; then
	# Without a key, dumbpipe would make one and log it.
	IROH_SECRET=$(new_key) exec dumbpipe connect-tcp --addr "$5" -- "$6"
fi
# A contract's address cannot change, so the key has to outlast a power cut.
if [ ! -s $dir/key ]; then
	new_key >$dir/key
	sync $dir/key $dir
fi
systemctl start --no-block ssh.service || systemctl start --no-block sshd.service || true
IROH_SECRET=$(<$dir/key) dumbpipe listen-tcp --host 127.0.0.1:22 --ipv4-addr 0.0.0.0:1022 2>&1 | while read -r line; do
	if [[ $line == "dumbpipe connect-tcp endpoint"* ]]; then
		# The bidder takes the first line that it sees as final, so it must never see a part of one.
		(umask 022 && echo "iroh://${line##* }" >/run/guest-fqdn.new)
		mv /run/guest-fqdn.new /run/guest-fqdn
	fi
	echo "$line"
done
