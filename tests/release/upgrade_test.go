//go:build vm

package release

import (
	"path/filepath"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

// installPackage installs a package with this checkout's scripts, of the files that a script makes in the directory lib.
func installPackage(h *rig.Host, name, version, files string) {
	h.T.Helper()
	scripts, err := filepath.Abs("../../release/debian")
	rig.Check(h.T, err)
	shell(h, `lib=tree/usr/lib/berth; mkdir -p tree/DEBIAN $lib; `+files+`
		printf 'Package: %s\nVersion: %s\nArchitecture: all\nMaintainer: test\nDescription: test\n' "$2" "$3" >tree/DEBIAN/control
		if [ "$2" = berth ]; then install "$1"/{prerm,postinst} tree/DEBIAN; else install "$1/$2.preinst" tree/DEBIAN/preinst; fi
		dpkg-deb -Znone --build tree package.deb; dpkg --install --no-triggers package.deb`, scripts, name, version)
}

func TestUpgradeKeepsKubernetes(t *testing.T) {
	overlay(t, "/usr", "/etc", "/var/lib/dpkg", "/var/log", "/var/cache")
	h := rig.NewHost(t)
	h.Env = append(h.Env, "BERTH_CACHE_DIR=")
	shell(h, `rm -rf /var/cache/berth`)
	withKubernetes := func(version string) string {
		return `dir=$lib/kubernetes/` + version + `; mkdir -p $dir; install /bin/true $dir/kubernetes; touch $dir/copyright
			for name in kube-apiserver kube-controller-manager kube-scheduler kubelet kube-proxy; do ln -s kubernetes $dir/$name; done`
	}
	// The host has no network, so this succeeds only with what is there.
	found := func(version string) string { return h.Berth("deps", "install", "--nodes", "--kubernetes", version) }

	installPackage(h, "berth", "1", withKubernetes("1.37.1"))
	installPackage(h, "berth", "2", withKubernetes("1.37.1"))
	shell(h, `test ! -e /var/cache/berth/kubernetes/1.37.1`)
	installPackage(h, "berth", "3", withKubernetes("1.37.2"))
	rig.Contains(t, found("1.37.1"), "/var/cache/berth/kubernetes/1.37.1")
	rig.Contains(t, found("1.37.2"), "/usr/lib/berth/kubernetes/1.37.2")
	installPackage(h, "berth", "2", withKubernetes("1.37.1"))
	rig.Contains(t, found("1.37.2"), "/var/cache/berth/kubernetes/1.37.2")

	installPackage(h, "berth-guests", "1", `install -D `+rig.FirstGuest(t)+` $lib/guest/guest.qcow2`)
	installPackage(h, "berth-guests", "2", `mkdir $lib/guest; touch $lib/guest/{guest.qcow2,kubernetes.version}`)
	rig.Contains(t, shell(h, `cd /var/cache/berth/nodes/x86_64/1.34.3; cat kubelet kube-proxy`), "kubelet\nkube-proxy")
}
