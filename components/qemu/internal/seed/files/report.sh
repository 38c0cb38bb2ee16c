#!/bin/sh
# Tells the bidder this guest's host keys, and the address that the user data writes.
set -u
read -r origin </etc/berth/origin

post() { curl -q --config /etc/berth/curlrc --data-binary @- "$origin/v1/$1"; }

until cat /etc/ssh/ssh_host_*_key.pub | post host-keys; do sleep 2; done
until [ -s /run/guest-fqdn ]; do sleep 0.5; done
until head -n 1 /run/guest-fqdn | post address; do sleep 2; done
: >/etc/berth/reported
