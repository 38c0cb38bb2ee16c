#!/bin/bash
# Tells the bidder this guest's host keys, and the address that the user data writes.
# It starts no program, because under emulation each would hold up the boot.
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
until post host-keys "$(host_keys)"; do pause 2; done
until [ -s /run/guest-fqdn ]; do pause 0.2; done
until post address "$(</run/guest-fqdn)"; do pause 2; done
: >/etc/berth/reported
