#!/bin/bash
# The steps of `make dist`, for the architectures in its arguments. The image is built already.
set -euo pipefail
umask 022
cd "$(dirname "$0")/.."
work=$PWD/.tools/release dist=$PWD/out/dist
export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct)}

# Debian orders packages by a version that starts with a digit, which that of an untagged commit need not.
case $VERSION in
v[0-9]*) package_version=${VERSION#v} ;;
*) package_version=0~$(date -u -d "@$SOURCE_DATE_EPOCH" +%Y%m%d%H%M%S).$VERSION ;;
esac
package_version=${package_version/-rc/\~rc}
package_version=${package_version//-/+}

# pack NAME ARCH COMPRESSION makes a Debian package of the tree $work/NAME-ARCH.
pack() {
	local tree=$work/$1-$2
	install -D --mode 644 LICENSE "$tree/usr/share/doc/$1/copyright"
	mkdir -p "$tree/DEBIAN"
	{
		printf 'Package: %s\nVersion: %s\nArchitecture: %s\nInstalled-Size: %s\n' "$1" "$package_version" "$2" "$(du -sk "$tree" | cut -f1)"
		git log -1 --format='Maintainer: %an <%ae>'
		cat "release/debian/$1.control"
	} >"$tree/DEBIAN/control"
	dpkg-deb --root-owner-group -Z"$3" --build "$tree" "$dist" >/dev/null
}

manual() {
	printf '%% BERTH 1 "" "berth %s"\n\n# NAME\n\nberth - host many Kubernetes control planes on one machine\n\n' "$VERSION"
	sed -e '/^<!--/d' -e 's/^# Commands$/# COMMANDS/' -e 's/^## berth/# berth/' -e 's/^### berth/## berth/' docs/commands.md
	printf '\n# SEE ALSO\n\nThe manual in /usr/share/doc/berth, starting with getting-started.md\n'
}

# documents writes the manual page and the completions, as they lie below /usr/share.
documents() {
	local share=$work/share
	mkdir -p "$share"/{man/man1,bash-completion/completions,zsh/vendor-completions,fish/vendor_completions.d,doc/berth}
	manual | go run github.com/cpuguy83/go-md2man/v2@v2.0.7 | gzip -9n >"$share/man/man1/berth.1.gz"
	bin/berth completion bash >"$share/bash-completion/completions/berth"
	bin/berth completion zsh >"$share/zsh/vendor-completions/_berth"
	bin/berth completion fish >"$share/fish/vendor_completions.d/berth.fish"
	cp docs/* "$share/doc/berth"
	tar --create --gzip --file "$dist/berth-docs.tar.gz" --directory "$work" --sort name --mtime "@$SOURCE_DATE_EPOCH" --owner 0 --group 0 share
}

# kubernetes ARCH builds the program, and packs it for those who have no package.
kubernetes() {
	local machine=${1/amd64/x86_64} lib=$work/berth-$1/usr/lib/berth
	machine=${machine/arm64/aarch64}
	image/kubernetes/build.sh build "$machine"
	image/kubernetes/build.sh add_to "$lib/kubernetes/$(image/kubernetes/build.sh version)" "$machine"
	tar --create --gzip --file "$dist/kubernetes-linux-$1.tar.gz" --directory "$lib/kubernetes" --sort name --mtime "@$SOURCE_DATE_EPOCH" \
		--owner 0 --group 0 "$(image/kubernetes/build.sh version)"
}

# program ARCH builds the binary and its package. The host's package has dumbpipe, and on the other architecture Berth fetches it.
program() {
	local tree=$work/berth-$1
	if [ "$1" = "$(go env GOHOSTARCH)" ]; then
		cp bin/berth "$dist/berth-linux-$1"
		image/iroh/build.sh add_to "$tree"
	else
		GOARCH=$1 go build -ldflags "-s -w -X main.version=$VERSION" -o "$dist/berth-linux-$1" .
	fi
	kubernetes "$1"
	install -D "$dist/berth-linux-$1" "$tree/usr/bin/berth"
	cp --recursive "$work/share" "$tree/usr"
	install -D --mode 644 release/debian/berth.service "$tree/usr/lib/systemd/system/berth.service"
	install -D --mode 600 release/debian/berth.yaml "$tree/etc/berth/berth.yaml"
	install -D --target-directory "$tree/DEBIAN" release/debian/{postinst,prerm}
	echo /etc/berth/berth.yaml >"$tree/DEBIAN/conffiles"
	pack berth "$1" gzip
}

# guests packs what the image has for guests and nodes, which is compressed already.
guests() {
	mkdir -p "$work/berth-guests-all/usr/lib/berth"
	cp --recursive .tools/image/programs/usr/lib/berth/{guest,nodes} "$work/berth-guests-all/usr/lib/berth"
	image/kubernetes/build.sh version >"$work/berth-guests-all/usr/lib/berth/guest/kubernetes.version"
	install -D release/debian/berth-guests.preinst "$work/berth-guests-all/DEBIAN/preinst"
	pack berth-guests all none
}

appliance() {
	local key=${UPDATE_KEY:-.tools/release-key}
	if [ -z "$UPDATE_KEY" ] && [ ! -e "$key" ]; then
		ssh-keygen -q -t ed25519 -N '' -C berth-release -f "$key"
	fi
	zstd -q out/berth.raw -o "$dist/berth.raw.zst"
	image/build.sh update "$key"
	mv out/berth.update "$dist"
	install --mode 644 "${key%.pub}.pub" "$dist/berth.update.pub"
}

# sbom lists the Go modules of Berth, Kubernetes and the node runtime, dumbpipe's crates, and the Debian packages that the image, the guest and the nodes have files from.
sbom() {
	local parts=$work/parts
	mkdir -p "$parts"/{image,guest}/var/lib/dpkg "$parts/nodes"
	cp --link "$dist"/berth-linux-* "$parts"
	cp --link .tools/image/programs/usr/lib/berth/kubernetes/*/kubernetes "$parts"
	awk '{ sub(/^v/, "", $2); printf "%s{\"type\": \"library\", \"name\": \"%s\", \"version\": \"%s\", \"purl\": \"pkg:cargo/%s@%s\"}", comma, $1, $2, $1, $2; comma = "," }
		BEGIN { printf "{\"bomFormat\": \"CycloneDX\", \"specVersion\": \"1.5\", \"components\": [" } END { print "]}" }' .tools/iroh/crates >"$parts/dumbpipe.cdx.json"
	cut -f1 .tools/image/picked/root/usr/share/doc/packages |
		xargs dpkg-query --admindir=.tools/image/debian/var/lib/dpkg --status >"$parts/image/var/lib/dpkg/status"
	cp .tools/guest/root/var/lib/dpkg/status "$parts/guest/var/lib/dpkg"
	install -D .tools/image/debian/usr/lib/os-release "$parts/etc/os-release"
	tar --extract --zstd --file .tools/node/x86_64/runtime-1.tar.zst --directory "$parts/nodes" bin cni
	SYFT_CHECK_FOR_APP_UPDATE=false syft scan --quiet "dir:$parts" --source-name berth --source-version "$VERSION" \
		--override-default-catalogers go-module-binary-cataloger,dpkg-db-cataloger,sbom-cataloger --output "spdx-json=$dist/berth.spdx.json"
}

.ci/install release
rm -rf "$work" "$dist"
mkdir -p "$work" "$dist"
documents
for arch; do program "$arch"; done
guests
appliance
sbom
rm -rf "$work"
cd "$dist"
sums=$(sha256sum -- *)
echo "$sums" | tee SHA256SUMS
