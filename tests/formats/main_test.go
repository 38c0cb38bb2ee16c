//go:build linux

// Package formats opens what each release stored. A set under testdata is a state directory without PostgreSQL's files, a dump of
// its databases, a backup, and the facts to look for. Its keys were made for the set and open nothing else.
package formats

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

const (
	stateFile, dumpFile, backupFile, factsFile = "state.tar.gz", "databases.sql.gz", "web.berth", "facts.json"

	deniedOwner = "did:web:denied.example"
	imageName   = "example.org/app:1"
	volumeWord  = "written"
)

// facts are what a set's maker saw. A later field must be optional, since earlier sets lack it.
type facts struct {
	Instance, URL               string
	Kubeconfig, Revoked, Token  string
	MarketAuthority, MarketApps string
	// Volume names one whose disk begins with volumeWord.
	Volume string
	// Version is the cluster's Kubernetes, which was the default. The first set has 1.34.3.
	Version string
}

func TestMain(m *testing.M) { rig.Main(m) }

func TestEarlierReleases(t *testing.T) {
	t.Parallel()
	sets, _ := filepath.Glob("testdata/*")
	if len(sets) == 0 {
		t.Fatal("testdata has no set")
	}
	for _, set := range sets {
		t.Run(filepath.Base(set), func(t *testing.T) { open(t, set) })
	}
}

func TestThisRelease(t *testing.T) {
	t.Parallel()
	set := t.TempDir()
	if name := os.Getenv("BERTH_SAVE_FIXTURE"); name != "" {
		set = filepath.Join("testdata", name)
		rig.Check(t, os.Mkdir(set, 0o755))
	}
	if t.Run("save", func(t *testing.T) { save(t, set) }) {
		open(t, set)
	}
}

// withPostgres runs a script whose PostgreSQL clients reach the daemon's server.
func withPostgres(d *rig.Daemon, script string, args ...string) {
	d.T.Helper()
	cmd := d.Command("bash", append([]string{"-eo", "pipefail", "-c", `export PGPASSWORD=$(<"$BERTH_STATE_DIR/postgres/password"); ` + script, "bash"}, args...)...)
	cmd.Env = append(cmd.Env, "PGUSER=postgres", "PGHOST=/run/berth/"+d.Status.Appliance+"/postgres")
	d.Output(cmd)
}

func (f facts) disk(d *rig.Daemon) string {
	return filepath.Join(d.State, "volumes", d.Object("web").Status.Instance, f.Volume, "disk.img")
}

func market(d *rig.Daemon, field string) string {
	return d.Admin().Kubectl("get", "marketnetwork", "local", "-o", "jsonpath={.status."+field+"}")
}
