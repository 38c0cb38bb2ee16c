//go:build linux

package e2e

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

// fingerprint sums up every file under a state directory but its lock.
func fingerprint(t *testing.T, dir string) string {
	t.Helper()
	sum := sha256.New()
	rig.Check(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() || entry.Name() == "lock" {
			return err
		}
		content, err := os.ReadFile(path)
		fmt.Fprintf(sum, "%s %x\n", path, sha256.Sum256(content))
		return err
	}))
	return fmt.Sprintf("%x", sum.Sum(nil))
}

func TestBadCommands(t *testing.T) {
	d := serve(t, "")
	d.Berth("cluster", "create", "taken")
	d.Berth("cluster", "stop", "taken", "--wait")
	for commandLine, words := range map[string][]string{
		"cluster create Bad_Name":                   {"Bad_Name", "lowercase"},
		"cluster create ../up":                      {"not a cluster name"},
		"cluster create " + strings.Repeat("x", 64): {"63"},
		"cluster create taken":                      {"already exists"},
		"cluster create new --version 1.32":         {"1.32", "from 1.33 on"},
		"cluster create new --version 1.99":         {"1.99", "berth cluster versions"},
		"cluster create new --version 1.37.999":     {"1.37.999", "kubernetes.paths"},
		"cluster create new --version 1.99.0":       {"1.99.0", "nodes run", "update Berth"},
		"cluster create new --sleep-after 10":       {"--sleep-after", "10m"},
		"cluster create new --delete-after -1h":     {"--delete-after", "not a duration"},
		"cluster create new --delete-after 1ms":     {"at least 1s"},
		"cluster create new --owner alice":          {"not a DID"},
		"cluster create":                            {"berth cluster create NAME"},
		"cluster lits":                              {"berth cluster list"},
		"cluster list -o xml":                       {"json or yaml"},
		"cluster get nothing":                       {"not found", "berth cluster list"},
		"cluster logs taken etcd":                   {"kube-apiserver"},
		"cluster kubeconfig taken --ttl 1s":         {"at least 1m"},
		"cluster sleep taken":                       {"Unavailable"},
		"cluster revoke taken":                      {"NAME SERIAL"},
		"status --state-dir /nowhere":               {"no daemon", "berth serve"},
		"serve":                                     {"already running", fmt.Sprint(d.Status.PID), "--state-dir"},
		"serve --listen nonsense":                   {"127.0.0.1:7443"},
		"config check /nowhere":                     {"/nowhere"},
		"deps install --kubernetes newest":          {"newest"},
	} {
		if result := d.Fails(d.Command(rig.Binary(), strings.Fields(commandLine)...), words...); strings.Count(result.Stderr, "berth: ") != 1 || result.Stdout != "" {
			t.Errorf("%s gives not one error: %+v", commandLine, result)
		}
	}
	for config, words := range map[string][]string{
		"limits:\n  memroy: 1Gi\n":                             {"line 2", "memory"},
		"clusters: [{name: new, version: 1.99.0}]":             {"clusters[0].version", "nodes run"},
		"listen: 192.0.2.9:7443":                               {"an address of this host"},
		"network: {bind: 192.0.2.9}":                           {"network.bind"},
		"vault: {keyFile: /nowhere/typo.key}":                  {"typo.key", "missing"},
		"postgres: {url: 'postgres://someone@127.0.0.1:1/db'}": {"postgres.url"},
	} {
		d.Fails(d.Command(rig.Binary(), "config", "apply", d.File(config)), words...)
	}
	d.Fails(d.Admin().KubectlCommand("create", "-f", d.File(coldCluster("new", "version: 1.99.0"))), "nodes run", "berth cluster versions")
	if list := d.Berth("cluster", "list"); strings.Count(list, "\n") != 2 {
		t.Errorf("a refused command left a cluster:\n%s", list)
	}
}

func TestServeRefusesAndTouchesNothing(t *testing.T) {
	d := serve(t, "")
	d.Stop()
	host := d.Host
	refuses := func(config string, words ...string) {
		t.Helper()
		before := fingerprint(t, host.State)
		host.Fails(host.Command(rig.Binary(), "serve", "--config", host.File(config)), words...)
		if fingerprint(t, host.State) != before {
			t.Errorf("the refusal with %q changed the state directory", words)
		}
	}
	replacing := func(name, content string, then func()) {
		t.Helper()
		path := filepath.Join(host.State, name)
		original, err := os.ReadFile(path)
		rig.Check(t, err)
		rig.Check(t, os.WriteFile(path, []byte(content), 0o600))
		then()
		rig.Check(t, os.WriteFile(path, original, 0o600))
	}

	refuses("networks: {}", "line 1", "networks", "network")
	host.Listen("127.0.0.1:7443")
	refuses("listen: 127.0.0.1:7443", "7443", "in use", "--listen")
	refuses("postgres: {path: /nowhere/bin}", "postgres.path", "/nowhere/bin")
	refuses("kubernetes: {paths: {1.37.3: /nowhere}}", "kubernetes.paths", "kube-apiserver")
	refuses("kubernetes: {version: 1.99.0}", "1.99.0", "nodes run")
	refuses("kubernetes: {version: 1.37.999}", "1.37.999", "kubernetes.paths")
	replacing("postgres/server/data/PG_VERSION", "13\n", func() {
		refuses("{}", "PostgreSQL 13", "pg_upgrade")
		rig.Contains(t, host.Fails(host.Command(rig.Binary(), "doctor")).Stdout, "FAILED", "PostgreSQL 13")
	})
	replacing("berth.json", `{"format": 99}`, func() { refuses("{}", "format 99", "newer Berth") })

	nobody := host.Command(rig.Binary(), "serve")
	nobody.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	// A binary with the race detector would stop at the directory for its reports, which is root's.
	nobody.Env = append(nobody.Env, "GORACE=")
	host.Fails(nobody, "root", "sudo")

	t.Log("a configured range that the host has is refused, and the default moves away")
	taken := strings.Replace(d.Status.Range, ".0.0/16", ".3.2/24", 1)
	host.Cable("lan", taken, rig.NewHost(t), strings.Replace(taken, ".2/", ".1/", 1))
	refuses("network: {range: "+d.Status.Range+"}", d.Status.Range, strings.Replace(taken, ".2/", ".0/", 1), "lan")
	if moved := host.Serve(""); moved.Status.Range == d.Status.Range || moved.Status.Appliance != d.Status.Appliance {
		t.Errorf("appliance %s has the range %s", moved.Status.Appliance, moved.Status.Range)
	}
}
