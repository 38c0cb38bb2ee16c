//go:build vm

package release

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/tests/internal/rig"
)

// overlay lets a test change directories of the machine, in this process's mount namespace alone.
func overlay(t *testing.T, dirs ...string) {
	mount := func(kind, target, options string) {
		rig.Check(t, unix.Mount(kind, target, kind, 0, options))
		t.Cleanup(func() { rig.Check(t, unix.Unmount(target, unix.MNT_DETACH)) })
	}
	changes := t.TempDir()
	mount("tmpfs", changes, "")
	for _, dir := range dirs {
		upper, work := filepath.Join(changes, dir, "upper"), filepath.Join(changes, dir, "work")
		rig.Check(t, os.MkdirAll(upper, 0o755))
		rig.Check(t, os.MkdirAll(work, 0o755))
		mount("overlay", dir, fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", dir, upper, work))
	}
	// The package's scripts must not reach the machine's own systemd.
	if _, err := os.Stat("/run/systemd"); err == nil {
		mount("tmpfs", "/run/systemd", "")
	}
}

func TestDebianPackage(t *testing.T) {
	overlay(t, "/usr", "/etc", "/var/lib/dpkg", "/var/log", "/var/cache/man")
	h := rig.NewHost(t)
	shell(h, `dpkg --install --no-triggers --path-include '/usr/share/*' "$@"`, released(t, "berth_*_"+runtime.GOARCH+".deb")[0], released(t, "berth-guests_*")[0])

	const unit = "/usr/lib/systemd/system/berth.service"
	if said := shell(h, `systemd-analyze verify "$1" 2>&1`, unit); said != "" {
		t.Errorf("systemd finds fault with the unit: %s", said)
	}
	rig.Contains(t, shell(h, `man --local-file /usr/share/man/man1/berth.1.gz`), "BERTH(1)", "berth cluster create NAME", "--sleep-after")
	rig.Contains(t, shell(h, `. /usr/share/bash-completion/completions/berth; complete -p berth; berth __complete cluster kube`), "__start_berth", "kubeconfig")
	rig.Contains(t, shell(h, `stat --format '%a %n' /etc/berth/berth.yaml /usr/lib/berth/guest/* /usr/lib/berth/nodes/*/*`), "600 /etc", "guest.qcow2", "runtime-1.tar.zst")
	rig.Contains(t, shell(h, `berth deps install --nodes; grep -m 1 -A 4 'k8s.io/kubernetes@' /usr/lib/berth/kubernetes/*/copyright`),
		"/usr/lib/berth/kubernetes/", "Apache License")

	text, err := os.ReadFile(unit)
	rig.Check(t, err)
	hostsACluster(h, strings.Fields(regexp.MustCompile(`ExecStart=(.*)`).FindStringSubmatch(string(text))[1])...)
	shell(h, `dpkg --purge --no-triggers berth berth-guests; test ! -e /usr/bin/berth -a ! -e /etc/berth/berth.yaml -a -e "$BERTH_STATE_DIR/berth.json"`)
}

// The checkout comes through git, and its dependencies from what this machine has downloaded.
func TestGoInstall(t *testing.T) {
	const module = "github.com/berth/berth"
	h, dir := rig.NewHost(t), t.TempDir()
	rig.Check(t, os.Chmod(filepath.Dir(dir), 0o755)) // PostgreSQL's user runs the binary too
	ask := func(args ...string) string { return strings.TrimSpace(h.Output(exec.Command(args[0], args[1:]...))) }
	repository := filepath.Join(dir, "berth.git")
	ask("git", "init", "--bare", "--initial-branch=main", repository)
	for _, step := range [][]string{{"add", "--all"}, {"commit", "--message=the checkout"}} {
		ask(append([]string{"git", "-C", "../..", "--git-dir", repository, "--work-tree=.", "-c", "user.name=test", "-c", "user.email=test@example.org"}, step...)...)
	}

	install := exec.Command(filepath.Join(ask("go", "env", "GOROOT"), "bin", "go"), "install", "-modcacherw", module+"@main")
	install.Dir, install.Stderr = dir, t.Output()
	install.Env = append(os.Environ(), "CGO_ENABLED=0", "GOBIN="+dir, "GOMODCACHE="+filepath.Join(dir, "modules"), "GONOPROXY="+module, "GOSUMDB=off",
		"GOPROXY=file://"+ask("go", "env", "GOMODCACHE")+"/cache/download",
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://"+repository+".insteadOf", "GIT_CONFIG_VALUE_0=https://"+module)
	h.Start(install)
	rig.Check(t, install.Wait())

	berth := filepath.Join(dir, "berth")
	rig.Contains(t, ask(berth, "version"), "berth v")
	hostsACluster(h, berth, "serve")
}
