#!/bin/sh
# Prints a workload identity token from the bidder that runs this guest.
set -eu
if [ $# -ne 2 ] || [ "$1" != token ]; then
	echo "usage: guest-login.sh token AUDIENCE" >&2
	exit 2
fi
if [ ! -r /etc/berth/authorization ]; then
	echo "guest-login.sh: only root gets tokens; run it with sudo" >&2
	exit 1
fi
read -r endpoint </etc/berth/endpoint
# The retries outlast a restart of the bidder.
if ! answer=$(curl -q --silent --show-error --fail-with-body --noproxy '*' --max-time 60 --retry 15 --retry-delay 2 --retry-connrefused \
	--header @/etc/berth/authorization --get --data-urlencode "audience=$2" "http://$endpoint/v1/token"); then
	printf 'guest-login.sh: no token: %s\n' "$answer" >&2
	exit 1
fi
# curl prints the answers of failed attempts too.
printf '%s\n' "$answer" | tail -n 1
