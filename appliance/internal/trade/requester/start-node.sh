#!/bin/sh
# Runs the pinned Berth as this guest's node agent. Usage: start-node BASE SHA256-OF-X86_64 SHA256-OF-AARCH64
set -eu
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
agent=/var/lib/berth-node/programs/$sum/berth
if [ ! -x "$agent" ]; then
	curl --fail --silent --show-error --location --speed-time 60 --create-dirs --output "$agent.new" "$1/downloads/$sum/berth"
	echo "$sum  $agent.new" | sha256sum --check --quiet
	chmod 755 "$agent.new"
	sync "$agent.new" # or a power cut could leave an empty agent
	mv "$agent.new" "$agent"
fi
exec "$agent" node run
