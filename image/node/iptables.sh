#!/bin/sh
# This is iptables, iptables-save and iptables-restore for kube-proxy, on a kernel that lacks what its nftables mode needs.
runtime=/run/berth-node/runtime name=${0##*/}
export XTABLES_LIBDIR=$runtime/lib/xtables
run() { $runtime/bin/xtables-nft-multi "$name" "$@"; }
if [ "$name" != iptables-restore ]; then
	run "$@"
	exit
fi
rules=$(cat)
printf '%s\n' "$rules" | run "$@" && exit
# A kernel without the sctp match refuses the whole table, so one SCTP Service would stop all the others.
case $rules in
*' -m sctp '*) printf '%s\n' "$rules" | grep -v -e ' -m sctp ' | run "$@" ;;
*) exit 1 ;;
esac
