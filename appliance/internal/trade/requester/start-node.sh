#!/bin/sh
# Runs the pinned Berth as this guest's node agent. Usage: start-node BASE SHA256-OF-X86_64 SHA256-OF-AARCH64
set -eu
# A bidder waits only briefly for the address, so it comes before any download. Nobody dials a node there, and nobody has
# that ticket's key. Once the agent has run it writes the address itself, because one of an earlier release reports another.
if [ ! -e /var/lib/berth-node/node.json ]; then
	echo iroh://endpointac2g7wikhbnlyttn4mbyr6rhkxyhe6giuqutocwjuidzrnrtttasoaa >/run/guest-fqdn.new
	mv /run/guest-fqdn.new /run/guest-fqdn
fi
case $(uname -m) in
x86_64) sum=$2 ;;
aarch64) sum=$3 ;;
*) sum=none ;;
esac
if [ "$sum" = none ]; then
	echo "berth-node: the cluster has no agent for $(uname -m)" >&2
	exit
fi
# A Berth bidder shows its own binary, and says which that is.
if [ -r /etc/berth/berth.sha256 ] && read -r shown </etc/berth/berth.sha256 && [ "$shown" = "$sum" ]; then
	exec /usr/local/bin/berth node run
fi
# again removes some files and fails. Its pause keeps systemd from giving up on a unit that fails too often.
again() {
	rm -f "$@"
	sleep 1
	exit 1
}
agent=/var/lib/berth-node/programs/$sum/berth
if [ ! -x "$agent" ]; then
	# After a failure systemd starts this again, and the download goes on where it broke off.
	curl --fail --silent --show-error --location --connect-timeout 30 --speed-time 60 --header 'Accept-Encoding: gzip' \
		--continue-at - --create-dirs --output "$agent.part" "$1/downloads/$sum/berth" || case $? in
	33) again "$agent.part" ;; # the server sends no ranges
	*) again ;;
	esac
	# What a server did not compress passes through.
	if ! gzip --decompress --stdout --force <"$agent.part" >"$agent.new" || ! echo "$sum  $agent.new" | sha256sum --check --quiet; then
		again "$agent.part" "$agent.new"
	fi
	rm "$agent.part"
	chmod 755 "$agent.new"
	sync "$agent.new" # or a power cut could leave an empty agent
	mv "$agent.new" "$agent"
fi
exec "$agent" node run
