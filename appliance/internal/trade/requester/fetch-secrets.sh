#!/bin/bash
# Fetches this guest's secrets from its requester. Usage: fetch-secrets URL AUDIENCE
# After the first time it writes only those that are missing, and so leaves changed ones alone.
set -euo pipefail
fetched=/var/lib/berth-secrets-fetched
umask 077
for _ in $(seq 300); do
	# The token goes in on standard input, so that no process list shows it.
	if token=$(/usr/local/bin/guest-login.sh token "$2") &&
		bundle=$(curl -fsS --max-time 60 -H @- "$1" <<<"Authorization: Bearer $token"); then
		jq -r '.[] | [(.path | @base64), .mode // "0600", (.value | @base64)] | join(" ")' <<<"$bundle" |
			while read -r path mode value; do
				path=$(base64 -d <<<"$path")
				if [ -e $fetched ] && [ -e "$path" ]; then continue; fi
				(umask 022 && mkdir -p -- "${path%/*}/")
				base64 -d <<<"$value" >"$path.new"
				chmod "$mode" -- "$path.new"
				sync -- "$path.new"
				mv -fT -- "$path.new" "$path"
			done
		sync
		: >$fetched
		exit
	fi
	sleep 1
done
exit 1
