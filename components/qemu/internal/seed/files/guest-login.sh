#!/bin/sh
# Prints a workload identity token from the bidder that runs this guest.
set -eu
if [ $# -ne 2 ] || [ "$1" != token ]; then
	echo "usage: guest-login.sh token AUDIENCE" >&2
	exit 2
fi
if [ ! -r /etc/berth/curlrc ]; then
	echo "guest-login.sh: only root gets tokens; run it with sudo" >&2
	exit 1
fi
read -r origin </etc/berth/origin
# The retries outlast a restart of the bidder.
if ! answer=$(curl -q --config /etc/berth/curlrc --retry 15 --retry-delay 2 --retry-connrefused \
	--get --data-urlencode "audience=$2" "$origin/v1/token"); then
	printf 'guest-login.sh: no token: %s\n' "$answer" >&2
	exit 1
fi
# curl prints the answers of failed attempts too.
printf '%s\n' "$answer" | tail -n 1
