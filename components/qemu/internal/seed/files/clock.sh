#!/bin/bash
# Sets the clock when the guest continues after it was saved or paused. The hardware clock follows the host's
# meanwhile and the uptime stands still, so the difference between the two jumps.
set -u
exec {never}<> <(:)

last=
while read -r hardware </sys/class/rtc/rtc0/since_epoch && read -r uptime _ </proc/uptime; do
	booted=$((hardware - ${uptime%.*}))
	if ((booted - ${last:-booted} > 2)); then
		date --set "@$hardware"
	fi
	last=$booted
	read -r -t 1 -u "$never"
done
