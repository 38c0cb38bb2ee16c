#!/bin/bash
# The steps of `make kubernetes`. An architecture is what `uname -m` prints, and its program is built in bin/kubernetes/ARCH.
set -euo pipefail
umask 022
cd "$(dirname "$0")/../.."
export CGO_ENABLED=0
work=$PWD/bin/kubernetes module=k8s.io/kubernetes

# version prints the version of Kubernetes that go.mod names.
version() { go list -m -f '{{slice .Version 1}}' $module; }

goarch() {
	case $1 in
	x86_64) echo amd64 ;;
	aarch64) echo arm64 ;;
	*) echo "Kubernetes is not built for $1: use ARCH=x86_64 or ARCH=aarch64." >&2 && return 1 ;;
	esac
}

# stamps prints the linker's flags for all that the programs say of their version, both as servers and as clients.
# The date is the release's, so that a build can be repeated. Not every module proxy knows the commit.
stamps() {
	local version major minor date commit package stamp
	version=$(version)
	IFS=. read -r major minor _ <<<"$version"
	commit=$(go mod download -json $module | sed -n 's/.*"Hash": "\(.*\)".*/\1/p')
	date=$(go list -m -f '{{.Time.UTC.Format "2006-01-02T15:04:05Z"}}' $module)
	for package in k8s.io/component-base/version k8s.io/client-go/pkg/version; do
		for stamp in "gitVersion=v$version" "gitMajor=$major" "gitMinor=$minor" "gitCommit=$commit" gitTreeState=archive "buildDate=$date"; do
			printf -- '-X %s.%s ' "$package" "$stamp"
		done
	done
}

# build ARCH links the program if its source has changed. SHA256SUMS keeps its time unless the program has changed.
build() {
	local goarch stamps sum
	goarch=$(goarch "$1")
	stamps=$(stamps)
	# With Berth's commit in it, the program would be linked again after each one.
	GOOS=linux GOARCH=$goarch go build -trimpath -buildvcs=false -ldflags "-s -w $stamps" -o "$work/$1/kubernetes" ./image/kubernetes
	sum=$(cd "$work/$1" && sha256sum kubernetes)
	cmp --silent - "$work/$1/SHA256SUMS" <<<"$sum" || echo "$sum" >"$work/$1/SHA256SUMS"
}

# place ARCH DIR puts the program into DIR with its links. Running clusters keep the file that they started from.
place() {
	local name
	if ! cmp --silent "$work/$1/kubernetes" "$2/kubernetes"; then
		install -D "$work/$1/kubernetes" "$2/kubernetes.new"
		sync "$2/kubernetes.new"
		rm -f "$2/SHA256SUMS"
		mv "$2/kubernetes.new" "$2/kubernetes"
	fi
	cmp --silent "$work/$1/SHA256SUMS" "$2/SHA256SUMS" || cp "$work/$1/SHA256SUMS" "$2"
	for name in kube-apiserver kube-controller-manager kube-scheduler kubelet kube-proxy kubectl; do
		[ -L "$2/$name" ] || ln --symbolic --force kubernetes "$2/$name"
	done
}

# cache ARCH puts the built program where Berth looks. That of another architecture is only for nodes.
cache() {
	local dir=${BERTH_CACHE_DIR:-/var/cache/berth}/nodes/$1
	if [ "$1" = "$(uname -m)" ]; then dir=${BERTH_CACHE_DIR:-/var/cache/berth}/kubernetes; fi
	place "$1" "$dir/$(version)"
}

# licences prints those of Kubernetes and of every other module in the program.
licences() {
	local name dir file
	GOOS=linux go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}}@{{.Version}} {{.Dir}}{{end}}{{end}}' ./image/kubernetes | sort --unique |
		while read -r name dir; do
			find "$dir" -maxdepth 1 -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) ! -name '*.go' | sort |
				while read -r file; do printf '\n==== %s: %s\n\n' "$name" "${file##*/}" && cat "$file"; done
		done
}

# add_to DIR ARCH makes DIR of the built program, its links and its licences, for an image or a package.
add_to() {
	place "$2" "$1"
	licences >"$1/copyright"
}

"$@"
