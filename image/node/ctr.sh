#!/bin/sh
# This is ctr. It is no link, since node agents unpack only plain files.
exec "${0%/*}/containerd" ctr "$@"
