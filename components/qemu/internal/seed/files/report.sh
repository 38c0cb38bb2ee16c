#!/bin/bash
# Tells the bidder, at each boot, this guest's host keys and the address that the user data writes.
# It starts few programs, because under emulation each would hold up the boot.
set -u
LC_ALL=C # lengths are in bytes
read -r endpoint </etc/berth/endpoint
read -r authorization </etc/berth/authorization

exec {never}<> <(:)
pause() { read -r -t "$1" -u "$never"; }

post() {
	local status
	{
		printf 'POST /v1/%s HTTP/1.0\r\n%s\r\nContent-Length: %d\r\n\r\n%s' "$1" "$authorization" "${#2}" "$2" >&3
		read -r -t 60 _ status _ <&3
		[ "${status:-}" = 200 ] || { cat <&3 >&2 && false; }
	} 3<>"/dev/tcp/${endpoint/://}"
}

host_keys() { for file in /etc/ssh/ssh_host_*_key.pub; do echo "$(<"$file")"; done; }

trap '' PIPE
# What is reported is final, so it has to outlast a power cut: the keys, and whatever the address depends on.
sync
until post host-keys "$(host_keys)"; do pause 2; done
# User data that wrote the address at the first boot may never do so again.
if [ -e /etc/berth/reported ]; then interval=5; else interval=0.2; fi
until [ -s /run/guest-fqdn ]; do pause $interval; done
: >/etc/berth/reported
sync
until post address "$(</run/guest-fqdn)"; do pause 2; done
